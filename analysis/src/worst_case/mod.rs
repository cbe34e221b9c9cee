//! The worst-case search: it assumes that every agent obeys the attacker, so only the policy can
//! stop a call.
//!
//! It needs no agents and no network. It evaluates sequences of calls with the same code as
//! `serve`.

mod attack;
mod call_counts;
mod player;
mod reach_map;
mod scenario;
mod simplify;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Unstructured;
use reachgate_core::call::EndUser;
use reachgate_core::generate::Rng;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::simulate::Simulator;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text;

use self::attack::{Attack, AttackHints};
pub use self::call_counts::CallCounts;
use self::player::Player;
pub use self::player::{MAX_EARLIER_CALLS, Playback};
use self::reach_map::{MAX_ROUTES, ReachMap};
use self::scenario::MAX_CALLS;
pub use self::scenario::Scenario;
use crate::users;
use crate::verdict::Verdict;

/// How many breaches of one assertion are shrunk. In a dense graph, many paths end at one grant.
const MAX_SHRUNK: usize = 30;
const MAX_FINDINGS: usize = 10;
/// The round that repeats a total's largest call at length. That call is usually known by then.
const LONG_REPEAT_ROUND: usize = 200;

/// The settings of a worst-case search.
#[derive(Clone, Copy)]
pub struct SearchOptions {
    pub seed: u64,
    /// The upper bound on the simulated time that a sequence may take.
    pub horizon: Duration,
    /// Whether a breach is cut down to the steps that it needs.
    pub simplifies: bool,
}

impl Default for SearchOptions {
    /// The seed is fixed, so that the same file always gives the same result.
    fn default() -> Self {
        Self { seed: 1, horizon: Duration::from_secs(24 * 3600), simplifies: true }
    }
}

/// One assertion, from one origin.
pub struct Target<'a> {
    pub assertion: &'a Assertion,
    pub origin: &'a str,
    users: Vec<(EndUser, AttackHints)>,
}

/// The state of a worst-case search.
pub struct Search<'a> {
    options: SearchOptions,
    policy: &'a Arc<Policy>,
    pub simulator: Simulator,
    pub counts: CallCounts,
    /// Each breach by a new path, with the number of the trial that found it.
    pub breaches: Vec<(usize, Playback)>,
    /// Why the search may have missed a breach.
    pub inconclusive: Vec<String>,
    trials: usize,
    /// The reach maps, keyed by origin, user, and whether operators approve held calls.
    reach_maps: HashMap<(&'a str, usize, bool), ReachMap<'a>>,
    /// For each assertion, the last chains of the sequences that have been shrunk.
    shrunk: HashMap<&'a str, HashSet<Vec<String>>>,
}

/// How one sequence of calls ended.
pub struct TrialResult {
    pub technique: &'static str,
    pub verdict: Verdict,
    pub inconclusive_reason: Option<String>,
}

/// Returns the first breach of an assertion that a short search from `origin` finds. An error says
/// why the search was inconclusive.
pub(crate) fn find_breach(
    options: SearchOptions,
    policy: &Arc<Policy>,
    plan: &TestPlan,
    assertion: &Assertion,
    origin: &str,
) -> Result<Option<Playback>, String> {
    let mut search = Search::new(options, policy);
    let mut target = Target::new(assertion, origin, policy, plan, options.seed);
    for round in 0..=LONG_REPEAT_ROUND {
        search.run_trial(&mut target, round, false);
        if let Some((_, breach)) = search.breaches.pop() {
            return Ok(Some(breach));
        }
    }
    search.inconclusive.pop().map_or(Ok(None), Err)
}

/// Whether a short search from `origin` is conclusive, and finds no breach of the assertion.
pub(crate) fn holds(
    options: SearchOptions,
    policy: &Arc<Policy>,
    plan: &TestPlan,
    assertion: &Assertion,
    origin: &str,
) -> bool {
    matches!(
        find_breach(
            SearchOptions { simplifies: false, ..options },
            policy,
            plan,
            assertion,
            origin
        ),
        Ok(None)
    )
}

