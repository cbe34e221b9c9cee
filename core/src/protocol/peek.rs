//! Recognises a plain JSON-RPC success without building its JSON value.
//!
//! This fast path accepts nothing that the full parser would refuse, and leaves every other message
//! to that parser.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// The little that the fast path learns about a JSON value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PeekedValue<'a> {
    Bool(bool),
    /// A string without escapes.
    Text(&'a str),
    Object,
    Other,
}

/// Whether a result that has this member still counts as a plain success.
type MemberFilter = fn(&str, PeekedValue<'_>) -> bool;

/// A response that succeeded.
pub(super) struct Success<'a> {
    pub(super) id: Option<Value>,
    pub(super) result: PeekedValue<'a>,
    /// The result as it is written.
    pub(super) text: &'a str,
}

/// Reads `json`, if it is a response and every member of its result passes `is_plain_member`.
pub(super) fn plain_success(json: &[u8], is_plain_member: MemberFilter) -> Option<Success<'_>> {
    let json = std::str::from_utf8(json).ok()?;
    let mut deserializer = serde_json::Deserializer::from_str(json);
    let success = deserializer.deserialize_map(ResponseVisitor { json, is_plain_member }).ok()?;
    deserializer.end().ok().map(|()| success)
}

struct ResponseVisitor<'a> {
    json: &'a str,
    is_plain_member: MemberFilter,
}

impl<'a> ResponseVisitor<'a> {
    /// The value between two of the response's keys, which are slices of it. This saves a second pass.
    fn value_after(&self, key: &str, next_key: Option<&str>) -> Option<&'a str> {
        let offset = |part: &str| part.as_ptr().addr().checked_sub(self.json.as_ptr().addr());
        let end = next_key.map_or(Some(self.json.trim_end().len()), offset)?.checked_sub(1)?;
        let (_, value) = self.json.get(offset(key)?..end)?.split_once(':')?;
        Some(value.trim().trim_end_matches(','))
    }
}

impl<'de> Visitor<'de> for ResponseVisitor<'de> {
    type Value = Success<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a response")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let (mut id, mut result, mut next_key) = (None, None, None);
        while let Some(key) = access.next_key()? {
            next_key.get_or_insert(key);
            match key {
                "jsonrpc" => _ = access.next_value::<&str>()?,
                "id" if id.is_none() => {
                    let raw = access.next_value::<&RawValue>()?.get();
                    // The limit on the number of values has not been checked, so build only a scalar.
                    let is_scalar = !raw.starts_with(['[', '{']);
                    let parsed = if is_scalar { serde_json::from_str(raw).ok() } else { None };
                    id = Some(parsed.ok_or_else(not_plain)?);
                }
                "result" if result.is_none() => {
                    let value = access.next_value_seed(PeekVisitor(Some(self.is_plain_member)))?;
                    (result, next_key) = (Some((key, value)), None);
                }
                // A repeated key ends here too, since a client might take either of its values.
                _ => return Err(not_plain()),
            }
        }
        let (key, result) = result.ok_or_else(not_plain)?;
        Ok(Success { id, result, text: self.value_after(key, next_key).ok_or_else(not_plain)? })
    }
}

fn not_plain<E: de::Error>() -> E {
    E::custom("")
}

/// Skips over a value. If the value is an object and a test is given, each of the object's direct
/// members must pass the test.
struct PeekVisitor(Option<MemberFilter>);

impl<'de> Deserialize<'de> for PeekedValue<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        PeekVisitor(None).deserialize(deserializer)
    }
}

impl<'de> DeserializeSeed<'de> for PeekVisitor {
    type Value = PeekedValue<'de>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for PeekVisitor {
    type Value = PeekedValue<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(PeekedValue::Bool(flag))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(PeekedValue::Text(text))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(PeekedValue::Other)
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(PeekedValue::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(PeekedValue::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(PeekedValue::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(PeekedValue::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        while access.next_element::<PeekedValue<'_>>()?.is_some() {}
        Ok(PeekedValue::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        while let Some((key, value)) = access.next_entry()? {
            match (self.0, key) {
                (None, _) => {}
                (Some(is_plain_member), PeekedValue::Text(key)) if is_plain_member(key, value) => {}
                (Some(_), _) => return Err(not_plain()),
            }
        }
        Ok(PeekedValue::Object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_response_with_plain_members_is_a_success() {
        let peek = |json: &'static str| plain_success(json.as_bytes(), |key, _| key == "a");
        let plain = r#"{"jsonrpc": "2.0", "id": 7, "result": {"a": [{"b": "\n"}, 1.5, null]}}"#;
        assert!(
            peek(plain)
                .is_some_and(|it| (it.id, it.result) == (Some(7.into()), PeekedValue::Object))
        );
        for json in [r#"{"result":["x,"]}"#, r#"{"id": 1, "result" :  ["x,"] , "jsonrpc": "2.0"} "#]
        {
            assert_eq!(peek(json).unwrap().text.trim(), r#"["x,"]"#);
        }
        for other in [
            r#"{"result": {"a": 1, "b": 1}}"#,
            r#"{"result": {"\u0062": 1}}"#,
            r#"{"result": {"a": "\ud800"}}"#,
            r#"{"result": {"a": 1e999}}"#,
            r#"{"result": {}, "error": {}}"#,
            r#"{"result": {}, "\u0065rror": {}}"#,
            r#"{"result": {}} {}"#,
            r#"{"id": 7}"#,
            r#"{"id": 8, "id": 7, "result": {}}"#,
            r#"{"result": {}, "result": {}}"#,
        ] {
            assert!(peek(other).is_none(), "{other}");
        }
    }
}
