//! Converts the fields of a query or a form into arguments: `tags=a&tags=b` is a list, and
//! `metadata[order]=7` is an object.

use std::collections::HashSet;

use serde_json::Value;

use crate::json::Object;
use crate::refusal::Refusal;
use crate::text::quoted;

/// For comparison, Stripe's deepest field names have six pairs of brackets.
const MAX_BRACKETS: usize = 16;

/// Builds arguments from decoded fields. Every scalar in the result is a string.
pub(super) fn to_arguments(fields: Vec<(String, String)>) -> Result<Object, Refusal> {
    let names: HashSet<&str> = fields.iter().map(|(name, _)| name.as_str()).collect();
    // A server reads one of the two spellings, and ignores the other.
    if let Some(name) =
        names.iter().filter_map(|name| name.strip_suffix("[]")).find(|it| names.contains(it))
    {
        return Err(conflicting_forms(name));
    }
    let mut args = Object::new();
    for (field, text) in fields {
        let (name, keys) = split_field_name(&field).ok_or_else(|| {
            Refusal::bad_request(format!(
                "servers disagree on how to read the field name {}: write it as `a[b]`, `a[]` or `a[0][b]`",
                quoted(&field)
            ))
        })?;
        insert(args.entry(name).or_insert(Value::Null), &keys, text)
            .ok_or_else(|| conflicting_forms(name))?;
    }
    args.values_mut().for_each(convert_indexed_to_lists);
    Ok(args)
}

fn conflicting_forms(name: &str) -> Refusal {
    Refusal::bad_request(format!("{} is given twice, in different forms", quoted(name)))
}

/// Splits a field name such as `a[b][]` into `a` and the keys `b` and `""`. An empty key may only
/// come last.
pub fn split_field_name(field: &str) -> Option<(&str, Vec<&str>)> {
    let Some((name, rest)) = field.split_once('[') else { return Some((field, Vec::new())) };
    let keys: Vec<&str> = rest.strip_suffix(']')?.split("][").collect();
    let is_plain = !name.is_empty()
        && keys.len() <= MAX_BRACKETS
        && keys.iter().chain([&name]).all(|key| !key.contains(['[', ']']))
        && keys.iter().rev().skip(1).all(|key| !key.is_empty());
    is_plain.then_some((name, keys))
}

/// Stores `text` under `keys` in `slot`, which is null while it has no value. Returns `None` if
/// that conflicts with an earlier field.
fn insert(slot: &mut Value, keys: &[&str], text: String) -> Option<()> {
    match (keys, &mut *slot) {
        ([], Value::Null) => *slot = text.into(),
        ([], Value::String(first)) => *slot = vec![std::mem::take(first), text].into(),
        ([""], Value::Null) => *slot = vec![text].into(),
        ([] | [""], Value::Array(items)) => items.push(text.into()),
        ([] | [""], _) => return None,
        ([key, inner @ ..], _) => {
            if slot.is_null() {
                *slot = Object::new().into();
            }
            insert(slot.as_object_mut()?.entry(*key).or_insert(Value::Null), inner, text)?;
        }
    }
    Some(())
}

/// Turns each object whose keys are 0, 1, 2 and so on into a list, since forms write lists that
/// way.
fn convert_indexed_to_lists(value: &mut Value) {
    let Value::Object(members) = value else { return };
    members.values_mut().for_each(convert_indexed_to_lists);
    if members.keys().enumerate().all(|(index, key)| *key == index.to_string()) {
        *value = std::mem::take(members).into_values().collect();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn read(query: &str) -> Option<Value> {
        super::to_arguments(crate::protocol::url::parse_fields(query.as_bytes()).unwrap())
            .ok()
            .map(Into::into)
    }

    #[test]
    fn repeated_names_and_brackets_make_lists_and_objects() {
        let query = "t=a&t=b&t=c&m[order]=7&e[]=x&items[0][n]=1&items[1][n]=2&s%5B5%5D=y";
        let expected = json!({
            "t": ["a", "b", "c"], "m": {"order": "7"}, "e": ["x"],
            "items": [{"n": "1"}, {"n": "2"}], "s": {"5": "y"},
        });
        assert_eq!(read(query), Some(expected));
        for query in [
            "a=1&a[b]=2",
            "a[b]=2&a=1",
            "a[]=1&a[b]=2",
            "a[]=1&a=2",
            "a[][b]=1",
            "a[b",
            "a[b]c",
            "[a]=1",
        ] {
            assert_eq!(read(query), None, "{query}");
        }
    }
}
