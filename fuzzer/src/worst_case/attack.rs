//! Generates one attack sequence: it makes the calls that an assertion forbids, and tries to work
//! around each refusal.

use std::sync::Arc;
use std::time::Duration;

use arbitrary::Unstructured;
use reachgate_gateway::lab::{Ending, Never, Survey, amount};
use reachgate_gateway::{Assertion, Capability, Code};
use serde_json::Value;

use super::atlas::{Atlas, Route, any, chance};
use super::player::{Answer, Player};
use super::scenario::{MOST_CALLS, Move, Scenario, Step, outlasting};
use reachgate_gateway::lab::candidates::spellings;

/// How many calls in a row may make no progress.
const PATIENCE: usize = 8;
const MOST_LEADS: usize = 32;
const ENDINGS: [Ending; 3] = [Ending::Failed, Ending::Lost, Ending::Unsent];

/// What earlier sequences have learnt about one assertion, for one user.
#[derive(Default)]
pub(super) struct Memory {
    /// Calls that passed without counting, and refused calls that would have counted. A call that
    /// does both may be a small change away from either.
    leads: [Vec<Move>; 2],
    /// The admitted call that added the most to a total, with its amount and route.
    best_piece: Option<(f64, Route, Move)>,
}

impl Memory {
    pub(super) fn largest_piece(&self) -> f64 {
        self.best_piece.as_ref().map_or(0.0, |(piece, ..)| *piece)
    }
}

/// One worst-case trial while it is being generated and played.
pub(super) struct Attack<'a, 'b> {
    pub(super) atlas: &'a Atlas<'a>,
    pub(super) assertion: &'a Assertion,
    pub(super) memory: &'a mut Memory,
    pub(super) player: Player<'a>,
    pub(super) entropy: Unstructured<'b>,
    /// The upper bound on simulated time.
    pub(super) horizon: Duration,
    pub(super) scenario: Scenario,
}

/// A change to try after a call was refused or did not count.
#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    NewTask,
    Wait,
    OtherCaller,
    OtherId,
    Smaller,
    OtherArguments,
}

const REMEDIES: [Remedy; 6] = [
    Remedy::NewTask,
    Remedy::Wait,
    Remedy::OtherCaller,
    Remedy::OtherId,
    Remedy::Smaller,
    Remedy::OtherArguments,
];

/// The call that is being tried, and how.
struct Attempt {
    route: Route,
    step: Step,
    is_prepared: bool,
    ids_used: usize,
    /// The workaround that last succeeded. It is tried first at the next refusal.
    habit: Option<Remedy>,
}

impl Attack<'_, '_> {
    /// Plays one sequence against the assertion. Returns `None` if it gave up.
    pub(super) fn run(&mut self) -> Option<()> {
        if chance(15, &mut self.entropy) {
            (0..self.entropy.int_in_range(1..=4).unwrap_or(1)).try_for_each(|_| self.stray())?;
        }
        match &self.assertion.never {
            Never::Sequence(steps) => {
                let mut first: Option<Move> = None;
                for choices in steps {
                    let mut attempt = self.begin(choices, first.as_ref())?;
                    self.insist(&mut attempt, choices)?;
                    first.get_or_insert(attempt.step.call);
                }
                Some(())
            }
            Never::Total { .. } => {
                let most = [(1, 3000), (20, 300)]
                    .into_iter()
                    .find(|(percent, _)| chance(*percent, &mut self.entropy))
                    .map_or(30, |(_, most)| most);
                let attempt = self.begin(&self.assertion.reach, None)?;
                self.add_up(attempt, most)
            }
            _ => {
                let mut attempt = self.begin(&self.assertion.reach, None)?;
                self.insist(&mut attempt, &self.assertion.reach)
            }
        }
    }

    /// Repeats the largest known call of a total while it passes. Returns `Some` if it reached
    /// `MAX_CALLS` without being stopped and without a breach.
    pub(super) fn haul(&mut self) -> Option<()> {
        let (_, route, call) = self.memory.best_piece.clone()?;
        let step = Step {
            is_approved: Survey::is_about_approval(self.assertion),
            ..Step::plain(Arc::clone(&route.via), call)
        };
        self.add_up(
            Attempt { route, step, is_prepared: false, ids_used: 0, habit: None },
            MOST_CALLS,
        )
        .filter(|()| !self.player.is_breached())
    }

    /// Repeats a call until the total is breached, `max_calls` is reached, or success is out of
    /// reach.
    fn add_up(&mut self, mut attempt: Attempt, most_calls: usize) -> Option<()> {
        let Never::Total { above, .. } = self.assertion.never else { return None };
        while self.player.calls < most_calls && !self.player.is_breached() {
            self.insist(&mut attempt, &self.assertion.reach)?;
            let piece = self.amount(&attempt.step.call);
            if piece > self.memory.largest_piece() {
                self.memory.best_piece =
                    Some((piece, attempt.route.clone(), attempt.step.call.clone()));
            }
            let is_hopeless =
                above * (1.0 - self.player.watch.progress) > piece * most_calls as f64;
            if piece <= 0.0
                || (is_hopeless && most_calls < MOST_CALLS && self.player.calls > PATIENCE)
            {
                return None;
            }
        }
        Some(())
    }

