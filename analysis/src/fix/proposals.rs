//! Proposes changes that might close a breach, the smallest first. The caller must test each one.

use std::sync::{Arc, LazyLock};

use reachgate_core::catalog::{Capability, selects};
use reachgate_core::cedar::{Applicability, Clause, origin_condition, parenthesize};
use reachgate_core::policy::{Assertion, AssertionKind, Section};
use reachgate_core::rules::{By, RuleKind};
use reachgate_core::text::join_truncated;
use reachgate_core::yaml::Node;
use regex::Regex;
use serde_json::{Value, json};

use super::BenignCalls;
use crate::policy_file::{PolicyFile, list_values};
use crate::reach::{Bound, GrantIndex};
use crate::witness::Witness;

/// The cost of reviewing a condition. One name in a list costs 1.
const CONDITION_COST: usize = 8;
pub(super) const ITEM_COST: usize = 10;
/// Removing a call to stop a sequence or a total also removes its harmless uses.
const LAST_RESORT_COST: usize = 1000;
/// The window of a rule whose assertion has no `within`. `fuzz --worst-case` waits this long.
const DEFAULT_WINDOW: &str = "1d";

/// A candidate fix that has not been tested yet.
pub(super) struct Proposal {
    pub(super) summary: String,
    pub(super) section: Section,
    /// Each item's position in the section and its replacements, ordered by position.
    pub(super) changes: Vec<(usize, Vec<Value>)>,
    /// How hard the change is to review. Cheaper proposals are tried first.
    pub(super) cost: usize,
}

/// Generates the proposals for one breach.
pub(super) struct Proposer<'a> {
    pub(super) file: &'a PolicyFile,
    pub(super) index: &'a GrantIndex<'a>,
    pub(super) assertion: &'a Assertion,
    pub(super) witness: &'a Witness,
    pub(super) path: &'a [&'a Arc<Capability>],
    pub(super) benign: &'a BenignCalls,
}

impl<'a> Proposer<'a> {
    pub(super) fn proposals(&self) -> Vec<Proposal> {
        let Some(last) = self.path.len().checked_sub(1) else { return Vec::new() };
        let is_plain =
            matches!(self.assertion.kind, AssertionKind::Reach) && !self.assertion.has_condition();
        let goal = self.path.iter().skip(last).map(|capability| capability.name());
        let removed: Vec<&str> = if is_plain {
            self.assertion.reach.iter().map(|c| c.name()).collect()
        } else {
            goal.collect()
        };
        let mut all: Vec<Proposal> = (0..=last)
            .filter_map(|hop| {
                self.narrow_grants(hop, if hop == last { "allow" } else { "onward" }, &removed)
            })
            .collect();
        if !is_plain {
            for proposal in &mut all {
                proposal.cost += LAST_RESORT_COST;
            }
        }
        all.extend(self.add_condition(last));
        all.extend(self.tighten_rules());
        all.extend(self.add_rule());
        all.extend(self.add_constraints(last));
        all.extend(self.add_provenance_rules());
        all.sort_by_key(|proposal| proposal.cost);
        all
    }

