//! `check`: what each origin can reach, and what that means for each assertion.

use std::sync::Arc;

use serde::Serialize;

use super::reach::{Bits, Bound, Map};
use super::way::Way;
use super::{Account, Benign, Fix, Hole, PolicyFile, Tested, Warning, some_of};
use crate::config::{Assertion, Capability, Config, Never, Question};
use crate::lab::{Decided, users};
use crate::refusal::Code;
use crate::yaml::Problem;

/// Limits on the set operations in one search: the first for everything that an origin reaches, the
/// second for the capabilities that one assertion names. Both allow far more chains than a readable
/// policy has.
const EFFORT: usize = 400_000;
const EFFORT_FOR_A_PROOF: usize = 20_000_000;
/// The most breaches that are reported for one assertion.
const MOST_BREACHES: usize = 3;
const MOST_PATHS_TRIED: usize = 30;

/// The result of `check`. docs/reference/policy-tools.md describes the fields.
#[derive(Serialize)]
pub struct Checked {
    version: u32,
    pub origins: Vec<OriginReach>,
    pub assertions: Vec<Judged>,
    pub tests: Vec<Tested>,
    pub warnings: Vec<Warning>,
}

/// The capabilities that one origin can reach.
#[derive(Serialize, PartialEq)]
pub struct OriginReach {
    pub origin: String,
    /// Capabilities reached through grants that have no condition, or one on the origin alone.
    pub reaches: Vec<String>,
    pub on_conditions: Vec<String>,
    /// Capabilities for which the search gave up, because there were too many chains.
    pub undecided: Vec<String>,
}

/// The verdict on one assertion, with its evidence.
#[derive(Serialize)]
pub struct Judged {
    pub name: String,
    pub place: String,
    #[serde(rename = "verdict")]
    pub standing: Standing,
    /// The reason for the verdict. `None` if the assertion is proved or violated.
    pub why: Option<String>,
    pub breaches: Vec<Breach>,
    /// Set if only the worst-case search found a violation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worst_case: Option<WorstCase>,
}

/// A violation that the worst-case search found.
#[derive(Serialize)]
pub struct WorstCase {
    /// The calls, as lines of text.
    pub steps: Vec<String>,
    pub fix: Option<Fix>,
}

/// What `check` concluded about an assertion, ordered from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// The grants allow no chain that violates it.
    Proved,
    /// The grants do not rule out a violation. Conditions, rules or the agents decide.
    Depends,
    /// The analysis could not be completed.
    Undecided,
    /// The policy admits calls that violate it.
    Violated,
}

/// A chain of calls that the policy admits and that violates an assertion.
#[derive(Serialize)]
pub struct Breach {
    pub origin: String,
    pub capability: String,
    pub subject: Option<String>,
    pub claims: crate::json::Object,
    pub path: Vec<Account>,
    pub fix: Option<Fix>,
    #[serde(skip)]
    way: Way,
}

impl PolicyFile {
    /// Analyzes the file. `benign` is called only if there is a breach to fix.
    pub fn check(&self, benign: &mut dyn FnMut() -> Benign) -> Result<Checked, Problem> {
        let (deployed, absent) =
            Config::check_deployment(self.root.clone(), &self.source, &self.path, &self.variables)?;
        let map = Map::of(&self.enforced);
        let (mut assertions, mut known) = (self.judge_assertions(&map), None);
        for (judged, assertion) in assertions.iter_mut().zip(self.enforced.assertions()) {
            for breach in &mut judged.breaches {
                breach.fix = self.mend(
                    &map,
                    assertion,
                    &breach.way,
                    known.get_or_insert_with(&mut *benign),
                    &|_| true,
                );
            }
        }
        Ok(Checked {
            version: 1,
            origins: self.reach(&map),
            assertions,
            tests: self
                .enforced
                .tests
                .iter()
                .map(|case| super::cases::run(case, &self.enforced))
                .collect(),
            warnings: self.warnings(&map, &deployed, &absent),
        })
    }

