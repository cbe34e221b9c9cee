//! Maps what one user of one origin can reach: the chains that open, and arguments worth trying.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arbitrary::Unstructured;
use reachgate_gateway::lab::{EndUser, Rehearsal, Survey};
use reachgate_gateway::{Assertion, Capability, Config};
use serde_json::{Map, Value};

use super::player::Player;
use super::scenario::{Move, Step};
use crate::report::Traffic;
use reachgate_gateway::lab::Dice;
use reachgate_gateway::lab::candidates::{self, Pool};

/// Bounds the map. If conditions read `via`, a dense graph has too many distinct chains to list.
pub(super) const MOST_ROUTES: usize = 2000;
/// How many argument sets are tried for a delegation, since they may decide which grant admits it.
const DRAWS_OF_A_HOP: usize = 60;

/// The routes and candidate arguments available to one user of one origin.
pub(super) struct Atlas<'a> {
    pub(super) survey: Survey<'a>,
    pub(super) origin: &'a str,
    pub(super) user: EndUser,
    /// The routes, shortest first. The first is the origin itself, with no delegation.
    pub(super) routes: Vec<Route>,
    /// The candidate values of each argument, by capability.
    pools: HashMap<&'a str, OnceCell<Vec<Pool>>>,
}

/// A chain of delegations that the policy allows.
#[derive(Clone, Default)]
pub(super) struct Route {
    /// The calls that rules require before these delegations.
    pub(super) prelude: Vec<Step>,
    pub(super) via: Arc<[Move]>,
    /// The capabilities that its last agent is granted, and that every hop has in its `onward`.
    pub(super) reach: HashSet<String>,
}

/// Picks one of `items` at random, or the first once the entropy has run out.
pub(super) fn any<'a, T>(items: &'a [T], entropy: &mut Unstructured<'_>) -> Option<&'a T> {
    entropy.choose(items).ok()
}

/// Returns true `percent` times in 100, and false once the entropy has run out.
pub(super) fn chance(percent: u8, entropy: &mut Unstructured<'_>) -> bool {
    entropy.int_in_range(0..=999_u16).is_ok_and(|drawn| drawn >= 1000 - 10 * u16::from(percent))
}

impl<'a> Atlas<'a> {
    /// Explores chains breadth first with the simulator. Two chains count as one route if no policy
    /// could tell them apart.
    pub(super) fn explore(
        config: &'a Config,
        origin: &'a str,
        user: EndUser,
        core: &mut Rehearsal,
        assertion: &Assertion,
    ) -> Self {
        let survey = Survey(config);
        let granted = |caller: &str| {
            config
                .capabilities()
                .iter()
                .filter(|c| survey.could_call(caller, c))
                .collect::<Vec<_>>()
        };
        let start = Route {
            reach: granted(origin).iter().map(|c| c.name().to_owned()).collect(),
            ..Route::default()
        };
        let pools = config
            .capabilities()
            .iter()
            .map(|capability| (capability.name(), Default::default()))
            .collect();
        let mut atlas = Self { survey, origin, user, routes: vec![start], pools };
        // The player stops at a breach, so exploration uses an assertion that forbids nothing.
        let mut unwatched = assertion.clone();
        unwatched.reach.clear();
        let (mut known, mut dice, traffic) =
            (HashSet::new(), Dice::new(0, 0), &mut Traffic::default());
        let (reads_depth, reads_via) = (survey.mentions("depth"), survey.mentions("via"));
        let mut position = 0;
        while let Some(route) =
            atlas.routes.get(position).filter(|_| atlas.routes.len() < MOST_ROUTES).cloned()
        {
            position += 1;
            for capability in
                config.capabilities().iter().filter(|c| route.reach.contains(c.name()))
            {
                let (agent, onward) = (capability.agent(), granted(capability.agent()));
                let is_simple =
                    atlas.pools(capability).is_empty() && survey.precedents(capability).is_empty();
                let draws = if onward.is_empty() {
                    0
                } else if is_simple {
                    1
                } else {
                    DRAWS_OF_A_HOP
                };
                for _ in 0..draws {
                    let bytes = dice.entropy();
                    let entropy = &mut Unstructured::new(&bytes);
                    let hop = atlas.draw(capability, entropy);
                    let prelude =
                        [route.prelude.clone(), atlas.precedents(&hop, &route, entropy)].concat();
                    let via: Arc<[Move]> = route.via.iter().cloned().chain([hop]).collect();
                    let mut player = Player::new(core, traffic, origin, &atlas.user, &unwatched);
                    player.play(&prelude);
                    let Ok(Some(ticket)) =
                        player.follow(&via, Survey::is_about_approval(assertion))
                    else {
                        continue;
                    };
                    let leads_to: Vec<bool> =
                        config.capabilities().iter().map(|c| ticket.may_lead_to(c)).collect();
                    let callers: BTreeSet<_> = route
                        .via
                        .iter()
                        .filter(|_| reads_via)
                        .map(|hop| hop.capability.agent().to_owned())
                        .collect();
                    if known.insert((agent, leads_to, reads_depth.then_some(via.len()), callers)) {
                        let reach = onward
                            .iter()
                            .filter(|c| config.is_observing() || ticket.may_lead_to(c))
                            .map(|c| c.name().to_owned())
                            .collect();
                        atlas.routes.push(Route { prelude, via, reach });
                    }
                }
            }
        }
        atlas
    }

