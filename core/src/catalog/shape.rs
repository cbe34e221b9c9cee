//! The type that a schema describes, for Cedar and for arguments that arrive as text.

use serde_json::{Value, json};

/// The one type that a schema allows, apart from null.
#[derive(Debug, Clone, PartialEq)]
pub enum Shape {
    Text,
    Integer,
    Number,
    Boolean,
    /// The shape of the items, where they have one.
    List(Option<Box<Shape>>),
    /// Each member that has a shape, and whether it is always there.
    Record(Vec<(String, Shape, bool)>),
}

impl Shape {
    /// Whether Cedar has a type for this shape. It has none for a list of mixed values.
    pub fn has_cedar_type(&self) -> bool {
        match self {
            Self::List(items) => items.as_deref().is_some_and(Self::has_cedar_type),
            _ => true,
        }
    }

    pub(crate) fn from_constant(value: &Value) -> Option<Self> {
        Self::from_schema(&json!({"const": value}))
    }

    pub(crate) fn from_schema(schema: &Value) -> Option<Self> {
        let mut types = allowed_types(schema);
        types.retain(|word| *word != "null");
        Some(match types.as_slice() {
            ["string"] => Self::Text,
            ["integer"] => Self::Integer,
            ["number"] | ["integer", "number"] | ["number", "integer"] => Self::Number,
            ["boolean"] => Self::Boolean,
            ["array"] => {
                let items = schema.get("items").filter(|_| schema.get("prefixItems").is_none());
                Self::List(items.and_then(Self::from_schema).map(Box::new))
            }
            ["object"] => Self::Record(Self::members(schema)),
            _ => return None,
        })
    }

    fn members(schema: &Value) -> Vec<(String, Self, bool)> {
        let required = schema.get("required").map(keyword_strings).unwrap_or_default();
        let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let member = |(name, schema): (&String, &Value)| {
            let always =
                required.contains(&name.as_str()) && !allowed_types(schema).contains(&"null");
            Some((name.clone(), Self::from_schema(schema)?, always))
        };
        properties.filter_map(member).collect()
    }
}

/// The strings in a keyword's value, which is one string or a list of them.
pub(super) fn keyword_strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(words) => words.iter().filter_map(Value::as_str).collect(),
        word => word.as_str().into_iter().collect(),
    }
}

/// The types that a schema allows, or none if it does not say.
pub fn allowed_types(schema: &Value) -> Vec<&str> {
    if let Some(stated) = schema.get("type") {
        return keyword_strings(stated);
    }
    let constants = match (schema.get("enum"), schema.get("const")) {
        (Some(Value::Array(values)), _) => values.as_slice(),
        (_, Some(value)) => std::slice::from_ref(value),
        _ => &[],
    };
    let mut types: Vec<&str> = constants.iter().map(type_of).collect();
    if let Some(Value::Array(branches)) = schema.get("anyOf").filter(|_| types.is_empty()) {
        let each: Vec<_> = branches.iter().map(allowed_types).collect();
        if each.iter().all(|types| !types.is_empty()) {
            types = each.concat();
        }
    }
    types.sort_unstable();
    types.dedup();
    types
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
