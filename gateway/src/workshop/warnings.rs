//! What is allowed in a file, and likely not what its writer meant.

use std::collections::{HashMap, HashSet};

use regex_syntax::hir::Look;
use serde::Serialize;

use super::reach::{Bits, Bound, Map};
use super::{PolicyFile, listed, some_of};
use crate::config::{Config, Effect, selects};
use crate::policy::{Applies, Clause};
use crate::rules::{By, Kind, Rule, Then};
use crate::yaml::Node;

#[derive(Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub place: String,
    pub message: String,
}

fn warning(kind: &'static str, place: impl ToString, message: impl Into<String>) -> Warning {
    Warning { kind, place: place.to_string(), message: message.into() }
}

/// Over all origins, and never less than is true.
struct Use {
    /// The positions of the permits that some chain may use.
    live: HashSet<usize>,
    /// By caller: what chains allow when they get there, and what it can lead to.
    allowed: Vec<Bits>,
    potential: Vec<Bits>,
    reached: Bits,
}

impl PolicyFile {
    /// `absent` are the places and keys of what the deployment has and this machine has not.
    pub(super) fn warnings(
        &self,
        map: &Map<'_>,
        deployed: &Config,
        absent: &[(String, String)],
    ) -> Vec<Warning> {
        let observing = self.root.place_of("mode").filter(|_| self.is_observing()).map(|place| {
            warning(
                "observe-mode",
                place,
                "the mode is `observe`, so nothing is refused: all this is about `mode: enforce`",
            )
        });
        let unanswerable = deployed.unanswerable_rules().map(|rule| {
            let message =
                format!("`{rule}` holds calls, and there are no `admin.operators` to approve them");
            warning("no-operators", self.place_of_rule(rule).unwrap_or_default(), message)
        });
        let absent = absent.iter().map(|(place, key)| {
            warning(
                "not-checked",
                place,
                format!("what `{key}` names is not on this machine, so it was not checked"),
            )
        });
        let used = self.used(map);
        let mut all: Vec<Warning> =
            observing.into_iter().chain(unanswerable).chain(absent).collect();
        all.extend(self.dead_grants(&used));
        all.extend(self.wildcards_to_writes(map, &used));
        for capability in self.config.capabilities() {
            let params =
                self.declaration(capability.name()).and_then(|(node, _)| node.get("params"));
            params.into_iter().for_each(|params| unanchored_patterns(params, &mut all));
        }
        all.extend(self.budgets_by_task());
        all.extend(self.uncovered_writes(map, &used));
        let mut seen = HashSet::new();
        all.retain(|warning| seen.insert((warning.place.clone(), warning.message.clone())));
        all
    }

    fn used(&self, map: &Map<'_>) -> Use {
        let (config, nothing) =
            (&self.enforced, vec![map.nothing(); self.enforced.catalog.callers().count()]);
        let mut used = Use {
            live: HashSet::new(),
            allowed: nothing.clone(),
            potential: nothing,
            reached: map.nothing(),
        };
        for (origin, start) in
            config.origins().filter_map(|origin| Some((origin, map.caller(origin)?)))
        {
            let (graph, mut callable) = (map.graph(origin, Bound::Most), Vec::new());
            let flow = graph.flow(start, map);
            for (caller, ((own, allowed), potential)) in
                flow.iter().zip(&mut used.allowed).zip(&mut used.potential).enumerate()
            {
                allowed.add(own);
                graph.potential(caller).into_iter().for_each(|own| potential.add(own));
                callable.extend(graph.granted(caller).map(|granted| granted.and(own)));
            }
            callable.iter().for_each(|own| used.reached.add(own));
            for (position, clause) in config.policy.clauses.iter().enumerate() {
                let capabilities = map.selected(&clause.capabilities);
                let is_used = || {
                    callers_of(clause, map, callable.len())
                        .iter()
                        .filter_map(|caller| callable.get(*caller))
                        .any(|own| own.meets(&capabilities))
                };
                if !used.live.contains(&position)
                    && is_used()
                    && clause.applies_for(origin) != Applies::Never
                {
                    used.live.insert(position);
                }
            }
        }
        used
    }

