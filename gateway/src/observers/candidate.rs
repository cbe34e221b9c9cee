//! A candidate policy: every call is also evaluated against it, but its decisions are not enforced.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use parking_lot::{Mutex, RwLock};
use prometheus::IntCounterVec;
use reachgate_core::id::Time;
use reachgate_core::policy::Policy;
use reachgate_core::record::{Outcome, Record};
use reachgate_core::simulate::{PolicyComparison, ReplayReport};
use serde_json::{Value, json};

use crate::engine::{Decided, Engine, Observer, Settlement};

/// No call waits for the comparison. Past this backlog, calls are left out and counted.
const MAX_BACKLOG: usize = 4096;

/// A message to the thread that evaluates the candidate.
enum Message {
    Decided(Box<Record>),
    /// A call ended: its id, its outcome, the summary of its result, and the time.
    Ended(String, Outcome, String, Time),
}

/// The observer that evaluates calls against the candidate policy, if there is one.
pub(crate) struct CandidatePolicy {
    running: RwLock<Option<Candidate>>,
    counter: IntCounterVec,
}

impl CandidatePolicy {
    /// `counter` counts the calls by the decisions of both policies.
    pub(crate) fn new(counter: IntCounterVec) -> Self {
        Self { running: RwLock::default(), counter }
    }

    /// Compares `candidate` with `current` from now on, and restarts the count of differences.
    pub(crate) fn start(&self, current: Arc<Policy>, candidate: Arc<Policy>) -> io::Result<()> {
        *self.running.write() = Some(Candidate::start(current, candidate, self.counter.clone())?);
        Ok(())
    }

    pub(crate) fn policy(&self) -> Option<Arc<Policy>> {
        self.running.read().as_ref().map(|running| Arc::clone(&running.policy))
    }

    /// The differences so far, as the admin API shows them.
    pub(crate) fn report(&self) -> Option<Value> {
        self.running.read().as_ref().map(Candidate::report)
    }
}

impl Observer for CandidatePolicy {
    fn on_decided(&self, _engine: &Engine, Decided { record, .. }: &Decided<'_>) {
        if let Some(running) = &*self.running.read()
            && record.caller.is_some()
            && !record.housekeeping
        {
            running.send(Message::Decided(Box::new(Record::clone(record))));
        }
    }

    fn on_settled(&self, Settlement { record, .. }: &Settlement<'_>) {
        if let Some(running) = &*self.running.read() {
            running.send(Message::Ended(
                record.call.clone(),
                record.outcome,
                record.result.clone(),
                Time::now(),
            ));
        }
    }
}

/// A running comparison of a candidate policy with the current one. Dropping it ends its thread.
struct Candidate {
    policy: Arc<Policy>,
    since: Time,
    sender: SyncSender<Message>,
    missed: AtomicU64,
    report: Arc<Mutex<ReplayReport>>,
}

impl Candidate {
    fn start(
        current: Arc<Policy>,
        policy: Arc<Policy>,
        counter: IntCounterVec,
    ) -> io::Result<Self> {
        let ((sender, receiver), report) =
            (sync_channel(MAX_BACKLOG), Arc::<Mutex<ReplayReport>>::default());
        let (candidate, shared) = (Arc::clone(&policy), Arc::clone(&report));
        std::thread::Builder::new()
            .name("candidate".to_owned())
            // Cedar recurses, so this thread needs as much stack as the main one.
            .stack_size(8 << 20)
            .spawn(move || {
                compare(PolicyComparison::live(&current, &candidate), &receiver, &shared, &counter)
            })?;
        Ok(Self { policy, since: Time::now(), sender, missed: AtomicU64::new(0), report })
    }

    fn send(&self, message: Message) {
        self.missed.fetch_add(self.sender.try_send(message).is_err().into(), Ordering::Relaxed);
    }

    fn report(&self) -> Value {
        let ReplayReport { calls, different, shifts, unsure } = &*self.report.lock();
        json!({
            "policy_version": self.policy.version, "since": self.since.rfc3339(),
            "calls": calls, "different": different, "shifts": shifts, "unsure": unsure,
            "missed": self.missed.load(Ordering::Relaxed),
        })
    }
}

fn compare(
    mut comparison: PolicyComparison,
    receiver: &Receiver<Message>,
    report: &Mutex<ReplayReport>,
    counter: &IntCounterVec,
) {
    for message in receiver {
        let record = match message {
            Message::Decided(record) => record,
            Message::Ended(call, outcome, summary, time) => {
                comparison.end(&call, outcome, &summary, time);
                continue;
            }
        };
        let Some(result) = comparison.decide(&record) else { continue };
        let (before, after) = result.decisions();
        counter.with_label_values(&[before, after]).inc();
        let mut report = report.lock();
        let new_kind =
            comparison.add_to_report(&record, result, &mut report).filter(|shift| shift.count == 1);
        let description = new_kind.map(|shift| {
            let cause = shift.cause.as_deref().unwrap_or("");
            format!("{} → {}: {cause}", shift.chain.join(" → "), shift.capability)
        });
        drop(report);
        if let Some(description) = description {
            let description = reachgate_core::text::printable(&description);
            tracing::warn!(
                call = record.call,
                before,
                after,
                "the candidate policy decides differently on {description}"
            );
        }
    }
}
