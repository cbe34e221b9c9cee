//! Reduces an agent's JSON Schemas to what `params` supports. The result never admits less.

use std::collections::BTreeSet;

use reachgate_core::catalog::is_keyword_for;
use reachgate_core::json::{self, Object};
use reachgate_core::redact::is_marked_secret;
use serde_json::{Value, json};

/// Limits on depth and size, because references can form cycles or expand exponentially.
const MAX_DEPTH: usize = 6;
const MAX_NODES: usize = 400;
/// Keywords that constrain a value, and that `params` does not have.
const UNSUPPORTED_KEYWORDS: &[&str] =
    &["not", "if", "dependentSchemas", "dependencies", "unevaluatedProperties"];

/// An argument's name and schema, and whether it is required.
pub(crate) type Argument = (String, Value, bool);

/// Converts the schemas of one capability.
pub(crate) struct SchemaConverter<'a> {
    document: &'a Value,
    nodes_left: usize,
    /// Clients written in Go send null for an optional member that they leave out.
    pub(super) takes_null_for_absent: bool,
    /// The constraints of the original schemas that the result does not enforce.
    pub(super) dropped: BTreeSet<String>,
}

/// Builds a capability's `params` and `optional` settings.
pub(crate) fn to_params(arguments: Vec<Argument>) -> Object {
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

/// Whether an object of this schema may have members that its `properties` do not list.
fn is_open(schema: &Value) -> bool {
    let has = |key: &str| schema.get(key).is_some();
    schema.get("additionalProperties").is_some_and(|others| *others != false)
        || ["anyOf", "oneOf", "patternProperties"].into_iter().any(has)
        || !["properties", "allOf", "additionalProperties"].into_iter().any(has)
}

/// Whether the member is `readOnly`, which in OpenAPI means that only replies have it.
fn is_read_only(schema: &Value, document: &Value) -> bool {
    let mut both = [Some(schema), resolve_ref(schema, document)].into_iter().flatten();
    both.any(|schema| schema.get("readOnly") == Some(&Value::Bool(true)))
}

/// Follows references within the document. Others are never fetched.
pub(super) fn resolve_ref<'a>(mut value: &'a Value, document: &'a Value) -> Option<&'a Value> {
    for _ in 0..MAX_DEPTH {
        let Some(reference) = value.get("$ref").and_then(Value::as_str) else { return Some(value) };
        value = document.pointer(
            &percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy(),
        )?;
    }
    None
}

impl<'a> SchemaConverter<'a> {
    /// `document` is what references point into.
    pub(crate) fn new(document: &'a Value) -> Self {
        Self { document, nodes_left: 0, takes_null_for_absent: false, dropped: BTreeSet::new() }
    }

    /// The members of an object. `None` if it may have others too.
    pub(crate) fn arguments(&mut self, schema: &Value) -> Option<Vec<Argument>> {
        self.members(schema, MAX_DEPTH)
    }

    /// The members in an object's own `properties`, whether or not it may have others.
    pub(crate) fn listed_members(&mut self, schema: &Value) -> Vec<Argument> {
        let required = schema.get("required").and_then(Value::as_array);
        let is_required = |name: &str| required.is_some_and(|all| all.iter().any(|it| it == name));
        let own = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        own.map(|(name, member)| {
            let is_sent = is_required(name) && !is_read_only(member, self.document);
            let schema = self.schema(member);
            (name.clone(), if is_sent { schema } else { self.make_nullable(schema) }, is_sent)
        })
        .collect()
    }

    pub(super) fn schema(&mut self, schema: &Value) -> Value {
        self.nodes_left = MAX_NODES;
        self.convert(schema, MAX_DEPTH)
    }

    fn members(&mut self, schema: &Value, depth: usize) -> Option<Vec<Argument>> {
        let schema = resolve_ref(schema, self.document).filter(|schema| !is_open(schema))?;
        let mut all = self.listed_members(schema);
        for part in schema.get("allOf").and_then(Value::as_array).into_iter().flatten() {
            let mut theirs = self.members(part, depth.checked_sub(2)?)?;
            theirs.retain(|(name, ..)| all.iter().all(|(known, ..)| known != name));
            all.extend(theirs);
        }
        Some(all)
    }

    fn make_nullable(&self, mut schema: Value) -> Value {
        if !self.takes_null_for_absent || schema.get("const").is_some() {
            return schema;
        }
        if let Value::String(kind) = &schema {
            schema = json!({"type": kind});
        }
        if let Some(kind) =
            schema.get_mut("type").filter(|kind| kind.is_string() && **kind != "null")
        {
            *kind = json!([kind.take(), "null"]);
            if let Some(Value::Array(choices)) = schema.get_mut("enum") {
                choices.push(Value::Null);
            }
        }
        schema
    }

    /// Records a constraint that is not enforced, and returns the schema that admits anything.
    fn drop_constraint(&mut self, what: &str) -> Value {
        self.dropped.insert(what.to_owned());
        true.into()
    }

    fn convert(&mut self, schema: &Value, depth: usize) -> Value {
        let Some(found) = resolve_ref(schema, self.document) else {
            return self.drop_constraint("a `$ref` that leads outside the document or nowhere");
        };
        let Some(source) = found.as_object() else { return true.into() };
        let Some((depth, nodes_left)) = depth.checked_sub(1).zip(self.nodes_left.checked_sub(1))
        else {
            return self.drop_constraint("the inner parts of a very large schema");
        };
        self.nodes_left = nodes_left;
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
            return self.drop_constraint("a `type` that JSON Schema does not have");
        }
        for keyword in UNSUPPORTED_KEYWORDS.iter().filter(|keyword| source.contains_key(**keyword))
        {
            self.drop_constraint(&format!("`{keyword}`"));
        }
        let is_nullable = source.get("nullable") == Some(&Value::Bool(true));
        if is_nullable && !types.is_empty() {
            types.push("null");
        }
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
                // These constrain nothing, or are in the result already.
                ("type", _)
                | ("additionalProperties", Value::Bool(true))
                | ("uniqueItems" | "exclusiveMinimum" | "exclusiveMaximum", Value::Bool(false)) => {
                    continue;
                }
                ("anyOf" | "oneOf", Value::Array(branches)) if is_nullable => {
                    ("anyOf", each(&[branches.as_slice(), &[json!({"type": "null"})]].concat()))
                }
                ("allOf", Value::Array(parts)) if is_nullable => {
                    ("anyOf", each(&[json!({"allOf": parts}), json!({"type": "null"})]))
                }
                // Reduced branches may overlap, so `oneOf` becomes `anyOf`.
                ("anyOf" | "oneOf", Value::Array(branches)) => ("anyOf", each(branches)),
                ("allOf", Value::Array(parts)) => ("allOf", each(parts)),
                ("items", Value::Object(_)) if !source.contains_key("prefixItems") => {
                    ("items", self.convert(value, depth))
                }
                ("properties", Value::Object(members)) => (
                    "properties",
                    members
                        .iter()
                        .map(|(name, member)| {
                            let schema = self.convert(member, depth);
                            let required = source.get("required").and_then(Value::as_array);
                            let is_required =
                                required.is_some_and(|all| all.iter().any(|it| it == name));
                            (
                                name.clone(),
                                if is_required { schema } else { self.make_nullable(schema) },
                            )
                        })
                        .collect(),
                ),
                ("additionalProperties", Value::Bool(false))
                    if !source.contains_key("patternProperties") =>
                {
                    (keyword.as_str(), value.clone())
                }
                ("additionalProperties", Value::Object(_))
                    if !source.contains_key("patternProperties") =>
                {
                    (keyword.as_str(), self.convert(value, depth))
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
                // OpenAPI 3.0 has a flag beside the bound.
                ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(true)) => {
                    let inclusive = keyword.trim_start_matches("exclusive").to_lowercase();
                    match source
                        .get(&inclusive)
                        .filter(|it| it.is_number() && is_usable_bound(keyword, it))
                    {
                        Some(bound) => (keyword.as_str(), bound.clone()),
                        None => continue,
                    }
                }
                (bound, Value::Number(_)) if is_usable_bound(bound, value) => {
                    (bound, value.clone())
                }
                // Among these is `format`, which servers read more loosely than a validator does.
                _ => {
                    self.drop_constraint(&format!("`{keyword}`"));
                    continue;
                }
            };
            schema.insert(keyword.to_owned(), kept);
        }
        let marks = ["writeOnly", "format"].map(|key| Some((key, source.get(key)?.clone())));
        if is_marked_secret(&marks.into_iter().flatten().collect()) {
            schema.insert("writeOnly".to_owned(), true.into());
        }
        simplify(schema)
    }
}

/// Whether a bound can be kept exactly. One past the 64-bit range cannot.
fn is_usable_bound(keyword: &str, bound: &Value) -> bool {
    match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
            !bound.is_f64() || json::is_exact(bound)
        }
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            bound.is_u64()
        }
        _ => false,
    }
}

/// Rewrites a schema in the shortest form that `params` accepts.
fn simplify(schema: Object) -> Value {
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
            // Conditions can read the value only if it is written as `type: [.., null]`.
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
