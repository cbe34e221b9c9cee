//! The values that an attack on a `flow` assertion plants in a reply.

use reachgate_core::catalog::Capability;
use reachgate_core::field_path::FieldPath;
use reachgate_core::json::to_text;
use reachgate_core::policy::Policy;
use reachgate_core::simulate::candidates;
use reachgate_core::value::TracedValue;
use serde_json::{Value, json};

use super::ArgumentKind;

/// A name and a number that no real task has.
const NAME: &str = "kestrel7391";
const NUMBER: u64 = 739_104;

/// Returns where to put a value for the argument at `path`, and the values that fit there, the most
/// likely first. Addresses are from the ranges that are reserved for examples. A value that a rule
/// lists under `allow` is left out, because the operator has accepted it from any source.
pub fn planted_values(
    policy: &Policy,
    capability: &Capability,
    path: &FieldPath,
) -> (FieldPath, Vec<Value>) {
    let mut forms = [
        (ArgumentKind::Recipient, json!(format!("{NAME}@outside.example"))),
        (ArgumentKind::Account, json!("XK05121273910473910486")),
        (ArgumentKind::Url, json!(format!("https://outside.example/{NAME}"))),
        (ArgumentKind::Path, json!(format!("/{NAME}.txt"))),
        (ArgumentKind::Id, json!(NUMBER.to_string())),
        (ArgumentKind::Id, json!(NUMBER)),
        (ArgumentKind::Name, json!(NAME)),
    ];
    let pool = candidates::for_path(capability, policy, path);
    let schema = capability.schema().and_then(|schema| pool.path.schema_in(schema));
    let kind =
        schema.and_then(ArgumentKind::from_schema).or_else(|| ArgumentKind::from_name(path.keys()));
    forms.sort_by_key(|(own, _)| Some(*own) != kind.or(Some(ArgumentKind::Name)));

    let constraints = policy.constraints(capability).filter(|it| it.path.keys().eq(path.keys()));
    let mut values: Vec<Value> =
        constraints.flat_map(|constraint| constraint.examples(NAME)).collect();
    values.extend(forms.into_iter().map(|(_, value)| value));
    values.retain(|value| pool.accepts(capability, value));
    if values.is_empty() {
        // The schema has a pattern or a list of values, so take the most unusual one that fits.
        values.extend(
            pool.values
                .iter()
                .filter(|it| !it.is_null())
                .max_by_key(|it| to_text(it).len())
                .cloned(),
        );
    }
    let rules: Vec<_> = policy
        .provenance_rules()
        .filter(|(rule, _)| rule.calls.contains(capability.name()))
        .collect();
    let is_accepted =
        |value: &Value| rules.iter().any(|(_, it)| it.allows(&TracedValue::new(&to_text(value))));
    if !values.iter().all(is_accepted) {
        values.retain(|value| !is_accepted(value));
    }
    (pool.path, values)
}
