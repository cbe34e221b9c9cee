//! Clauses, and what can be learned from their conditions without a call.

use std::collections::HashSet;

use cedar_policy::{
    Authorizer, Context, Decision, Entities, PolicySet, Request, RestrictedExpression,
};
use serde_json::{Value, json};

use super::shortcut::Test;
use super::{diagnostics, schema};
use crate::config::{Name, Selection};
use crate::path_prefix::PathPrefix;
use crate::yaml::{Place, Problem};

/// One grant, or one policy of a Cedar file.
pub(crate) struct Clause {
    /// The file and line where the clause is written.
    pub(crate) place: String,
    pub(crate) is_permit: bool,
    /// The callers that the clause applies to, or `None` for any caller.
    pub(crate) callers: Option<Vec<Name>>,
    pub(crate) capabilities: Selection,
    pub(crate) onward: Selection,
    pub(super) terms: Option<Terms>,
    pub(crate) written: Written,
}

/// The clause as the operator wrote it.
pub(crate) enum Written {
    /// A grant, with the text of its `when`.
    Grant(Option<String>),
    /// A Cedar policy's text, and its `@onward` annotation.
    Cedar(String, String),
}

/// The conditions of a policy.
pub(super) struct Terms {
    pub(super) policy: cedar_policy::Policy,
    /// The conditions in a form that needs no Cedar request, if they are simple enough.
    pub(super) shortcut: Option<Test>,
    /// Every key and string in the conditions' JSON form, which includes each attribute that they
    /// read.
    pub(super) words: HashSet<String>,
    /// The values that the conditions compare with.
    pub(super) constants: Vec<Value>,
    /// The arguments that the conditions compare with the start of a path.
    pub(super) path_prefixes: Vec<PathPrefix>,
    /// The `&&` operands that read only the origin, and whether they make up the whole condition.
    on_origin: Option<(PolicySet, bool)>,
}

/// Whether a clause applies to the calls in its scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Applies {
    Never,
    Perhaps,
    Always,
}

impl Clause {
    /// Whether the clause applies, judging only by the chain's origin.
    pub(crate) fn applies_for(&self, origin: &str) -> Applies {
        let Some(terms) = &self.terms else { return Applies::Always };
        match terms
            .on_origin
            .as_ref()
            .and_then(|(parts, is_all)| Some((holds_for(parts, origin)?, is_all)))
        {
            Some((false, _)) => Applies::Never,
            Some((true, true)) => Applies::Always,
            _ => Applies::Perhaps,
        }
    }

    /// Whether the condition names this origin. [`Clause::applies_for`] gives the same answer for
    /// all origins that it does not name.
    pub(crate) fn names_origin(&self, origin: &str) -> bool {
        self.terms
            .as_ref()
            .is_some_and(|terms| terms.on_origin.is_some() && terms.words.contains(origin))
    }

    pub(crate) fn annotated_onward(&self) -> &str {
        if let Written::Cedar(_, onward) = &self.written { onward } else { "" }
    }

    /// The text of its condition, or of the whole Cedar policy.
    pub(crate) fn condition(&self) -> Option<&str> {
        match &self.written {
            Written::Grant(when) => when.as_deref(),
            Written::Cedar(text, _) => self.is_conditional().then_some(text.as_str()),
        }
    }

    pub(crate) fn is_conditional(&self) -> bool {
        self.terms.is_some()
    }
}

impl Terms {
    /// Analyses the policy's conditions. `None` if it has only a scope.
    pub(super) fn of(policy: cedar_policy::Policy, place: &Place) -> Result<Option<Self>, Problem> {
        if !policy.has_non_scope_constraint() {
            return Ok(None);
        }
        let tree = policy.to_json().map_err(|error| diagnostics::at(&error, place))?;
        let conditions = tree.get("conditions").unwrap_or(&Value::Null);
        let (mut words, mut constants) = (HashSet::new(), Vec::new());
        collect_words(conditions, &mut words);
        collect_constants(conditions, &mut constants);
        let on_origin = words.contains("origin").then(|| on_origin(conditions)).flatten();
        let (shortcut, mut path_prefixes) = (Test::of(conditions), Vec::new());
        collect_path_prefixes(conditions, &mut path_prefixes);
        Ok(Some(Self { policy, shortcut, words, constants, path_prefixes, on_origin }))
    }
}

fn on_origin(conditions: &Value) -> Option<(PolicySet, bool)> {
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

fn holds_for(parts: &PolicySet, origin: &str) -> Option<bool> {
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

fn collect_words(tree: &Value, words: &mut HashSet<String>) {
    match tree {
        Value::String(word) => drop(words.insert(word.clone())),
        Value::Array(items) => items.iter().for_each(|item| collect_words(item, words)),
        Value::Object(members) => {
            words.extend(members.keys().cloned());
            members.values().for_each(|member| collect_words(member, words));
        }
        _ => {}
    }
}

fn collect_path_prefixes(tree: &Value, found: &mut Vec<PathPrefix>) {
    found.extend(tree.get("like").and_then(path_prefix));
    match tree {
        Value::Array(items) => items.iter().for_each(|item| collect_path_prefixes(item, found)),
        Value::Object(members) => members.values().for_each(|it| collect_path_prefixes(it, found)),
        _ => {}
    }
}

fn path_prefix(like: &Value) -> Option<PathPrefix> {
    let (mut keys, mut operand) = (Vec::new(), like.get("left")?);
    while let Some(access) = operand.get(".") {
        keys.insert(0, access.get("attr")?.as_str()?.to_owned());
        operand = access.get("left")?;
    }
    let keys = keys.strip_prefix(&["args".to_owned()])?.to_vec();
    let pieces = like.get("pattern")?.as_array()?;
    let (start, rest) = pieces.split_at(pieces.iter().position(|piece| piece == "Wildcard")?);
    let text = |pieces: &[Value]| -> String {
        pieces.iter().filter_map(|piece| piece.get("Literal")?.as_str()).collect()
    };
    PathPrefix::new(keys, text(start), &text(rest))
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
