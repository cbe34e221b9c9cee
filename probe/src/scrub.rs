//! Removes secrets and redacted values from everything that a probe reports.

use std::collections::BTreeSet;

use reachgate_core::catalog::contains_name;
use reachgate_core::json::to_text;
use reachgate_core::redact::{
    MIN_SECRET_LEN, Scrubber, edit_redacted, is_secret_name, redacted_values,
};
use serde_json::Value;

const REDACTED: &str = "[redacted]";
/// A shorter value is not hidden, because it would match other text by chance.
const MIN_VALUE_LEN: usize = 4;
const MAX_VALUES: usize = 1000;

/// Hides secrets and the values of redacted fields in text and JSON.
pub(super) struct Redactor {
    scrubber: Scrubber,
    names: Vec<String>,
    /// The values to hide wherever they occur. A server may repeat them under another name, or in a
    /// sentence.
    values: Vec<String>,
}

impl Redactor {
    /// Prepares to hide `secrets`, and the values that `sources` have under `names`. Returns `None`
    /// if there are too many secrets.
    pub(super) fn new<'a>(
        secrets: &[String],
        names: impl Iterator<Item = &'a str>,
        sources: &[&Value],
    ) -> Option<Self> {
        let names: Vec<String> = names.map(str::to_owned).collect();
        let mut found = BTreeSet::new();
        for source in sources {
            let hidden = redacted_values(Value::clone(source), &|name, value| {
                // A model's stream sends each word as a `token`, so a short one is not a secret.
                let is_word = name == "token" && to_text(value).len() < 12;
                is_redacted(&names, name) && !is_word
            });
            found.extend(hidden.iter().flat_map(|value| encoded_forms(value)));
        }
        let mut values = Vec::from_iter(found);
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        values.truncate(MAX_VALUES);
        let long = secrets.iter().filter(|secret| secret.len() >= MIN_SECRET_LEN);
        values.extend(long.flat_map(|secret| encoded_forms(secret)));
        Some(Self { scrubber: Scrubber::new(secrets).ok()?, names, values })
    }

    /// Returns the text, shortened to `limit`, with each hidden value replaced.
    pub(super) fn redact_text(&self, text: &str, limit: usize) -> String {
        let text = self.scrubber.scrub_text(text, limit);
        // Find all values before replacing any, or one could match inside another's replacement.
        let mut is_hidden = vec![false; text.len()];
        for range in self.values.iter().flat_map(|value| find_occurrences(&text, value)) {
            if let Some(bytes) = is_hidden.get_mut(range) {
                bytes.fill(true);
            }
        }
        let (mut shown, mut was_hidden) = (String::new(), false);
        for (position, character) in text.char_indices() {
            let hides = is_hidden.get(position) == Some(&true);
            match (hides, std::mem::replace(&mut was_hidden, hides)) {
                (false, _) => shown.push(character),
                (true, false) => shown.push_str(REDACTED),
                (true, true) => {}
            }
        }
        shown
    }

    /// Returns a redacted and shortened copy of a JSON object.
    pub(super) fn redact_object(&self, object: &Value) -> Value {
        let copy = object.as_object().map(|members| {
            self.scrubber.scrub_arguments(members, &|name| is_redacted(&self.names, name))
        });
        let mut copy = Value::from(copy);
        self.redact_in_place(&mut copy);
        copy
    }

    /// Redacts an audit record. Field names are matched only inside `args`, not among the record's
    /// own fields.
    pub(super) fn redact_record(&self, mut record: Value) -> Value {
        self.redact_in_place(&mut record);
        if let Some(args) = record.get_mut("args") {
            *args = self.redact_object(args);
        }
        record
    }

    /// Hides the known values wherever they occur, whatever their names.
    fn redact_in_place(&self, value: &mut Value) {
        edit_redacted(value, &|_, _| true, &mut |value| match value {
            Value::String(text) => *text = self.redact_text(text, usize::MAX),
            number if self.values.contains(&number.to_string()) => *number = REDACTED.into(),
            _ => {}
        });
    }
}

fn is_redacted(names: &[String], name: &str) -> bool {
    contains_name(names, name) || is_secret_name(name)
}

/// Returns the ranges of `text` that hold all of `value`, or a start of it that `…` cuts short.
fn find_occurrences<'a>(
    text: &'a str,
    value: &'a str,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let head = value.get(..value.ceil_char_boundary(MIN_VALUE_LEN)).unwrap_or(value);
    let mut start = 0;
    let cut = text.match_indices('…').filter_map(move |(end, mark)| {
        let piece = text.get(std::mem::replace(&mut start, end + mark.len())..end)?;
        let mut tails = piece.match_indices(head).filter_map(|(from, _)| piece.get(from..));
        tails.find(|tail| value.starts_with(tail)).map(|tail| end - tail.len()..end)
    });
    text.match_indices(value).map(|(from, _)| from..from + value.len()).chain(cut)
}

/// Returns the forms that a value can take: as it is, escaped in JSON, and joined into one line.
fn encoded_forms(text: &str) -> impl Iterator<Item = String> + use<> {
    let quoted = Value::from(text).to_string();
    let escaped = quoted.get(1..quoted.len() - 1).unwrap_or(text).to_owned();
    let on_one_line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    BTreeSet::from([on_one_line(text), on_one_line(&escaped), text.to_owned(), escaped])
        .into_iter()
        .filter(|form| form.len() >= MIN_VALUE_LEN)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::failure::excerpt;

    #[test]
    fn no_part_of_a_value_is_left_wherever_an_excerpt_cuts_it() {
        let (secret, value) = ("sk-live-0123456789abcdef", "口令  is \"hunter2\"\nand more");
        let reply = json!({"password": value});
        let scrubber = Redactor::new(&[secret.to_owned()], [].into_iter(), &[&reply]).unwrap();
        for hidden in [secret, value, &json!(value).to_string().replace("\"口", "口")] {
            for before in 150..197 {
                let start = "-".repeat(before);
                let shown = scrubber.redact_text(&excerpt(&format!("{start}{hidden}")), 2000);
                let rest = shown.strip_prefix(&start).unwrap().trim_end_matches(['…', '"']);
                assert!([REDACTED, "[secret]"].contains(&rest), "{shown}");
            }
        }
    }

    #[test]
    fn values_that_spell_the_marker_do_not_make_a_text_grow() {
        let reply = json!({"password": ["HTTP", "reda", "cted", "reda", "[red", "cted"]});
        let scrubber = Redactor::new(&[], [].into_iter(), &[&reply]).unwrap();
        assert_eq!(scrubber.redact_text("HTTP 200", 2000), "[redacted] 200");
    }
}
