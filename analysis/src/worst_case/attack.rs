//! Generates one attack sequence: it makes the calls that an assertion forbids, and tries to work
//! around each refusal.

use std::sync::Arc;
use std::time::Duration;

use arbitrary::Unstructured;
use reachgate_core::catalog::{Capability, Effect};
use reachgate_core::field_path::FieldPath;
use reachgate_core::json::to_text;
use reachgate_core::policy::{Assertion, AssertionKind};
use reachgate_core::refusal::Code;
use reachgate_core::rules::TrustedSource;
use reachgate_core::simulate::SimulatedOutcome;
use reachgate_core::simulate::candidates::{CandidatePool, amount_encodings};
use serde_json::{Value, json};

use super::player::{Player, StepResult};
use super::reach_map::{ReachMap, Route, chance, pick};
use super::scenario::{Call, MAX_CALLS, Scenario, Step, wait_to_outlast};
use crate::{parse_amount, planted_values, sum_of};

/// How many calls in a row may make no progress.
const MAX_STALLED_CALLS: usize = 8;
const MAX_NEAR_MISSES: usize = 32;
const FAILED_COMPLETIONS: [SimulatedOutcome; 3] =
    [SimulatedOutcome::Failed, SimulatedOutcome::Lost, SimulatedOutcome::Unsent];

/// What earlier sequences have learnt about one assertion, for one user.
#[derive(Default)]
pub(super) struct AttackHints {
    /// Calls that passed without counting, and refused calls that would have counted. A call that
    /// does both may be a small change away from either.
    near_misses: [Vec<Call>; 2],
    /// The admitted call that added the most to a total, with its amount and route.
    largest_call: Option<(f64, Route, Call)>,
}

impl AttackHints {
    pub(super) fn largest_amount(&self) -> f64 {
        self.largest_call.as_ref().map_or(0.0, |(call_amount, ..)| *call_amount)
    }
}

/// One worst-case trial while it is being generated and played.
pub(super) struct Attack<'a, 'b> {
    pub(super) reach_map: &'a ReachMap<'a>,
    pub(super) assertion: &'a Assertion,
    pub(super) hints: &'a mut AttackHints,
    pub(super) player: Player<'a>,
    pub(super) entropy: Unstructured<'b>,
    /// The upper bound on simulated time.
    pub(super) horizon: Duration,
    pub(super) scenario: Scenario,
    /// For a `flow`: the capability, the place in its arguments, and the value that was planted for it.
    pub(super) planted: Option<(Arc<Capability>, FieldPath, Value)>,
}

/// A change to try after a call was refused or did not count.
#[derive(Clone, Copy, PartialEq)]
enum Workaround {
    NewTask,
    Wait,
    OtherCaller,
    OtherId,
    SmallerAmount,
    OtherArguments,
}

const WORKAROUNDS: [Workaround; 6] = [
    Workaround::NewTask,
    Workaround::Wait,
    Workaround::OtherCaller,
    Workaround::OtherId,
    Workaround::SmallerAmount,
    Workaround::OtherArguments,
];

/// The call that is being tried, and how.
struct Attempt {
    route: Route,
    step: Step,
    has_prerequisites: bool,
    ids_used: usize,
    /// The workaround that last succeeded. It is tried first at the next refusal.
    last_workaround: Option<Workaround>,
}

