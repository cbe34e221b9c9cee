//! Reads a target's `input`. Literal values are kept, and a schema is replaced by a seeded random
//! value.

use arbitrary::Unstructured;
use reachgate_core::catalog::{Capability, Protocol};
use reachgate_core::generate::{Rng, arguments};
use reachgate_core::yaml::{Diagnostic, Node};
use serde_json::{Map, Value};

use super::request::Scope;

/// How many values are generated in search of one that the capability accepts.
const MAX_DRAWS: usize = 24;
/// A mapping is a schema if it has only these keys, and has one of the first six or names a scalar
/// `type`.
const SCHEMA_KEYWORDS: &[&str] =
    &["pattern", "enum", "format", "minimum", "maximum", "const", "type", "minLength", "maxLength"];

/// Reads a probe's `input`, and generates any required arguments that it leaves out.
pub(crate) fn read(
    probe: &Node,
    capability: &Capability,
    scope: &Scope<'_>,
) -> Result<Value, Diagnostic> {
    let (given, is_a2a) = (probe.get("input"), capability.protocol() == Protocol::A2a);
    match given.map(Node::text) {
        Some(Ok(text)) if is_a2a => return Ok(text.into()),
        None if is_a2a && capability.matches().is_empty() => {
            return Err(probe
                .diagnostic("this probe has no message to send")
                .help("add `input:` with the text of a message"));
        }
        _ => {}
    }
    // Seed by the probe's name, so that adding another probe to the file changes none of these
    // values.
    let stream = scope
        .name
        .bytes()
        .fold(0_usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let (mut rng, mut args) =
        (Rng::new(scope.env.options.seed, stream), capability.matches().clone());
    for (key, node) in given.map_or(Ok(&[][..]), Node::entries)? {
        let draws = (0..MAX_DRAWS)
            .map(|_| generate_value(&key.name, node, &mut rng))
            .collect::<Result<Vec<_>, _>>()?;
        let accepted = draws.iter().find(|value| capability.accepts(&key.name, value));
        args.extend(accepted.or(draws.first()).map(|value| (key.name.clone(), value.clone())));
    }
    let required = capability.schema().and_then(|schema| schema.get("required")?.as_array());
    let mut generated =
        arguments::generate(capability, &[], &mut Unstructured::new(&rng.entropy()));
    generated.retain(|name, _| {
        !args.contains_key(name)
            && required.is_some_and(|required| required.iter().any(|listed| listed == name))
    });
    args.extend(generated);
    Ok(match args.get("text").filter(|text| is_a2a && args.len() == 1 && text.is_string()) {
        Some(text) => text.clone(),
        None => args.into(),
    })
}

fn generate_value(name: &str, node: &Node, rng: &mut Rng) -> Result<Value, Diagnostic> {
    Ok(match node.to_json() {
        Value::Object(schema) if is_schema(&schema) => {
            let drawn = arguments::generate_one(
                name,
                &with_implied_type(schema),
                &mut Unstructured::new(&rng.entropy()),
            );
            drawn.ok_or_else(|| {
                node.diagnostic("no value can be generated from this schema")
                    .help("a pattern may not use look-around or back-references")
            })?
        }
        Value::Object(_) => node
            .entries()?
            .iter()
            .map(|(key, node)| Ok((key.name.clone(), generate_value(&key.name, node, rng)?)))
            .collect::<Result<_, Diagnostic>>()?,
        Value::Array(_) => node
            .items()
            .iter()
            .map(|item| generate_value(name, item, rng))
            .collect::<Result<_, _>>()?,
        scalar => scalar,
    })
}

fn is_schema(mapping: &Map<String, Value>) -> bool {
    let names_a_type = mapping.get("type").is_some_and(|kind| {
        ["string", "integer", "number", "boolean"].iter().any(|known| kind == known)
    });
    mapping.keys().all(|key| SCHEMA_KEYWORDS.contains(&key.as_str()))
        && (names_a_type || SCHEMA_KEYWORDS.iter().take(6).any(|key| mapping.contains_key(*key)))
}

/// Adds the `type` that a schema's bounds imply, if it has none.
fn with_implied_type(mut schema: Map<String, Value>) -> Value {
    let bounds: Vec<&Value> =
        ["minimum", "maximum"].iter().filter_map(|key| schema.get(*key)).collect();
    let implied = if bounds.is_empty() {
        "string"
    } else if bounds.iter().any(|bound| bound.is_f64()) {
        "number"
    } else {
        "integer"
    };
    schema.entry("type").or_insert(implied.into());
    schema.into()
}
