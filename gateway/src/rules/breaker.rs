//! `breaker`: refuses calls for `cooldown` after the same error occurs `failures` times in a row.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{RuleContext, RuleResult};
use crate::audit::Outcome;
use crate::config::Name;
use crate::id::{CallId, Time};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Key};

/// Errors that are further apart than this do not count as consecutive.
const ERROR_TTL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Breaker {
    pub(crate) failures: usize,
    pub(crate) cooldown: Duration,
}

/// A run of identical errors, and whether it has opened the breaker.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BreakerState {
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
pub(crate) struct BreakerTicket {
    pub(crate) rule: Name,
    pub(crate) key: Key,
    breaker: Breaker,
    call: CallId,
    /// The breaker was open, and this is the one call that may try.
    is_trial: bool,
}

impl BreakerTicket {
    /// The change for a call that ended with `error`, or with success.
    pub(crate) fn record_outcome(&self, origin: &Name, error: Option<Digest>) -> Change {
        let Self { key, breaker, call, is_trial, .. } = *self;
        match error {
            Some(_) if is_trial => open_for(key, breaker.cooldown),
            Some(error) => Change::edit(key, origin, move |state, now| {
                breaker.count_error(state, error, call, now)
            }),
            // A call from before the breaker opened says nothing about now.
            None => Change::edit(key, origin, move |state: &mut Option<BreakerState>, _| {
                state.take_if(|state| is_trial || state.rests_until.is_none());
            }),
        }
    }
}

fn open_for(key: Key, length: Duration) -> Change {
    Change::amend(key, move |state: &mut BreakerState, now| state.open_until(now + length))
}

impl BreakerState {
    fn open_until(&mut self, until: Time) {
        (self.rests_until, self.kept_until) = (Some(until), until + ERROR_TTL);
    }
}

impl Breaker {
    pub(crate) fn ticket_for(self, context: &RuleContext<'_>) -> BreakerTicket {
        let is_trial =
            context.cell::<BreakerState>().is_some_and(|state| state.rests_until.is_some());
        let rule = context.rule.name.clone();
        BreakerTicket { rule, key: context.key, breaker: self, call: context.call, is_trial }
    }

    pub(super) fn check(self, context: &RuleContext<'_>) -> RuleResult {
        let open_until = context.cell::<BreakerState>().and_then(|state| state.rests_until);
        let remaining =
            open_until.filter(|until| context.now < *until).map(|until| until.since(context.now));
        let (key, origin, keys) = (context.key, context.origin().clone(), Arc::clone(context.keys));
        let ticket = self.ticket_for(context);
        let starts_trial = ticket.is_trial && remaining.is_none();
        let start_trial = starts_trial.then(|| open_for(key, self.cooldown));
        let result = RuleResult::new(start_trial, move |completion| {
            match (completion.error, completion.outcome) {
                (Some(error), _) => {
                    Some(ticket.record_outcome(&origin, Some(keys.digest([error]))))
                }
                // It counts when its task ends.
                (None, _) if completion.is_unfinished => None,
                (None, Outcome::Succeeded) => Some(ticket.record_outcome(&origin, None)),
                (None, _) => starts_trial.then(|| open_for(key, Duration::ZERO)),
            }
        });
        let denial = remaining.map(|remaining| {
            let cause = format!(
                "`{}` failed in the same way {} times in a row, so calls to it are refused for another {} s",
                context.facts.capability.name,
                self.failures,
                remaining.as_millis().div_ceil(1000),
            );
            Refusal::new(Code::CircuitOpen, cause)
        });
        RuleResult { denial, ..result }
    }

    fn count_error(self, cell: &mut Option<BreakerState>, error: Digest, call: CallId, now: Time) {
        if cell.as_ref().is_some_and(|state| state.rests_until.is_some()) {
            return;
        }
        let length = 1 + cell.as_ref().filter(|state| state.error == error).map_or(0, |s| s.length);
        let state = BreakerState {
            error,
            length,
            rests_until: None,
            opened_by: None,
            kept_until: now + ERROR_TTL,
        };
        let state = cell.insert(state);
        if length >= self.failures {
            state.opened_by = Some(call);
            state.open_until(now + self.cooldown);
        }
    }
}
