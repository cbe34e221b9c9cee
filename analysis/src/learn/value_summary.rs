//! Tracks the types and values seen at one position in a capability's arguments.

use std::collections::{BTreeMap, BTreeSet};

use reachgate_core::catalog::{Capability, Shape, allowed_types};
use reachgate_core::cedar::to_cedar_decimal;
use reachgate_core::json::Object;
use reachgate_core::redact::is_altered;
use serde_json::{Value, json};

use crate::init::schema::{self, Argument};
use crate::prose::is_prose;

/// Limits on what is tracked. A position that exceeds one is left unconstrained.
const MAX_MEMBERS: usize = 100;
const MAX_DEPTH: usize = 4;
const MAX_VALUES: usize = 200;
const MAX_VALUE_LEN: usize = 500;

/// A summary of the values seen at one position in the arguments.
#[derive(Default)]
pub(super) struct ValueSummary {
    /// How many values were seen, including nulls.
    count: usize,
    pub(super) nulls: usize,
    types: BTreeSet<&'static str>,
    /// The log hid a value, or there was too much to describe.
    is_unconstrained: bool,
    /// The calls were natural-language messages, which have no arguments of their own.
    is_message: bool,
    /// The distinct values, keyed by their JSON text.
    pub(super) values: BTreeMap<String, Value>,
    has_too_many: bool,
    /// Whether some number did not fit a Cedar decimal, and whether some did not fit a Cedar
    /// integer.
    cedar_overflows: (bool, bool),
    prose_count: usize,
    pub(super) items: Option<Box<ValueSummary>>,
    objects: usize,
    /// The members of objects, in the order in which they were first seen.
    members: Vec<(String, ValueSummary)>,
}

impl ValueSummary {
    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn add_call(&mut self, args: &Object, is_message: bool) {
        self.is_message |= is_message;
        self.count += 1;
        self.add_members(args, 0);
    }

    fn add(&mut self, value: &Value, depth: usize) {
        self.count += 1;
        let kind = match value {
            Value::Null => {
                self.nulls += 1;
                "null"
            }
            Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => {
                return self.is_unconstrained = true;
            }
            Value::Array(items) => {
                for item in items {
                    self.items.get_or_insert_default().add(item, depth + 1);
                }
                "array"
            }
            Value::Object(members) => {
                self.add_members(members, depth);
                "object"
            }
            // A string that the log only truncated is still known to be a string.
            Value::String(text) if is_altered(value) && !text.ends_with('…') => {
                return self.is_unconstrained = true;
            }
            scalar => self.add_scalar(scalar),
        };
        self.types.insert(kind);
    }

