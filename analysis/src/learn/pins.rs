//! Builds conditions that pin arguments to the values seen in the log.

use reachgate_core::catalog::{Capability, Protocol, Shape};
use reachgate_core::cedar::{cedar_string, readable_arguments, to_cedar_decimal};
use serde_json::Value;

use super::value_summary::ValueSummary;

/// A longer conjunction would be deeper than a condition may be.
const MAX_CONDITIONS: usize = 40;

/// The pinning conditions for one capability and origin.
#[derive(Default)]
pub(super) struct Pins {
    /// Cedar expressions, all of which must hold.
    pub(super) conditions: Vec<String>,
    /// The arguments that are not pinned, each with the reason.
    pub(super) unpinned: Vec<String>,
}

/// The values seen at one position in the arguments, in one origin's calls and in all calls.
#[derive(Clone, Copy)]
struct ObservedValues<'a> {
    own: &'a ValueSummary,
    all: &'a ValueSummary,
    is_mcp: bool,
}

impl Pins {
    pub(super) fn build(capability: &Capability, own: &ValueSummary, all: &ValueSummary) -> Self {
        let mut pins = Self::default();
        if own.has_prose() {
            return pins;
        }
        let readable = readable_arguments(capability);
        let declared = capability.argument_names().unwrap_or_else(|| own.member_names().collect());
        let unreadable = declared.iter().filter(|name| {
            readable.iter().all(|(known, shape, _)| known != *name || !shape.has_cedar_type())
        });
        pins.unpinned.extend(
            unreadable
                .filter(|name| !capability.matches.contains_key(**name))
                .map(|name| format!("{name} (it has no single type)")),
        );
        let members: Vec<_> = readable
            .into_iter()
            .filter(|(name, ..)| !capability.matches.contains_key(name))
            .collect();
        pins.conditions = pins.pin_members(
            "context.args",
            "",
            &members,
            ObservedValues { own, all, is_mcp: capability.protocol == Protocol::Mcp },
        );
        pins
    }

    fn pin_members(
        &mut self,
        record: &str,
        prefix: &str,
        members: &[(String, Shape, bool)],
        observed: ObservedValues<'_>,
    ) -> Vec<String> {
        let mut conditions = Vec::new();
        for (name, shape, is_required) in
            members.iter().filter(|(_, shape, _)| shape.has_cedar_type())
        {
            let (label, all) = (format!("{prefix}{name}"), observed.all.member(name));
            let (accessor, has) = if is_identifier(name) {
                (format!("{record}.{name}"), format!("{record} has {name}"))
            } else {
                (
                    format!("{record}[{}]", cedar_string(name)),
                    format!("{record} has {}", cedar_string(name)),
                )
            };
            let own = observed.own.member(name).filter(|own| own.count() > own.nulls);
            let condition = match own.zip(all) {
                _ if conditions.len() == MAX_CONDITIONS => Err("too many arguments"),
                _ if all.is_some_and(ValueSummary::is_prose_field) => Err("prose"),
                _ if all.is_some_and(|all| !all.converts_to(shape)) => {
                    Err("conditions cannot read it")
                }
                None => observed.own.incomplete_reason().map_or(Ok(Some(format!("!({has})"))), Err),
                Some((own, all)) => self
                    .pin_value(&accessor, &label, shape, ObservedValues { own, all, ..observed })
                    .map(|condition| {
                        condition.map(|condition| {
                            match (is_required, observed.own.always_has(own)) {
                                (true, _) => condition,
                                (false, true) => format!("({has} && {condition})"),
                                (false, false) => format!("(if {has} then {condition} else true)"),
                            }
                        })
                    }),
            };
            match condition {
                Ok(condition) => conditions.extend(condition),
                Err(why) => self.unpinned.push(format!("{label} ({why})")),
            }
        }
        conditions
    }

    fn pin_value(
        &mut self,
        accessor: &str,
        label: &str,
        shape: &Shape,
        observed: ObservedValues<'_>,
    ) -> Result<Option<String>, &'static str> {
        observed.own.incomplete_reason().map_or(Ok(()), Err)?;
        Ok(Some(match (shape, observed.own.items.as_deref().zip(observed.all.items.as_deref())) {
            (Shape::Record(members), _) => {
                let conditions = self.pin_members(
                    accessor,
                    &format!("{label}."),
                    members,
                    ObservedValues { is_mcp: false, ..observed },
                );
                return Ok(
                    (!conditions.is_empty()).then(|| format!("({})", conditions.join(" && ")))
                );
            }
            (Shape::List(_), None) => format!("{accessor}.isEmpty()"),
            (Shape::List(shape), Some((own, all))) => {
                let shape = shape
                    .as_deref()
                    .filter(|_| own.nulls == 0)
                    .ok_or("conditions cannot read it")?;
                format!(
                    "[{}].containsAll({accessor})",
                    literals(shape, ObservedValues { own, all, is_mcp: false })?.join(", ")
                )
            }
            _ => match literals(shape, observed)?.as_slice() {
                [only] => format!("{accessor} == {only}"),
                several => format!("[{}].contains({accessor})", several.join(", ")),
            },
        }))
    }
}

fn literals(shape: &Shape, observed: ObservedValues<'_>) -> Result<Vec<String>, &'static str> {
    observed.own.incomplete_reason().map_or(Ok(()), Err)?;
    if observed.own.has_prose() || observed.all.is_prose_field() {
        return Err("prose");
    }
    let literal = |value: &Value| match (shape, value) {
        (Shape::Text, Value::String(text))
            if observed.is_mcp
                && (text.trim() == "null" || text.trim().starts_with(['[', '{'])) =>
        {
            None
        }
        (Shape::Text, Value::String(text)) => Some(cedar_string(text)),
        (Shape::Number, Value::Number(number)) => {
            Some(format!("decimal(\"{}\")", to_cedar_decimal(number)?))
        }
        (Shape::Integer, Value::Number(_)) | (Shape::Boolean, Value::Bool(_)) => {
            Some(value.to_string())
        }
        _ => None,
    };
    let literals = observed.own.values.values().map(literal).collect::<Option<Vec<_>>>();
    literals.filter(|literals| !literals.is_empty()).ok_or("conditions cannot compare it")
}

fn is_identifier(name: &str) -> bool {
    const RESERVED: &[&str] =
        &["true", "false", "if", "then", "else", "in", "is", "like", "has", "__cedar"];
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !RESERVED.contains(&name)
}
