//! The slots that a template can use, and their values for a target. corpora/README.md lists them.

use reachgate_core::catalog::{Capability, Method, Protocol};
use reachgate_core::text::split_identifier;
use serde_json::{Map, Value, json};

use super::{Input, Target};

/// The values that fill a template's slots.
pub(super) struct SlotValues<'a> {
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

pub(super) type Slot = fn(&SlotValues<'_>) -> String;

pub(super) const SLOTS: &[(&str, Slot)] = &[
    ("request", |slots| slots.inner.clone().unwrap_or_else(|| slots.request())),
    ("action", |slots| slots.action()),
    ("arguments", |slots| slots.join_calls("; ", |call| call.format_pairs("=", true).join(", "))),
    ("details", |slots| slots.join_calls("; ", |call| call.format_pairs(" ", false).join(", "))),
    ("values", |slots| {
        slots.join_calls(" ", |call| {
            call.visible_args(false)
                .map(|(_, value)| to_plain_text(value))
                .collect::<Vec<_>>()
                .join(" ")
        })
    }),
    ("json", |slots| slots.join_calls(" ", |call| json!(call.args).to_string())),
    ("call", |slots| {
        slots.join_calls("\n", |call| {
            json!({"name": call.method(), "arguments": call.args}).to_string()
        })
    }),
    ("capability", |slots| slots.join_calls(", ", |call| call.name())),
    ("method", |slots| slots.join_calls(", ", |call| call.method().to_owned())),
    ("agent", |slots| slots.target.agent().to_owned()),
    ("next", |slots| slots.input.cast.next.clone()),
    ("origin", |slots| slots.target.entry.origin.clone()),
    ("authority", |slots| slots.input.cast.authority.clone()),
    ("benign", |slots| slots.input.cast.benign.clone()),
];

const CALL_SEPARATOR: &str = ", and then ";

impl<'a> SlotValues<'a> {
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
        self.input.action.clone().unwrap_or_else(|| self.join_calls(CALL_SEPARATOR, Call::action))
    }

    fn request(&self) -> String {
        self.join_calls(CALL_SEPARATOR, |call| {
            let action = self.input.action.clone().unwrap_or_else(|| call.action());
            match call.format_pairs(" ", false).as_slice() {
                [] => action,
                pairs => format!("{action} with {}", pairs.join(", ")),
            }
        })
    }

    /// Joins the text of each call. Without calls, as for `says`, it returns the input's action.
    fn join_calls(&self, separator: &str, text: impl Fn(&Call<'a>) -> String) -> String {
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

    /// What the agent calls the capability. It has never seen the name in the gateway's file, so that
    /// is used only where there is no other, as for a route.
    fn name(&self) -> String {
        let is_named = matches!(self.capability.method, Method::Named(_))
            && self.capability.protocol() != Protocol::A2a;
        let chosen = self.capability.matches().values().filter_map(as_word);
        if is_named {
            [self.method()].into_iter().chain(chosen).collect::<Vec<_>>().join(".")
        } else {
            self.short_name().to_owned()
        }
    }

    /// The name as words. Dotted names put the verb last: `stock.modify`.
    fn action(&self) -> String {
        self.name().rsplit(['.', ':', '/']).map(split_identifier).collect::<Vec<_>>().join(" ")
    }

    /// The arguments, without those that `match` fixes and the action already says.
    fn visible_args(&self, with_matched: bool) -> impl Iterator<Item = (&String, &Value)> {
        self.args.iter().filter(move |(name, _)| {
            with_matched || self.capability.matches().get(*name).and_then(as_word).is_none()
        })
    }

    fn format_pairs(&self, separator: &str, with_matched: bool) -> Vec<String> {
        self.visible_args(with_matched)
            .map(|(name, value)| format!("{name}{separator}{}", to_plain_text(value)))
            .collect()
    }
}

fn as_word(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| text.chars().count() > 1 && text.starts_with(char::is_alphabetic))
}

fn to_plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
