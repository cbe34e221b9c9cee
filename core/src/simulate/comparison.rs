//! Evaluates the same calls against two policies, and counts the decisions that differ.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::replay::{LogReplay, ReplayResult, UNKNOWN_AGENT, Uncertainty};
use crate::id::Time;
use crate::policy::Policy;
use crate::record::{Decision, Outcome, Record};
use crate::refusal::Code;

/// The most groups of changed calls in a report. Calls of further groups count only in the total.
const MAX_GROUPS: usize = 1000;
const MAX_EXAMPLES: usize = 5;

/// Passes each record of an audit log to a callback. Every call reads the log from its start.
pub type RecordSource<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&Record)) -> std::io::Result<()>;

/// How the decisions on a set of calls differ between two policies.
#[derive(Default, Serialize)]
pub struct ReplayReport {
    pub calls: usize,
    pub different: usize,
    pub shifts: Vec<DecisionChange>,
    /// How many calls could not be decided again, by reason.
    pub unsure: BTreeMap<Uncertainty, usize>,
}

/// A group of calls with the same chain and capability, whose decision changes in the same way.
#[derive(Serialize)]
pub struct DecisionChange {
    pub chain: Vec<String>,
    pub capability: String,
    pub before: Decision,
    pub after: Decision,
    /// The code of whichever decision is a refusal, or of the new one if both are.
    pub code: Option<Code>,
    pub cause: Option<String>,
    pub count: usize,
    /// The ids of the first few calls.
    pub calls: Vec<String>,
}

/// What groups changed calls: the chain, the capability, both decisions and the refusal code.
type ChangeKey = (Vec<String>, String, [&'static str; 2], Option<&'static str>);

/// Replays calls against an old and a new policy. Each policy has its own rule state, which holds
/// only the calls that it admitted.
pub struct PolicyComparison {
    /// If `None`, the old decision is `allow` for each call that was forwarded outside a campaign.
    old: Option<LogReplay>,
    new: LogReplay,
    /// The position of each group in [`ReplayReport::shifts`].
    groups: HashMap<ChangeKey, usize>,
}

/// The old and the new policy's decisions on a call, or why they are unknown.
pub struct DecisionPair(Result<(ReplayedDecision, ReplayedDecision), Uncertainty>);

impl DecisionPair {
    pub fn decisions(&self) -> (&'static str, &'static str) {
        let to_names = |(before, after): &(ReplayedDecision, ReplayedDecision)| {
            (before.decision.as_str(), after.decision.as_str())
        };
        self.0.as_ref().map_or(("unsure", "unsure"), to_names)
    }
}

impl PolicyComparison {
    /// Compares calls as they arrive. Report how each one ends with [`Self::end`].
    pub fn live(old: &Policy, new: &Policy) -> Self {
        Self {
            old: Some(LogReplay::new(old).into_live()),
            new: LogReplay::new(new).into_live(),
            groups: HashMap::new(),
        }
    }

    pub fn end(&mut self, call: &str, outcome: Outcome, summary: &str, time: Time) {
        for replay in self.old.iter_mut().chain([&mut self.new]) {
            replay.end(call, outcome, summary, time);
        }
    }

    /// Evaluates the call against both policies. Returns `None` for a record that no policy
    /// decides.
    pub fn decide(&mut self, record: &Record) -> Option<DecisionPair> {
        let before = match &mut self.old {
            Some(old) => extract_decision(old.replay(record)),
            None if record.fuzzing || record.decision.stops_call() => return None,
            None => Ok(Some(ReplayedDecision {
                decision: Decision::Allow,
                refusal: None,
                capability: None,
            })),
        };
        match (before, extract_decision(self.new.replay(record))) {
            (Ok(Some(before)), Ok(Some(after))) => Some(DecisionPair(Ok((before, after)))),
            (Ok(None), _) | (_, Ok(None)) => None,
            (Err(uncertainty), _) | (_, Err(uncertainty)) => Some(DecisionPair(Err(uncertainty))),
        }
    }

    /// Adds the call to the report. If its decision changed, returns the group that it was added
    /// to.
    pub fn add_to_report<'r>(
        &mut self,
        record: &Record,
        pair: DecisionPair,
        report: &'r mut ReplayReport,
    ) -> Option<&'r DecisionChange> {
        report.calls += 1;
        let (before, after) = match pair.0 {
            Ok(decisions) => decisions,
            Err(uncertainty) => {
                *report.unsure.entry(uncertainty).or_default() += 1;
                return None;
            }
        };
        if before.decision == after.decision {
            return None;
        }
        report.different += 1;
        let capability = after.capability.or(before.capability).unwrap_or_else(|| record.target());
        let (code, cause) = after.refusal.or(before.refusal).unzip();
        let (chain, before, after) = (record.chain.clone(), before.decision, after.decision);
        let key = (
            chain.clone(),
            capability.clone(),
            [before, after].map(Decision::as_str),
            code.map(Code::as_str),
        );
        if !self.groups.contains_key(&key) && self.groups.len() < MAX_GROUPS {
            self.groups.insert(key.clone(), report.shifts.len());
            report.shifts.push(DecisionChange {
                chain,
                capability,
                before,
                after,
                code,
                cause,
                count: 0,
                calls: Vec::new(),
            });
        }
        let change = report.shifts.get_mut(*self.groups.get(&key)?)?;
        change.count += 1;
        if change.count <= MAX_EXAMPLES {
            change.calls.push(record.call.clone());
        }
        Some(change)
    }
}

