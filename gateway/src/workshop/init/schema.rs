//! An agent's JSON Schemas, cut down to what `params` takes. What is cut only ever admits more.

use serde_json::{Value, json};

use crate::config::is_keyword_for;
use crate::json::Object;

/// References can repeat without end, or multiply.
const DEEPEST: usize = 6;
const MOST_PARTS: usize = 400;

/// An argument's name and schema, and whether it is required.
pub(super) type Argument = (String, Value, bool);

/// `params` and `optional`.
pub(super) fn params(arguments: Vec<Argument>) -> Object {
    let optional: Vec<Value> = arguments
        .iter()
        .filter(|(.., is_required)| !is_required)
        .map(|(name, ..)| name.as_str().into())
        .collect();
    let params: Value = arguments.into_iter().map(|(name, schema, _)| (name, schema)).collect();
    [("params".to_owned(), params)]
        .into_iter()
        .chain((!optional.is_empty()).then(|| ("optional".to_owned(), optional.into())))
        .collect()
}

/// The members of an object. `None` if it may have others too.
pub(super) fn arguments(schema: &Value, document: &Value) -> Option<Vec<Argument>> {
    members(schema, document, DEEPEST)
}

fn members(schema: &Value, document: &Value, depth: usize) -> Option<Vec<Argument>> {
    let schema = resolved(schema, document)?;
    let takes_others = schema.get("additionalProperties").is_some_and(|others| *others != false);
    let is_choice =
        ["anyOf", "oneOf", "patternProperties"].iter().any(|key| schema.get(key).is_some());
    let parts = schema.get("allOf").and_then(Value::as_array);
    if takes_others
        || is_choice
        || (schema.get("properties").is_none()
            && parts.is_none()
            && schema.get("additionalProperties").is_none())
    {
        return None;
    }
    let is_required = |name: &str| {
        schema
            .get("required")
            .and_then(Value::as_array)
            .is_some_and(|names| names.iter().any(|listed| listed == name))
    };
    let own = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let mut all: Vec<Argument> = own
        .map(|(name, member)| {
            (
                name.clone(),
                convert(member, document),
                is_required(name) && !is_read_only(member, document),
            )
        })
        .collect();
    for part in parts.into_iter().flatten().take(depth) {
        let theirs = members(part, document, depth.checked_sub(2)?)?
            .into_iter()
            .filter(|(name, ..)| all.iter().all(|(known, ..)| known != name));
        all.extend(theirs.collect::<Vec<_>>());
    }
    Some(all)
}

/// OpenAPI's word for a member that only replies have.
fn is_read_only(schema: &Value, document: &Value) -> bool {
    let mut both = [Some(schema), resolved(schema, document)].into_iter().flatten();
    both.any(|schema| schema.get("readOnly") == Some(&Value::Bool(true)))
}

/// Follows references within the document. Others are never fetched.
pub(super) fn resolved<'a>(mut value: &'a Value, document: &'a Value) -> Option<&'a Value> {
    for _ in 0..DEEPEST {
        let Some(reference) = value.get("$ref").and_then(Value::as_str) else { return Some(value) };
        value = document.pointer(
            &percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy(),
        )?;
    }
    None
}

pub(super) fn convert(schema: &Value, document: &Value) -> Value {
    Converter { document, room: MOST_PARTS }.convert(schema, DEEPEST)
}

struct Converter<'a> {
    document: &'a Value,
    room: usize,
}

