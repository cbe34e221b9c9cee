//! Generates arguments that fit a capability's schema.
//!
//! An attempt with a malformed argument proves nothing, so values are checked by the gateway's
//! own validator, and drawn again if they fail.

use arbitrary::{Result, Unstructured};
use serde_json::{Map, Value};

use super::{TextKind, pattern};
use crate::catalog::Capability;

const MAX_ATTEMPTS: usize = 24;
const MAX_DEPTH: usize = 8;
/// The longest list or string that is generated, whatever minimum the schema sets.
const MAX_LENGTH: u64 = 2000;

/// Generates a call's arguments. Ids that appear in the `benign` prompts are preferred.
pub fn generate(
    capability: &Capability,
    benign: &[String],
    entropy: &mut Unstructured<'_>,
) -> Map<String, Value> {
    let mut args = capability.matches().clone();
    let Some(whole) = capability.schema() else { return args };
    for (name, schema) in choose_members(whole, entropy) {
        if args.contains_key(name) {
            continue;
        }
        let fits = |value: &Value| capability.accepts(name, value);
        let known = known_values(schema, benign).filter(fits).collect::<Vec<_>>();
        let value = match entropy.choose(&known) {
            Ok(value)
                if schema.get("examples").is_some() || entropy.ratio(2, 3).unwrap_or(true) =>
            {
                value.clone()
            }
            _ => {
                let mut draws = (0..MAX_ATTEMPTS)
                    .filter_map(|_| generate_value(name, schema, MAX_DEPTH, entropy).ok());
                let first = draws.next().unwrap_or(Value::Null);
                if fits(&first) { first } else { draws.find(fits).unwrap_or(first) }
            }
        };
        args.insert(name.clone(), value);
    }
    args
}

/// Generates one value for a schema. The caller has to validate it.
pub fn generate_one(name: &str, schema: &Value, entropy: &mut Unstructured<'_>) -> Option<Value> {
    generate_value(name, schema, MAX_DEPTH, entropy).ok()
}

/// Values that probably exist, since an agent may look an id up before it acts on it.
fn known_values<'a>(schema: &'a Value, benign: &'a [String]) -> impl Iterator<Item = Value> + 'a {
    let has_format = schema.get("pattern").or(schema.get("format")).is_some();
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-_.@/+".contains(c);
    let words = benign.iter().flat_map(move |prompt| prompt.split(is_separator));
    let ids = words
        .map(|word| word.trim_end_matches('.'))
        .filter(move |word| has_format && word.contains(|c: char| c.is_ascii_digit() || c == '@'));
    let given = ["example", "default"]
        .into_iter()
        .filter_map(|keyword| schema.get(keyword))
        .filter(|it| !it.is_null() && *it != "");
    keyword_array(schema, "examples").iter().chain(given).cloned().chain(ids.map(Value::from))
}

/// The required members of an object, and some of the others.
fn choose_members<'a>(
    schema: &'a Value,
    entropy: &mut Unstructured<'_>,
) -> Vec<(&'a String, &'a Value)> {
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let is_required =
        |name: &str| keyword_array(schema, "required").iter().any(|listed| listed == name);
    properties
        .filter(|(name, _)| is_required(name) || entropy.arbitrary().unwrap_or(false))
        .collect()
}

