//! Paths into a call's arguments or a reply, such as `message.to[].email`.

use std::fmt::{self, Write};

use serde_json::Value;

use crate::json::{self, Object};

/// How the path to a whole reply is written.
pub const WHOLE_REPLY: &str = ".";
const MAX_SHOWN_KEY_LEN: usize = 48;
/// A key with more digits than this is probably an id, and not the name of a field.
const MAX_SHOWN_KEY_DIGITS: usize = 4;

/// A path of keys. `[]` stands for every element of a list, and `*` for any key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldPath {
    text: String,
    steps: Vec<Step>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Key(String),
    Elements,
}

/// What a path finds at one place in the arguments.
#[derive(Clone, Copy)]
pub enum Found<'a> {
    /// A value that is neither null nor a list.
    Value(&'a Value),
    /// The member is missing or null. It holds the number of steps that lead to it.
    Absent(usize),
    /// A value that does not have the path's shape, or that is under another spelling of a key. A
    /// lenient server may still read it.
    Unexpected(&'a Value),
}

impl FieldPath {
    /// Parses a path. Text that is not a well-formed path is taken as one key.
    pub fn new(text: &str) -> Self {
        Self::parse(text).unwrap_or_else(|_| Self::argument(text))
    }

    /// The path to one argument, whatever characters its name has.
    pub fn argument(name: &str) -> Self {
        Self { text: name.to_owned(), steps: vec![Step::Key(name.to_owned())] }
    }

    /// The path to each element, if the schema says that this path leads to a list.
    pub(crate) fn to_single_values(&self, schema: &Value) -> Self {
        let is_list = |it: &Value| without_null(it).get("type").is_some_and(|kind| kind == "array");
        match self.schema_in(schema) {
            Some(own) if is_list(own) => Self::new(&format!("{self}[]")),
            Some(_)
                if schema.get("properties").is_some_and(|all| all.get(&self.text).is_some()) =>
            {
                Self::argument(&self.text)
            }
            _ => self.clone(),
        }
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut steps = Vec::new();
        for (position, part) in text.split('.').enumerate().filter(|_| text != WHOLE_REPLY) {
            let key = part.trim_end_matches("[]");
            if key.contains(['[', ']']) {
                return Err("a path cannot pick one element of a list: write `[]` for all of them");
            }
            if key.is_empty() && (position > 0 || part.is_empty()) {
                return Err("this path has an empty key: write it like `message.to[].email`");
            }
            steps.extend((!key.is_empty()).then(|| Step::Key(key.to_owned())));
            steps.extend(std::iter::repeat_n(Step::Elements, (part.len() - key.len()) / 2));
        }
        Ok(Self { text: text.to_owned(), steps })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The first key, which for arguments is the argument's name.
    pub fn root(&self) -> &str {
        self.keys().next().unwrap_or("")
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.steps.iter().filter_map(|step| match step {
            Step::Key(key) => Some(key.as_str()),
            Step::Elements => None,
        })
    }

    /// Whether the path is more than an argument's name.
    pub fn is_nested(&self) -> bool {
        self.steps.len() > 1
    }

    /// Whether `field`, a path as [`for_each_argument`] gives it, has the same keys. Lists make no
    /// difference, because servers send one result bare and several in a list.
    pub fn matches(&self, field: &str) -> bool {
        let mut keys = keys_of(field);
        self.starts(&mut keys) && keys.next().is_none()
    }

    /// Whether `field` is at or below this path.
    pub fn is_prefix_of(&self, field: &str) -> bool {
        self.starts(&mut keys_of(field))
    }

    fn starts<'a>(&self, keys: &mut impl Iterator<Item = &'a str>) -> bool {
        self.keys().all(|own| keys.next().is_some_and(|key| own == "*" || own == key))
    }

    /// Calls `visit` with everything that the path leads to in `args`, and with where that is, as
    /// in `to[1].email`. A list at the end of the path stands for its elements.
    pub fn select<'a>(&self, args: &'a Object, visit: &mut dyn FnMut(&str, Found<'a>)) {
        let mut walk = Walk { steps: &self.steps, place: String::new(), visit };
        // A query or a form may have an argument with a dot in its name.
        if let Some(value) = args.get(&self.text).filter(|_| self.is_nested()) {
            walk.member(&self.text, value, self.steps.len());
            if !args.contains_key(self.root()) {
                return;
            }
        }
        walk.object(args, 0);
    }

    /// Visits the texts, numbers and booleans at or below the path, each with its place. A key that
    /// holds data is one too, as in a map from addresses to names.
    pub fn for_each_leaf(&self, args: &Object, visit: &mut dyn FnMut(&str, &Value)) {
        self.select(args, &mut |place, found| match found {
            Found::Value(text @ Value::String(_)) => visit(place, text),
            Found::Value(value) | Found::Unexpected(value) => {
                walk_leaves(value, &mut place.to_owned(), true, visit);
                for_each_key(value, &mut |key| {
                    if !is_field_name(key) {
                        visit(&format!("{place}.*"), &key.into());
                    }
                });
            }
            _ => {}
        });
    }

    /// The values that the path leads to. `None` if any is missing or is not where the path expects it.
    pub fn values<'a>(&self, args: &'a Object) -> Option<Vec<&'a Value>> {
        if !self.is_nested() && !args.get(&self.text)?.is_array() {
            return Some(vec![args.get(&self.text)?]);
        }
        let mut values = Some(Vec::new());
        self.select(args, &mut |_, found| match (found, &mut values) {
            (Found::Value(value), Some(values)) => values.push(value),
            _ => values = None,
        });
        values
    }

    /// Whether the arguments have anything under the path's first key.
    pub fn starts_in(&self, args: &Object) -> bool {
        args.contains_key(&self.text) || args.contains_key(self.root())
    }

    /// The first value that the path leads to.
    pub fn first<'a>(&self, args: &'a Object) -> Option<&'a Value> {
        if !self.is_nested() {
            return args.get(&self.text);
        }
        let mut first = None;
        self.select(args, &mut |_, found| {
            if let Found::Value(value) = found {
                first.get_or_insert(value);
            }
        });
        first
    }

    /// Puts `value` at the path, and leaves each list on the way with one element.
    pub fn set(&self, args: &mut Object, value: Value) {
        if let Some(literal) = args.get_mut(&self.text).filter(|_| self.is_nested()) {
            *literal = value;
            return;
        }
        let mut whole = Value::Object(std::mem::take(args));
        self.set_in(&mut whole, value);
        if let Value::Object(members) = whole {
            *args = members;
        }
    }

    /// Like [`FieldPath::set`], in any JSON value.
    pub fn set_in(&self, whole: &mut Value, value: Value) -> Option<()> {
        let mut slot = whole;
        for step in &self.steps {
            slot = match step {
                Step::Key(key) => {
                    if !slot.is_object() {
                        *slot = Object::new().into();
                    }
                    slot.as_object_mut()?.entry(key).or_insert(Value::Null)
                }
                Step::Elements => {
                    *slot = vec![slot.get(0).cloned().unwrap_or_default()].into();
                    slot.get_mut(0)?
                }
            };
        }
        *slot = value;
        Some(())
    }

    /// The part of a JSON Schema that describes what the path leads to.
    pub fn schema_in<'a>(&self, schema: &'a Value) -> Option<&'a Value> {
        let literal = schema.get("properties").and_then(|members| members.get(&self.text));
        literal.or_else(|| self.steps.iter().try_fold(schema, step_into_schema))
    }

    /// Whether the schema lets the member that is reached after `depth` steps be left out.
    pub fn is_optional_in(&self, schema: &Value, depth: usize) -> bool {
        let Some((Step::Key(key), before)) = self.steps.get(..depth).and_then(<[_]>::split_last)
        else {
            return false;
        };
        let parent = before.iter().try_fold(schema, step_into_schema).map(without_null);
        parent.is_some_and(|parent| {
            let mut required =
                parent.get("required").and_then(Value::as_array).into_iter().flatten();
            let is_declared =
                |key: &str| parent.get("properties").is_some_and(|all| all.get(key).is_some());
            let key = if is_declared(key) { key } else { &self.text };
            is_declared(key) && required.all(|name| name != key)
        })
    }

    /// The first key that the schema does not have although it lists its members, with those
    /// members.
    pub fn find_unknown_key<'a>(&self, schema: &'a Value) -> Option<(&str, Vec<&'a String>)> {
        let mut current = schema;
        for step in self.steps.iter().filter(|_| self.schema_in(schema).is_none()) {
            let listed = without_null(current).get("properties").and_then(Value::as_object);
            if let (Step::Key(key), Some(listed)) = (step, listed)
                && key != "*"
                && !listed.contains_key(key)
            {
                return Some((key, listed.keys().collect()));
            }
            current = step_into_schema(current, step)?;
        }
        None
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

fn step_into_schema<'a>(schema: &'a Value, step: &Step) -> Option<&'a Value> {
    match step {
        Step::Key(key) => without_null(schema).get("properties")?.get(key),
        Step::Elements => without_null(schema).get("items"),
    }
}

