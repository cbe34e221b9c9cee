//! `reconcile`: no write while an earlier one is in flight or of unknown outcome.
//!
//! A write takes its hold when it is admitted, and only a known outcome gives it back. So a
//! gateway that dies leaves it in doubt without having to do anything.

use super::{Occasion, Ruling};
use crate::audit::Outcome;
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Hold, Holds, Origins};

pub(super) fn check(at: &Occasion<'_>) -> Ruling {
    let (key, call) = (at.key, at.call);
    let origins = Origins {
        rule: at.rule.name.clone(),
        capability: at.facts.capability.name.clone(),
        task: at.config.scrubber.name(&at.facts.chain.task),
        time: at.now,
    };
    let hold =
        Change::hold(key, at.origin(), Hold { origins: Some(Box::new(origins)), ..at.hold() });
    let ruling = Ruling::new(Some(hold), move |ending| match ending.outcome {
        Outcome::Unknown => Some(Change::amend(key, move |holds: &mut Holds, _| {
            holds
                .0
                .iter_mut()
                .filter(|hold| hold.call == call)
                .for_each(|hold| hold.until = Time(0));
        })),
        _ if ending.is_unfinished => None,
        _ => Some(Change::release(key, vec![call])),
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

/// A read speaks only for the writes that had ended when it began.
pub(super) fn learn(at: &Occasion<'_>) -> Ruling {
    let holds = at.state.holds(at.key, at.now).iter();
    let ended: Vec<_> =
        holds.filter(|hold| !at.state.is_in_flight(hold, at.now)).map(|h| h.call).collect();
    if ended.is_empty() {
        return Ruling::default();
    }
    let clear = Change::release(at.key, ended);
    Ruling::new(None, move |ending| ending.is_success.then(|| clear.clone()))
}
