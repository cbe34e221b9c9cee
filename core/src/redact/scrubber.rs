//! Keeps secrets and redacted values out of audit records, and bounds the records' size.

use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::secrets::{KEY_PATTERNS, REPLACEMENT, is_secret_name, is_secret_pair};
use super::walk::{edit_redacted, may_be_json};
use crate::json::Object;
use crate::text::truncate;
use crate::yaml::Diagnostic;

/// A pattern that matches no text.
const NEVER_MATCHES: &str = r"[^\s\S]";
const REDACTED: &str = "[redacted]";
const SECRET: &str = "[secret]";
/// This is enough for a long prompt, and stops one call from putting megabytes on the disk.
const MAX_TEXT_LEN: usize = 16_000;
const MAX_PARSED_TEXT_LEN: usize = 256 << 10;
const MAX_ARGUMENTS_LEN: usize = 64_000;
const BRIEF_ARGUMENTS_LEN: usize = 500;
const MAX_NAME_LEN: usize = 200;
/// Every value costs this much of the budget, so that a million empty values do not fit either.
const VALUE_OVERHEAD: usize = 4;
/// Anything shorter is likelier to be an ordinary word, such as a header's `v2`.
pub const MIN_SECRET_LEN: usize = 8;

/// A predicate that says whether the value under a key must be redacted.
pub(crate) type ShouldRedact<'a> = &'a dyn Fn(&str) -> bool;

/// Redacts the configured credentials, chain tokens, JWTs and well-known API keys, wherever an
/// agent may have pasted them.
#[derive(Clone)]
pub struct Scrubber {
    all: Regex,
    /// Matches only the configured credentials. A caller can hide any text from `all` by shaping it
    /// like a token, but cannot hide it from this pattern.
    credentials: Regex,
}

/// A scrubber that knows no configured credential.
impl Default for Scrubber {
    #[expect(clippy::expect_used, reason = "only constant patterns are compiled")]
    fn default() -> Self {
        static SCRUBBER: LazyLock<Scrubber> =
            LazyLock::new(|| Scrubber::new(&[]).expect("the built-in patterns are valid"));
        SCRUBBER.clone()
    }
}

impl Scrubber {
    pub fn new(secrets: &[String]) -> Result<Self, Diagnostic> {
        let mut secrets: Vec<_> = secrets.iter().filter(|s| s.len() >= MIN_SECRET_LEN).collect();
        // Longest first, so that a secret which contains another is hidden whole.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let literals: Vec<_> = secrets.into_iter().map(|secret| regex::escape(secret)).collect();
        let compile = |others: &[&str]| {
            let patterns: Vec<_> =
                literals.iter().map(String::as_str).chain(others.iter().copied()).collect();
            // The library's error would quote the pattern.
            let regex = RegexBuilder::new(&patterns.join("|")).size_limit(1 << 30).build();
            regex.map_err(|_| {
                Diagnostic::new(
                    "the credentials are too many or too long to be redacted from the audit log",
                )
            })
        };

        Ok(Self { all: compile(KEY_PATTERNS)?, credentials: compile(&[NEVER_MATCHES])? })
    }

    /// A copy of `text` with its secrets redacted, truncated to `limit` characters.
    pub fn scrub_text(&self, text: &str, limit: usize) -> String {
        scrub(&self.all, text, limit)
    }

    pub fn scrub_name(&self, text: &str) -> String {
        self.scrub_text(text, MAX_NAME_LEN)
    }

    pub(crate) fn scrub_name_in_place(&self, text: &mut String) {
        if text.len() > MAX_NAME_LEN || contains_secret(&self.all, text) {
            *text = self.scrub_name(text);
        }
    }

    /// A copy of `args` without the values that `should_redact` chooses, at any depth.
    pub fn scrub_arguments(&self, args: &Object, should_redact: ShouldRedact<'_>) -> Object {
        redacted_copy(&self.all, args, should_redact, MAX_ARGUMENTS_LEN, MAX_TEXT_LEN)
    }

    /// True only if [`Scrubber::scrub_arguments`] would give an exact copy when it hides just the usual
    /// names of secrets.
    pub fn leaves_unchanged(&self, args: &Object) -> bool {
        // Use half the budget, so that no text is truncated for coming near the end of it.
        self.budget_after_object(args, MAX_ARGUMENTS_LEN / 2).is_some()
    }

    fn budget_after_object(&self, object: &Object, budget: usize) -> Option<usize> {
        if is_secret_pair(object, is_secret_name) {
            return None;
        }
        object.iter().try_fold(budget, |budget, (key, value)| {
            if is_secret_name(key) {
                return None;
            }
            self.budget_after_value(value, self.budget_after_text(key, MAX_NAME_LEN, budget)?)
        })
    }

    fn budget_after_value(&self, value: &Value, budget: usize) -> Option<usize> {
        let budget = budget.checked_sub(VALUE_OVERHEAD)?;
        match value {
            Value::String(text) if may_be_json(text) => None,
            Value::String(text) => self.budget_after_text(text, MAX_TEXT_LEN, budget),
            Value::Array(items) => {
                items.iter().try_fold(budget, |budget, v| self.budget_after_value(v, budget))
            }
            Value::Object(members) => self.budget_after_object(members, budget),
            _ => Some(budget),
        }
    }

    fn budget_after_text(&self, text: &str, max_len: usize, budget: usize) -> Option<usize> {
        let budget = budget.checked_sub(text.len() + VALUE_OVERHEAD)?;
        (text.len() <= max_len && !contains_secret(&self.all, text)).then_some(budget)
    }

