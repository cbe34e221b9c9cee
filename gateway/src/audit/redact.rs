//! Keeps secrets and redacted values out of audit records, and bounds the records' size.

use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::secrets::{KEPT, KEY_PATTERNS, is_secret_name, names_a_secret};
use crate::chain::token;
use crate::identity::JWT_PATTERN;
use crate::json::Object;
use crate::text::shortened;
use crate::yaml::Problem;

/// A pattern that matches no text.
const NOTHING: &str = r"[^\s\S]";
const REDACTED: &str = "[redacted]";
const SECRET: &str = "[secret]";
/// This is enough for a long prompt, and stops one call from putting megabytes on the disk.
const LONGEST_TEXT: usize = 16_000;
const LONGEST_ARGUMENTS: usize = 64_000;
const BRIEF_ARGUMENTS: usize = 500;
const LONGEST_NAME: usize = 200;
/// Every value costs this much of the budget, so that a million empty values do not fit either.
const COST_OF_A_VALUE: usize = 4;
/// Anything shorter is likelier to be an ordinary word, such as a header's `v2`.
pub(crate) const SHORTEST_SECRET: usize = 8;

/// A predicate that says whether the value under a key must be redacted.
pub(crate) type Hides<'a> = &'a dyn Fn(&str) -> bool;

/// Redacts the configured credentials, chain tokens, JWTs and well-known API keys, wherever an
/// agent may have pasted them.
#[derive(Clone)]
pub(crate) struct Scrubber {
    all: Regex,
    /// Matches only the configured credentials. A caller can hide any text from `all` by shaping it
    /// like a token, but cannot hide it from this pattern.
    credentials: Regex,
}

impl Scrubber {
    pub(crate) fn new(secrets: &[String]) -> Result<Self, Problem> {
        let mut secrets: Vec<_> = secrets.iter().filter(|s| s.len() >= SHORTEST_SECRET).collect();
        // Longest first, so that a secret which contains another is hidden whole.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let literals: Vec<_> = secrets.into_iter().map(|secret| regex::escape(secret)).collect();
        let with = |others: &[&str]| {
            let patterns: Vec<_> =
                literals.iter().map(String::as_str).chain(others.iter().copied()).collect();
            // The library's error would quote the pattern.
            let regex = RegexBuilder::new(&patterns.join("|")).size_limit(1 << 30).build();
            regex.map_err(|_| {
                Problem::new(
                    "the credentials are too many or too long to be redacted from the audit log",
                )
            })
        };
        let forms = [&[token::PATTERN, JWT_PATTERN], KEY_PATTERNS].concat();
        Ok(Self { all: with(&forms)?, credentials: with(&[NOTHING])? })
    }

    /// A copy of `text` with its secrets redacted, truncated to `limit` characters.
    pub(crate) fn text(&self, text: &str, limit: usize) -> String {
        scrubbed(&self.all, text, limit)
    }

    pub(crate) fn name(&self, text: &str) -> String {
        self.text(text, LONGEST_NAME)
    }

    /// A copy of `args` without the values that `hides` chooses, at any depth.
    pub(crate) fn arguments(&self, args: &Object, hides: Hides<'_>) -> Object {
        copy(&self.all, args, hides, LONGEST_ARGUMENTS, LONGEST_TEXT)
    }

    /// True only if [`Scrubber::arguments`] would give an exact copy when it hides just the usual
    /// names of secrets.
    pub(crate) fn keeps_whole(&self, args: &Object) -> bool {
        // Use half the budget, so that no text is truncated for coming near the end of it.
        self.room_after_members(args, LONGEST_ARGUMENTS / 2).is_some()
    }

    fn room_after_members(&self, object: &Object, budget: usize) -> Option<usize> {
        if names_a_secret(object, is_secret_name) {
            return None;
        }
        object.iter().try_fold(budget, |budget, (key, value)| {
            if is_secret_name(key) {
                return None;
            }
            self.room_after(value, self.room_after_text(key, LONGEST_NAME, budget)?)
        })
    }

    fn room_after(&self, value: &Value, budget: usize) -> Option<usize> {
        let budget = budget.checked_sub(COST_OF_A_VALUE)?;
        match value {
            Value::String(text) => self.room_after_text(text, LONGEST_TEXT, budget),
            Value::Array(items) => {
                items.iter().try_fold(budget, |budget, v| self.room_after(v, budget))
            }
            Value::Object(members) => self.room_after_members(members, budget),
            _ => Some(budget),
        }
    }

    fn room_after_text(&self, text: &str, longest: usize, budget: usize) -> Option<usize> {
        let budget = budget.checked_sub(text.len() + COST_OF_A_VALUE)?;
        (text.len() <= longest && !holds_a_secret(&self.all, text)).then_some(budget)
    }

    /// Like [`Scrubber::arguments`], but truncates nothing and keeps text that only looks like a
    /// token, so that a caller cannot hide anything from a scorer.
    pub(crate) fn whole_arguments(&self, args: &Object, hides: Hides<'_>) -> Object {
        copy(&self.credentials, args, hides, usize::MAX, usize::MAX)
    }

    /// Truncates arguments that are already redacted, to fit in a list of calls.
    pub(crate) fn brief_arguments(&self, args: &Object) -> Object {
        copy(&self.all, args, &|_| false, BRIEF_ARGUMENTS, BRIEF_ARGUMENTS)
    }
}

