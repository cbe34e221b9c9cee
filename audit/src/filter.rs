//! The filter that selects calls in a search of the audit log.

use reachgate_core::catalog::selects;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::Code;
use regex::bytes::Regex;
use serde_json::json;

/// A search filter. A call must match every field that is set, and any one value of a list. Times
/// are RFC 3339 text, as in the log.
#[derive(Default)]
pub struct SearchFilter {
    pub task: Option<String>,
    pub subject: Option<String>,
    /// An agent that is anywhere in the chain, or is the callee.
    pub agent: Option<String>,
    pub caller: Option<String>,
    pub callee: Option<String>,
    /// A capability selector, such as `orders/*`.
    pub capability: Option<String>,
    pub decisions: Vec<Decision>,
    pub outcomes: Vec<Outcome>,
    pub code: Option<Code>,
    /// Kinds of admin action, such as `approve`. `any` stands for all of them.
    pub actions: Vec<String>,
    /// The id of an approval. It finds the held call, the answers and the call that used it.
    pub approval: Option<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    /// Whether to include allowed handshakes and lists.
    pub housekeeping: bool,
}

impl SearchFilter {
    pub(super) fn matches(&self, record: &Record) -> bool {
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
            && self.matches_decision(record)
            && (self.code.is_none() || self.code == record.code)
            && (self.approval.is_none() || self.approval == record.approval)
            && (self.outcomes.is_empty() || self.outcomes.contains(&record.outcome))
            && self.covers_time(record.time.as_bytes())
            && (self.housekeeping || !is_routine)
    }

    /// An admin action is recorded as `allow`, though it is no call that was allowed.
    fn matches_decision(&self, record: &Record) -> bool {
        let is_action = record.operator.is_some();
        let names_it = |action: &String| action == "any" || record.method.as_ref() == Some(action);
        (self.decisions.is_empty() || (!is_action && self.decisions.contains(&record.decision)))
            && (self.actions.is_empty() || (is_action && self.actions.iter().any(names_it)))
    }

    pub(super) fn covers_time(&self, time: &[u8]) -> bool {
        !self.starts_after(time) && self.until.as_ref().is_none_or(|until| time < until.as_bytes())
    }

    pub(super) fn starts_after(&self, time: &[u8]) -> bool {
        self.since.as_ref().is_some_and(|since| time < since.as_bytes())
    }

    /// Patterns that the raw line of every matching call fits, so that most other lines need no
    /// parsing.
    pub(super) fn prefilters(&self) -> Result<Vec<Regex>, regex::Error> {
        let escape_json = |text: &str| regex::escape(&json!(text).to_string());
        let decisions = self.decisions.iter().map(|decision| match decision {
            // A reply can turn an `allow` into this, on a later line.
            Decision::WouldDeny => "would_deny|allow",
            other => other.as_str(),
        });
        let decisions = decisions.collect::<Vec<_>>().join("|");
        let patterns = [
            self.task.as_deref().map(|task| format!("\"task\":{}", escape_json(task))),
            self.subject.as_deref().map(|subject| format!("\"subject\":{}", escape_json(subject))),
            self.agent.as_deref().map(escape_json),
            self.caller.as_deref().map(|caller| format!("\"caller\":{}", escape_json(caller))),
            self.callee.as_deref().map(|callee| format!("\"agent\":{}", escape_json(callee))),
            self.capability.as_deref().map(|selector| {
                format!("\"capability\":{}", escape_json(selector).replace("\\*", "(?-u:.)*"))
            }),
            self.approval.as_deref().map(|id| format!("\"approval\":{}", escape_json(id))),
            (!self.actions.is_empty()).then(|| "\"operator\":".to_owned()),
            (!decisions.is_empty()).then(|| format!("\"decision\":\"(?:{decisions})\"")),
        ];
        patterns.iter().flatten().map(|pattern| Regex::new(pattern)).collect()
    }
}
