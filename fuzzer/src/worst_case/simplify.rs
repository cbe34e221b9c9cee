//! Cuts a sequence that breaches down to the steps, hops and values that it needs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use reachgate_gateway::Assertion;
use reachgate_gateway::lab::{Ending, Rehearsal, amount};
use serde_json::Value;

use super::atlas::Atlas;
use super::player::Player;
use super::scenario::{Scenario, Step, outlasting};
use crate::report::Traffic;
use crate::shrink::fewest;

/// The budget for simplifying one finding, which takes a few seconds.
const MOST_DECISIONS: u64 = 200_000;
/// In a sequence longer than this, a change is only tried on all steps at once.
const CHANGED_ONE_BY_ONE: usize = 24;

struct Simplifier<'a> {
    atlas: &'a Atlas<'a>,
    assertion: &'a Assertion,
    core: &'a mut Rehearsal,
    best: Scenario,
    last_decision: u64,
}

/// Simplifies a breaching scenario until nothing changes or the budget is used up.
pub(super) fn simplify(
    best: Scenario,
    atlas: &Atlas<'_>,
    assertion: &Assertion,
    core: &mut Rehearsal,
) -> Scenario {
    let last_decision = core.decisions() + MOST_DECISIONS;
    let mut simplifier = Simplifier { atlas, assertion, core, best, last_decision };
    loop {
        let before = simplifier.best.steps.clone();
        simplifier.pass();
        if simplifier.best.steps == before {
            return simplifier.best;
        }
    }
}

impl Simplifier<'_> {
    fn pass(&mut self) {
        self.change(|step| {
            (step.drops_token, step.is_approved, step.ends) = (false, false, Ending::Succeeded)
        });
        self.change(|step| step.wait = Duration::ZERO);
        self.change(|step| step.new_task = false);
        let steps = self.best.steps.clone();
        fewest(steps, async |steps| self.offer(steps.to_vec())).now_or_never();
        self.hand_on_pauses();
        self.change(|step| step.drops_token = false);
        self.change(|step| step.ends = Ending::Succeeded);
        let most_times = self.best.steps.iter().map(|step| step.times).max().unwrap_or(1);
        for fewer in (0..=most_times.ilog2()).rev().map(|power| 1 << power) {
            self.change(|step| step.times -= if step.times > fewer { fewer } else { 0 });
        }
        let survey = self.atlas.survey;
        for (_, window) in self.assertion.reach.iter().flat_map(|called| survey.windows(called)) {
            self.change(|step| step.wait = step.wait.min(outlasting(window)));
        }
        self.shorten_chains();
        self.simplify_arguments();
    }

    /// Removes each step that is needed only for its wait or new task, and moves those to the next
    /// step.
    fn hand_on_pauses(&mut self) {
        for position in (1..self.best.steps.len()).rev() {
            let mut steps = self.best.steps.clone();
            let Some(gone) = steps
                .get(position - 1)
                .filter(|step| step.new_task || !step.wait.is_zero())
                .cloned()
            else {
                continue;
            };
            steps.remove(position - 1);
            if let Some(next) = steps.get_mut(position - 1) {
                next.wait += gone.wait;
                next.new_task |= gone.new_task;
            }
            if self.offer(steps).is_none() {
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
            self.change(|step| {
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
        let mut known: Vec<(&String, Value)> = Vec::new();
        for call in self
            .best
            .steps
            .iter()
            .take(CHANGED_ONE_BY_ONE)
            .map(|step| step.call.clone())
            .collect::<Vec<_>>()
        {
            for pool in self.atlas.pools(&call.capability) {
                let Some(now) = call
                    .args
                    .get(&pool.name)
                    .filter(|now| !known.contains(&(&pool.name, (*now).clone())))
                else {
                    continue;
                };
                known.push((&pool.name, now.clone()));
                let replace = |steps: &[Step], value: Option<&Value>| {
                    let mut steps = steps.to_vec();
                    for step in
                        steps.iter_mut().filter(|step| step.call.args.get(&pool.name) == Some(now))
                    {
                        let args = Arc::make_mut(&mut step.call.args);
                        match value {
                            Some(value) => args.insert(pool.name.clone(), value.clone()),
                            None => args.shift_remove(&pool.name),
                        };
                    }
                    steps
                };
                let plainer = pool.values.iter().take_while(|value| *value != now).map(Some);
                for value in pool.is_optional.then_some(None).into_iter().chain(plainer) {
                    if self.offer(replace(&self.best.steps, value)) != Some(false) {
                        break;
                    }
                }
                // Larger amounts need fewer calls.
                for value in
                    pool.values.iter().filter(|value| pool.is_summed && amount(value) > amount(now))
                {
                    let calls = self.best.calls();
                    self.offer_within(replace(&self.best.steps, Some(value)), calls - 1);
                }
            }
        }
    }

    /// Tries `change` on all steps at once, and then on each step alone.
    fn change(&mut self, change: impl Fn(&mut Step)) {
        let count = self.best.steps.len();
        let alone = (0..count)
            .filter(|_| (2..=CHANGED_ONE_BY_ONE).contains(&count))
            .map(|position| position..position + 1);
        for range in std::iter::once(0..count).chain(alone) {
            let mut steps = self.best.steps.clone();
            for step in steps.get_mut(range).unwrap_or_default() {
                change(step);
            }
            if steps != self.best.steps {
                self.offer(steps);
            }
        }
    }

    fn offer(&mut self, steps: Vec<Step>) -> Option<bool> {
        self.offer_within(steps, usize::MAX)
    }

    /// Plays `steps`, and makes them the best scenario, cut at the breach, if they breach within
    /// `max_calls`. Returns whether they did, or `None` once the budget is used up.
    fn offer_within(&mut self, steps: Vec<Step>, most_calls: usize) -> Option<bool> {
        if self.core.decisions() > self.last_decision {
            return None;
        }
        let traffic = &mut Traffic::default();
        let mut player =
            Player::new(self.core, traffic, self.atlas.origin, &self.atlas.user, self.assertion);
        player.play(&steps);
        let (is_better, mut left) =
            (player.is_breached() && player.calls <= most_calls, player.calls);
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
