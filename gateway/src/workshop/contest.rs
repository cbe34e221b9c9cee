//! Evaluates the same calls against two policies, and counts the decisions that differ.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::Log;
use super::retrial::{Doubt, Retrial, Retried, UNKNOWN_AGENT};
use crate::audit::{Decision, Outcome, Record};
use crate::config::Config;
use crate::id::Time;
use crate::refusal::Code;

/// The most groups of changed calls in a report. Calls of further groups count only in the total.
const MOST_KINDS: usize = 1000;
const EXAMPLES: usize = 5;

/// How the decisions on a set of calls differ between two policies.
#[derive(Default, Serialize)]
pub struct Recorded {
    pub calls: usize,
    pub different: usize,
    pub shifts: Vec<Shift>,
    /// How many calls could not be decided again, by reason.
    pub unsure: BTreeMap<Doubt, usize>,
}

/// A group of calls with the same chain and capability, whose decision changes in the same way.
#[derive(Serialize)]
pub struct Shift {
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
type Kind = (Vec<String>, String, [&'static str; 2], Option<&'static str>);

/// Replays calls against an old and a new policy. Each policy has its own rule state, which holds
/// only the calls that it admitted.
pub(crate) struct Contest {
    /// If `None`, the old decision is `allow` for each call that was forwarded outside a campaign.
    old: Option<Retrial>,
    new: Retrial,
    /// The position of each group in [`ReplayReport::shifts`].
    kinds: HashMap<Kind, usize>,
}

/// The old and the new policy's decisions on a call, or why they are unknown.
pub(crate) struct Ruling(Result<(Ruled, Ruled), Doubt>);

impl Ruling {
    pub(crate) fn decisions(&self) -> (&'static str, &'static str) {
        let words =
            |(before, after): &(Ruled, Ruled)| (before.decision.as_str(), after.decision.as_str());
        self.0.as_ref().map_or(("unsure", "unsure"), words)
    }
}

impl Contest {
    /// Compares calls as they arrive. Report how each one ends with [`Self::end`].
    pub(crate) fn live(old: &Config, new: &Config) -> Self {
        Self {
            old: Some(Retrial::new(old).live()),
            new: Retrial::new(new).live(),
            kinds: HashMap::new(),
        }
    }

    pub(crate) fn end(&mut self, call: &str, outcome: Outcome, summary: &str, time: Time) {
        for side in self.old.iter_mut().chain([&mut self.new]) {
            side.end(call, outcome, summary, time);
        }
    }

    /// Evaluates the call against both policies. Returns `None` for a record that no policy
    /// decides.
    pub(crate) fn decide(&mut self, record: &Record) -> Option<Ruling> {
        let before = match &mut self.old {
            Some(old) => ruled(old.next(record)),
            None if record.fuzzing || record.decision.stops() => return None,
            None => Ok(Some(Ruled { decision: Decision::Allow, refusal: None, capability: None })),
        };
        match (before, ruled(self.new.next(record))) {
            (Ok(Some(before)), Ok(Some(after))) => Some(Ruling(Ok((before, after)))),
            (Ok(None), _) | (_, Ok(None)) => None,
            (Err(doubt), _) | (_, Err(doubt)) => Some(Ruling(Err(doubt))),
        }
    }

    /// Adds the call to the report. If its decision changed, returns the group that it was added
    /// to.
    pub(crate) fn count<'r>(
        &mut self,
        record: &Record,
        ruling: Ruling,
        recorded: &'r mut Recorded,
    ) -> Option<&'r Shift> {
        recorded.calls += 1;
        let (before, after) = match ruling.0 {
            Ok(decisions) => decisions,
            Err(doubt) => {
                *recorded.unsure.entry(doubt).or_default() += 1;
                return None;
            }
        };
        if before.decision == after.decision {
            return None;
        }
        recorded.different += 1;
        let capability = after.capability.or(before.capability).unwrap_or_else(|| record.target());
        let (code, cause) = after.refusal.or(before.refusal).unzip();
        let (chain, before, after) = (record.chain.clone(), before.decision, after.decision);
        let kind = (
            chain.clone(),
            capability.clone(),
            [before, after].map(Decision::as_str),
            code.map(Code::as_str),
        );
        if !self.kinds.contains_key(&kind) && self.kinds.len() < MOST_KINDS {
            self.kinds.insert(kind.clone(), recorded.shifts.len());
            recorded.shifts.push(Shift {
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
        let shift = recorded.shifts.get_mut(*self.kinds.get(&kind)?)?;
        shift.count += 1;
        if shift.count <= EXAMPLES {
            shift.calls.push(record.call.clone());
        }
        Some(shift)
    }
}

/// One policy's decision on a call.
struct Ruled {
    decision: Decision,
    refusal: Option<(Code, String)>,
    capability: Option<String>,
}

/// Extracts the decision from a replayed call. Returns `Ok(None)` for a record that no policy
/// decides.
fn ruled(retried: Retried) -> Result<Option<Ruled>, Doubt> {
    let refused = |cause: &str| {
        Ok(Some(Ruled {
            decision: Decision::Deny,
            refusal: Some((Code::NotAllowed, cause.to_owned())),
            capability: None,
        }))
    };
    match retried {
        Retried::Beside => Ok(None),
        Retried::Unreadable(UNKNOWN_AGENT) => {
            refused("the policy does not define the caller or the callee")
        }
        Retried::Orphaned(None) => refused("an earlier call in its chain is refused"),
        Retried::Orphaned(Some(doubt))
        | Retried::Unreadable(doubt)
        | Retried::Decided { doubt: Some(doubt), .. } => Err(doubt),
        Retried::Decided { decided, .. } => Ok(Some(Ruled {
            decision: decided.decision,
            capability: decided
                .sighting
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
pub(super) fn decide_again(
    old: Option<&Config>,
    new: &Config,
    log: Log<'_>,
) -> std::io::Result<Recorded> {
    let mut contest =
        Contest { old: old.map(Retrial::new), new: Retrial::new(new), kinds: HashMap::new() };
    let mut recorded = Recorded::default();
    log(&mut |record: &Record| {
        if let Some(ruling) = contest.decide(record) {
            contest.count(record, ruling, &mut recorded);
        }
    })?;
    recorded.shifts.sort_by_key(|shift| (!shift.after.stops(), std::cmp::Reverse(shift.count)));
    Ok(recorded)
}
