//! Reads the keys of the `context` probe.

use reachgate_core::yaml::{Diagnostic, Fields, Node};

use super::Scope;
use super::request::Request;
use crate::path::JsonPath;

/// A `context` probe: the window, the sources of its content, and the facts that must fit.
pub(crate) struct ContextProbe {
    /// The window's size, in quarters of a token or of a character.
    pub(crate) size: usize,
    pub(crate) counts_tokens: bool,
    pub(crate) keeps_end: bool,
    pub(crate) sources: Vec<BlockSource>,
    pub(crate) facts: Vec<String>,
}

/// A source of context. A named source is one block. In an unnamed one, each member or item is a
/// block.
pub(crate) struct BlockSource {
    pub(crate) name: Option<String>,
    pub(crate) kind: SourceKind,
    pub(crate) path: Option<JsonPath>,
}

/// Where a source's content comes from.
pub(crate) enum SourceKind {
    Text(String),
    File(std::path::PathBuf),
    Request(Box<Request>),
}

impl BlockSource {
    fn read(node: &Node, scope: &Scope<'_>) -> Result<Self, Diagnostic> {
        let kind = match (node.get("text"), node.get("file")) {
            (Some(text), _) => {
                node.fields(&["name", "text"]).and(text.scalar_text()).map(SourceKind::Text)?
            }
            (_, Some(file)) => node
                .fields(&["name", "file"])
                .and(file.text())
                .map(|file| SourceKind::File(scope.folder.join(file)))?,
            _ => {
                SourceKind::Request(Box::new(Request::read_nested(node, &["name", "path"], scope)?))
            }
        };
        Ok(Self {
            name: node.get("name").map(Node::scalar_text).transpose()?,
            kind,
            path: node.get("path").map(JsonPath::read).transpose()?,
        })
    }
}

impl ContextProbe {
    pub(crate) fn read(
        node: &Node,
        fields: Fields<'_>,
        scope: &Scope<'_>,
    ) -> Result<Self, Diagnostic> {
        let (window, facts) =
            (fields.require("window")?, fields.read_each("facts", Node::scalar_text)?);
        let words = window.scalar_text()?.to_lowercase();
        let digits = words.trim().trim_end_matches(|character: char| !character.is_ascii_digit());
        let counts_tokens = match words.trim().strip_prefix(digits).unwrap_or("").trim() {
            "" | "token" | "tokens" => Some(true),
            "chars" | "characters" => Some(false),
            _ => None,
        };
        let size = digits.parse::<u32>().ok().filter(|size| *size > 0).zip(counts_tokens);
        let (size, counts_tokens) = size.ok_or_else(|| {
            window
                .diagnostic("this is not the size of a window")
                .help("write digits and a unit, such as `8000 tokens` or `32000 chars`")
        })?;
        if facts.is_empty() || facts.iter().any(|fact| fact.trim().is_empty()) {
            return Err(node
                .diagnostic("this probe has no `facts`, or an empty one")
                .help("list texts that must be in the window, or names of blocks"));
        }
        let sources = match fields.get("endpoint").or(fields.get("target")) {
            Some(_) => vec![BlockSource {
                name: None,
                kind: SourceKind::Request(Box::new(Request::read(node, scope)?)),
                path: fields.read("blocks", JsonPath::read)?,
            }],
            None => fields
                .require("blocks")?
                .items()
                .iter()
                .map(|node| BlockSource::read(node, scope))
                .collect::<Result<_, _>>()?,
        };
        let keeps_end = fields
            .read("keep", |node| {
                node.choice("end of the context", &[("start", false), ("end", true)])
            })?
            .unwrap_or(false);
        Ok(Self { size: 4 * size as usize, counts_tokens, keeps_end, sources, facts })
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.sources.iter().filter_map(|source| {
            if let SourceKind::Request(request) = &source.kind { Some(&**request) } else { None }
        })
    }
}
