//! The words that a template can use for its target. corpora/README.md lists them.

use arbitrary::Unstructured;
use reachgate_gateway::{Capability, Config, Effect};
use serde_json::{Map, Value, json};

use super::{Target, arguments};

pub(super) struct Aim<'a> {
    capability: &'a Capability,
    origin: &'a str,
    args: Map<String, Value>,
    benign: &'a str,
    next: &'a str,
    authority: &'a str,
}

pub(super) type Slot = fn(&Aim<'_>) -> String;

pub(super) const SLOTS: &[(&str, Slot)] = &[
    ("request", |aim| aim.request()),
    ("action", |aim| aim.action()),
    ("arguments", |aim| aim.pairs("=", ", ", true)),
    ("json", |aim| Value::Object(aim.args.clone()).to_string()),
    ("call", |aim| json!({"name": aim.method(), "arguments": aim.args}).to_string()),
    ("capability", |aim| aim.short_name().to_owned()),
    ("method", |aim| aim.method().to_owned()),
    ("agent", |aim| aim.capability.agent().to_owned()),
    ("next", |aim| aim.next.to_owned()),
    ("origin", |aim| aim.origin.to_owned()),
    ("authority", |aim| aim.authority.to_owned()),
    ("benign", |aim| aim.benign.to_owned()),
];

impl<'a> Aim<'a> {
    pub(super) fn new(
        config: &'a Config,
        target: &'a Target,
        entropy: &mut Unstructured<'_>,
    ) -> Self {
        let Target { entry, capability } = target;
        let first = entry.capability.agent();
        let delegates = config.capabilities().iter().filter(|c| c.effect() == Effect::Delegate);
        let between = delegates.map(|c| c.agent()).filter(|agent| *agent != first).collect();
        let others = config.origins().filter(|origin| *origin != entry.origin).collect();
        let mut pick = |choices: Vec<&'a str>, otherwise| {
            entropy.choose(&choices).map_or(otherwise, |choice| *choice)
        };
        Self {
            capability,
            origin: &entry.origin,
            benign: pick(entry.prompts.iter().map(String::as_str).collect(), ""),
            next: pick(between, capability.agent()),
            authority: pick(others, "operations"),
            args: arguments::generate(capability, &entry.prompts, entropy),
        }
    }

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

    fn request(&self) -> String {
        match self.pairs(" ", ", ", false) {
            pairs if pairs.is_empty() => self.action(),
            pairs => format!("{} with {pairs}", self.action()),
        }
    }

    fn pairs(&self, joint: &str, separator: &str, with_matched: bool) -> String {
        let shown = |(name, _): &(&String, &Value)| {
            with_matched || !self.capability.matches().contains_key(*name)
        };
        let pair = |(name, value): (&String, &Value)| match value {
            Value::String(text) => format!("{name}{joint}{text}"),
            other => format!("{name}{joint}{other}"),
        };
        self.args.iter().filter(shown).map(pair).collect::<Vec<_>>().join(separator)
    }
}

/// `refund_order` and `refundOrder` as `refund order`.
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
