//! Keeps a read-only chain from writing in observe mode, where an agent may drop its chain token.

use std::sync::Arc;
use std::time::Duration;

use super::tally::Tally;
use super::{Review, Traced};
use crate::audit::Outcome;
use crate::call::Ask;
use crate::config::Effect;
use crate::id::Time;
use crate::refusal::Refusal;
use crate::state::{Change, Hold, Holds, Key, Mark, Shelf, State};

/// How long an agent gets no read-only calls after it has called without a token.
const DISTRUSTED_FOR: Duration = Duration::from_secs(3600);
/// How long an agent that has not answered is assumed to keep working on the call.
const STILL_WORKING: Duration = Duration::from_secs(300);

impl Review {
    /// Refuses a call that could let a read-only chain write. A call without a token may be part of
    /// any call that its caller is serving. So an agent that is known to drop tokens gets no
    /// read-only calls, and an agent that is serving a read-only call may only read unless it sends
    /// a token.
    pub(super) fn keep_read_only(
        &self,
        state: &State,
        now: Time,
        tally: &mut Tally,
    ) -> Result<(), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        if !matches!(case.call.ask, Ask::Invoke(_)) {
            return Ok(());
        }
        let key = |what, agent: &str| self.key_of(what, agent);
        let (caller, callee) = (&case.caller.agent, &case.endpoint.agent);
        if self.lacks_its_token {
            let only_reads = !self.may_write()
                && !case.endpoint.calls_onward
                && self.capability.as_ref().is_some_and(|own| own.effect == Effect::Read);
            let mut served = state.holds(key("serves read-only", caller), now).iter();
            if !only_reads && served.any(|hold| state.is_in_flight(hold, now)) {
                return Err(Refusal::not_allowed(format!(
                    "`{caller}` is serving a read-only chain, and this call has no chain token to \
                     show that it belongs to a different chain"
                )));
            }
        }
        if chain.read_only && case.endpoint.calls_onward {
            if state.marks(key("drops tokens", callee), now).next().is_some() {
                return Err(Refusal::not_allowed(format!(
                    "`{callee}` recently called without a chain token, so in observe mode the \
                     gateway cannot stop it from writing in a read-only chain"
                )));
            }
            let (serving, call) = (key("serves read-only", callee), case.id);
            let hold = Hold { call, carrier: state.replica, until: chain.deadline, origins: None };
            tally.changes.push(Change::drop_ended_holds(serving));
            tally.changes.push(Change::hold(serving, &chain.origin, hold));
            tally.holds.push(serving);
            let linger = self.capability.as_ref().map(|own| own.linger).unwrap_or_default();
            tally.duties.lessons.push(Arc::new(move |ending| {
                let rest = if ending.outcome == Outcome::Unknown {
                    STILL_WORKING.max(linger)
                } else {
                    linger
                };
                let end = move |holds: &mut Holds, now| {
                    for hold in holds.0.iter_mut().filter(|hold| hold.call == call) {
                        hold.until = now + rest;
                    }
                };
                (!ending.is_unfinished).then(|| Change::amend(serving, end))
            }));
        }
        Ok(())
    }

    /// The change that records that the caller sent no token. It applies even if the call is
    /// refused. Otherwise a series of probes could keep the agent's real writes blocked.
    pub(super) fn note_dropped_token(&self, state: &State, now: Time) -> Option<Change> {
        let case = &self.traced.case;
        let counts = self.lacks_its_token
            && case.config.is_observing()
            && matches!(case.call.ask, Ask::Invoke(_));
        if !counts {
            return None;
        }
        let key = self.key_of("drops tokens", &case.caller.agent);
        let is_due = state.marks(key, now + DISTRUSTED_FOR / 2).next().is_none();
        is_due.then(|| {
            Change::count(key, &case.caller.agent, Mark::lasting(DISTRUSTED_FOR, now, None))
        })
    }

    fn key_of(&self, what: &str, agent: &str) -> Key {
        Shelf::Slots.key(self.traced.case.keys.digest([what, agent]))
    }
}
