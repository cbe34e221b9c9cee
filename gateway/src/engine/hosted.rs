//! Keeps the call of a hosted agent in the state while its host runs it, so that any replica can
//! settle it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_core::call::{Call, Caller};
use reachgate_core::catalog::Endpoint;
use reachgate_core::chain::headers::ChainHeaders;
use reachgate_core::decide::{Admitted, CallRequest};
use reachgate_core::id::{CallId, Name, Time};
use reachgate_core::protocol::CallStatus;
use reachgate_core::record::{Outcome, OutcomeRecord};
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::{Change, HostedCall, State};

use super::{CallContext, CallProgress, EndedBy, Engine, InFlightCall};
use crate::store::{StoreError, TransactionResult};

/// How often a call that is still open is looked at. A call is forgotten here at its first check
/// after it has ended, which may have been on another replica.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const CHECKS_PER_READ: usize = 256;

/// The hosted calls that this replica began, each with the time of its next check.
#[derive(Default)]
pub(super) struct HostedCalls(Mutex<VecDeque<(Time, CallId)>>);

impl HostedCalls {
    fn add(&self, call: CallId, deadline: Time) {
        let (mut calls, due) = (self.0.lock(), deadline.min(Time::now() + CHECK_INTERVAL));
        let position = calls.partition_point(|(other, _)| *other <= due);
        calls.insert(position, (due, call));
    }

    fn take_due(&self) -> Vec<CallId> {
        let (mut calls, now) = (self.0.lock(), Time::now());
        let due = std::iter::from_fn(|| calls.pop_front_if(|(due, _)| *due <= now));
        due.take(CHECKS_PER_READ).map(|(_, call)| call).collect()
    }
}

/// What a host finds when it ends a call.
pub(crate) enum Resumed {
    Running(Box<InFlightCall>),
    /// A stub has settled the call, so there is nothing to do.
    Stubbed,
    NotFound,
}

impl InFlightCall {
    /// Leaves the call to its host, which has `timeout` to end it.
    pub(crate) async fn hand_to_host(
        mut self: Box<Self>,
        timeout: Duration,
    ) -> Result<(), Refusal> {
        let context = Arc::clone(&self.context);
        let Some(open) = self.admitted.open.clone() else { return Ok(()) };
        let (deadline, origin) =
            ((Time::now() + timeout).min(open.chain.deadline), open.chain.origin.clone());
        let obligations = serde_json::to_string(&self.admitted.obligations).unwrap_or_default();
        let hosted = HostedCall {
            open,
            caller: context.caller.clone(),
            replica: context.engine.store.replica(),
            outcome: None,
            started: Time::now(),
            deadline,
            may_write: context.may_write,
            traces_values: self.admitted.recorder.is_some(),
            args: context.args.clone(),
            record: context.record.clone(),
            obligations: (!self.is_settled).then_some(obligations),
        };
        let mut changes = vec![Change::set(HostedCall::key(context.id), &origin, hosted)];
        changes.extend(
            self.admitted
                .store_open_call(context.engine.store.replica())
                .filter(|_| !self.is_settled),
        );
        changes.extend((!self.is_settled).then(|| Change::hand_to_host(context.id, deadline)));
        if let Err(error) = context.engine.store.submit(changes).wait().await {
            self.submit(vec![Change::remove(HostedCall::key(context.id))]);
            return Err(self.abort(Outcome::NotDispatched, error.into()).await);
        }
        context.engine.hosted_calls.add(context.id, deadline);
        // Dropping the call must not settle it.
        self.is_settled = true;
        Ok(())
    }

    /// Leaves the outcome for the replica that began the call.
    pub(super) fn share_outcome(&mut self, outcome: &OutcomeRecord) {
        if let Some(call) = self.began_elsewhere.take() {
            let origin = call.open.chain.origin.clone();
            let ended =
                HostedCall { outcome: Some(outcome.clone()), deadline: Time::now(), ..*call };
            self.submit(vec![Change::set(HostedCall::key(self.context.id), &origin, ended)]);
        }
    }
}

impl Engine {
    /// Watches the hosted calls that the last run of this gateway left open.
    pub(super) fn adopt_hosted_calls(&self) {
        self.store.peek(|state, _| {
            state
                .hosted_calls()
                .for_each(|call| self.hosted_calls.add(call.open.id, call.deadline));
        });
    }

    /// Takes a call of `host` out of the state, so that only one request can settle it.
    pub(crate) async fn resume_hosted(
        self: &Arc<Self>,
        id: CallId,
        host: &Name,
    ) -> Result<Resumed, Refusal> {
        let host = host.clone();
        let taken = self.take_hosted(id, move |call, now| {
            call.open.host.as_ref() == Some(&host) && now < call.deadline && call.outcome.is_none()
        });
        match taken.await? {
            Some(call) if call.obligations.is_none() => Ok(Resumed::Stubbed),
            Some(call) => self.restore(call).map(Resumed::Running),
            None => Ok(Resumed::NotFound),
        }
    }

