//! A strict JSON parser that rejects anything which servers could read in different ways.
//!
//! Servers disagree about duplicate keys, key case, byte order marks and trailing values, so a
//! request that uses any of them could mean one thing here and another upstream.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Number, Value};

use crate::text::{is_same_key, quoted};

pub type Object = Map<String, Value>;

/// Above this, JavaScript and Go round an integer that Python keeps exact.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// Parses one JSON value. `5.0` becomes `5`, since some clients send every number as a float.
pub fn parse(bytes: &[u8], max_depth: usize) -> Result<Value, String> {
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    StrictSeed::new(max_depth)
        .deserialize(&mut deserializer)
        .and_then(|value| deserializer.end().map(|()| value))
        .map_err(|error| match bytes {
            [0xef, 0xbb, 0xbf, ..] => "the body starts with a byte order mark".to_owned(),
            _ if error.is_data() => error.to_string(),
            _ => format!("the body is not one JSON value in UTF-8: {error}"),
        })
}

pub fn parse_object(bytes: &[u8], max_depth: usize) -> Result<Object, String> {
    match parse(bytes, max_depth)? {
        Value::Object(object) => Ok(object),
        Value::Array(_) => Err("the body is a list, and batches are not accepted".to_owned()),
        _ => Err("the body is not a JSON object".to_owned()),
    }
}

/// Whether `json` has more than `limit` values. Parsed, each takes a hundred bytes or more,
/// however short its text.
pub fn has_more_values_than(json: &[u8], limit: usize) -> bool {
    let (mut in_string, mut escaped) = (false, false);
    let starts_a_value = |byte: &&u8| {
        let is_structure = !in_string && matches!(byte, b',' | b'[' | b'{');
        in_string ^= **byte == b'"' && !escaped;
        escaped = in_string && !escaped && **byte == b'\\';
        is_structure
    };
    // Counting inside strings too is far quicker, and nearly always settles the question.
    let may_have = || json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > limit;
    json.len() > limit && may_have() && json.iter().filter(starts_a_value).count() > limit
}

/// The number, as an integer where it is one.
pub(crate) fn normalize_number(value: f64) -> Option<Number> {
    if value.fract() == 0.0 && value.abs() <= MAX_SAFE_INTEGER as f64 {
        Some(Number::from(value as i64))
    } else {
        Number::from_f64(value)
    }
}

/// Whether every server reads each number in `value` alike.
pub fn is_exact(value: &Value) -> bool {
    match value {
        Value::Number(number) => {
            number.as_f64().is_some_and(|n| n.abs() <= MAX_SAFE_INTEGER as f64)
        }
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => true,
    }
}

/// A copy of the members that fit, one after another, into about `budget` bytes of memory.
pub(crate) fn members_within_budget(object: &Object, mut budget: usize) -> Object {
    fn remaining_budget(value: &Value, budget: usize) -> Option<usize> {
        let budget = budget.checked_sub(size_of::<Value>())?;
        match value {
            Value::String(text) => budget.checked_sub(text.len()),
            Value::Array(items) => {
                items.iter().try_fold(budget, |budget, item| remaining_budget(item, budget))
            }
            Value::Object(members) => members.iter().try_fold(budget, |budget, (key, v)| {
                remaining_budget(v, budget.checked_sub(key.len())?)
            }),
            _ => Some(budget),
        }
    }
    let fits = |(key, value): &(&String, &Value)| {
        budget
            .checked_sub(key.len())
            .and_then(|left| remaining_budget(value, left))
            .inspect(|left| budget = *left)
            .is_some()
    };
    object.iter().filter(fits).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The same as `Object::get`, but quicker for a small object, where a scan beats hashing the key.
pub fn member<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    match object.len() {
        ..=8 => object.iter().find(|(key, _)| *key == name).map(|(_, value)| value),
        _ => object.get(name),
    }
}

/// The keys of `object` that a lenient server would take for `name`, though spelled otherwise.
pub(crate) fn lookalike_keys<'a>(
    object: &'a Object,
    name: &'a str,
) -> impl Iterator<Item = &'a str> {
    object.keys().map(String::as_str).filter(move |key| *key != name && is_same_key(key, name))
}

/// A serde seed that reads one value, and rejects duplicate keys and deep nesting.
#[derive(Clone, Copy)]
struct StrictSeed {
    depth_left: usize,
    max_depth: usize,
}

impl StrictSeed {
    fn new(max_depth: usize) -> Self {
        Self { depth_left: max_depth, max_depth }
    }

    fn descend<E: de::Error>(self) -> Result<Self, E> {
        match self.depth_left.checked_sub(1) {
            Some(depth_left) => Ok(Self { depth_left, ..self }),
            None => Err(E::custom(format!("JSON is nested more than {} deep", self.max_depth))),
        }
    }
}

impl<'de> DeserializeSeed<'de> for StrictSeed {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for StrictSeed {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        normalize_number(value)
            .map(Value::Number)
            .ok_or_else(|| E::custom("a number is not finite"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let inner = self.descend()?;
        std::iter::from_fn(|| access.next_element_seed(inner).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let inner = self.descend()?;
        let mut object = Object::new();
        while let Some(key) = access.next_key::<String>()? {
            if key.contains('\0') {
                return Err(de::Error::custom("a key holds a NUL character"));
            }
            match object.entry(key) {
                Entry::Vacant(free) => free.insert(access.next_value_seed(inner)?),
                Entry::Occupied(taken) => {
                    let key = quoted(taken.key());
                    return Err(de::Error::custom(format!("the key {key} appears twice")));
                }
            };
        }
        Ok(Value::Object(object))
    }
}

/// A string's own text, or the JSON text of any other value.
pub fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The value at a JSON pointer, or null.
pub fn value_at<'a>(value: &'a Value, pointer: &str) -> &'a Value {
    value.pointer(pointer).unwrap_or(&Value::Null)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ambiguous_bodies_are_refused_with_their_cause() {
        let cases: [(&[u8], &str); 11] = [
            (br#"{"a":1,"a":2}"#, "`a` appears twice"),
            (br#"{"x":[{"a":1,"\u0061":2}]}"#, "`a` appears twice"),
            (br#"{"a\u0000":1}"#, "NUL"),
            (b"\xef\xbb\xbf{}", "byte order mark"),
            (b"{}{}", "trailing"),
            (b"{\"a\":\"\xff\"}", "UTF-8"),
            (br#"{"a":"\ud800"}"#, "not one JSON value"),
            (br#"{"a":NaN}"#, "not one JSON value"),
            (br#"{"a":1e999}"#, "out of range"),
            (b"[{}]", "batches"),
            (br#"{"a":[[[1]]]}"#, "nested more than 3 deep"),
        ];
        for (body, cause) in cases {
            let error = parse_object(body, 3).unwrap_err();
            assert!(error.contains(cause), "{error} should mention {cause}");
        }
        assert!(parse_object(br#"{"a":[[1]]}"#, 3).is_ok());
    }

    #[test]
    fn whole_floats_are_integers() {
        let object = parse_object(br#"{"a":5.0,"b":5.5,"c":1e3}"#, 3).unwrap();
        assert_eq!(Value::Object(object), json!({"a": 5, "b": 5.5, "c": 1000}));
    }

    #[test]
    fn integers_are_exact_up_to_the_limit_of_a_double() {
        assert!(is_exact(&json!([9_007_199_254_740_991_i64, -9_007_199_254_740_991_i64])));
        assert!(!is_exact(&json!({"a": [9_007_199_254_740_993_i64]})));
    }
}