/// The schema of a value that may also be null, without that alternative.
pub fn without_null(schema: &Value) -> &Value {
    let branches = schema.get("anyOf").and_then(Value::as_array).into_iter().flatten();
    let mut others = branches.filter(|branch| branch.get("type").is_none_or(|it| it != "null"));
    others.next().filter(|_| others.next().is_none()).unwrap_or(schema)
}

/// The state of [`FieldPath::select`].
struct Walk<'a, 'w> {
    steps: &'w [Step],
    place: String,
    visit: &'w mut dyn FnMut(&str, Found<'a>),
}

impl<'a> Walk<'a, '_> {
    fn value(&mut self, value: &'a Value, depth: usize) {
        match (self.steps.get(depth), value) {
            (_, Value::Null) => (self.visit)(&self.place, Found::Absent(depth)),
            (None | Some(Step::Elements), Value::Array(elements)) => {
                let length = self.place.len();
                for (index, element) in elements.iter().enumerate() {
                    let _ = write!(self.place, "[{index}]");
                    self.value(element, depth + 1);
                    self.place.truncate(length);
                }
            }
            (None, _) => (self.visit)(&self.place, Found::Value(value)),
            (Some(Step::Key(_)), Value::Object(members)) => self.object(members, depth),
            (Some(_), _) => (self.visit)(&self.place, Found::Unexpected(value)),
        }
    }

    fn object(&mut self, members: &'a Object, depth: usize) {
        let Some(Step::Key(key)) = self.steps.get(depth) else { return };
        if key == "*" {
            for (key, member) in members {
                self.member(key, member, depth + 1);
            }
            return;
        }
        self.member(key, json::member(members, key).unwrap_or(&Value::Null), depth + 1);
        for other in json::lookalike_keys(members, key) {
            let mut place = self.place.clone();
            push_key(&mut place, other);
            (self.visit)(&place, Found::Unexpected(members.get(other).unwrap_or(&Value::Null)));
        }
    }

    fn member(&mut self, key: &str, member: &'a Value, depth: usize) {
        let length = self.place.len();
        push_key(&mut self.place, key);
        self.value(member, depth);
        self.place.truncate(length);
    }
}

