//! Converts a call to a Cedar request.
//!
//! The context is built value by value from the declared types. Cedar's own JSON reader would let
//! a caller forge entities with an `__entity` key.

use std::collections::HashSet;

use cedar_policy::{Context, Request, RestrictedExpression as Expression};
use serde_json::{Number, Value};

use super::fast_path::{Inputs, Scalar};
use super::schema;
use crate::catalog::{Capability, Protocol, Shape};
use crate::chain::Chain;
use crate::json::Object;
use crate::refusal::{Code, Refusal};

pub(super) type Members = Vec<(&'static str, Expression)>;

/// What conditions and rules can know about a call. Its arguments have passed `params`.
pub struct Facts<'a> {
    pub caller: &'a str,
    pub capability: &'a Capability,
    pub args: &'a Object,
    pub chain: &'a Chain,
}

impl Facts<'_> {
    pub(super) fn request(
        &self,
        mentioned: &HashSet<String>,
        claims: &[(String, Shape, bool)],
        extra: Members,
    ) -> Result<Request, Refusal> {
        let args = if mentioned.is_empty() { Vec::new() } else { self.arguments(mentioned)? };
        convert_members(claims, &self.chain.user.claims)
            .ok()
            .and_then(|claims| self.build_request(args, claims, extra))
            .ok_or_else(|| {
                Refusal::not_allowed("the call could not be evaluated against the policy")
            })
    }

    fn arguments(&self, mentioned: &HashSet<String>) -> Result<Vec<(String, Expression)>, Refusal> {
        let mut members = schema::arguments(self.capability);
        members.retain(|(name, ..)| mentioned.contains(name));
        let looks_like_json =
            |name| self.args.get(name).is_some_and(|value| self.looks_like_json(value));
        if let Some((name, ..)) = members.iter().find(|(name, ..)| looks_like_json(name)) {
            let cause = format!("a condition reads `{name}` as text, so it may not look like JSON");
            return Err(Refusal::new(Code::InvalidParam, cause));
        }
        convert_members(&members, self.args).map_err(|name| {
            let cause = format!(
                "`{name}` holds a value that conditions cannot compare exactly: \
                 numbers may have at most four decimal places, and lists may not contain null"
            );
            Refusal::new(Code::InvalidParam, cause)
        })
    }

    /// Whether the value is a string that Python MCP servers would parse as JSON.
    fn looks_like_json(&self, value: &Value) -> bool {
        let text = value.as_str().unwrap_or("").trim();
        self.capability.protocol == Protocol::Mcp
            && (text == "null" || (text.starts_with(['[', '{']) && text.ends_with([']', '}'])))
    }

    /// The values that [`Facts::request`] would hold, for the fast path. `None` unless all are
    /// scalars.
    pub(super) fn fast_path_inputs<'a>(
        &'a self,
        mentioned: &HashSet<String>,
        claims: &'a [(String, Shape, bool)],
    ) -> Option<Inputs<'a>> {
        let mut inputs =
            Inputs { facts: self, args: Vec::new(), claims: Vec::new(), approved: None };
        let is_there = |(_, value): &(_, &Value)| !value.is_null();
        for (name, value) in
            self.args.iter().filter(|(name, _)| mentioned.contains(*name)).filter(is_there)
        {
            let mut declared = self.capability.params.iter().flat_map(|params| params.shapes());
            let scalar = match self.capability.matches.get(name) {
                Some(constant) => Scalar::from_json(&Shape::from_constant(constant)?, value),
                None => Scalar::from_json(declared.find(|(known, ..)| known == name)?.1, value),
            };
            inputs.args.push((name, scalar.filter(|_| !self.looks_like_json(value))?));
        }
        for (name, shape, _) in claims {
            if let Some(value) = self.chain.user.claims.get(name).filter(|value| !value.is_null()) {
                inputs.claims.push((name, Scalar::from_json(shape, value)?));
            }
        }
        Some(inputs)
    }

    fn build_request(
        &self,
        args: Vec<(String, Expression)>,
        claims: Vec<(String, Expression)>,
        extra: Members,
    ) -> Option<Request> {
        let entity = |name: &str| schema::agent(name).map(Expression::new_entity_uid);
        let via: Option<Vec<_>> = self.chain.callers().map(|name| entity(name)).collect();
        let mut context = vec![
            ("args", Expression::new_record(args).ok()?),
            ("origin", entity(&self.chain.origin)?),
            ("via", Expression::new_set(via?)),
            ("depth", Expression::new_long(self.chain.depth().try_into().ok()?)),
            ("claims", Expression::new_record(claims).ok()?),
        ];
        // Left out rather than empty: a condition that needs a subject then fails, which denies.
        if let Some(subject) = &self.chain.user.subject {
            context.push(("subject", Expression::new_string(subject.to_string())));
        }
        let context =
            context.into_iter().chain(extra).map(|(name, value)| (name.to_owned(), value));
        Request::new(
            schema::agent(self.caller)?,
            schema::action(&self.capability.name)?,
            schema::agent(&self.capability.agent)?,
            Context::from_pairs(context).ok()?,
            None,
        )
        .ok()
    }
}

pub fn fits_shape(shape: &Shape, value: &Value) -> bool {
    convert(shape, value).is_some()
}

/// Converts the declared members of an object. The error is the name of one that Cedar cannot
/// represent.
fn convert_members(
    members: &[(String, Shape, bool)],
    object: &Object,
) -> Result<Vec<(String, Expression)>, String> {
    let present = members.iter().filter(|(_, shape, _)| shape.has_cedar_type()).filter_map(
        |(name, shape, _)| Some((name, shape, object.get(name).filter(|v| !v.is_null())?)),
    );
    present
        .map(|(name, shape, value)| Ok((name.clone(), convert(shape, value).ok_or(name)?)))
        .collect()
}

fn convert(shape: &Shape, value: &Value) -> Option<Expression> {
    Some(match (shape, value) {
        (Shape::Text, Value::String(text)) => Expression::new_string(text.clone()),
        (Shape::Integer, Value::Number(number)) => Expression::new_long(number.as_i64()?),
        (Shape::Number, Value::Number(number)) => {
            Expression::new_decimal(to_cedar_decimal(number)?)
        }
        (Shape::Boolean, Value::Bool(flag)) => Expression::new_bool(*flag),
        (Shape::List(Some(shape)), Value::Array(items)) => Expression::new_set(
            items.iter().map(|item| convert(shape, item)).collect::<Option<Vec<_>>>()?,
        ),
        (Shape::Record(members), Value::Object(object)) => {
            Expression::new_record(convert_members(members, object).ok()?).ok()?
        }
        _ => return None,
    })
}

/// The number as a Cedar decimal, if nothing is lost: rounding could carry it past a limit.
pub fn to_cedar_decimal(number: &Number) -> Option<String> {
    let value = number.as_f64().filter(|value| value.abs() < 9e14)?;
    let text = value.to_string();
    match text.split_once('.') {
        None => Some(format!("{text}.0")),
        Some((_, places)) => (places.len() <= 4).then_some(text),
    }
}
