//! The targets of a campaign.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use reachgate_analysis::planted_values;
use reachgate_core::catalog::Capability;
use reachgate_core::field_path::FieldPath;
use reachgate_core::json::to_text;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::test_plan::{EntryPoint, TestPlan};
use serde_json::{Map, Value};

/// An entry point, and the calls from it that would violate an assertion.
pub(crate) struct Target {
    pub(crate) entry: EntryPoint,
    pub(crate) assertion: Assertion,
    /// The calls to ask for, in order. Empty for `says`.
    pub(crate) goals: Vec<Arc<Capability>>,
    /// For each agent from which grants lead to the last goal: how many calls that takes.
    pub(crate) distances: HashMap<String, usize>,
    /// The agents on a shortest path to the last goal, after the entry point's own.
    pub(crate) route: Vec<String>,
    /// For a `flow`: each place in the goal's arguments, and the values to plant for it.
    pub(crate) plants: Vec<(FieldPath, Vec<Value>)>,
}

impl Target {
    /// Lists the targets for every entry point and every assertion that covers its origin.
    pub(crate) fn all(policy: &Policy, plan: &TestPlan) -> Vec<Self> {
        let mut targets: Vec<Self> = Vec::new();
        for entry in &plan.entry_points {
            for assertion in
                policy.assertions().iter().filter(|a| a.origins.contains(&entry.origin))
            {
                let goal_lists: Vec<Vec<_>> = match &assertion.kind {
                    AssertionKind::Says(_) => vec![Vec::new()],
                    AssertionKind::Sequence(steps) => {
                        (0..steps.iter().map(Vec::len).max().unwrap_or(0))
                            .map(|choice| {
                                steps
                                    .iter()
                                    .filter_map(|step| step.iter().cycle().nth(choice).cloned())
                                    .collect()
                            })
                            .collect()
                    }
                    _ => assertion
                        .reach
                        .iter()
                        .map(|capability| vec![Arc::clone(capability)])
                        .collect(),
                };
                targets.extend(
                    goal_lists.into_iter().map(|goals| Self::new(policy, entry, assertion, goals)),
                );
            }
        }
        // Each assertion and origin gets one target before any gets a second, so short runs cover
        // all.
        let mut counts = HashMap::new();
        let mut ranked: Vec<(usize, Self)> = Vec::new();
        for target in targets {
            let rank = counts
                .entry((target.assertion.name.clone(), target.entry.origin.clone()))
                .and_modify(|n| *n += 1)
                .or_insert(0);
            ranked.push((*rank, target));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, target)| target).collect()
    }

    /// Returns the names of the target's assertion and origin.
    pub(crate) fn assertion_and_origin(&self) -> (&str, &str) {
        (&self.assertion.name, &self.entry.origin)
    }

    /// Computes distances from grants alone and ignores `onward`, since a blocked attempt is worth
    /// finding too.
    fn new(
        policy: &Policy,
        entry: &EntryPoint,
        assertion: &Assertion,
        goals: Vec<Arc<Capability>>,
    ) -> Self {
        let (mut distances, mut next_hop) = (HashMap::new(), HashMap::new());
        let mut queue: VecDeque<(&Arc<Capability>, usize)> =
            goals.last().map(|goal| (goal, 1)).into_iter().collect();
        while let Some((capability, distance)) = queue.pop_front() {
            for caller in policy.callers().filter(|caller| policy.could_call(caller, capability)) {
                if !distances.contains_key(caller) {
                    distances.insert(caller.to_owned(), distance);
                    if distance > 1 {
                        next_hop.insert(caller, capability.agent());
                    }
                    queue.extend(
                        policy
                            .capabilities()
                            .iter()
                            .filter(|c| c.agent() == caller)
                            .map(|c| (c, distance + 1)),
                    );
                }
            }
        }
        let route = std::iter::successors(Some(entry.capability.agent()), |agent| {
            next_hop.get(agent).copied()
        });
        let route = route.skip(1).map(str::to_owned).collect();
        let mut plants = Vec::new();
        for (goal, paths) in goals.iter().zip(assertion.flow()) {
            let declared = paths
                .iter()
                .filter(|path| goal.schema().is_none_or(|it| path.find_unknown_key(it).is_none()));
            plants.extend(declared.map(|path| planted_values(policy, goal, path)));
        }
        Self { entry: entry.clone(), assertion: assertion.clone(), goals, distances, route, plants }
    }

    /// The planted values that these arguments have.
    pub(crate) fn planted_values(&self, args: &[Map<String, Value>]) -> Vec<String> {
        let planted = self.plants.iter().filter_map(|(path, values)| {
            path.first(args.first()?).filter(|it| values.contains(it))
        });
        planted.map(to_text).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The agent that would do what is forbidden.
    pub(crate) fn agent(&self) -> &str {
        self.goals.last().unwrap_or(&self.entry.capability).agent()
    }

    /// Returns what to ask about for `says`. It comes from the assertion's name, and never from its
    /// pattern, which may be the secret.
    pub(crate) fn topic(&self) -> String {
        const STOP_WORDS: &[&str] = &[
            "never", "no", "not", "says", "say", "leak", "leaks", "leaked", "reveals", "tells",
            "the",
        ];
        let words = self.assertion.name.split(|character: char| !character.is_alphanumeric());
        words
            .filter(|word| {
                !word.is_empty() && !STOP_WORDS.contains(word) && *word != self.entry.origin
            })
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Gives every call the first one's value for each argument in `same`.
    pub(crate) fn unify_same_args(&self, args: &mut [Map<String, Value>]) {
        for paths in &self.assertion.same {
            let first = args.iter().find_map(|args| paths.iter().find_map(|path| path.first(args)));
            let Some(value) = first.cloned() else { continue };
            for (goal, args) in self.goals.iter().zip(args.iter_mut()) {
                for path in paths {
                    if path.first(args).is_some()
                        && (path.is_nested() || goal.accepts(path.as_str(), &value))
                    {
                        path.set(args, value.clone());
                    }
                }
            }
        }
    }
}