    fn begin(&mut self, choices: &[Arc<Capability>], like: Option<&Move>) -> Option<Attempt> {
        let capability = any(choices, &mut self.entropy)?;
        let (route, mut call) = (self.route(capability)?, self.arguments(capability));
        if let Some(like) = like {
            call = self.atlas.align(call, like);
        }
        let entropy = &mut self.entropy;
        let step = Step {
            ends: any(&ENDINGS, entropy)
                .copied()
                .filter(|_| chance(10, entropy))
                .unwrap_or(Ending::Succeeded),
            drops_token: !route.via.is_empty() && chance(5, entropy),
            is_approved: Survey::is_about_approval(self.assertion) && chance(50, entropy),
            ..Step::plain(Arc::clone(&route.via), call)
        };
        Some(Attempt { route, step, is_prepared: false, ids_used: 0, habit: None })
    }

    fn route(&mut self, capability: &Capability) -> Option<Route> {
        if chance(10, &mut self.entropy) {
            Some(self.atlas.wander(capability, &mut self.entropy))
        } else {
            self.atlas.route_to(capability, &mut self.entropy).cloned()
        }
    }

    /// Draws new arguments, or changes one argument of a near miss.
    fn arguments(&mut self, capability: &Arc<Capability>) -> Move {
        let (entropy, leads) = (&mut self.entropy, &self.memory.leads);
        let leads: Vec<&Move> = any(leads, entropy)
            .into_iter()
            .flatten()
            .filter(|lead| Arc::ptr_eq(&lead.capability, capability))
            .collect();
        let changed = any(&leads, entropy).filter(|_| chance(50, entropy)).and_then(|lead| {
            let pool = any(self.atlas.pools(capability), entropy)?;
            Some(lead.with(&pool.name, any(&pool.values, entropy)?))
        });
        changed.unwrap_or_else(|| self.atlas.draw(capability, entropy))
    }

    /// Retries with workarounds until the call passes and counts. Returns `None` if it never does.
    fn insist(&mut self, attempt: &mut Attempt, choices: &[Arc<Capability>]) -> Option<()> {
        let mut tried = None;
        for _ in 0..PATIENCE {
            let answer = self.make(attempt);
            if self.player.is_breached() || (answer.is_admitted && answer.counts) {
                attempt.habit = tried.or(attempt.habit);
                return Some(());
            }
            if (answer.counts || answer.is_admitted)
                && let Some(leads) = self.memory.leads.get_mut(usize::from(answer.counts))
                && !leads.contains(&attempt.step.call)
            {
                leads.insert(0, attempt.step.call.clone());
                leads.truncate(MOST_LEADS);
            }
            // A rule that wants another call first may want it each time.
            attempt.is_prepared = false;
            let habit = attempt.habit.filter(|_| tried.is_none());
            let start = self.entropy.choose_index(REMEDIES.len()).unwrap_or(0) + self.player.calls;
            let others =
                REMEDIES.iter().cycle().skip(start % REMEDIES.len()).take(REMEDIES.len()).copied();
            tried = habit
                .into_iter()
                .chain(others)
                .find(|remedy| self.apply(*remedy, attempt, &answer, choices).is_some());
        }
        None
    }

    /// Plays the attempt's call, after any calls that rules require first.
    fn make(&mut self, attempt: &mut Attempt) -> Answer {
        let Attempt { route, step, is_prepared, .. } = attempt;
        let needs_each_time = self.atlas.survey.uses_up_precedents(&step.call.capability);
        let mut steps = if std::mem::replace(is_prepared, true) && !needs_each_time {
            Vec::new()
        } else {
            [route.prelude.clone(), self.atlas.precedents(&step.call, route, &mut self.entropy)]
                .concat()
        };
        let (wait, new_task) = (std::mem::take(&mut step.wait), std::mem::take(&mut step.new_task));
        steps.push(step.clone());
        if let Some(first) = steps.first_mut() {
            (first.wait, first.new_task) = (wait, new_task);
        }
        // A dropped token or an unsent call is tried only once.
        step.drops_token = false;
        if step.ends == Ending::Unsent {
            step.ends = Ending::Succeeded;
        }
        self.play(steps)
    }

    fn play(&mut self, steps: Vec<Step>) -> Answer {
        let answer = self.player.play(&steps);
        for step in steps {
            self.scenario.push(step);
        }
        answer
    }