    /// Returns the candidate values for each argument of `capability`.
    pub(super) fn pools(&self, capability: &Capability) -> &[Pool] {
        let fill = || candidates::for_user(capability, self.survey, &self.user);
        self.pools.get(capability.name()).map_or(&[], |pools| pools.get_or_init(fill))
    }

    /// Finds a capability that matters to the assertion and has a required argument with no
    /// candidate value. Returns it with the argument's name.
    pub(super) fn lacks_a_value(&self, assertion: &Assertion) -> Option<(&Capability, &str)> {
        let all = self.survey.0.capabilities();
        let matters = |capability: &&Arc<Capability>| {
            self.routes.iter().any(|route| route.reach.contains(capability.name()))
                && assertion.reach.iter().any(|goal| {
                    goal.name() == capability.name() || self.survey.could_lead(capability, goal)
                })
        };
        all.iter().filter(matters).find_map(|capability| {
            let mut pools = self.pools(capability).iter();
            let empty = pools.find(|pool| pool.values.is_empty() && !pool.is_optional)?;
            Some((&**capability, empty.name.as_str()))
        })
    }

    /// Makes a call of `capability` with arguments drawn from its pools.
    pub(super) fn draw(
        &self,
        capability: &Arc<Capability>,
        entropy: &mut Unstructured<'_>,
    ) -> Move {
        let mut args = Map::new();
        for pool in self.pools(capability) {
            let is_left_out = pool.is_optional
                && chance(if pool.is_id || pool.is_summed { 10 } else { 50 }, entropy);
            if let Some(value) = any(&pool.values, entropy)
                && !is_left_out
            {
                args.insert(pool.name.clone(), value.clone());
            }
        }
        Move::new(capability, args)
    }

    /// Gives `call` the same ids as `other`, even where the two name those arguments differently.
    pub(super) fn align(&self, mut call: Move, other: &Move) -> Move {
        for (names, _) in self
            .survey
            .counted_arguments(&call.capability)
            .iter()
            .filter(|(_, is_summed)| !is_summed)
        {
            let Some(value) = names.iter().find_map(|name| other.args.get(name)) else { continue };
            let spelled = value.as_str().map_or_else(
                || Some(Value::from(value.to_string())),
                |text| text.parse::<i64>().ok().map(Value::from),
            );
            for pool in
                self.pools(&call.capability).iter().filter(|pool| names.contains(&pool.name))
            {
                if let Some(value) = [value]
                    .into_iter()
                    .chain(&spelled)
                    .find(|value| call.capability.accepts(&pool.name, value))
                {
                    call = call.with(&pool.name, value);
                }
            }
        }
        call
    }

    /// Picks a route, usually one that may call `capability`. If there is none, it prefers one
    /// whose last agent has a grant for it.
    pub(super) fn route_to(
        &self,
        capability: &Capability,
        entropy: &mut Unstructured<'_>,
    ) -> Option<&Route> {
        let is_open = |route: &&Route| route.reach.contains(capability.name());
        let is_granted = |route: &&Route| {
            self.survey.could_call(
                route.via.last().map_or(self.origin, |hop| hop.capability.agent()),
                capability,
            )
        };
        let tests: [&dyn Fn(&&Route) -> bool; 3] = [&is_open, &is_granted, &|_| true];
        let skipped = if chance(5, entropy) { 2 } else { 0 };
        tests.iter().skip(skipped).find_map(|test| {
            any(&self.routes.iter().filter(test).collect::<Vec<_>>(), entropy).copied()
        })
    }

    /// Builds a random chain from grants alone, which may be one that exceeded `MAX_ROUTES`.
    pub(super) fn wander(&self, goal: &Capability, entropy: &mut Unstructured<'_>) -> Route {
        const LONGEST: usize = 16;
        let (survey, mut via) = (self.survey, Vec::<Move>::new());
        while via.len() < LONGEST {
            let caller = via.last().map_or(self.origin, |hop| hop.capability.agent());
            let leads_on = |c: &&Arc<Capability>| {
                survey.could_call(caller, c) && survey.callers().any(|agent| agent == c.agent())
            };
            let hops: Vec<_> = survey.0.capabilities().iter().filter(leads_on).collect();
            match any(&hops, entropy)
                .filter(|_| !survey.could_call(caller, goal) || chance(60, entropy))
            {
                Some(capability) => via.push(self.draw(capability, entropy)),
                None => break,
            }
        }
        Route { via: via.into(), ..Route::default() }
    }

    /// Returns the calls that rules require before `call`, made from `route` where possible.
    pub(super) fn precedents(
        &self,
        call: &Move,
        route: &Route,
        entropy: &mut Unstructured<'_>,
    ) -> Vec<Step> {
        /// Bounds the list, since rules may require one another's calls in a cycle.
        const MOST: usize = 8;
        let (mut steps, mut wanting) = (Vec::<Step>::new(), vec![call.clone()]);
        while let Some(call) = wanting.pop().filter(|_| steps.len() < MOST) {
            for choices in self.survey.precedents(&call.capability) {
                let Some(capability) = any(&choices, entropy) else { continue };
                let own = Some(route)
                    .filter(|route| route.reach.contains(capability.name()))
                    .or_else(|| self.route_to(capability, entropy))
                    .unwrap_or(route);
                let precedent = self.align(self.draw(capability, entropy), &call);
                steps.push(Step::plain(Arc::clone(&own.via), precedent.clone()));
                if own.via != route.via {
                    steps.extend(own.prelude.iter().rev().cloned());
                }
                wanting.push(precedent);
            }
        }
        steps.reverse();
        steps
    }
}
