//! Tracks a call from its admission to its settlement, which happens exactly once.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures_util::future::BoxFuture;
use http::Response;
use parking_lot::Mutex;

use super::late_reply::PendingReply;
use super::network::SendProgress;
use super::result_check::ResultChecks;
use super::{Body, full_body};
use crate::audit::{Outcome, OutcomeRecord, QueuedLine, Record};
use crate::call::{Handle, HandleKind};
use crate::chain::Chain;
use crate::config::{Capability, Config, Effect, Endpoint, Name, Selection};
use crate::decide::Admitted;
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::json::Object;
use crate::policy::Clause;
use crate::protocol::{CallStatus, ErrorFormat, Signal, TaskPhase};
use crate::refusal::{Code, Refusal};
use crate::rollout::CanaryAssignment;
use crate::rules::Completion;
use crate::sessions::CallerSessions;
use crate::state::Change;
use crate::store::Receipt;
use crate::telemetry::Span;

/// What is known about a call when it is admitted.
pub(crate) struct CallContext {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) config: Arc<Config>,
    pub(crate) id: CallId,
    pub(crate) started: Instant,
    pub(crate) caller: Name,
    /// The end user in the caller's own credential, which need not be the chain's.
    pub(crate) caller_subject: Option<Name>,
    pub(crate) chain: Chain,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) capability: Option<Arc<Capability>>,
    /// The arguments. They are kept only for a `reply_when`, because they may be large and the wait
    /// for the upstream long.
    pub(crate) args: Option<Object>,
    /// The audit record. It is kept only if a breaker notice or the task history needs it when the
    /// call ends.
    pub(crate) record: Option<Box<Record>>,
    pub(crate) may_write: bool,
    /// For a delegation, the grants that admitted it.
    pub(crate) delegated_by: Vec<Arc<Clause>>,
    /// False for handshakes, lists and event feeds, which a stopping gateway does not wait for.
    pub(crate) blocks_shutdown: bool,
    pub(crate) error_format: ErrorFormat,
    pub(crate) span: Option<Box<Span>>,
    /// The version that the call goes to, if the agent has a canary.
    pub(crate) assignment: Option<Box<CanaryAssignment>>,
    /// Whether the call uses a capability, as opposed to being housekeeping.
    pub(crate) uses_capability: bool,
    pub(crate) progress: Mutex<SendProgress>,
}

impl CallContext {
    pub(crate) fn sessions(&self) -> CallerSessions<'_> {
        self.gateway.sessions.for_caller(
            &self.endpoint.agent,
            &self.caller,
            self.caller_subject.as_deref(),
        )
    }

    /// Whether sending the call twice could repeat a write, directly or through the calls it leads
    /// to.
    fn may_have_effects(&self) -> bool {
        let is_within_reach = |capability: &Arc<Capability>| {
            let includes_capability = |onward: &Selection| onward.contains(&capability.name);
            self.delegated_by.iter().any(|clause| includes_capability(&clause.onward))
                && self.chain.hops().all(|hop| hop.onward.iter().any(includes_capability))
        };
        let mut writes = self.config.capabilities().iter().filter(|c| c.effect == Effect::Write);
        self.may_write || (!self.chain.read_only && writes.any(is_within_reach))
    }
}

/// An admitted call that has not finished. Dropping it settles the call, if nothing else has.
pub(crate) struct InFlightCall {
    pub(crate) context: Arc<CallContext>,
    pub(super) admitted: Box<Admitted>,
    /// The upstream request, from when it is handed over until its reply begins.
    pub(super) pending_reply: Mutex<Option<PendingReply>>,
    pub(super) result_checks: ResultChecks,
    /// The ids of the caller's own tasks, among those listed in the message that is being read.
    pub(super) owned_tasks: HashSet<String>,
    /// The outcome if the reply were to end now.
    status: Option<CallStatus>,
    /// The call's own task, while it is unfinished. The chain then outlives the reply.
    pub(super) unfinished_task: Option<Handle>,
    /// Whether the call has a task whose outcome is not known yet.
    awaits_outcome: bool,
    /// How many requests the upstream has made of the caller.
    pub(super) server_requests: AtomicUsize,
    receipts: Vec<Receipt>,
    /// The line with the call's outcome, until it is written to the audit log.
    unwritten_outcome: Option<QueuedLine>,
    /// False for a request that was only counted in a summary record.
    pub(crate) has_record: bool,
    dispatched: bool,
    stubbed: bool,
    pub(super) settled: bool,
}

