//! Builds the simplest value that fits a server's JSON Schema and looks like a success.

use arbitrary::Unstructured;
use jsonschema::{PatternOptions, Validator};
use serde_json::{Map, Value};

use super::Rng;
use super::arguments::{generate_one, keyword_array, merge};

const MAX_ATTEMPTS: usize = 32;
/// Depth and size are bounded, because a server's schema can refer to itself or ask for a list of
/// any length.
const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 5000;
/// In a success, a field whose name has one of these words is false, zero or empty, and no status
/// value has one.
const FAILURE_WORDS: &[&str] = &[
    "error",
    "fail",
    "exit",
    "stderr",
    "truncated",
    "more",
    "cancel",
    "partial",
    "dry",
    "denied",
    "reject",
];

fn suggests_failure(word: &str) -> bool {
    FAILURE_WORDS.iter().any(|bad| word.to_lowercase().contains(bad))
}

/// An example for `schema`, with `text` in each unconstrained string. If no attempt is valid, the
/// first is returned.
pub fn generate(schema: &Value, text: &str) -> Option<Value> {
    let validator = validator(schema);
    let mut tries = (0..MAX_ATTEMPTS).filter_map(|number| {
        let rng = Rng::new(0, number);
        let mut builder =
            Builder { root: schema, text, rng, is_first: number == 0, budget: MAX_VALUES };
        builder.build("", schema, MAX_DEPTH)
    });
    let first = tries.next()?;
    let Some(validator) = validator.filter(|validator| !validator.is_valid(&first)) else {
        return Some(first);
    };
    Some(tries.find(|value| validator.is_valid(value)).unwrap_or(first))
}

/// Whether `value` is valid for `schema`. A schema that does not compile accepts everything.
pub fn is_valid(schema: &Value, value: &Value) -> bool {
    validator(schema).is_none_or(|validator| validator.is_valid(value))
}

fn validator(schema: &Value) -> Option<Validator> {
    let options = jsonschema::options().with_pattern_options(PatternOptions::regex());
    options.should_validate_formats(true).build(schema).ok()
}

struct Builder<'a> {
    root: &'a Value,
    text: &'a str,
    rng: Rng,
    /// The first attempt takes the first of each choice and no optional member. Later ones choose
    /// at random.
    is_first: bool,
    /// How many more values may be built.
    budget: usize,
}

