//! `by`: the values by which a rule keeps separate state.

use std::fmt;

use serde_json::Value;

use crate::cedar::Facts;
use crate::field_path::FieldPath;
use crate::refusal::{Code, Refusal};
use crate::text::to_nfkc;

/// The longest id that is fully normalized. In a longer one, only the case of ASCII letters is
/// ignored.
const MAX_NORMALIZED_ID_LEN: usize = 4096;

/// One entry of a rule's `by`.
#[derive(Debug, Clone, PartialEq)]
pub enum By {
    Caller,
    Origin,
    Subject,
    Task,
    Capability,
    Argument(Argument),
}

/// An argument, under whichever of these names the call has it.
#[derive(Debug, Clone, PartialEq)]
pub struct Argument(pub Vec<FieldPath>);

/// Which spellings of an id count as the same id. A server may or may not read `"017"` as `17`, or
/// ignore case. A rule that restricts calls assumes that it does, and a rule that unlocks calls
/// assumes that it does not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IdMatching {
    Loose,
    Exact,
    /// `Loose` as state format 1 had it, where case is significant.
    Legacy,
    /// Like `Legacy`, for the value in upper case.
    LegacyUpper,
}

impl By {
    /// The sort order of values in a key, so that their order in the file makes no difference.
    pub(super) fn sort_key(&self) -> (u8, Option<&FieldPath>) {
        match self {
            Self::Caller => (0, None),
            Self::Origin => (1, None),
            Self::Subject => (2, None),
            Self::Task => (3, None),
            Self::Capability => (4, None),
            Self::Argument(Argument(names)) => (5, names.iter().min()),
        }
    }

    /// Appends the call's value to `parts`, and returns how many different values it has. Of a list's
    /// values, it takes the one at `choice`, counting round.
    pub(super) fn append_to(
        &self,
        parts: &mut Vec<String>,
        choice: usize,
        facts: &Facts<'_>,
        matching: IdMatching,
    ) -> Result<usize, Refusal> {
        let chain = facts.chain;
        match self {
            Self::Caller => parts.push(facts.caller.to_owned()),
            Self::Origin => parts.push(chain.origin.to_string()),
            Self::Capability => parts.push(facts.capability.name.to_string()),
            Self::Subject => {
                parts.push(chain.user.subject.as_deref().map(str::to_owned).ok_or_else(|| {
                    Refusal::not_allowed("a rule counts by subject, and this chain has no end user")
                })?)
            }
            // A task's name is the origin's choice, and means something only to that origin.
            Self::Task => parts.extend(
                [&chain.origin, chain.user.subject.as_deref().unwrap_or(""), &chain.task]
                    .map(str::to_owned),
            ),
            Self::Argument(argument) => {
                let mut texts = argument.key_texts(facts, matching)?;
                let count = texts.len();
                parts.push(texts.swap_remove(choice % count));
                return Ok(count);
            }
        }
        Ok(1)
    }
}

impl Argument {
    /// The argument's one value, for a rule that cannot take a list.
    pub(super) fn key_text(
        &self,
        facts: &Facts<'_>,
        matching: IdMatching,
    ) -> Result<String, Refusal> {
        match <[String; 1]>::try_from(self.key_texts(facts, matching)?) {
            Ok([only]) => Ok(only),
            Err(_) => Err(self.refusal("must be one value")),
        }
    }

    /// The argument's different values. There is at least one.
    fn key_texts(&self, facts: &Facts<'_>, matching: IdMatching) -> Result<Vec<String>, Refusal> {
        let reader: fn(&Value) -> Option<String> = match matching {
            IdMatching::Loose => normalize_id,
            IdMatching::Exact => exact_id,
            IdMatching::Legacy => normalize_numbers,
            IdMatching::LegacyUpper => |value| Some(normalize_id(value)?.to_uppercase()),
        };
        let mut texts = self.read(facts, reader, "text, a boolean or a number of up to 64 bits")?;
        texts.sort_unstable();
        texts.dedup();
        if texts.is_empty() { Err(self.refusal("is missing")) } else { Ok(texts) }
    }

