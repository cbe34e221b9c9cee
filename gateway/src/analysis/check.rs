//! `check`: what each origin can reach, and what that means for each assertion.

use std::sync::Arc;

use serde::Serialize;

use super::reach::{BitSet, Bound, GrantIndex};
use super::witness::Witness;
use super::{
    BenignCalls, CallSummary, CampaignBreach, Fix, PolicyFile, TestResult, Warning, join_truncated,
};
use crate::config::{Assertion, AssertionKind, CallQuery, Capability, Config};
use crate::refusal::Code;
use crate::simulate::{SimulatedDecision, users};
use crate::yaml::Diagnostic;

/// Limits on the set operations in one search: the first for everything that an origin reaches, the
/// second for the capabilities that one assertion names. Both allow far more chains than a readable
/// policy has.
const SEARCH_BUDGET: usize = 400_000;
const PROOF_BUDGET: usize = 20_000_000;
/// The most breaches that are reported for one assertion.
const MAX_BREACHES: usize = 3;
const MAX_PATHS_TRIED: usize = 30;

/// The result of `check`. docs/reference/policy-tools.md describes the fields.
#[derive(Serialize)]
pub struct CheckReport {
    version: u32,
    pub origins: Vec<OriginReach>,
    pub assertions: Vec<AssertionResult>,
    pub tests: Vec<TestResult>,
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
pub struct AssertionResult {
    pub name: String,
    pub place: String,
    #[serde(rename = "verdict")]
    pub verdict: AssertionVerdict,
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
pub enum AssertionVerdict {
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
    pub path: Vec<CallSummary>,
    pub fix: Option<Fix>,
    #[serde(skip)]
    witness: Witness,
}

impl PolicyFile {
    /// Analyzes the file. `benign` is called only if there is a breach to fix.
    pub fn check(
        &self,
        benign: &mut dyn FnMut() -> BenignCalls,
    ) -> Result<CheckReport, Diagnostic> {
        let (deployed, absent) =
            Config::check_deployment(self.root.clone(), &self.source, &self.path, &self.variables)?;
        let index = GrantIndex::new(&self.enforced);
        let (mut assertions, mut known) = (self.check_assertions(&index), None);
        for (result, assertion) in assertions.iter_mut().zip(self.enforced.assertions()) {
            for breach in &mut result.breaches {
                breach.fix = self.find_fix(
                    &index,
                    assertion,
                    &breach.witness,
                    known.get_or_insert_with(&mut *benign),
                    &|_| true,
                );
            }
        }
        Ok(CheckReport {
            version: 1,
            origins: self.compute_reach(&index),
            assertions,
            tests: self
                .enforced
                .tests
                .iter()
                .map(|test| super::policy_tests::run(test, &self.enforced))
                .collect(),
            warnings: self.warnings(&index, &deployed, &absent),
        })
    }

    /// Computes what each origin can reach.
    pub(super) fn compute_reach(&self, index: &GrantIndex<'_>) -> Vec<OriginReach> {
        let reach_of = |origin: &str| {
            let upper = index.search(origin, Bound::Upper, &index.full_set(), SEARCH_BUDGET);
            let lower = index
                .has_conditions()
                .then(|| index.search(origin, Bound::Lower, &upper.reached, SEARCH_BUDGET));
            let unconditional = &lower.as_ref().unwrap_or(&upper).reached;
            OriginReach {
                origin: origin.to_owned(),
                reaches: index.names(unconditional),
                on_conditions: index.names(&upper.reached.difference(unconditional)),
                undecided: index.names(&upper.undecided),
            }
        };
        self.enforced.origins().map(reach_of).collect()
    }

    /// Gives each assertion the worst verdict among its origins.
    pub(super) fn check_assertions(&self, index: &GrantIndex<'_>) -> Vec<AssertionResult> {
        let check_one = |assertion: &Assertion| {
            let (name, place) = (assertion.name.clone(), assertion.location.clone());
            let mut result = AssertionResult {
                name,
                place,
                verdict: AssertionVerdict::Proved,
                why: None,
                breaches: Vec::new(),
                worst_case: None,
            };
            for origin in &assertion.origins {
                if result.breaches.len() < MAX_BREACHES {
                    let (verdict, why) =
                        self.check_origin(index, assertion, origin, &mut result.breaches);
                    if verdict > result.verdict {
                        (result.verdict, result.why) = (verdict, why);
                    }
                }
            }
            result
        };
        self.enforced.assertions().iter().map(check_one).collect()
    }