/// Calls `visit` with each text, number and boolean in `args`, and its path, as in `people[].email`.
/// With `has_indexes`, a path reads `people[0].email`.
pub fn for_each_argument<'a>(
    args: &'a Object,
    has_indexes: bool,
    visit: &mut dyn FnMut(&str, &'a Value),
) {
    if !args.is_empty() {
        walk_members(args, &mut String::with_capacity(MAX_SHOWN_KEY_LEN), has_indexes, visit);
    }
}

/// Calls `visit` with every key in `value`, at any depth.
pub(crate) fn for_each_key(value: &Value, visit: &mut dyn FnMut(&str)) {
    for (key, member) in value.as_object().into_iter().flatten() {
        visit(key);
        for_each_key(member, visit);
    }
    for element in value.as_array().into_iter().flatten() {
        for_each_key(element, visit);
    }
}

fn walk_leaves<'a>(
    value: &'a Value,
    path: &mut String,
    has_indexes: bool,
    visit: &mut dyn FnMut(&str, &'a Value),
) {
    match value {
        Value::Null => {}
        Value::Object(members) => walk_members(members, path, has_indexes, visit),
        Value::Array(elements) => {
            let length = path.len();
            for (index, element) in elements.iter().enumerate() {
                if has_indexes {
                    let _ = write!(path, "[{index}]");
                } else {
                    path.push_str("[]");
                }
                walk_leaves(element, path, has_indexes, visit);
                path.truncate(length);
            }
        }
        leaf => visit(if path.is_empty() { WHOLE_REPLY } else { path }, leaf),
    }
}

