//! Reads one argument's JSON Schema strictly, so that a typo cannot drop a constraint.

use jsonschema::{Draft, PatternOptions, Validator};
use serde_json::{Value, json};

use super::shape::keyword_strings;
use crate::json::Object;
use crate::yaml::{Diagnostic, Key, Node, unknown_key};

/// The keywords that constrain one type. In JSON Schema they let every other type through, so
/// here each implies its type.
const TYPED_KEYWORDS: &[(&str, &[&str])] = &[
    ("string", &["pattern", "minLength", "maxLength", "format"]),
    ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
    (
        "array",
        &[
            "items",
            "prefixItems",
            "minItems",
            "maxItems",
            "uniqueItems",
            "contains",
            "minContains",
            "maxContains",
        ],
    ),
    (
        "object",
        &[
            "properties",
            "required",
            "additionalProperties",
            "patternProperties",
            "propertyNames",
            "minProperties",
            "maxProperties",
            "dependentRequired",
        ],
    ),
];
const OTHER_KEYWORDS: &[&str] = &[
    "type",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "writeOnly",
];
const TYPES: &[&str] = &["string", "integer", "number", "boolean", "array", "object", "null"];

/// Whether `keyword` is a constraint that is valid in a schema of these `types`. An empty list
/// allows any type.
pub fn is_keyword_for(keyword: &str, types: &[&str]) -> bool {
    match TYPED_KEYWORDS.iter().find(|(_, words)| words.contains(&keyword)) {
        Some((owner, _)) => {
            types.is_empty()
                || types.iter().any(|t| t == owner || (*t, *owner) == ("integer", "number"))
        }
        None => ["type", "enum", "const", "anyOf", "oneOf", "allOf"].contains(&keyword),
    }
}

pub(super) fn compile(schema: &Value, key: &Key) -> Result<Validator, Diagnostic> {
    jsonschema::options()
        .with_draft(Draft::Draft202012)
        // This engine runs in linear time, whatever a caller sends.
        .with_pattern_options(PatternOptions::regex())
        .should_validate_formats(true)
        // `format: password` marks a secret and constrains nothing.
        .with_format("password", |_| true)
        .should_ignore_unknown_formats(false)
        .build(schema)
        .map_err(|error| {
            let diagnostic =
                key.location.diagnostic(format!("the schema of `{}`: {error}", key.name));
            if error.to_string().contains("regex") {
                diagnostic.help("patterns may not use look-around or back-references")
            } else {
                diagnostic.help("each argument takes a JSON Schema (draft 2020-12)")
            }
        })
}

/// Reads a schema and checks its keywords, because a misspelled one would silently allow
/// everything.
pub(super) fn read_schema(node: &Node, imply_type: bool) -> Result<Value, Diagnostic> {
    match node.to_json() {
        flag @ Value::Bool(_) => return Ok(flag),
        Value::String(word) if TYPES.contains(&word.as_str()) => return Ok(json!({"type": word})),
        _ => {}
    }
    let entries = node.entries().map_err(|diagnostic| {
        diagnostic.help("write a JSON Schema, such as `{type: integer, minimum: 0}`")
    })?;
    let typed = TYPED_KEYWORDS.iter().flat_map(|(_, keywords)| keywords.iter());
    let known: Vec<&str> = OTHER_KEYWORDS.iter().chain(typed).copied().collect();
    let mut schema = Object::new();
    for (key, value) in entries {
        let each = |imply| value.items().iter().map(move |item| read_schema(item, imply));
        let read = match key.name.as_str() {
            "items" | "contains" | "additionalProperties" | "propertyNames" => {
                read_schema(value, imply_type)?
            }
            // Under `not`, a narrower schema would let more through.
            "not" => read_schema(value, false)?,
            "anyOf" | "oneOf" | "allOf" | "prefixItems" => {
                each(imply_type).collect::<Result<_, _>>()?
            }
            "properties" | "patternProperties" => value
                .entries()?
                .iter()
                .map(|(key, node)| Ok((key.name.clone(), read_schema(node, imply_type)?)))
                .collect::<Result<_, Diagnostic>>()?,
            "enum" | "required" | "examples" => value.items().iter().map(Node::to_json).collect(),
            "type" => read_type(value)?,
            name if known.contains(&name) || name.starts_with("x-") => value.to_json(),
            _ => return Err(unknown_key(key, &known)),
        };
        schema.insert(key.name.clone(), read);
    }
    if imply_type {
        add_implied_type(&mut schema, entries)?;
    }
    Ok(Value::Object(schema))
}

fn read_type(node: &Node) -> Result<Value, Diagnostic> {
    let words: Vec<_> = TYPES.iter().map(|word| (*word, *word)).collect();
    let read = |item: &Node| match item.to_json() {
        Value::Null => Ok("null"),
        _ => item.choice("type", &words),
    };
    match node.items() {
        [only] => Ok(read(only)?.into()),
        several => several.iter().map(read).collect(),
    }
}

fn add_implied_type(schema: &mut Object, entries: &[(Key, Node)]) -> Result<(), Diagnostic> {
    for (key, _) in entries {
        let owner = TYPED_KEYWORDS.iter().find(|(_, words)| words.contains(&key.name.as_str()));
        let Some((implied, _)) = owner else { continue };
        let stated = schema.entry("type").or_insert_with(|| (*implied).into());
        let stated = keyword_strings(stated);
        if !stated.iter().any(|t| t == implied || (*t, *implied) == ("integer", "number")) {
            return Err(key
                .location
                .diagnostic(format!(
                    "`{}` has no effect on a value of type {}",
                    key.name,
                    stated.join(" or ")
                ))
                .help(format!("it applies to the type {implied}")));
        }
    }
    Ok(())
}
