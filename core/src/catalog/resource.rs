//! Patterns for the URIs of MCP resources, such as `orders://{id}/receipt` or `file:///docs/*`.

use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};

/// A compiled `resource` pattern.
#[derive(Debug, Clone)]
pub struct UriPattern {
    text: String,
    variables: Vec<String>,
    exact: Regex,
    /// Matches any URI that a lenient server might treat as one of these resources.
    lenient: Regex,
    literal_length: usize,
}

impl PartialEq for UriPattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl UriPattern {
    /// `{name}` is one segment. `{+name}` and `*` may span several.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut pattern, mut variables, mut literal_length) = (String::new(), Vec::new(), 0);
        let mut rest = text;
        loop {
            let (literal, after) = rest.split_at(rest.find(['{', '*']).unwrap_or(rest.len()));
            let literal = percent_decode_str(literal).decode_utf8_lossy();
            literal_length += literal.len();
            pattern += &regex::escape(&literal);
            if let Some(after) = after.strip_prefix('*') {
                pattern += ".*";
                rest = after;
            } else if let Some(after) = after.strip_prefix('{') {
                let (inside, after) = after.split_once('}').ok_or("a `{` is never closed")?;
                let name = inside.strip_prefix('+').unwrap_or(inside).to_owned();
                let is_plain = name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
                if name.is_empty() || !is_plain || variables.contains(&name) {
                    return Err(format!(
                        "`{{{inside}}}` needs a unique name made of letters, digits, `_` and `-`"
                    ));
                }
                pattern += match (inside.starts_with('+'), pattern.contains("\\?")) {
                    (_, true) => "([^&#]+)",
                    (true, false) => "([^?#]+)",
                    (false, false) => "([^/?#]+)",
                };
                variables.push(name);
                rest = after;
            } else {
                break;
            }
        }
        if !text.contains(':') && text != "*" {
            return Err(format!("`{text}` has no scheme"));
        }
        let compile = |pattern: String, ignore_case| {
            let built = RegexBuilder::new(&pattern)
                .case_insensitive(ignore_case)
                .size_limit(1 << 20)
                .build();
            built.map_err(|_| "the pattern is too long".to_owned())
        };
        Ok(Self {
            text: text.to_owned(),
            exact: compile(format!("^{pattern}$"), false)?,
            lenient: compile(format!("^{}/?(?:[?#].*)?$", pattern.trim_end_matches('/')), true)?,
            variables,
            literal_length,
        })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(String::as_str)
    }

    /// The values of the variables, if the decoded `uri` is exactly of this pattern.
    pub fn bind(&self, uri: &str) -> Option<Vec<(String, String)>> {
        let found = self.exact.captures(uri)?;
        let values = found.iter().skip(1).map(|value| value.map_or("", |v| v.as_str()).to_owned());
        Some(self.variables.iter().cloned().zip(values).collect())
    }

    /// Whether a lenient server might treat `uri` as matching this pattern.
    pub fn matches_leniently(&self, uri: &str) -> bool {
        self.lenient.is_match(uri)
    }

    /// Ranks patterns that match the same URI: more literal text wins, then having no multi-segment
    /// wildcard.
    pub(crate) fn specificity(&self) -> (usize, bool) {
        (self.literal_length, !self.text.contains('*') && !self.text.contains("{+"))
    }

    /// Whether a lenient server could not tell the two patterns apart.
    pub(super) fn is_ambiguous_with(&self, other: &Self) -> bool {
        self.lenient.as_str().eq_ignore_ascii_case(other.lenient.as_str())
    }
}