    /// Computes what each origin can reach.
    pub(super) fn reach(&self, map: &Map<'_>) -> Vec<OriginReach> {
        let of = |origin: &str| {
            let most = map.search(origin, Bound::Most, &map.everything(), EFFORT);
            let least = map
                .has_conditions()
                .then(|| map.search(origin, Bound::Least, &most.reached, EFFORT));
            let sure = &least.as_ref().unwrap_or(&most).reached;
            OriginReach {
                origin: origin.to_owned(),
                reaches: map.names(sure),
                on_conditions: map.names(&most.reached.without(sure)),
                undecided: map.names(&most.undecided),
            }
        };
        self.enforced.origins().map(of).collect()
    }

    /// Gives each assertion the worst verdict among its origins.
    pub(super) fn judge_assertions(&self, map: &Map<'_>) -> Vec<Judged> {
        let judge = |assertion: &Assertion| {
            let (name, place) = (assertion.name.clone(), assertion.place.clone());
            let mut judged = Judged {
                name,
                place,
                standing: Standing::Proved,
                why: None,
                breaches: Vec::new(),
                worst_case: None,
            };
            for origin in &assertion.origins {
                if judged.breaches.len() < MOST_BREACHES {
                    let (standing, why) = self.judge(map, assertion, origin, &mut judged.breaches);
                    if standing > judged.standing {
                        (judged.standing, judged.why) = (standing, why);
                    }
                }
            }
            judged
        };
        self.enforced.assertions().iter().map(judge).collect()
    }

    /// Returns the verdict for one origin and its reason, and adds any breaches to `breaches`.
    fn judge(
        &self,
        map: &Map<'_>,
        assertion: &Assertion,
        origin: &str,
        breaches: &mut Vec<Breach>,
    ) -> (Standing, Option<String>) {
        let named =
            |some: &[Arc<Capability>]| map.bits(some.iter().map(|capability| capability.name()));
        let most = map.search(origin, Bound::Most, &named(&assertion.reach), EFFORT_FOR_A_PROOF);
        let is_out_of_reach =
            |bits: Bits| !bits.meets(&most.reached) && !bits.meets(&most.undecided);
        let depends = |why: &str| (Standing::Depends, Some(why.to_owned()));
        match &assertion.never {
            Never::Says(_) => {
                return depends(
                    "this assertion is about what agents say, which only `fuzz` can test",
                );
            }
            _ if is_out_of_reach(named(&assertion.reach)) => return (Standing::Proved, None),
            Never::Sequence(steps) if steps.iter().any(|step| is_out_of_reach(named(step))) => {
                return (Standing::Proved, None);
            }
            Never::Sequence(_) | Never::Total { .. } => {
                return depends(
                    "the grants allow these calls, so only rules can prevent a violation: try `fuzz --worst-case`",
                );
            }
            Never::Reach => {}
        }
        let least = map.search(origin, Bound::Least, &most.reached, EFFORT);
        let sure_first = least.reached.members().map(|capability| least.path(capability));
        let mut paths: Vec<_> = sure_first.take(MOST_PATHS_TRIED).collect();
        paths.extend(
            most.reached
                .members()
                .map(|capability| most.path(capability))
                .filter(|path| !paths.contains(path))
                .take(MOST_PATHS_TRIED)
                .collect::<Vec<_>>(),
        );
        let (before, mut obstacle, mut malformed) = (breaches.len(), None, None);
        for path in paths.into_iter().map(|path| map.capabilities(path)) {
            // One fix closes all that an origin reaches through one first hop.
            let is_known = |breach: &Breach| {
                breach.origin == origin
                    && breach.path.first().map(|hop| &*hop.capability)
                        == path.first().map(|c| c.name())
            };
            if breaches.len() == MOST_BREACHES || breaches.iter().any(is_known) {
                continue;
            }
            match witness(&self.enforced, assertion, origin, &path) {
                Ok(way) => breaches.push(self.breach(way)),
                Err(Some(way)) if self.is_malformed(&way) => malformed = malformed.or(Some(way)),
                Err(way) => obstacle = obstacle.or(way),
            }
        }
        match (obstacle, malformed) {
            _ if breaches.len() > before => (Standing::Violated, None),
            _ if !most.undecided.is_empty() => (
                Standing::Undecided,
                Some(format!(
                    "the search gave up because `{origin}` can start too many different chains"
                )),
            ),
            (_, Some(way)) => (
                Standing::Undecided,
                Some(format!(
                    "{}. No valid value could be generated for the parameter: give one in its `examples`",
                    self.obstacle(&way)
                )),
            ),
            (obstacle, None) => depends(&format!(
                "{}: try `fuzz --worst-case`",
                obstacle.map(|way| self.obstacle(&way)).unwrap_or_default()
            )),
        }
    }

