//! Rules: limits that remember earlier calls.
//!
//! A rule never changes the state. It looks at a window of marks and answers with a refusal, or
//! with the mark that the call would leave.

mod conflict;
mod rate;

use serde_json::Value;

pub(crate) use conflict::Conflict;
pub(crate) use rate::Rate;

use crate::config::{Name, Selection};
use crate::id::Time;
use crate::keys::{Digest, Keys};
use crate::policy::{Condition, Facts};
use crate::refusal::{Code, Refusal};
use crate::state::{Mark, Window};

pub(crate) struct Rule {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) calls: Selection,
    pub(crate) when: Option<Condition>,
    pub(crate) then: Then,
    pub(crate) by: Vec<By>,
}

pub(crate) enum Kind {
    Rate(Rate),
    Conflict(Conflict),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    Deny,
    Log,
}

/// One thing that a rule keeps separate counts by.
#[derive(Debug, Clone)]
pub(crate) enum By {
    Caller,
    Origin,
    Subject,
    Task,
    Capability,
    /// An argument, under whichever of these names the call has it.
    Argument(Vec<String>),
}

impl Rule {
    /// The key of the window that the call counts in, or `None` if the rule is not about it.
    pub(crate) fn key(&self, facts: &Facts<'_>, keys: &Keys) -> Result<Option<Digest>, Refusal> {
        let blame = |refusal| self.blame(refusal);
        if !self.calls.contains(&facts.capability.name)
            || !self.when.as_ref().map_or(Ok(true), |when| when.holds(facts)).map_err(blame)?
        {
            return Ok(None);
        }
        let kind = match self.kind {
            Kind::Rate(_) => "rate",
            Kind::Conflict(_) => "conflict",
        };
        let mut parts = vec![kind.to_owned(), self.name.to_string()];
        for by in &self.by {
            by.append_to(&mut parts, facts).map_err(blame)?;
        }
        Ok(Some(keys.digest(parts)))
    }

    pub(crate) fn check(
        &self,
        window: Window<'_>,
        capability: &Name,
        now: Time,
    ) -> Result<Mark, Refusal> {
        match &self.kind {
            Kind::Rate(rate) => rate.check(window, now),
            Kind::Conflict(conflict) => conflict.check(window, capability, now),
        }
        .map_err(|refusal| self.blame(refusal))
    }

    /// How long a call counts.
    pub(crate) fn window(&self) -> std::time::Duration {
        match &self.kind {
            Kind::Rate(rate) => rate.per,
            Kind::Conflict(conflict) => conflict.within,
        }
    }

    fn blame(&self, refusal: Refusal) -> Refusal {
        Refusal { rule: Some(self.name.clone()), ..refusal }
    }
}

impl By {
    fn append_to(&self, parts: &mut Vec<String>, facts: &Facts<'_>) -> Result<(), Refusal> {
        let chain = facts.chain;
        match self {
            Self::Caller => parts.push(facts.caller.to_owned()),
            Self::Origin => parts.push(chain.origin.to_string()),
            Self::Capability => parts.push(facts.capability.name.to_string()),
            Self::Subject => {
                parts.push(chain.user.subject.as_deref().map(str::to_owned).ok_or_else(|| {
                    Refusal::not_allowed("a rule counts by subject, and this chain has none")
                })?)
            }
            // A task's name is the origin's choice, and means something only to that origin.
            Self::Task => parts.extend(
                [&chain.origin, chain.user.subject.as_deref().unwrap_or(""), &chain.task]
                    .map(str::to_owned),
            ),
            Self::Argument(names) => parts.push(argument(names, facts)?),
        }
        Ok(())
    }
}

fn argument(names: &[String], facts: &Facts<'_>) -> Result<String, Refusal> {
    let refuse = |problem: &str| {
        let cause = format!("a rule counts by `{}`, which {problem}", names.join("` or `"));
        Refusal::new(Code::InvalidParam, cause)
    };
    let mut values = names.iter().filter_map(|name| facts.args.get(name)).map(identity_of);
    let first = values.next().ok_or_else(|| refuse("is missing"))?;
    let first = first.ok_or_else(|| refuse("must be text, a boolean or a number up to 2^53"))?;
    if values.any(|other| other.as_ref() != Some(&first)) {
        return Err(refuse("disagree"));
    }
    Ok(first)
}

/// One text for all the spellings that a server may read as one id: `17`, `"17"` and `" 017"`.
fn identity_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => {
            let text = text.trim();
            let whole = match text.split_once('.') {
                Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') => whole,
                _ => text,
            };
            let integer = whole.replace('_', "").parse::<i128>();
            Some(integer.map_or_else(|_| text.to_owned(), |integer| integer.to_string()))
        }
        Value::Number(_) | Value::Bool(_) if crate::json::is_exact(value) => {
            Some(value.to_string())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::identity_of;

    #[test]
    fn spellings_of_one_number_count_together() {
        for value in [json!(1700), json!("1700"), json!(" +01_700 "), json!("1700.00")] {
            assert_eq!(identity_of(&value).as_deref(), Some("1700"), "{value}");
        }
        assert_eq!(identity_of(&json!("A-017")).as_deref(), Some("A-017"));
        for value in [json!(null), json!([1700]), json!(9_007_199_254_740_993_u64)] {
            assert_eq!(identity_of(&value), None, "{value}");
        }
    }
}
