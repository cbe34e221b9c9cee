//! Typed access to the members of a protocol's own objects. Wrong types and unknown keys are
//! refused.
//!
//! Servers coerce `["A"]` to `"A"` and take `task_id` for `taskId`, so only exact spellings and
//! types can be trusted to mean the same upstream.

use serde_json::Value;

use crate::json::{self, Object};
use crate::refusal::Refusal;
use crate::text::quoted;

/// An object whose keys have been checked. A member that is null counts as absent.
#[derive(Clone, Copy)]
pub(super) struct Members<'a> {
    what: &'static str,
    object: &'a Object,
}

impl<'a> Members<'a> {
    /// Refuses an object with a key that is not in `known`. `what` names the object in messages.
    pub(super) fn checked(
        what: &'static str,
        object: &'a Object,
        known: &[&str],
    ) -> Result<Self, Refusal> {
        match object.keys().find(|key| !known.contains(&key.as_str())) {
            None => Ok(Self { what, object }),
            Some(key) => {
                let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
                let cause =
                    format!("{what} has the unknown key {} (allowed keys: {known})", quoted(key));
                Err(Refusal::bad_request(cause))
            }
        }
    }

    /// Skips the key check, for an object that a [`Layout`](super::normalize::Layout) has been
    /// applied to.
    pub(super) fn unchecked(what: &'static str, object: &'a Object) -> Self {
        Self { what, object }
    }

    pub(super) fn get(self, key: &str) -> Option<&'a Value> {
        json::member(self.object, key).filter(|value| !value.is_null())
    }

    pub(super) fn text(self, key: &str) -> Result<Option<&'a str>, Refusal> {
        self.get_as(key, "text", Value::as_str)
    }

    /// Like [`Members::text`], but treats an empty string as absent.
    pub(super) fn non_empty_text(self, key: &str) -> Result<Option<&'a str>, Refusal> {
        Ok(self.text(key)?.filter(|id| !id.is_empty()))
    }

    pub(super) fn require_text(self, key: &str) -> Result<&'a str, Refusal> {
        self.non_empty_text(key)?.ok_or_else(|| self.missing_error(key))
    }

    pub(super) fn object(self, key: &str) -> Result<Option<&'a Object>, Refusal> {
        self.get_as(key, "an object", Value::as_object)
    }

    pub(super) fn flag(self, key: &str) -> Result<Option<bool>, Refusal> {
        self.get_as(key, "true or false", Value::as_bool)
    }

    pub(super) fn count(self, key: &str) -> Result<Option<u64>, Refusal> {
        // Protobuf's JSON mapping allows a number to be written as a string.
        self.get_as(key, "a whole number", |value| {
            value.as_u64().or_else(|| value.as_str()?.parse().ok())
        })
    }

    pub(super) fn texts(self, key: &str) -> Result<Vec<&'a str>, Refusal> {
        let texts = |value: &'a Value| value.as_array()?.iter().map(Value::as_str).collect();
        Ok(self.get_as(key, "a list of strings", texts)?.unwrap_or_default())
    }

    pub(super) fn objects(self, key: &str) -> Result<Vec<&'a Object>, Refusal> {
        let objects = |value: &'a Value| value.as_array()?.iter().map(Value::as_object).collect();
        Ok(self.get_as(key, "a list of objects", objects)?.unwrap_or_default())
    }

    pub(super) fn missing_error(self, key: &str) -> Refusal {
        Refusal::bad_request(format!("{} lacks `{key}`", self.what))
    }

    fn get_as<T>(
        self,
        key: &str,
        expected: &str,
        cast: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        let type_error =
            || Refusal::bad_request(format!("`{key}` in {} must be {expected}", self.what));
        self.get(key).map(|value| cast(value).ok_or_else(type_error)).transpose()
    }
}