    /// Like [`Scrubber::scrub_arguments`], but truncates nothing and keeps text that only looks like a
    /// token, so that a caller cannot hide anything from a scorer.
    pub(crate) fn scrub_untruncated(
        &self,
        args: &Object,
        should_redact: ShouldRedact<'_>,
    ) -> Object {
        redacted_copy(&self.credentials, args, should_redact, usize::MAX, usize::MAX)
    }

    /// Truncates arguments that are already redacted, to fit in a list of calls.
    pub(crate) fn brief_arguments(&self, args: &Object) -> Object {
        redacted_copy(&self.all, args, &|_| false, BRIEF_ARGUMENTS_LEN, BRIEF_ARGUMENTS_LEN)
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

fn contains_secret(secrets: &Regex, text: &str) -> bool {
    text.len() >= MIN_SECRET_LEN && secrets.is_match(text)
}

fn scrub(secrets: &Regex, text: &str, limit: usize) -> String {
    if !contains_secret(secrets, text) {
        return truncate(text, limit).into_owned();
    }
    truncate(&secrets.replace_all(text, REPLACEMENT), limit).into_owned()
}

fn redacted_copy(
    secrets: &Regex,
    args: &Object,
    should_redact: ShouldRedact<'_>,
    budget: usize,
    max_text_len: usize,
) -> Object {
    Copier { secrets, should_redact, budget, max_text_len }.object(args)
}

/// Copies arguments, redacting secrets and truncating once the budget is spent.
struct Copier<'a> {
    secrets: &'a Regex,
    should_redact: ShouldRedact<'a>,
    budget: usize,
    max_text_len: usize,
}

impl Copier<'_> {
    fn object(&mut self, object: &Object) -> Object {
        // Small values first, so that padding in one argument cannot push the others out.
        let (small, large): (Vec<_>, Vec<_>) = object.iter().partition(|(_, v)| is_small(v));
        let (mut copies, is_named_secret) =
            (Object::new(), is_secret_pair(object, self.should_redact));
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
        let is_unlimited = self.max_text_len > MAX_TEXT_LEN;
        scrub(self.secrets, key, if is_unlimited { self.max_text_len } else { MAX_NAME_LEN })
    }

    fn member(&mut self, key: &str, value: &Value) -> Value {
        self.spend(key.len().min(MAX_NAME_LEN));
        if (self.should_redact)(key) { REDACTED.into() } else { self.value(value) }
    }

    fn value(&mut self, value: &Value) -> Value {
        match value {
            Value::String(text) => {
                let edited = self.without_redacted_members(text);
                let text = edited.as_ref().unwrap_or(text);
                let copy =
                    scrub(self.secrets, text, self.budget.clamp(MAX_NAME_LEN, self.max_text_len));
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

    /// Python servers read JSON in a string as that JSON. `None` if the text has nothing to redact.
    fn without_redacted_members(&self, text: &str) -> Option<String> {
        if !may_be_json(text) {
            return None;
        }
        // What is too long to parse is too long to keep whole, and its start may hold a secret.
        if text.len() > MAX_PARSED_TEXT_LEN {
            let mut keys = text.split('"').take(MAX_TEXT_LEN).filter(|it| it.len() <= MAX_NAME_LEN);
            return (self.max_text_len <= MAX_TEXT_LEN && keys.any(self.should_redact))
                .then(|| REDACTED.to_owned());
        }
        let (mut json, mut is_edited) = (serde_json::from_str(text).ok()?, false);
        edit_redacted(&mut json, &|key, _| (self.should_redact)(key), &mut |value| {
            (*value, is_edited) = (REDACTED.into(), true)
        });
        is_edited.then(|| json.to_string())
    }

    fn spend(&mut self, characters: usize) {
        self.budget = self.budget.saturating_sub(characters + VALUE_OVERHEAD);
    }
}

fn is_small(value: &Value) -> bool {
    match value {
        Value::String(text) => text.len() <= MAX_NAME_LEN,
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
            (json!({"a": [{"b": text(MAX_TEXT_LEN)}], text(MAX_NAME_LEN): 1}), true),
            (json!({"a": [{"b": text(MAX_TEXT_LEN + 1)}]}), false),
            (json!({"a": {text(MAX_NAME_LEN + 1): 1}}), false),
            (json!({"a": [{"b": "is hunter2-hunter2"}]}), false),
            (json!({"a": {"hunter2-hunter2": 1}}), false),
            (json!({"a": [{"api_key": 1}]}), false),
            (json!({"is_secret": true}), false),
            (json!({"a": format!("authorization: bearer {}", text(30))}), false),
            (json!({"a": "postgres://app:hunter2@db/x"}), false),
            (json!({"name": "Annual Pass", "value": "50", "run": "PWD=/srv; a secret==b"}), true),
            (json!({"a": vec![0; 7000]}), true),
            (json!({"a": vec![0; 17_000]}), false),
            (json!({"a": vec![text(MAX_TEXT_LEN); 5]}), false),
        ];
        for (position, (args, is_unchanged)) in cases.into_iter().enumerate() {
            let args = args.as_object().unwrap();
            assert_eq!(scrubber.leaves_unchanged(args), is_unchanged, "case {position}");
            assert_eq!(
                scrubber.scrub_arguments(args, &is_secret_name) == *args,
                is_unchanged,
                "case {position}"
            );
        }
    }
}