fn walk_members<'a>(
    members: &'a Object,
    path: &mut String,
    has_indexes: bool,
    visit: &mut dyn FnMut(&str, &'a Value),
) {
    let length = path.len();
    for (key, member) in members {
        push_key(path, key);
        walk_leaves(member, path, has_indexes, visit);
        path.truncate(length);
    }
}

/// Appends a key to a path. Paths go into the audit log, so a key that may be data becomes `*`. That
/// also keeps a key such as `people[].email` from passing for a path.
pub(crate) fn push_key(path: &mut String, key: &str) {
    if !path.is_empty() {
        path.push('.');
    }
    path.push_str(if is_field_name(key) { key } else { "*" });
}

/// Whether a key looks like the name of a field, and not like an address or an id.
pub fn is_field_name(key: &str) -> bool {
    let name = key.strip_prefix(['@', '$']).unwrap_or(key);
    // Nearly every key is like this, and every key of every reply is looked at.
    if name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_') {
        return (1..=MAX_SHOWN_KEY_LEN).contains(&name.len());
    }
    (1..=MAX_SHOWN_KEY_LEN).contains(&name.len())
        && name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | ' '))
        && name.bytes().filter(u8::is_ascii_digit).count() <= MAX_SHOWN_KEY_DIGITS
}

/// The keys of a path that [`for_each_argument`] or [`FieldPath::select`] gave.
pub fn keys_of(field: &str) -> impl DoubleEndedIterator<Item = &str> {
    // A set of characters is quicker than one character to find in so short a text.
    field.split(['.']).filter_map(|part| part.split(['[']).next()).filter(|key| !key.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn leaves(path: &str, args: Value) -> Vec<String> {
        let mut found = Vec::new();
        FieldPath::parse(path).unwrap().for_each_leaf(
            args.as_object().unwrap(),
            &mut |place, value| {
                found.push(format!("{place}={}", json::to_text(value)));
            },
        );
        found
    }

    #[test]
    fn a_path_finds_whatever_a_lenient_server_could_read_there() {
        let people = json!({"m": {"to": [{"email": "a", "name": "n"}, {"email": "b"}]}});
        assert_eq!(leaves("m.to[].email", people), ["m.to[0].email=a", "m.to[1].email=b"]);
        assert_eq!(leaves("to", json!({"to": ["a", null, ["b"]]})), ["to[0]=a", "to[2][0]=b"]);
        assert_eq!(leaves("to", json!({"to": "a", "TO": "b"})), ["to=a", "TO=b"]);
        assert_eq!(leaves("m.to", json!({"m": r#"{"to":"a"}"#})), [r#"m={"to":"a"}"#]);
        assert_eq!(leaves("m.to", json!({"m.to": "a"})), ["*=a"]);
        assert!(leaves("cc", json!({"cc": null, "to": "a"})).is_empty());
    }
}