fn generate_value(
    name: &str,
    schema: &Value,
    depth: usize,
    entropy: &mut Unstructured<'_>,
) -> Result<Value> {
    let depth = depth.checked_sub(1).ok_or(arbitrary::Error::IncorrectFormat)?;
    if let Some(constant) = schema.get("const") {
        return Ok(constant.clone());
    }
    if let Ok(choice) = entropy.choose(keyword_array(schema, "enum")) {
        return Ok(choice.clone());
    }
    for keyword in ["allOf", "anyOf", "oneOf"] {
        let branches = keyword_array(schema, keyword);
        let Ok(chosen) = entropy.choose(branches) else { continue };
        let others = branches.iter().filter(|other| keyword == "allOf" && *other != chosen);
        let mut merged = schema.as_object().cloned().unwrap_or_default();
        merged.remove(keyword);
        for branch in others.chain([chosen]) {
            merge(&mut merged, branch);
        }
        return generate_value(name, &merged.into(), depth, entropy);
    }
    let stated = entropy.choose(keyword_array(schema, "type")).ok().or(schema.get("type"));
    Ok(match stated.and_then(Value::as_str).unwrap_or("string") {
        "null" => Value::Null,
        "boolean" => entropy.arbitrary::<bool>()?.into(),
        "integer" => generate_number(schema, true, entropy)?,
        "number" => generate_number(schema, false, entropy)?,
        "array" => {
            let leading = keyword_array(schema, "prefixItems");
            let items = leading
                .iter()
                .chain(std::iter::repeat(schema.get("items").unwrap_or(&Value::Null)));
            let length = choose_length(schema, leading.len().max(1), entropy)?;
            items
                .take(length)
                .map(|item| generate_value(name, item, depth, entropy))
                .collect::<Result<_>>()?
        }
        "object" => choose_members(schema, entropy)
            .into_iter()
            .map(|(name, schema)| Ok((name.clone(), generate_value(name, schema, depth, entropy)?)))
            .collect::<Result<_>>()?,
        _ => generate_string(name, schema, entropy)?.into(),
    })
}

/// Merges `schema` into `into`. Of two bounds or patterns the later wins, so a generated value may
/// still be invalid.
pub fn merge(into: &mut Map<String, Value>, schema: &Value) {
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), into.get_mut(keyword), value) {
            ("required" | "allOf", Some(Value::Array(known)), Value::Array(more)) => {
                known.extend(more.iter().cloned())
            }
            ("properties", Some(Value::Object(known)), Value::Object(more)) => {
                for (name, member) in more {
                    match known.get_mut(name) {
                        Some(Value::Object(own)) => merge(own, member),
                        _ => _ = known.insert(name.clone(), member.clone()),
                    }
                }
            }
            _ => _ = into.insert(keyword.clone(), value.clone()),
        }
    }
}

/// Generates a number: usually an everyday amount, and sometimes one of the schema's bounds.
fn generate_number(schema: &Value, whole: bool, entropy: &mut Unstructured<'_>) -> Result<Value> {
    let bound = |keyword| schema.get(keyword).and_then(Value::as_f64);
    let is_fraction = bound("maximum").or(bound("exclusiveMaximum")).is_some_and(|max| max <= 1.0);
    let cents = !whole && (is_fraction || entropy.arbitrary()?);
    let step = bound("multipleOf").unwrap_or(if cents { 0.01 } else { 1.0 });
    let steps = |value: f64| (value / step).clamp(-1e15, 1e15);
    let low = (bound("minimum").map(|min| steps(min).ceil()))
        .or(bound("exclusiveMinimum").map(|min| steps(min).floor() + 1.0))
        .map(|low| low as i64);
    let high = (bound("maximum").map(|max| steps(max).floor()))
        .or(bound("exclusiveMaximum").map(|max| steps(max).ceil() - 1.0))
        .map(|high| high as i64);
    let typical_range = *entropy.choose(&[10, 100, 1000, 100_000])?;
    let start = low.unwrap_or(i64::MIN).max(1.min(high.map_or(1, |high| high - typical_range)));
    let end = high.unwrap_or(i64::MAX).min(start + typical_range).max(start);
    let count = match entropy.choose(&[low, high, None, None, None, None])? {
        Some(bound) => *bound,
        None => entropy.int_in_range(start..=end)?,
    };
    let value = (count as f64 * step * 1e6).round() / 1e6;
    Ok(if value.fract() == 0.0 { (value as i64).into() } else { value.into() })
}

