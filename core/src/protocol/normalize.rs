//! Rewrites a request so that it has only the fields that the gateway knows, in one spelling.
//!
//! Protocols let a client send fields that a server does not know. The gateway cannot tell what
//! they would mean to this server, so the server does not get them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::json::Object;
use crate::refusal::Refusal;
use crate::text::fold_key;

/// The fields of one of a protocol's own objects.
#[derive(Clone, Default)]
pub(super) struct Layout {
    /// Each field's name and the layout of its value, or `None` if the value is passed on
    /// unchanged. If the value is a list, the layout applies to each item.
    fields: Vec<(&'static str, Option<Layout>)>,
    drops_nulls: bool,
}

impl Layout {
    pub(super) fn new(names: &[&'static str]) -> Self {
        Self::default().with_fields(names)
    }

    /// Adds fields whose values are passed on unchanged.
    pub(super) fn with_fields(mut self, names: &[&'static str]) -> Self {
        self.fields.extend(names.iter().map(|name| (*name, None)));
        self
    }

    /// Adds or replaces a field whose value has its own layout.
    pub(super) fn with_nested(mut self, name: &'static str, inner: Self) -> Self {
        self.fields.retain(|(known, _)| *known != name);
        self.fields.push((name, Some(inner)));
        self
    }

    /// Drops null members, for an object in which servers disagree about whether they count as
    /// present.
    pub(super) fn without_nulls(self) -> Self {
        Self { drops_nulls: true, ..self }
    }

    /// The field that `key` names, in camelCase or in protobuf's snake_case.
    pub(super) fn canonical_name(&self, key: &str) -> Option<&'static str> {
        self.field(key).map(|(name, _)| *name)
    }

    /// Whether `object` needs no rewriting.
    pub(super) fn matches(&self, object: &Object) -> bool {
        object.iter().all(|(key, value)| match self.fields.iter().find(|(name, _)| name == key) {
            _ if self.drops_nulls && value.is_null() => false,
            Some((_, Some(inner))) => inner.matches_value(value),
            Some((_, None)) => true,
            None => false,
        })
    }

    /// Rewrites `json`, which must already have passed the strict parser. The values that remain
    /// keep their exact text.
    pub(super) fn apply(&self, json: &[u8]) -> Result<Bytes, Refusal> {
        let raw = serde_json::from_slice(json).map_err(malformed)?;
        Ok(Box::<str>::from(self.rewrite(raw)?).into_string().into())
    }

    fn matches_value(&self, value: &Value) -> bool {
        match value {
            Value::Object(object) => self.matches(object),
            Value::Array(items) => items.iter().all(|item| self.matches_value(item)),
            _ => true,
        }
    }

    fn field(&self, key: &str) -> Option<&(&'static str, Option<Self>)> {
        self.fields.iter().find(|(name, _)| *name == key || snake_case(name) == key)
    }

    fn rewrite(&self, raw: &RawValue) -> Result<Box<RawValue>, Refusal> {
        if raw.get().starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(raw.get()).map_err(malformed)?;
            let items: Result<Vec<_>, _> =
                items.into_iter().map(|item| self.rewrite(item)).collect();
            return to_raw_value(&items?).map_err(malformed);
        }
        let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(raw.get()) else {
            return Ok(raw.to_owned());
        };
        let mut kept = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for (key, value) in members {
            let lookalike = self.fields.iter().find(|(name, _)| fold_key(name) == fold_key(&key));
            if let Some((name, _)) = lookalike.filter(|(name, _)| !seen.insert(*name)) {
                // Servers disagree about which of the two counts.
                return Err(Refusal::bad_request(format!(
                    "the request has `{name}` twice, in two spellings: send only one"
                )));
            }
            if self.drops_nulls && value.get() == "null" {
                continue;
            }
            let Some((name, inner)) = self.field(&key) else { continue };
            let value =
                inner.as_ref().map_or_else(|| Ok(value.to_owned()), |it| it.rewrite(value))?;
            kept.insert(name, value);
        }
        to_raw_value(&kept).map_err(malformed)
    }
}

pub(super) fn snake_case(name: &str) -> String {
    let mut snake = String::with_capacity(name.len() + 4);
    for character in name.chars() {
        if character.is_ascii_uppercase() {
            snake.push('_');
        }
        snake.push(character.to_ascii_lowercase());
    }
    snake
}

fn malformed(error: serde_json::Error) -> Refusal {
    Refusal::bad_request(format!("the body is not JSON: {error}"))
}

#[cfg(test)]
mod tests {
    use super::Layout;

    #[test]
    fn only_the_protocols_own_objects_are_rewritten() {
        let layout = Layout::new(&["taskId"]).with_nested("parts", Layout::new(&["data"]));
        let json = br#"{"task_id": "t", "Parts2": 1, "parts": [{"x": 1, "data": {"a_b": 1.50}}]}"#;
        assert_eq!(
            layout.apply(json).unwrap(),
            r#"{"parts":[{"data":{"a_b": 1.50}}],"taskId":"t"}"#
        );
        assert!(layout.apply(br#"{"task_id": "t", "taskId": "t"}"#).is_err());
    }
}
