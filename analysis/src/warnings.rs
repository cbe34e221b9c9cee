//! Warns of settings that are valid, but are probably not what the author meant.

use std::collections::{HashMap, HashSet};

use reachgate_core::catalog::{Effect, selects};
use reachgate_core::cedar::{Applicability, Clause};
use reachgate_core::rules::{By, Rule, RuleKind, Then, TrustedSource};
use reachgate_core::text::join_truncated;
use reachgate_core::yaml::{Node, OutputNode};
use regex_syntax::hir::Look;
use serde::Serialize;
use serde_json::json;

use super::PolicyFile;
use super::reach::{BitSet, Bound, GrantIndex};
use crate::like::constraint_for;
use crate::policy_file::list_values;
use crate::provenance::ArgumentKind;

/// One warning from `check`. `kind` is a stable name for programs to match on.
#[derive(Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub place: String,
    pub message: String,
}

fn warning(kind: &'static str, place: impl ToString, message: impl Into<String>) -> Warning {
    Warning { kind, place: place.to_string(), message: message.into() }
}

/// What the chains of all origins can use. It may overestimate, but never underestimates.
struct GrantUsage {
    /// The positions of the permits that some chain may use.
    live: HashSet<usize>,
    /// For each caller, the capabilities that chains still allow when they reach it.
    allowed: Vec<BitSet>,
    /// For each caller, the capabilities that its calls can lead to.
    max_reach: Vec<BitSet>,
    reached: BitSet,
}

/// What a check of the file's addresses, credentials and programs found, short of an error.
#[derive(Default)]
pub struct SettingsWarnings {
    /// The location and key of each value that could not be checked on this machine.
    pub unchecked: Vec<(String, String)>,
    pub rules_without_approvers: Vec<String>,
}

impl PolicyFile {
    /// Collects all warnings. `absent` has the place and key of each setting that names something
    /// which is not on this machine.
    pub(super) fn warnings(
        &self,
        index: &GrantIndex<'_>,
        settings: &SettingsWarnings,
    ) -> Vec<Warning> {
        let mut observing = None;
        if self.is_observing()
            && let Some(place) = self.document.root.key_location("mode")
        {
            observing = Some(warning(
                "observe-mode",
                place,
                "the mode is `observe`, so grants and rules refuse nothing. This report describes `mode: enforce`",
            ));
        }
        let unanswerable = settings.rules_without_approvers.iter().map(|rule| {
            let message =
                format!("`{rule}` holds calls for approval, but there are no `admin.operators` to approve them");
            warning("no-operators", self.policy.place_of_rule(rule).unwrap_or_default(), message)
        });
        let absent = settings.unchecked.iter().map(|(place, key)| {
            warning(
                "not-checked",
                place,
                format!("`{key}` was not checked, because it refers to something that is not on this machine"),
            )
        });
        let usage = self.compute_usage(index);
        let mut all: Vec<Warning> =
            observing.into_iter().chain(unanswerable).chain(absent).collect();
        all.extend(self.dead_grants(&usage));
        all.extend(self.wildcards_to_writes(index, &usage));
        for capability in self.policy.capabilities() {
            let params =
                self.declaration(capability.name()).and_then(|(node, _)| node.get("params"));
            if let Some(params) = params {
                check_patterns(params, &mut all);
            }
        }
        all.extend(self.budgets_by_task());
        all.extend(self.likes_for_constraints());
        all.extend(self.weak_provenance_rules());
        all.extend(self.uncovered_writes(index, &usage));
        let mut seen = HashSet::new();
        all.retain(|warning| seen.insert((warning.place.clone(), warning.message.clone())));
        all
    }

    fn compute_usage(&self, index: &GrantIndex<'_>) -> GrantUsage {
        let (policy, empty_sets) =
            (&self.enforced, vec![index.empty_set(); self.enforced.catalog.callers().count()]);
        let mut usage = GrantUsage {
            live: HashSet::new(),
            allowed: empty_sets.clone(),
            max_reach: empty_sets,
            reached: index.empty_set(),
        };
        for (origin, start) in
            policy.origins().filter_map(|origin| Some((origin, index.caller_index(origin)?)))
        {
            let (graph, mut callable) = (index.graph(origin, Bound::Upper), Vec::new());
            let flow = graph.propagate_allowed(start, index);
            for (caller, ((own, allowed), max_reach)) in
                flow.iter().zip(&mut usage.allowed).zip(&mut usage.max_reach).enumerate()
            {
                allowed.union_with(own);
                if let Some(own) = graph.max_reach(caller) {
                    max_reach.union_with(own);
                }
                callable.extend(graph.granted(caller).map(|granted| granted.intersection(own)));
            }
            for own in &callable {
                usage.reached.union_with(own);
            }
            for (position, clause) in policy.authorizer.clauses.iter().enumerate() {
                let capabilities = index.selection_set(&clause.capabilities);
                let is_used = || {
                    callers_of(clause, index, callable.len())
                        .iter()
                        .filter_map(|caller| callable.get(*caller))
                        .any(|own| own.intersects(&capabilities))
                };
                if !usage.live.contains(&position)
                    && is_used()
                    && clause.applies_for(origin) != Applicability::Never
                {
                    usage.live.insert(position);
                }
            }
        }
        usage
    }

