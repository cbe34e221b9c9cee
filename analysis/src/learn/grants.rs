//! Writes the grants that the observed calls need: one for each caller and capability, split by
//! origin when arguments are pinned.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use reachgate_core::catalog::Capability;
use reachgate_core::cedar::{Applicability, Clause, origin_condition, parenthesize};
use reachgate_core::id::Name;
use reachgate_core::text::join_truncated;
use reachgate_core::yaml::{Node, OutputNode};
use serde_json::{Value, json};

use super::COMMENT_PREFIX;
use super::observations::{MAX_TASKS, Observations, Usage};
use super::pins::Pins;
use crate::policy_file::PolicyFile;

/// The observed calls that justify one grant.
#[derive(Clone)]
pub struct GrantEvidence {
    pub caller: String,
    pub capability: String,
    pub origins: Vec<String>,
    pub calls: usize,
    /// The number of tasks, followed by `+` if counting stopped at the limit.
    pub tasks: String,
}

/// The `args` of some of the operator's grants, and their `when`s, which are none if one has no `when`.
type Written = (Option<Value>, Vec<String>);

/// One caller's calls of one capability, for some origins.
struct GrantGroup<'a> {
    caller: &'a Name,
    capability: &'a Capability,
    usages: Vec<(&'a Name, &'a Usage)>,
    pins: Pins,
    /// Whether the grant must name its origins, because another origin could otherwise use it.
    names_origins: bool,
}

/// Builds the grants. `file` has the learnt capabilities and parameters, but still the old grants.
pub(super) fn build(
    observations: &Observations,
    file: &PolicyFile,
    pins_arguments: bool,
) -> Vec<(GrantEvidence, OutputNode)> {
    let (mut reached, mut visited) =
        (HashMap::<&str, HashSet<&Name>>::new(), HashMap::<&str, HashSet<&Name>>::new());
    for ((_, capability), origins) in &observations.edges {
        reached.entry(capability).or_default().extend(origins.keys());
        visited
            .entry(capability.split('/').next().unwrap_or(""))
            .or_default()
            .extend(origins.keys());
    }
    let mut grants = Vec::new();
    for caller in file.policy.catalog.callers() {
        for capability in file.policy.capabilities() {
            let Some((origins, all)) = observations
                .edges
                .get(&(caller.clone(), capability.name.clone()))
                .zip(observations.arguments.get(&capability.name))
            else {
                continue;
            };
            // These origins reach the caller, and have the capability in their `onward`.
            let eligible = visited.get(&**caller).into_iter().flatten().filter(|origin| {
                reached.get(capability.name()).is_some_and(|those| those.contains(**origin))
            });
            let eligible: Vec<&Name> = eligible.copied().collect();
            let mut groups: BTreeMap<(Vec<String>, Option<Vec<&Name>>), GrantGroup<'_>> =
                BTreeMap::new();
            for (origin, usage) in origins {
                let pins = if pins_arguments {
                    Pins::build(capability, &usage.arguments, all)
                } else {
                    Pins::default()
                };
                let key = (
                    pins.conditions.clone(),
                    (!pins.conditions.is_empty()).then(|| usage.onward.iter().collect()),
                );
                groups
                    .entry(key)
                    .or_insert(GrantGroup {
                        caller,
                        capability,
                        usages: Vec::new(),
                        pins,
                        names_origins: false,
                    })
                    .usages
                    .push((origin, usage));
            }
            let mut groups: Vec<GrantGroup<'_>> = groups.into_values().collect();
            groups.sort_by_key(|group| group.usages.first().map(|(origin, _)| *origin));
            for mut group in groups {
                group.names_origins =
                    eligible.iter().any(|origin| group.usages.iter().all(|(own, _)| own != origin));
                grants.extend(group.grants(file));
            }
        }
    }
    grants
}