    /// Settles as unknown the calls that their hosts have not ended in time, and records the outcomes
    /// of those that were ended on other replicas.
    pub(crate) async fn time_out_hosted_calls(self: &Arc<Self>) {
        while let due = self.hosted_calls.take_due()
            && !due.is_empty()
        {
            let deadline = |state: &State, now, id: &CallId| {
                Some(state.get::<HostedCall>(HostedCall::key(*id), now)?.deadline)
            };
            let read = self
                .store
                .read(|state, now| due.iter().map(|id| deadline(state, now, id)).collect());
            let deadlines: Vec<_> =
                read.await.unwrap_or_else(|_| vec![Some(Time::NEVER); due.len()]);
            for (id, deadline) in due.iter().zip(deadlines) {
                match deadline {
                    Some(deadline) if deadline <= Time::now() => self.finish_overdue(*id).await,
                    Some(deadline) => self.hosted_calls.add(*id, deadline),
                    None => {}
                }
            }
        }
    }

    async fn finish_overdue(self: &Arc<Self>, id: CallId) {
        match self.take_hosted(id, |_, _| true).await {
            Ok(Some(HostedCall { outcome: Some(outcome), .. })) => {
                _ = self.write_line(&self.log.queue_outcome(&outcome), id)
            }
            Ok(Some(call)) if call.obligations.is_some() => {
                let Ok(mut call) = self.restore(call) else { return };
                let status = CallStatus::new(Outcome::Unknown, "its host did not end it in time");
                call.settle(status, EndedBy::Gateway(Code::Timeout));
                call.flush().await;
            }
            Ok(_) => {}
            Err(_) => self.hosted_calls.add(id, Time::NEVER),
        }
    }

    async fn take_hosted(
        &self,
        id: CallId,
        is_wanted: impl Fn(&HostedCall, Time) -> bool + Send + 'static,
    ) -> Result<Option<HostedCall>, StoreError> {
        let key = HostedCall::key(id);
        let take = move |state: &State, now| match state
            .get::<HostedCall>(key, now)
            .filter(|call| is_wanted(call, now))
        {
            Some(call) => {
                let mut taken =
                    TransactionResult::new(Some(call.clone()), vec![Change::remove(key)]);
                if state.is_partial() {
                    taken.undo.push(Change::set(key, &call.open.chain.origin, call.clone()));
                }
                taken
            }
            None => TransactionResult::new(None, Vec::new()),
        };
        Ok(self.store.transact(take).await?.0)
    }

    /// Rebuilds the call under the deployment that is in force now.
    fn restore(self: &Arc<Self>, mut call: HostedCall) -> Result<Box<InFlightCall>, Refusal> {
        let unreadable = || {
            Refusal::new(Code::Unavailable, "the call was begun by a gateway of another version")
        };
        let obligations = serde_json::from_str(call.obligations.as_deref().unwrap_or(""))
            .map_err(|_| unreadable())?;
        let (deployment, open) = (self.deployment(), Arc::clone(&call.open));
        let host = open.host.as_ref().ok_or_else(unreadable)?;
        let endpoint = deployment.policy.endpoint(&open.callee).cloned();
        let endpoint =
            endpoint.unwrap_or_else(|| Arc::new(Endpoint::undeclared(&open.callee, host)));
        let called = open.chain.hops().last().map(|hop| &hop.capability);
        let capability = endpoint.capabilities.iter().find(|it| Some(&it.name) == called).cloned();
        let request = CallRequest {
            policy: Arc::clone(&deployment.policy),
            environment: Arc::clone(&deployment.settings.environment),
            keys: Arc::clone(&self.keys),
            id: open.id,
            caller: Caller::from(call.caller.clone()),
            endpoint: Arc::clone(&endpoint),
            chain_headers: ChainHeaders::default(),
            call: Call::unreadable(),
        };
        let admitted = Box::new(Admitted::resume(&request, &call, obligations));
        let context = CallContext {
            engine: Arc::clone(self),
            deployment,
            id: open.id,
            parent: None,
            chain: call.chain(),
            endpoint,
            capability,
            may_write: call.may_write,
            is_discovery: false,
            uses_capability: true,
            caller: call.caller.clone(),
            credential_holder: host.clone(),
            ends_handshake: false,
            handles: Vec::new(),
            started: Instant::now()
                .checked_sub(Time::now().since(call.started))
                .unwrap_or_else(Instant::now),
            caller_subject: None,
            args: call.args.take(),
            record: call.record.take(),
            redacted_values: Vec::new(),
            delegated_by: Vec::new(),
        };
        let mut restored = InFlightCall::from_context(context, admitted);
        restored.progress = CallProgress::Sent;
        restored.began_elsewhere = (self.store.is_shared() && call.replica != self.store.replica())
            .then(|| Box::new(call));
        Ok(restored)
    }
}