    fn dead_grants<'a>(&'a self, usage: &'a GrantUsage) -> impl Iterator<Item = Warning> {
        let clauses = self.enforced.authorizer.clauses.iter().enumerate();
        clauses.filter(|(position, clause)| clause.is_permit && !usage.live.contains(position)).map(|(_, clause)| {
            warning("dead-grant", &clause.place, "dead grant: no chain can use it. Remove it, or add its capabilities to the `onward` of each earlier hop")
        })
    }

    fn wildcards_to_writes(&self, index: &GrantIndex<'_>, usage: &GrantUsage) -> Vec<Warning> {
        let (policy, mut cache) = (&self.enforced, HashMap::new());
        let writes: Vec<&str> = policy
            .capabilities()
            .iter()
            .filter(|c| c.effect == Effect::Write)
            .map(|c| c.name())
            .collect();
        let mut warnings = Vec::new();
        for (position, clause) in policy
            .authorizer
            .clauses
            .iter()
            .enumerate()
            .filter(|(position, _)| usage.live.contains(position))
        {
            let selectors: Vec<&str> = match self.items("grants").get(position) {
                Some(grant) => list_values(grant, "onward").collect(),
                None => clause.annotated_onward().split(',').map(str::trim).collect(),
            };
            let (wildcards, named): (Vec<&str>, Vec<&str>) =
                selectors.into_iter().partition(|selector| selector.contains('*'));
            let (mut covered, mut incoming, mut leads_to) =
                (index.empty_set(), index.empty_set(), index.empty_set());
            for wildcard in wildcards {
                covered.union_with(cache.entry(wildcard).or_insert_with(|| {
                    index.to_set(writes.iter().copied().filter(|name| selects(wildcard, name)))
                }));
            }
            if covered.is_empty() {
                continue;
            }
            for caller in callers_of(clause, index, usage.allowed.len()) {
                if let Some(own) = usage.allowed.get(caller) {
                    incoming.union_with(own);
                }
            }
            let mut callees: Vec<&str> = index
                .capabilities(
                    index.selection_set(&clause.capabilities).intersection(&incoming).members(),
                )
                .iter()
                .map(|c| c.agent())
                .collect();
            callees.dedup();
            for own in
                callees.iter().filter_map(|callee| usage.max_reach.get(index.caller_index(callee)?))
            {
                leads_to.union_with(own);
            }
            let reached = index.capabilities(
                covered
                    .intersection(&incoming)
                    .intersection(&leads_to)
                    .difference(&index.to_set(named))
                    .members(),
            );
            if !reached.is_empty() {
                let names =
                    join_truncated(&reached.iter().map(|c| c.name()).collect::<Vec<_>>(), 3);
                let message = format!(
                    "a wildcard in `onward` reaches a write: {names}. List the writes by name, so that one added later is not allowed by accident"
                );
                warnings.push(warning("wildcard-onward", &clause.place, message));
            }
        }
        warnings
    }

    fn budgets_by_task(&self) -> impl Iterator<Item = Warning> {
        let budgets = || {
            self.policy.rules.iter().filter(|rule| {
                matches!(rule.kind, RuleKind::Budget(_)) && !matches!(rule.then, Then::Log)
            })
        };
        let is_by_task = |rule: &Rule| rule.by.iter().any(|by| matches!(by, By::Task));
        let has_another = move |capability: &str| {
            budgets().any(|other| !is_by_task(other) && other.calls.contains(capability))
        };
        budgets().filter(move |rule| is_by_task(rule) && !rule.calls.iter().all(|name| has_another(name))).map(|rule| {
            let message = format!("the budget `{}` is keyed by `task`, so an origin can reset it by starting a new task. Add a budget keyed by `subject` or `origin`", rule.name);
            warning("budget-by-task", self.policy.place_of_rule(&rule.name).unwrap_or_default(), message)
        })
    }

    fn likes_for_constraints(&self) -> Vec<Warning> {
        let mut warnings = Vec::new();
        for clause in self.policy.authorizer.clauses.iter().filter(|clause| clause.is_permit) {
            for (path, pattern) in clause.like_patterns() {
                let is_constrained = clause.constraints.iter().any(|it| it.path.as_str() == path);
                if let Some(constraint) = constraint_for(pattern).filter(|_| !is_constrained) {
                    let args = OutputNode::literal(&json!({path: constraint})).to_flow();
                    let message = format!(
                        "`like \"{pattern}\"` only compares text, and a server may read such a text as something \
                         else. Give the grant `args: {args}` instead"
                    );
                    warnings.push(warning("like-for-constraint", &clause.place, message));
                }
            }
        }
        warnings
    }

    /// Warns of `provenance` rules that trust what an attacker may be able to write.
    fn weak_provenance_rules(&self) -> Vec<Warning> {
        let (policy, mut warnings) = (&self.policy, Vec::new());
        for (rule, provenance) in policy.provenance_rules() {
            let (name, place) =
                (&rule.name, self.policy.place_of_rule(&rule.name).unwrap_or_default());
            let calls_directly = |origin: &&str| {
                rule.calls.iter().any(|it| policy.authorizer.could_admit(origin, it))
            };
            for source in &provenance.from {
                match (source, policy.origins().find(calls_directly)) {
                    (TrustedSource::Reply { mentions, .. }, _) if !mentions.is_empty() => {
                        let message = format!(
                            "`{name}` trusts `mentions`, so whoever can write that text can choose the value. Use \
                             `fields` if the reply has the value as a field of its own"
                        );
                        warnings.push(warning("trusted-mentions", &place, message));
                    }
                    (TrustedSource::Reply { fields, .. }, _)
                        if let Some(field) = fields.iter().find(|it| {
                            ArgumentKind::from_name(it.keys()) == Some(ArgumentKind::Prose)
                        }) =>
                    {
                        let message = format!(
                            "`{name}` trusts `{field}`, which looks like free text. Whoever writes it can make it exactly the value that they want"
                        );
                        warnings.push(warning("trusted-mentions", &place, message));
                    }
                    (TrustedSource::Request(paths), Some(origin)) if paths.is_empty() => {
                        let message = format!(
                            "`{name}` never stops a call that `{origin}` makes itself, because an origin's arguments \
                             are the request. If a model drives `{origin}`, name the arguments that hold the end \
                             user's words, as in `{{request: [text]}}`"
                        );
                        warnings.push(warning("origin-vouches", &place, message));
                    }
                    _ => {}
                }
            }
        }
        warnings
    }

    /// Warns of writes that no assertion covers, once for each agent.
    fn uncovered_writes(&self, index: &GrantIndex<'_>, usage: &GrantUsage) -> Vec<Warning> {
        let covered = index.to_set(
            self.policy
                .assertions()
                .iter()
                .flat_map(|assertion| &assertion.reach)
                .map(|c| c.name()),
        );
        let mut writes = index.capabilities(index.full_set().difference(&covered).members());
        writes.retain(|capability| capability.effect == Effect::Write);
        let reached = index.names(&usage.reached).into_iter().collect::<HashSet<_>>();
        let warn_for_agent = |writes: &[&std::sync::Arc<reachgate_core::catalog::Capability>]| {
            let mut names: Vec<&str> = writes.iter().map(|capability| capability.name()).collect();
            names.sort_by_key(|name| !reached.contains(*name));
            let message = format!(
                "no assertion covers {}: {}. Say in `assert_never` which origins must not reach it, or set `effect: read` if it changes nothing",
                if names.len() == 1 { "this write" } else { "these writes" },
                join_truncated(&names, 5)
            );
            Some(warning("uncovered-write", self.place_of_capability(names.first()?)?, message))
        };
        writes.chunk_by(|one, other| one.agent == other.agent).filter_map(warn_for_agent).collect()
    }
}

