//! A text that is held to the start of a path must not be able to lead out of it.
//!
//! `/docs/../secret` starts with `/docs/`, and a server reads it as `/secret`.

use percent_encoding::percent_decode;
use serde_json::Value;

use crate::json::Object;
use crate::text::compatibility_form;

/// No server decodes a path more often than this. A text that still has escapes then is refused.
const MOST_DECODINGS: usize = 8;
/// An argument whose name has one of these is a path, even where its prefix has no slash.
const PATH_WORDS: &[&str] = &["path", "file", "dir", "folder", "url", "uri"];
/// In place of a key, for every item of a list.
pub(crate) const EACH_ITEM: &str = "[]";

pub(crate) struct PathPrefix {
    /// The keys that lead to the text, from the argument's name on.
    keys: Vec<String>,
    prefix: String,
}

impl PathPrefix {
    /// `prefix` is what a pattern asks for before its first wildcard, and `rest` is its other
    /// literal text. `None` unless that makes the argument a path.
    pub(crate) fn new(keys: Vec<String>, prefix: String, rest: &str) -> Option<Self> {
        let name = keys.iter().rfind(|key| *key != EACH_ITEM)?.to_lowercase();
        let is_named_so = PATH_WORDS.iter().any(|word| name.contains(word));
        let is_folder = |text: &str| {
            text.contains(['/', '\\']) && text.contains(|c: char| !matches!(c, '/' | '\\'))
        };
        let has_start = prefix.contains(|c: char| !matches!(c, '/' | '\\'));
        (is_folder(&prefix) || (is_named_so && (has_start || is_folder(rest))))
            .then_some(Self { keys, prefix })
    }

    /// The argument's name, if its value has a dot segment that the prefix does not have.
    pub(crate) fn is_left_by(&self, args: &Object) -> Option<&str> {
        let (name, keys) = self.keys.split_first()?;
        self.leads_out(args.get(name)?, keys).then_some(name)
    }

    fn leads_out(&self, value: &Value, keys: &[String]) -> bool {
        match (value, keys.split_first()) {
            (Value::String(text), None) => {
                // The prefix may end inside a segment, and may have dot segments of its own.
                let folder = self.prefix.trim_end_matches(|c| !matches!(c, '/' | '\\'));
                has_dot_segment(text.strip_prefix(folder).unwrap_or(text))
            }
            (Value::Array(items), Some((_, keys))) => {
                items.iter().any(|item| self.leads_out(item, keys))
            }
            (Value::Object(members), Some((key, keys))) => {
                members.get(key).is_some_and(|member| self.leads_out(member, keys))
            }
            _ => false,
        }
    }
}

/// In any reading that some server has: with escapes, in full-width forms, or cut off at `;`.
fn has_dot_segment(text: &str) -> bool {
    let mut text = text.to_owned();
    for _ in 0..MOST_DECODINGS {
        let decoded = decoded(&text);
        if decoded == text {
            return text.split(['/', '\\', ';', '\0', '?', '#']).any(|segment| {
                // Windows drops spaces at the end of a name, and URL parsers tabs and line breaks.
                segment.contains('.') && segment.chars().all(|c| c == '.' || c.is_whitespace())
            });
        }
        text = decoded;
    }
    true
}

fn decoded(text: &str) -> String {
    let mut text = text.to_ascii_lowercase();
    // The `%u` escapes of IIS, and the overlong UTF-8 that old decoders accept.
    for (escape, plain) in [
        ("%u00", "%"),
        ("%c0%ae", "."),
        ("%e0%80%ae", "."),
        ("%c0%af", "/"),
        ("%e0%80%af", "/"),
        ("%c1%9c", "/"),
        ("%u2215", "/"),
        ("%u2216", "/"),
        ("%uff0e", "."),
        ("%uff0f", "/"),
    ] {
        text = text.replace(escape, plain);
    }
    let text = percent_decode(text.as_bytes()).decode_utf8_lossy();
    // An ellipsis is no dot segment in a file's name, though its compatibility form is three dots.
    compatibility_form(&text.replace('…', "_")).to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::has_dot_segment;

    #[test]
    fn dot_segments_are_found_in_every_spelling_and_dots_in_names_are_not() {
        for text in [
            "..",
            "../a",
            "a/..",
            "a/./b",
            r"a\..\b",
            "%2e%2E/a",
            "..%2fa",
            "%252e%252e%255ca",
            "%u002e%u002e/a",
            "%c0%ae%c0%ae%c0%afa",
            "．．／a",
            "‥/a",
            "..;/a",
            ".. /a",
            ".\t./a",
            "....//a",
            "..\0",
            "..?a",
        ] {
            assert!(has_dot_segment(text), "{text:?}");
        }
        for text in ["a.txt", ".env", "a..b/c", "v1.2/..c", "50% off.pdf", "等等…/a", "a//b", ""]
        {
            assert!(!has_dot_segment(text), "{text:?}");
        }
    }
}