    fn dead_grants<'a>(&'a self, used: &'a Use) -> impl Iterator<Item = Warning> {
        let clauses = self.enforced.policy.clauses.iter().enumerate();
        clauses.filter(|(position, clause)| clause.is_permit && !used.live.contains(position)).map(|(_, clause)| {
            warning("dead-grant", &clause.place, "dead grant: no chain can use it. Remove it, or put what it allows in the `onward` of each hop before it")
        })
    }

    fn wildcards_to_writes(&self, map: &Map<'_>, used: &Use) -> Vec<Warning> {
        let (config, mut known) = (&self.enforced, HashMap::new());
        let writes: Vec<&str> = config
            .capabilities()
            .iter()
            .filter(|c| c.effect == Effect::Write)
            .map(|c| c.name())
            .collect();
        let mut warnings = Vec::new();
        for (position, clause) in config
            .policy
            .clauses
            .iter()
            .enumerate()
            .filter(|(position, _)| used.live.contains(position))
        {
            let selectors: Vec<&str> = match self.items("grants").get(position) {
                Some(grant) => listed(grant, "onward").collect(),
                None => clause.annotated_onward().split(',').map(str::trim).collect(),
            };
            let (wildcards, named): (Vec<&str>, Vec<&str>) =
                selectors.into_iter().partition(|selector| selector.contains('*'));
            let (mut covered, mut comes, mut leads_to) =
                (map.nothing(), map.nothing(), map.nothing());
            for wildcard in wildcards {
                covered.add(known.entry(wildcard).or_insert_with(|| {
                    map.bits(writes.iter().copied().filter(|name| selects(wildcard, name)))
                }));
            }
            if covered.is_empty() {
                continue;
            }
            callers_of(clause, map, used.allowed.len())
                .iter()
                .filter_map(|caller| used.allowed.get(*caller))
                .for_each(|own| comes.add(own));
            let mut callees: Vec<&str> = map
                .capabilities(map.selected(&clause.capabilities).and(&comes).members())
                .iter()
                .map(|c| c.agent())
                .collect();
            callees.dedup();
            callees
                .iter()
                .filter_map(|callee| used.potential.get(map.caller(callee)?))
                .for_each(|own| leads_to.add(own));
            let reached = map.capabilities(
                covered.and(&comes).and(&leads_to).without(&map.bits(named)).members(),
            );
            if !reached.is_empty() {
                let names = some_of(&reached.iter().map(|c| c.name()).collect::<Vec<_>>(), 3);
                let message = format!(
                    "a wildcard in `onward` reaches a write: {names}. Name each, so that a new one is not reached unseen"
                );
                warnings.push(warning("wildcard-onward", &clause.place, message));
            }
        }
        warnings
    }

    fn budgets_by_task(&self) -> impl Iterator<Item = Warning> {
        let budgets = || {
            self.config.rules.iter().filter(|rule| {
                matches!(rule.kind, Kind::Budget(_)) && !matches!(rule.then, Then::Log)
            })
        };
        let is_by_task = |rule: &Rule| rule.by.iter().any(|by| matches!(by, By::Task));
        let has_another = move |capability: &str| {
            budgets().any(|other| !is_by_task(other) && other.calls.contains(capability))
        };
        budgets().filter(move |rule| is_by_task(rule) && !rule.calls.iter().all(|name| has_another(name))).map(|rule| {
            let message = format!("the budget `{}` is keyed by `task`, and an origin can start a new task at will. Add one by `subject` or `origin`", rule.name);
            warning("budget-by-task", self.place_of_rule(&rule.name).unwrap_or_default(), message)
        })
    }

    /// One warning for each agent.
    fn uncovered_writes(&self, map: &Map<'_>, used: &Use) -> Vec<Warning> {
        let covered = map.bits(
            self.config
                .assertions()
                .iter()
                .flat_map(|assertion| &assertion.reach)
                .map(|c| c.name()),
        );
        let mut writes = map.capabilities(map.everything().without(&covered).members());
        writes.retain(|capability| capability.effect == Effect::Write);
        let reached = map.names(&used.reached).into_iter().collect::<HashSet<_>>();
        let of_one_agent = |writes: &[&std::sync::Arc<crate::Capability>]| {
            let mut names: Vec<&str> = writes.iter().map(|capability| capability.name()).collect();
            names.sort_by_key(|name| !reached.contains(*name));
            let message = format!(
                "no assertion covers {}: {}. Say in `assert_never` who may not cause it, or give it `effect: read`",
                if names.len() == 1 { "this write" } else { "these writes" },
                some_of(&names, 5)
            );
            Some(warning("uncovered-write", self.place_of_capability(names.first()?)?, message))
        };
        writes.chunk_by(|one, other| one.agent == other.agent).filter_map(of_one_agent).collect()
    }
}

fn callers_of(clause: &Clause, map: &Map<'_>, count: usize) -> Vec<usize> {
    clause.callers.as_ref().map_or_else(
        || (0..count).collect(),
        |callers| callers.iter().filter_map(|caller| map.caller(caller)).collect(),
    )
}

fn unanchored_patterns(schemas: &Node, warnings: &mut Vec<Warning>) {
    for (_, schema) in schemas.entries().unwrap_or_default() {
        unanchored_pattern(schema, warnings);
    }
}

/// Under `not`, a pattern that matches anywhere is the stricter one.
fn unanchored_pattern(schema: &Node, warnings: &mut Vec<Warning>) {
    for (key, value) in schema.entries().unwrap_or_default() {
        match key.name.as_str() {
            "properties" | "patternProperties" => unanchored_patterns(value, warnings),
            "items"
            | "prefixItems"
            | "additionalProperties"
            | "propertyNames"
            | "anyOf"
            | "oneOf"
            | "allOf" => {
                value.items().iter().for_each(|schema| unanchored_pattern(schema, warnings));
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
                        "the pattern `{pattern}` is unanchored, so any text that holds a match passes. Write `^(...)$`"
                    );
                    warnings.push(warning("unanchored-pattern", value.place(), message));
                }
            }
            _ => {}
        }
    }
}