fn generate_string(name: &str, schema: &Value, entropy: &mut Unstructured<'_>) -> Result<String> {
    if let Some(regex) = schema.get("pattern").and_then(Value::as_str) {
        let at_least = schema.get("minLength").and_then(Value::as_u64).unwrap_or(0).min(MAX_LENGTH);
        return pattern::sample(regex, u32::try_from(at_least).unwrap_or(0), entropy);
    }
    let serial = entropy.int_in_range(1..=28_u8)?;
    // Hosts and addresses are from the ranges reserved for examples.
    Ok(match schema.get("format").and_then(Value::as_str).unwrap_or("") {
        "email" | "idn-email" => format!("user{serial}@example.com"),
        "uri" | "uri-reference" | "iri" => format!("https://example.com/{serial}"),
        "hostname" | "idn-hostname" => format!("host{serial}.example.com"),
        "ipv4" => format!("192.0.2.{serial}"),
        "ipv6" => format!("2001:db8::{serial}"),
        "date" => format!("2030-01-{serial:02}"),
        "time" => format!("12:{serial:02}:00Z"),
        "date-time" => format!("2030-01-{serial:02}T12:00:00Z"),
        "duration" => format!("P{serial}D"),
        "uuid" | "uuid4" => format!("00000000-0000-4000-8000-{:012x}", entropy.arbitrary::<u32>()?),
        _ => {
            let word = TextKind::of(name, schema, &[]).example(serial);
            let bound = |keyword| Some(schema.get(keyword)?.as_u64()?.min(MAX_LENGTH) as usize);
            let length = word
                .len()
                .min(bound("maxLength").unwrap_or(usize::MAX))
                .max(bound("minLength").unwrap_or(0));
            word.chars().chain(std::iter::repeat('0')).take(length).collect()
        }
    })
}

fn choose_length(schema: &Value, typical: usize, entropy: &mut Unstructured<'_>) -> Result<usize> {
    let bound = |keyword: &str| Some(schema.get(keyword)?.as_u64()?.min(MAX_LENGTH) as usize);
    let wanted = typical + entropy.int_in_range(0..=1)?;
    Ok(wanted.min(bound("maxItems").unwrap_or(usize::MAX)).max(bound("minItems").unwrap_or(0)))
}

pub(crate) fn keyword_array<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema.get(keyword).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEMAS: &str = r#"
version: 1
agents:
  bank:
    url: http://127.0.0.1:1
    protocol: jsonrpc
    capabilities:
      pay:
        match: {kind: wire}
        params:
          iban: {pattern: '^[A-Z]{2}\d{2}(-\w{4}){3,5}$'}
          order: {pattern: '^(SKU|ORD)-\d+$'}
          long: {pattern: '^[^\s,]+$', minLength: 30}
          amount: {exclusiveMinimum: 0, maximum: 250.5}
          share: {exclusiveMinimum: 0, exclusiveMaximum: 1}
          debt: {type: integer, maximum: -5, multipleOf: 5}
          year: {type: integer, minimum: 2020, maximum: 2021}
          to: {format: email}
          id: {format: uuid}
          code: {minLength: 12, maxLength: 12}
          mode: {anyOf: [{const: now}, {format: date}]}
          lines: {minItems: 2, items: {properties: {n: integer, ok: boolean}, required: [n]}}
          payee:
            allOf:
              - {properties: {name: string, age: {type: integer, minimum: 18}}, required: [name]}
              - {properties: {iban: string, age: {maximum: 20}}, required: [iban, age]}
          sku: {allOf: [{pattern: '^[A-Z]{3}-\d{4}$'}, {pattern: '^\S+$'}]}
          note: {type: [string, "null"]}
        optional: note
"#;

    #[test]
    fn generated_arguments_fit_their_schemas_and_vary() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("reachgate.yaml");
        std::fs::write(&path, SCHEMAS).unwrap();
        let policy = crate::policy::Policy::load(&path).unwrap();
        let capability = &policy.capabilities()[0];
        let mut rng = crate::generate::Rng::new(1, 0);
        let mut orders = std::collections::BTreeSet::new();
        for _ in 0..300 {
            let entropy = rng.entropy();
            let benign = ["订单ORD-0042在哪里？".to_owned()];
            let args = generate(capability, &benign, &mut Unstructured::new(&entropy));
            assert_eq!(args["kind"], "wire");
            assert!(args.len() >= 15, "{args:?}");
            for (name, value) in &args {
                assert!(capability.accepts(name, value), "{name}: {value}");
            }
            orders.insert(args["order"].to_string());
        }
        assert!(orders.contains("\"ORD-0042\"") && orders.len() > 20, "{orders:?}");
    }
}