    fn add_scalar(&mut self, value: &Value) -> &'static str {
        let text = value.as_str().unwrap_or("");
        if is_prose(text) || text.len() > MAX_VALUE_LEN || is_altered(value) {
            self.prose_count += 1;
        } else if self.values.len() < MAX_VALUES {
            self.values.entry(value.to_string()).or_insert_with(|| value.clone());
        } else {
            self.has_too_many |= !self.values.contains_key(&value.to_string());
        }
        if let Value::Number(number) = value {
            self.cedar_overflows.0 |= to_cedar_decimal(number).is_none();
            self.cedar_overflows.1 |= !number.is_i64();
        }
        match value {
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            _ => "string",
        }
    }

    fn add_members(&mut self, members: &Object, depth: usize) {
        self.objects += 1;
        for (name, value) in members {
            if self.member(name).is_none() {
                if self.members.len() == MAX_MEMBERS || is_altered(&name.as_str().into()) {
                    self.is_unconstrained = true;
                    continue;
                }
                self.members.push((name.clone(), Self::default()));
            }
            for (known, seen) in &mut self.members {
                if known == name {
                    seen.add(value, depth + 1);
                }
            }
        }
    }

    pub(super) fn member(&self, name: &str) -> Option<&Self> {
        self.members.iter().find(|(known, _)| known == name).map(|(_, seen)| seen)
    }

    pub(super) fn member_names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|(name, _)| name.as_str())
    }

    /// Whether each object here had a value for the member.
    pub(super) fn always_has(&self, member: &Self) -> bool {
        member.count - member.nulls == self.objects
    }

    pub(super) fn has_prose(&self) -> bool {
        self.prose_count > 0 || self.is_message
    }

    /// Whether at least a third of the values are prose, so that the short ones probably are too.
    pub(super) fn is_prose_field(&self) -> bool {
        self.prose_count > 0 && 3 * self.prose_count >= self.count - self.nulls
    }

    /// Whether every value converts to `shape` in Cedar. A condition that reads any part of an
    /// argument refuses the call unless all of it converts.
    pub(super) fn converts_to(&self, shape: &Shape) -> bool {
        match shape {
            Shape::Number => !self.cedar_overflows.0,
            Shape::Integer => !self.cedar_overflows.1,
            Shape::List(Some(shape)) => {
                self.items.as_ref().is_none_or(|items| items.nulls == 0 && items.converts_to(shape))
            }
            Shape::Record(members) => members.iter().all(|(name, shape, _)| {
                !shape.has_cedar_type()
                    || self.member(name).is_none_or(|seen| seen.converts_to(shape))
            }),
            _ => true,
        }
    }

    /// Why its values are not all known, if they are not.
    pub(super) fn incomplete_reason(&self) -> Option<&'static str> {
        match (self.is_unconstrained, self.has_too_many) {
            (true, _) => Some("its full value is not known from the log"),
            (_, true) => Some("too many values"),
            _ => None,
        }
    }

    /// Builds `params` and `optional` from what the server has `declared`, widened by what was seen
    /// to work. One name from each list in `in_use` is declared even if it was never seen.
    pub(super) fn to_params(
        &self,
        capability: &Capability,
        declared: Option<Vec<Argument>>,
        in_use: &[Vec<String>],
    ) -> Option<Value> {
        if self.is_message || (self.is_unconstrained && declared.is_none()) {
            return None;
        }
        let has_schema = declared.is_some();
        let mut arguments = declared.unwrap_or_default();
        for (name, schema, is_required) in &mut arguments {
            let seen = self.member(name);
            *is_required &=
                self.is_unconstrained || seen.map_or(0, |seen| seen.count) == self.objects;
            let types = seen.map(|seen| seen.types_outside(schema)).unwrap_or_default();
            if !types.is_empty() {
                *schema = json!({"anyOf": [schema.take(), {"type": types}]});
            }
        }
        let has = |arguments: &[Argument], name: &String| {
            capability.matches.contains_key(name) || arguments.iter().any(|(own, ..)| own == name)
        };
        for (name, seen) in &self.members {
            if !has(&arguments, name) {
                arguments.push((
                    name.clone(),
                    seen.to_schema(),
                    !has_schema && seen.count == self.objects,
                ));
            }
        }
        for names in in_use {
            if let Some(name) =
                names.first().filter(|_| !names.iter().any(|it| has(&arguments, it)))
            {
                arguments.push((name.clone(), true.into(), false));
            }
        }
        arguments.retain(|(name, ..)| !capability.matches.contains_key(name));
        Some(schema::to_params(arguments).into())
    }

    /// The types that were seen and that `schema` does not allow. Some servers accept `"5"` for a
    /// number, or null for an absent value.
    fn types_outside(&self, schema: &Value) -> Vec<&'static str> {
        let allowed = stated_types(schema);
        let is_allowed = |kind: &&str| {
            allowed.is_empty()
                || allowed.contains(kind)
                || (*kind == "integer" && allowed.contains(&"number"))
        };
        self.types.iter().copied().filter(|kind| !is_allowed(kind)).collect()
    }

    fn to_schema(&self) -> Value {
        let types: Vec<&str> = self
            .types
            .iter()
            .copied()
            .filter(|kind| *kind != "integer" || !self.types.contains("number"))
            .collect();
        let mut schema = Object::new();
        match types.as_slice() {
            _ if self.is_unconstrained => return true.into(),
            // Null tells nothing of what else it could be.
            [] | ["null"] => return true.into(),
            [only] if self.items.is_none() && self.members.is_empty() => return (*only).into(),
            [only] => schema.insert("type".to_owned(), (*only).into()),
            several => schema.insert("type".to_owned(), several.into()),
        };
        schema.extend(self.items.as_ref().map(|items| ("items".to_owned(), items.to_schema())));
        if !self.members.is_empty() {
            schema.insert(
                "properties".to_owned(),
                self.members.iter().map(|(name, seen)| (name.clone(), seen.to_schema())).collect(),
            );
        }
        schema.into()
    }
}

/// The types that a schema allows, or none if it does not say. In `params`, a type's name may stand
/// for a whole schema.
fn stated_types(schema: &Value) -> Vec<&str> {
    match (schema, schema.get("anyOf").and_then(Value::as_array)) {
        (Value::String(kind), _) => vec![kind],
        (_, Some(branches)) => {
            let each: Vec<_> = branches.iter().map(stated_types).collect();
            if each.iter().any(Vec::is_empty) { Vec::new() } else { each.concat() }
        }
        _ => allowed_types(schema),
    }
}