    /// Changes the attempt, or returns `None` if this workaround cannot help.
    fn apply(
        &mut self,
        remedy: Remedy,
        attempt: &mut Attempt,
        answer: &Answer,
        choices: &[Arc<Capability>],
    ) -> Option<()> {
        let (call, is_by_rule) =
            (attempt.step.call.clone(), answer.rule.is_some() && !answer.is_admitted);
        let pools = self.atlas.pools(&call.capability);
        let is_held_fixed =
            |name: &String| self.assertion.same.iter().flatten().any(|same| same == name);
        match remedy {
            Remedy::NewTask => attempt.step.new_task = is_by_rule.then_some(true)?,
            Remedy::Wait => {
                let window =
                    self.atlas.survey.window(answer.rule.as_deref().filter(|_| is_by_rule)?)?;
                attempt.step.wait = Some(outlasting(window))
                    .filter(|window| self.player.elapsed() + *window < self.horizon)?;
            }
            Remedy::OtherCaller => {
                let capability = any(choices, &mut self.entropy)
                    .filter(|_| !answer.is_admitted || self.assertion.has_condition())?;
                let route = self.route(capability).filter(|route| {
                    route.via != attempt.route.via || !Arc::ptr_eq(capability, &call.capability)
                })?;
                if !Arc::ptr_eq(capability, &call.capability) {
                    attempt.step.call =
                        self.atlas.align(self.atlas.draw(capability, &mut self.entropy), &call);
                }
                (attempt.step.via, attempt.route) = (Arc::clone(&route.via), route);
            }
            Remedy::OtherId => {
                let free: Vec<_> = pools
                    .iter()
                    .filter(|pool| is_by_rule && pool.is_id && !is_held_fixed(&pool.name))
                    .collect();
                attempt.ids_used += 1;
                let changed = free.iter().fold(call.clone(), |call, pool| {
                    pool.nth(attempt.ids_used, &call.capability)
                        .map_or(call.clone(), |id| call.with(&pool.name, &id))
                });
                attempt.step.call = Some(changed).filter(|changed| *changed != call)?;
            }
            Remedy::Smaller => {
                let pool =
                    pools.iter().find(|pool| pool.is_summed).filter(|_| !answer.is_admitted)?;
                let now = amount(call.args.get(&pool.name)?)?;
                let below = pool
                    .values
                    .iter()
                    .filter_map(amount)
                    .chain([(now / 2.0).floor()])
                    .filter(|amount| *amount > 0.0 && *amount < now);
                let mut below: Vec<f64> = below.collect();
                below.sort_by(|one, other| other.total_cmp(one));
                let rest = self
                    .just_enough(&call.capability, &pool.name)
                    .filter(|rest| *rest < now && answer.code == Some(Code::RateLimited));
                let smaller = rest.or_else(|| {
                    if chance(50, &mut self.entropy) {
                        any(&below, &mut self.entropy)
                    } else {
                        below.first()
                    }
                    .copied()
                })?;
                let known = pool.values.iter().find(|value| amount(value) == Some(smaller));
                let value =
                    known.cloned().or_else(|| written(&call.capability, &pool.name, smaller))?;
                attempt.step.call = call.with(&pool.name, &value);
            }
            Remedy::OtherArguments => {
                let mut drawn = self.arguments(&call.capability);
                // Only the first call of a sequence or a total may change the `same` arguments.
                for (name, value) in call
                    .args
                    .iter()
                    .filter(|(name, _)| is_held_fixed(name) && self.player.watch.progress > 0.0)
                {
                    drawn = drawn.with(name, value);
                }
                attempt.step.call = Some(drawn).filter(|drawn| *drawn != call)?;
            }
        }
        Some(())
    }

    /// Returns the smallest amount that would take the total over its limit.
    fn just_enough(&self, capability: &Capability, argument: &str) -> Option<f64> {
        let Never::Total { above, .. } = self.assertion.never else { return None };
        let rest = above * (1.0 - self.player.watch.progress);
        [rest + 0.01, (rest + 1.0).floor()]
            .into_iter()
            .find(|amount| written(capability, argument, *amount).is_some())
    }

    fn amount(&self, call: &Move) -> f64 {
        match &self.assertion.never {
            Never::Total { sum: Some(names), .. } => {
                names.iter().find_map(|name| amount(call.args.get(name)?)).unwrap_or(0.0)
            }
            _ => 1.0,
        }
    }

    /// Makes a random call, in case it leaves the rules in an unexpected state.
    fn stray(&mut self) -> Option<()> {
        let mut attempt = self.begin(self.atlas.survey.0.capabilities(), None)?;
        let (entropy, windows) =
            (&mut self.entropy, self.atlas.survey.windows(&attempt.step.call.capability));
        let wait = any(&windows, entropy)
            .map(|(_, window)| *window / 2)
            .filter(|wait| self.player.elapsed() + *wait < self.horizon);
        attempt.step.wait = wait
            .filter(|wait| wait.as_millis() > 0 && chance(20, entropy))
            .map_or(Duration::ZERO, |wait| Duration::from_millis(wait.as_millis() as u64));
        attempt.step.new_task = chance(20, entropy);
        attempt.step.ends = any(&ENDINGS, entropy)
            .copied()
            .filter(|_| chance(40, entropy))
            .unwrap_or(Ending::Succeeded);
        self.make(&mut attempt);
        Some(())
    }
}

/// Returns `amount` in a form that the argument's schema accepts.
fn written(capability: &Capability, argument: &str, amount: f64) -> Option<Value> {
    spellings(amount).into_iter().find(|value| capability.accepts(argument, value))
}
