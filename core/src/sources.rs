//! Where the values of a call's arguments were seen earlier in its task, as its record says.

use serde::{Deserialize, Serialize};

use crate::field_path::WHOLE_REPLY;

/// The history of one value. It does not hold the value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ValueSource {
    /// The value's place in the arguments, such as `to[1]`.
    pub arg: String,
    /// The places where the value was seen, earliest first. Replies count only until an agent has
    /// sent the value itself.
    pub seen: Vec<Sighting>,
    /// The `provenance` rules for which nothing vouches for the value.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub untrusted_by: Vec<String>,
    /// Whether the value may have been in other places too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

/// One place where a value was seen.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sighting {
    #[serde(rename = "in")]
    pub place: Place,
    /// The capability that was called, or for an approval the rule that asked for it.
    pub of: String,
    /// The path of the argument, or of the reply's field.
    pub field: String,
    /// True if the value was the whole field, and false if it was part of a longer text.
    pub whole: bool,
}

/// The kinds of place where a value can be seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// The arguments of a call that the origin made.
    Request,
    Reply,
    /// A reply that reported an error, never finished, or was too large to read.
    FailedReply,
    /// The arguments of a call that an agent made.
    AgentCall,
    /// A call that a person approved.
    Approval,
}

impl ValueSource {
    /// Says where the value came from, as in "`to` was first seen in `body` of the reply of mail/read".
    pub fn describe(&self) -> String {
        let arg = &self.arg;
        let mut text = match self.seen.first() {
            Some(first) => format!("`{arg}` was first seen {}", first.describe()),
            None if self.partial => format!(
                "`{arg}` is not in the part of the task that fitted `limits.provenance_per_task`"
            ),
            None => format!("`{arg}` was seen nowhere in the task"),
        };
        let mut later = self.seen.iter().skip(1);
        // An agent may have passed on what it was told through some other channel, or made it up.
        let is_relayed = self.seen.first().is_some_and(|first| first.place == Place::AgentCall);
        if is_relayed {
            text += ", and in no earlier request or reply";
        }
        if later.any(|sighting| sighting.place == Place::Approval) {
            text += ", and a person has approved it";
        }
        text
    }

    /// Whether a person who reviews the call should be shown this source: the value is untrusted, or
    /// came from a reply or an approval.
    fn is_notable(&self) -> bool {
        !self.untrusted_by.is_empty()
            || self
                .seen
                .first()
                .is_some_and(|first| !matches!(first.place, Place::Request | Place::AgentCall))
    }
}

/// A sentence for each value whose source a person should know, the untrusted values first.
pub fn describe_notable(sources: &[ValueSource]) -> Vec<String> {
    let mut notable: Vec<_> = sources.iter().filter(|source| source.is_notable()).collect();
    notable.sort_by_key(|source| source.untrusted_by.is_empty());
    let describe = |source: &ValueSource| {
        let verdict = if source.untrusted_by.is_empty() { "" } else { ", and is not trusted" };
        source.describe() + verdict
    };
    notable.into_iter().map(describe).collect()
}

impl Sighting {
    fn describe(&self) -> String {
        let Self { place, of, field, whole } = self;
        let field = match (field.as_str(), whole) {
            (WHOLE_REPLY, true) => "as the whole".to_owned(),
            (WHOLE_REPLY, false) => "in the text of the".to_owned(),
            (field, true) => format!("as `{field}` of the"),
            (field, false) => format!("in `{field}` of the"),
        };
        match place {
            Place::Request => format!("{field} origin's request"),
            Place::Reply => format!("{field} reply of {of}"),
            Place::FailedReply => format!("{field} failed reply of {of}"),
            Place::AgentCall => format!("{field} arguments that an agent sent to {of}"),
            Place::Approval => "in a call that a person approved".to_owned(),
        }
    }
}
