//! A request from its arrival until it is admitted, refused or held.

use std::sync::Arc;
use std::time::Instant;

use reachgate_core::chain::{Chain, token};
use reachgate_core::id::{CallId, Name, Time};
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::Refusal;

use super::Engine;
use crate::settings::Deployment;

/// A request that has not been decided yet.
pub(crate) struct PendingCall {
    pub(crate) deployment: Arc<Deployment>,
    pub(crate) id: CallId,
    pub(crate) started: Instant,
    /// The audit record, which each step fills in further.
    pub(crate) record: Record,
    /// The call's task, once its chain is known.
    pub(crate) task: Option<Name>,
    /// Whether the request is a handshake, or is for a list, a card or metadata.
    pub(crate) is_discovery: bool,
    /// The caller's W3C `traceparent`, if it sent one.
    pub(crate) traceparent: Option<String>,
    /// Whether the record has gone to the audit log. A request gets only one.
    pub(super) is_recorded: bool,
}

impl Engine {
    /// Gives a new request its id, and the deployment under which it will be decided.
    pub(crate) fn begin(&self, traceparent: Option<String>) -> PendingCall {
        let (deployment, id) = (self.deployment(), self.ids.next());
        let record = Record {
            time: Time::now().rfc3339(),
            call: id.text(),
            policy_version: deployment.policy.version.clone(),
            ..Record::default()
        };
        PendingCall {
            deployment,
            id,
            started: Instant::now(),
            record,
            task: None,
            is_discovery: false,
            traceparent,
            is_recorded: false,
        }
    }

    /// Records a refusal, unless the request has its record already. The request is refused even if
    /// the record cannot be written.
    pub(crate) fn refuse(&self, pending: &mut PendingCall, refusal: &Refusal) {
        if !pending.is_recorded {
            pending.mark_stopped(Decision::Deny, refusal);
            let _ = self.record_request(pending);
        }
    }

    /// The chain of an open call, if `chain_token` names one.
    pub(crate) async fn find_chain(&self, chain_token: &str) -> Result<Option<Chain>, Refusal> {
        let Some(call) = token::verify(&self.keys.chain, chain_token) else { return Ok(None) };
        Ok(self.store.read(|state, now| Some(state.open_call(call, now)?.chain.clone())).await?)
    }

    /// Links a request whose caller is unknown to the task of its chain token. A caller whose
    /// credential has expired still has a valid token, and the task should show why the call failed.
    pub(crate) async fn link_to_task(&self, pending: &mut PendingCall, chain_token: &str) {
        let Some(parent) = token::verify(&self.keys.chain, chain_token) else { return };
        let task =
            self.store.read(|state, now| Some(state.open_call(parent, now)?.chain.task.clone()));
        if let Ok(Some(task)) = task.await {
            pending.record.task = Some(pending.deployment.scrubber().scrub_name(&task));
            pending.record.parent = Some(parent.to_string());
        }
    }
}

impl PendingCall {
    /// Makes the request a part of an earlier call, so that it gets no record of its own.
    pub(crate) fn belongs_to(&mut self, call: CallId, task: Option<Name>) {
        (self.id, self.task, self.is_recorded) = (call, task, true);
    }

    /// Completes the record of a call that is denied or held.
    pub(super) fn mark_stopped(&mut self, decision: Decision, refusal: &Refusal) {
        let record = &mut self.record;
        // The chain is still empty if the request was refused before it was looked up.
        if record.chain.is_empty() {
            record.chain.extend(record.caller.clone());
        }
        record.set_decision(
            decision,
            Some(refusal),
            self.deployment.policy.obstacle(refusal),
            self.deployment.scrubber(),
        );
        record.outcome = Outcome::NotDispatched;
        record.duration_ms = u64::try_from(self.started.elapsed().as_millis()).ok();
    }
}
