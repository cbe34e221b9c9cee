//! Tracks a call from its admission to its settlement, which happens exactly once.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures_util::future::BoxFuture;
use http::Response;
use parking_lot::Mutex;

use super::late::Awaited;
use super::network::Progress;
use super::screen::Screen;
use super::{Body, whole};
use crate::audit::{Outcome, Queued, Record, Settlement};
use crate::call::{Handle, HandleKind};
use crate::chain::Chain;
use crate::config::{Capability, Config, Effect, Endpoint, Name, Selection};
use crate::decide::Admitted;
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::json::Object;
use crate::policy::Clause;
use crate::protocol::{Form, Phase, Signal, Standing};
use crate::refusal::{Code, Refusal};
use crate::rollout::Posting;
use crate::rules::Ending;
use crate::sessions::CallerSessions;
use crate::state::Change;
use crate::store::Receipt;
use crate::telemetry::Span;

/// What is known about a call when it is admitted.
pub(crate) struct Passage {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) config: Arc<Config>,
    pub(crate) id: CallId,
    pub(crate) started: Instant,
    pub(crate) caller: Name,
    /// The end user in the caller's own credential, which need not be the chain's.
    pub(crate) callers_user: Option<Name>,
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
    pub(crate) is_work: bool,
    pub(crate) form: Form,
    pub(crate) span: Option<Box<Span>>,
    /// The version that the call goes to, if the agent has a canary.
    pub(crate) posting: Option<Box<Posting>>,
    /// Whether the call uses a capability, as opposed to being housekeeping.
    pub(crate) invokes: bool,
    pub(crate) progress: Mutex<Progress>,
}

impl Passage {
    pub(crate) fn sessions(&self) -> CallerSessions<'_> {
        self.gateway.sessions.of(&self.endpoint.agent, &self.caller, self.callers_user.as_deref())
    }

    /// Whether sending the call twice could repeat a write, directly or through the calls it leads
    /// to.
    fn may_have_effects(&self) -> bool {
        let is_within_reach = |capability: &Arc<Capability>| {
            let leads_there = |onward: &Selection| onward.contains(&capability.name);
            self.delegated_by.iter().any(|clause| leads_there(&clause.onward))
                && self.chain.hops().all(|hop| hop.onward.iter().any(leads_there))
        };
        let mut writes = self.config.capabilities().iter().filter(|c| c.effect == Effect::Write);
        self.may_write || (!self.chain.read_only && writes.any(is_within_reach))
    }
}

/// An admitted call that has not finished. Dropping it settles the call, if nothing else has.
pub(crate) struct Flight {
    pub(crate) passage: Arc<Passage>,
    pub(super) admitted: Box<Admitted>,
    /// The upstream request, from when it is handed over until its reply begins.
    pub(super) awaited: Mutex<Option<Awaited>>,
    pub(super) screen: Screen,
    /// The ids of the caller's own tasks, among those listed in the message that is being read.
    pub(super) owned: HashSet<String>,
    /// The outcome if the reply were to end now.
    standing: Option<Standing>,
    /// The call's own task, while it is unfinished. The chain then outlives the reply.
    pub(super) unfinished: Option<Handle>,
    /// Whether the call has a task whose outcome is not known yet.
    awaits_outcome: bool,
    /// How many requests the upstream has made of the caller.
    pub(super) asks: AtomicUsize,
    receipts: Vec<Receipt>,
    /// The line with the call's outcome, until it is written to the audit log.
    unwritten: Option<Queued>,
    /// False for a request that was only counted in a summary record.
    pub(crate) has_record: bool,
    departed: bool,
    stubbed: bool,
    pub(super) settled: bool,
}

/// Who ended a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ender {
    Upstream,
    Gateway(Code),
    Caller,
}

impl Flight {
    /// Starts tracking a call. The result is boxed, since it is moved from step to step.
    pub(crate) fn new(passage: Passage, admitted: Box<Admitted>) -> Box<Self> {
        passage.gateway.in_flight.fetch_add(usize::from(passage.is_work), Ordering::SeqCst);
        if let Some(span) = &passage.span {
            passage.gateway.spans.open(span);
        }
        Box::new(Self {
            passage: Arc::new(passage),
            admitted,
            awaited: Mutex::default(),
            screen: Screen::default(),
            owned: HashSet::new(),
            standing: None,
            unfinished: None,
            awaits_outcome: false,
            asks: AtomicUsize::new(0),
            receipts: Vec::new(),
            unwritten: None,
            has_record: true,
            departed: false,
            stubbed: false,
            settled: false,
        })
    }

    pub(super) fn depart(&mut self) {
        self.departed = true;
    }

    /// The outcome to record if the call is abandoned now, before its reply has begun.
    pub(super) fn outcome_unanswered(&self) -> Outcome {
        let is_sent = self.departed && !self.passage.progress.lock().is_unsent();
        if is_sent { Outcome::Unknown } else { Outcome::NotDispatched }
    }