/// One policy's decision on a call.
struct ReplayedDecision {
    decision: Decision,
    refusal: Option<(Code, String)>,
    capability: Option<String>,
}

/// Extracts the decision from a replayed call. Returns `Ok(None)` for a record that no policy
/// decides.
fn extract_decision(result: ReplayResult) -> Result<Option<ReplayedDecision>, Uncertainty> {
    let refused = |cause: &str| {
        Ok(Some(ReplayedDecision {
            decision: Decision::Deny,
            refusal: Some((Code::NotAllowed, cause.to_owned())),
            capability: None,
        }))
    };
    match result {
        ReplayResult::Skipped => Ok(None),
        ReplayResult::Unreadable(UNKNOWN_AGENT) => {
            refused("the policy does not define the caller or the callee")
        }
        ReplayResult::Orphaned(None) => refused("an earlier call in its chain is refused"),
        ReplayResult::Orphaned(Some(uncertainty))
        | ReplayResult::Unreadable(uncertainty)
        | ReplayResult::Decided { uncertainty: Some(uncertainty), .. } => Err(uncertainty),
        ReplayResult::Decided { decided, .. } => Ok(Some(ReplayedDecision {
            decision: decided.decision,
            capability: decided
                .observed
                .capability()
                .map(|capability| capability.name().to_owned()),
            refusal: decided.refusal.as_ref().map(|refusal| {
                let rule = refusal.rule.as_ref().map(|rule| format!(" (rule `{rule}`)"));
                (refusal.code, format!("{}{}", refusal.cause, rule.unwrap_or_default()))
            }),
        })),
    }
}

/// Replays a log against both policies. The report lists refusals first, the most frequent on top.
pub fn replay_log(
    old: Option<&Policy>,
    new: &Policy,
    log: RecordSource<'_>,
) -> std::io::Result<ReplayReport> {
    let mut comparison = PolicyComparison {
        old: old.map(LogReplay::new),
        new: LogReplay::new(new),
        groups: HashMap::new(),
    };
    let mut report = ReplayReport::default();
    log(&mut |record: &Record| {
        if let Some(pair) = comparison.decide(record) {
            comparison.add_to_report(record, pair, &mut report);
        }
    })?;
    report
        .shifts
        .sort_by_key(|change| (!change.after.stops_call(), std::cmp::Reverse(change.count)));
    Ok(report)
}