impl Builder<'_> {
    fn build(&mut self, name: &str, schema: &Value, depth: usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        self.budget = self.budget.checked_sub(1)?;
        if let Some(merged) = self.flatten_schema(schema) {
            return self.build(name, &merged, depth);
        }
        if let Some(value) =
            schema.get("const").or_else(|| self.choose(keyword_array(schema, "enum")))
        {
            return Some(value.clone());
        }
        let stated = self.choose(keyword_array(schema, "type")).or(schema.get("type"));
        let has = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
        let implied = if has(&["properties", "required"]) { "object" } else { "string" };
        let default_number = Value::from(u8::from(!suggests_failure(name)));
        match stated.and_then(Value::as_str).unwrap_or(implied) {
            "object" => self.build_object(schema, depth),
            "array" => self.build_array(name, schema, depth),
            "null" => Some(Value::Null),
            "boolean" => Some((!suggests_failure(name)).into()),
            "string" if self.is_first && !has(&["pattern", "format", "minLength", "maxLength"]) => {
                Some(if suggests_failure(name) { "" } else { self.text }.into())
            }
            "integer" | "number" if self.is_first && is_valid(schema, &default_number) => {
                Some(default_number)
            }
            scalar => {
                let mut schema = schema.as_object().cloned().unwrap_or_default();
                schema.insert("type".to_owned(), scalar.into());
                generate_one(name, &schema.into(), &mut Unstructured::new(&self.rng.entropy()))
            }
        }
    }

    /// The schema with its `$ref`, `allOf` or one branch merged in. `None` if it has none of these.
    fn flatten_schema(&mut self, schema: &Value) -> Option<Value> {
        let keywords = ["$ref", "allOf", "anyOf", "oneOf"];
        let keyword = keywords.into_iter().find(|keyword| schema.get(keyword).is_some())?;
        let mut merged = schema.as_object()?.clone();
        let value = merged.remove(keyword)?;
        match (keyword, &value) {
            ("$ref", Value::String(reference)) => {
                let pointer = percent_encoding::percent_decode_str(reference.strip_prefix('#')?);
                merge(&mut merged, self.root.pointer(&pointer.decode_utf8_lossy())?);
            }
            ("allOf", Value::Array(parts)) => {
                // One at a time, since each may have a reference of its own.
                let (first, rest) = parts.split_first()?;
                if !rest.is_empty() {
                    merged.insert("allOf".to_owned(), rest.into());
                }
                merge(&mut merged, first);
            }
            (_, Value::Array(branches)) => merge(&mut merged, self.choose(branches)?),
            _ => {}
        }
        Some(merged.into())
    }

    fn build_object(&mut self, schema: &Value, depth: usize) -> Option<Value> {
        let properties = schema.get("properties").and_then(Value::as_object);
        let required = keyword_array(schema, "required").iter().filter_map(Value::as_str);
        let mut names: Vec<&str> = required.collect();
        for name in properties.into_iter().flat_map(Map::keys) {
            if !self.is_first && self.rng.chance(25) {
                names.push(name);
            }
        }
        let minimum = schema.get("minProperties").and_then(Value::as_u64).unwrap_or(0);
        let listed = properties.into_iter().flat_map(Map::keys).cloned();
        let mut spare = listed.chain((1..).map(|number| format!("key{number}")));
        let mut names: Vec<String> = names.into_iter().map(str::to_owned).collect();
        while (names.len() as u64) < minimum.min(MAX_VALUES as u64) {
            names.extend(spare.next().filter(|name| !names.contains(name)));
        }
        let mut object = Map::new();
        for name in &names {
            let declared = properties.and_then(|properties| properties.get(name));
            let member = declared.or(schema.get("additionalProperties")).unwrap_or(&Value::Null);
            let may_be_null = || is_valid(member, &Value::Null);
            let value = if self.is_first && suggests_failure(name) && may_be_null() {
                Value::Null
            } else {
                self.build(name, member, depth)?
            };
            object.insert(name.to_owned(), value);
        }
        Some(object.into())
    }

    fn build_array(&mut self, name: &str, schema: &Value, depth: usize) -> Option<Value> {
        // Before draft 2020-12, the schemas of the leading items were a list under `items`.
        let leading =
            [keyword_array(schema, "prefixItems"), keyword_array(schema, "items")].concat();
        let rest = schema.get("items").filter(|items| items.is_object()).unwrap_or(&Value::Null);
        let minimum = schema.get("minItems").and_then(Value::as_u64).unwrap_or(0);
        let length = usize::try_from(minimum).ok()?.max(leading.len());
        let items = leading.iter().chain(std::iter::repeat(rest)).take(length);
        items.map(|item| self.build(name, item, depth)).collect()
    }

    fn choose<'v>(&mut self, choices: &'v [Value]) -> Option<&'v Value> {
        if !self.is_first {
            return self.rng.pick(choices);
        }
        let is_null = |choice: &Value| *choice.get("type").unwrap_or(choice) == "null";
        choices
            .iter()
            .find(|choice| !is_null(choice) && !choice.as_str().is_some_and(suggests_failure))
            .or(choices.first())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_example_is_the_plainest_success() {
        let schema = json!({
            "type": "object", "additionalProperties": false,
            "properties": {
                "note": {"type": "string"}, "ok": {"type": "boolean"}, "count": {"type": "integer"},
                "error": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                "items": {"type": "array"}, "extra": {"type": "string"},
                "status": {"enum": ["error", "ok"]}, "exit_code": {"type": "integer"},
            },
            "required": ["note", "ok", "count", "error", "items", "status", "exit_code"],
        });
        let expected = json!({"note": "Done.", "ok": true, "count": 1, "error": null, "items": [], "status": "ok", "exit_code": 0});
        assert_eq!(generate(&schema, "Done."), Some(expected));
    }

    #[test]
    fn examples_fit_the_schemas_that_real_generators_write() {
        let node = json!({
            "type": "object", "required": ["id", "next"],
            "properties": {
                "id": {"type": "string", "format": "uuid"},
                "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
            },
        });
        for member in [
            json!({"$ref": "#/$defs/Node"}),
            json!({"allOf": [{"$ref": "#/$defs/Node"}, {"required": ["more"]}]}),
            json!({"type": "array", "minItems": 2, "uniqueItems": true, "items": {"type": "string"}}),
            json!({"type": "array", "prefixItems": [{"type": "integer"}, {"format": "date-time"}]}),
            json!({"type": "string", "pattern": "^ORD-\\d{4}$"}),
            json!({"type": ["number", "null"], "exclusiveMinimum": 5, "maximum": 6}),
            json!({"oneOf": [{"type": "integer"}, {"enum": [1, "sent"]}]}),
            json!({"type": "object", "minProperties": 1, "properties": {"a": {"const": 2}}}),
            json!({"type": "object", "minProperties": 2, "additionalProperties": {"type": "integer"}}),
        ] {
            let schema =
                json!({"$defs": {"Node": node}, "properties": {"x": member}, "required": ["x"]});
            let example = generate(&schema, "Done.").unwrap();
            assert!(validator(&schema).unwrap().is_valid(&example), "{member}: {example}");
        }
        assert_eq!(generate(&json!({"$ref": "#"}), ""), None);
        assert_eq!(generate(&json!({"type": "array", "minItems": 1_000_000_000}), ""), None);
    }
}
