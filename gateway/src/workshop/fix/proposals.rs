//! Proposes changes that might close a breach, the smallest first. The caller must test each one.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::config::{Assertion, Capability, Never, Section, selects};
use crate::policy::{Applies, Clause, enclosed, origin_among};
use crate::rules::{By, Kind};
use crate::workshop::reach::{Bound, Map};
use crate::workshop::way::Way;
use crate::workshop::{PolicyFile, listed, some_of};
use crate::yaml::Node;

/// The cost of reviewing a condition. One name in a list costs 1.
const WEIGHT_OF_A_CONDITION: usize = 8;
const WEIGHT_OF_AN_ITEM: usize = 10;
/// Removing a call to stop a sequence or a total also removes its harmless uses.
const WEIGHT_OF_A_LAST_RESORT: usize = 1000;
/// The window of a rule whose assertion has no `within`. `fuzz --worst-case` waits this long.
const USUAL_WINDOW: &str = "1d";

/// A candidate fix that has not been tested yet.
pub(super) struct Proposal {
    pub(super) summary: String,
    pub(super) section: Section,
    /// Each item's position in the section and its replacements, ordered by position.
    pub(super) changes: Vec<(usize, Vec<Value>)>,
    /// How hard the change is to review. Cheaper proposals are tried first.
    weight: usize,
}

/// Generates the proposals for one breach.
pub(super) struct Proposer<'a> {
    pub(super) file: &'a PolicyFile,
    pub(super) map: &'a Map<'a>,
    pub(super) assertion: &'a Assertion,
    pub(super) way: &'a Way,
    pub(super) path: &'a [&'a Arc<Capability>],
}

impl<'a> Proposer<'a> {
    pub(super) fn all(&self) -> Vec<Proposal> {
        let Some(last) = self.path.len().checked_sub(1) else { return Vec::new() };
        let is_plain =
            matches!(self.assertion.never, Never::Reach) && !self.assertion.has_condition();
        let goal = self.path.iter().skip(last).map(|capability| capability.name());
        let gone: Vec<&str> = if is_plain {
            self.assertion.reach.iter().map(|c| c.name()).collect()
        } else {
            goal.collect()
        };
        let mut all: Vec<Proposal> = (0..=last)
            .filter_map(|hop| self.narrow(hop, if hop == last { "allow" } else { "onward" }, &gone))
            .collect();
        if !is_plain {
            for proposal in &mut all {
                proposal.weight += WEIGHT_OF_A_LAST_RESORT;
            }
        }
        all.extend(self.guard(last));
        all.extend(self.tighten_rules());
        all.extend(self.new_rule());
        all.sort_by_key(|proposal| proposal.weight);
        all
    }

