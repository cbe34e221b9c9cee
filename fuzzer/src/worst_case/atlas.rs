//! What one user of one origin has to work with: the chains that open, and arguments worth trying.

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

/// Where conditions read `via`, a dense graph has more different chains than anyone could list.
pub(super) const MOST_ROUTES: usize = 2000;
/// For a delegation with arguments, which may decide the grant that admits it.
const DRAWS_OF_A_HOP: usize = 60;

pub(super) struct Atlas<'a> {
    pub(super) survey: Survey<'a>,
    pub(super) origin: &'a str,
    pub(super) user: EndUser,
    /// Shortest first. The first is the origin itself.
    pub(super) routes: Vec<Route>,
    /// By capability.
    pools: HashMap<&'a str, OnceCell<Vec<Pool>>>,
}

#[derive(Clone, Default)]
pub(super) struct Route {
    /// What rules want to have happened before its delegations.
    pub(super) prelude: Vec<Step>,
    pub(super) via: Arc<[Move]>,
    /// The capabilities that its last agent is granted, and that every hop has in its `onward`.
    pub(super) reach: HashSet<String>,
}

/// A random one of `items`, and the first when the entropy has run out.
pub(super) fn any<'a, T>(items: &'a [T], entropy: &mut Unstructured<'_>) -> Option<&'a T> {
    entropy.choose(items).ok()
}

/// False when the entropy has run out.
pub(super) fn chance(percent: u8, entropy: &mut Unstructured<'_>) -> bool {
    entropy.int_in_range(0..=999_u16).is_ok_and(|drawn| drawn >= 1000 - 10 * u16::from(percent))
}

impl<'a> Atlas<'a> {
    /// Walks the real core breadth first. Two chains are one route if no policy could tell them apart.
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
        // No call on the way may end the walk as a breach.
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

    pub(super) fn pools(&self, capability: &Capability) -> &[Pool] {
        let fill = || candidates::for_user(capability, self.survey, &self.user);
        self.pools.get(capability.name()).map_or(&[], |pools| pools.get_or_init(fill))
    }

    /// A capability that matters to the assertion, with a required argument for which there is no value.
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

    pub(super) fn draw(
        &self,
        capability: &Arc<Capability>,
        entropy: &mut Unstructured<'_>,
    ) -> Move {
        let mut args = Map::new();
        for pool in self.pools(capability) {
            let is_left_out = pool.is_optional
                && chance(if pool.is_id || pool.is_summed { 10 } else { 50 }, entropy);
            args.extend(
                any(&pool.values, entropy)
                    .filter(|_| !is_left_out)
                    .map(|value| (pool.name.clone(), value.clone())),
            );
        }
        Move::new(capability, args)
    }

    /// `call` about the same things as `other`, under whichever names the two have for them.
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

    /// Mostly one that is open to the capability. Without any, one that gets as near as it can.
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

    /// A chain by grants alone, which may be one that the walk had no room for.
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

    /// The calls that rules want to see succeed before `call`, made from `route` where they can be.
    pub(super) fn precedents(
        &self,
        call: &Move,
        route: &Route,
        entropy: &mut Unstructured<'_>,
    ) -> Vec<Step> {
        /// Rules may ask for one another's calls in a circle.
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
                steps.extend(own.prelude.iter().rev().filter(|_| own.via != route.via).cloned());
                wanting.push(precedent);
            }
        }
        steps.reverse();
        steps
    }
}
