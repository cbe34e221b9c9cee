//! The filter that selects calls in a search of the audit log.

use regex::bytes::Regex;
use serde_json::json;

use super::{Decision, Outcome, Record};
use crate::config::selects;

/// A search filter. A call must match every field that is set, and any one value of a list. Times
/// are RFC 3339 text, as in the log.
#[derive(Default)]
pub(crate) struct Criteria {
    pub(crate) task: Option<String>,
    pub(crate) subject: Option<String>,
    /// An agent that is anywhere in the chain, or is the callee.
    pub(crate) agent: Option<String>,
    pub(crate) caller: Option<String>,
    pub(crate) callee: Option<String>,
    /// A capability selector, such as `orders/*`.
    pub(crate) capability: Option<String>,
    pub(crate) decisions: Vec<Decision>,
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) since: Option<String>,
    pub(crate) until: Option<String>,
    /// Whether to include allowed handshakes and lists.
    pub(crate) housekeeping: bool,
}

impl Criteria {
    pub(super) fn admit(&self, record: &Record) -> bool {
        let is_routine = record.housekeeping && record.decision == Decision::Allow;
        (self.task.is_none() || self.task == record.task)
            && (self.subject.is_none() || self.subject == record.subject)
            && (self.caller.is_none() || self.caller == record.caller)
            && (self.callee.is_none() || self.callee == record.agent)
            && self.agent.as_ref().is_none_or(|agent| {
                record.chain.iter().chain(&record.caller).chain(&record.agent).any(|a| a == agent)
            })
            && self.capability.as_ref().is_none_or(|selector| {
                record.capability.as_ref().is_some_and(|name| selects(selector, name))
            })
            && (self.decisions.is_empty() || self.decisions.contains(&record.decision))
            && (self.outcomes.is_empty() || self.outcomes.contains(&record.outcome))
            && self.cover(record.time.as_bytes())
            && (self.housekeeping || !is_routine)
    }

    pub(super) fn cover(&self, time: &[u8]) -> bool {
        !self.start_after(time) && self.until.as_ref().is_none_or(|until| time < until.as_bytes())
    }

    pub(super) fn start_after(&self, time: &[u8]) -> bool {
        self.since.as_ref().is_some_and(|since| time < since.as_bytes())
    }

    /// Patterns that the raw line of every matching call fits, so that most other lines need no
    /// parsing.
    pub(super) fn prefilters(&self) -> Result<Vec<Regex>, regex::Error> {
        let spelled = |text: &str| regex::escape(&json!(text).to_string());
        let decisions = self.decisions.iter().map(|decision| match decision {
            // A reply can turn an `allow` into this, on a later line.
            Decision::WouldDeny => "would_deny|allow",
            other => other.as_str(),
        });
        let decisions = decisions.collect::<Vec<_>>().join("|");
        let patterns = [
            self.task.as_deref().map(|task| format!("\"task\":{}", spelled(task))),
            self.subject.as_deref().map(|subject| format!("\"subject\":{}", spelled(subject))),
            self.agent.as_deref().map(spelled),
            self.caller.as_deref().map(|caller| format!("\"caller\":{}", spelled(caller))),
            self.callee.as_deref().map(|callee| format!("\"agent\":{}", spelled(callee))),
            self.capability.as_deref().map(|selector| {
                format!("\"capability\":{}", spelled(selector).replace("\\*", "(?-u:.)*"))
            }),
            (!decisions.is_empty()).then(|| format!("\"decision\":\"(?:{decisions})\"")),
        ];
        patterns.iter().flatten().map(|pattern| Regex::new(pattern)).collect()
    }
}
