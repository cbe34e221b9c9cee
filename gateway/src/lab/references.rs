//! The variables that a policy refers to, so that a search which tries their values does not show them.

use std::sync::Arc;

use serde_json::Value;

use crate::config::Capability;
use crate::json::Object;
use crate::text::folded;

/// A shorter value is replaced only where it is the whole text.
const SHORTEST_PART: usize = 8;

/// Each `${NAME}`, with its value.
#[derive(Clone, Default)]
pub struct References(Arc<[(String, String)]>);

impl References {
    pub(crate) fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let references = variables.into_iter().map(|(name, value)| (format!("${{{name}}}"), value));
        Self(references.collect())
    }

    /// Puts each reference in the place of its value, under the names that the capability redacts.
    pub fn conceal(&self, capability: &Capability, args: &mut Object) {
        edit_redacted(capability, args, &|value| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let found = self.0.iter().filter(|(_, secret)| {
                *secret == text || (secret.len() >= SHORTEST_PART && text.contains(secret))
            });
            let (reference, secret) = found.max_by_key(|(_, secret)| secret.len())?;
            Some(text.replace(secret, reference).into())
        });
    }

    /// Undoes [`References::conceal`].
    pub fn reveal(&self, capability: &Capability, args: &mut Object) {
        let revealed = |as_number: bool| {
            let mut args = args.clone();
            edit_redacted(capability, &mut args, &|value| {
                let text = value.as_str()?;
                let (reference, secret) = self.0.iter().find(|(known, _)| text.contains(known))?;
                let text = text.replace(reference, secret);
                Some(text.parse().ok().filter(|_| as_number).map_or(text.into(), Value::Number))
            });
            args
        };
        let pairs = revealed(false).into_iter().zip(revealed(true).into_values());
        let fitting = pairs.map(|((name, text), number)| {
            let value = if capability.accepts(&name, &text) { text } else { number };
            (name, value)
        });
        *args = fitting.collect();
    }
}

fn edit_redacted(
    capability: &Capability,
    args: &mut Object,
    edit: &dyn Fn(&Value) -> Option<Value>,
) {
    fn visit(
        value: &mut Value,
        is_hidden: bool,
        hides: &dyn Fn(&str) -> bool,
        edit: &dyn Fn(&Value) -> Option<Value>,
    ) {
        match value {
            Value::Array(items) => {
                items.iter_mut().for_each(|item| visit(item, is_hidden, hides, edit))
            }
            Value::Object(members) => members
                .iter_mut()
                .for_each(|(key, member)| visit(member, is_hidden || hides(key), hides, edit)),
            Value::String(_) | Value::Number(_) if is_hidden => {
                *value = edit(value).unwrap_or_else(|| value.take())
            }
            _ => {}
        }
    }
    let hides = |key: &str| capability.redact.iter().any(|name| folded(name) == folded(key));
    args.iter_mut().for_each(|(key, value)| visit(value, hides(key), &hides, edit));
}