    pub(super) fn caller(&self, hop: usize) -> &'a str {
        hop.checked_sub(1)
            .and_then(|before| self.path.get(before))
            .map_or(&self.witness.origin, |before| before.agent())
    }

    /// The grants that may admit the hop. `None` if a Cedar file may admit it too.
    pub(super) fn grants(&self, hop: usize) -> Option<Vec<(usize, &'a Node, &'a Clause)>> {
        let policy = &self.file.enforced.authorizer;
        let goal = self.path.last().filter(|_| hop + 1 < self.path.len());
        let permits = policy.permits(self.caller(hop), self.path.get(hop)?.name());
        let permits = permits.filter(|permit| {
            permit.applies_for(&self.witness.origin) != Applicability::Never
                && goal.is_none_or(|goal| permit.onward.contains(goal.name()))
        });
        let grant = |permit: &'a Arc<Clause>| {
            let position = policy.clauses.iter().position(|clause| Arc::ptr_eq(clause, permit))?;
            Some((position, self.file.items("grants").get(position)?, &**permit))
        };
        permits.map(grant).collect()
    }

    /// Proposes to take `removed` out of the `allow` or `onward` of a hop's grants, for its caller
    /// only.
    fn narrow_grants(&self, hop: usize, key: &str, removed: &[&str]) -> Option<Proposal> {
        let (caller, mut changes, mut cost, mut taken) =
            (self.caller(hop), Vec::new(), 0, Vec::new());
        for (position, node, clause) in self.grants(hop)? {
            let before: Vec<&str> = list_values(node, key).collect();
            let kept: Vec<String> = before
                .iter()
                .flat_map(|selector| {
                    self.expand_excluding(selector, removed, (key == "onward").then_some(clause))
                })
                .collect();
            taken.extend(
                removed
                    .iter()
                    .filter(|name| {
                        before.iter().any(|selector| selects(selector, name))
                            && !taken.contains(*name)
                    })
                    .copied()
                    .collect::<Vec<_>>(),
            );
            let others: Vec<&str> = clause
                .callers
                .iter()
                .flatten()
                .map(|name| &**name)
                .filter(|name| *name != caller)
                .collect();
            cost += ITEM_COST * (1 + usize::from(!others.is_empty()))
                + kept.iter().filter(|name| !before.contains(&name.as_str())).count();
            let mut items = Vec::from_iter(
                (!others.is_empty())
                    .then(|| with_key(node.to_json(), "from", scalar_or_list(&others))),
            );
            if !kept.is_empty() || key == "onward" {
                items.push(with_key(
                    with_key(node.to_json(), "from", caller.into()),
                    key,
                    scalar_or_list(&kept),
                ));
            }
            changes.push((position, items));
        }
        // A change after the first hop also affects origins that the assertion does not name.
        let is_shared = hop > 0
            && self
                .file
                .enforced
                .origins()
                .any(|origin| !self.assertion.origins.iter().any(|named| named == origin));
        let summary =
            format!("Take {} out of the `{key}` of `{caller}`", join_truncated(&taken, 3));
        Some(Proposal {
            summary,
            section: Section::Grants,
            changes,
            cost: cost + usize::from(is_shared) * LAST_RESORT_COST / 2,
        })
    }

    /// Returns what `selector` selects, less `removed`. A wildcard that matches a removed name is
    /// expanded, and in an `onward` only to capabilities that the callees can lead to.
    pub(super) fn expand_excluding(
        &self,
        selector: &str,
        removed: &[&str],
        onward_of: Option<&Clause>,
    ) -> Vec<String> {
        if removed.iter().all(|name| !selects(selector, name)) {
            return vec![selector.to_owned()];
        }
        let policy = &self.file.enforced;
        let mut used =
            if onward_of.is_some() { self.index.empty_set() } else { self.index.full_set() };
        let mut callees: Vec<usize> = onward_of
            .into_iter()
            .flat_map(|clause| clause.capabilities.iter())
            .filter_map(|name| self.index.caller_index(name.split('/').next()?))
            .collect();
        callees.sort_unstable();
        callees.dedup();
        for graph in policy.origins().map(|origin| self.index.graph(origin, Bound::Upper)) {
            for max_reach in callees.iter().filter_map(|callee| graph.max_reach(*callee)) {
                used.union_with(max_reach);
            }
        }
        let mut kept = self.index.names(&used);
        kept.retain(|name| selects(selector, name) && !removed.contains(&name.as_str()));
        kept.iter().map(|name| name.replace("${", "$${")).collect()
    }

    /// Proposes to add a condition to the last hop's grants.
    fn add_condition(&self, last: usize) -> Option<Proposal> {
        let when = self.assertion_condition();
        if !matches!(self.assertion.kind, AssertionKind::Reach)
            || when.is_some_and(|when| when.contains("approved"))
        {
            return None;
        }
        let goal = self.path.last()?.name();
        let mut parts: Vec<String> = Vec::new();
        if last > 0 || when.is_none() {
            parts.extend(self.origin_condition());
        }
        parts.extend(when.map(parenthesize));
        let guard = match (parts.as_slice(), when) {
            ([], _) => return None,
            ([origin], None) if origin.contains(" == ") => origin.replace(" == ", " != "),
            ([_], Some(when)) => negate(when),
            ([origin, _], Some(when)) if origin.contains(" == ") && when.starts_with('!') => {
                format!("({} || {})", origin.replace(" == ", " != "), negate(when))
            }
            (parts, _) => format!("!({})", parts.join(" && ")),
        };
        let (mut changes, mut cost) = (Vec::new(), 0);
        for (position, node, clause) in self.grants(last)? {
            let rest: Vec<String> = list_values(node, "allow")
                .flat_map(|selector| self.expand_excluding(selector, &[goal], None))
                .collect();
            let combined = node
                .get("when")
                .and_then(|own| own.text().ok())
                .map(|own| format!("{} && {guard}", parenthesize(own)));
            let guarded = with_key(
                with_key(node.to_json(), "allow", goal.into()),
                "when",
                combined.unwrap_or_else(|| guard.clone()).into(),
            );
            let unguarded = (clause.capabilities.len() > 1)
                .then(|| with_key(node.to_json(), "allow", scalar_or_list(&rest)));
            cost += CONDITION_COST + ITEM_COST * (1 + unguarded.iter().len()) + rest.len();
            changes.push((position, unguarded.into_iter().chain([guarded]).collect()));
        }
        let summary = format!("Add a condition to the grant of {goal} to `{}`", self.caller(last));
        Some(Proposal { summary, section: Section::Grants, changes, cost })
    }

    /// Proposes to tighten each rule that covers the last call: one key at a time, then all
    /// together.
    fn tighten_rules(&self) -> Vec<Proposal> {
        let mut proposals = Vec::new();
        for (position, (rule, node)) in
            self.file.enforced.rules.iter().zip(self.file.items("rules")).enumerate()
        {
            let window = match (&rule.kind, &self.assertion.kind) {
                _ if self.path.last().is_none_or(|goal| !rule.calls.contains(goal.name())) => {
                    continue;
                }
                (RuleKind::Budget(_), AssertionKind::Total { sum: Some(_), .. })
                | (RuleKind::Rate(_), AssertionKind::Total { sum: None, .. }) => "per",
                (RuleKind::Conflict(_) | RuleKind::NotAfter(_), AssertionKind::Sequence(_)) => {
                    "within"
                }
                _ => continue,
            };
            let mut keys = vec![(window, self.window())];
            keys.extend(self.limit().map(|limit| ("limit", limit)));
            if rule.by.iter().any(|by| !matches!(by, By::Origin | By::Subject)) {
                keys.push(("by", self.rule_keys().into()));
            }
            let choices = keys.iter().map(std::slice::from_ref).chain([keys.as_slice()]);
            proposals.extend(choices.map(|keys| Proposal {
                summary: format!(
                        "Change {} of the rule `{}`",
                        keys.iter()
                            .map(|(key, _)| format!("`{key}`"))
                            .collect::<Vec<_>>()
                            .join(" and "),
                        rule.name
                    ),
                section: Section::Rules,
                changes: vec![(
                    position,
                    vec![keys.iter().fold(node.to_json(), |rule, (key, value)| {
                        with_key(rule, key, value.clone())
                    })],
                )],
                cost: ITEM_COST + keys.len(),
            }));
        }
        proposals
    }

    /// Proposes a new rule that enforces the assertion.
    fn add_rule(&self) -> Option<Proposal> {
        let node = self.assertion_node()?;
        let mut when = self.assertion_condition().map(str::to_owned);
        let rule = match &self.assertion.kind {
            AssertionKind::Reach => {
                when = Some(
                    when.filter(|when| when.contains("context.approved"))?
                        .replace("!context.approved", "true")
                        .replace("context.approved", "false"),
                );
                when = when
                    .map(|when| when.replace(" && true", "").replace("true && ", ""))
                    .filter(|when| when != "true");
                json!({"kind": "approval", "calls": node.get("reach")?.to_json()})
            }
            AssertionKind::Sequence(_) => {
                let [.., after, calls] = node.get("sequence")?.items() else { return None };
                json!({"kind": "not_after", "calls": calls.to_json(), "after": after.to_json(), "within": self.window(), "by": self.rule_keys()})
            }
            AssertionKind::Total { sum, .. } => {
                let total = node.get("total")?;
                let (kind, calls) =
                    (if sum.is_some() { "budget" } else { "rate" }, total.get("calls")?.to_json());
                let rule = json!({"kind": kind, "calls": calls, "sum": 0, "limit": self.limit()?, "per": self.window(), "by": self.rule_keys()});
                with_key(rule, "sum", total.get("sum").map_or(Value::Null, Node::to_json))
            }
            AssertionKind::Says(_) | AssertionKind::CrossUser | AssertionKind::Flow(_) => {
                return None;
            }
        };
        self.propose_rule(rule, when)
    }

    /// Proposes to add `rule` under a name of its own, for the assertion's origins and on the condition `when`.
    pub(super) fn propose_rule(&self, rule: Value, when: Option<String>) -> Option<Proposal> {
        let name = (1..)
            .map(|number| {
                format!(
                    "stop {}{}",
                    self.assertion.name,
                    if number == 1 { String::new() } else { format!(" {number}") }
                )
            })
            .find(|name| self.file.policy.place_of_rule(name).is_none())?;
        let when = match (self.origin_condition(), when) {
            (Some(origins), Some(when)) => Some(format!("{origins} && {}", parenthesize(&when))),
            (origins, when) => origins.or(when),
        };
        let summary = format!("Add a rule of the kind `{}`", rule.get("kind")?.as_str()?);
        let named = [("name".to_owned(), name.into())]
            .into_iter()
            .chain(rule.as_object()?.clone())
            .collect();
        let changes =
            vec![(self.file.enforced.rules.len(), vec![with_key(named, "when", when.into())])];
        Some(Proposal { summary, section: Section::Rules, changes, cost: 3 * ITEM_COST })
    }

    pub(super) fn assertion_node(&self) -> Option<&'a Node> {
        let position = self
            .file
            .enforced
            .assertions()
            .iter()
            .position(|known| known.name == self.assertion.name)?;
        self.file.items("assert_never").get(position)
    }

    pub(super) fn assertion_condition(&self) -> Option<&'a str> {
        Some(self.assertion_node()?.get("when")?.text().ok()?.trim())
    }

    /// A condition that matches the assertion's origins. `None` if it names every origin.
    fn origin_condition(&self) -> Option<String> {
        let named = &self.assertion.origins;
        (named.len() < self.file.enforced.origins().count())
            .then(|| origin_condition(named.iter().map(String::as_str)))
    }

    fn window(&self) -> Value {
        self.assertion_node()
            .and_then(|node| node.get("within"))
            .map_or(DEFAULT_WINDOW.into(), Node::to_json)
    }

    fn limit(&self) -> Option<Value> {
        Some(self.assertion_node()?.get("total")?.get("above")?.to_json())
    }

    fn rule_keys(&self) -> Vec<Value> {
        let identity = ["origin"]
            .into_iter()
            .chain(self.witness.user.subject.as_ref().map(|_| "subject"))
            .map(Value::from);
        let same = self
            .assertion_node()
            .and_then(|node| node.get("same"))
            .into_iter()
            .flat_map(Node::items);
        identity.chain(same.map(Node::to_json)).collect()
    }
}

