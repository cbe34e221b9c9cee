//! `by`: what a rule keeps separate memories for.

use std::fmt;

use serde_json::Value;

use crate::policy::Facts;
use crate::refusal::{Code, Refusal};

/// One thing that a rule keeps separate counts by.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum By {
    Caller,
    Origin,
    Subject,
    Task,
    Capability,
    Argument(Argument),
}

/// An argument, under whichever of these names the call has it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Argument(pub(crate) Vec<String>);

/// Which spellings of an id are one. A server may or may not read `"017"` as `17`, so a rule that
/// restricts takes it that it does, and one that gives leave that it does not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    Any,
    Exact,
}

impl By {
    pub(super) fn append_to(
        &self,
        parts: &mut Vec<String>,
        facts: &Facts<'_>,
        spelling: Spelling,
    ) -> Result<(), Refusal> {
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
            Self::Argument(argument) => parts.push(argument.identity(facts, spelling)?),
        }
        Ok(())
    }
}

impl Argument {
    pub(super) fn identity(
        &self,
        facts: &Facts<'_>,
        spelling: Spelling,
    ) -> Result<String, Refusal> {
        let reader = if spelling == Spelling::Any { identity_of } else { exact_text_of };
        self.read(facts, reader, "text, a boolean or a number of up to 64 bits")
    }

    /// `expected` says what `reader` accepts.
    pub(super) fn read<T: PartialEq>(
        &self,
        facts: &Facts<'_>,
        reader: fn(&Value) -> Option<T>,
        expected: &str,
    ) -> Result<T, Refusal> {
        let refuse = |problem: &str| {
            let cause = format!("a rule needs {self}, which {problem}");
            Refusal::new(Code::InvalidParam, cause)
        };
        let mut values = self.0.iter().filter_map(|name| facts.args.get(name)).map(reader);
        let first = values.next().ok_or_else(|| refuse("is missing"))?;
        let first = first.ok_or_else(|| refuse(&format!("must be {expected}")))?;
        if values.any(|other| other.as_ref() != Some(&first)) {
            return Err(refuse("disagree"));
        }
        Ok(first)
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`{}`", self.0.join("` or `"))
    }
}

pub(super) fn exact_text_of(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| identity_of(value))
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
        Value::Number(_) | Value::Bool(_) if !value.is_f64() || crate::json::is_exact(value) => {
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
        assert_eq!(identity_of(&json!(u64::MAX)), identity_of(&json!("18446744073709551615")));
        for value in [json!(null), json!([1700]), json!(1e20)] {
            assert_eq!(identity_of(&value), None, "{value}");
        }
    }
}
