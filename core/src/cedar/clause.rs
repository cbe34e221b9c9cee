//! Clauses, and what can be learned from their conditions without a call.

use std::collections::HashSet;

use cedar_policy::{
    Authorizer, Context, Decision, Entities, PolicySet, Request, RestrictedExpression,
};
use serde_json::{Value, json};

use super::fast_path::Predicate;
use super::{Facts, diagnostics, schema};
use crate::catalog::Selection;
use crate::constraint::Constraint;
use crate::id::Name;
use crate::path_prefix::PathPrefix;
use crate::yaml::{Diagnostic, SourceLocation};

/// One grant, or one policy of a Cedar file.
pub struct Clause {
    /// The file and line where the clause is written.
    pub place: String,
    pub is_permit: bool,
    /// The callers that the clause applies to, or `None` for any caller.
    pub callers: Option<Vec<Name>>,
    pub capabilities: Selection,
    pub onward: Selection,
    pub(super) conditions: Option<ParsedConditions>,
    /// A grant's `args`.
    pub constraints: Vec<Constraint>,
    pub source: ClauseSource,
}

/// The clause as the operator wrote it.
pub enum ClauseSource {
    /// A grant, with the text of its `when`.
    Grant(Option<String>),
    /// A Cedar policy's text, and its `@onward` annotation.
    Cedar(String, String),
}

/// The conditions of a policy.
pub(super) struct ParsedConditions {
    pub(super) policy: cedar_policy::Policy,
    /// The conditions in a form that needs no Cedar request, if they are simple enough.
    pub(super) fast_path: Option<Predicate>,
    /// Every key and string in the conditions' JSON form, which includes each attribute that they
    /// read.
    pub(super) mentioned: HashSet<String>,
    /// The values that the conditions compare with.
    pub(super) constants: Vec<Value>,
    /// The arguments that the conditions compare with the start of a path.
    pub(super) path_prefixes: Vec<PathPrefix>,
    like_patterns: Vec<(String, String)>,
    /// The `&&` operands that read only the origin, and whether they make up the whole condition.
    origin_conditions: Option<(PolicySet, bool)>,
}

/// Whether a clause applies to the calls in its scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Applicability {
    Never,
    Maybe,
    Always,
}

impl Clause {
    /// Whether the clause applies, judging only by the chain's origin.
    pub fn applies_for(&self, origin: &str) -> Applicability {
        let if_condition_holds =
            if self.constraints.is_empty() { Applicability::Always } else { Applicability::Maybe };
        let Some(conditions) = &self.conditions else { return if_condition_holds };
        match conditions
            .origin_conditions
            .as_ref()
            .and_then(|(parts, is_all)| Some((holds_for_origin(parts, origin)?, is_all)))
        {
            Some((false, _)) => Applicability::Never,
            Some((true, true)) => if_condition_holds,
            _ => Applicability::Maybe,
        }
    }

    /// Whether the condition names this origin. [`Clause::applies_for`] gives the same answer for
    /// all origins that it does not name.
    pub fn names_origin(&self, origin: &str) -> bool {
        self.conditions.as_ref().is_some_and(|conditions| {
            conditions.origin_conditions.is_some() && conditions.mentioned.contains(origin)
        })
    }

    pub fn annotated_onward(&self) -> &str {
        if let ClauseSource::Cedar(_, onward) = &self.source { onward } else { "" }
    }

    /// The text of its condition, or of the whole Cedar policy.
    pub fn condition(&self) -> Option<&str> {
        match &self.source {
            ClauseSource::Grant(when) => when.as_deref(),
            ClauseSource::Cedar(text, _) => self.is_conditional().then_some(text.as_str()),
        }
    }

    /// The constraints and the condition, in words and on one line.
    pub fn describe_conditions(&self) -> String {
        let when =
            self.condition().map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        self.constraints
            .iter()
            .map(ToString::to_string)
            .chain(when)
            .collect::<Vec<_>>()
            .join(", and ")
    }

    /// The first constraint that the call does not meet.
    pub fn unmet_constraint(&self, facts: &Facts<'_>) -> Option<&Constraint> {
        self.constraints.iter().find(|constraint| !constraint.holds(facts.capability, facts.args))
    }

    /// Each `like` on an argument in the condition, as the argument's path and the pattern.
    pub fn like_patterns(&self) -> &[(String, String)] {
        self.conditions.as_ref().map_or(&[], |conditions| &conditions.like_patterns)
    }

    /// Whether the clause has a condition or a constraint.
    pub fn is_conditional(&self) -> bool {
        self.conditions.is_some() || !self.constraints.is_empty()
    }
}