impl Converter<'_> {
    fn convert(&mut self, schema: &Value, depth: usize) -> Value {
        let found = resolved(schema, self.document).and_then(Value::as_object);
        let Some(((source, depth), room)) =
            found.zip(depth.checked_sub(1)).zip(self.room.checked_sub(1))
        else {
            return true.into();
        };
        self.room = room;
        let mut types: Vec<&str> = source
            .get("type")
            .into_iter()
            .flat_map(|stated| {
                stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice)
            })
            .filter_map(Value::as_str)
            .collect();
        if types.iter().any(|word| {
            !["string", "integer", "number", "boolean", "array", "object", "null"].contains(word)
        }) {
            return true.into();
        }
        let is_nullable = source.get("nullable") == Some(&Value::Bool(true));
        types.extend((is_nullable && !types.is_empty()).then_some("null"));
        let mut schema = Object::new();
        schema.extend(match types.as_slice() {
            [] => None,
            [only] => Some(("type".to_owned(), json!(only))),
            several => Some(("type".to_owned(), json!(several))),
        });
        for (keyword, value) in source.iter().filter(|(keyword, _)| is_keyword_for(keyword, &types))
        {
            let mut each = |schemas: &[Value]| {
                schemas.iter().map(|schema| self.convert(schema, depth)).collect::<Value>()
            };
            let (keyword, kept) = match (keyword.as_str(), value) {
                ("allOf" | "anyOf" | "oneOf", _) if is_nullable => continue,
                // Branches that have been cut down may overlap.
                ("anyOf" | "oneOf", Value::Array(branches)) => ("anyOf", each(branches)),
                ("allOf", Value::Array(parts)) => ("allOf", each(parts)),
                ("items", Value::Object(_)) if !source.contains_key("prefixItems") => {
                    ("items", self.convert(value, depth))
                }
                ("properties", Value::Object(members)) => (
                    "properties",
                    members
                        .iter()
                        .map(|(name, member)| (name.clone(), self.convert(member, depth)))
                        .collect(),
                ),
                ("additionalProperties", Value::Bool(false))
                    if !source.contains_key("patternProperties") =>
                {
                    (keyword.as_str(), value.clone())
                }
                ("enum", Value::Array(values)) => (
                    "enum",
                    values.iter().cloned().chain(is_nullable.then_some(Value::Null)).collect(),
                ),
                ("pattern", Value::String(pattern)) if regex::Regex::new(pattern).is_ok() => {
                    ("pattern", value.clone())
                }
                ("required", Value::Array(names)) => {
                    let member = |name: &Value| source.get("properties")?.get(name.as_str()?);
                    let is_sent = |name: &&Value| {
                        member(name).is_none_or(|member| !is_read_only(member, self.document))
                    };
                    ("required", names.iter().filter(is_sent).cloned().collect())
                }
                ("const", _) | ("uniqueItems", Value::Bool(true)) => {
                    (keyword.as_str(), value.clone())
                }
                (bound, Value::Number(_))
                    if !bound.ends_with("Contains") && bound != "multipleOf" =>
                {
                    (bound, value.clone())
                }
                // Among these is `format`, which servers read more loosely than a validator does.
                _ => continue,
            };
            schema.insert(keyword.to_owned(), kept);
        }
        shortest(schema)
    }
}

fn shortest(schema: Object) -> Value {
    let only = schema
        .iter()
        .next()
        .filter(|_| schema.len() == 1)
        .map(|(keyword, value)| (keyword.as_str(), value));
    match only {
        _ if schema.is_empty() => true.into(),
        Some(("type", word @ Value::String(_))) => word.clone(),
        Some(("allOf", Value::Array(parts))) if parts.len() == 1 => {
            parts.first().cloned().unwrap_or_default()
        }
        Some(("anyOf", Value::Array(branches))) => match branches.as_slice() {
            [Value::String(one), Value::String(other)] if one != other => json!({"type": branches}),
            // As `type: [.., null]`, conditions can read into it.
            [Value::Object(one), null]
                if null == "null"
                    && one.get("type").is_some_and(Value::is_string)
                    && !one.contains_key("enum")
                    && !one.contains_key("const") =>
            {
                let mut nullable = one.clone();
                nullable.insert("type".to_owned(), json!([one.get("type"), "null"]));
                nullable.into()
            }
            _ => schema.into(),
        },
        _ => schema.into(),
    }
}
