//! Converts arguments that arrived as text to the types that the capability declares.

use serde_json::Value;

use super::CallRequest;
use crate::catalog::{Capability, Shape, allowed_types};
use crate::json;

/// Which ways of writing a number or a boolean are accepted.
#[derive(Clone, Copy, PartialEq)]
enum ScalarSyntax {
    /// Only plain JSON. This is used for values that the policy reads, because servers disagree
    /// about `010`, `1e3` and `True`.
    Json,
    /// Also `1e-05`, `True` and `1`, which real clients send.
    Lenient,
}

impl CallRequest {
    pub(super) fn apply_types(&mut self, capability: &Capability) {
        for name in self.call.text_args.clone() {
            let syntax = if self.reads_argument(capability, &name) {
                ScalarSyntax::Json
            } else {
                ScalarSyntax::Lenient
            };
            let Some(value) = self.call.args.get_mut(&name) else { continue };
            if let Some(typed) =
                capability.matches.get(&name).and_then(|own| convert_to_type_of(own, value))
            {
                *value = typed;
            } else if let Some(schema) = capability.argument_schema(&name) {
                convert(value, &flatten_branches([schema]), syntax);
            }
        }
    }
}

/// Converts the text `given` to the type of `constant`.
pub(super) fn convert_to_type_of(constant: &Value, given: &Value) -> Option<Value> {
    let text = given.as_str()?;
    match Shape::from_constant(constant)? {
        Shape::Integer => parse_scalar(text, "integer", ScalarSyntax::Json),
        Shape::Number => parse_scalar(text, "number", ScalarSyntax::Json),
        Shape::Boolean => text.parse::<bool>().ok().map(Value::Bool),
        _ => Some(given.clone()),
    }
}

/// Whether a value of this schema may be a list.
pub(super) fn accepts_list(schema: &Value) -> bool {
    flatten_branches([schema])
        .into_iter()
        .any(|it| allows(it, "array") || allowed_types(it).is_empty())
}

/// The schemas with each `anyOf`, `oneOf` and `allOf` replaced by its branches.
fn flatten_branches<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Vec<&'a Value> {
    let mut all = Vec::new();
    for schema in schemas {
        let lists =
            ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema.get(key)?.as_array());
        let branches = flatten_branches(lists.flatten().collect::<Vec<_>>());
        if branches.is_empty() || schema.get("type").is_some() {
            all.push(schema);
        }
        all.extend(branches);
    }
    all
}

fn allows(schema: &Value, kind: &str) -> bool {
    allowed_types(schema).contains(&kind)
}

fn convert(value: &mut Value, schemas: &[&Value], syntax: ScalarSyntax) {
    let any_allows = |kind| schemas.iter().any(|schema| allows(schema, kind));
    match value {
        Value::String(text) if !schemas.iter().any(|schema| accepts_text(schema, text)) => {
            let kinds =
                ["integer", "number", "boolean"].into_iter().filter(|kind| any_allows(kind));
            if let Some(typed) = kinds.filter_map(|kind| parse_scalar(text, kind, syntax)).next() {
                *value = typed;
            } else if any_allows("array") {
                *value = vec![value.take()].into();
                convert(value, schemas, syntax);
            }
        }
        // `metadata[0]=a` was parsed as a list, but the schema says that it is an object.
        Value::Array(items) if any_allows("object") && !any_allows("array") => {
            let members = std::mem::take(items).into_iter().enumerate();
            *value = members.map(|(index, item)| (index.to_string(), item)).collect();
            convert(value, schemas, syntax);
        }
        Value::Array(items) => {
            let inner = flatten_branches(schemas.iter().filter_map(|schema| schema.get("items")));
            for item in items {
                convert(item, &inner, syntax);
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                let declared = schemas.iter().filter_map(|schema| {
                    let own = schema.get("properties").and_then(|all| all.get(name));
                    own.or(schema.get("additionalProperties").filter(|other| other.is_object()))
                });
                convert(member, &flatten_branches(declared), syntax);
            }
        }
        _ => {}
    }
}

fn accepts_text(schema: &Value, text: &str) -> bool {
    match (schema.get("enum").and_then(Value::as_array), schema.get("const")) {
        (Some(choices), _) => choices.iter().any(|choice| choice == text),
        (_, Some(only)) => only == text,
        _ => allows(schema, "string") || allowed_types(schema).is_empty(),
    }
}

fn parse_scalar(text: &str, kind: &str, syntax: ScalarSyntax) -> Option<Value> {
    let is_lenient = syntax == ScalarSyntax::Lenient;
    let symbols = if is_lenient { "-.0123456789eE+" } else { "-.0123456789" };
    match kind {
        "boolean" if is_lenient && ["1", "True"].contains(&text) => Some(true.into()),
        "boolean" if is_lenient && ["0", "False"].contains(&text) => Some(false.into()),
        "boolean" => text.parse::<bool>().ok().map(Value::Bool),
        _ if !text.chars().all(|character| symbols.contains(character)) => None,
        _ => json::parse(text.as_bytes(), 0).ok().filter(|number| {
            let written = number.to_string();
            kind == "number" || (!number.is_f64() && written == text)
        }),
    }
}
