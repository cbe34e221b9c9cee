//! `breaker`: refuses calls for `cooldown` after the same error occurs `failures` times in a row.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Occasion, Ruling};
use crate::audit::Outcome;
use crate::config::Name;
use crate::id::{CallId, Time};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Key};

/// Errors that are further apart than this do not count as consecutive.
const REMEMBERED: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Breaker {
    pub(crate) failures: usize,
    pub(crate) cooldown: Duration,
}

/// A run of identical errors, and whether it has opened the breaker.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Streak {
    error: Digest,
    length: usize,
    /// The end of the cooldown, set while the breaker is open. After this time, one call may try
    /// again.
    rests_until: Option<Time>,
    pub(crate) opened_by: Option<CallId>,
    pub(crate) kept_until: Time,
}

/// What is needed to count one call's outcome in one breaker. It is data rather than a closure,
/// because a task can end on another replica.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BreakerCount {
    pub(crate) rule: Name,
    pub(crate) key: Key,
    breaker: Breaker,
    call: CallId,
    /// The breaker was open, and this is the one call that may try.
    is_trial: bool,
}

impl BreakerCount {
    /// The change for a call that ended with `error`, or with success.
    pub(crate) fn ended(&self, origin: &Name, error: Option<Digest>) -> Change {
        let Self { key, breaker, call, is_trial, .. } = *self;
        match error {
            Some(_) if is_trial => rest_for(key, breaker.cooldown),
            Some(error) => Change::edit(key, origin, move |streak, now| {
                breaker.count(streak, error, call, now)
            }),
            // A call from before the breaker opened says nothing about now.
            None => Change::edit(key, origin, move |streak: &mut Option<Streak>, _| {
                streak.take_if(|streak| is_trial || streak.rests_until.is_none());
            }),
        }
    }
}

fn rest_for(key: Key, length: Duration) -> Change {
    Change::amend(key, move |streak: &mut Streak, now| streak.rest(now + length))
}

impl Streak {
    fn rest(&mut self, until: Time) {
        (self.rests_until, self.kept_until) = (Some(until), until + REMEMBERED);
    }
}

impl Breaker {
    pub(crate) fn count_for(self, at: &Occasion<'_>) -> BreakerCount {
        let is_trial = at.cell::<Streak>().is_some_and(|streak| streak.rests_until.is_some());
        let rule = at.rule.name.clone();
        BreakerCount { rule, key: at.key, breaker: self, call: at.call, is_trial }
    }

    pub(super) fn check(self, at: &Occasion<'_>) -> Ruling {
        let rests_until = at.cell::<Streak>().and_then(|streak| streak.rests_until);
        let rest = rests_until.filter(|until| at.now < *until).map(|until| until.since(at.now));
        let (key, origin, keys) = (at.key, at.origin().clone(), Arc::clone(at.keys));
        let count = self.count_for(at);
        let takes_the_turn = count.is_trial && rest.is_none();
        let turn = takes_the_turn.then(|| rest_for(key, self.cooldown));
        let ruling = Ruling::new(turn, move |ending| match (ending.error, ending.outcome) {
            (Some(error), _) => Some(count.ended(&origin, Some(keys.digest([error])))),
            // It counts when its task ends.
            (None, _) if ending.is_unfinished => None,
            (None, Outcome::Succeeded) => Some(count.ended(&origin, None)),
            (None, _) => takes_the_turn.then(|| rest_for(key, Duration::ZERO)),
        });
        let objection = rest.map(|rest| {
            let cause = format!(
                "`{}` failed in the same way {} times in a row, so calls to it are refused for another {} s",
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