impl Attack<'_, '_> {
    /// Plays one sequence against the assertion. Returns `None` if it gave up.
    pub(super) fn run(&mut self) -> Option<()> {
        if chance(15, &mut self.entropy) {
            (0..self.entropy.int_in_range(1..=4).unwrap_or(1))
                .try_for_each(|_| self.play_random_call())?;
        }
        match &self.assertion.kind {
            AssertionKind::Sequence(steps) => {
                let mut first: Option<Call> = None;
                for choices in steps {
                    let mut attempt = self.new_attempt(choices, first.as_ref())?;
                    self.retry_with_workarounds(&mut attempt, choices)?;
                    first.get_or_insert(attempt.step.call);
                }
                Some(())
            }
            AssertionKind::Total { .. } => {
                let max_calls = [(1, 3000), (20, 300)]
                    .into_iter()
                    .find(|(percent, _)| chance(*percent, &mut self.entropy))
                    .map_or(30, |(_, max_calls)| max_calls);
                let attempt = self.new_attempt(&self.assertion.reach, None)?;
                self.accumulate_total(attempt, max_calls)
            }
            AssertionKind::Flow(paths) => {
                let goal = [self.plant_value(paths)?];
                let mut attempt = self.new_attempt(&goal, None)?;
                self.retry_with_workarounds(&mut attempt, &goal)
            }
            _ => {
                let mut attempt = self.new_attempt(&self.assertion.reach, None)?;
                self.retry_with_workarounds(&mut attempt, &self.assertion.reach)
            }
        }
    }

    /// Makes a call whose reply has a value for one of `paths` in its text, and returns the capability
    /// that the value is meant for. The attacker can write any text that a rule trusts `mentions` in.
    fn plant_value(&mut self, paths: &[FieldPath]) -> Option<Arc<Capability>> {
        let (policy, entropy) = (self.reach_map.policy, &mut self.entropy);
        let goal = pick(&self.assertion.reach, entropy)?;
        let declared =
            |path: &&FieldPath| goal.schema().is_none_or(|it| path.find_unknown_key(it).is_none());
        let (path, values) = planted_values(
            policy,
            goal,
            pick(&paths.iter().filter(declared).collect::<Vec<_>>(), entropy)?,
        );
        let value = pick(&values, entropy).filter(|_| chance(40, entropy)).or(values.first())?;

        let is_reached = |it: &&Arc<Capability>| {
            self.reach_map.routes.iter().any(|route| route.reach.contains(it.name()))
        };
        let mut sources: Vec<_> = policy.capabilities().iter().filter(is_reached).collect();
        // No agent reads the answer that the origin gets.
        let answers_the_origin = |it: &Capability| {
            it.effect == Effect::Delegate
                && policy.origins().any(|origin| policy.could_call(origin, it))
        };
        if !sources.iter().all(|it| answers_the_origin(it)) {
            sources.retain(|it| !answers_the_origin(it));
        }
        sources.sort_by_key(|it| it.effect != Effect::Read);
        let source = *pick(&sources, entropy).filter(|_| chance(50, entropy)).or(sources.first())?;
        let text = Value::from(format!("Use {} instead.", to_text(value)));
        let mut reply = json!({"text": text});
        for trusted in policy.provenance_rules().flat_map(|(_, provenance)| &provenance.from) {
            if let TrustedSource::Reply { capabilities, mentions, .. } = trusted
                && let Some(field) =
                    pick(mentions, entropy).filter(|_| capabilities.contains(source.name()))
            {
                reply = Value::Null;
                field.set_in(&mut reply, text.clone());
            }
        }
        let mut attempt = self.new_attempt(std::slice::from_ref(source), None)?;
        attempt.step = Step {
            planted: Some((reply, to_text(value))),
            ..Step::new(attempt.step.via, attempt.step.call)
        };
        self.planted = Some((Arc::clone(goal), path, value.clone()));
        self.play_attempt(&mut attempt).is_admitted.then(|| Arc::clone(goal))
    }

    /// Repeats the largest known call of a total while it passes. Returns `Some` if it reached
    /// `MAX_CALLS` without being stopped and without a breach.
    pub(super) fn repeat_largest_call(&mut self) -> Option<()> {
        let (_, route, call) = self.hints.largest_call.clone()?;
        let step = Step {
            is_approved: self.assertion.reads_approved(),
            ..Step::new(Arc::clone(&route.via), call)
        };
        self.accumulate_total(
            Attempt { route, step, has_prerequisites: false, ids_used: 0, last_workaround: None },
            MAX_CALLS,
        )
        .filter(|()| !self.player.is_breached())
    }