impl ParsedConditions {
    /// Analyses the policy's conditions. `None` if it has only a scope.
    pub(super) fn parse(
        policy: cedar_policy::Policy,
        place: &SourceLocation,
    ) -> Result<Option<Self>, Diagnostic> {
        if !policy.has_non_scope_constraint() {
            return Ok(None);
        }
        let tree = policy.to_json().map_err(|error| diagnostics::at_place(&error, place))?;
        let conditions = tree.get("conditions").unwrap_or(&Value::Null);
        let (mut mentioned, mut constants) = (HashSet::new(), Vec::new());
        collect_mentioned(conditions, &mut mentioned);
        collect_constants(conditions, &mut constants);
        let origin_conditions =
            mentioned.contains("origin").then(|| extract_origin_conditions(conditions)).flatten();
        let fast_path = Predicate::from_conditions(conditions);
        let mut likes = Vec::new();
        collect_likes(conditions, &mut likes);
        let path_prefix = |(keys, pieces): &Like| {
            let (start, rest) = pieces.split_first().filter(|(_, rest)| !rest.is_empty())?;
            PathPrefix::new(keys.clone(), start.clone(), &rest.concat())
        };
        let path_prefixes = likes.iter().filter_map(path_prefix).collect();
        let like_patterns =
            likes.iter().map(|(keys, pieces)| (keys.join("."), pieces.join("*"))).collect();
        Ok(Some(Self {
            policy,
            fast_path,
            mentioned,
            constants,
            path_prefixes,
            like_patterns,
            origin_conditions,
        }))
    }
}

fn extract_origin_conditions(conditions: &Value) -> Option<(PolicySet, bool)> {
    let (mut open, mut parts, mut is_all) = (conditions.as_array()?.clone(), Vec::new(), true);
    while let Some(condition) = open.pop() {
        match condition.pointer("/body/&&").and_then(Value::as_object) {
            Some(sides) if condition.get("kind")? == "when" => {
                open.extend(sides.values().map(|side| json!({"kind": "when", "body": side})));
            }
            _ if reads_only_the_origin(&condition) => parts.push(condition),
            _ => is_all = false,
        }
    }
    let any = json!({"op": "All"});
    let policy = json!({"effect": "permit", "principal": any, "action": any, "resource": any, "conditions": parts});
    let policy = cedar_policy::Policy::from_json(None, policy).ok()?;
    Some((PolicySet::from_policies([policy]).ok()?, is_all))
}

fn reads_only_the_origin(tree: &Value) -> bool {
    match tree {
        _ if *tree == json!({".": {"left": {"Var": "context"}, "attr": "origin"}}) => true,
        Value::Object(members) => {
            !members.contains_key("Var") && members.values().all(reads_only_the_origin)
        }
        Value::Array(items) => items.iter().all(reads_only_the_origin),
        _ => true,
    }
}

fn holds_for_origin(parts: &PolicySet, origin: &str) -> Option<bool> {
    let origin = schema::agent(origin)?;
    let context = [("origin".to_owned(), RestrictedExpression::new_entity_uid(origin.clone()))];
    let request = Request::new(
        origin.clone(),
        schema::action("")?,
        origin,
        Context::from_pairs(context).ok()?,
        None,
    )
    .ok()?;
    let response = Authorizer::new().is_authorized(&request, parts, &Entities::empty());
    let has_failed = response.diagnostics().errors().next().is_some();
    (!has_failed).then(|| response.decision() == Decision::Allow)
}

fn collect_mentioned(tree: &Value, mentioned: &mut HashSet<String>) {
    match tree {
        Value::String(word) => drop(mentioned.insert(word.clone())),
        Value::Array(items) => items.iter().for_each(|item| collect_mentioned(item, mentioned)),
        Value::Object(members) => {
            mentioned.extend(members.keys().cloned());
            members.values().for_each(|member| collect_mentioned(member, mentioned));
        }
        _ => {}
    }
}

/// A `like` on an argument: the keys that lead to the argument, and the texts between the wildcards.
type Like = (Vec<String>, Vec<String>);

fn collect_likes(tree: &Value, found: &mut Vec<Like>) {
    found.extend(tree.get("like").and_then(read_like));
    match tree {
        Value::Array(items) => items.iter().for_each(|item| collect_likes(item, found)),
        Value::Object(members) => members.values().for_each(|it| collect_likes(it, found)),
        _ => {}
    }
}

fn read_like(like: &Value) -> Option<Like> {
    let (mut keys, mut operand) = (Vec::new(), like.get("left")?);
    while let Some(access) = operand.get(".") {
        keys.insert(0, access.get("attr")?.as_str()?.to_owned());
        operand = access.get("left")?;
    }
    let keys = keys.strip_prefix(&["args".to_owned()])?.to_vec();
    let pieces = like.get("pattern")?.as_array()?;

    let text = |pieces: &[Value]| -> String {
        pieces.iter().filter_map(|piece| piece.get("Literal")?.as_str()).collect()
    };
    Some((keys, pieces.split(|piece| piece == "Wildcard").map(text).collect()))
}

/// Collects the literals of a condition. A `like` pattern contributes one string that matches it.
fn collect_constants(tree: &Value, constants: &mut Vec<Value>) {
    let pieces = tree.get("pattern").and_then(Value::as_array);
    let fitting = pieces.map(|pieces| {
        pieces
            .iter()
            .map(|piece| piece.get("Literal").and_then(Value::as_str).unwrap_or("1"))
            .collect::<String>()
            .into()
    });
    let literal = tree.get("Value").filter(|value| !value.is_object()).cloned();
    constants.extend(literal.or(fitting).filter(|constant| !constants.contains(constant)));
    match tree {
        Value::Array(items) => items.iter().for_each(|item| collect_constants(item, constants)),
        Value::Object(members) => {
            members.values().for_each(|member| collect_constants(member, constants))
        }
        _ => {}
    }
}
