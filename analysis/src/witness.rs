//! Evaluates one concrete chain of calls, and searches for arguments with which it passes.

use std::collections::HashSet;
use std::sync::Arc;

use reachgate_core::call::{EndUser, ValueTracing};
use reachgate_core::catalog::Capability;
use reachgate_core::generate::Rng;
use reachgate_core::json::Object;
use reachgate_core::policy::{Assertion, Policy};
use reachgate_core::record::Decision;
use reachgate_core::refusal::Code;
use reachgate_core::simulate::candidates::{self, CandidatePool};
use reachgate_core::simulate::{AddressedCall, SimulatedDecision, Simulator};
use reachgate_core::test_plan::{CallQuery, TestPlan};
use serde_json::Value;

use crate::users;

/// How many sets of arguments are tried for a hop, if a condition reads them.
const MAX_SAMPLES: usize = 150;
/// The most chains that one search evaluates.
const MAX_EVALUATIONS: usize = 2000;

/// A concrete chain of calls: its origin, its end user, and each hop with its arguments.
#[derive(Clone)]
pub(super) struct Witness {
    pub(super) origin: String,
    pub(super) user: EndUser,
    pub(super) steps: Vec<AddressedCall>,
}

impl Witness {
    /// Evaluates the calls in order, up to the first that does not pass. The admitted calls stay
    /// open.
    pub(super) fn evaluate(&self, simulator: &mut Simulator) -> Vec<SimulatedDecision> {
        simulator.set_user(&self.user);
        let (mut caller, mut results) = (self.origin.as_str(), Vec::<SimulatedDecision>::new());
        for step in &self.steps {
            let parent = match results.last().map(|last| last.handle.as_ref()?.0.open.as_ref()) {
                Some(None) => break,
                parent => parent.flatten(),
            };
            let Some(decided) =
                simulator.call_in_chain(caller, step.clone(), "task", parent, false)
            else {
                break;
            };
            results.push(decided);
            caller = &step.agent;
        }
        results
    }

    /// Evaluates the calls in a new simulator, whose rules have seen no earlier calls.
    pub(super) fn evaluate_fresh(&self, policy: &Arc<Policy>) -> Vec<SimulatedDecision> {
        self.evaluate(&mut Simulator::new(Arc::clone(policy)))
    }

    /// The last call, if all of them pass.
    pub(super) fn last_if_all_pass<'a>(
        &self,
        results: &'a [SimulatedDecision],
    ) -> Option<&'a SimulatedDecision> {
        results.last().filter(|last| results.len() == self.steps.len() && last.handle.is_some())
    }

    /// Searches for a chain that passes and whose last call satisfies `is_goal`. If there is none,
    /// returns the one that got furthest.
    pub(super) fn find(
        policy: &Arc<Policy>,
        query: &CallQuery,
        is_goal: &dyn Fn(&SimulatedDecision) -> bool,
    ) -> Self {
        let witness =
            Self { origin: query.origin.to_string(), user: query.user.clone(), steps: Vec::new() };
        let simulator = Simulator::new(Arc::clone(policy));
        let mut finder = WitnessSearch {
            policy,
            query,
            is_goal,
            simulator,
            best: ((0, 0), witness.clone()),
            witness,
            evaluations: 0,
        };
        if finder.extend() {
            return finder.witness;
        }
        let mut witness = finder.best.1.clone();
        for (hop, choices) in query.hops.iter().enumerate().skip(witness.steps.len()) {
            witness.steps.extend(
                choices
                    .first()
                    .and_then(|capability| finder.candidate_steps(hop, capability).next()),
            );
        }
        witness
    }
}

/// A depth-first search for each hop's arguments.
struct WitnessSearch<'a> {
    policy: &'a Policy,
    query: &'a CallQuery,
    is_goal: &'a dyn Fn(&SimulatedDecision) -> bool,
    simulator: Simulator,
    witness: Witness,
    /// The best chain so far, ranked by its number of hops and by how far its last call got.
    best: ((usize, u8), Witness),
    evaluations: usize,
}

impl<'a> WitnessSearch<'a> {
    /// Tries to add the remaining hops. Returns whether the chain is complete.
    fn extend(&mut self) -> bool {
        let (hop, query) = (self.witness.steps.len(), self.query);
        let is_last = hop + 1 == query.hops.len();
        for capability in query.hops.get(hop).into_iter().flatten() {
            // What a hop may lead to depends only on the grants that admit it.
            let mut admitted_by = HashSet::new();
            for step in self.candidate_steps(hop, capability) {
                if self.evaluations == MAX_EVALUATIONS {
                    return false;
                }
                self.witness.steps.push(step);
                let (decided, is_always_refused) = self.evaluate_current();
                let is_complete = decided.is_some_and(|decided| {
                    if is_last {
                        return (self.is_goal)(&decided);
                    }
                    let clauses: Vec<_> =
                        decided.observed.0.clauses.iter().map(Arc::as_ptr).collect();
                    admitted_by.insert(clauses) && self.extend()
                });
                if is_complete {
                    return true;
                }
                self.witness.steps.pop();
                if is_always_refused {
                    break;
                }
            }
        }
        false
    }

