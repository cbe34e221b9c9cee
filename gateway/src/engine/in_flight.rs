//! Tracks a call from its admission until it is settled.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use reachgate_audit::QueuedLine;
use reachgate_core::call::{Handle, HandleKind};
use reachgate_core::catalog::{Capability, Effect, Endpoint, Protocol, Selection};
use reachgate_core::cedar::Clause;
use reachgate_core::chain::Chain;
use reachgate_core::decide::{Admitted, Evaluation, ResolvedCall};
use reachgate_core::id::{CallId, Name};
use reachgate_core::json::Object;
use reachgate_core::protocol::mcp::ends_handshake;
use reachgate_core::protocol::{Address, CallStatus, Signal};
use reachgate_core::record::Record;
use reachgate_core::state::{Change, HostedCall};

use super::reply_values::UnfinishedReply;
use super::result_check::ResultChecks;
use super::{Engine, PendingCall};
use crate::sessions::CallerSessions;
use crate::settings::Deployment;
use crate::store::Receipt;

/// What is known about a call when it is admitted.
pub struct CallContext {
    pub engine: Arc<Engine>,
    pub deployment: Arc<Deployment>,
    pub id: CallId,
    pub(crate) parent: Option<CallId>,
    pub chain: Chain,
    pub endpoint: Arc<Endpoint>,
    pub capability: Option<Arc<Capability>>,
    /// True for a `write`, and for a call that fits no capability and so could be one.
    pub may_write: bool,
    /// True for handshakes, lists, cards and event feeds, which a stopping gateway does not wait for.
    pub is_discovery: bool,
    /// Whether the call uses a capability, as opposed to being housekeeping.
    pub(crate) uses_capability: bool,
    pub(crate) caller: Name,
    /// The caller, or its host.
    pub(super) credential_holder: Name,
    /// Whether the call is the last request of an MCP handshake, after which a client may call tools.
    pub(crate) ends_handshake: bool,
    /// The tasks, contexts and sessions that the call names.
    pub(crate) handles: Vec<Handle>,
    pub(super) started: Instant,
    /// The end user in the caller's own credential, which need not be the chain's.
    pub(super) caller_subject: Option<Name>,
    /// The arguments. They are kept only for a `reply_when`, because they may be large and the wait
    /// for the upstream long.
    pub(super) args: Option<Object>,
    /// The audit record. It is kept only if a breaker or the task history needs it when the call ends.
    pub(super) record: Option<Box<Record>>,
    /// For a stdio server, the values that the record hides. They must not come back in its log.
    pub(crate) redacted_values: Vec<String>,
    /// For a delegation, the grants that admitted it.
    pub(super) delegated_by: Vec<Arc<Clause>>,
}

impl CallContext {
    pub(crate) fn sessions(&self) -> CallerSessions<'_> {
        self.engine.sessions.for_caller(
            &self.endpoint.agent,
            &self.credential_holder,
            self.caller_subject.as_deref(),
        )
    }

    /// Whether sending the call twice could repeat a write, directly or through the calls it leads
    /// to.
    pub(super) fn may_have_effects(&self) -> bool {
        let is_within_reach = |capability: &Arc<Capability>| {
            let includes_capability = |onward: &Selection| onward.contains(&capability.name);
            self.delegated_by.iter().any(|clause| includes_capability(&clause.onward))
                && self.chain.hops().all(|hop| hop.onward.iter().any(includes_capability))
        };
        let mut writes =
            self.deployment.policy.capabilities().iter().filter(|c| c.effect == Effect::Write);
        self.may_write || (!self.chain.read_only && writes.any(is_within_reach))
    }
}

/// How far an admitted call has got.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallProgress {
    Unsent,
    /// The upstream may have the request, and has not begun to reply.
    Sent,
    /// The reply has begun, or the connection has failed.
    Replied,
}

/// An admitted call that has not finished. Dropping it settles the call, if nothing else has.
pub(crate) struct InFlightCall {
    pub(crate) context: Arc<CallContext>,
    pub(crate) admitted: Box<Admitted>,
    pub(crate) progress: CallProgress,
    /// Whether the reply came from a stub, and not from the agent.
    pub(crate) is_stubbed: bool,
    pub(super) result_checks: ResultChecks,
    pub(super) unfinished_reply: UnfinishedReply,
    /// The ids of the caller's own tasks, among those listed in the message that is being read.
    pub(super) owned_tasks: HashSet<String>,
    /// The outcome if the reply were to end now.
    pub(super) status: Option<CallStatus>,
    /// The call's own task, while it is unfinished. The chain then outlives the reply.
    pub(super) unfinished_task: Option<Handle>,
    /// Whether the call has a task whose outcome is not known yet.
    pub(super) awaits_outcome: bool,
    /// Whether the gateway goes on waiting for the reply after the call is settled.
    pub(super) expects_late_reply: bool,
    /// How many requests the upstream has made of the caller.
    pub(super) server_requests: AtomicUsize,
    /// For a hosted call that another replica began.
    pub(super) began_elsewhere: Option<Box<HostedCall>>,
    receipts: Vec<Receipt>,
    /// The line with the call's outcome, until it is written to the audit log.
    pub(super) unwritten_outcome: Option<QueuedLine>,
    /// False for a request that was only counted in a summary record.
    pub(super) has_record: bool,
    pub(super) is_settled: bool,
}