    pub(super) fn mark_stubbed(&mut self) {
        self.stubbed = true;
    }

    /// Updates the call and the state with the signals that the protocol found in a reply.
    pub(super) fn observe(&mut self, signals: impl IntoIterator<Item = Signal>) {
        for signal in signals {
            let (ownership, passage) = (&self.admitted.ownership, &self.passage);
            match signal {
                Signal::Opened(handle) => {
                    if handle.kind == HandleKind::Session {
                        passage.sessions().add(&handle.id);
                    }
                    let pin = passage
                        .posting
                        .as_ref()
                        .and_then(|posting| posting.claim(ownership.key(&handle)));
                    self.post(pin.into_iter().chain([ownership.claim(&handle)]).collect());
                }
                Signal::Released(session) => {
                    passage.sessions().remove(&session.id);
                    self.post(vec![Change::disown(ownership.key(&session))]);
                }
                Signal::Task(task, phase, ending) => self.follow(task, phase, ending),
                Signal::Declared(paths) => {
                    self.post(vec![Change::declare(
                        &passage.endpoint,
                        &passage.gateway.keys,
                        paths,
                    )]);
                }
                Signal::Progress(standing) => self.standing = Some(standing),
                Signal::Answer(standing) => self.conclude(standing),
            }
        }
    }

    /// Writes the pending outcome and waits for pending state changes. This runs before the caller
    /// sees anything, so that the caller is never ahead of the log or the state. If either is down,
    /// the reply is still relayed, because the call has already happened.
    pub(super) async fn catch_up(&mut self) {
        if let Some(line) = &self.unwritten {
            line.gather().await;
        }
        self.write_outcome();
        for receipt in std::mem::take(&mut self.receipts) {
            let _ = receipt.kept().await;
        }
    }

    fn write_outcome(&mut self) {
        if let Some(line) = self.unwritten.take() {
            let _ = self.passage.gateway.write_line(&line, self.passage.id);
        }
    }

    fn post(&mut self, changes: Vec<Change>) {
        match self.passage.gateway.store.post(changes) {
            Receipt::Kept => {}
            receipt => self.receipts.push(receipt),
        }
    }

    /// Notes that `task` has reached `phase`, and updates the open calls that are attached to it.
    fn follow(&mut self, task: Handle, phase: Phase, ending: Option<Standing>) {
        let ownership = &self.admitted.ownership;
        let (key, owner) = (ownership.key(&task), ownership.identity(task.kind));
        let is_over = ending.is_some() || task.kind != HandleKind::Task;
        if let Some(call) = self.admitted.open.as_ref().map(|open| open.id)
            && !self.settled
            && self.unfinished.as_ref().is_none_or(|own| *own == task)
        {
            let was_attached = self.unfinished.is_some();
            self.awaits_outcome = !is_over;
            self.unfinished = (phase != Phase::Final).then_some(task);
            if !was_attached {
                self.post(vec![Change::attach(call, key)]);
            }
        }
        if phase == Phase::Working {
            return;
        }
        let gateway = &self.passage.gateway;
        let attached = if gateway.has_feed() {
            gateway.store.peek(|state, now| state.attached_to(key, owner, now))
        } else {
            None
        };
        let done = is_over.then(|| Change::stop_awaiting(key));
        let is_in_doubt = ending.as_ref().is_some_and(Standing::leaves_doubt);
        let halt = Change::halt(key, owner, phase == Phase::Final, is_in_doubt);
        self.post([halt].into_iter().chain(done).collect());
        let fault = ending.and_then(|ending| ending.fault);
        for open in attached.unwrap_or_default() {
            let (call, linger) = (open.id.to_string(), open.linger);
            self.passage.gateway.announce(|| match phase {
                Phase::Final => Event::Closed { call, linger, fault },
                _ => Event::Waiting { call },
            });
        }
    }

    /// Finds out which of the tasks that a message lists are the caller's.
    pub(super) async fn look_up(&mut self, mut listed: Vec<Handle>) -> Result<(), Refusal> {
        /// Far more than any page holds. The rest are not shown.
        const LOOKED_UP: usize = 10_000;
        listed.truncate(LOOKED_UP);
        self.owned.clear();
        if !listed.is_empty() {
            let ownership = &self.admitted.ownership;
            let owned = self.passage.gateway.store.read(|state, now| {
                listed
                    .iter()
                    .filter(|task| ownership.owns(task, state, now))
                    .map(|task| task.id.clone())
                    .collect()
            });
            self.owned = owned.await?;
        }
        Ok(())
    }

    /// Settles a call whose reply ended normally. `fallback` is the status if the reply showed
    /// none.
    pub(super) fn finish(&mut self, fallback: Standing) {
        let standing = self.standing.take().unwrap_or(fallback);
        self.settle(standing, Ender::Upstream);
    }

