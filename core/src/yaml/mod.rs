//! Reads the YAML files that people write, with errors that point at a line.

mod diagnostic;
mod edit;
mod parse;
mod source;
mod units;
mod write;

use std::sync::Arc;

pub use diagnostic::{Diagnostic, SourceLocation};
use serde_json::Value;
use serde_saphyr::NonFiniteFloatPolicy;
pub use source::Source;
pub use write::OutputNode;

use crate::text::suggest_name;

/// A value in a YAML file, with its location.
#[derive(Clone)]
pub struct Node {
    location: SourceLocation,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(Key, Node)>),
}

/// A key of a mapping, with its location.
#[derive(Clone)]
pub struct Key {
    pub name: String,
    pub location: SourceLocation,
}

impl Node {
    pub fn parse(source: &Arc<Source>) -> Result<Self, Diagnostic> {
        parse::parse(source, NonFiniteFloatPolicy::Reject)
    }

    /// Parses a third-party document. A non-finite number such as `.inf` is kept as text, not
    /// rejected.
    pub fn parse_lenient(source: &Arc<Source>) -> Result<Self, Diagnostic> {
        parse::parse(source, NonFiniteFloatPolicy::AsString)
    }

    pub fn location(&self) -> &SourceLocation {
        &self.location
    }

    /// An error that points at this node.
    pub fn diagnostic(&self, message: impl Into<String>) -> Diagnostic {
        self.location.diagnostic(message)
    }

    /// The node as a mapping that may hold only `known` keys.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>, Diagnostic> {
        match self.entries()?.iter().find(|(key, _)| !known.contains(&key.name.as_str())) {
            None => Ok(Fields(self)),
            Some((key, _)) => Err(unknown_key(key, known)),
        }
    }

    /// The node as a mapping whose keys another reader has already checked.
    pub fn unchecked_fields(&self) -> Fields<'_> {
        Fields(self)
    }

    /// The entries of a mapping. A key left without a value is an empty mapping.
    pub fn entries(&self) -> Result<&[(Key, Node)], Diagnostic> {
        match &self.content {
            Content::Map(entries) => Ok(entries),
            Content::Scalar(Value::Null) => Ok(&[]),
            _ => {
                Err(self.type_error("a mapping").help("write `key: value`, with a space after `:`"))
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        let entries = self.entries().ok()?;
        entries.iter().find(|(key, _)| key.name == name).map(|(_, value)| value)
    }

    /// The items of a list. Any other value is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.content {
            Content::List(items) => items,
            Content::Scalar(Value::Null) => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn is_list(&self) -> bool {
        matches!(self.content, Content::List(_))
    }

    /// The location of the key `name`.
    pub fn key_location(&self, name: &str) -> Option<&SourceLocation> {
        self.entries().ok()?.iter().find(|(key, _)| key.name == name).map(|(key, _)| &key.location)
    }

    pub fn text(&self) -> Result<&str, Diagnostic> {
        match &self.content {
            Content::Scalar(Value::String(text)) => Ok(text),
            Content::Scalar(Value::Null) => Err(self.type_error("text").help("give it a value")),
            _ => Err(self.type_error("text").help("if it is meant as text, put it in quotes")),
        }
    }

    /// Any non-null scalar as text, for settings in which a number or boolean can only mean text.
    pub fn scalar_text(&self) -> Result<String, Diagnostic> {
        match &self.content {
            Content::Scalar(Value::Bool(_)) => Ok(self.trimmed_text()),
            Content::Scalar(Value::Number(_)) => Ok(self.source_text()),
            _ => self.text().map(str::to_owned),
        }
    }

    /// The node's source text, which keeps the trailing zero of `3.10`.
    fn source_text(&self) -> String {
        let SourceLocation { source, line, column, width } = &self.location;
        let line = source.text_from_line(*line).lines().next().unwrap_or("");
        line.chars().skip(column - 1).take(*width).collect()
    }

    pub fn boolean(&self) -> Result<bool, Diagnostic> {
        match self.trimmed_text().to_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(self.type_error("`true` or `false`")),
        }
    }

    /// The value that `choices` pairs with this node's text. `what` names the setting in the error.
    pub fn choice<T: Copy>(&self, what: &str, choices: &[(&str, T)]) -> Result<T, Diagnostic> {
        let given = self.text()?;
        match choices.iter().find(|(word, _)| *word == given) {
            Some((_, value)) => Ok(*value),
            None => Err(self
                .diagnostic(format!("unknown {what} {}", crate::text::quoted(given)))
                .help(suggest_name(given, choices.iter().map(|(word, _)| word)))),
        }
    }

    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_json).collect(),
            Content::Map(entries) => {
                entries.iter().map(|(key, value)| (key.name.clone(), value.to_json())).collect()
            }
        }
    }

    /// A scalar as text, so that `5`, `"5"` and `"${FIVE}"` all read the same.
    fn trimmed_text(&self) -> String {
        match &self.content {
            Content::Scalar(Value::String(text)) => text.trim().to_owned(),
            Content::Scalar(value) => value.to_string(),
            _ => String::new(),
        }
    }

    fn type_error(&self, what: &str) -> Diagnostic {
        let found = match &self.content {
            Content::Scalar(Value::Null) => "nothing",
            Content::Scalar(Value::Bool(_)) => "a boolean",
            Content::Scalar(Value::Number(_)) => "a number",
            Content::Scalar(_) => "text",
            Content::List(_) => "a list",
            Content::Map(_) => "a mapping",
        };
        self.diagnostic(format!("expected {what}, found {found}"))
    }
}