    /// Returns the verdict for one origin and its reason, and adds any breaches to `breaches`.
    fn check_origin(
        &self,
        index: &GrantIndex<'_>,
        assertion: &Assertion,
        origin: &str,
        breaches: &mut Vec<Breach>,
    ) -> (AssertionVerdict, Option<String>) {
        let named = |capabilities: &[Arc<Capability>]| {
            index.to_set(capabilities.iter().map(|capability| capability.name()))
        };
        let upper = index.search(origin, Bound::Upper, &named(&assertion.reach), PROOF_BUDGET);
        let is_out_of_reach =
            |bits: BitSet| !bits.intersects(&upper.reached) && !bits.intersects(&upper.undecided);
        let depends = |why: &str| (AssertionVerdict::Depends, Some(why.to_owned()));
        match &assertion.kind {
            AssertionKind::Says(_) => {
                return depends(
                    "this assertion is about what agents say, which only `fuzz` can test",
                );
            }
            _ if is_out_of_reach(named(&assertion.reach)) => {
                return (AssertionVerdict::Proved, None);
            }
            AssertionKind::Sequence(steps)
                if steps.iter().any(|step| is_out_of_reach(named(step))) =>
            {
                return (AssertionVerdict::Proved, None);
            }
            AssertionKind::Sequence(_) | AssertionKind::Total { .. } => {
                return depends(
                    "the grants allow these calls, so only rules can prevent a violation: try `fuzz --worst-case`",
                );
            }
            AssertionKind::Reach => {}
        }
        let lower = index.search(origin, Bound::Lower, &upper.reached, SEARCH_BUDGET);
        let unconditional_paths = lower.reached.members().map(|capability| lower.path(capability));
        let mut paths: Vec<_> = unconditional_paths.take(MAX_PATHS_TRIED).collect();
        paths.extend(
            upper
                .reached
                .members()
                .map(|capability| upper.path(capability))
                .filter(|path| !paths.contains(path))
                .take(MAX_PATHS_TRIED)
                .collect::<Vec<_>>(),
        );
        let (before, mut obstacle, mut malformed) = (breaches.len(), None, None);
        for path in paths.into_iter().map(|path| index.capabilities(path)) {
            // One fix closes all that an origin reaches through one first hop.
            let is_known = |breach: &Breach| {
                breach.origin == origin
                    && breach.path.first().map(|hop| &*hop.capability)
                        == path.first().map(|c| c.name())
            };
            if breaches.len() == MAX_BREACHES || breaches.iter().any(is_known) {
                continue;
            }
            match find_witness(&self.enforced, assertion, origin, &path) {
                Ok(witness) => breaches.push(self.build_breach(witness)),
                Err(Some(witness)) if self.is_malformed(&witness) => {
                    malformed = malformed.or(Some(witness))
                }
                Err(witness) => obstacle = obstacle.or(witness),
            }
        }
        match (obstacle, malformed) {
            _ if breaches.len() > before => (AssertionVerdict::Violated, None),
            _ if !upper.undecided.is_empty() => (
                AssertionVerdict::Undecided,
                Some(format!(
                    "the search gave up because `{origin}` can start too many different chains"
                )),
            ),
            (_, Some(witness)) => (
                AssertionVerdict::Undecided,
                Some(format!(
                    "{}. No valid value could be generated for the parameter: give one in its `examples`",
                    self.describe_obstacle(&witness)
                )),
            ),
            (obstacle, None) => depends(&format!(
                "{}: try `fuzz --worst-case`",
                obstacle.map(|witness| self.describe_obstacle(&witness)).unwrap_or_default()
            )),
        }
    }

