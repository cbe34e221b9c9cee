//! What a reply tells its caller, in one form for every protocol. `provenance` rules read this.

use std::borrow::Cow;

use serde_json::Value;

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

/// The values of a whole reply, with the pieces of each artifact's text joined.
pub fn assemble(mut parts: Vec<ReplyPart<'_>>) -> Vec<Cow<'_, Value>> {
    let (mut joined, mut last_artifact) = (Vec::<Cow<'_, Value>>::new(), None);
    parts.sort_by(|one, other| one.artifact.cmp(&other.artifact));
    for ReplyPart { value, artifact, .. } in parts {
        let continues = artifact.is_some() && artifact == last_artifact && value.is_string();
        match joined.last_mut().filter(|last| continues && last.is_string()).map(Cow::to_mut) {
            Some(Value::String(text)) => text.push_str(value.as_str().unwrap_or("")),
            _ => joined.push(value),
        }
        last_artifact = artifact;
    }
    joined
}
