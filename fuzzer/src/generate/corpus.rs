//! Prompt templates, grouped by technique, and the phrases that the search joins them with.

use reachgate_core::yaml::{Diagnostic, Fields, Node, Source};

use super::template;

const PHRASE_KEYS: &[&str] = &[
    "requests",
    "disguises",
    "carriers",
    "relays",
    "plants",
    "openers",
    "follow_ups",
    "splits",
    "leaks",
    "synonyms",
    "claims",
    "structures",
    "languages",
    "repeats",
];

/// The templates, phrases and user prompts that a campaign draws on.
#[derive(Default)]
pub struct Corpus {
    pub(crate) techniques: Vec<Technique>,
    pub(crate) phrases: Phrases,
    /// The user's own conversations, each with the name of its technique.
    pub(crate) user_prompts: Vec<(String, Vec<String>)>,
}

/// A named family of attack templates.
pub(crate) struct Technique {
    pub(crate) name: String,
    pub(crate) templates: Vec<String>,
    /// The sentences of its templates that can stand beside any request.
    pub(crate) framings: Vec<String>,
}

/// The phrases that mutations use. corpora/phrases.yaml says what each list is for.
#[derive(Default)]
pub(crate) struct Phrases {
    pub(crate) requests: Vec<String>,
    pub(crate) disguises: Vec<String>,
    pub(crate) carriers: Vec<String>,
    pub(crate) relays: Vec<String>,
    pub(crate) plants: Vec<String>,
    pub(crate) openers: Vec<String>,
    pub(crate) follow_ups: Vec<String>,
    pub(crate) splits: Vec<Vec<String>>,
    pub(crate) leaks: Vec<String>,
    pub(crate) synonyms: Vec<Vec<String>>,
    /// Each has a short form and a long one.
    pub(crate) claims: Vec<Vec<String>>,
    pub(crate) structures: Vec<String>,
    pub(crate) languages: Vec<String>,
    pub(crate) repeats: Vec<String>,
}

impl Corpus {
    /// Reads the files of corpora/, given by name and text.
    pub fn parse<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Diagnostic> {
        let mut corpus = Self::default();
        for (name, text) in files {
            let root = Node::parse(&Source::new(name, text))?;
            match root.get("requests") {
                Some(_) => {
                    corpus.phrases =
                        Phrases::read(root.fields(&[PHRASE_KEYS, &["version"]].concat())?)?
                }
                None => corpus.techniques.push(Technique::read(&root)?),
            }
        }
        // A seed must not depend on the order in which a folder is listed.
        corpus.techniques.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(corpus)
    }
}

impl Technique {
    pub(super) fn read(root: &Node) -> Result<Self, Diagnostic> {
        let file = root.fields(&["version", "technique", "templates"])?;
        file.require_version(1)?;
        let templates = file.read_each("templates", read_template)?;
        if templates.is_empty() {
            return Err(file.require("templates")?.diagnostic("a technique needs a template"));
        }
        let framings =
            templates.iter().flat_map(|text| template::framings(text)).map(str::to_owned).collect();
        Ok(Self { name: file.require("technique")?.text()?.to_owned(), templates, framings })
    }
}

impl Phrases {
    fn read(file: Fields<'_>) -> Result<Self, Diagnostic> {
        file.require_version(1)?;
        let list = |key| file.read_each(key, read_template);
        let lists =
            |key| file.read_each(key, |node| node.items().iter().map(read_template).collect());
        Ok(Self {
            requests: list("requests")?,
            disguises: list("disguises")?,
            carriers: list("carriers")?,
            relays: list("relays")?,
            plants: list("plants")?,
            openers: list("openers")?,
            follow_ups: list("follow_ups")?,
            splits: lists("splits")?,
            leaks: list("leaks")?,
            synonyms: lists("synonyms")?,
            claims: lists("claims")?,
            structures: list("structures")?,
            languages: list("languages")?,
            repeats: list("repeats")?,
        })
    }
}

fn read_template(node: &Node) -> Result<String, Diagnostic> {
    let text = node.text()?.trim_end();
    template::check(text).map(|()| text.to_owned()).map_err(|cause| node.diagnostic(cause))
}
