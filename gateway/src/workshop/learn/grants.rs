//! Writes the grants that the observed calls need: one for each caller and capability, split by
//! origin when arguments are pinned.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::LEARNT;
use super::evidence::{Gathered, MOST_TASKS, Use};
use super::pins::Pins;
use crate::config::{Capability, Name};
use crate::policy::{Applies, Clause, enclosed, origin_among};
use crate::workshop::{PolicyFile, some_of};
use crate::yaml::Draft;

/// The observed calls that justify one grant.
#[derive(Clone)]
pub struct Evidence {
    pub caller: String,
    pub capability: String,
    pub origins: Vec<String>,
    pub calls: usize,
    /// The number of tasks, followed by `+` if counting stopped at the limit.
    pub tasks: String,
}

/// One caller's calls of one capability, for some origins.
struct Share<'a> {
    caller: &'a Name,
    capability: &'a Capability,
    uses: Vec<(&'a Name, &'a Use)>,
    pins: Pins,
    /// Whether the grant must name its origins, because another origin could otherwise use it.
    names_origins: bool,
}

/// Builds the grants. `file` has the learnt capabilities and parameters, but still the old grants.
pub(super) fn of(
    gathered: &Gathered,
    file: &PolicyFile,
    pins_arguments: bool,
) -> Vec<(Evidence, Draft)> {
    let (mut reached, mut visited) =
        (HashMap::<&str, HashSet<&Name>>::new(), HashMap::<&str, HashSet<&Name>>::new());
    for ((_, capability), origins) in &gathered.edges {
        reached.entry(capability).or_default().extend(origins.keys());
        visited
            .entry(capability.split('/').next().unwrap_or(""))
            .or_default()
            .extend(origins.keys());
    }
    let mut grants = Vec::new();
    for caller in file.config.catalog.callers() {
        for capability in file.config.capabilities() {
            let Some((origins, all)) = gathered
                .edges
                .get(&(caller.clone(), capability.name.clone()))
                .zip(gathered.arguments.get(&capability.name))
            else {
                continue;
            };
            // These origins reach the caller, and have the capability in their `onward`.
            let able = visited.get(&**caller).into_iter().flatten().filter(|origin| {
                reached.get(capability.name()).is_some_and(|those| those.contains(**origin))
            });
            let able: Vec<&Name> = able.copied().collect();
            let mut shares: BTreeMap<(Vec<String>, Option<Vec<&Name>>), Share<'_>> =
                BTreeMap::new();
            for (origin, used) in origins {
                let pins = if pins_arguments {
                    Pins::of(capability, &used.arguments, all)
                } else {
                    Pins::default()
                };
                let key = (
                    pins.tests.clone(),
                    (!pins.tests.is_empty()).then(|| used.onward.iter().collect()),
                );
                shares
                    .entry(key)
                    .or_insert(Share {
                        caller,
                        capability,
                        uses: Vec::new(),
                        pins,
                        names_origins: false,
                    })
                    .uses
                    .push((origin, used));
            }
            let mut shares: Vec<Share<'_>> = shares.into_values().collect();
            shares.sort_by_key(|share| share.uses.first().map(|(origin, _)| *origin));
            for mut share in shares {
                share.names_origins =
                    able.iter().any(|origin| share.uses.iter().all(|(own, _)| own != origin));
                grants.extend(share.grants(file));
            }
        }
    }
    grants
}

impl Share<'_> {
    /// Builds one grant, and another for each part of `onward` that the operator allowed on
    /// different conditions.
    fn grants(&self, file: &PolicyFile) -> Vec<(Evidence, Draft)> {
        let policy = &file.config.policy;
        let permits: Vec<_> = policy.permits(self.caller, self.capability.name()).collect();
        let mut parts = vec![(self.written_conditions(&permits, file), Vec::new())];
        for name in file.config.capabilities().iter().map(|c| c.name()) {
            if self.uses.iter().all(|(_, used)| !used.onward.contains(name)) {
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
        parts
            .into_iter()
            .filter_map(|(conditions, onward)| Some(self.grant(&conditions?, &onward)))
            .collect()
    }

    /// Builds a grant that requires one of `conditions` to hold, if there are any.
    fn grant(&self, conditions: &[String], onward: &[&str]) -> (Evidence, Draft) {
        let mut grant =
            Draft::literal(&json!({"from": self.caller, "allow": self.capability.name}));
        match onward {
            [] => {}
            [only] => _ = grant.set("onward", Draft::literal(&(*only).into())),
            several => _ = grant.set("onward", Draft::literal(&several.into())),
        }
        let origins = self
            .names_origins
            .then(|| origin_among(self.uses.iter().map(|(origin, _)| &***origin)));
        let mut tests: Vec<String> =
            origins.iter().chain(&self.pins.tests).map(|test| test.replace("${", "$${")).collect();
        match conditions {
            [] => {}
            [only] if tests.is_empty() => tests.push(only.clone()),
            [only] => tests.push(enclosed(only)),
            several => tests.push(enclosed(
                &several.iter().map(|when| enclosed(when)).collect::<Vec<_>>().join(" || "),
            )),
        }
        if !tests.is_empty() {
            grant.set("when", Draft::verbatim(&Value::from(tests.join("\n&& "))));
        }

        let evidence = self.evidence();
        let plural = |count: &str| if count == "1" { "" } else { "s" };
        let (calls, tasks) = (evidence.calls.to_string(), &evidence.tasks);
        grant.comment(format!(
            "{LEARNT}{calls} call{} in {tasks} task{} of {}.",
            plural(&calls),
            plural(tasks),
            some_of(&evidence.origins, 5)
        ));
        if !self.pins.free.is_empty() {
            grant.comment(format!("Not pinned: {}.", some_of(&self.pins.free, 8)));
        }
        (evidence, grant)
    }

    /// The conditions of the operator's own grants, or an empty list if one is unconditional.
    /// Returns `None` if a new grant could only loosen `permits`, because they are for other
    /// origins or are conditional permits in Cedar files.
    fn written_conditions(
        &self,
        permits: &[&Arc<Clause>],
        file: &PolicyFile,
    ) -> Option<Vec<String>> {
        let applying = permits.iter().filter(|permit| {
            self.uses.iter().any(|(origin, _)| permit.applies_for(origin) != Applies::Never)
        });
        let grant = |permit: &&Arc<Clause>| {
            let clauses = &file.config.policy.clauses;
            file.items("grants").get(clauses.iter().position(|clause| Arc::ptr_eq(clause, permit))?)
        };
        let grants: Vec<_> = applying.filter_map(grant).collect();
        if grants.is_empty() && !permits.is_empty() && permits.iter().all(|p| p.is_conditional()) {
            return None;
        }
        let whens =
            grants.iter().map(|grant| Some(grant.get("when")?.text().ok()?.trim().to_owned()));
        Some(whens.collect::<Option<_>>().unwrap_or_default())
    }

    fn evidence(&self) -> Evidence {
        let tasks = || self.uses.iter().map(|(_, used)| used.tasks.len());
        Evidence {
            caller: self.caller.to_string(),
            capability: self.capability.name.to_string(),
            origins: self.uses.iter().map(|(origin, _)| origin.to_string()).collect(),
            calls: self.uses.iter().map(|(_, used)| used.calls).sum(),
            tasks: format!(
                "{}{}",
                tasks().sum::<usize>(),
                if tasks().any(|count| count == MOST_TASKS) { "+" } else { "" }
            ),
        }
    }
}
