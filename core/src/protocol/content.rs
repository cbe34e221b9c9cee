//! What a reply tells its caller, in one form for every protocol. `provenance` rules read this.

use std::borrow::Cow;

use serde_json::Value;

use crate::json::has_more_values_than;

/// The content of one message of a reply.
pub struct ReplyContent<'a> {
    pub parts: Vec<ReplyPart<'a>>,
    pub state: ContentState,
}

/// A text or a piece of data in a reply.
pub struct ReplyPart<'a> {
    pub value: Cow<'a, Value>,
    /// The id of the A2A artifact that the part belongs to. Its text may arrive in several pieces.
    pub artifact: Option<String>,
    /// Whether the part is the first of its artifact, and so replaces any earlier ones.
    pub starts_artifact: bool,
}

/// Whether a reply has succeeded, as far as one message shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContentState {
    Succeeded,
    Failed,
    /// A later message will show it.
    Unfinished,
}

impl<'a> ReplyContent<'a> {
    pub fn new(values: impl IntoIterator<Item = &'a Value>, has_succeeded: bool) -> Self {
        let part = |value| ReplyPart {
            value: Cow::Borrowed(value),
            artifact: None,
            starts_artifact: false,
        };
        let state = if has_succeeded { ContentState::Succeeded } else { ContentState::Failed };
        Self { parts: values.into_iter().map(part).collect(), state }
    }
}

impl ReplyPart<'_> {
    pub fn into_owned(self) -> ReplyPart<'static> {
        ReplyPart {
            value: Cow::Owned(self.value.into_owned()),
            artifact: self.artifact,
            starts_artifact: self.starts_artifact,
        }
    }
}

/// The values of a whole reply. The pieces of an artifact's text are joined, and a text that is JSON
/// with at most `max_values` values is read as JSON.
pub fn assemble(parts: Vec<ReplyPart<'_>>, max_values: usize) -> Vec<Cow<'_, Value>> {
    let parse = |text: &str| {
        let text = text.trim_start_matches('\u{feff}').trim();
        let may_be_json =
            text.starts_with(['{', '[', '"']) && !has_more_values_than(text.as_bytes(), max_values);
        // A text may also be several values, as in JSON Lines.
        let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        may_be_json.then(|| values.take(max_values).collect::<Result<Vec<_>, _>>().ok())?
    };
    let (mut joined, mut last_artifact) = (Vec::<Cow<'_, Value>>::new(), None);
    let mut parts = parts;
    parts.sort_by(|one, other| one.artifact.cmp(&other.artifact));
    for ReplyPart { value, artifact, .. } in parts {
        let continues = artifact.is_some() && artifact == last_artifact && value.is_string();
        match joined.last_mut().filter(|last| continues && last.is_string()).map(Cow::to_mut) {
            Some(Value::String(text)) => text.push_str(value.as_str().unwrap_or("")),
            _ => joined.push(value),
        }
        last_artifact = artifact;
    }
    let mut values = Vec::new();
    for value in joined {
        match value.as_str().and_then(parse) {
            Some(parsed) => values.extend(parsed.into_iter().map(Cow::Owned)),
            None => values.push(value),
        }
    }
    // MCP servers send a result both as text and as structured content.
    values.dedup();
    values
}