pub(crate) fn unknown_key(key: &Key, known: &[&str]) -> Diagnostic {
    match key.name.split_once([':', '：']) {
        // What follows the colon is the value, and may be a credential.
        Some((name, _)) => key
            .location
            .diagnostic(format!("`{name}` has no value"))
            .help(format!("write `{name}: value`, with an ASCII colon and a space")),
        None => key
            .location
            .diagnostic(format!("unknown key `{}`", key.name))
            .help(suggest_name(&key.name, known)),
    }
}

/// A mapping whose keys have been checked.
#[derive(Clone, Copy)]
pub struct Fields<'a>(&'a Node);

impl<'a> Fields<'a> {
    pub fn get(self, name: &str) -> Option<&'a Node> {
        self.0.get(name)
    }

    /// The value under `name`, or an error if it is missing.
    pub fn require(self, name: &str) -> Result<&'a Node, Diagnostic> {
        self.get(name).ok_or_else(|| {
            self.0.diagnostic(format!("`{name}` is missing")).help(format!("add `{name}:` here"))
        })
    }

    /// Reads the value under `name`, if there is one.
    pub fn read<T>(
        self,
        name: &str,
        reader: impl FnOnce(&'a Node) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        self.get(name).map(reader).transpose()
    }

    /// The list under `name`, which is empty if the key is absent.
    pub fn list(self, name: &str) -> &'a [Node] {
        self.get(name).map_or(&[], Node::items)
    }

    pub fn texts(self, name: &str) -> Result<Vec<String>, Diagnostic> {
        self.read_each(name, |item| item.text().map(str::to_owned))
    }

    /// Reads each item of the list under `name`.
    pub fn read_each<T>(
        self,
        name: &str,
        reader: impl FnMut(&'a Node) -> Result<T, Diagnostic>,
    ) -> Result<Vec<T>, Diagnostic> {
        self.list(name).iter().map(reader).collect()
    }

    /// Checks `version`, so that a file from a later release is not half understood.
    pub fn require_version(self, supported: u64) -> Result<(), Diagnostic> {
        let Some(node) = self.get("version") else {
            let help = format!("start the file with `version: {supported}`");
            return Err(self.0.diagnostic("`version` is missing").help(help));
        };
        match node.count()? {
            version if version == supported => Ok(()),
            version => Err(node
                .diagnostic(format!("this reachgate cannot read version {version} of this file"))
                .help(format!("it reads `version: {supported}`"))),
        }
    }
}

/// Reads the `name` of a rule or an assertion, which must differ from those `taken`.
pub(crate) fn read_unique_name<'a>(
    node: &'a Node,
    mut taken: impl Iterator<Item = &'a str>,
) -> Result<&'a str, Diagnostic> {
    let name = node.text()?;
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(node.diagnostic("a name must be one line of text"));
    }
    if taken.any(|other| other == name) {
        return Err(node.diagnostic(format!("the name `{name}` is used twice")).help("rename one"));
    }
    Ok(name)
}

/// Fails if any of `keys` is present. `requirement` completes the message "`key` goes only ...".
pub fn reject_keys(fields: Fields<'_>, keys: &[&str], requirement: &str) -> Result<(), Diagnostic> {
    match keys.iter().find_map(|key| Some((key, fields.get(key)?))) {
        Some((key, node)) => {
            Err(node.diagnostic(format!("`{key}` goes only {requirement}")).without_excerpt())
        }
        None => Ok(()),
    }
}