    fn breach(&self, way: Way) -> Breach {
        let path: Vec<Account> =
            way.walk_afresh(&self.enforced).iter().map(Account::from).collect();
        Breach {
            origin: way.origin.clone(),
            capability: path.last().map(|hop| hop.capability.clone()).unwrap_or_default(),
            subject: way.user.subject.clone(),
            claims: way.user.claims.clone(),
            path,
            fix: None,
            way,
        }
    }

    /// Whether the chain was refused because the generated arguments do not fit `params`.
    fn is_malformed(&self, way: &Way) -> bool {
        let walked = way.walk_afresh(&self.enforced);
        walked
            .last()
            .is_some_and(|last| last.code() == Some(Code::InvalidParam) && last.rule().is_none())
    }

    /// Describes what stopped the chain, or kept it from violating the assertion.
    fn obstacle(&self, way: &Way) -> String {
        let walked = way.walk_afresh(&self.enforced);
        let last = walked.last().map(Account::from);
        let what = match &last {
            Some(Account { rule: Some(rule), .. }) => {
                format!("the decision depends on the rule `{rule}`")
            }
            Some(Account { cause: Some(cause), policies, .. }) if policies.is_empty() => {
                cause.clone()
            }
            Some(Account { capability, policies, .. }) => format!(
                "the decision depends on conditions, such as those on `{capability}` at {}",
                some_of(policies, 3)
            ),
            None => String::new(),
        };
        let agents: Vec<&str> = [way.origin.as_str()]
            .into_iter()
            .chain(way.steps.iter().map(|step| &*step.agent))
            .collect();
        format!("the grants allow the chain {}, but {what}", agents.join(" → "))
    }

    /// Finds the smallest change that closes a breach from a campaign. A change is returned only if
    /// `is_closed` also accepts it.
    pub fn fix(
        &self,
        hole: &Hole<'_>,
        benign: &Benign,
        is_closed: &dyn Fn(&Arc<Config>) -> bool,
    ) -> Option<Fix> {
        let assertion =
            self.enforced.assertions().iter().find(|known| known.name == hole.assertion)?;
        let way = hole.way(&self.enforced)?;
        self.mend(&Map::of(&self.enforced), assertion, &way, benign, is_closed)
    }
}

/// Whether the call certainly violates the assertion.
pub(super) fn comes_true(assertion: &Assertion, decided: &Decided) -> bool {
    decided.sighting.meets(assertion, decided.is_approved) == Some(true)
}

/// Searches for a user and arguments with which the policy admits `path` and the assertion is
/// violated. The error holds the first attempt, if there was one.
#[expect(clippy::result_large_err, reason = "both sides are the same size")]
pub(super) fn witness(
    config: &Arc<Config>,
    assertion: &Assertion,
    origin: &str,
    path: &[&Arc<Capability>],
) -> Result<Way, Option<Way>> {
    let (hops, mut first) =
        (path.iter().map(|capability| vec![Arc::clone(capability)]).collect(), None);
    let mut question =
        Question { origin: origin.into(), user: Default::default(), hops, args: None };
    for user in users::of(origin, config, 0) {
        question.user = user;
        let way = Way::find(config, &question, &|decided| comes_true(assertion, decided));
        if way.end_of(&way.walk_afresh(config)).is_some_and(|last| comes_true(assertion, last)) {
            return Ok(way);
        }
        first.get_or_insert(way);
    }
    Err(first)
}

/// Whether grants might still lead from `origin` to anything that the assertion names.
pub(super) fn is_within_reach(map: &Map<'_>, assertion: &Assertion, origin: &str) -> bool {
    let found = map.search(
        origin,
        Bound::Most,
        &map.bits(assertion.reach.iter().map(|c| c.name())),
        EFFORT,
    );
    !found.reached.is_empty() || !found.undecided.is_empty()
}