/// Whether a recorded value is not, or may not be, what was sent.
pub fn is_altered(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            text == REDACTED
                || text.contains(SECRET)
                || text.ends_with('…')
                || text.starts_with("… ")
        }
        Value::Array(items) => items.iter().any(is_altered),
        Value::Object(members) => members.contains_key("…") || members.values().any(is_altered),
        _ => false,
    }
}

fn holds_a_secret(secrets: &Regex, text: &str) -> bool {
    text.len() >= SHORTEST_SECRET && secrets.is_match(text)
}

fn scrubbed(secrets: &Regex, text: &str, limit: usize) -> String {
    if !holds_a_secret(secrets, text) {
        return shortened(text, limit).into_owned();
    }
    shortened(&secrets.replace_all(text, KEPT), limit).into_owned()
}

fn copy(
    secrets: &Regex,
    args: &Object,
    hides: Hides<'_>,
    budget: usize,
    longest_text: usize,
) -> Object {
    Copier { secrets, hides, budget, longest_text }.object(args)
}

/// Copies arguments, redacting secrets and truncating once the budget is spent.
struct Copier<'a> {
    secrets: &'a Regex,
    hides: Hides<'a>,
    budget: usize,
    longest_text: usize,
}

impl Copier<'_> {
    fn object(&mut self, object: &Object) -> Object {
        // Small values first, so that padding in one argument cannot push the others out.
        let (small, large): (Vec<_>, Vec<_>) = object.iter().partition(|(_, v)| is_small(v));
        let (mut copies, is_named_secret) = (Object::new(), names_a_secret(object, self.hides));
        for (key, value) in small.into_iter().chain(large) {
            if self.budget == 0 {
                break;
            }
            let is_hidden = is_named_secret && key == "value";
            copies.insert(
                key.clone(),
                if is_hidden { REDACTED.into() } else { self.member(key, value) },
            );
        }
        let left_out = object.len() - copies.len();
        let in_order = object.keys().filter_map(|key| Some((key, copies.swap_remove(key)?)));
        let mut copy: Object = in_order.map(|(key, v)| (self.key(key), v)).collect();
        if left_out > 0 {
            copy.insert("…".to_owned(), format!("{left_out} more").into());
        }
        copy
    }

    fn key(&self, key: &str) -> String {
        let is_uncut = self.longest_text > LONGEST_TEXT;
        scrubbed(self.secrets, key, if is_uncut { self.longest_text } else { LONGEST_NAME })
    }

    fn member(&mut self, key: &str, value: &Value) -> Value {
        self.spend(key.len().min(LONGEST_NAME));
        if (self.hides)(key) { REDACTED.into() } else { self.value(value) }
    }

    fn value(&mut self, value: &Value) -> Value {
        match value {
            Value::String(text) => {
                let copy = scrubbed(
                    self.secrets,
                    text,
                    self.budget.clamp(LONGEST_NAME, self.longest_text),
                );
                self.spend(copy.chars().count());
                copy.into()
            }
            Value::Array(items) => {
                self.spend(0);
                let copy = |item| (self.budget > 0).then(|| self.value(item));
                let mut copies: Vec<Value> = items.iter().map_while(copy).collect();
                if copies.len() < items.len() {
                    copies.push(format!("… {} more", items.len() - copies.len()).into());
                }
                copies.into()
            }
            Value::Object(object) => {
                self.spend(0);
                self.object(object).into()
            }
            scalar => {
                self.spend(0);
                scalar.clone()
            }
        }
    }

    fn spend(&mut self, characters: usize) {
        self.budget = self.budget.saturating_sub(characters + COST_OF_A_VALUE);
    }
}

fn is_small(value: &Value) -> bool {
    match value {
        Value::String(text) => text.len() <= LONGEST_NAME,
        Value::Array(_) | Value::Object(_) => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn arguments_are_kept_whole_only_if_a_copy_would_be() {
        let scrubber = Scrubber::new(&["hunter2-hunter2".to_owned()]).unwrap();
        let text = |length| "x".repeat(length);
        let cases = [
            (json!({"a": [{"b": text(LONGEST_TEXT)}], text(LONGEST_NAME): 1}), true),
            (json!({"a": [{"b": text(LONGEST_TEXT + 1)}]}), false),
            (json!({"a": {text(LONGEST_NAME + 1): 1}}), false),
            (json!({"a": [{"b": "is hunter2-hunter2"}]}), false),
            (json!({"a": {"hunter2-hunter2": 1}}), false),
            (json!({"a": [{"api_key": 1}]}), false),
            (json!({"is_secret": true}), false),
            (json!({"a": "postgres://app:hunter2@db/x"}), false),
            (json!({"name": "Annual Pass", "value": "50", "run": "PWD=/srv; a secret==b"}), true),
            (json!({"a": vec![0; 7000]}), true),
            (json!({"a": vec![0; 17_000]}), false),
            (json!({"a": vec![text(LONGEST_TEXT); 5]}), false),
        ];
        for (position, (args, is_whole)) in cases.into_iter().enumerate() {
            let args = args.as_object().unwrap();
            assert_eq!(scrubber.keeps_whole(args), is_whole, "case {position}");
            assert_eq!(
                scrubber.arguments(args, &is_secret_name) == *args,
                is_whole,
                "case {position}"
            );
        }
    }
}
