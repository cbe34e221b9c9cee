//! Detects path traversal in arguments that a condition restricts to a path prefix.
//!
//! `/docs/../secret` starts with `/docs/`, and a server reads it as `/secret`.

use percent_encoding::percent_decode;
use serde_json::Value;

use crate::json::Object;

/// No server decodes a path more often than this. A text that still has escapes then is refused.
const MAX_DECODINGS: usize = 8;
/// An argument whose name has one of these is a path, even where its prefix has no slash.
const PATH_WORDS: &[&str] = &["path", "file", "dir", "folder", "url", "uri"];
const SLASHES: [char; 2] = ['/', '\\'];
/// Stands in place of a key, and means every item of a list.
pub(crate) const EACH_ITEM: &str = "[]";

/// A prefix that a condition requires of a path argument.
pub struct PathPrefix {
    /// The keys that lead to the text, from the argument's name on.
    keys: Vec<String>,
    prefix: String,
}

impl PathPrefix {
    /// Returns `None` unless the pattern shows that the argument is a path. `prefix` is the pattern
    /// before its first wildcard, and `rest` is all that follows.
    pub fn new(keys: Vec<String>, prefix: String, rest: &str) -> Option<Self> {
        let name = keys.iter().rfind(|key| *key != EACH_ITEM)?.to_lowercase();
        let has_path_name = PATH_WORDS.iter().any(|word| name.contains(word));
        let is_name = |text: &str| text.contains(|c: char| !SLASHES.contains(&c));
        let whole = format!("{prefix}{rest}");
        let has_folder = whole.contains(SLASHES) && is_name(&whole);
        // A pattern that begins with a wildcard may be looking for something in prose.
        let is_path = has_folder
            && (has_path_name
                || (!prefix.is_empty() && (prefix.contains(SLASHES) || !prefix.contains(' '))));
        (is_path || (has_path_name && is_name(&prefix))).then_some(Self { keys, prefix })
    }

    /// Like [`PathPrefix::new`], for a regular expression that is anchored at the start, given
    /// without its `^`.
    pub(crate) fn from_regex(keys: Vec<String>, pattern: &str) -> Option<Self> {
        let pattern = pattern.replace(r"\/", "/");
        let (mut characters, mut prefix) = (pattern.chars(), String::new());
        while let Some(character) = characters.next().filter(|c| !".[({*+?|$".contains(*c)) {
            let escaped = || characters.next().filter(char::is_ascii_punctuation);
            let Some(literal) = Some(character).filter(|c| *c != '\\').or_else(escaped) else {
                break;
            };
            prefix.push(literal);
        }
        if prefix.is_empty() && pattern.contains(r"\./") {
            prefix += "./";
        }
        // In `^(docs|public)/`, the folders are no part of the literal start.
        let outside = |text: &str, open: char, close: char| -> String {
            let mut pieces = text.split(open);
            let first = pieces.next();
            first
                .into_iter()
                .chain(pieces.map(|it| it.split_once(close).map_or(it, |(_, after)| after)))
                .collect()
        };
        let literal = outside(&outside(&pattern.replace("[/]", "/"), '[', ']'), '{', '}');
        if literal.contains('/') && literal.contains(char::is_alphanumeric) {
            Some(Self { keys, prefix })
        } else {
            Self::new(keys, prefix, "")
        }
    }

