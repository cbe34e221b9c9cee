//! Paths into a JSON reply, such as `coupons[].code`.

use reachgate_core::yaml::{Diagnostic, Node};
use serde_json::Value;

/// A parsed path, with the text that it was written as.
#[derive(Clone)]
pub(super) struct JsonPath {
    pub(super) text: String,
    pub(super) segments: Vec<Segment>,
}

/// One step of a path: `.name`, `[0]` or `[]`.
#[derive(Clone)]
pub(super) enum Segment {
    Member(String),
    Item(usize),
    Each,
}

impl JsonPath {
    pub(super) fn read(node: &Node) -> Result<Self, Diagnostic> {
        let text = node.text()?.trim();
        let diagnostic = || {
            node.diagnostic("this is not a path").help("write names with dots between them, and `[]` for each item of a list: `coupons[].code`")
        };
        let mut segments = Vec::new();
        for part in
            text.strip_prefix('$').unwrap_or(text).split('.').filter(|part| !part.is_empty())
        {
            let mut pieces = part.split('[');
            segments.extend(
                pieces
                    .next()
                    .filter(|name| !name.is_empty())
                    .map(|name| Segment::Member(name.to_owned())),
            );
            for piece in pieces {
                segments.push(match piece.strip_suffix(']').ok_or_else(diagnostic)? {
                    "" | "*" => Segment::Each,
                    number => Segment::Item(number.parse().map_err(|_| diagnostic())?),
                });
            }
        }
        Ok(Self { text: text.to_owned(), segments })
    }

    /// Returns every value that the path selects, each with its exact path.
    pub(super) fn select<'a>(&self, root: &'a Value) -> Vec<(String, &'a Value)> {
        self.segments.iter().fold(vec![(String::new(), root)], |found, segment| {
            found.iter().flat_map(|(location, value)| segment.select(location, value)).collect()
        })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.text
    }
}

impl Segment {
    pub(super) fn select<'a>(&self, location: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
        let items = value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(number, item)| (format!("{location}[{number}]"), item));
        match self {
            Self::Member(name) => value
                .get(name)
                .map(|member| (join_path(location, name), member))
                .into_iter()
                .collect(),
            Self::Item(number) => items.skip(*number).take(1).collect(),
            Self::Each => items.collect(),
        }
    }
}

pub(super) fn join_path(location: &str, name: &str) -> String {
    if location.is_empty() { name.to_owned() } else { format!("{location}.{name}") }
}

/// Returns the paths of the members called `name`, at any depth. Only the first item of a list is
/// searched.
pub(super) fn find_member_paths(name: &str, location: String, value: &Value) -> Vec<String> {
    match value {
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, member)| {
                if key == name {
                    vec![join_path(&location, key)]
                } else {
                    find_member_paths(name, join_path(&location, key), member)
                }
            })
            .collect(),
        Value::Array(items) => items
            .first()
            .map(|first| find_member_paths(name, format!("{location}[0]"), first))
            .unwrap_or_default(),
        _ => Vec::new(),
    }
}
