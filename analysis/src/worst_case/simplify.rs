//! Cuts a sequence that breaches down to the steps, hops and values that it needs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use reachgate_core::field_path::FieldPath;
use reachgate_core::policy::Assertion;
use reachgate_core::simulate::{SimulatedOutcome, Simulator};
use serde_json::Value;

use super::CallCounts;
use super::player::Player;
use super::reach_map::ReachMap;
use super::scenario::{Scenario, Step, wait_to_outlast};
use crate::parse_amount;
use crate::shrink::minimize;

/// The budget for simplifying one finding, which takes a few seconds.
const MAX_DECISIONS: u64 = 200_000;
/// In a sequence longer than this, a change is only tried on all steps at once.
const MAX_STEPS_CHANGED_SINGLY: usize = 24;

struct Simplifier<'a> {
    reach_map: &'a ReachMap<'a>,
    assertion: &'a Assertion,
    simulator: &'a mut Simulator,
    best: Scenario,
    decision_limit: u64,
}

/// Simplifies a breaching scenario until nothing changes or the budget is used up.
pub(super) fn simplify(
    best: Scenario,
    reach_map: &ReachMap<'_>,
    assertion: &Assertion,
    simulator: &mut Simulator,
) -> Scenario {
    let decision_limit = simulator.call_count() + MAX_DECISIONS;
    let mut simplifier = Simplifier { reach_map, assertion, simulator, best, decision_limit };
    loop {
        let before = simplifier.best.steps.clone();
        simplifier.run_pass();
        if simplifier.best.steps == before {
            return simplifier.best;
        }
    }
}

impl Simplifier<'_> {
    fn run_pass(&mut self) {
        self.try_change(|step| {
            (step.drops_token, step.is_approved, step.completion) =
                (false, false, SimulatedOutcome::Succeeded)
        });
        self.try_change(|step| step.wait = Duration::ZERO);
        self.try_change(|step| step.new_task = false);
        let steps = self.best.steps.clone();
        minimize(steps, async |steps| self.try_steps(steps.to_vec())).now_or_never();
        self.merge_pauses_forward();
        self.try_change(|step| step.drops_token = false);
        self.try_change(|step| step.completion = SimulatedOutcome::Succeeded);
        let max_times = self.best.steps.iter().map(|step| step.times).max().unwrap_or(1);
        for fewer in (0..=max_times.ilog2()).rev().map(|power| 1 << power) {
            self.try_change(|step| step.times -= if step.times > fewer { fewer } else { 0 });
        }
        let policy = self.reach_map.policy;
        for (_, window) in self.assertion.reach.iter().flat_map(|called| policy.windows(called)) {
            self.try_change(|step| step.wait = step.wait.min(wait_to_outlast(window)));
        }
        self.shorten_chains();
        self.simplify_arguments();
    }

    /// Removes each step that is needed only for its wait or new task, and moves those to the next
    /// step.
    fn merge_pauses_forward(&mut self) {
        for position in (1..self.best.steps.len()).rev() {
            let mut steps = self.best.steps.clone();
            let Some(removed) = steps
                .get(position - 1)
                .filter(|step| step.new_task || !step.wait.is_zero())
                .cloned()
            else {
                continue;
            };
            steps.remove(position - 1);
            if let Some(next) = steps.get_mut(position - 1) {
                next.wait += removed.wait;
                next.new_task |= removed.new_task;
            }
            if self.try_steps(steps).is_none() {
                return;
            }
        }
    }

    fn shorten_chains(&mut self) {
        let longest = self.best.steps.iter().map(|step| step.via.len()).max().unwrap_or(0);
        // Removing whole ranges of hops lets a cycle be removed at once.
        for (start, end) in
            (0..longest).flat_map(|start| (start + 1..=longest).rev().map(move |end| (start, end)))
        {
            self.try_change(|step| {
                step.via = step
                    .via
                    .iter()
                    .enumerate()
                    .filter(|(hop, _)| !(start..end).contains(hop))
                    .map(|(_, hop)| hop.clone())
                    .collect()
            });
        }
    }

    /// Replaces arguments with simpler values. All arguments with the same name and value change
    /// together, so that ids still match.
    fn simplify_arguments(&mut self) {
        let mut known: Vec<(&FieldPath, Value)> = Vec::new();
        for call in self
            .best
            .steps
            .iter()
            .take(MAX_STEPS_CHANGED_SINGLY)
            .map(|step| step.call.clone())
            .collect::<Vec<_>>()
        {
            for pool in self.reach_map.pools(&call.capability) {
                let Some(current) = pool
                    .path
                    .first(&call.args)
                    .filter(|current| !known.contains(&(&pool.path, (*current).clone())))
                else {
                    continue;
                };
                known.push((&pool.path, current.clone()));
                let replace = |steps: &[Step], value: Option<&Value>| {
                    let mut steps = steps.to_vec();
                    for step in steps
                        .iter_mut()
                        .filter(|step| pool.path.first(&step.call.args) == Some(current))
                    {
                        let args = Arc::make_mut(&mut step.call.args);
                        match value {
                            Some(value) => pool.path.set(args, value.clone()),
                            None => _ = args.shift_remove(pool.path.as_str()),
                        };
                    }
                    steps
                };
                let simpler = pool.values.iter().take_while(|value| *value != current).map(Some);
                for value in pool.is_optional.then_some(None).into_iter().chain(simpler) {
                    if self.try_steps(replace(&self.best.steps, value)) != Some(false) {
                        break;
                    }
                }
                // Larger amounts need fewer calls.
                for value in pool
                    .values
                    .iter()
                    .filter(|value| pool.is_summed && parse_amount(value) > parse_amount(current))
                {
                    let calls = self.best.call_count();
                    self.try_steps_within(replace(&self.best.steps, Some(value)), calls - 1);
                }
            }
        }
    }

    /// Tries `change` on all steps at once, and then on each step alone.
    fn try_change(&mut self, change: impl Fn(&mut Step)) {
        let count = self.best.steps.len();
        let alone = (0..count)
            .filter(|_| (2..=MAX_STEPS_CHANGED_SINGLY).contains(&count))
            .map(|position| position..position + 1);
        for range in std::iter::once(0..count).chain(alone) {
            let mut steps = self.best.steps.clone();
            for step in steps.get_mut(range).unwrap_or_default() {
                change(step);
            }
            if steps != self.best.steps {
                self.try_steps(steps);
            }
        }
    }

    fn try_steps(&mut self, steps: Vec<Step>) -> Option<bool> {
        self.try_steps_within(steps, usize::MAX)
    }

    /// Plays `steps`, and makes them the best scenario, cut at the breach, if they breach within
    /// `max_calls`. Returns whether they did, or `None` once the budget is used up.
    fn try_steps_within(&mut self, steps: Vec<Step>, max_calls: usize) -> Option<bool> {
        if self.simulator.call_count() > self.decision_limit {
            return None;
        }
        let counts = &mut CallCounts::default();
        let mut player = Player::new(
            self.simulator,
            counts,
            self.reach_map.origin,
            &self.reach_map.user,
            self.assertion,
        );
        player.play(&steps);
        let (is_better, mut left) =
            (player.is_breached() && player.calls <= max_calls, player.calls);
        if is_better {
            self.best.steps.clear();
            for step in steps {
                let times = step.times.min(left);
                left -= times;
                if times > 0 {
                    self.best.push(Step { times, ..step });
                }
            }
        }
        Some(is_better)
    }
}
