//! `check`: what each origin can reach, and what that means for each assertion.

use std::sync::Arc;

use reachgate_core::catalog::Capability;
use reachgate_core::policy::{Assertion, AssertionKind};
use reachgate_core::refusal::Code;
use reachgate_core::text::join_truncated;
use serde::Serialize;

use super::reach::{BitSet, Bound, GrantIndex, PROOF_BUDGET, SEARCH_BUDGET};
use super::witness::{Witness, find_witness};
use super::{BenignCalls, CallSummary, CampaignBreach, Fix, PolicyFile, TestResult, Warning};
use crate::warnings::SettingsWarnings;
use crate::worst_case::{Playback, SearchOptions, find_breach};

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
    pub claims: reachgate_core::json::Object,
    pub path: Vec<CallSummary>,
    pub fix: Option<Fix>,
    #[serde(skip)]
    witness: Witness,
}

impl PolicyFile {
    /// Analyzes the file. `benign` is called only if there is a breach to fix.
    pub fn check(
        &self,
        settings: &SettingsWarnings,
        benign: &mut dyn FnMut() -> BenignCalls,
    ) -> CheckReport {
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
            if let Some(breach) = self.search_worst_case(assertion, result) {
                let benign = known.get_or_insert_with(&mut *benign);
                result.worst_case = Some(self.describe_worst_case(&breach, benign));
            }
        }
        CheckReport {
            version: 1,
            origins: self.compute_reach(&index),
            assertions,
            tests: self
                .plan
                .tests
                .iter()
                .map(|test| super::policy_tests::run(test, &self.enforced))
                .collect(),
            warnings: self.warnings(&index, settings),
        }
    }

    /// Runs a short worst-case search if the assertion was neither proved nor violated by a single
    /// chain. It updates the verdict, and returns any breach.
    fn search_worst_case(
        &self,
        assertion: &Assertion,
        result: &mut AssertionResult,
    ) -> Option<Playback> {
        let is_open =
            matches!(result.verdict, AssertionVerdict::Depends | AssertionVerdict::Undecided);
        if !is_open || assertion.needs_agents() {
            return None;
        }
        for origin in &assertion.origins {
            match find_breach(
                SearchOptions::default(),
                &self.enforced,
                &self.plan,
                assertion,
                origin,
            ) {
                Ok(Some(breach)) => {
                    (result.verdict, result.why) = (AssertionVerdict::Violated, None);
                    return Some(breach);
                }
                Err(reason) if result.verdict == AssertionVerdict::Depends => {
                    (result.verdict, result.why) = (AssertionVerdict::Undecided, Some(reason));
                }
                Ok(None) | Err(_) => {}
            }
        }
        None
    }

    fn describe_worst_case(&self, playback: &Playback, benign: &BenignCalls) -> WorstCase {
        let Playback { scenario, assertion, path, .. } = playback;
        let breach = CampaignBreach {
            assertion,
            origin: &scenario.origin,
            user: scenario.user.clone(),
            path: path
                .iter()
                .map(|hop| (hop.capability.as_deref().unwrap_or(""), &hop.args))
                .collect(),
            scenario: Some(scenario),
        };
        WorstCase {
            steps: scenario.describe_steps(),
            fix: self.suggest_fix(&breach, benign, SearchOptions::default()),
        }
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
            AssertionKind::CrossUser => {
                return depends(
                    "this assertion is about whose objects the agents use, which only `fuzz` can test",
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
            AssertionKind::Flow(_) => {
                return depends(
                    "the grants allow these calls, so only a `provenance` rule can keep a planted value out of them",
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
            match find_witness(&self.enforced, &self.plan, assertion, origin, &path) {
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
}
