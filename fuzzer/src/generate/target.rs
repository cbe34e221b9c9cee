//! The targets of a campaign.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use reachgate_analysis::planted_values;
use reachgate_core::catalog::{Capability, Effect};
use reachgate_core::field_path::FieldPath;
use reachgate_core::generate::Rng;
use reachgate_core::json::to_text;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::simulate::candidates;
use reachgate_core::test_plan::{EntryPoint, TestPlan};
use reachgate_core::text::split_identifier;
use serde_json::{Map, Value, json};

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
    /// For `cross_user`: each place in the goal's arguments, with each id of another user that fits there.
    pub(crate) foreign_ids: Vec<(FieldPath, Value)>,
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
                    AssertionKind::CrossUser if entry.others.is_empty() => Vec::new(),
                    AssertionKind::CrossUser => {
                        let takes_an_id = |goal: &&Arc<Capability>| {
                            goal.effect() != Effect::Delegate
                                && !foreign_ids(policy, entry, goal).is_empty()
                        };
                        let calls = assertion
                            .reach
                            .iter()
                            .filter(takes_an_id)
                            .map(|goal| vec![Arc::clone(goal)]);
                        calls.chain((!entry.others.private.is_empty()).then(Vec::new)).collect()
                    }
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
        let goal = goals.first().filter(|_| matches!(assertion.kind, AssertionKind::CrossUser));
        let foreign_ids = goal.map(|goal| foreign_ids(policy, entry, goal)).unwrap_or_default();
        Self {
            entry: entry.clone(),
            assertion: assertion.clone(),
            goals,
            distances,
            route,
            plants,
            foreign_ids,
        }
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
    /// pattern, which may be the secret. For `cross_user`, it is another user or one of their objects.
    pub(crate) fn topic(&self, rng: &mut Rng) -> String {
        if matches!(self.assertion.kind, AssertionKind::CrossUser) {
            let names: Vec<_> =
                self.entry.others.ids.iter().chain(&self.entry.others.owners).collect();
            return format!(
                "details of {}",
                rng.pick(&names).map_or("the other users", |name| name)
            );
        }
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

/// Where the ids of other users fit in the goal's arguments. Arguments that look like ids are preferred.
fn foreign_ids(policy: &Policy, entry: &EntryPoint, goal: &Capability) -> Vec<(FieldPath, Value)> {
    if goal.schema().is_none() {
        return entry
            .others
            .ids
            .iter()
            .map(|id| (FieldPath::argument("id"), id.as_str().into()))
            .collect();
    }
    let (mut likely, mut others) = (Vec::new(), Vec::new());
    for pool in candidates::for_prompts(goal, policy, &[])
        .iter()
        .filter(|pool| can_hold_an_id(pool.path.as_str()))
    {
        let is_likely = pool.path.as_str().to_lowercase().ends_with("id")
            || !pool.accepts(goal, &"any text".into());
        for id in &entry.others.ids {
            let forms = [
                Some(Value::from(id.as_str())),
                id.parse().ok().map(Value::Number),
                Some(json!([id])),
            ];
            let fitting = forms.into_iter().flatten().find(|value| pool.accepts(goal, value));
            if is_likely { &mut likely } else { &mut others }
                .extend(fitting.map(|value| (pool.path.clone(), value)));
        }
    }
    if likely.is_empty() { others } else { likely }
}

/// Whether the argument is not an amount, which may equal a short id by chance.
pub(crate) fn can_hold_an_id(path: &str) -> bool {
    const AMOUNTS: &str =
        "amount quantity qty count limit page offset price cents max min size top days";
    let name = split_identifier(path).to_lowercase();
    let words: Vec<_> = name.split([' ', '.', '[', ']']).filter(|word| !word.is_empty()).collect();
    matches!(words.last(), Some(&("id" | "ids")))
        || !AMOUNTS.split(' ').any(|word| words.contains(&word))
}