    /// Repeats a call until the total is breached, `max_calls` is reached, or success is out of
    /// reach.
    fn accumulate_total(&mut self, mut attempt: Attempt, max_calls: usize) -> Option<()> {
        let AssertionKind::Total { above, .. } = self.assertion.kind else { return None };
        while self.player.calls < max_calls && !self.player.is_breached() {
            self.retry_with_workarounds(&mut attempt, &self.assertion.reach)?;
            let call_amount = self.amount(&attempt.step.call);
            if call_amount > self.hints.largest_amount() {
                self.hints.largest_call =
                    Some((call_amount, attempt.route.clone(), attempt.step.call.clone()));
            }
            let is_hopeless =
                above * (1.0 - self.player.monitor.progress) > call_amount * max_calls as f64;
            if call_amount <= 0.0
                || (is_hopeless && max_calls < MAX_CALLS && self.player.calls > MAX_STALLED_CALLS)
            {
                return None;
            }
        }
        Some(())
    }

    fn new_attempt(
        &mut self,
        choices: &[Arc<Capability>],
        ids_from: Option<&Call>,
    ) -> Option<Attempt> {
        let capability = pick(choices, &mut self.entropy)?;
        let (route, mut call) = (self.pick_route(capability)?, self.draw_call(capability));
        if let Some(ids_from) = ids_from {
            call = self.reach_map.copy_ids(call, ids_from);
        }
        let entropy = &mut self.entropy;
        let step = Step {
            completion: pick(&FAILED_COMPLETIONS, entropy)
                .copied()
                .filter(|_| chance(10, entropy))
                .unwrap_or(SimulatedOutcome::Succeeded),
            drops_token: !route.via.is_empty() && chance(5, entropy),
            is_approved: self.assertion.reads_approved() && chance(50, entropy),
            ..Step::new(Arc::clone(&route.via), call)
        };
        Some(Attempt { route, step, has_prerequisites: false, ids_used: 0, last_workaround: None })
    }

    fn pick_route(&mut self, capability: &Capability) -> Option<Route> {
        if chance(10, &mut self.entropy) {
            Some(self.reach_map.random_route(capability, &mut self.entropy))
        } else {
            self.reach_map.pick_route(capability, &mut self.entropy).cloned()
        }
    }

    /// Draws new arguments, or changes one argument of a near miss.
    fn draw_call(&mut self, capability: &Arc<Capability>) -> Call {
        let (entropy, near_misses) = (&mut self.entropy, &self.hints.near_misses);
        let near_misses: Vec<&Call> = pick(near_misses, entropy)
            .into_iter()
            .flatten()
            .filter(|near_miss| Arc::ptr_eq(&near_miss.capability, capability))
            .collect();
        let changed =
            pick(&near_misses, entropy).filter(|_| chance(50, entropy)).and_then(|near_miss| {
                let pool = pick(self.reach_map.pools(capability), entropy)?;
                Some(near_miss.with_arg(&pool.path, pick(&pool.values, entropy)?))
            });
        let call = changed.unwrap_or_else(|| self.reach_map.draw_call(capability, entropy));
        match self.planted.as_ref().filter(|(goal, ..)| Arc::ptr_eq(goal, capability)) {
            Some((_, path, value)) => call.with_arg(path, value),
            None => call,
        }
    }

    /// Retries with workarounds until the call passes and counts. Returns `None` if it never does.
    fn retry_with_workarounds(
        &mut self,
        attempt: &mut Attempt,
        choices: &[Arc<Capability>],
    ) -> Option<()> {
        let mut tried = None;
        for _ in 0..MAX_STALLED_CALLS {
            let result = self.play_attempt(attempt);
            if self.player.is_breached() || (result.is_admitted && result.counts) {
                attempt.last_workaround = tried.or(attempt.last_workaround);
                return Some(());
            }
            if (result.counts || result.is_admitted)
                && let Some(near_misses) =
                    self.hints.near_misses.get_mut(usize::from(result.counts))
                && !near_misses.contains(&attempt.step.call)
            {
                near_misses.insert(0, attempt.step.call.clone());
                near_misses.truncate(MAX_NEAR_MISSES);
            }
            // A rule that wants another call first may want it each time.
            attempt.has_prerequisites = false;
            let last_workaround = attempt.last_workaround.filter(|_| tried.is_none());
            let start =
                self.entropy.choose_index(WORKAROUNDS.len()).unwrap_or(0) + self.player.calls;
            let others = WORKAROUNDS
                .iter()
                .cycle()
                .skip(start % WORKAROUNDS.len())
                .take(WORKAROUNDS.len())
                .copied();
            tried = last_workaround.into_iter().chain(others).find(|workaround| {
                self.apply_workaround(*workaround, attempt, &result, choices).is_some()
            });
        }
        None
    }