    /// Settles the call and closes its chain, even if its task was last seen running.
    pub(super) fn conclude(&mut self, standing: Standing) {
        (self.unfinished, self.awaits_outcome) = (None, false);
        self.settle(standing, Ender::Upstream);
    }

    /// Settles the call as failed by the gateway, and returns what to tell the caller.
    pub(super) async fn abort(&mut self, outcome: Outcome, mut refusal: Refusal) -> Refusal {
        let outcome = if self.screen.has_withheld { Outcome::Failed } else { outcome };
        // A retry could repeat a write.
        refusal.retryable &= outcome == Outcome::NotDispatched || !self.passage.may_have_effects();
        self.settle(Standing::new(outcome, &refusal.cause), Ender::Gateway(refusal.code));
        self.catch_up().await;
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
            self.passage.form.refusal(&refusal, self.passage.id).map(whole)
        })
    }

    /// Records how the call ended. Only the first settlement counts.
    fn settle(&mut self, standing: Standing, ender: Ender) {
        if std::mem::replace(&mut self.settled, true) {
            return;
        }
        let duration = self.passage.started.elapsed();
        self.measure(&standing, ender, duration);
        let awaited =
            self.awaited.get_mut().take().filter(|_| standing.outcome == Outcome::Unknown);
        let mut vigil =
            awaited.and_then(|awaited| awaited.into_vigil(&self.passage, ender == Ender::Caller));
        // To the rules, a write whose caller has left is in flight until its reply or its time-out.
        if ender == Ender::Caller
            && let Some(vigil) = &mut vigil
        {
            vigil.duties = std::mem::take(&mut self.admitted.duties);
        }
        self.teach(&standing, ender);
        let Standing { outcome, summary, fault, .. } = standing;
        let Passage { gateway, config, id, .. } = &*self.passage;
        let (code, result) = match (ender, &self.screen.would_withhold) {
            (Ender::Gateway(code), _) => (Some(code), summary.as_str()),
            (_, Some(refusal)) => (Some(refusal.code), refusal.cause.as_str()),
            _ if self.stubbed => (None, "stub: not sent"),
            _ => (None, summary.as_str()),
        };
        let settlement = Settlement {
            time: Time::now().rfc3339(),
            call: id.text(),
            outcome,
            code,
            result: config.scrubber.text(result, 500),
            duration_ms: u64::try_from(duration.as_millis()).unwrap_or(u64::MAX),
            would_deny: self.screen.would_withhold.is_some(),
            listening: vigil.is_some(),
            task_running: self.awaits_outcome,
        };
        if let Some(mut record) = self.passage.record.clone() {
            record.settle(settlement.clone());
            gateway.tell_of_breakers(&self.admitted.duties.breakers, &record, *id);
            gateway.add_to_trail(config, &record);
        }
        self.unwritten = self.has_record.then(|| gateway.settle(settlement, fault));
        // The watcher starts after the outcome is queued, so that its evidence follows that in the
        // log.
        if let Some(vigil) = vigil {
            vigil.keep();
        }
        if self.unfinished.is_none()
            && let Some(open) = &self.admitted.open
        {
            gateway.announce(|| Event::Closed {
                call: id.to_string(),
                linger: open.linger,
                fault: None,
            });
        }
    }

    /// Tells the rules how the call ended.
    fn teach(&mut self, standing: &Standing, ender: Ender) {
        let (outcome, is_unfinished) = (standing.outcome, self.unfinished.is_some());
        let error = match ender {
            Ender::Gateway(Code::Unavailable | Code::BadRequest) | Ender::Caller => None,
            Ender::Gateway(code) => Some(code.to_string()),
            Ender::Upstream if outcome == Outcome::Succeeded || is_unfinished => None,
            Ender::Upstream => Some(standing.error()),
        };
        let is_whole =
            !standing.is_partial && !is_unfinished && self.screen.would_withhold.is_none();
        let ending = Ending {
            outcome,
            is_success: outcome == Outcome::Succeeded && is_whole,
            is_in_doubt: standing.leaves_doubt(),
            is_unfinished,
            error: error.as_deref(),
            result: self.screen.result.as_ref(),
        };
        self.post(self.admitted.settle(&ending));
    }
}

impl Drop for Flight {
    /// Settles a call that was abandoned, because the caller went away or the gateway is stopping.
    fn drop(&mut self) {
        if !self.settled {
            let standing = match (self.standing.take(), self.outcome_unanswered()) {
                (Some(answered), _) if answered.outcome != Outcome::Unknown => answered,
                (_, Outcome::Unknown) => {
                    Standing::new(Outcome::Unknown, "abandoned before the answer")
                }
                (_, unsent) => Standing::new(unsent, "abandoned before it was sent"),
            };
            self.settle(standing, Ender::Caller);
        }
        self.write_outcome();
        let in_flight = &self.passage.gateway.in_flight;
        in_flight.fetch_sub(usize::from(self.passage.is_work), Ordering::SeqCst);
    }
}
