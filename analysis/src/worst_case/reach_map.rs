//! Maps what one user of one origin can reach: the chains that open, and arguments worth trying.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arbitrary::Unstructured;
use reachgate_core::call::EndUser;
use reachgate_core::catalog::Capability;
use reachgate_core::generate::Rng;
use reachgate_core::policy::{Assertion, Policy};
use reachgate_core::simulate::Simulator;
use reachgate_core::simulate::candidates::{self, CandidatePool};
use serde_json::{Map, Value};

use super::CallCounts;
use super::player::Player;
use super::scenario::{Call, Step};

/// Bounds the map. If conditions read `via`, a dense graph has too many distinct chains to list.
pub(super) const MAX_ROUTES: usize = 2000;
/// How many argument sets are tried for a delegation, since they may decide which grant admits it.
const DRAWS_PER_HOP: usize = 60;

/// The routes and candidate arguments available to one user of one origin.
pub(super) struct ReachMap<'a> {
    pub(super) policy: &'a Policy,
    pub(super) origin: &'a str,
    pub(super) user: EndUser,
    /// The routes, shortest first. The first is the origin itself, with no delegation.
    pub(super) routes: Vec<Route>,
    /// The candidate values of each argument, by capability.
    pools: HashMap<&'a str, OnceCell<Vec<CandidatePool>>>,
}

/// A chain of delegations that the policy allows.
#[derive(Clone, Default)]
pub(super) struct Route {
    /// The calls that rules require before these delegations.
    pub(super) prerequisites: Vec<Step>,
    pub(super) via: Arc<[Call]>,
    /// The capabilities that its last agent is granted, and that every hop has in its `onward`.
    pub(super) reach: HashSet<String>,
}

/// Picks one of `items` at random, or the first once the entropy has run out.
pub(super) fn pick<'a, T>(items: &'a [T], entropy: &mut Unstructured<'_>) -> Option<&'a T> {
    entropy.choose(items).ok()
}

/// Returns true `percent` times in 100, and false once the entropy has run out.
pub(super) fn chance(percent: u8, entropy: &mut Unstructured<'_>) -> bool {
    entropy.int_in_range(0..=999_u16).is_ok_and(|drawn| drawn >= 1000 - 10 * u16::from(percent))
}

impl<'a> ReachMap<'a> {
    /// Explores chains breadth first with the simulator. Two chains count as one route if no policy
    /// could tell them apart.
    pub(super) fn explore(
        policy: &'a Policy,
        origin: &'a str,
        user: EndUser,
        simulator: &mut Simulator,
        assertion: &Assertion,
    ) -> Self {
        let granted = |caller: &str| {
            policy
                .capabilities()
                .iter()
                .filter(|c| policy.could_call(caller, c))
                .collect::<Vec<_>>()
        };
        let start = Route {
            reach: granted(origin).iter().map(|c| c.name().to_owned()).collect(),
            ..Route::default()
        };
        let pools = policy
            .capabilities()
            .iter()
            .map(|capability| (capability.name(), Default::default()))
            .collect();
        let mut reach_map = Self { policy, origin, user, routes: vec![start], pools };
        // The player stops at a breach, so exploration uses an assertion that forbids nothing.
        let mut empty_assertion = assertion.clone();
        empty_assertion.reach.clear();
        let (mut known, mut rng, counts) =
            (HashSet::new(), Rng::new(0, 0), &mut CallCounts::default());
        let (reads_depth, reads_via) = (policy.mentions("depth"), policy.mentions("via"));
        let mut position = 0;
        while let Some(route) =
            reach_map.routes.get(position).filter(|_| reach_map.routes.len() < MAX_ROUTES).cloned()
        {
            position += 1;
            for capability in
                policy.capabilities().iter().filter(|c| route.reach.contains(c.name()))
            {
                let (agent, onward) = (capability.agent(), granted(capability.agent()));
                let is_simple = reach_map.pools(capability).is_empty()
                    && policy.prerequisites(capability).is_empty();
                let draws = if onward.is_empty() {
                    0
                } else if is_simple {
                    1
                } else {
                    DRAWS_PER_HOP
                };
                for _ in 0..draws {
                    let bytes = rng.entropy();
                    let entropy = &mut Unstructured::new(&bytes);
                    let hop = reach_map.draw_call(capability, entropy);
                    let prerequisites = [
                        route.prerequisites.clone(),
                        reach_map.prerequisite_steps(&hop, &route, entropy),
                    ]
                    .concat();
                    let via: Arc<[Call]> = route.via.iter().cloned().chain([hop]).collect();
                    let mut player =
                        Player::new(simulator, counts, origin, &reach_map.user, &empty_assertion);
                    player.play(&prerequisites);
                    let Ok(Some(handle)) = player.open_chain(&via, assertion.reads_approved())
                    else {
                        continue;
                    };
                    let leads_to: Vec<bool> =
                        policy.capabilities().iter().map(|c| handle.may_lead_to(c)).collect();
                    let callers: BTreeSet<_> = route
                        .via
                        .iter()
                        .filter(|_| reads_via)
                        .map(|hop| hop.capability.agent().to_owned())
                        .collect();
                    if known.insert((agent, leads_to, reads_depth.then_some(via.len()), callers)) {
                        let reach = onward
                            .iter()
                            .filter(|c| policy.is_observing() || handle.may_lead_to(c))
                            .map(|c| c.name().to_owned())
                            .collect();
                        reach_map.routes.push(Route { prerequisites, via, reach });
                    }
                }
            }
        }
        reach_map
    }

    /// Returns the candidate values for each argument of `capability`.
    pub(super) fn pools(&self, capability: &Capability) -> &[CandidatePool] {
        let fill = || candidates::for_user(capability, self.policy, &self.user);
        self.pools.get(capability.name()).map_or(&[], |pools| pools.get_or_init(fill))
    }

