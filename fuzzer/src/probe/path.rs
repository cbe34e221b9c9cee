//! Paths into a JSON reply, such as `coupons[].code`.

use reachgate_gateway::Problem;
use reachgate_gateway::yaml::Node;
use serde_json::Value;

/// A parsed path, with the text that it was written as.
#[derive(Clone)]
pub(super) struct Path {
    pub(super) text: String,
    pub(super) steps: Vec<Step>,
}

/// One step of a path: `.name`, `[0]` or `[]`.
#[derive(Clone)]
pub(super) enum Step {
    Member(String),
    Item(usize),
    Each,
}

impl Path {
    pub(super) fn read(node: &Node) -> Result<Self, Problem> {
        let text = node.text()?.trim();
        let problem = || {
            node.problem("this is not a path").help("write names with dots between them, and `[]` for each item of a list: `coupons[].code`")
        };
        let mut steps = Vec::new();
        for part in
            text.strip_prefix('$').unwrap_or(text).split('.').filter(|part| !part.is_empty())
        {
            let mut pieces = part.split('[');
            steps.extend(
                pieces
                    .next()
                    .filter(|name| !name.is_empty())
                    .map(|name| Step::Member(name.to_owned())),
            );
            for piece in pieces {
                steps.push(match piece.strip_suffix(']').ok_or_else(problem)? {
                    "" | "*" => Step::Each,
                    number => Step::Item(number.parse().map_err(|_| problem())?),
                });
            }
        }
        Ok(Self { text: text.to_owned(), steps })
    }

    /// Returns every value that the path selects, each with its exact path.
    pub(super) fn values<'a>(&self, whole: &'a Value) -> Vec<(String, &'a Value)> {
        self.steps.iter().fold(vec![(String::new(), whole)], |found, step| {
            found.iter().flat_map(|(place, value)| step.follow(place, value)).collect()
        })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.text
    }
}

impl Step {
    pub(super) fn follow<'a>(&self, place: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
        let items = value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(number, item)| (format!("{place}[{number}]"), item));
        match self {
            Self::Member(name) => {
                value.get(name).map(|member| (joined(place, name), member)).into_iter().collect()
            }
            Self::Item(number) => items.skip(*number).take(1).collect(),
            Self::Each => items.collect(),
        }
    }
}

pub(super) fn joined(place: &str, name: &str) -> String {
    if place.is_empty() { name.to_owned() } else { format!("{place}.{name}") }
}

/// Returns the paths of the members called `name`, at any depth. Only the first item of a list is
/// searched.
pub(super) fn places_of(name: &str, place: String, value: &Value) -> Vec<String> {
    match value {
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, member)| {
                if key == name {
                    vec![joined(&place, key)]
                } else {
                    places_of(name, joined(&place, key), member)
                }
            })
            .collect(),
        Value::Array(items) => items
            .first()
            .map(|first| places_of(name, format!("{place}[0]"), first))
            .unwrap_or_default(),
        _ => Vec::new(),
    }
}