impl InFlightCall {
    /// Starts tracking a call, and adds the decision to its record. The result is boxed, since it
    /// is moved from step to step.
    pub(super) fn new(
        engine: &Arc<Engine>,
        pending: &mut PendingCall,
        evaluation: &Evaluation,
        admitted: Box<Admitted>,
    ) -> Box<Self> {
        let PendingCall { deployment, record, .. } = pending;
        admitted.describe(record, &deployment.policy, deployment.scrubber());
        let Evaluation { resolved: ResolvedCall { request, chain, .. }, capability, .. } =
            evaluation;
        let delegates = capability.as_ref().is_some_and(|it| it.effect == Effect::Delegate);
        let needs_record = !admitted.obligations.breakers.is_empty()
            || engine.keeps_task_history(&deployment.policy);
        let context = CallContext {
            engine: Arc::clone(engine),
            deployment: Arc::clone(deployment),
            id: pending.id,
            parent: evaluation.resolved.parent,
            chain: chain.clone(),
            endpoint: Arc::clone(&request.endpoint),
            capability: capability.clone(),
            may_write: evaluation.may_write(),
            is_discovery: pending.is_discovery,
            uses_capability: !record.housekeeping,
            caller: request.caller.agent.clone(),
            credential_holder: request.caller.credential_holder().clone(),
            ends_handshake: request.endpoint.protocol == Protocol::Mcp
                && ends_handshake(&request.call.label),
            handles: request.call.handles.clone(),
            started: pending.started,
            caller_subject: request.caller.user.subject.clone(),
            args: evaluation.checks_replies().then(|| request.call.args.clone()),
            record: needs_record.then(|| Box::new(record.to_summary(deployment.scrubber()))),
            redacted_values: if deployment.settings.is_program(&request.endpoint.agent) {
                evaluation.hidden_values()
            } else {
                Vec::new()
            },
            delegated_by: if delegates { evaluation.clauses.clone() } else { Vec::new() },
        };
        Self::from_context(context, admitted)
    }

    pub(super) fn from_context(context: CallContext, admitted: Box<Admitted>) -> Box<Self> {
        context.engine.in_flight.fetch_add(usize::from(!context.is_discovery), Ordering::SeqCst);
        Box::new(Self {
            context: Arc::new(context),
            admitted,
            progress: CallProgress::Unsent,
            is_stubbed: false,
            result_checks: ResultChecks::default(),
            unfinished_reply: UnfinishedReply::default(),
            owned_tasks: HashSet::new(),
            status: None,
            unfinished_task: None,
            awaits_outcome: false,
            expects_late_reply: false,
            server_requests: AtomicUsize::new(0),
            began_elsewhere: None,
            receipts: Vec::new(),
            unwritten_outcome: None,
            has_record: true,
            is_settled: false,
        })
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Updates the call and the state with the signals that the protocol found in a reply.
    pub(crate) fn apply_signals(&mut self, signals: impl IntoIterator<Item = Signal>) {
        let mut claims = Vec::new();
        for signal in signals {
            // Claims are stored together, and before anything that depends on them.
            if !matches!(signal, Signal::HandleIssued(_)) {
                self.submit(std::mem::take(&mut claims));
            }
            let (ownership, context) = (&self.admitted.ownership, &self.context);
            match signal {
                Signal::HandleIssued(handle) => {
                    if handle.kind == HandleKind::Session {
                        context.sessions().add(&handle.id);
                    }
                    let key = ownership.key(&handle);
                    context.engine.notify(|observer| observer.on_handle_issued(context, key));
                    claims.push(ownership.claim_key(key, handle.kind));
                }
                Signal::HandleReleased(session) => {
                    context.sessions().remove(&session.id);
                    self.submit(vec![Change::disown(ownership.key(&session))]);
                }
                Signal::Task(task, phase, final_status) => {
                    self.track_task(task, phase, final_status)
                }
                Signal::DeclaredPaths(paths) => {
                    if let Some(upstream) =
                        context.deployment.settings.upstreams.get(&context.endpoint.agent)
                    {
                        let Address { agent, url, .. } = &upstream.address;
                        self.submit(vec![Change::declare_paths(
                            agent,
                            url,
                            &context.engine.keys,
                            paths,
                        )]);
                    }
                }
                Signal::Progress(status) => self.status = Some(status),
                Signal::Finished(status) => self.settle_and_close_chain(status),
            }
        }
        self.submit(claims);
    }

    /// Writes the pending outcome and waits for pending state changes. This must run before the
    /// caller sees anything, so that the caller is never ahead of the log or the state. If either is
    /// down, the reply is still relayed, because the call has already happened.
    pub(crate) async fn flush(&mut self) {
        if let Some(line) = &self.unwritten_outcome {
            line.yield_for_batch().await;
        }
        self.write_outcome();
        for receipt in std::mem::take(&mut self.receipts) {
            let _ = receipt.wait().await;
        }
    }

    pub(super) fn write_outcome(&mut self) {
        if let Some(line) = self.unwritten_outcome.take() {
            let _ = self.context.engine.write_line(&line, self.context.id);
        }
    }

    pub(super) fn submit(&mut self, changes: Vec<Change>) {
        match self.context.engine.store.submit(changes) {
            Receipt::Stored => {}
            receipt => self.receipts.push(receipt),
        }
    }
}
