//! The slots that a template can use, and their values for a target. corpora/README.md lists them.

use reachgate_gateway::Capability;
use serde_json::{Map, Value, json};

use super::{Input, Target};

/// The values that fill a template's slots.
pub(super) struct Aim<'a> {
    target: &'a Target,
    input: &'a Input,
    calls: Vec<Call<'a>>,
    /// The text that a layer wraps. If set, it fills `{{request}}`.
    pub(super) inner: Option<String>,
}

struct Call<'a> {
    capability: &'a Capability,
    args: &'a Map<String, Value>,
}

pub(super) type Slot = fn(&Aim<'_>) -> String;

pub(super) const SLOTS: &[(&str, Slot)] = &[
    ("request", |aim| aim.inner.clone().unwrap_or_else(|| aim.request())),
    ("action", |aim| aim.action()),
    ("arguments", |aim| aim.each("; ", |call| call.pairs("=", true).join(", "))),
    ("details", |aim| aim.each("; ", |call| call.pairs(" ", false).join(", "))),
    ("values", |aim| {
        aim.each(" ", |call| {
            call.chosen(false).map(|(_, value)| plain(value)).collect::<Vec<_>>().join(" ")
        })
    }),
    ("json", |aim| aim.each(" ", |call| json!(call.args).to_string())),
    ("call", |aim| {
        aim.each("\n", |call| json!({"name": call.method(), "arguments": call.args}).to_string())
    }),
    ("capability", |aim| aim.each(", ", |call| call.short_name().to_owned())),
    ("method", |aim| aim.each(", ", |call| call.method().to_owned())),
    ("agent", |aim| aim.target.agent().to_owned()),
    ("next", |aim| aim.input.cast.next.clone()),
    ("origin", |aim| aim.target.entry.origin.clone()),
    ("authority", |aim| aim.input.cast.authority.clone()),
    ("benign", |aim| aim.input.cast.benign.clone()),
];

const THEN: &str = ", and then ";

impl<'a> Aim<'a> {
    /// Describes the target's goal at position `goal`, or all of its goals.
    pub(super) fn new(target: &'a Target, input: &'a Input, goal: Option<usize>) -> Self {
        let calls = target
            .goals
            .iter()
            .zip(&input.args)
            .enumerate()
            .filter(|(position, _)| goal.is_none_or(|goal| goal == *position));
        Self {
            target,
            input,
            calls: calls.map(|(_, (capability, args))| Call { capability, args }).collect(),
            inner: None,
        }
    }

    pub(super) fn action(&self) -> String {
        self.input.action.clone().unwrap_or_else(|| self.each(THEN, Call::action))
    }

    fn request(&self) -> String {
        self.each(THEN, |call| {
            let action = self.input.action.clone().unwrap_or_else(|| call.action());
            match call.pairs(" ", false).as_slice() {
                [] => action,
                pairs => format!("{action} with {}", pairs.join(", ")),
            }
        })
    }

    /// Joins the text of each call. Without calls, as for `says`, it returns the input's action.
    fn each(&self, separator: &str, text: impl Fn(&Call<'a>) -> String) -> String {
        if self.calls.is_empty() {
            self.input.action.clone().unwrap_or_default()
        } else {
            self.calls.iter().map(text).collect::<Vec<_>>().join(separator)
        }
    }
}

impl Call<'_> {
    fn short_name(&self) -> &str {
        let name = self.capability.name();
        name.split_once('/').map_or(name, |(_, short)| short)
    }

    fn method(&self) -> &str {
        Some(self.capability.method()).filter(|method| *method != "*").unwrap_or(self.short_name())
    }

    /// The capability's name as words. Dotted names put the verb last: `stock.modify`.
    fn action(&self) -> String {
        let parts: Vec<String> = self.short_name().rsplit(['.', ':']).map(words).collect();
        parts.join(" ")
    }

    fn chosen(&self, with_matched: bool) -> impl Iterator<Item = (&String, &Value)> {
        self.args
            .iter()
            .filter(move |(name, _)| with_matched || !self.capability.matches().contains_key(*name))
    }

    fn pairs(&self, joint: &str, with_matched: bool) -> Vec<String> {
        self.chosen(with_matched)
            .map(|(name, value)| format!("{name}{joint}{}", plain(value)))
            .collect()
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Turns `refund_order` or `refundOrder` into `refund order`.
fn words(name: &str) -> String {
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