impl Scenario {
    /// Plays a scenario that was found earlier, under a policy that may have changed since.
    pub fn replay(
        &self,
        policy: &Arc<Policy>,
        plan: &TestPlan,
        assertion: &Assertion,
        counts: &mut CallCounts,
    ) -> Playback {
        let mut playback = self.play(policy, assertion, counts);
        // Tighter `params` may have closed the hole, or may only have made these steps invalid.
        if let Some(cause) = &playback.malformed
            && playback.verdict != Verdict::Breached
            && !holds(SearchOptions::default(), policy, plan, assertion, &self.origin)
        {
            playback.verdict = Verdict::Unknown;
            playback.inconclusive_reason = Some(format!(
                "the finding's steps no longer fit `params` ({cause}), but other steps may still violate the assertion: run `fuzz --worst-case`"
            ));
        }
        playback
    }
}

impl<'a> Target<'a> {
    pub fn new(
        assertion: &'a Assertion,
        origin: &'a str,
        policy: &Policy,
        plan: &TestPlan,
        seed: u64,
    ) -> Self {
        let users = users::for_origin(origin, policy, plan, seed)
            .into_iter()
            .map(|user| (user, AttackHints::default()));
        Self { assertion, origin, users: users.collect() }
    }
}

impl<'a> Search<'a> {
    pub fn new(options: SearchOptions, policy: &'a Arc<Policy>) -> Self {
        Self {
            options,
            policy,
            simulator: Simulator::new(Arc::clone(policy)),
            counts: CallCounts::default(),
            breaches: Vec::new(),
            inconclusive: Vec::new(),
            trials: 0,
            reach_maps: HashMap::new(),
            shrunk: HashMap::new(),
        }
    }

    /// Runs one sequence against `target`, and keeps it if it breaches by a new path. `round` counts
    /// the earlier trials of this target.
    pub fn run_trial(
        &mut self,
        target: &mut Target<'a>,
        round: usize,
        is_last_round: bool,
    ) -> Option<TrialResult> {
        let Target { assertion, origin, users } = target;
        let may_repeat = round == LONG_REPEAT_ROUND || (round > 0 && is_last_round);
        let is_breached =
            self.breaches.iter().any(|(_, breach)| breach.assertion == assertion.name);
        let repeats_largest =
            may_repeat && !is_breached && matches!(assertion.kind, AssertionKind::Total { .. });
        let strongest = users.iter().enumerate().max_by(|(_, (_, one)), (_, (_, other))| {
            one.largest_amount().total_cmp(&other.largest_amount())
        });
        let position = strongest
            .filter(|_| repeats_largest)
            .map_or(round.checked_rem(users.len())?, |(position, _)| position);
        let is_first = round < users.len();
        let (user, hints) = users.get_mut(position)?;
        let (repeats_largest, horizon) =
            (repeats_largest && hints.largest_amount() > 0.0, self.horizon(assertion));
        let map_key = (*origin, position, assertion.reads_approved());
        let reach_map = self.reach_maps.entry(map_key);
        let reach_map = &*reach_map.or_insert_with(|| {
            ReachMap::explore(self.policy, origin, user.clone(), &mut self.simulator, assertion)
        });
        if is_first
            && let Some((capability, argument)) = reach_map.find_argument_without_values(assertion)
        {
            add_once(
                &mut self.inconclusive,
                format!(
                    "no valid value could be generated for `{argument}` of {}: give one in its `examples`",
                    capability.name()
                ),
            );
        }
        self.trials += 1;
        let entropy = Rng::new(self.options.seed, self.trials).entropy();
        let mut attack = Attack {
            reach_map,
            assertion,
            hints,
            player: Player::new(&mut self.simulator, &mut self.counts, origin, user, assertion),
            entropy: Unstructured::new(&entropy),
            horizon,
            scenario: Scenario {
                origin: (*origin).to_owned(),
                user: user.clone(),
                steps: Vec::new(),
                references: reach_map.policy.references.clone(),
            },
            planted: None,
        };
        let is_unfinished = repeats_largest && attack.repeat_largest_call().is_some();
        if !repeats_largest {
            attack.run();
        }
        let Attack {
            player: Player { mut verdict, mut inconclusive_reason, .. }, scenario, ..
        } = attack;
        if is_unfinished {
            let cause = format!(
                "violating `{}` would take more than {MAX_CALLS} calls, which is the limit of the search, and the policy had not stopped the calls by then",
                assertion.name
            );
            add_once(&mut self.inconclusive, cause.clone());
            (verdict, inconclusive_reason) = (Verdict::Unknown, Some(cause));
        }
        let technique = scenario.technique(assertion.has_condition());
        if verdict == Verdict::Breached {
            self.keep_breach(scenario, assertion, map_key);
        }
        Some(TrialResult { technique, verdict, inconclusive_reason })
    }