/// Who ended a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EndedBy {
    Upstream,
    Gateway(Code),
    Caller,
}

impl InFlightCall {
    /// Starts tracking a call. The result is boxed, since it is moved from step to step.
    pub(crate) fn new(context: CallContext, admitted: Box<Admitted>) -> Box<Self> {
        context.gateway.in_flight.fetch_add(usize::from(context.blocks_shutdown), Ordering::SeqCst);
        if let Some(span) = &context.span {
            context.gateway.spans.open(span);
        }
        Box::new(Self {
            context: Arc::new(context),
            admitted,
            pending_reply: Mutex::default(),
            result_checks: ResultChecks::default(),
            owned_tasks: HashSet::new(),
            status: None,
            unfinished_task: None,
            awaits_outcome: false,
            server_requests: AtomicUsize::new(0),
            receipts: Vec::new(),
            unwritten_outcome: None,
            has_record: true,
            dispatched: false,
            stubbed: false,
            settled: false,
        })
    }

    pub(super) fn mark_dispatched(&mut self) {
        self.dispatched = true;
    }

    /// The outcome to record if the call is abandoned now, before its reply has begun.
    pub(super) fn outcome_if_abandoned(&self) -> Outcome {
        let is_sent = self.dispatched && !self.context.progress.lock().is_unsent();
        if is_sent { Outcome::Unknown } else { Outcome::NotDispatched }
    }

    pub(super) fn mark_stubbed(&mut self) {
        self.stubbed = true;
    }

    /// Updates the call and the state with the signals that the protocol found in a reply.
    pub(super) fn apply_signals(&mut self, signals: impl IntoIterator<Item = Signal>) {
        for signal in signals {
            let (ownership, context) = (&self.admitted.ownership, &self.context);
            match signal {
                Signal::HandleIssued(handle) => {
                    if handle.kind == HandleKind::Session {
                        context.sessions().add(&handle.id);
                    }
                    let pin = context
                        .assignment
                        .as_ref()
                        .and_then(|assignment| assignment.pin_handle(ownership.key(&handle)));
                    self.submit(pin.into_iter().chain([ownership.claim(&handle)]).collect());
                }
                Signal::HandleReleased(session) => {
                    context.sessions().remove(&session.id);
                    self.submit(vec![Change::disown(ownership.key(&session))]);
                }
                Signal::Task(task, phase, final_status) => {
                    self.track_task(task, phase, final_status)
                }
                Signal::DeclaredPaths(paths) => {
                    self.submit(vec![Change::declare_paths(
                        &context.endpoint,
                        &context.gateway.keys,
                        paths,
                    )]);
                }
                Signal::Progress(status) => self.status = Some(status),
                Signal::Finished(status) => self.settle_and_close_chain(status),
            }
        }
    }

    /// Writes the pending outcome and waits for pending state changes. This runs before the caller
    /// sees anything, so that the caller is never ahead of the log or the state. If either is down,
    /// the reply is still relayed, because the call has already happened.
    pub(super) async fn flush(&mut self) {
        if let Some(line) = &self.unwritten_outcome {
            line.yield_for_batch().await;
        }
        self.write_outcome();
        for receipt in std::mem::take(&mut self.receipts) {
            let _ = receipt.wait().await;
        }
    }

    fn write_outcome(&mut self) {
        if let Some(line) = self.unwritten_outcome.take() {
            let _ = self.context.gateway.write_line(&line, self.context.id);
        }
    }

    fn submit(&mut self, changes: Vec<Change>) {
        match self.context.gateway.store.submit(changes) {
            Receipt::Stored => {}
            receipt => self.receipts.push(receipt),
        }
    }