/// The opposite of a Cedar condition, without a double negation.
fn negate(condition: &str) -> String {
    static QUOTED: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#""(\\.|[^"\\])*"|//.*"#).ok());
    let code = QUOTED.as_ref().map_or(condition.into(), |it| it.replace_all(condition, "x"));
    // What is left outside all brackets shows whether `!` applies to the whole condition.
    let mut depth = 0;
    let outside: String = code
        .chars()
        .filter(|character| {
            depth += i32::from("([{".contains(*character)) - i32::from(")]}".contains(*character));
            depth == 0
        })
        .collect();
    let inner = condition
        .strip_prefix('!')
        .map(str::trim_start)
        .filter(|_| !condition.contains("//") || !condition.contains('\n'));
    match (inner, outside.replace(' ', "").as_str()) {
        (Some(inner), "!)")
            if let Some(bare) = inner.strip_prefix('(').and_then(|it| it.strip_suffix(')')) =>
        {
            if bare.contains("||") || bare.contains("if ") { inner } else { bare }.to_owned()
        }
        (Some(inner), _) if !outside.contains([' ', '&', '|', '=', '<', '>']) => inner.to_owned(),
        (None, _)
            if code.matches(['!', '&', '|', '(']).count() == 1
                && !code.contains("if ")
                && condition.matches("!=").count() == 1
                && code.contains("!=") =>
        {
            condition.replace("!=", "==")
        }
        _ => format!("!{}", parenthesize(condition)),
    }
}

/// Sets `key` in an object, or removes it if `value` is null.
pub(super) fn with_key(mut item: Value, key: &str, value: Value) -> Value {
    if let Some(members) = item.as_object_mut() {
        match value {
            Value::Null => members.shift_remove(key),
            value => members.insert(key.to_owned(), value),
        };
    }
    item
}

pub(super) fn scalar_or_list<S: AsRef<str>>(names: &[S]) -> Value {
    match names {
        [] => Value::Null,
        [only] => only.as_ref().into(),
        several => several.iter().map(AsRef::as_ref).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::negate;

    #[test]
    fn a_negated_condition_has_no_double_negation_and_keeps_its_meaning() {
        for (condition, negated) in [
            (r#"!(context.args.path like "/docs/)*")"#, r#"context.args.path like "/docs/)*""#),
            ("!context.args.dry", "context.args.dry"),
            ("!(a || b)", "(a || b)"),
            ("!(a) && (b)", "!(!(a) && (b))"),
            ("!a == b", "!(!a == b)"),
            ("a > 1", "!(a > 1)"),
        ] {
            assert_eq!(negate(condition), negated);
        }
    }
}
