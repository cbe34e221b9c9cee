//! Puts the same calls to two policies, and counts where they differ.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::Log;
use super::retrial::{Doubt, Retrial, Retried, UNKNOWN_AGENT};
use crate::audit::{Decision, Outcome, Record};
use crate::config::Config;
use crate::id::Time;
use crate::refusal::Code;

/// Past this many kinds of call, more are counted and not told apart.
const MOST_KINDS: usize = 1000;
const EXAMPLES: usize = 5;

#[derive(Default, Serialize)]
pub struct Recorded {
    pub calls: usize,
    pub different: usize,
    pub shifts: Vec<Shift>,
    /// How many calls could not be decided again, by reason.
    pub unsure: BTreeMap<Doubt, usize>,
}

/// Calls of one chain and capability that change in one way.
#[derive(Serialize)]
pub struct Shift {
    pub chain: Vec<String>,
    pub capability: String,
    pub before: Decision,
    pub after: Decision,
    /// Of whichever of the two is a refusal, and of the later if both are.
    pub code: Option<Code>,
    pub cause: Option<String>,
    pub count: usize,
    /// The ids of the first few.
    pub calls: Vec<String>,
}

type Kind = (Vec<String>, String, [&'static str; 2], Option<&'static str>);

/// Each policy's rules remember only what that policy has admitted.
pub(crate) struct Contest {
    /// Without it, each call of real use that was forwarded counts as allowed before.
    old: Option<Retrial>,
    new: Retrial,
    /// The position of each kind of call among the shifts.
    kinds: HashMap<Kind, usize>,
}

/// What the old policy and the new one make of a call.
pub(crate) struct Ruling(Result<(Ruled, Ruled), Doubt>);

impl Ruling {
    pub(crate) fn decisions(&self) -> (&'static str, &'static str) {
        let words =
            |(before, after): &(Ruled, Ruled)| (before.decision.as_str(), after.decision.as_str());
        self.0.as_ref().map_or(("unsure", "unsure"), words)
    }
}

impl Contest {
    /// For calls that are still running. [`Contest::end`] tells how each one ends.
    pub(crate) fn live(old: &Config, new: &Config) -> Self {
        Self {
            old: Some(Retrial::new(old).live()),
            new: Retrial::new(new).live(),
            kinds: HashMap::new(),
        }
    }

    pub(crate) fn end(&mut self, call: &str, outcome: Outcome, summary: &str, time: Time) {
        self.old
            .iter_mut()
            .chain([&mut self.new])
            .for_each(|side| side.end(call, outcome, summary, time));
    }

    /// `None` for a record that no policy decides.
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

    /// Returns the shift that the call was counted under.
    pub(crate) fn count<'r>(
        &mut self,
        record: &Record,
        ruling: Ruling,
        recorded: &'r mut Recorded,
    ) -> Option<&'r Shift> {
        recorded.calls += 1;
        let ruled = ruling.0.map_err(|doubt| *recorded.unsure.entry(doubt).or_default() += 1);
        let (before, after) =
            ruled.ok().filter(|(before, after)| before.decision != after.decision)?;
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
        shift.calls.extend((shift.count <= EXAMPLES).then(|| record.call.clone()));
        Some(shift)
    }
}

struct Ruled {
    decision: Decision,
    refusal: Option<(Code, String)>,
    capability: Option<String>,
}

/// `Ok(None)` for a record that no policy decides.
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
        Retried::Unreadable(UNKNOWN_AGENT) => refused("the file does not have this agent"),
        Retried::Orphaned(None) => refused("a call that led to it is refused"),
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