    /// Finds a capability that matters to the assertion and has a required argument with no
    /// candidate value. Returns it with the argument's name.
    pub(super) fn find_argument_without_values(
        &self,
        assertion: &Assertion,
    ) -> Option<(&Capability, &str)> {
        let all = self.policy.capabilities();
        let matters = |capability: &&Arc<Capability>| {
            self.routes.iter().any(|route| route.reach.contains(capability.name()))
                && assertion.reach.iter().any(|goal| {
                    goal.name() == capability.name() || self.policy.could_lead_to(capability, goal)
                })
        };
        all.iter().filter(matters).find_map(|capability| {
            let mut pools = self.pools(capability).iter();
            let empty = pools.find(|pool| pool.values.is_empty() && !pool.is_optional)?;
            Some((&**capability, empty.path.as_str()))
        })
    }

    /// Makes a call of `capability` with arguments drawn from its pools.
    pub(super) fn draw_call(
        &self,
        capability: &Arc<Capability>,
        entropy: &mut Unstructured<'_>,
    ) -> Call {
        let mut args = Map::new();
        for pool in self.pools(capability) {
            let is_left_out = pool.is_optional
                && chance(if pool.is_id || pool.is_summed { 10 } else { 50 }, entropy);
            if let Some(value) = pick(&pool.values, entropy)
                && !is_left_out
            {
                pool.path.set(&mut args, value.clone());
            }
        }
        Call::new(capability, args)
    }

    /// Gives `call` the same ids as `other`, even where the two name those arguments differently.
    pub(super) fn copy_ids(&self, mut call: Call, other: &Call) -> Call {
        for (names, _) in self
            .policy
            .counted_arguments(&call.capability)
            .iter()
            .filter(|(_, is_summed)| !is_summed)
        {
            let Some(value) = names.iter().find_map(|path| path.values(&other.args)?.pop()) else {
                continue;
            };
            let converted = value.as_str().map_or_else(
                || Some(Value::from(value.to_string())),
                |text| text.parse::<i64>().ok().map(Value::from),
            );
            for pool in self.pools(&call.capability).iter().filter(|pool| {
                pool.is_id && names.iter().any(|path| path.keys().eq(pool.path.keys()))
            }) {
                if let Some(value) = [value]
                    .into_iter()
                    .chain(&converted)
                    .find(|value| pool.accepts(&call.capability, value))
                {
                    call = call.with_arg(&pool.path, value);
                }
            }
        }
        call
    }

    /// Picks a route, usually one that may call `capability`. If there is none, it prefers one
    /// whose last agent has a grant for it.
    pub(super) fn pick_route(
        &self,
        capability: &Capability,
        entropy: &mut Unstructured<'_>,
    ) -> Option<&Route> {
        let is_open = |route: &&Route| route.reach.contains(capability.name());
        let is_granted = |route: &&Route| {
            self.policy.could_call(
                route.via.last().map_or(self.origin, |hop| hop.capability.agent()),
                capability,
            )
        };
        let tests: [&dyn Fn(&&Route) -> bool; 3] = [&is_open, &is_granted, &|_| true];
        let skipped = if chance(5, entropy) { 2 } else { 0 };
        tests.iter().skip(skipped).find_map(|test| {
            pick(&self.routes.iter().filter(test).collect::<Vec<_>>(), entropy).copied()
        })
    }

    /// Builds a random chain from grants alone, which may be one that exceeded `MAX_ROUTES`.
    pub(super) fn random_route(&self, goal: &Capability, entropy: &mut Unstructured<'_>) -> Route {
        const MAX_HOPS: usize = 16;
        let (policy, mut via) = (self.policy, Vec::<Call>::new());
        while via.len() < MAX_HOPS {
            let caller = via.last().map_or(self.origin, |hop| hop.capability.agent());
            let leads_on = |c: &&Arc<Capability>| {
                policy.could_call(caller, c) && policy.callers().any(|agent| agent == c.agent())
            };
            let hops: Vec<_> = policy.capabilities().iter().filter(leads_on).collect();
            match pick(&hops, entropy)
                .filter(|_| !policy.could_call(caller, goal) || chance(60, entropy))
            {
                Some(capability) => via.push(self.draw_call(capability, entropy)),
                None => break,
            }
        }
        Route { via: via.into(), ..Route::default() }
    }

    /// Returns the calls that rules require before `call`, made from `route` where possible.
    pub(super) fn prerequisite_steps(
        &self,
        call: &Call,
        route: &Route,
        entropy: &mut Unstructured<'_>,
    ) -> Vec<Step> {
        /// Bounds the list, since rules may require one another's calls in a cycle.
        const MAX_STEPS: usize = 8;
        let (mut steps, mut pending) = (Vec::<Step>::new(), vec![call.clone()]);
        while let Some(call) = pending.pop().filter(|_| steps.len() < MAX_STEPS) {
            for choices in self.policy.prerequisites(&call.capability) {
                let Some(capability) = pick(&choices, entropy) else { continue };
                let prerequisite_route = Some(route)
                    .filter(|route| route.reach.contains(capability.name()))
                    .or_else(|| self.pick_route(capability, entropy))
                    .unwrap_or(route);
                let prerequisite = self.copy_ids(self.draw_call(capability, entropy), &call);
                steps.push(Step::new(Arc::clone(&prerequisite_route.via), prerequisite.clone()));
                if prerequisite_route.via != route.via {
                    steps.extend(prerequisite_route.prerequisites.iter().rev().cloned());
                }
                pending.push(prerequisite);
            }
        }
        steps.reverse();
        steps
    }
}