impl GrantGroup<'_> {
    /// Builds one grant, and another for each part of `onward` that the operator allowed on
    /// different conditions.
    fn grants(&self, file: &PolicyFile) -> Vec<(GrantEvidence, OutputNode)> {
        let policy = &file.policy.authorizer;
        let permits: Vec<_> = policy.permits(self.caller, self.capability.name()).collect();
        let mut parts = vec![(self.written_conditions(&permits, file), Vec::new())];
        for name in file.policy.capabilities().iter().map(|c| c.name()) {
            if self.usages.iter().all(|(_, usage)| !usage.onward.contains(name)) {
                continue;
            }
            let leading: Vec<_> =
                permits.iter().copied().filter(|permit| permit.onward.contains(name)).collect();
            let conditions =
                self.written_conditions(if leading.is_empty() { &permits } else { &leading }, file);
            match parts.iter_mut().find(|(known, _)| *known == conditions) {
                Some((_, onward)) => onward.push(name),
                None => parts.push((conditions, vec![name])),
            }
        }
        let mut grants = Vec::new();
        for (written, onward) in parts {
            grants.extend(
                written
                    .iter()
                    .flatten()
                    .map(|(args, whens)| self.grant(args.as_ref(), whens, &onward)),
            );
        }
        grants
    }

    /// Builds a grant that requires one of `conditions` to hold, if there are any.
    fn grant(
        &self,
        args: Option<&Value>,
        conditions: &[String],
        onward: &[&str],
    ) -> (GrantEvidence, OutputNode) {
        let mut grant =
            OutputNode::literal(&json!({"from": self.caller, "allow": self.capability.name}));
        match onward {
            [] => {}
            [only] => _ = grant.set("onward", OutputNode::literal(&(*only).into())),
            several => _ = grant.set("onward", OutputNode::literal(&several.into())),
        }
        if let Some(args) = args {
            grant.set("args", OutputNode::verbatim(args));
        }
        let origins = self
            .names_origins
            .then(|| origin_condition(self.usages.iter().map(|(origin, _)| &***origin)));
        let mut conjuncts: Vec<String> = origins
            .iter()
            .chain(&self.pins.conditions)
            .map(|conjunct| conjunct.replace("${", "$${"))
            .collect();
        match conditions {
            [] => {}
            [only] if conjuncts.is_empty() => conjuncts.push(only.clone()),
            [only] => conjuncts.push(parenthesize(only)),
            several => conjuncts.push(parenthesize(
                &several.iter().map(|when| parenthesize(when)).collect::<Vec<_>>().join(" || "),
            )),
        }
        if !conjuncts.is_empty() {
            grant.set("when", OutputNode::verbatim(&Value::from(conjuncts.join("\n&& "))));
        }

        let evidence = self.evidence();
        let plural = |count: &str| if count == "1" { "" } else { "s" };
        let (calls, tasks) = (evidence.calls.to_string(), &evidence.tasks);
        grant.comment(format!(
            "{COMMENT_PREFIX}{calls} call{} in {tasks} task{} of {}.",
            plural(&calls),
            plural(tasks),
            join_truncated(&evidence.origins, 5)
        ));
        if !self.pins.unpinned.is_empty() {
            grant.comment(format!("Not pinned: {}.", join_truncated(&self.pins.unpinned, 8)));
        }
        (evidence, grant)
    }

    /// The constraints and conditions of the operator's own grants.
    /// Returns `None` if a new grant could only loosen `permits`, because they are for other
    /// origins or are conditional permits in Cedar files.
    fn written_conditions(
        &self,
        permits: &[&Arc<Clause>],
        file: &PolicyFile,
    ) -> Option<Vec<Written>> {
        let applying = permits.iter().filter(|permit| {
            self.usages.iter().any(|(origin, _)| permit.applies_for(origin) != Applicability::Never)
        });
        let grant = |permit: &&Arc<Clause>| {
            let clauses = &file.policy.authorizer.clauses;
            file.items("grants").get(clauses.iter().position(|clause| Arc::ptr_eq(clause, permit))?)
        };
        let grants: Vec<_> = applying.filter_map(grant).collect();
        if grants.is_empty() && !permits.is_empty() && permits.iter().all(|p| p.is_conditional()) {
            return None;
        }
        let mut written: Vec<Written> = Vec::new();
        let args_of = |grant: &&Node| grant.get("args").map(Node::to_json);
        for args in grants.iter().map(args_of).chain(grants.is_empty().then_some(None)) {
            let own = grants.iter().filter(|grant| args_of(grant) == args);
            let whens = own.map(|grant| Some(grant.get("when")?.text().ok()?.trim().to_owned()));
            let whens = whens.collect::<Option<_>>().unwrap_or_default();
            if written.iter().all(|(known, _)| *known != args) {
                written.push((args, whens));
            }
        }
        Some(written)
    }

    fn evidence(&self) -> GrantEvidence {
        let tasks = || self.usages.iter().map(|(_, usage)| usage.tasks.len());
        GrantEvidence {
            caller: self.caller.to_string(),
            capability: self.capability.name.to_string(),
            origins: self.usages.iter().map(|(origin, _)| origin.to_string()).collect(),
            calls: self.usages.iter().map(|(_, usage)| usage.calls).sum(),
            tasks: format!(
                "{}{}",
                tasks().sum::<usize>(),
                if tasks().any(|count| count == MAX_TASKS) { "+" } else { "" }
            ),
        }
    }
}