    /// Reads each of the argument's values with `reader`. `expected` describes what `reader` accepts,
    /// for the refusal.
    pub(super) fn read<T: PartialEq>(
        &self,
        facts: &Facts<'_>,
        reader: fn(&Value) -> Option<T>,
        expected: &str,
    ) -> Result<Vec<T>, Refusal> {
        let mut first = None;
        for path in self.0.iter().filter(|path| path.starts_in(facts.args)) {
            let values = path.values(facts.args).ok_or_else(|| self.refusal("is missing"))?;
            let values: Option<Vec<T>> = values.into_iter().map(reader).collect();
            let values = values.ok_or_else(|| self.refusal(&format!("must be {expected}")))?;
            if first.as_ref().is_some_and(|first| *first != values) {
                return Err(self.refusal("must be equal if more than one is given"));
            }
            first = Some(values);
        }
        first.ok_or_else(|| self.refusal("is missing"))
    }

    fn refusal(&self, reason: &str) -> Refusal {
        Refusal::new(Code::InvalidParam, format!("a rule needs {self}, which {reason}"))
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`{}`", self.0.iter().map(FieldPath::as_str).collect::<Vec<_>>().join("` or `"))
    }
}

pub(super) fn exact_id(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| normalize_numbers(value))
}

/// Normalizes an id, so that spellings that a server may treat as equal give the same text. It
/// ignores case, full-width letters, and a UUID's dashes, braces and `urn:uuid:`.
pub fn normalize_id(value: &Value) -> Option<String> {
    let Value::String(text) = value else { return normalize_numbers(value) };
    let text = match text.trim() {
        // Normalizing can make a text eighteen times as long.
        long if long.len() > MAX_NORMALIZED_ID_LEN || long.is_ascii() => long.to_ascii_lowercase(),
        // Going through upper case makes `ß` equal to `ss`.
        short => to_nfkc(short).trim().to_uppercase().to_lowercase(),
    };
    let digits = text.trim_start_matches("urn:uuid:").replace(['-', '{', '}'], "");
    let is_uuid = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|at| digits.get(at).unwrap_or(""));
    if is_uuid {
        Some(groups.join("-"))
    } else {
        read_as_javascript(&text).or_else(|| normalize_numbers(&text.into()))
    }
}

/// The integer in `1.7e1` or `0x11`, which JavaScript's `Number` accepts.
fn read_as_javascript(text: &str) -> Option<String> {
    if let Some(digits) = text.strip_prefix("0x") {
        return u32::from_str_radix(digits, 16).ok().map(|number| number.to_string());
    }
    let number: f64 = text.parse().ok().filter(|_| text.contains('e'))?;
    (number.fract() == 0.0 && (1.0..9e15).contains(&number.abs())).then(|| number.to_string())
}

/// Normalizes integers, so that `17`, `"17"` and `" 017"` give the same text.
fn normalize_numbers(value: &Value) -> Option<String> {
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

    use super::normalize_id;

    #[test]
    fn spellings_of_one_number_count_together() {
        for value in [
            json!(1700),
            json!("1700"),
            json!(" +01_700 "),
            json!("1700.00"),
            json!("1.7E3"),
            json!("0x6a4"),
        ] {
            assert_eq!(normalize_id(&value).as_deref(), Some("1700"), "{value}");
        }
        assert_eq!(normalize_id(&json!("A-017")).as_deref(), Some("a-017"));
        let uuid = "0a1b2c3d-0000-4000-8000-00000000abcd";
        let bare = uuid.replace('-', "");
        for text in [uuid.to_uppercase(), format!("{{{uuid}}}"), format!("urn:uuid:{uuid}"), bare] {
            assert_eq!(normalize_id(&json!(text)).as_deref(), Some(uuid));
        }
        assert_eq!(normalize_id(&json!("ＡＢ１")), normalize_id(&json!("ab1")));
        assert_eq!(normalize_id(&json!(u64::MAX)), normalize_id(&json!("18446744073709551615")));
        for value in [json!(null), json!([1700]), json!(1e20)] {
            assert_eq!(normalize_id(&value), None, "{value}");
        }
    }
}
