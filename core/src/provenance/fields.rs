//! Reads the fields of a JSON value or text one by one, without building anything.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::field_path::{WHOLE_REPLY, push_key};

/// Takes a field's path and text, and returns false to stop the walk.
pub(super) type Visit<'a> = &'a mut dyn FnMut(&str, &str) -> bool;

/// Visits each text, number and boolean in `value`, with a path such as `people[].email`.
pub(super) fn walk_value(value: &Value, visit: Visit<'_>) {
    let _ = Walk { path: &mut String::with_capacity(64), visit }.deserialize(value);
}

/// Visits the fields of a text that is JSON, or several JSON values in a row. Returns false if it is
/// anything else, in which case some fields may have been visited all the same.
pub(super) fn walk_text(text: &str, visit: Visit<'_>) -> bool {
    let text = text.trim_start_matches('\u{feff}').trim();
    if !text.starts_with(['{', '[', '"']) {
        return false;
    }
    let (mut json, mut path) =
        (serde_json::Deserializer::from_str(text), String::with_capacity(64));
    let mut was_stopped = false;
    let mut visit = |path: &str, text: &str| {
        was_stopped = !visit(path, text);
        !was_stopped
    };
    while json.end().is_err() {
        if (Walk { path: &mut path, visit: &mut visit }).deserialize(&mut json).is_err() {
            return was_stopped;
        }
    }
    true
}

struct Walk<'a> {
    path: &'a mut String,
    visit: Visit<'a>,
}

impl Walk<'_> {
    fn below(&mut self) -> Walk<'_> {
        Walk { path: self.path, visit: self.visit }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        let path = if self.path.is_empty() { WHOLE_REPLY } else { self.path };
        if (self.visit)(path, text) { Ok(()) } else { Err(E::custom("stopped")) }
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.visit_str(if value { "true" } else { "false" })
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    /// Some servers write the id 13 as 13.0, which this prints as 13.
    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        let length = self.path.len();
        self.path.push_str("[]");
        while elements.next_element_seed(self.below())?.is_some() {}
        self.path.truncate(length);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        let length = self.path.len();
        while members.next_key_seed(KeyInto(self.path))?.is_some() {
            members.next_value_seed(self.below())?;
            self.path.truncate(length);
        }
        Ok(())
    }
}

/// Appends a member's key to a path.
struct KeyInto<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for KeyInto<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyInto<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<(), E> {
        push_key(self.0, key);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{walk_text, walk_value};

    #[test]
    fn a_text_and_its_value_have_the_same_fields_and_a_key_cannot_pass_for_a_path() {
        let text = r#"{"people[].email": "x", "a@b.example": {"id": 1.0}, "people": [{"email": "\u0079"}, null]}"#;
        let (mut from_text, mut from_value) = (Vec::new(), Vec::new());
        let collect = |fields: &mut Vec<String>, path: &str, text: &str| {
            fields.push(format!("{path}={text}"));
            true
        };
        assert!(walk_text(text, &mut |path, text| collect(&mut from_text, path, text)));
        walk_value(&text.parse().unwrap(), &mut |path, text| collect(&mut from_value, path, text));
        assert_eq!(from_text, ["*=x", "*.id=1", "people[].email=y"]);
        assert_eq!(from_text, from_value);
        assert!(
            walk_text("{}\n[1]", &mut |_, _| true) && !walk_text("[1] and so on", &mut |_, _| true)
        );
    }
}
