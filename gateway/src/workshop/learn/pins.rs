//! Builds conditions that pin arguments to the values seen in the log.

use serde_json::Value;

use super::seen::Seen;
use crate::config::{Capability, Protocol, Shape};
use crate::policy::{decimal, readable_arguments, text_in_cedar};

/// A longer conjunction would be deeper than a condition may be.
const MOST_TESTS: usize = 40;

/// The pinning conditions for one capability and origin.
#[derive(Default)]
pub(super) struct Pins {
    /// Cedar expressions, all of which must hold.
    pub(super) tests: Vec<String>,
    /// The arguments that are not pinned, each with the reason.
    pub(super) free: Vec<String>,
}

/// The values seen at one position in the arguments, in one origin's calls and in all calls.
#[derive(Clone, Copy)]
struct Spot<'a> {
    own: &'a Seen,
    all: &'a Seen,
    is_mcp: bool,
}

impl Pins {
    pub(super) fn of(capability: &Capability, own: &Seen, all: &Seen) -> Self {
        let mut pins = Self::default();
        if own.has_prose() {
            return pins;
        }
        let readable = readable_arguments(capability);
        let declared = capability.argument_names().unwrap_or_else(|| own.member_names().collect());
        let unreadable = declared.iter().filter(|name| {
            readable.iter().all(|(known, shape, _)| known != *name || !shape.suits_cedar())
        });
        pins.free.extend(
            unreadable
                .filter(|name| !capability.matches.contains_key(**name))
                .map(|name| format!("{name} (it has no single type)")),
        );
        let members: Vec<_> = readable
            .into_iter()
            .filter(|(name, ..)| !capability.matches.contains_key(name))
            .collect();
        pins.tests = pins.members(
            "context.args",
            "",
            &members,
            Spot { own, all, is_mcp: capability.protocol == Protocol::Mcp },
        );
        pins
    }

    fn members(
        &mut self,
        record: &str,
        prefix: &str,
        members: &[(String, Shape, bool)],
        spot: Spot<'_>,
    ) -> Vec<String> {
        let mut tests = Vec::new();
        for (name, shape, is_required) in members.iter().filter(|(_, shape, _)| shape.suits_cedar())
        {
            let (label, all) = (format!("{prefix}{name}"), spot.all.member(name));
            let (place, has) = if is_identifier(name) {
                (format!("{record}.{name}"), format!("{record} has {name}"))
            } else {
                (
                    format!("{record}[{}]", text_in_cedar(name)),
                    format!("{record} has {}", text_in_cedar(name)),
                )
            };
            let own = spot.own.member(name).filter(|own| own.count() > own.nulls);
            let test = match own.zip(all) {
                _ if tests.len() == MOST_TESTS => Err("too many arguments"),
                _ if all.is_some_and(Seen::is_for_prose) => Err("prose"),
                _ if all.is_some_and(|all| !all.converts_to(shape)) => {
                    Err("conditions cannot read it")
                }
                None => spot.own.gap().map_or(Ok(Some(format!("!({has})"))), Err),
                Some((own, all)) => {
                    self.value(&place, &label, shape, Spot { own, all, ..spot }).map(|test| {
                        test.map(|test| match (is_required, spot.own.always_has(own)) {
                            (true, _) => test,
                            (false, true) => format!("({has} && {test})"),
                            (false, false) => format!("(if {has} then {test} else true)"),
                        })
                    })
                }
            };
            match test {
                Ok(test) => tests.extend(test),
                Err(why) => self.free.push(format!("{label} ({why})")),
            }
        }
        tests
    }

    fn value(
        &mut self,
        place: &str,
        label: &str,
        shape: &Shape,
        spot: Spot<'_>,
    ) -> Result<Option<String>, &'static str> {
        spot.own.gap().map_or(Ok(()), Err)?;
        Ok(Some(match (shape, spot.own.items.as_deref().zip(spot.all.items.as_deref())) {
            (Shape::Record(members), _) => {
                let tests = self.members(
                    place,
                    &format!("{label}."),
                    members,
                    Spot { is_mcp: false, ..spot },
                );
                return Ok((!tests.is_empty()).then(|| format!("({})", tests.join(" && "))));
            }
            (Shape::List(_), None) => format!("{place}.isEmpty()"),
            (Shape::List(shape), Some((own, all))) => {
                let shape = shape
                    .as_deref()
                    .filter(|_| own.nulls == 0)
                    .ok_or("conditions cannot read it")?;
                format!(
                    "[{}].containsAll({place})",
                    literals(shape, Spot { own, all, is_mcp: false })?.join(", ")
                )
            }
            _ => match literals(shape, spot)?.as_slice() {
                [only] => format!("{place} == {only}"),
                several => format!("[{}].contains({place})", several.join(", ")),
            },
        }))
    }
}

fn literals(shape: &Shape, spot: Spot<'_>) -> Result<Vec<String>, &'static str> {
    spot.own.gap().map_or(Ok(()), Err)?;
    if spot.own.has_prose() || spot.all.is_for_prose() {
        return Err("prose");
    }
    let literal = |value: &Value| match (shape, value) {
        (Shape::Text, Value::String(text))
            if spot.is_mcp && (text.trim() == "null" || text.trim().starts_with(['[', '{'])) =>
        {
            None
        }
        (Shape::Text, Value::String(text)) => Some(text_in_cedar(text)),
        (Shape::Number, Value::Number(number)) => {
            Some(format!("decimal(\"{}\")", decimal(number)?))
        }
        (Shape::Integer, Value::Number(_)) | (Shape::Boolean, Value::Bool(_)) => {
            Some(value.to_string())
        }
        _ => None,
    };
    let literals = spot.own.values.values().map(literal).collect::<Option<Vec<_>>>();
    literals.filter(|literals| !literals.is_empty()).ok_or("conditions cannot compare it")
}

fn is_identifier(name: &str) -> bool {
    const RESERVED: &[&str] =
        &["true", "false", "if", "then", "else", "in", "is", "like", "has", "__cedar"];
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !RESERVED.contains(&name)
}
