//! `reconcile`: no write while an earlier one is in flight or of unknown outcome.
//!
//! A write takes a hold when it is admitted, and only a success or a refusal releases it. So if the
//! gateway dies, the write's outcome stays unknown without any further step.

use super::by::Spelling;
use super::{Occasion, Ruling};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Hold, Holds, Origins};

pub(super) fn check(at: &Occasion<'_>) -> Ruling {
    let (key, call) = (at.key, at.call);
    let origins = Origins {
        rule: at.rule.name.clone(),
        capability: at.facts.capability.name.clone(),
        task: at.config.scrubber.name(&at.facts.chain.task),
        time: at.now,
        exactly: exact_values(at),
    };
    let hold =
        Change::hold(key, at.origin(), Hold { origins: Some(Box::new(origins)), ..at.hold() });
    let ruling = Ruling::new(Some(hold), move |ending| {
        if ending.is_in_doubt {
            Some(Change::amend(key, move |holds: &mut Holds, _| holds.end_flight(call)))
        } else if ending.is_unfinished {
            None
        } else {
            Some(Change::release(key, vec![call]))
        }
    });
    let objection = at.state.holds(key, at.now).first().map(|earlier| {
        let cause = match (at.state.is_in_flight(earlier, at.now), at.rule.after.is_empty()) {
            (true, _) => "is still in flight".to_owned(),
            (false, true) => {
                "may or may not have taken effect, and an operator has to clear it".to_owned()
            }
            (false, false) => format!(
                "may or may not have taken effect, and {} has not succeeded since",
                at.rule.after_in_words()
            ),
        };
        Refusal::new(Code::OutcomeUnknown, format!("the earlier call {} {cause}", earlier.call))
    });
    Ruling { objection, ..ruling }
}

/// Lets a successful read clear the writes that had already ended when it began.
pub(super) fn learn(at: &Occasion<'_>) -> Ruling {
    let is_of_this = |hold: &&Hold| {
        let written = hold.origins.as_ref().and_then(|origins| origins.exactly);
        written.is_none() || written == exact_values(at)
    };
    let holds = at.state.holds(at.key, at.now).iter().filter(is_of_this);
    let ended: Vec<_> =
        holds.filter(|hold| !at.state.is_in_flight(hold, at.now)).map(|h| h.call).collect();
    if ended.is_empty() {
        return Ruling::default();
    }
    let clear = Change::release(at.key, ended);
    Ruling::new(None, move |ending| ending.is_success.then(|| clear.clone()))
}

fn exact_values(at: &Occasion<'_>) -> Option<Digest> {
    let parts = at.rule.key_parts(at.rule.by_in_order(), at.facts, Spelling::Exact);
    parts.ok().map(|parts| at.keys.digest(parts))
}