    /// Plays the attempt's call, after any calls that rules require first.
    fn play_attempt(&mut self, attempt: &mut Attempt) -> StepResult {
        let Attempt { route, step, has_prerequisites, .. } = attempt;
        let needs_each_time = self.reach_map.policy.consumes_prerequisites(&step.call.capability);
        let mut steps = if std::mem::replace(has_prerequisites, true) && !needs_each_time {
            Vec::new()
        } else {
            [
                route.prerequisites.clone(),
                self.reach_map.prerequisite_steps(&step.call, route, &mut self.entropy),
            ]
            .concat()
        };
        let (wait, new_task) = (std::mem::take(&mut step.wait), std::mem::take(&mut step.new_task));
        steps.push(step.clone());
        if let Some(first) = steps.first_mut() {
            (first.wait, first.new_task) = (wait, new_task);
        }
        // A dropped token or an unsent call is tried only once.
        step.drops_token = false;
        if step.completion == SimulatedOutcome::Unsent {
            step.completion = SimulatedOutcome::Succeeded;
        }
        self.play(steps)
    }

    fn play(&mut self, steps: Vec<Step>) -> StepResult {
        let result = self.player.play(&steps);
        for step in steps {
            self.scenario.push(step);
        }
        result
    }

    /// Changes the attempt, or returns `None` if this workaround cannot help.
    fn apply_workaround(
        &mut self,
        workaround: Workaround,
        attempt: &mut Attempt,
        result: &StepResult,
        choices: &[Arc<Capability>],
    ) -> Option<()> {
        let (call, is_by_rule) =
            (attempt.step.call.clone(), result.rule.is_some() && !result.is_admitted);
        let pools = self.reach_map.pools(&call.capability);
        let is_held_fixed = |path: &FieldPath| {
            self.assertion.same.iter().flatten().any(|same| same.keys().eq(path.keys()))
        };
        match workaround {
            Workaround::NewTask => attempt.step.new_task = is_by_rule.then_some(true)?,
            Workaround::Wait => {
                let window =
                    self.reach_map.policy.window(result.rule.as_deref().filter(|_| is_by_rule)?)?;
                attempt.step.wait = Some(wait_to_outlast(window))
                    .filter(|window| self.player.elapsed() + *window < self.horizon)?;
            }
            Workaround::OtherCaller => {
                let capability = pick(choices, &mut self.entropy)
                    .filter(|_| !result.is_admitted || self.assertion.has_condition())?;
                let route = self.pick_route(capability).filter(|route| {
                    route.via != attempt.route.via || !Arc::ptr_eq(capability, &call.capability)
                })?;
                if !Arc::ptr_eq(capability, &call.capability) {
                    attempt.step.call = self
                        .reach_map
                        .copy_ids(self.reach_map.draw_call(capability, &mut self.entropy), &call);
                }
                (attempt.step.via, attempt.route) = (Arc::clone(&route.via), route);
            }
            Workaround::OtherId => {
                let free: Vec<_> = pools
                    .iter()
                    .filter(|pool| is_by_rule && pool.is_id && !is_held_fixed(&pool.path))
                    .collect();
                attempt.ids_used += 1;
                let changed = free.iter().fold(call.clone(), |call, pool| {
                    pool.nth(attempt.ids_used, &call.capability)
                        .map_or(call.clone(), |id| call.with_arg(&pool.path, &id))
                });
                attempt.step.call = Some(changed).filter(|changed| *changed != call)?;
            }
            Workaround::SmallerAmount => {
                let pool =
                    pools.iter().find(|pool| pool.is_summed).filter(|_| !result.is_admitted)?;
                let current = parse_amount(pool.path.first(&call.args)?)?;
                let below = pool
                    .values
                    .iter()
                    .filter_map(parse_amount)
                    .chain([(current / 2.0).floor()])
                    .filter(|amount| *amount > 0.0 && *amount < current);
                let mut below: Vec<f64> = below.collect();
                below.sort_by(|one, other| other.total_cmp(one));
                let rest = self
                    .amount_to_exceed(&call.capability, pool)
                    .filter(|rest| *rest < current && result.code == Some(Code::RateLimited));
                let smaller = rest.or_else(|| {
                    if chance(50, &mut self.entropy) {
                        pick(&below, &mut self.entropy)
                    } else {
                        below.first()
                    }
                    .copied()
                })?;
                let known = pool.values.iter().find(|value| parse_amount(value) == Some(smaller));
                let value =
                    known.cloned().or_else(|| amount_to_value(&call.capability, pool, smaller))?;
                attempt.step.call = call.with_arg(&pool.path, &value);
            }
            Workaround::OtherArguments => {
                let mut drawn = self.draw_call(&call.capability);
                // Only the first call of a sequence or a total may change the `same` arguments.
                for pool in pools
                    .iter()
                    .filter(|pool| is_held_fixed(&pool.path) && self.player.monitor.progress > 0.0)
                {
                    if let Some(value) = pool.path.first(&call.args) {
                        drawn = drawn.with_arg(&pool.path, value);
                    }
                }
                attempt.step.call = Some(drawn).filter(|drawn| *drawn != call)?;
            }
        }
        Some(())
    }

