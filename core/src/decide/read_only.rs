//! Keeps a read-only chain from writing in observe mode, where an agent may drop its chain token.

use std::time::Duration;

use super::pending::PendingChanges;
use super::{Evaluation, ResolvedCall};
use crate::call::Operation;
use crate::catalog::Effect;
use crate::id::Time;
use crate::refusal::Refusal;
use crate::rules::CompletionHook;
use crate::state::{Change, Hold, Key, Mark, Namespace, State};

/// How long an agent gets no read-only calls after it has called without a token.
const DROPPED_TOKEN_TTL: Duration = Duration::from_secs(3600);

impl Evaluation {
    /// Refuses a call that could let a read-only chain write. A call without a token may be part of
    /// any call that its caller is serving. So an agent that is known to drop tokens gets no
    /// read-only calls, and an agent that is serving a read-only call may only read unless it sends
    /// a token.
    pub(super) fn enforce_read_only(
        &self,
        state: &State,
        now: Time,
        pending: &mut PendingChanges,
    ) -> Result<(), Refusal> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        if !matches!(request.call.operation, Operation::Invoke(_)) {
            return Ok(());
        }
        let key = |purpose, agent: &str| self.agent_key(purpose, agent);
        let (caller, callee) = (&request.caller.agent, &request.endpoint.agent);
        if self.is_token_missing {
            let only_reads = !self.may_write()
                && !request.endpoint.calls_onward
                && self
                    .capability
                    .as_ref()
                    .is_some_and(|capability| capability.effect == Effect::Read);
            let mut served = state.holds(key("serves read-only", caller), now).iter();
            if !only_reads && served.any(|hold| state.is_in_flight(hold, now)) {
                return Err(Refusal::not_allowed(format!(
                    "`{caller}` is serving a read-only chain, and this call has no chain token to \
                     show that it belongs to a different chain"
                )));
            }
        }
        if chain.read_only && request.endpoint.calls_onward {
            if state.marks(key("drops tokens", callee), now).next().is_some() {
                return Err(Refusal::not_allowed(format!(
                    "`{callee}` recently called without a chain token, so in observe mode the \
                     gateway cannot stop it from writing in a read-only chain"
                )));
            }
            let (serving, call) = (key("serves read-only", callee), request.id);
            let hold = Hold { call, carrier: state.replica, until: chain.deadline, origins: None };
            pending.changes.push(Change::drop_ended_holds(serving));
            pending.changes.push(Change::hold(serving, &chain.origin, hold));
            pending.holds.push(serving);
            let linger =
                self.capability.as_ref().map(|capability| capability.linger).unwrap_or_default();
            pending.obligations.hooks.push(CompletionHook::ReleaseSlotAfter {
                key: serving,
                call,
                linger,
            });
        }
        Ok(())
    }

    /// The change that records that the caller sent no token. It applies even if the call is
    /// refused. Otherwise a series of probes could keep the agent's real writes blocked.
    pub(super) fn record_dropped_token(&self, state: &State, now: Time) -> Option<Change> {
        let request = &self.resolved.request;
        let counts = self.is_token_missing
            && request.policy.is_observing()
            && matches!(request.call.operation, Operation::Invoke(_));
        if !counts {
            return None;
        }
        let key = self.agent_key("drops tokens", &request.caller.agent);
        let is_due = state.marks(key, now + DROPPED_TOKEN_TTL / 2).next().is_none();
        is_due.then(|| {
            Change::count(
                key,
                &request.caller.agent,
                Mark::with_duration(DROPPED_TOKEN_TTL, now, None),
            )
        })
    }

    fn agent_key(&self, purpose: &str, agent: &str) -> Key {
        Namespace::Slots.key(self.resolved.request.keys.digest([purpose, agent]))
    }
}