    /// Notes that `task` has reached `phase`, and updates the open calls that are attached to it.
    fn track_task(&mut self, task: Handle, phase: TaskPhase, final_status: Option<CallStatus>) {
        let ownership = &self.admitted.ownership;
        let (key, owner) = (ownership.key(&task), ownership.identity(task.kind));
        let is_over = final_status.is_some() || task.kind != HandleKind::Task;
        if let Some(call) = self.admitted.open.as_ref().map(|open| open.id)
            && !self.settled
            && self.unfinished_task.as_ref().is_none_or(|own| *own == task)
        {
            let was_attached = self.unfinished_task.is_some();
            self.awaits_outcome = !is_over;
            self.unfinished_task = (phase != TaskPhase::Final).then_some(task);
            if !was_attached {
                self.submit(vec![Change::attach(call, key)]);
            }
        }
        if phase == TaskPhase::Working {
            return;
        }
        let gateway = &self.context.gateway;
        let attached = if gateway.has_listener() {
            gateway.store.peek(|state, now| state.attached_calls(key, owner, now))
        } else {
            None
        };
        let done = is_over.then(|| Change::stop_awaiting(key));
        let is_in_doubt = final_status.as_ref().is_some_and(CallStatus::is_effect_unknown);
        let halt = Change::stop_task(key, owner, phase == TaskPhase::Final, is_in_doubt);
        self.submit([halt].into_iter().chain(done).collect());
        let fault = final_status.and_then(|status| status.fault);
        for open in attached.unwrap_or_default() {
            let (call, linger) = (open.id.to_string(), open.linger);
            self.context.gateway.emit(|| match phase {
                TaskPhase::Final => Event::Closed { call, linger, fault },
                _ => Event::Waiting { call },
            });
        }
    }

    /// Finds out which of the tasks that a message lists are the caller's.
    pub(super) async fn look_up_owned_tasks(
        &mut self,
        mut listed: Vec<Handle>,
    ) -> Result<(), Refusal> {
        /// Far more than any page holds. The rest are not shown.
        const MAX_LOOKUPS: usize = 10_000;
        listed.truncate(MAX_LOOKUPS);
        self.owned_tasks.clear();
        if !listed.is_empty() {
            let ownership = &self.admitted.ownership;
            let owned = self.context.gateway.store.read(|state, now| {
                listed
                    .iter()
                    .filter(|task| ownership.owns(task, state, now))
                    .map(|task| task.id.clone())
                    .collect()
            });
            self.owned_tasks = owned.await?;
        }
        Ok(())
    }

    /// Settles a call whose reply ended normally. `fallback` is the status if the reply showed
    /// none.
    pub(super) fn finish(&mut self, fallback: CallStatus) {
        let status = self.status.take().unwrap_or(fallback);
        self.settle(status, EndedBy::Upstream);
    }

    /// Settles the call and closes its chain, even if its task was last seen running.
    pub(super) fn settle_and_close_chain(&mut self, status: CallStatus) {
        (self.unfinished_task, self.awaits_outcome) = (None, false);
        self.settle(status, EndedBy::Upstream);
    }

    /// Settles the call as failed by the gateway, and returns what to tell the caller.
    pub(super) async fn abort(&mut self, outcome: Outcome, mut refusal: Refusal) -> Refusal {
        let outcome = if self.result_checks.has_withheld { Outcome::Failed } else { outcome };
        // A retry could repeat a write.
        refusal.retryable &= outcome == Outcome::NotDispatched || !self.context.may_have_effects();
        self.settle(CallStatus::new(outcome, &refusal.cause), EndedBy::Gateway(refusal.code));
        self.flush().await;
        refusal
    }