fn callers_of(clause: &Clause, index: &GrantIndex<'_>, count: usize) -> Vec<usize> {
    clause.callers.as_ref().map_or_else(
        || (0..count).collect(),
        |callers| callers.iter().filter_map(|caller| index.caller_index(caller)).collect(),
    )
}

fn check_patterns(schemas: &Node, warnings: &mut Vec<Warning>) {
    for (_, schema) in schemas.entries().unwrap_or_default() {
        check_schema_patterns(schema, warnings);
    }
}

/// Warns of unanchored patterns in one schema. It skips `not`, where a pattern that matches
/// anywhere is the stricter one.
fn check_schema_patterns(schema: &Node, warnings: &mut Vec<Warning>) {
    for (key, value) in schema.entries().unwrap_or_default() {
        match key.name.as_str() {
            "properties" | "patternProperties" => check_patterns(value, warnings),
            "items"
            | "prefixItems"
            | "additionalProperties"
            | "propertyNames"
            | "anyOf"
            | "oneOf"
            | "allOf" => {
                for schema in value.items() {
                    check_schema_patterns(schema, warnings);
                }
            }
            "pattern" => {
                let Some((pattern, tree)) = value
                    .text()
                    .ok()
                    .and_then(|text| Some((text, regex_syntax::parse(text).ok()?)))
                else {
                    continue;
                };
                let properties = tree.properties();
                if !properties.look_set_prefix().contains(Look::Start)
                    || !properties.look_set_suffix().contains(Look::End)
                {
                    let message = format!(
                        "the pattern `{pattern}` is unanchored, so any text that contains a match passes. Write `^(...)$`"
                    );
                    warnings.push(warning("unanchored-pattern", value.location(), message));
                }
            }
            _ => {}
        }
    }
}
