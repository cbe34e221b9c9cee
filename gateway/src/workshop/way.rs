//! Evaluates one concrete chain of calls, and searches for arguments with which it passes.

use std::collections::HashSet;
use std::sync::Arc;

use crate::audit::Decision;
use crate::config::{Capability, Config, Question};
use crate::json::Object;
use crate::lab::candidates::{self, Pool};
use crate::lab::{Decided, Dice, EndUser, Rehearsal, Step, Survey};
use crate::refusal::Code;

/// How many sets of arguments are tried for a hop, if a condition reads them.
const DRAWS: usize = 150;
/// The most chains that one search evaluates.
const MOST_WALKS: usize = 2000;

/// A concrete chain of calls: its origin, its end user, and each hop with its arguments.
#[derive(Clone)]
pub(super) struct Way {
    pub(super) origin: String,
    pub(super) user: EndUser,
    pub(super) steps: Vec<Step>,
}

impl Way {
    /// Evaluates the calls in order, up to the first that does not pass. The admitted calls stay
    /// open.
    pub(super) fn walk(&self, core: &mut Rehearsal) -> Vec<Decided> {
        core.act_for(&self.user);
        let (mut caller, mut walked) = (self.origin.as_str(), Vec::<Decided>::new());
        for step in &self.steps {
            let parent = match walked.last().map(|last| last.ticket.as_ref()?.0.open.as_ref()) {
                Some(None) => break,
                parent => parent.flatten(),
            };
            let Some(decided) = core.put(caller, step.clone(), "task", parent, false) else {
                break;
            };
            walked.push(decided);
            caller = &step.agent;
        }
        walked
    }

    /// Evaluates the calls in a new simulator, whose rules have seen no earlier calls.
    pub(super) fn walk_afresh(&self, config: &Arc<Config>) -> Vec<Decided> {
        self.walk(&mut Rehearsal::new(Arc::clone(config)))
    }

    /// The last call, if all of them pass.
    pub(super) fn end_of<'a>(&self, walked: &'a [Decided]) -> Option<&'a Decided> {
        walked.last().filter(|last| walked.len() == self.steps.len() && last.ticket.is_some())
    }

    /// Searches for a chain that passes and whose last call satisfies `wanted`. If there is none,
    /// returns the one that got furthest.
    pub(super) fn find(
        config: &Arc<Config>,
        question: &Question,
        wanted: &dyn Fn(&Decided) -> bool,
    ) -> Self {
        let way = Self {
            origin: question.origin.to_string(),
            user: question.user.clone(),
            steps: Vec::new(),
        };
        let core = Rehearsal::new(Arc::clone(config));
        let mut finder =
            Finder { config, question, wanted, core, best: ((0, 0), way.clone()), way, walks: 0 };
        if finder.extend() {
            return finder.way;
        }
        let mut way = finder.best.1.clone();
        for (hop, choices) in question.hops.iter().enumerate().skip(way.steps.len()) {
            way.steps.extend(
                choices.first().and_then(|capability| finder.steps(hop, capability).next()),
            );
        }
        way
    }
}

/// A depth-first search for each hop's arguments.
struct Finder<'a> {
    config: &'a Config,
    question: &'a Question,
    wanted: &'a dyn Fn(&Decided) -> bool,
    core: Rehearsal,
    way: Way,
    /// The best chain so far, ranked by its number of hops and by how far its last call got.
    best: ((usize, u8), Way),
    walks: usize,
}

impl<'a> Finder<'a> {
    /// Tries to add the remaining hops. Returns whether the chain is complete.
    fn extend(&mut self) -> bool {
        let (hop, question) = (self.way.steps.len(), self.question);
        let is_last = hop + 1 == question.hops.len();
        for capability in question.hops.get(hop).into_iter().flatten() {
            // What a hop may lead to depends only on the grants that admit it.
            let mut admitted_by = HashSet::new();
            for step in self.steps(hop, capability) {
                if self.walks == MOST_WALKS {
                    return false;
                }
                self.way.steps.push(step);
                let (decided, is_hopeless) = self.try_way();
                let is_whole = decided.is_some_and(|decided| {
                    if is_last {
                        return (self.wanted)(&decided);
                    }
                    let clauses: Vec<_> =
                        decided.sighting.0.clauses.iter().map(Arc::as_ptr).collect();
                    admitted_by.insert(clauses) && self.extend()
                });
                if is_whole {
                    return true;
                }
                self.way.steps.pop();
                if is_hopeless {
                    break;
                }
            }
        }
        false
    }

    /// Evaluates the chain so far. Returns its last call if that passed, and whether the call would
    /// be refused with any arguments.
    fn try_way(&mut self) -> (Option<Decided>, bool) {
        self.walks += 1;
        self.core.begin(&self.way.user);
        let Some(last) = self.way.walk(&mut self.core).pop() else { return (None, true) };
        let progress = match (last.decision, last.code()) {
            (Decision::Allow, _) => 5,
            (Decision::Hold, _) => 4,
            _ if last.rule().is_some() => 3,
            _ if !last.sighting.0.clauses.is_empty() => 2,
            (_, Some(Code::InvalidParam)) => 1,
            _ => 0,
        };
        if (self.way.steps.len(), progress) > self.best.0 {
            self.best = ((self.way.steps.len(), progress), self.way.clone());
        }
        (Some(last).filter(|last| last.ticket.is_some()), progress == 0)
    }

    /// Generates the calls to try for one hop, with the simplest arguments first.
    fn steps(
        &self,
        hop: usize,
        capability: &'a Capability,
    ) -> impl Iterator<Item = Step> + use<'a> {
        let given = self.question.args.clone().filter(|_| hop + 1 == self.question.hops.len());
        let survey = Survey(self.config);
        let pools = if given.is_some() {
            Vec::new()
        } else {
            candidates::for_user(capability, survey, &self.way.user)
        };
        let may_matter =
            survey.mentions("args") && pools.iter().any(|pool| survey.mentions(&pool.name));
        let (mut dice, mut known) = (Dice::new(0, hop), HashSet::new());
        let draws = (0..if may_matter { DRAWS } else { 1 }).map(move |draw| match &given {
            Some(given) => given.clone(),
            None if draw == 0 => drawn(&pools, None),
            None => drawn(&pools, Some(&mut dice)),
        });
        draws.filter(move |args| known.insert(args.clone())).map(|args| {
            Step::of(capability, capability.matches.clone().into_iter().chain(args).collect())
        })
    }
}

/// Picks a value for each argument: at random, or the first candidate if there is no generator.
fn drawn(pools: &[Pool], mut dice: Option<&mut Dice>) -> Object {
    let value = |pool: &Pool| {
        let may_be_left_out = pool.is_optional && !pool.is_id && !pool.is_summed;
        let value = match &mut dice {
            Some(dice) => dice.pick(&pool.values).filter(|_| !may_be_left_out || dice.chance(50)),
            None => pool.values.first().filter(|_| !may_be_left_out),
        };
        Some((pool.name.clone(), value?.clone()))
    };
    pools.iter().filter_map(value).collect()
}