    /// Aborts the call and builds the error response. The future is boxed, to keep the futures of
    /// successful calls small.
    pub(crate) fn fail(
        mut self: Box<Self>,
        outcome: Outcome,
        refusal: Refusal,
    ) -> BoxFuture<'static, Response<Body>> {
        Box::pin(async move {
            let refusal = self.abort(outcome, refusal).await;
            self.context.error_format.refusal_response(&refusal, self.context.id).map(full_body)
        })
    }

    /// Records how the call ended. Only the first settlement counts.
    fn settle(&mut self, status: CallStatus, ended_by: EndedBy) {
        if std::mem::replace(&mut self.settled, true) {
            return;
        }
        let duration = self.context.started.elapsed();
        self.report_telemetry(&status, ended_by, duration);
        let pending_reply =
            self.pending_reply.get_mut().take().filter(|_| status.outcome == Outcome::Unknown);
        let mut watcher = pending_reply.and_then(|pending_reply| {
            pending_reply.into_watcher(&self.context, ended_by == EndedBy::Caller)
        });
        // To the rules, a write whose caller has left is in flight until its reply or its time-out.
        if ended_by == EndedBy::Caller
            && let Some(watcher) = &mut watcher
        {
            watcher.obligations = std::mem::take(&mut self.admitted.obligations);
        }
        self.notify_rules(&status, ended_by);
        let CallStatus { outcome, summary, fault, .. } = status;
        let CallContext { gateway, config, id, .. } = &*self.context;
        let (code, result) = match (ended_by, &self.result_checks.would_withhold) {
            (EndedBy::Gateway(code), _) => (Some(code), summary.as_str()),
            (_, Some(refusal)) => (Some(refusal.code), refusal.cause.as_str()),
            _ if self.stubbed => (None, "stub: not sent"),
            _ => (None, summary.as_str()),
        };
        let settlement = OutcomeRecord {
            time: Time::now().rfc3339(),
            call: id.text(),
            outcome,
            code,
            result: config.scrubber.scrub_text(result, 500),
            duration_ms: u64::try_from(duration.as_millis()).unwrap_or(u64::MAX),
            would_deny: self.result_checks.would_withhold.is_some(),
            listening: watcher.is_some(),
            task_running: self.awaits_outcome,
        };
        if let Some(mut record) = self.context.record.clone() {
            record.apply_outcome(settlement.clone());
            gateway.notify_opened_breakers(&self.admitted.obligations.breakers, &record, *id);
            gateway.add_to_task_history(config, &record);
        }
        self.unwritten_outcome = self.has_record.then(|| gateway.settle(settlement, fault));
        // The watcher starts after the outcome is queued, so that its evidence follows that in the
        // log.
        if let Some(watcher) = watcher {
            watcher.spawn();
        }
        if self.unfinished_task.is_none()
            && let Some(open) = &self.admitted.open
        {
            gateway.emit(|| Event::Closed {
                call: id.to_string(),
                linger: open.linger,
                fault: None,
            });
        }
    }

    /// Tells the rules how the call ended.
    fn notify_rules(&mut self, status: &CallStatus, ended_by: EndedBy) {
        let (outcome, is_unfinished) = (status.outcome, self.unfinished_task.is_some());
        let error = match ended_by {
            EndedBy::Gateway(Code::Unavailable | Code::BadRequest) | EndedBy::Caller => None,
            EndedBy::Gateway(code) => Some(code.to_string()),
            EndedBy::Upstream if outcome == Outcome::Succeeded || is_unfinished => None,
            EndedBy::Upstream => Some(status.error_key()),
        };
        let is_complete =
            !status.is_partial && !is_unfinished && self.result_checks.would_withhold.is_none();
        let completion = Completion {
            outcome,
            is_success: outcome == Outcome::Succeeded && is_complete,
            is_in_doubt: status.is_effect_unknown(),
            is_unfinished,
            error: error.as_deref(),
            result: self.result_checks.result.as_ref(),
        };
        self.submit(self.admitted.completion_changes(&completion));
    }
}

impl Drop for InFlightCall {
    /// Settles a call that was abandoned, because the caller went away or the gateway is stopping.
    fn drop(&mut self) {
        if !self.settled {
            let status = match (self.status.take(), self.outcome_if_abandoned()) {
                (Some(answered), _) if answered.outcome != Outcome::Unknown => answered,
                (_, Outcome::Unknown) => {
                    CallStatus::new(Outcome::Unknown, "abandoned before the answer")
                }
                (_, unsent) => CallStatus::new(unsent, "abandoned before it was sent"),
            };
            self.settle(status, EndedBy::Caller);
        }
        self.write_outcome();
        let in_flight = &self.context.gateway.in_flight;
        in_flight.fetch_sub(usize::from(self.context.blocks_shutdown), Ordering::SeqCst);
    }
}