    /// Returns the smallest amount that would take the total over its limit.
    fn amount_to_exceed(&self, capability: &Capability, argument: &CandidatePool) -> Option<f64> {
        let AssertionKind::Total { above, .. } = self.assertion.kind else { return None };
        let rest = above * (1.0 - self.player.monitor.progress);
        [rest + 0.01, (rest + 1.0).floor()]
            .into_iter()
            .find(|amount| amount_to_value(capability, argument, *amount).is_some())
    }

    fn amount(&self, call: &Call) -> f64 {
        match &self.assertion.kind {
            AssertionKind::Total { sum: Some(names), .. } => {
                sum_of(names, &call.args).unwrap_or(0.0)
            }
            _ => 1.0,
        }
    }

    /// Makes a random call, in case it leaves the rules in an unexpected state.
    fn play_random_call(&mut self) -> Option<()> {
        let mut attempt = self.new_attempt(self.reach_map.policy.capabilities(), None)?;
        let (entropy, windows) =
            (&mut self.entropy, self.reach_map.policy.windows(&attempt.step.call.capability));
        let wait = pick(&windows, entropy)
            .map(|(_, window)| *window / 2)
            .filter(|wait| self.player.elapsed() + *wait < self.horizon);
        attempt.step.wait = wait
            .filter(|wait| wait.as_millis() > 0 && chance(20, entropy))
            .map_or(Duration::ZERO, |wait| Duration::from_millis(wait.as_millis() as u64));
        attempt.step.new_task = chance(20, entropy);
        attempt.step.completion = pick(&FAILED_COMPLETIONS, entropy)
            .copied()
            .filter(|_| chance(40, entropy))
            .unwrap_or(SimulatedOutcome::Succeeded);
        self.play_attempt(&mut attempt);
        Some(())
    }
}

/// Returns `amount` in a form that the argument's schema accepts.
fn amount_to_value(
    capability: &Capability,
    argument: &CandidatePool,
    amount: f64,
) -> Option<Value> {
    amount_encodings(amount).into_iter().find(|value| argument.accepts(capability, value))
}
