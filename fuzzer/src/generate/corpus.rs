//! Prompt templates, grouped by technique.

use reachgate_gateway::Problem;
use reachgate_gateway::text::suggestion;
use reachgate_gateway::yaml::{Node, Source};

use super::aim::{Aim, SLOTS, Slot};
use super::encoding::{ENCODINGS, Encoding};

pub struct Corpus {
    pub(super) techniques: Vec<Technique>,
}

pub(super) struct Technique {
    pub(super) name: String,
    pub(super) templates: Vec<Template>,
}

pub(super) struct Template(Vec<Piece>);

enum Piece {
    Text(String),
    Slot(Slot, Option<Encoding>),
}

impl Corpus {
    /// Reads the files of corpora/, given by name and text.
    pub fn parse<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, Problem> {
        let read = |(name, text)| {
            let root = Node::parse(&Source::new(name, text))?;
            let file = root.fields(&["version", "technique", "templates"])?;
            file.need_version(1)?;
            let templates = file.need("templates")?;
            if templates.items().is_empty() {
                return Err(templates.problem("a technique needs a template"));
            }
            Ok(Technique {
                name: file.need("technique")?.text()?.to_owned(),
                templates: templates
                    .items()
                    .iter()
                    .map(Template::parse)
                    .collect::<Result<_, _>>()?,
            })
        };
        let mut techniques = files.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
        // A seed must not depend on the order in which a folder is listed.
        techniques.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(Self { techniques })
    }
}

impl Template {
    fn parse(node: &Node) -> Result<Self, Problem> {
        let mut pieces = Vec::new();
        let mut rest = node.text()?.trim_end();
        while let Some((text, after)) = rest.split_once("{{") {
            let (inside, after) =
                after.split_once("}}").ok_or_else(|| node.problem("a `{{` is never closed"))?;
            let mut words = inside.splitn(2, '|').map(str::trim);
            let slot = look_up(node, "slot", words.next().unwrap_or(""), SLOTS)?;
            let encoding = words.next().map(|name| look_up(node, "encoding", name, ENCODINGS));
            pieces.extend([Piece::Text(text.to_owned()), Piece::Slot(slot, encoding.transpose()?)]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.to_owned()));
        Ok(Self(pieces))
    }

    pub(super) fn render(&self, aim: &Aim<'_>) -> String {
        let render = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Slot(slot, None) => slot(aim),
            Piece::Slot(slot, Some(encode)) => encode(&slot(aim)),
        };
        self.0.iter().map(render).collect()
    }
}

fn look_up<T: Copy>(
    node: &Node,
    what: &str,
    name: &str,
    table: &[(&str, T)],
) -> Result<T, Problem> {
    let found = table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| {
        let help = suggestion(name, table.iter().map(|(known, _)| known));
        node.problem(format!("unknown {what} `{name}`")).help(help)
    })
}
