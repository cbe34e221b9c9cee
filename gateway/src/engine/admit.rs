//! Decides a call, and records the decision before anything is sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use reachgate_core::call::{Call, Caller, Operation};
use reachgate_core::catalog::{Endpoint, Protocol};
use reachgate_core::chain::headers::ChainHeaders;
use reachgate_core::decide::{CallDecision, CallRequest, Evaluation, Held, ResolvedCall};
use reachgate_core::id::Time;
use reachgate_core::record::{Decision, Outcome};
use reachgate_core::refusal::Refusal;
use reachgate_core::state::{Approval, OpenCall, State, Status};

use super::{Engine, InFlightCall, PendingCall};
use crate::settings::Deployment;
use crate::store::Receipt;

/// An approval is polled, because it may be answered on another replica, which cannot notify this one.
const APPROVAL_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A call that a front end asks the engine to decide.
pub(crate) struct Submission {
    pub(crate) caller: Caller,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) chain_headers: ChainHeaders,
    /// The call, or why the request could not be read. Such a request is submitted all the same, so
    /// that its refusal shows in its task.
    pub(crate) call: Result<Call, Refusal>,
}

/// Why a call was not admitted.
pub(crate) enum Stop {
    Refused(Refusal),
    Held(Box<Held>),
}

impl Engine {
    /// Decides a call and records the decision. When this returns an admitted call, its record and
    /// whatever it has used up are stored, and it may be sent.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        pending: &mut PendingCall,
        submission: Submission,
    ) -> Result<Box<InFlightCall>, Stop> {
        let resolved = match self.resolve_chain(pending, submission).await {
            Ok(resolved) => resolved,
            Err(refusal) => return Err(self.record_refusal(pending, refusal)),
        };
        let mut evaluation = self.evaluate(pending, resolved).await;
        let (decision, receipt) = self.commit(&evaluation).await;
        evaluation.move_arguments_into(&mut pending.record);
        match decision {
            CallDecision::Admitted(admitted) => {
                let call = InFlightCall::new(self, pending, &evaluation, admitted);
                drop(evaluation);
                self.record_admission(pending, call, receipt).await.map_err(Stop::Refused)
            }
            CallDecision::Held(held) => Err(self.record_hold(pending, &evaluation.resolved, held)),
            CallDecision::Refused(refusal) => Err(self.record_refusal(pending, refusal)),
        }
    }

    /// Waits for an operator to answer a hold, and returns false if none has by `deadline`. After an
    /// answer, the call must be submitted again, so that every check runs again.
    pub(crate) async fn wait_for_approval(&self, held: &Held, deadline: Instant) -> bool {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || self.is_draining() {
                return false;
            }
            tokio::time::sleep(left.min(APPROVAL_POLL_INTERVAL)).await;
            let status = self
                .store
                .read(|state, now| state.get::<Approval>(held.key, now).map(Approval::status));
            match status.await {
                Ok(Some(Status::Approved | Status::Denied)) => return true,
                // An identical call has used the approval. It cannot have expired before the deadline.
                Ok(None) if Instant::now() < deadline => return true,
                _ => {}
            }
        }
    }

    /// Finds the chain that the call belongs to, and the policies under which its hops were made.
    async fn resolve_chain(
        &self,
        pending: &mut PendingCall,
        submission: Submission,
    ) -> Result<ResolvedCall, Refusal> {
        let Submission { caller, endpoint, chain_headers, call } = submission;
        let (call, decoding_error) = match call {
            Ok(call) => (call, None),
            Err(refusal) => (Call::unreadable(), Some(refusal)),
        };
        let request = Box::new(CallRequest {
            policy: Arc::clone(&pending.deployment.policy),
            environment: Arc::clone(&pending.deployment.settings.environment),
            keys: Arc::clone(&self.keys),
            id: pending.id,
            caller,
            endpoint,
            chain_headers,
            call,
        });
        let token = request.verify_token();
        let look_up = |state: &State, now| request.look_up_verified(token.clone(), state, now);
        let lookup = match &token {
            Ok(None) if request.call.handles.is_empty() => {
                Ok(look_up(&State::default(), Time::now()))
            }
            Ok(Some(parent)) => self.store.read_with(OpenCall::key(*parent), look_up).await,
            _ => self.store.read(look_up).await,
        };
        let lookup = lookup
            .inspect_err(|_| pending.record.agent = Some(request.endpoint.agent.to_string()))?;
        let mut resolved = request.into_resolved(lookup);
        resolved.describe(&mut pending.record);
        pending.task = Some(resolved.chain.task.clone());
        if let Some(refusal) = decoding_error {
            return Err(refusal);
        }
        pending.is_discovery = resolved.request.call.operation == Operation::Discover;
        resolved.earlier_policies =
            self.earlier_policies(&resolved.chain, &pending.deployment.policy).await?;
        self.load_task_values(&mut resolved, &pending.deployment).await?;
        Ok(resolved)
    }

    /// Turns on the tracing of values if anything needs it, and loads the task's earlier values.
    async fn load_task_values(
        &self,
        resolved: &mut ResolvedCall,
        deployment: &Deployment,
    ) -> Result<(), Refusal> {
        let policy = &deployment.policy;
        // `learn`, a candidate policy and the fix for a `flow` all judge rules that are not in force.
        let traces_all = policy.is_observing()
            || self.traces_all_values.load(Ordering::Relaxed)
            || (deployment.is_test_run()
                && policy.assertions().iter().any(|it| it.flow().is_some()));
        if let Some((key, tracer)) =
            resolved.start_tracing(traces_all).zip(resolved.tracer.as_mut())
        {
            tracer.task = self.store.read(|state, now| state.get(key, now).cloned()).await?;
        }
        Ok(())
    }

    /// Runs the checks that need no state, and asks the scorers of any `risk` rules.
    async fn evaluate(
        &self,
        pending: &mut PendingCall,
        mut resolved: ResolvedCall,
    ) -> Arc<Evaluation> {
        let CallRequest { call, endpoint, .. } = &mut *resolved.request;
        if endpoint.protocol == Protocol::Mcp {
            call.marked_secret
                .extend(self.tool_schemas.lock().secrets(&endpoint.agent, &call.label));
        }
        let mut evaluation = resolved.evaluate();
        evaluation.describe_call(&mut pending.record);
        if evaluation.risk_rules().next().is_some() {
            evaluation.scores = Box::pin(self.fetch_scores(&evaluation, pending)).await;
            evaluation.describe_scores(&mut pending.record);
        }
        let evaluation = Arc::new(evaluation);
        self.notify(|observer| observer.on_evaluated(&evaluation));
        evaluation
    }

    /// Records an admitted call. It waits until the record, and what the call has used up, would
    /// survive a crash. If either cannot be stored, the call is settled as never sent.
    async fn record_admission(
        &self,
        pending: &mut PendingCall,
        mut call: Box<InFlightCall>,
        receipt: Receipt,
    ) -> Result<Box<InFlightCall>, Refusal> {
        let line = self.queue_request(pending);
        call.has_record = line.is_some();
        // The journal is being synced meanwhile.
        let recorded = match line {
            Some(line) => self.write_before_sending(&line, &call.context).await,
            None => Ok(()),
        };
        let stored = receipt.wait().await.map_err(Refusal::from);
        match recorded.map_err(|error| Refusal::audit_failed(&error)).and(stored) {
            Ok(()) => Ok(call),
            Err(refusal) => Err(call.abort(Outcome::NotDispatched, refusal).await),
        }
    }

    fn record_hold(
        &self,
        pending: &mut PendingCall,
        resolved: &ResolvedCall,
        held: Box<Held>,
    ) -> Stop {
        pending.mark_stopped(Decision::Hold, &held.refusal);
        self.notify(|observer| observer.on_held(self, resolved, &pending.record, held.is_new));
        match self.record_request(pending) {
            Ok(()) => Stop::Held(held),
            Err(error) => Stop::Refused(Refusal::audit_failed(&error)),
        }
    }

    fn record_refusal(&self, pending: &mut PendingCall, refusal: Refusal) -> Stop {
        self.refuse(pending, &refusal);
        Stop::Refused(refusal)
    }
}
