//! Reads the almost-JSON that real servers write and real clients accept.
//!
//! JavaScript writes half of a surrogate pair when it cuts a text, and Python writes `NaN`. A reply
//! with one of these still tells how the call ended, and may hold a list that has to be filtered.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// serde_json stops at a depth of 128, and no decision reads nearly that deep.
const MAX_DEPTH: usize = 120;

/// A reply that has been parsed leniently.
pub struct Parsed {
    pub value: Value,
    /// The repaired text, if the bytes were not UTF-8. Decoders repair invalid bytes differently,
    /// so the caller is sent this text instead of the original.
    pub repaired: Option<Vec<u8>>,
}

/// Parses `json`, and repairs it first if it is not valid as it stands.
pub fn parse(json: &[u8]) -> Option<Parsed> {
    if let Ok(value) = serde_json::from_slice(json) {
        return Some(Parsed { value, repaired: None });
    }
    let text = String::from_utf8_lossy(json);
    let value = serde_json::from_str(&repair(text.trim_start_matches('\u{feff}'))?).ok()?;
    let repaired = matches!(text, Cow::Owned(_)).then(|| text.into_owned().into_bytes());
    Some(Parsed { value, repaired })
}

/// False if no parser, in any encoding, could find an object in `bytes`.
pub fn may_hold_an_object(bytes: &[u8]) -> bool {
    bytes.contains(&b'{')
}

/// Rewrites almost-JSON as JSON. A lone surrogate becomes U+FFFD, and a value nested too deep
/// becomes null. A number that is not finite becomes a string, so a condition that compares it
/// fails.
fn repair(json: &str) -> Option<String> {
    static TOKENS: LazyLock<Option<[Regex; 2]>> = LazyLock::new(|| {
        let values = r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity|-?[0-9][0-9.eE+-]*|[\[\]{}]"#;
        let escapes = r"(?i)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\.";
        Some([Regex::new(values).ok()?, Regex::new(escapes).ok()?])
    });
    let [values, escapes] = TOKENS.as_ref()?;
    let escape = |found: &Captures<'_>| match found.get(1) {
        Some(_lone_surrogate) => r"\ufffd".to_owned(),
        None => found.get_match().as_str().to_owned(),
    };
    let (mut repaired, mut offset, mut depth) = (String::with_capacity(json.len()), 0, 0_usize);
    for found in values.find_iter(json) {
        let (token, was_kept) = (found.as_str(), depth <= MAX_DEPTH);
        depth = match token {
            "[" | "{" => depth + 1,
            "]" | "}" => depth.checked_sub(1)?,
            _ => depth,
        };
        let between = json.get(std::mem::replace(&mut offset, found.end())..found.start())?;
        if was_kept {
            repaired += between;
            repaired += &match token {
                _ if depth > MAX_DEPTH => "null".into(),
                text if text.starts_with('"') => escapes.replace_all(text, escape),
                number if number.parse().is_ok_and(|n: f64| !n.is_finite()) => {
                    format!("\"{number}\"").into()
                }
                other => other.into(),
            };
        }
    }
    Some(repaired + json.get(offset..)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::parse;

    #[test]
    fn what_real_servers_write_is_read_and_nothing_else_changes() {
        let reply = br#"{"a": "\ud83d", "b": "\ud83d\ude00\uDC00 \\ud83d NaN", "c": [NaN, -Infinity, 1e999, -1.5]}"#;
        let parsed = parse(reply).unwrap();
        let expected = json!({
            "a": "\u{fffd}", "b": "\u{1f600}\u{fffd} \\ud83d NaN",
            "c": ["NaN", "-Infinity", "1e999", -1.5],
        });
        assert_eq!((parsed.value, parsed.repaired), (expected, None));
        assert_eq!(parse(b"\xef\xbb\xbf[1]").unwrap().value, json!([1]));
        assert_eq!(parse(b"\"\xff\"").unwrap().repaired.unwrap(), "\"\u{fffd}\"".as_bytes());
        let deep = format!("[{}1{}, 2]", "[".repeat(500), "]".repeat(500));
        assert_eq!(parse(deep.as_bytes()).unwrap().value[1], 2);
        assert!(parse(b"{").is_none() && parse(b"Accepted").is_none());
    }
}
