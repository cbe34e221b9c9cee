//! Helpers for displaying and comparing untrusted text.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use serde_json::{Map, Value};

/// Escapes whatever could move a terminal's cursor, hide text or reorder it.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_deceptive) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' => shown.push_str("\\n"),
            '\r' => shown.push_str("\\r"),
            '\t' => shown.push_str("\\t"),
            hidden if is_deceptive(hidden) => shown.extend(hidden.escape_unicode()),
            plain => shown.push(plain),
        }
    }
    Cow::Owned(shown)
}

/// Indented JSON, with the escapes of [`printable_json`].
pub fn printable_indented_json(value: &serde_json::Value) -> String {
    format!("{value:#}").lines().map(printable_json).collect::<Vec<_>>().join("\n")
}

/// JSON text in which the characters that [`printable`] hides are `\u` escapes.
/// It parses to the same value as `json`, which must be on one line.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    if !json.contains(is_deceptive) {
        return Cow::Borrowed(json);
    }
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if is_deceptive(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(shown, "\\u{unit:04x}");
            }
        } else {
            shown.push(character);
        }
    }
    Cow::Owned(shown)
}

fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{061c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}'
            | '\u{00ad}' | '\u{034f}' | '\u{115f}' | '\u{1160}' | '\u{180e}' | '\u{3164}' | '\u{ffa0}'
            | '\u{feff}' | '\u{e0000}'..='\u{e01ef}')
}

/// At most `limit` characters of `text`, followed by `…` if there were more.
pub fn truncate(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return Cow::Borrowed(text);
    }
    match text.char_indices().nth(limit).and_then(|(end, _)| text.get(..end)) {
        Some(start) => Cow::Owned(format!("{start}…")),
        None => Cow::Borrowed(text),
    }
}

/// Arguments on one line. Each value is cut by itself, so that a long one hides no other.
pub fn format_arguments(args: &Map<String, Value>, max_value_len: usize) -> String {
    let pair = |(name, value): (&String, &Value)| match value {
        Value::String(text) => format!("{name}={}", Value::from(truncate(text, max_value_len))),
        other => format!("{name}={}", truncate(&other.to_string(), max_value_len)),
    };
    printable(&args.iter().map(pair).collect::<Vec<_>>().join(" ")).into_owned()
}

/// A length of time as the configuration would spell it: in days, and never in months.
pub fn format_duration(length: Duration) -> String {
    let day = Duration::from_secs(24 * 3600);
    let days = length.as_secs() / day.as_secs();
    match length.saturating_sub(day.saturating_mul(days.try_into().unwrap_or(u32::MAX))) {
        rest if days == 0 => humantime::format_duration(rest).to_string(),
        Duration::ZERO => format!("{days}d"),
        rest => format!("{days}d {}", humantime::format_duration(rest)),
    }
}

/// A peer's text, escaped, shortened and put in backticks for use in a message.
pub fn quoted(text: &str) -> String {
    format!("`{}`", printable(&truncate(text, 80)))
}

/// The form in which lenient parsers compare keys: no case and no underscores.
pub fn fold_key(key: &str) -> String {
    if key.is_ascii() {
        return key.chars().filter(|c| *c != '_').map(|c| c.to_ascii_lowercase()).collect();
    }
    // Upper-casing first maps `ſ` to `s`, as Go's JSON decoder does.
    key.chars()
        .filter(|character| *character != '_')
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect()
}

/// Whether two keys have the same [`fold_key`]. Most differ in their first letter, and cost no copy.
pub(crate) fn is_same_key(one: &str, other: &str) -> bool {
    if !(one.is_ascii() && other.is_ascii()) {
        return fold_key(one) == fold_key(other);
    }
    let [one, other] = [one, other]
        .map(|key| key.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase()));
    one.eq(other)
}

/// NFKC, in which full-width letters and the like are the plain ones.
pub(crate) fn to_nfkc(text: &str) -> Cow<'_, str> {
    icu_normalizer::ComposingNormalizerBorrowed::new_nfkc().normalize(text)
}

pub fn hex(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(2 * bytes.len());
    push_hex(&mut text, bytes);
    text
}

pub fn push_hex(text: &mut String, bytes: &[u8]) {
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    for bytes in bytes.chunks(32) {
        let mut digits = [[0; 2]; 32];
        for (pair, byte) in digits.iter_mut().zip(bytes) {
            *pair = [digit(byte >> 4), digit(byte & 15)];
        }
        let digits = digits.as_flattened().get(..2 * bytes.len()).unwrap_or_default();
        text.push_str(std::str::from_utf8(digits).unwrap_or_default());
    }
}

/// Help for a name that is not among `known`: the nearest one, or else the list.
pub fn suggest_name<S: AsRef<str>>(given: &str, known: impl IntoIterator<Item = S>) -> String {
    const MAX_LISTED: usize = 32;
    let mut seen = std::collections::HashSet::new();
    let known: Vec<S> =
        known.into_iter().filter(|name| seen.insert(name.as_ref().to_owned())).collect();
    let distance =
        |name: &S| strsim::damerau_levenshtein(&fold_key(given), &fold_key(name.as_ref()));
    let max_distance = (given.chars().count() / 3).clamp(1, 3);
    match known.iter().min_by_key(|name| distance(name)) {
        None => "there are none to choose from".to_owned(),
        Some(name) if distance(name) <= max_distance => {
            format!("did you mean `{}`?", name.as_ref())
        }
        Some(_) => {
            let names: Vec<_> =
                known.iter().take(MAX_LISTED).map(|name| format!("`{}`", name.as_ref())).collect();
            let more = if known.len() > MAX_LISTED { ", …" } else { "" };
            format!("expected one of {}{more}", names.join(", "))
        }
    }
}

/// Joins the first `shown` names and counts the rest, as in "a, b and 3 more".
pub fn join_truncated<S: AsRef<str>>(names: &[S], shown: usize) -> String {
    let first: Vec<&str> = names.iter().take(shown).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Formats a count with its noun: `1 call`, `2 calls`.
pub fn pluralize(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Turns `refund_order` or `refundOrder` into `refund order`.
pub fn split_identifier(name: &str) -> String {
    let mut text = String::new();
    let mut after_lower_case = false;
    for character in name.chars() {
        if matches!(character, '_' | '-') {
            text.push(' ');
        } else if after_lower_case && character.is_uppercase() {
            text.push(' ');
            text.extend(character.to_lowercase());
        } else {
            text.push(character);
        }
        after_lower_case = character.is_lowercase();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_reordering_marks_become_visible() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}库存"), "a\\u{1b}[2J\\n\\u{202e}库存");
    }

    #[test]
    fn printable_json_keeps_its_value() {
        let value = serde_json::json!("a\u{9b}2J\u{202e}\u{e0041}");
        let json = value.to_string();
        let shown = printable_json(&json);
        assert!(shown.is_ascii());
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), value);
    }

    #[test]
    fn long_times_are_in_days() {
        assert_eq!(
            [90, 90 * 86_400, 90_000].map(|s| format_duration(Duration::from_secs(s))),
            ["1m 30s", "90d", "1d 1h"]
        );
    }

    #[test]
    fn shortening_counts_characters() {
        assert_eq!(truncate("库存查询", 2), "库存…");
        assert_eq!(truncate("库存", 2), "库存");
    }

    #[test]
    fn folding_joins_the_spellings_that_servers_confuse() {
        assert_eq!(fold_key("partſ"), "parts");
        assert_eq!(fold_key("tas\u{212a}Id"), fold_key("task_id"));
    }
}
