//! Evaluates the most common conditions without building a Cedar request, which takes longer than
//! the rest of a decision. Anything else, including every error, is left to Cedar. The test
//! `the_fast_path_agrees_with_cedar` checks that the two agree.

use std::cmp::Ordering;

use serde_json::Value;

use super::Facts;
use super::context::to_cedar_decimal;
use crate::catalog::Shape;

/// A simple condition, parsed from Cedar's JSON form.
pub(super) enum Predicate {
    All(Vec<Predicate>),
    Any(Vec<Predicate>),
    Not(Box<Predicate>),
    IsTrue(Operand),
    Has(Field),
    Equal(Operand, Operand),
    /// A comparison, with the ordering that makes it true.
    Ordered(Operand, Ordering, Operand),
    /// A `like`, with the literal pieces between its wildcards.
    Like(Operand, Vec<String>),
    In(Operand, Vec<Operand>),
    ViaContains(Operand),
}

pub(super) enum Operand {
    Text(String),
    Agent(String),
    Constant(Scalar<'static>),
    Field(Field),
    Origin,
    Depth,
}

pub(super) enum Field {
    Argument(String),
    Claim(String),
    Subject,
    Approved,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scalar<'a> {
    Bool(bool),
    Long(i64),
    /// A decimal, in ten-thousandths.
    Decimal(i64),
    Text(&'a str),
    Agent(&'a str),
}

/// The arguments and claims that Cedar would be given.
pub(super) struct Inputs<'a> {
    pub(super) facts: &'a Facts<'a>,
    pub(super) args: Vec<(&'a str, Scalar<'a>)>,
    pub(super) claims: Vec<(&'a str, Scalar<'a>)>,
    pub(super) approved: Option<bool>,
}

impl Predicate {
    /// Parses a policy's `when` and `unless` clauses. `None` if they are not simple enough.
    pub(super) fn from_conditions(conditions: &Value) -> Option<Self> {
        let clause = |clause: &Value| {
            let body = Self::read(clause.get("body")?)?;
            Some(if clause.get("kind")? == "when" { body } else { body.negated() })
        };
        conditions.as_array()?.iter().map(clause).collect::<Option<_>>().map(Self::All)
    }

    fn read(tree: &Value) -> Option<Self> {
        let (operator, inner) = tree.as_object()?.iter().next()?;
        let (left, right) =
            (inner.get("left").or(inner.get(0)), inner.get("right").or(inner.get(1)));
        let predicates = || Some(vec![Self::read(left?)?, Self::read(right?)?]);
        let equal = || Some(Self::Equal(Operand::read(left?)?, Operand::read(right?)?));
        let ordered =
            |order| Some(Self::Ordered(Operand::read(left?)?, order, Operand::read(right?)?));
        Some(match operator.as_str() {
            "&&" => Self::All(predicates()?),
            "||" => Self::Any(predicates()?),
            "!" => Self::read(inner.get("arg")?)?.negated(),
            "==" => equal()?,
            "!=" => equal()?.negated(),
            // The validator has already checked the types of the operands.
            "<" | "lessThan" => ordered(Ordering::Less)?,
            ">" | "greaterThan" => ordered(Ordering::Greater)?,
            "<=" | "lessThanOrEqual" => ordered(Ordering::Greater)?.negated(),
            ">=" | "greaterThanOrEqual" => ordered(Ordering::Less)?.negated(),
            "has" => Self::Has(Field::read(
                &[attribute_path(left?)?, vec![inner.get("attr")?.as_str()?]].concat(),
            )?),
            "like" => Self::Like(Operand::read(left?)?, literal_pieces(inner.get("pattern")?)?),
            "contains" if attribute_path(left?).is_some_and(|path| path == ["via"]) => {
                Self::ViaContains(Operand::read(right?)?)
            }
            "contains" => {
                let items = left?.get("Set")?.as_array()?.iter().map(Operand::read);
                Self::In(Operand::read(right?)?, items.collect::<Option<_>>()?)
            }
            _ => Self::IsTrue(Operand::read(tree)?),
        })
    }

    fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    /// Whether the condition holds, or `None` if Cedar must evaluate it.
    pub(super) fn holds(&self, inputs: &Inputs<'_>) -> Option<bool> {
        Some(match self {
            Self::All(predicates) => {
                predicates.iter().try_fold(true, |all, t| Some(all && t.holds(inputs)?))?
            }
            Self::Any(predicates) => {
                predicates.iter().try_fold(false, |any, t| Some(any || t.holds(inputs)?))?
            }
            Self::Not(predicate) => !predicate.holds(inputs)?,
            Self::IsTrue(operand) => match operand.value(inputs)? {
                Scalar::Bool(flag) => flag,
                _ => return None,
            },
            Self::Has(field) => field.value(inputs).is_some(),
            Self::Equal(left, right) => left.value(inputs)? == right.value(inputs)?,
            Self::Ordered(left, order, right) => {
                match (left.value(inputs)?, right.value(inputs)?) {
                    (Scalar::Long(left), Scalar::Long(right))
                    | (Scalar::Decimal(left), Scalar::Decimal(right)) => left.cmp(&right) == *order,
                    _ => return None,
                }
            }
            Self::Like(operand, pieces) => match operand.value(inputs)? {
                Scalar::Text(text) => match_pattern(text, pieces).is_some(),
                _ => return None,
            },
            Self::In(operand, items) => {
                let value = operand.value(inputs)?;
                items
                    .iter()
                    .try_fold(false, |any, item| Some(any | (item.value(inputs)? == value)))?
            }
            Self::ViaContains(operand) => {
                let value = operand.value(inputs)?;
                inputs.facts.chain.callers().any(|caller| Scalar::Agent(caller) == value)
            }
        })
    }
}

impl Operand {
    fn read(tree: &Value) -> Option<Self> {
        if let Some(text) = tree.pointer("/decimal/0/Value") {
            return Some(Self::Constant(Scalar::Decimal(ten_thousandths(text.as_str()?)?)));
        }
        Some(match tree.get("Value") {
            Some(Value::String(text)) => Self::Text(text.clone()),
            Some(Value::Bool(flag)) => Self::Constant(Scalar::Bool(*flag)),
            Some(Value::Number(number)) => Self::Constant(Scalar::Long(number.as_i64()?)),
            Some(other) => {
                let entity = other
                    .get("__entity")
                    .filter(|e| e.get("type").is_some_and(|t| t == "Agent"))?;
                Self::Agent(entity.get("id")?.as_str()?.to_owned())
            }
            None => match *attribute_path(tree)? {
                ["origin"] => Self::Origin,
                ["depth"] => Self::Depth,
                ref other => Self::Field(Field::read(other)?),
            },
        })
    }

    fn value<'a>(&'a self, inputs: &Inputs<'a>) -> Option<Scalar<'a>> {
        Some(match self {
            Self::Text(text) => Scalar::Text(text),
            Self::Agent(name) => Scalar::Agent(name),
            Self::Constant(constant) => *constant,
            Self::Field(field) => field.value(inputs)?,
            Self::Origin => Scalar::Agent(&inputs.facts.chain.origin),
            Self::Depth => Scalar::Long(inputs.facts.chain.depth().try_into().ok()?),
        })
    }
}

impl Field {
    fn read(path: &[&str]) -> Option<Self> {
        match *path {
            ["args", name] => Some(Self::Argument(name.to_owned())),
            ["claims", name] => Some(Self::Claim(name.to_owned())),
            ["subject"] => Some(Self::Subject),
            ["approved"] => Some(Self::Approved),
            _ => None,
        }
    }

    fn value<'a>(&self, inputs: &Inputs<'a>) -> Option<Scalar<'a>> {
        let (members, wanted) = match self {
            Self::Argument(name) => (&inputs.args, name),
            Self::Claim(name) => (&inputs.claims, name),
            Self::Approved => return inputs.approved.map(Scalar::Bool),
            Self::Subject => return inputs.facts.chain.user.subject.as_deref().map(Scalar::Text),
        };
        members.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
    }
}

impl<'a> Scalar<'a> {
    pub(super) fn from_json(shape: &Shape, value: &'a Value) -> Option<Self> {
        Some(match (shape, value) {
            (Shape::Text, Value::String(text)) => Self::Text(text),
            (Shape::Integer, Value::Number(number)) => Self::Long(number.as_i64()?),
            (Shape::Number, Value::Number(number)) => {
                Self::Decimal(ten_thousandths(&to_cedar_decimal(number)?)?)
            }
            (Shape::Boolean, Value::Bool(flag)) => Self::Bool(*flag),
            _ => return None,
        })
    }
}

/// The attributes that lead from `context` to `tree`.
fn attribute_path(tree: &Value) -> Option<Vec<&str>> {
    let Some(access) = tree.get(".") else { return (tree.get("Var")? == "context").then(Vec::new) };
    Some([attribute_path(access.get("left")?)?, vec![access.get("attr")?.as_str()?]].concat())
}

fn literal_pieces(pattern: &Value) -> Option<Vec<String>> {
    let mut pieces = vec![String::new()];
    for element in pattern.as_array()? {
        match element.get("Literal") {
            Some(literal) => pieces.last_mut()?.push_str(literal.as_str()?),
            None if element == "Wildcard" => pieces.push(String::new()),
            None => return None,
        }
    }
    Some(pieces)
}

fn match_pattern(text: &str, pieces: &[String]) -> Option<()> {
    let (first, others) = pieces.split_first()?;
    let rest = text.strip_prefix(first)?;
    let Some((last, middle)) = others.split_last() else { return rest.is_empty().then_some(()) };
    let rest = middle.iter().try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))?;
    rest.ends_with(last).then_some(())
}

fn ten_thousandths(text: &str) -> Option<i64> {
    let (whole, places) = text.split_once('.').filter(|(_, places)| places.len() <= 4)?;
    format!("{whole}{places:0<4}").parse().ok()
}
