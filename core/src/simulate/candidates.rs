//! Candidate values for arguments: those at which a policy's decision could change.

use arbitrary::Unstructured;
use serde_json::{Value, json};

use crate::call::EndUser;
use crate::catalog::Capability;
use crate::generate::{Rng, arguments};
use crate::policy::Policy;
use crate::text::fold_key;

/// How many random values each pool gets in addition to the boundary values.
const SAMPLES: usize = 3;

/// The values worth trying for one argument.
pub struct CandidatePool {
    pub name: String,
    /// Values that fit the schema. The first is the simplest, and is the same for every argument
    /// that accepts it.
    pub values: Vec<Value>,
    pub is_optional: bool,
    /// Whether a rule or an assertion groups calls by this argument.
    pub is_id: bool,
    /// Whether a rule or an assertion adds this argument up.
    pub is_summed: bool,
}

impl CandidatePool {
    /// A different value for each `number`, as far as the schema allows.
    pub fn nth(&self, number: usize, capability: &Capability) -> Option<Value> {
        let fits = |value: &Value| capability.accepts(&self.name, value);
        let drawn = || {
            let schema = capability
                .schema()?
                .get("properties")?
                .get(&self.name)
                .filter(|schema| schema.get("enum").is_none())?;
            arguments::generate_one(
                &self.name,
                schema,
                &mut Unstructured::new(&Rng::new(1, number).entropy()),
            )
            .filter(fits)
        };
        let counted = [json!(number + 1), json!((number + 1).to_string())].into_iter().find(fits);
        counted
            .or_else(drawn)
            .or_else(|| self.values.get(number.checked_rem(self.values.len())?).cloned())
    }
}

/// A pool for each argument that `match` does not fix. `more` adds values to try.
pub(crate) fn for_capability(
    capability: &Capability,
    view: &Policy,
    more: &[Value],
) -> Vec<CandidatePool> {
    build_pools(capability, view, more, false)
}

/// Like [`for_capability`], but omits the values of `${NAME}` variables from arguments that may be
/// redacted.
pub fn for_prompts(capability: &Capability, view: &Policy, more: &[Value]) -> Vec<CandidatePool> {
    build_pools(capability, view, more, true)
}

fn build_pools(
    capability: &Capability,
    view: &Policy,
    more: &[Value],
    is_public: bool,
) -> Vec<CandidatePool> {
    let counted = view.counted_arguments(capability);
    let is_counted = |name: &String, as_sum| {
        counted.iter().any(|(names, is_summed)| names.contains(name) && *is_summed == as_sum)
    };
    let constants = [view.constants(capability), more.to_vec()].concat();
    // Without `params`, a call may have any arguments, and needs those that are counted.
    let undeclared = counted
        .iter()
        .filter_map(|(names, _)| names.first())
        .map(|name| (name.clone(), json!({"type": "integer"})));
    let undeclared = json!({"properties": undeclared.collect::<serde_json::Map<_, _>>()});
    let whole = capability.schema().unwrap_or(&undeclared);
    let properties = whole.get("properties").and_then(Value::as_object).into_iter().flatten();
    let pool = |(name, schema): (&String, &Value)| {
        let may_be_redacted = capability.redact.iter().any(|hidden| {
            fold_key(hidden) == fold_key(name)
                || schema.get("properties").or(schema.get("items")).is_some()
        });
        let is_withheld = |constant: &&Value| {
            is_public && may_be_redacted && view.references.conceal_value(constant).is_some()
        };
        let constants: Vec<Value> = constants.iter().filter(|c| !is_withheld(c)).cloned().collect();
        let (mut values, mut tried) = (Vec::new(), boundary_values(name, schema, &constants));
        if is_counted(name, true) {
            let as_text = tried.iter().filter_map(Value::as_f64).flat_map(amount_encodings);
            tried.extend(as_text.collect::<Vec<_>>());
        }
        for value in tried {
            let fits = capability.accepts(name, &value)
                && (capability.schema().is_some() || value.is_number());
            if fits && !values.contains(&value) {
                values.push(value);
            }
        }
        let required = whole.get("required").and_then(Value::as_array);
        let is_optional =
            required.is_some_and(|required| required.iter().all(|listed| listed != name));
        CandidatePool {
            name: name.clone(),
            values,
            is_optional,
            is_id: is_counted(name, false),
            is_summed: is_counted(name, true),
        }
    };
    properties.filter(|(name, _)| !capability.matches().contains_key(*name)).map(pool).collect()
}

/// Like [`for_capability`], and adds the end user's name and claims to the values.
pub fn for_user(capability: &Capability, view: &Policy, user: &EndUser) -> Vec<CandidatePool> {
    let subject = user.subject.iter().map(|subject| Value::from(subject.as_str()));
    let claims = user
        .claims
        .values()
        .flat_map(|value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]));
    for_capability(capability, view, &subject.chain(claims).collect::<Vec<_>>())
}

/// Ordinary values, and values at and next to each constant and schema bound.
fn boundary_values(name: &str, schema: &Value, constants: &[Value]) -> Vec<Value> {
    let sample = |stream| {
        arguments::generate_one(
            name,
            schema,
            &mut Unstructured::new(&Rng::new(0, stream).entropy()),
        )
    };
    let mut values = vec![json!(1), json!("1")];
    values.extend((0..SAMPLES).filter_map(sample));
    for listing in ["enum", "examples"] {
        values.extend(schema.get(listing).and_then(Value::as_array).into_iter().flatten().cloned());
    }
    values.extend([json!(true), json!(false), json!(null), json!(0), json!(-1), json!(1_000_000)]);
    let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        .iter()
        .filter_map(|bound| schema.get(bound));
    for constant in constants.iter().chain(bounds) {
        values.push(constant.clone());
        // Cedar spells a decimal as text.
        match constant.as_f64().or_else(|| constant.as_str()?.parse().ok()) {
            Some(number) => values
                .extend([0.0, 1.0, -1.0, 0.01, -0.01].map(|step| to_json_number(number + step))),
            None => values.extend(
                constant
                    .as_str()
                    .into_iter()
                    .flat_map(|text| [text.to_uppercase(), format!("{text}1")])
                    .map(Value::from),
            ),
        }
    }
    // A condition may look inside a list or an object.
    let inner = |schema| boundary_values(name, schema, constants).into_iter();
    values.extend(schema.get("items").into_iter().flat_map(inner).map(|item| json!([item])));
    for (member, schema) in
        schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        let Some(Value::Object(base)) = sample(0) else { break };
        let with = |value| base.clone().into_iter().chain([(member.clone(), value)]).collect();
        values.extend(inner(schema).map(with).map(Value::Object));
    }
    values
}

/// An amount as a number, as text, and as text with two decimals.
pub fn amount_encodings(amount: f64) -> [Value; 3] {
    let number = to_json_number(amount);
    let text = number.to_string();
    [number, text.into(), format!("{amount:.2}").into()]
}

/// Rounds to four decimals to remove floating-point noise. A whole number becomes an integer.
pub fn to_json_number(number: f64) -> Value {
    let rounded = (number * 1e4).round() / 1e4;
    if rounded.fract() == 0.0 { (rounded as i64).into() } else { rounded.into() }
}
