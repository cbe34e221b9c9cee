//! Gives the arguments that arrived as text the types that the capability declares.

use serde_json::Value;

use crate::call::Call;
use crate::config::{Capability, Shape, types_of};
use crate::json;

pub(super) fn apply(capability: &Capability, call: &mut Call) {
    for name in &call.textual {
        let Some(value) = call.args.get_mut(name) else { continue };
        if let Some(typed) = capability.matches.get(name).and_then(|own| like(own, value)) {
            *value = typed;
        } else if let Some(schema) = capability.schema_of(name) {
            convert(value, &alternatives([schema]));
        }
    }
}

/// `given` as a value of the type that `constant` has.
pub(super) fn like(constant: &Value, given: &Value) -> Option<Value> {
    let text = given.as_str()?;
    match Shape::of_constant(constant)? {
        Shape::Integer => scalar(text, "integer"),
        Shape::Number => scalar(text, "number"),
        Shape::Boolean => text.parse::<bool>().ok().map(Value::Bool),
        _ => Some(given.clone()),
    }
}

/// Whether a value of this schema may be a list.
pub(super) fn takes_a_list(schema: &Value) -> bool {
    alternatives([schema]).into_iter().any(|it| allows(it, "array") || types_of(it).is_empty())
}

/// The schemas with each `anyOf`, `oneOf` and `allOf` replaced by its branches.
fn alternatives<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Vec<&'a Value> {
    let mut all = Vec::new();
    for schema in schemas {
        let lists =
            ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema.get(key)?.as_array());
        let branches = alternatives(lists.flatten().collect::<Vec<_>>());
        all.extend((branches.is_empty() || schema.get("type").is_some()).then_some(schema));
        all.extend(branches);
    }
    all
}

fn allows(schema: &Value, kind: &str) -> bool {
    types_of(schema).contains(&kind)
}

fn convert(value: &mut Value, schemas: &[&Value]) {
    let any_allows = |kind| schemas.iter().any(|schema| allows(schema, kind));
    match value {
        Value::String(text) if !schemas.iter().any(|schema| takes_text(schema, text)) => {
            let kinds =
                ["integer", "number", "boolean"].into_iter().filter(|kind| any_allows(kind));
            if let Some(typed) = kinds.filter_map(|kind| scalar(text, kind)).next() {
                *value = typed;
            } else if any_allows("array") {
                *value = vec![value.take()].into();
                convert(value, schemas);
            }
        }
        // `metadata[0]=a` looks like a list.
        Value::Array(items) if any_allows("object") && !any_allows("array") => {
            let members = std::mem::take(items).into_iter().enumerate();
            *value = members.map(|(index, item)| (index.to_string(), item)).collect();
            convert(value, schemas);
        }
        Value::Array(items) => {
            let inner = alternatives(schemas.iter().filter_map(|schema| schema.get("items")));
            for item in items {
                convert(item, &inner);
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                let declared = schemas.iter().filter_map(|schema| {
                    let own = schema.get("properties").and_then(|all| all.get(name));
                    own.or(schema.get("additionalProperties").filter(|other| other.is_object()))
                });
                convert(member, &alternatives(declared));
            }
        }
        _ => {}
    }
}

fn takes_text(schema: &Value, text: &str) -> bool {
    match (schema.get("enum").and_then(Value::as_array), schema.get("const")) {
        (Some(choices), _) => choices.iter().any(|choice| choice == text),
        (_, Some(only)) => only == text,
        _ => allows(schema, "string") || types_of(schema).is_empty(),
    }
}

/// Only JSON's own spelling of a number counts: servers disagree about `010`, `+1` and `1e3`.
fn scalar(text: &str, kind: &str) -> Option<Value> {
    match kind {
        "boolean" => text.parse::<bool>().ok().map(Value::Bool),
        _ if !text.bytes().all(|byte| b"-.0123456789".contains(&byte)) => None,
        _ => json::parse(text.as_bytes(), 0)
            .ok()
            .filter(|number| kind == "number" || (!number.is_f64() && number.to_string() == text)),
    }
}