    /// The name of the first argument that a server may resolve to a path outside its prefix.
    pub(crate) fn find_traversal<'a>(all: &'a [Self], args: &Object) -> Option<&'a str> {
        all.iter().find_map(|prefix| {
            let (name, keys) = prefix.keys.split_first()?;
            prefix.escapes_prefix(args.get(name)?, keys, all).then_some(name.as_str())
        })
    }

    fn escapes_prefix(&self, value: &Value, keys: &[String], all: &[Self]) -> bool {
        match (value, keys.split_first()) {
            (Value::String(text), None) => {
                // The prefix may have dot segments of its own, and may end inside a segment.
                let pairs = text.split_inclusive(SLASHES).zip(self.prefix.split_inclusive(SLASHES));
                let shared =
                    pairs.take_while(|(one, other)| one == other && one.ends_with(SLASHES));
                let rest =
                    text.get(shared.map(|(segment, _)| segment.len()).sum()..).unwrap_or(text);
                // To a pattern without a literal start, the working folder is a path like any other.
                let rest = if !self.prefix.is_empty() {
                    rest
                } else if rest == "." {
                    ""
                } else {
                    rest.trim_start_matches("./")
                };
                has_dot_segment(rest) || self.matches_only_when_decoded(text, all)
            }
            (Value::Array(items), Some((_, keys))) => {
                items.iter().any(|item| self.escapes_prefix(item, keys, all))
            }
            (Value::Object(members), Some((key, keys))) => {
                members.get(key).is_some_and(|member| self.escapes_prefix(member, keys, all))
            }
            _ => false,
        }
    }

    /// Whether `text` has the prefix only once it is decoded. `//keep/a` and `/%6beep/a` do not
    /// start with `/keep/`, but a server reads them as if they did.
    fn matches_only_when_decoded(&self, text: &str, all: &[Self]) -> bool {
        let prefix = self.prefix.to_ascii_lowercase();
        let normalize = |text: &str| {
            let mut characters: Vec<char> = text.replace('\\', "/").chars().collect();
            characters.dedup_by(|one, other| (*one, *other) == ('/', '/'));
            String::from_iter(characters)
        };
        // The same condition may name the folder in several spellings.
        let mut spellings = all.iter().map(|other| other.prefix.to_ascii_lowercase());
        let lower = text.to_ascii_lowercase();
        !spellings.any(|other| lower.starts_with(&other) && normalize(&other) == normalize(&prefix))
            && decode_fully(text)
                .is_some_and(|text| normalize(&text).starts_with(&normalize(&prefix)))
    }
}

/// Whether any server could find a `.` or `..` segment in `text`: in escapes, in full-width forms,
/// or cut off at `;`.
pub(crate) fn has_dot_segment(text: &str) -> bool {
    decode_fully(text).is_none_or(|text| {
        text.split(['/', '\\', ';', '\0', '?', '#']).any(|segment| {
            // Windows drops spaces at the end of a name, and URL parsers tabs and line breaks.
            segment.contains('.') && segment.chars().all(|c| c == '.' || c.is_whitespace())
        })
    })
}

/// The fully decoded text in lower case, or `None` if it is escaped too many times.
fn decode_fully(text: &str) -> Option<String> {
    let mut text = text.to_owned();
    for _ in 0..MAX_DECODINGS {
        let next = decode_once(&text);
        if next == text {
            return Some(text);
        }
        text = next;
    }
    None
}

fn decode_once(text: &str) -> String {
    let mut text: String = text.chars().map(normalize_char).collect();
    // The `%u` escapes of IIS, and the overlong UTF-8 that old decoders accept.
    let escapes = [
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
    ];
    if !text.contains('%') {
        return text;
    }
    for (escape, plain) in escapes {
        text = text.replace(escape, plain);
    }
    percent_decode(text.as_bytes()).decode_utf8_lossy().into_owned()
}

/// What Unicode normalization, or a conversion to a Windows code page, makes of a character.
fn normalize_char(character: char) -> char {
    let plain = match character {
        '\u{ff01}'..='\u{ff5e}' => char::from((u32::from(character) - 0xfee0) as u8),
        '\u{2024}' | '\u{2025}' | '\u{fe30}' | '\u{fe52}' => '.',
        '\u{2215}' | '\u{2216}' | '\u{fe68}' => '/',
        '\u{fe6a}' => '%',
        other => other,
    };
    plain.to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_values_of_ordinary_patterns_are_left_alone() {
        let keys = |name: &str| vec![name.to_owned()];
        let like = |name, prefix: &str, rest| PathPrefix::new(keys(name), prefix.to_owned(), rest);
        let pattern = |name, pattern| PathPrefix::from_regex(keys(name), pattern);
        let cases = [
            (vec![pattern("path", "[a-zA-Z0-9_./-]+$")], "path", "./src/a.rs"),
            (vec![pattern("title", "[^/]{1,80}$")], "title", "Ready? ..."),
            (vec![like("path", "", "/.git/")], "path", "./src"),
            (vec![like("text", "See ", " https://")], "text", "See this https://a.example/."),
            (
                vec![like("path", "C:/data/", ""), like("path", r"C:\data\", "")],
                "path",
                r"C:\data\a",
            ),
        ];
        for (prefixes, name, value) in cases {
            let prefixes: Vec<_> = prefixes.into_iter().flatten().collect();
            let args = Object::from_iter([(name.to_owned(), value.into())]);
            assert_eq!(PathPrefix::find_traversal(&prefixes, &args), None, "{value}");
        }
    }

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
