//! A call from its admission to its settlement, which happens exactly once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use http::Response;

use super::{Body, whole};
use crate::audit::{Outcome, Settlement};
use crate::call::Handle;
use crate::chain::{Chain, OpenCall};
use crate::config::{Capability, Config, Endpoint, Name};
use crate::decide::Admitted;
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::protocol::{Form, Phase, Signal, Standing};
use crate::refusal::{Code, Refusal};
use crate::state::Change;

/// What is known about a call when it is admitted.
pub(crate) struct Passage {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) config: Arc<Config>,
    pub(crate) id: CallId,
    pub(crate) started: Instant,
    pub(crate) caller: Name,
    pub(crate) chain: Chain,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) capability: Option<Arc<Capability>>,
    pub(crate) may_write: bool,
    /// False for handshakes, lists and feeds, which a stopping gateway does not wait for.
    pub(crate) is_work: bool,
    pub(crate) form: Form,
}

pub(crate) struct Flight {
    pub(super) passage: Arc<Passage>,
    pub(super) admitted: Admitted,
    /// The outcome if the reply were to end now.
    standing: Option<Standing>,
    /// The call's own task, while it is unfinished. The chain then outlives the reply.
    unfinished: Option<Handle>,
    /// How often the upstream has asked something of the caller.
    pub(super) asks: AtomicUsize,
    departed: bool,
    stubbed: bool,
    pub(super) settled: bool,
}

impl Flight {
    pub(crate) fn new(passage: Passage, admitted: Admitted) -> Self {
        passage.gateway.in_flight.fetch_add(usize::from(passage.is_work), Ordering::SeqCst);
        Self {
            passage: Arc::new(passage),
            asks: AtomicUsize::new(0),
            admitted,
            standing: None,
            unfinished: None,
            departed: false,
            stubbed: false,
            settled: false,
        }
    }

    /// From here on, the upstream may have received the call.
    pub(super) fn depart(&mut self) {
        self.departed = true;
    }

    pub(super) fn mark_stubbed(&mut self) {
        self.stubbed = true;
    }

    /// Acts on what a reply shows. This comes before the caller sees it, so that the caller can
    /// never be ahead of the gateway's state.
    pub(super) fn observe(&mut self, signals: Vec<Signal>) {
        let gateway = Arc::clone(&self.passage.gateway);
        for signal in signals {
            let ownership = &self.admitted.ownership;
            match signal {
                Signal::Opened(handle) => gateway.store.commit(vec![ownership.claim(&handle)]),
                Signal::Released(handle) => {
                    gateway.store.commit(vec![Change::Disown(ownership.key(&handle))]);
                }
                Signal::Task(task, phase) => self.follow(task, phase),
                Signal::Declared(paths) => {
                    let endpoint = &self.passage.endpoint;
                    let (agent, url) = (endpoint.agent.clone(), endpoint.url.whole());
                    gateway.store.commit(vec![Change::Declare { agent, url, paths }]);
                }
                Signal::Progress(standing) => self.standing = Some(standing),
                Signal::Answer(standing) => self.conclude(standing),
            }
        }
    }

    fn follow(&mut self, task: Handle, phase: Phase) {
        let gateway = &self.passage.gateway;
        let key = self.admitted.ownership.key(&task);
        if let Some(open) = &self.admitted.open
            && !self.settled
            && self.unfinished.as_ref().is_none_or(|own| *own == task)
        {
            self.unfinished = (phase != Phase::Final).then(|| task.clone());
            gateway.store.commit(vec![Change::Attach { call: open.id, task: key }]);
        }
        if phase == Phase::Working {
            return;
        }
        let attached: Vec<Arc<OpenCall>> = gateway.store.read(|state| {
            let is_ours = self.admitted.ownership.owns(&task, state);
            state.calls.attached_to(key).filter(|_| is_ours).cloned().collect()
        });
        for open in attached {
            let change = if phase == Phase::Final { Change::Close } else { Change::Rest };
            gateway.store.commit(vec![change(open.id)]);
            let (call, linger) = (open.id.to_string(), open.linger);
            gateway.announce(|| match phase {
                Phase::Final => Event::Closed { call, linger },
                _ => Event::Waiting { call },
            });
        }
    }

    /// The reply ended in good order. `fallback` is the outcome if it showed none.
    pub(super) fn finish(&mut self, fallback: Standing) {
        let standing = self.standing.take().unwrap_or(fallback);
        self.settle(standing, None);
    }

    /// The call is over, and so is its chain, whatever its task was last seen doing.
    pub(super) fn conclude(&mut self, standing: Standing) {
        self.unfinished = None;
        self.settle(standing, None);
    }

    /// Settles the call as failed by the gateway, and returns what to tell the caller.
    pub(super) fn abort(&mut self, outcome: Outcome, mut refusal: Refusal) -> Refusal {
        // A second try could do it twice.
        refusal.retryable &= outcome == Outcome::NotDispatched || !self.passage.may_write;
        self.settle(Standing::new(outcome, &refusal.cause), Some(refusal.code));
        refusal
    }

    pub(crate) fn fail(mut self, outcome: Outcome, refusal: Refusal) -> Response<Body> {
        let refusal = self.abort(outcome, refusal);
        self.passage.form.refusal(&refusal, self.passage.id).map(whole)
    }

    fn settle(&mut self, standing: Standing, code: Option<Code>) {
        let Standing { outcome, summary, fault } = standing;
        if std::mem::replace(&mut self.settled, true) {
            return;
        }
        let Passage { gateway, config, id, started, .. } = &*self.passage;
        let closing = self.admitted.open.as_ref().filter(|_| self.unfinished.is_none());
        let mut changes: Vec<Change> = closing.iter().map(|open| Change::Close(open.id)).collect();
        // Any other failure may have had effects, so it still counts.
        if outcome == Outcome::NotDispatched {
            changes.append(&mut self.admitted.undo);
        }
        gateway.store.commit(changes);
        let result = if self.stubbed { "stub: not sent" } else { &summary };
        let settlement = Settlement {
            time: Time::now().rfc3339(),
            call: id.to_string(),
            outcome,
            code,
            result: config.scrubber.text(result, 500),
            duration_ms: u64::try_from(started.elapsed().as_millis()).unwrap_or(u64::MAX),
        };
        gateway.settle(settlement, fault);
        if let Some(open) = closing {
            gateway.announce(|| Event::Closed { call: id.to_string(), linger: open.linger });
        }
    }
}

impl Drop for Flight {
    /// The caller went away, or the gateway is stopping.
    fn drop(&mut self) {
        let standing = match self.standing.take() {
            Some(answered) if answered.outcome != Outcome::Unknown => answered,
            _ if self.departed => Standing::new(Outcome::Unknown, "abandoned before the answer"),
            _ => Standing::new(Outcome::NotDispatched, "abandoned before it was sent"),
        };
        self.settle(standing, None);
        let in_flight = &self.passage.gateway.in_flight;
        in_flight.fetch_sub(usize::from(self.passage.is_work), Ordering::SeqCst);
    }
}
