//! Swaps the values of a policy's variables for their `${NAME}`, so that a search can try them
//! without showing them.

use std::sync::Arc;

use serde_json::Value;

use crate::catalog::Capability;
use crate::json::{Object, to_text};
use crate::redact::edit_redacted;

/// A shorter value is replaced only where it is the whole text.
const MIN_SUBSTRING_LENGTH: usize = 4;

/// Each `${NAME}` that the file uses, with its value.
#[derive(Clone, Default)]
pub struct VariableReferences(Arc<[(String, String)]>);

impl VariableReferences {
    pub fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let references = variables.into_iter().map(|(name, value)| (format!("${{{name}}}"), value));
        Self(references.collect())
    }

    /// Replaces each variable's value with its `${NAME}`, in the arguments that the capability
    /// redacts.
    pub fn conceal(&self, capability: &Capability, args: &mut Object) {
        replace_redacted(capability, args, &|value| self.conceal_value(value));
    }

    /// `value` with variables' values replaced by their references, or `None` if it contains none.
    pub(crate) fn conceal_value(&self, value: &Value) -> Option<Value> {
        let text = to_text(value);
        let pairs = self.0.iter().map(|(reference, secret)| (secret, reference));
        let pairs =
            pairs.filter(|(secret, _)| **secret == text || secret.len() >= MIN_SUBSTRING_LENGTH);
        replace_all(&text, pairs).map(Value::from)
    }

    /// Undoes [`VariableReferences::conceal`].
    pub fn reveal(&self, capability: &Capability, args: &mut Object) {
        let revealed = |as_number: bool| {
            let mut args = args.clone();
            replace_redacted(capability, &mut args, &|value| {
                let pairs = self.0.iter().map(|(reference, secret)| (reference, secret));
                let text = replace_all(value.as_str()?, pairs)?;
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

/// Replaces the first text of each pair with the second, in one pass, longest match first. `None`
/// if nothing changed.
fn replace_all<'a>(
    text: &str,
    pairs: impl Iterator<Item = (&'a String, &'a String)> + Clone,
) -> Option<String> {
    let (mut rest, mut result) = (text.chars(), String::new());
    loop {
        let found = pairs.clone().filter(|(old, _)| !old.is_empty());
        let found = found.filter_map(|(old, new)| Some((rest.as_str().strip_prefix(old)?, new)));
        if let Some((after, new)) = found.min_by_key(|(after, _)| after.len()) {
            result.push_str(new);
            rest = after.chars();
        } else if let Some(character) = rest.next() {
            result.push(character);
        } else {
            return (result != text).then_some(result);
        }
    }
}

/// Replaces the values that the capability redacts with what `edit` returns for them.
fn replace_redacted(
    capability: &Capability,
    args: &mut Object,
    edit: &dyn Fn(&Value) -> Option<Value>,
) {
    let mut object = Value::Object(std::mem::take(args));
    edit_redacted(&mut object, &|name, _| capability.hides(name), &mut |value| {
        if let Some(edited) = edit(value) {
            *value = edited;
        }
    });
    if let Value::Object(edited) = object {
        *args = edited;
    }
}
