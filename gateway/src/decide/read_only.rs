//! Keeps a read-only chain from writing in observe mode, where an agent may drop its chain token.

use std::sync::Arc;
use std::time::Duration;

use super::tally::Tally;
use super::{Review, Traced};
use crate::call::Ask;
use crate::config::Effect;
use crate::id::Time;
use crate::refusal::Refusal;
use crate::state::{Change, Hold, Mark, Shelf, State};

/// For how long an agent that has called without a token is sent no read-only call.
const DISTRUSTED_FOR: Duration = Duration::from_secs(3600);

impl Review {
    /// A call without a token may be part of any call that its caller is serving. So an agent that
    /// is known to drop tokens gets no read-only call, and one that is serving a read-only call
    /// can do nothing but read without a token.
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
        let key = |what, agent: &str| Shelf::Slots.key(case.keys.digest([what, agent]));
        let (caller, callee) = (&case.caller.agent, &case.endpoint.agent);
        if self.lacks_its_token {
            let only_reads = !self.may_write()
                && !case.endpoint.calls_onward
                && self.capability.as_ref().is_some_and(|own| own.effect == Effect::Read);
            let mut served = state.holds(key("serves read-only", caller), now).iter();
            if !only_reads && served.any(|hold| state.is_in_flight(hold, now)) {
                return Err(Refusal::not_allowed(format!(
                    "`{caller}` is serving a read-only chain, and this call has no chain token to \
                     show that it belongs to another"
                )));
            }
            let dropped = key("drops tokens", caller);
            if state.marks(dropped, now + DISTRUSTED_FOR / 2).next().is_none() {
                tally.changes.push(Change::count(
                    dropped,
                    caller,
                    Mark::lasting(DISTRUSTED_FOR, now, None),
                ));
            }
        }
        if chain.read_only && case.endpoint.calls_onward {
            if state.marks(key("drops tokens", callee), now).next().is_some() {
                return Err(Refusal::not_allowed(format!(
                    "`{callee}` has lately called without a chain token, so in observe mode it \
                     cannot be kept to a read-only chain"
                )));
            }
            let (serving, call) = (key("serves read-only", callee), case.id);
            let hold = Hold { call, carrier: state.replica, until: chain.deadline, origins: None };
            tally.changes.push(Change::hold(serving, &chain.origin, hold));
            tally.holds.push(serving);
            tally.duties.lessons.push(Arc::new(move |ending| {
                (!ending.is_unfinished).then(|| Change::release(serving, vec![call]))
            }));
        }
        Ok(())
    }
}
