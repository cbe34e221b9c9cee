//! `params`: the JSON Schemas of a capability's arguments.

use jsonschema::Validator;
use serde_json::{Value, json};

use super::Capability;
use super::schema::{compile, read_schema};
use super::shape::{Shape, allowed_types};
use crate::json::{self, Object};
use crate::path_prefix::{EACH_ITEM, PathPrefix};
use crate::text::{quoted, suggest_name, truncate};
use crate::yaml::{Diagnostic, Node};

/// A capability's declared arguments.
pub struct Params {
    schema: Value,
    declared: Vec<Param>,
    path_prefixes: Vec<PathPrefix>,
}

struct Param {
    name: String,
    required: bool,
    validator: Validator,
    shape: Option<Shape>,
    nullable: bool,
}

impl Params {
    pub(super) fn read(node: &Node, optional: &[Node]) -> Result<Self, Diagnostic> {
        let entries = node.entries()?;
        let mut optional_names = Vec::new();
        for item in optional {
            let name = item.text()?;
            if node.get(name).is_none() {
                return Err(item
                    .diagnostic(format!("`{name}` is not in `params`"))
                    .help(suggest_name(name, entries.iter().map(|(key, _)| &key.name))));
            }
            optional_names.push(name);
        }
        let (mut properties, mut declared) = (Object::new(), Vec::new());
        for (key, node) in entries {
            let schema = read_schema(node, true)?;
            declared.push(Param {
                name: key.name.clone(),
                required: !optional_names.contains(&key.name.as_str()),
                validator: compile(&schema, key)?,
                shape: Shape::from_schema(&schema),
                nullable: allowed_types(&schema).contains(&"null"),
            });
            properties.insert(key.name.clone(), schema);
        }
        let required: Vec<_> = declared.iter().filter(|p| p.required).map(|p| &p.name).collect();
        let schema = json!({"type": "object", "properties": properties, "required": required});
        let mut path_prefixes = Vec::new();
        collect_path_prefixes(&schema, &[], &mut path_prefixes);
        Ok(Self { schema, declared, path_prefixes })
    }

    pub(super) fn schema(&self) -> &Value {
        &self.schema
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.declared.iter().map(|param| param.name.as_str())
    }

    /// The name and type of each argument that has a single type, and whether it always has a
    /// value.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &Shape, bool)> {
        self.declared.iter().filter_map(|param| {
            Some((param.name.as_str(), param.shape.as_ref()?, param.required && !param.nullable))
        })
    }

    /// Whether `name` could be a key inside one of the arguments.
    pub(super) fn may_nest(&self, name: &str) -> bool {
        let is_container =
            |param: &Param| matches!(param.shape, None | Some(Shape::List(_) | Shape::Record(_)));
        // A near miss of a top-level name is more likely a typo than a nested key.
        self.declared.iter().any(is_container)
            && self.names().all(|known| strsim::damerau_levenshtein(known, name) > 1)
    }

    /// Validates `args`. The error never repeats a value, because it may be secret.
    pub fn check(&self, args: &Object, capability: &Capability) -> Result<(), String> {
        for (name, value) in args {
            if self.declared.iter().any(|param| param.name == *name) {
                // Inside a list or an object, even a key may be part of what is redacted.
                let hides_details =
                    !capability.redact.is_empty() && (value.is_array() || value.is_object());
                self.check_one(name, value).map_err(|cause| {
                    if hides_details { format!("`{name}` does not fit its schema") } else { cause }
                })?;
            } else if json::member(&capability.matches, name).is_none() {
                let known = suggest_name(&truncate(name, 80), self.names());
                return Err(format!("there is no argument {} ({known})", quoted(name)));
            }
        }
        if let Some(name) = PathPrefix::find_traversal(&self.path_prefixes, args) {
            return Err(format!(
                "the `pattern` of `{name}` is the start of a path, so it must be written plainly, \
                 without `.` or `..` as a segment"
            ));
        }
        match self
            .declared
            .iter()
            .find(|param| param.required && json::member(args, &param.name).is_none())
        {
            Some(param) => Err(format!("the argument `{}` is missing", param.name)),
            None => Ok(()),
        }
    }

    pub(super) fn check_one(&self, name: &str, value: &Value) -> Result<(), String> {
        let Some(param) = self.declared.iter().find(|param| param.name == name) else {
            return Ok(());
        };
        if param.shape == Some(Shape::Integer) && value.is_f64() && !json::is_exact(value) {
            return Err(format!("`{name}` must be an integer of up to 64 bits, written in digits"));
        }
        if param.validator.is_valid(value) {
            return Ok(());
        }
        param.validator.validate(value).map_err(|error| {
            let subject = quoted(&format!("{name}{}", error.instance_path()));
            truncate(&error.masked_with(subject).to_string(), 300).into_owned()
        })
    }
}

/// Finds each `pattern` that begins like `^/docs/`.
fn collect_path_prefixes(schema: &Value, keys: &[String], found: &mut Vec<PathPrefix>) {
    let pattern = schema.get("pattern").and_then(Value::as_str).and_then(|it| it.strip_prefix('^'));
    found.extend(pattern.and_then(|pattern| PathPrefix::from_regex(keys.to_vec(), pattern)));
    let below = |key: &str| [keys, &[key.to_owned()]].concat();
    for (name, member) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        collect_path_prefixes(member, &below(name), found);
    }
    if let Some(items) = schema.get("items") {
        collect_path_prefixes(items, &below(EACH_ITEM), found);
    }
    let branches = ["anyOf", "oneOf", "allOf"].map(|key| schema.get(key).and_then(Value::as_array));
    for branch in branches.into_iter().flatten().flatten() {
        collect_path_prefixes(branch, keys, found);
    }
}
