//! Candidate values for arguments: those at which a policy's decision could change.

use arbitrary::Unstructured;
use serde_json::{Value, json};

use crate::call::EndUser;
use crate::catalog::{Capability, allowed_types};
use crate::field_path::FieldPath;
use crate::generate::arguments::keyword_array;
use crate::generate::{Rng, TextKind, arguments, hostile};
use crate::json::Object;
use crate::policy::Policy;
use crate::text::fold_key;

/// How many random values each pool gets in addition to the boundary values.
const SAMPLES: usize = 3;
/// How many of an argument's allowed values a pool has ways round.
const MAX_BYPASSED: usize = 3;

/// The values worth trying for one argument.
pub struct CandidatePool {
    /// An argument, or a place inside one that the policy checks.
    pub path: FieldPath,
    /// Values that fit the schema. The first is the simplest, and is the same for every argument
    /// that accepts it.
    pub values: Vec<Value>,
    /// Texts that may get round a check, the most usual first. They are in `values` too if the policy reads the argument.
    pub hostile: Vec<Value>,
    pub is_optional: bool,
    /// Whether a rule or an assertion groups calls by this argument.
    pub is_id: bool,
    /// Whether a rule or an assertion adds this argument up.
    pub is_summed: bool,
    /// For a place inside an argument, a value of that whole argument.
    container: Value,
}

impl CandidatePool {
    /// Whether the capability's `params` accept `value` at this place.
    pub fn accepts(&self, capability: &Capability, value: &Value) -> bool {
        let name = self.path.root();
        let mut args = Object::from_iter([(name.to_owned(), self.container.clone())]);
        self.path.set(&mut args, value.clone());
        args.get(name).is_some_and(|whole| capability.accepts(name, whole))
    }