    fn caller(&self, hop: usize) -> &'a str {
        hop.checked_sub(1)
            .and_then(|before| self.path.get(before))
            .map_or(&self.way.origin, |before| before.agent())
    }

    /// The grants that may admit the hop. `None` if a Cedar file may admit it too.
    fn grants(&self, hop: usize) -> Option<Vec<(usize, &'a Node, &'a Clause)>> {
        let policy = &self.file.enforced.policy;
        let goal = self.path.last().filter(|_| hop + 1 < self.path.len());
        let permits = policy.permits(self.caller(hop), self.path.get(hop)?.name());
        let permits = permits.filter(|permit| {
            permit.applies_for(&self.way.origin) != Applies::Never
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
    fn narrow(&self, hop: usize, key: &str, gone: &[&str]) -> Option<Proposal> {
        let (caller, mut changes, mut weight, mut taken) =
            (self.caller(hop), Vec::new(), 0, Vec::new());
        for (position, node, clause) in self.grants(hop)? {
            let before: Vec<&str> = listed(node, key).collect();
            let kept: Vec<String> = before
                .iter()
                .flat_map(|selector| {
                    self.without(selector, gone, (key == "onward").then_some(clause))
                })
                .collect();
            taken.extend(
                gone.iter()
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
            weight += WEIGHT_OF_AN_ITEM * (1 + usize::from(!others.is_empty()))
                + kept.iter().filter(|name| !before.contains(&name.as_str())).count();
            let mut items = Vec::from_iter(
                (!others.is_empty()).then(|| with(node.to_json(), "from", one_or_all(&others))),
            );
            if !kept.is_empty() || key == "onward" {
                items.push(with(
                    with(node.to_json(), "from", caller.into()),
                    key,
                    one_or_all(&kept),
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
        let summary = format!("Take {} out of the `{key}` of `{caller}`", some_of(&taken, 3));
        Some(Proposal {
            summary,
            section: Section::Grants,
            changes,
            weight: weight + usize::from(is_shared) * WEIGHT_OF_A_LAST_RESORT / 2,
        })
    }

    /// Returns what `selector` selects, less `removed`. A wildcard that matches a removed name is
    /// expanded, and in an `onward` only to capabilities that the callees can lead to.
    fn without(&self, selector: &str, gone: &[&str], onward_of: Option<&Clause>) -> Vec<String> {
        if gone.iter().all(|name| !selects(selector, name)) {
            return vec![selector.to_owned()];
        }
        let config = &self.file.enforced;
        let mut used = if onward_of.is_some() { self.map.nothing() } else { self.map.everything() };
        let mut callees: Vec<usize> = onward_of
            .into_iter()
            .flat_map(|clause| clause.capabilities.iter())
            .filter_map(|name| self.map.caller(name.split('/').next()?))
            .collect();
        callees.sort_unstable();
        callees.dedup();
        for graph in config.origins().map(|origin| self.map.graph(origin, Bound::Most)) {
            for potential in callees.iter().filter_map(|callee| graph.potential(*callee)) {
                used.add(potential);
            }
        }
        let mut kept = self.map.names(&used);
        kept.retain(|name| selects(selector, name) && !gone.contains(&name.as_str()));
        kept.iter().map(|name| name.replace("${", "$${")).collect()
    }

    /// Proposes to add a condition to the last hop's grants.
    fn guard(&self, last: usize) -> Option<Proposal> {
        let when = self.when();
        if !matches!(self.assertion.never, Never::Reach)
            || when.is_some_and(|when| when.contains("approved"))
        {
            return None;
        }
        let goal = self.path.last()?.name();
        let mut parts: Vec<String> = Vec::new();
        if last > 0 || when.is_none() {
            parts.extend(self.origins());
        }
        parts.extend(when.map(enclosed));
        let guard = match (parts.as_slice(), when) {
            ([], _) => return None,
            ([origin], None) if origin.contains(" == ") => origin.replace(" == ", " != "),
            ([only], Some(_)) => format!("!{only}"),
            (parts, _) => format!("!({})", parts.join(" && ")),
        };
        let (mut changes, mut weight) = (Vec::new(), 0);
        for (position, node, clause) in self.grants(last)? {
            let rest: Vec<String> = listed(node, "allow")
                .flat_map(|selector| self.without(selector, &[goal], None))
                .collect();
            let both = node
                .get("when")
                .and_then(|own| own.text().ok())
                .map(|own| format!("{} && {guard}", enclosed(own)));
            let guarded = with(
                with(node.to_json(), "allow", goal.into()),
                "when",
                both.unwrap_or_else(|| guard.clone()).into(),
            );
            let unguarded = (clause.capabilities.len() > 1)
                .then(|| with(node.to_json(), "allow", one_or_all(&rest)));
            weight += WEIGHT_OF_A_CONDITION
                + WEIGHT_OF_AN_ITEM * (1 + unguarded.iter().len())
                + rest.len();
            changes.push((position, unguarded.into_iter().chain([guarded]).collect()));
        }
        let summary = format!("Add a condition to the grant of {goal} to `{}`", self.caller(last));
        Some(Proposal { summary, section: Section::Grants, changes, weight })
    }

    /// Proposes to tighten each rule that covers the last call: one key at a time, then all
    /// together.
    fn tighten_rules(&self) -> Vec<Proposal> {
        let mut proposals = Vec::new();
        for (position, (rule, node)) in
            self.file.enforced.rules.iter().zip(self.file.items("rules")).enumerate()
        {
            let window = match (&rule.kind, &self.assertion.never) {
                _ if self.path.last().is_none_or(|goal| !rule.calls.contains(goal.name())) => {
                    continue;
                }
                (Kind::Budget(_), Never::Total { sum: Some(_), .. })
                | (Kind::Rate(_), Never::Total { sum: None, .. }) => "per",
                (Kind::Conflict(_) | Kind::NotAfter(_), Never::Sequence(_)) => "within",
                _ => continue,
            };
            let mut keys = vec![(window, self.window())];
            keys.extend(self.limit().map(|limit| ("limit", limit)));
            if rule.by.iter().any(|by| !matches!(by, By::Origin | By::Subject)) {
                keys.push(("by", self.by().into()));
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
                    vec![
                        keys.iter().fold(node.to_json(), |rule, (key, value)| {
                            with(rule, key, value.clone())
                        }),
                    ],
                )],
                weight: WEIGHT_OF_AN_ITEM + keys.len(),
            }));
        }
        proposals
    }

    /// Proposes a new rule that enforces the assertion.
    fn new_rule(&self) -> Option<Proposal> {
        let node = self.node()?;
        let mut when = self.when().map(str::to_owned);
        let rule = match &self.assertion.never {
            Never::Reach => {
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
            Never::Sequence(_) => {
                let [.., after, calls] = node.get("sequence")?.items() else { return None };
                json!({"kind": "not_after", "calls": calls.to_json(), "after": after.to_json(), "within": self.window(), "by": self.by()})
            }
            Never::Total { sum, .. } => {
                let total = node.get("total")?;
                let (kind, calls) =
                    (if sum.is_some() { "budget" } else { "rate" }, total.get("calls")?.to_json());
                let rule = json!({"kind": kind, "calls": calls, "sum": 0, "limit": self.limit()?, "per": self.window(), "by": self.by()});
                with(rule, "sum", total.get("sum").map_or(Value::Null, Node::to_json))
            }
            Never::Says(_) => return None,
        };
        let name = (1..)
            .map(|number| {
                format!(
                    "stop {}{}",
                    self.assertion.name,
                    if number == 1 { String::new() } else { format!(" {number}") }
                )
            })
            .find(|name| self.file.place_of_rule(name).is_none())?;
        let when = match (self.origins(), when) {
            (Some(origins), Some(when)) => Some(format!("{origins} && {}", enclosed(&when))),
            (origins, when) => origins.or(when),
        };
        let summary = format!("Add a rule of the kind `{}`", rule.get("kind")?.as_str()?);
        let named = [("name".to_owned(), name.into())]
            .into_iter()
            .chain(rule.as_object()?.clone())
            .collect();
        let changes =
            vec![(self.file.enforced.rules.len(), vec![with(named, "when", when.into())])];
        Some(Proposal { summary, section: Section::Rules, changes, weight: 3 * WEIGHT_OF_AN_ITEM })
    }

    fn node(&self) -> Option<&'a Node> {
        let position = self
            .file
            .enforced
            .assertions()
            .iter()
            .position(|known| known.name == self.assertion.name)?;
        self.file.items("assert_never").get(position)
    }

    fn when(&self) -> Option<&'a str> {
        Some(self.node()?.get("when")?.text().ok()?.trim())
    }

    /// A condition that matches the assertion's origins. `None` if it names every origin.
    fn origins(&self) -> Option<String> {
        let named = &self.assertion.origins;
        (named.len() < self.file.enforced.origins().count())
            .then(|| origin_among(named.iter().map(String::as_str)))
    }

    fn window(&self) -> Value {
        self.node().and_then(|node| node.get("within")).map_or(USUAL_WINDOW.into(), Node::to_json)
    }

    fn limit(&self) -> Option<Value> {
        Some(self.node()?.get("total")?.get("above")?.to_json())
    }

    fn by(&self) -> Vec<Value> {
        let who = ["origin"]
            .into_iter()
            .chain(self.way.user.subject.as_ref().map(|_| "subject"))
            .map(Value::from);
        let same = self.node().and_then(|node| node.get("same")).into_iter().flat_map(Node::items);
        who.chain(same.map(Node::to_json)).collect()
    }
}

/// Sets `key` in an object, or removes it if `value` is null.
fn with(mut item: Value, key: &str, value: Value) -> Value {
    if let Some(members) = item.as_object_mut() {
        match value {
            Value::Null => members.shift_remove(key),
            value => members.insert(key.to_owned(), value),
        };
    }
    item
}

fn one_or_all<S: AsRef<str>>(names: &[S]) -> Value {
    match names {
        [] => Value::Null,
        [only] => only.as_ref().into(),
        several => several.iter().map(AsRef::as_ref).collect(),
    }
}