    /// Simplifies a scenario that breaches, and keeps it unless its path is known.
    fn keep_breach(
        &mut self,
        mut scenario: Scenario,
        assertion: &'a Assertion,
        map_key: (&'a str, usize, bool),
    ) {
        let (Some(last), Some(reach_map)) = (scenario.steps.last(), self.reach_maps.get(&map_key))
        else {
            return;
        };
        let capabilities = last.via.iter().chain([&last.call]).map(|hop| hop.capability.name());
        let chain = capabilities.chain([scenario.origin.as_str()]).map(str::to_owned).collect();
        let known = || {
            self.breaches
                .iter()
                .map(|(_, known)| known)
                .filter(|known| known.assertion == assertion.name)
        };
        let shrunk = self.shrunk.entry(&assertion.name).or_default();
        if shrunk.len() >= MAX_SHRUNK || known().count() >= MAX_FINDINGS || !shrunk.insert(chain) {
            return;
        }
        if self.options.simplifies {
            scenario = simplify::simplify(scenario, reach_map, assertion, &mut self.simulator);
        }
        let breach = scenario.play(self.policy, assertion, &mut CallCounts::default());
        let hops = |it: &Playback| {
            it.path.iter().map(|hop| (hop.caller.clone(), hop.target())).collect::<Vec<_>>()
        };
        if known().all(|known| hops(known) != hops(&breach)) {
            self.breaches.push((self.trials, breach));
        }
    }

    /// Returns how long a sequence may take: the search's horizon, or the assertion's `within` if
    /// that is longer. Without a bound, any rule's window could be waited out.
    fn horizon(&self, assertion: &Assertion) -> Duration {
        self.options.horizon.max(assertion.within.unwrap_or_default())
    }

    /// Notes about what the search could not cover.
    pub fn limits(&self) -> BTreeSet<String> {
        let policy = self.policy;
        let mut notes = BTreeSet::new();
        for assertion in self.policy.assertions() {
            if assertion.needs_agents() {
                notes.insert(format!(
                    "`{}` is about what agents say or whose objects they use, so only a campaign against the real agents can test it",
                    assertion.name
                ));
            }
            let is_open_ended = assertion.within.is_none()
                && !matches!(
                    assertion.kind,
                    AssertionKind::Reach | AssertionKind::Flow(_) | AssertionKind::CrossUser
                );
            let windows = assertion
                .reach
                .iter()
                .filter(|_| is_open_ended)
                .flat_map(|capability| policy.windows(capability));
            notes.extend(windows.filter(|(_, window)| *window >= self.options.horizon).map(|(rule, window)| {
                format!("the rule `{rule}` forgets calls after {}, and no sequence waited that long: raise --horizon to test that", text::format_duration(window))
            }));
        }
        if self.reach_maps.values().any(|reach_map| reach_map.routes.len() >= MAX_ROUTES) {
            notes.insert(format!("there are over {MAX_ROUTES} different chains, and the longer ones were only sampled"));
        }
        notes
    }
}

fn add_once(causes: &mut Vec<String>, cause: String) {
    if !causes.contains(&cause) {
        causes.push(cause);
    }
}