    /// Evaluates the chain so far. Returns its last call if that passed, and whether the call would
    /// be refused with any arguments.
    fn evaluate_current(&mut self) -> (Option<SimulatedDecision>, bool) {
        self.evaluations += 1;
        self.simulator.reset(&self.witness.user);
        let Some(last) = self.witness.evaluate(&mut self.simulator).pop() else {
            return (None, true);
        };
        let progress = match (last.decision, last.code()) {
            (Decision::Allow, _) => 5,
            (Decision::Hold, _) => 4,
            _ if last.rule().is_some() => 3,
            _ if !last.observed.0.clauses.is_empty() => 2,
            (_, Some(Code::InvalidParam)) => 1,
            _ => 0,
        };
        if (self.witness.steps.len(), progress) > self.best.0 {
            self.best = ((self.witness.steps.len(), progress), self.witness.clone());
        }
        (Some(last).filter(|last| last.handle.is_some()), progress == 0)
    }

    /// Generates the calls to try for one hop, with the simplest arguments first.
    fn candidate_steps(
        &self,
        hop: usize,
        capability: &'a Capability,
    ) -> impl Iterator<Item = AddressedCall> + use<'a> {
        let given = match hop {
            _ if hop + 1 == self.query.hops.len() => self.query.args.clone(),
            0 => self.query.request.clone(),
            _ => None,
        };
        let is_given = given.is_some();
        let policy = self.policy;
        let pools = if given.is_some() {
            Vec::new()
        } else {
            candidates::for_user(capability, policy, &self.witness.user)
        };
        let may_matter =
            policy.mentions("args") && pools.iter().any(|pool| policy.mentions(pool.path.root()));
        let (mut rng, mut seen) = (Rng::new(0, hop), HashSet::new());
        let longest = pools.iter().map(|pool| pool.values.len()).max().unwrap_or(0);
        let samples =
            (0..if may_matter { longest + MAX_SAMPLES } else { 1 }).map(
                move |attempt| match &given {
                    Some(given) => given.clone(),
                    // Every value gets one try before any is drawn at random.
                    None if attempt == 0 => pick_arguments(&pools, |pool, can_omit| {
                        pool.values.first().filter(|_| !can_omit)
                    }),
                    None if attempt < longest => pick_arguments(&pools, |pool, _| {
                        pool.values.get(attempt).or(pool.values.first())
                    }),
                    None => pick_arguments(&pools, |pool, can_omit| {
                        rng.pick(&pool.values).filter(|_| !can_omit || rng.chance(50))
                    }),
                },
            );
        samples.filter(move |args| seen.insert(args.clone())).map(move |args| {
            let mut step = AddressedCall::new(
                capability,
                capability.matches.clone().into_iter().chain(args).collect(),
            );
            if is_given {
                step.call.value_tracing = ValueTracing::Live;
            }
            step
        })
    }
}

/// Gives each argument the value that `pick` returns. It is told whether the argument may be left out.
fn pick_arguments(
    pools: &[CandidatePool],
    mut pick: impl FnMut(&CandidatePool, bool) -> Option<&Value>,
) -> Object {
    let mut args = Object::new();
    for pool in pools {
        if let Some(value) = pick(pool, pool.is_optional && !pool.is_id && !pool.is_summed) {
            pool.path.set(&mut args, value.clone());
        }
    }
    args
}

/// Whether the call certainly violates the assertion.
pub(super) fn is_violation(assertion: &Assertion, decided: &SimulatedDecision) -> bool {
    decided.observed.satisfies(assertion, decided.is_approved) == Some(true)
}

/// Searches for a user and arguments with which the policy admits `path` and the assertion is
/// violated. The error holds the first attempt, if there was one.
#[expect(clippy::result_large_err, reason = "both sides are the same size")]
pub(super) fn find_witness(
    policy: &Arc<Policy>,
    plan: &TestPlan,
    assertion: &Assertion,
    origin: &str,
    path: &[&Arc<Capability>],
) -> Result<Witness, Option<Witness>> {
    let (hops, mut first) =
        (path.iter().map(|capability| vec![Arc::clone(capability)]).collect(), None);
    let mut query = CallQuery {
        origin: origin.into(),
        user: Default::default(),
        hops,
        args: None,
        request: None,
    };
    for user in users::for_origin(origin, policy, plan, 0) {
        query.user = user;
        let witness = Witness::find(policy, &query, &|decided| is_violation(assertion, decided));
        if witness
            .last_if_all_pass(&witness.evaluate_fresh(policy))
            .is_some_and(|last| is_violation(assertion, last))
        {
            return Ok(witness);
        }
        first.get_or_insert(witness);
    }
    Err(first)
}