    /// A different value for each `number`, as far as the schema allows.
    pub fn nth(&self, number: usize, capability: &Capability) -> Option<Value> {
        let fits = |value: &Value| self.accepts(capability, value);
        let drawn = || {
            let schema = self
                .path
                .schema_in(capability.schema()?)
                .filter(|schema| schema.get("enum").is_none())?;
            arguments::generate_one(
                self.path.keys().next_back()?,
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
    policy: &Policy,
    more: &[Value],
) -> Vec<CandidatePool> {
    build_pools(capability, policy, more, false)
}

/// Like [`for_capability`], but omits the values of `${NAME}` variables from arguments that may be
/// redacted.
pub fn for_prompts(capability: &Capability, policy: &Policy, more: &[Value]) -> Vec<CandidatePool> {
    build_pools(capability, policy, more, true)
}

/// The pool for the single values at `path`.
pub fn for_path(capability: &Capability, policy: &Policy, path: &FieldPath) -> CandidatePool {
    let builder = PoolBuilder::new(capability, policy, &[], true);
    builder.inner_pool(path, &builder.argument_pools())
}

fn build_pools(
    capability: &Capability,
    policy: &Policy,
    more: &[Value],
    is_public: bool,
) -> Vec<CandidatePool> {
    let builder = PoolBuilder::new(capability, policy, more, is_public);
    let mut pools = builder.argument_pools();
    let counted = builder.counted.iter().flat_map(|(paths, _)| {
        let is_declared = |path: &&FieldPath| {
            capability.schema().is_none_or(|it| path.find_unknown_key(it).is_none())
        };
        paths.iter().find(is_declared)
    });
    let likes = policy.like_patterns(capability).into_iter().map(|(path, _)| FieldPath::new(path));
    let is_inside_params = |path: &FieldPath| {
        path.is_nested() && capability.schema().is_some_and(|it| path.schema_in(it).is_some())
    };
    let likes: Vec<_> = likes.filter(is_inside_params).collect();
    let constrained = policy.constraints(capability).map(|constraint| &constraint.path);
    for path in counted.chain(constrained).chain(&likes) {
        let pool = builder.inner_pool(path, &pools);
        if !capability.matches.contains_key(path.root())
            && pools.iter().all(|known| known.path != pool.path)
        {
            for whole in pools.iter_mut().filter(|whole| whole.path.as_str() == path.root()) {
                whole.is_optional = false;
            }
            pools.push(pool);
        }
    }
    pools
}

struct PoolBuilder<'a> {
    capability: &'a Capability,
    policy: &'a Policy,
    counted: Vec<(&'a [FieldPath], bool)>,
    constants: Vec<Value>,
    /// Whether the values may be shown, so that they must not reveal a variable.
    is_public: bool,
}

impl<'a> PoolBuilder<'a> {
    fn new(
        capability: &'a Capability,
        policy: &'a Policy,
        more: &[Value],
        is_public: bool,
    ) -> Self {
        let constants = [policy.constants(capability), more.to_vec()].concat();
        Self {
            capability,
            policy,
            counted: policy.counted_arguments(capability),
            constants,
            is_public,
        }
    }

    /// A pool for each declared argument that `match` does not fix.
    fn argument_pools(&self) -> Vec<CandidatePool> {
        let Some(whole) = self.capability.schema() else { return Vec::new() };
        let required = keyword_array(whole, "required");
        let properties = whole.get("properties").and_then(Value::as_object).into_iter().flatten();
        let free = properties.filter(|(name, _)| !self.capability.matches.contains_key(*name));
        let pool = |(name, schema): (&String, _)| CandidatePool {
            is_optional: required.iter().all(|listed| listed != name),
            ..self.pool(FieldPath::argument(name), schema, Value::Null)
        };
        free.map(pool).collect()
    }

    /// The pool for the single values at `path`. Without `params`, a call may have any arguments, and
    /// numbers will do for most.
    fn inner_pool(&self, path: &FieldPath, arguments: &[CandidatePool]) -> CandidatePool {
        let schema = self.capability.schema();
        let path = schema.map_or_else(|| path.clone(), |schema| path.to_single_values(schema));
        let whole = arguments
            .iter()
            .filter(|pool| pool.path.as_str() == path.root())
            .flat_map(|pool| &pool.values);
        let container = whole.max_by_key(|value| value.to_string().matches(':').count()).cloned();
        let any = json!({"type": "integer"});
        let own = schema.and_then(|schema| path.schema_in(schema)).unwrap_or(&any);
        self.pool(path, own, container.unwrap_or_default())
    }

    fn pool(&self, path: FieldPath, schema: &Value, container: Value) -> CandidatePool {
        let Self { capability, policy, .. } = *self;
        let is_single = !allows_type(schema, "array") && !allows_type(schema, "object");
        let is_here = |other: &FieldPath| {
            is_single && (other.keys().eq(path.keys()) || other.as_str() == path.as_str())
        };
        let is_counted = |as_sum| {
            self.counted
                .iter()
                .any(|(paths, is_summed)| *is_summed == as_sum && paths.iter().any(is_here))
        };
        let may_be_redacted = capability.redact.iter().any(|hidden| {
            path.keys().any(|key| fold_key(hidden) == fold_key(key))
                || schema.get("properties").or(schema.get("items")).is_some()
        });
        let is_withheld = |constant: &Value| {
            self.is_public && may_be_redacted && policy.references.conceal_value(constant).is_some()
        };
        let constants: Vec<Value> =
            self.constants.iter().filter(|it| !is_withheld(it)).cloned().collect();

        let names = || ["a"].into_iter().chain(constants.iter().filter_map(Value::as_str));
        let constraints =
            policy.constraints(capability).filter(|constraint| is_here(&constraint.path));
        let mut tried: Vec<Value> =
            constraints.flat_map(|it| names().flat_map(|name| it.examples(name))).collect();
        tried.retain(|value| !is_withheld(value));
        let mut others = boundary_values(path.keys().next_back().unwrap_or(""), schema, &constants);
        if is_counted(true) {
            others.extend(
                others
                    .iter()
                    .filter_map(Value::as_f64)
                    .flat_map(amount_encodings)
                    .collect::<Vec<_>>(),
            );
        }
        tried.extend(
            others.into_iter().filter(|value| capability.schema().is_some() || value.is_number()),
        );

        let (is_id, is_summed) = (is_counted(false), is_counted(true));
        let mut pool = CandidatePool {
            path,
            values: Vec::new(),
            hostile: Vec::new(),
            is_optional: false,
            is_id,
            is_summed,
            container,
        };
        for value in tried {
            if !pool.values.contains(&value) && pool.accepts(capability, &value) {
                pool.values.push(value);
            }
        }
        let is_read = self.is_read(&pool.path);
        if is_single && (is_read || self.is_public) {
            pool.hostile = self.hostile_values(&pool, schema, &is_withheld);
            pool.values.extend(pool.hostile.iter().filter(|_| is_read).cloned());
        }
        pool
    }

    fn is_read(&self, path: &FieldPath) -> bool {
        (!self.constants.is_empty() || self.policy.constraints(self.capability).next().is_some())
            && self.policy.mentions(path.root())
    }

    /// Texts that fit several of the policy's patterns at once, and ways round each text that it allows.
    fn hostile_values(
        &self,
        pool: &CandidatePool,
        schema: &Value,
        is_withheld: &dyn Fn(&Value) -> bool,
    ) -> Vec<Value> {
        let Self { capability, policy, .. } = *self;
        let is_valid =
            |text: &str| pool.accepts(capability, &text.into()) && !is_withheld(&text.into());
        let patterns: Vec<&str> = policy
            .like_patterns(capability)
            .into_iter()
            .filter(|(path, _)| path == pool.path.as_str())
            .map(|(_, pattern)| pattern.as_str())
            .filter(|it| !is_withheld(&(*it).into()))
            .collect();
        let constraints =
            policy.constraints(capability).filter(|it| it.path.keys().eq(pool.path.keys()));
        let examples: Vec<Value> = constraints
            .flat_map(|it| it.examples("notes"))
            .chain(keyword_array(schema, "examples").iter().cloned())
            .filter(|it| !is_withheld(it))
            .collect();
        let mut allowed: Vec<&str> = examples.iter().filter_map(Value::as_str).collect();
        let kind = TextKind::of(
            pool.path.keys().next_back().unwrap_or(""),
            schema,
            &[&patterns[..], &allowed].concat(),
        );
        let mut texts = Vec::new();

        let anchored = patterns.iter().filter(|it| !(it.starts_with('*') && it.ends_with('*')));
        let plain: Vec<String> = anchored.map(|it| hostile::plain(kind, it)).collect();
        let example = kind.example(1);
        allowed.extend(plain.iter().map(String::as_str));
        if allowed.is_empty() {
            allowed.push(&example);
        }
        let sample =
            pool.values.iter().find_map(Value::as_str).filter(|_| schema.get("pattern").is_some());
        let bypasses =
            allowed.into_iter().take(MAX_BYPASSED).flat_map(|it| hostile::bypasses(kind, it));
        for text in bypasses.chain(hostile::fitting(kind, &patterns, sample, is_valid)) {
            if !texts.contains(&text) && is_valid(&text) {
                texts.push(text);
            }
        }
        texts.into_iter().map(Value::from).filter(|it| !pool.values.contains(it)).collect()
    }
}

fn allows_type(schema: &Value, kind: &str) -> bool {
    allowed_types(schema).contains(&kind)
}

/// Like [`for_capability`], and adds the end user's name and claims to the values.
pub fn for_user(capability: &Capability, policy: &Policy, user: &EndUser) -> Vec<CandidatePool> {
    let subject = user.subject.iter().map(|subject| Value::from(subject.as_str()));
    let claims = user
        .claims
        .values()
        .flat_map(|value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]));
    for_capability(capability, policy, &subject.chain(claims).collect::<Vec<_>>())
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
    values.extend(schema.get("default").cloned());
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