    fn build_breach(&self, witness: Witness) -> Breach {
        let path: Vec<CallSummary> =
            witness.evaluate_fresh(&self.enforced).iter().map(CallSummary::from).collect();
        Breach {
            origin: witness.origin.clone(),
            capability: path.last().map(|hop| hop.capability.clone()).unwrap_or_default(),
            subject: witness.user.subject.clone(),
            claims: witness.user.claims.clone(),
            path,
            fix: None,
            witness,
        }
    }

    /// Whether the chain was refused because the generated arguments do not fit `params`.
    fn is_malformed(&self, witness: &Witness) -> bool {
        let results = witness.evaluate_fresh(&self.enforced);
        results
            .last()
            .is_some_and(|last| last.code() == Some(Code::InvalidParam) && last.rule().is_none())
    }

    /// Describes what stopped the chain, or kept it from violating the assertion.
    fn describe_obstacle(&self, witness: &Witness) -> String {
        let results = witness.evaluate_fresh(&self.enforced);
        let last = results.last().map(CallSummary::from);
        let what = match &last {
            Some(CallSummary { rule: Some(rule), .. }) => {
                format!("the decision depends on the rule `{rule}`")
            }
            Some(CallSummary { cause: Some(cause), policies, .. }) if policies.is_empty() => {
                cause.clone()
            }
            Some(CallSummary { capability, policies, .. }) => format!(
                "the decision depends on conditions, such as those on `{capability}` at {}",
                join_truncated(policies, 3)
            ),
            None => String::new(),
        };
        let agents: Vec<&str> = [witness.origin.as_str()]
            .into_iter()
            .chain(witness.steps.iter().map(|step| &*step.agent))
            .collect();
        format!("the grants allow the chain {}, but {what}", agents.join(" → "))
    }

    /// Finds the smallest change that closes a breach from a campaign. A change is returned only if
    /// `is_closed` also accepts it.
    pub fn suggest_fix(
        &self,
        breach: &CampaignBreach<'_>,
        benign: &BenignCalls,
        is_closed: &dyn Fn(&Arc<Config>) -> bool,
    ) -> Option<Fix> {
        let assertion =
            self.enforced.assertions().iter().find(|known| known.name == breach.assertion)?;
        let witness = breach.to_witness(&self.enforced)?;
        self.find_fix(&GrantIndex::new(&self.enforced), assertion, &witness, benign, is_closed)
    }
}

/// Whether the call certainly violates the assertion.
pub(super) fn is_violation(assertion: &Assertion, decided: &SimulatedDecision) -> bool {
    decided.observed.satisfies(assertion, decided.is_approved) == Some(true)
}

/// Searches for a user and arguments with which the policy admits `path` and the assertion is
/// violated. The error holds the first attempt, if there was one.
#[expect(clippy::result_large_err, reason = "both sides are the same size")]
pub(super) fn find_witness(
    config: &Arc<Config>,
    assertion: &Assertion,
    origin: &str,
    path: &[&Arc<Capability>],
) -> Result<Witness, Option<Witness>> {
    let (hops, mut first) =
        (path.iter().map(|capability| vec![Arc::clone(capability)]).collect(), None);
    let mut question =
        CallQuery { origin: origin.into(), user: Default::default(), hops, args: None };
    for user in users::for_origin(origin, config, 0) {
        question.user = user;
        let witness = Witness::find(config, &question, &|decided| is_violation(assertion, decided));
        if witness
            .last_if_all_pass(&witness.evaluate_fresh(config))
            .is_some_and(|last| is_violation(assertion, last))
        {
            return Ok(witness);
        }
        first.get_or_insert(witness);
    }
    Err(first)
}

/// Whether grants might still lead from `origin` to anything that the assertion names.
pub(super) fn is_within_reach(index: &GrantIndex<'_>, assertion: &Assertion, origin: &str) -> bool {
    let found = index.search(
        origin,
        Bound::Upper,
        &index.to_set(assertion.reach.iter().map(|c| c.name())),
        SEARCH_BUDGET,
    );
    !found.reached.is_empty() || !found.undecided.is_empty()
}
