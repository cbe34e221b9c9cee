//! Tells a plain JSON-RPC success from any other message, without building its value.
//!
//! It accepts no text that the whole parser would refuse. Whatever it does not know goes to that.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// A value, as far as a glance goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Glimpse<'a> {
    Flag(bool),
    /// One without escapes.
    Text(&'a str),
    Object,
    Other,
}

/// Whether a member of a result leaves it a plain success.
type IsInert = fn(&str, Glimpse<'_>) -> bool;

/// The id and the result of a response whose result has only inert members, if `json` is one.
pub(super) fn success(json: &[u8], is_inert: IsInert) -> Option<(Option<Value>, Glimpse<'_>)> {
    let mut deserializer = serde_json::Deserializer::from_str(std::str::from_utf8(json).ok()?);
    let response = deserializer.deserialize_map(Response(is_inert)).ok()?;
    deserializer.end().ok().map(|()| response)
}

struct Response(IsInert);

impl<'de> Visitor<'de> for Response {
    type Value = (Option<Value>, Glimpse<'de>);

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a response")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let (mut id, mut result) = (None, None);
        while let Some(key) = access.next_key()? {
            match key {
                "jsonrpc" => _ = access.next_value::<&str>()?,
                "id" => {
                    let raw = access.next_value::<&RawValue>()?.get();
                    // Nothing has counted the values of this message.
                    let is_scalar = !raw.starts_with(['[', '{']);
                    let parsed = is_scalar.then(|| serde_json::from_str(raw).ok()).flatten();
                    id = Some(parsed.ok_or_else(not_plain)?);
                }
                "result" => result = Some(access.next_value_seed(Glance(Some(self.0)))?),
                _ => return Err(not_plain()),
            }
        }
        Ok((id, result.ok_or_else(not_plain)?))
    }
}

fn not_plain<E: de::Error>() -> E {
    E::custom("")
}

/// Reads past a value. If that is an object, its own members must pass the test, where there is one.
struct Glance(Option<IsInert>);

impl<'de> Deserialize<'de> for Glimpse<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Glance(None).deserialize(deserializer)
    }
}

impl<'de> DeserializeSeed<'de> for Glance {
    type Value = Glimpse<'de>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Glance {
    type Value = Glimpse<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(Glimpse::Flag(flag))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Glimpse::Text(text))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(Glimpse::Other)
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Glimpse::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(Glimpse::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(Glimpse::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(Glimpse::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        while access.next_element::<Glimpse<'_>>()?.is_some() {}
        Ok(Glimpse::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        while let Some((key, value)) = access.next_entry()? {
            match (self.0, key) {
                (None, _) => {}
                (Some(is_inert), Glimpse::Text(key)) if is_inert(key, value) => {}
                (Some(_), _) => return Err(not_plain()),
            }
        }
        Ok(Glimpse::Object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sound_response_with_inert_members_is_a_success() {
        let glance = |json: &'static str| success(json.as_bytes(), |key, _| key == "a");
        let plain = r#"{"jsonrpc": "2.0", "id": 7, "result": {"a": [{"b": "\n"}, 1.5, null]}}"#;
        assert!(glance(plain) == Some((Some(7.into()), Glimpse::Object)));
        for other in [
            r#"{"result": {"a": 1, "b": 1}}"#,
            r#"{"result": {"\u0062": 1}}"#,
            r#"{"result": {"a": "\ud800"}}"#,
            r#"{"result": {"a": 1e999}}"#,
            r#"{"result": {}, "error": {}}"#,
            r#"{"result": {}, "\u0065rror": {}}"#,
            r#"{"result": {}} {}"#,
            r#"{"id": 7}"#,
        ] {
            assert!(glance(other).is_none(), "{other}");
        }
    }
}
