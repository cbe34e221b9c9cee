//! `breaker`: after the same error `failures` times in a row, no call for `cooldown`.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Occasion, Ruling};
use crate::audit::Outcome;
use crate::id::{CallId, Time};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::Change;

/// Errors this far apart are not in a row.
const REMEMBERED: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub(crate) struct Breaker {
    pub(crate) failures: usize,
    pub(crate) cooldown: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Streak {
    error: Digest,
    length: usize,
    /// Set while the breaker is open. Once it has passed, one call may try.
    rests_until: Option<Time>,
    pub(crate) opened_by: Option<CallId>,
    pub(crate) kept_until: Time,
}

impl Streak {
    fn rest(&mut self, until: Time) {
        (self.rests_until, self.kept_until) = (Some(until), until + REMEMBERED);
    }
}

impl Breaker {
    pub(super) fn check(self, at: &Occasion<'_>) -> Ruling {
        let rests_until = at.cell::<Streak>().and_then(|streak| streak.rests_until);
        let rest = rests_until.filter(|until| at.now < *until).map(|until| until.since(at.now));
        let (key, call, origin, keys) = (at.key, at.call, at.origin().clone(), Arc::clone(at.keys));
        let is_trial = rests_until.is_some();
        let takes_the_turn = is_trial && rest.is_none();
        let rest_for = move |length| {
            Change::amend(key, move |streak: &mut Streak, now| streak.rest(now + length))
        };

        let ruling = Ruling::new(takes_the_turn.then(|| rest_for(self.cooldown)), move |ending| {
            match (ending.error, ending.outcome) {
                (Some(_), _) if is_trial => Some(rest_for(self.cooldown)),
                (Some(error), _) => {
                    let error = keys.digest([error]);
                    let count = move |streak: &mut _, now| self.count(streak, error, call, now);
                    Some(Change::edit(key, &origin, count))
                }
                // A call from before the breaker opened says nothing about now.
                (None, Outcome::Succeeded) => {
                    Some(Change::edit(key, &origin, move |streak: &mut Option<Streak>, _| {
                        streak.take_if(|streak| is_trial || streak.rests_until.is_none());
                    }))
                }
                (None, _) => takes_the_turn.then(|| rest_for(Duration::ZERO)),
            }
        });
        let objection = rest.map(|rest| {
            let cause = format!(
                "`{}` failed in the same way {} times in a row, and is left alone for another {} s",
                at.facts.capability.name,
                self.failures,
                rest.as_millis().div_ceil(1000),
            );
            Refusal::new(Code::CircuitOpen, cause)
        });
        Ruling { objection, ..ruling }
    }

    fn count(self, cell: &mut Option<Streak>, error: Digest, call: CallId, now: Time) {
        if cell.as_ref().is_some_and(|streak| streak.rests_until.is_some()) {
            return;
        }
        let length =
            1 + cell.as_ref().filter(|streak| streak.error == error).map_or(0, |s| s.length);
        let streak = Streak {
            error,
            length,
            rests_until: None,
            opened_by: None,
            kept_until: now + REMEMBERED,
        };
        let streak = cell.insert(streak);
        if length >= self.failures {
            streak.opened_by = Some(call);
            streak.rest(now + self.cooldown);
        }
    }
}
