//! The stored state of `breaker` rules.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Key, StateOperation};
use crate::id::{CallId, Name, Time};
use crate::keys::Digest;

/// Errors that are further apart than this do not count as consecutive.
const ERROR_TTL: Duration = Duration::from_secs(3600);

/// The settings of a `breaker` rule.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Breaker {
    pub failures: usize,
    pub cooldown: Duration,
}

/// A run of identical errors, and whether it has opened the breaker.
#[derive(Clone, Serialize, Deserialize)]
pub struct BreakerState {
    error: Digest,
    length: usize,
    /// The end of the cooldown, set while the breaker is open. After this time, one call may try
    /// again.
    pub rests_until: Option<Time>,
    pub opened_by: Option<CallId>,
    pub kept_until: Time,
}

/// What is needed to count one call's outcome in one breaker. It is stored with the open
/// call, because a task can end on another replica.
#[derive(Clone, Serialize, Deserialize)]
pub struct BreakerTicket {
    pub rule: Name,
    pub key: Key,
    pub breaker: Breaker,
    pub call: CallId,
    /// The breaker was open, and this is the one call that may try.
    pub is_trial: bool,
}

impl BreakerTicket {
    /// The change for a call that ended with `error`, or with success.
    pub fn record_outcome(&self, account: &Name, error: Option<Digest>) -> Change {
        let Self { key, breaker, call, is_trial, .. } = *self;
        match error {
            Some(_) if is_trial => Change::open_breaker(key, breaker.cooldown),
            Some(error) => {
                Change::charged(key, account, StateOperation::CountError { breaker, error, call })
            }
            None => Change::charged(key, account, StateOperation::CloseBreaker { is_trial }),
        }
    }
}

impl Change {
    /// Keeps a breaker open for `length` from now.
    pub(crate) fn open_breaker(key: Key, length: Duration) -> Self {
        Self::new(key, StateOperation::OpenBreaker(length))
    }
}

impl BreakerState {
    pub(super) fn open_until(&mut self, until: Time) {
        (self.rests_until, self.kept_until) = (Some(until), until + ERROR_TTL);
    }

    /// Forgets the errors after a success. A call from before the breaker opened says nothing about
    /// now, so only the trial call can close an open breaker.
    pub(super) fn close(cell: &mut Option<Self>, is_trial: bool) {
        cell.take_if(|state| is_trial || state.rests_until.is_none());
    }
}

impl Breaker {
    pub(super) fn count_error(
        self,
        cell: &mut Option<BreakerState>,
        error: Digest,
        call: CallId,
        now: Time,
    ) {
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
