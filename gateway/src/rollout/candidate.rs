//! A candidate policy: every call is also evaluated against it, but its decisions are not enforced.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use parking_lot::Mutex;
use prometheus::IntCounterVec;
use serde_json::{Value, json};

use crate::analysis::{PolicyComparison, ReplayReport};
use crate::audit::{Outcome, Record};
use crate::config::Config;
use crate::id::Time;

/// No call waits for the comparison. Past this backlog, calls are left out and counted.
const MAX_BACKLOG: usize = 4096;

/// A message to the thread that evaluates the candidate.
enum Message {
    Decided(Box<Record>),
    /// A call ended: its id, its outcome, the summary of its result, and the time.
    Ended(String, Outcome, String, Time),
}

/// A running comparison of a candidate policy with the current one. Dropping it ends its thread.
pub(crate) struct Candidate {
    pub(crate) config: Arc<Config>,
    since: Time,
    sender: SyncSender<Message>,
    missed: AtomicU64,
    report: Arc<Mutex<ReplayReport>>,
}

impl Candidate {
    pub(crate) fn start(
        current: Arc<Config>,
        config: Arc<Config>,
        counter: IntCounterVec,
    ) -> io::Result<Self> {
        let ((sender, receiver), report) =
            (sync_channel(MAX_BACKLOG), Arc::<Mutex<ReplayReport>>::default());
        let (candidate, shared) = (Arc::clone(&config), Arc::clone(&report));
        std::thread::Builder::new()
            .name("candidate".to_owned())
            // Cedar recurses, so this thread needs as much stack as the main one.
            .stack_size(8 << 20)
            .spawn(move || {
                compare(PolicyComparison::live(&current, &candidate), &receiver, &shared, &counter)
            })?;
        Ok(Self { config, since: Time::now(), sender, missed: AtomicU64::new(0), report })
    }

    pub(crate) fn on_decision(&self, record: &Record) {
        if !record.housekeeping && record.operator.is_none() {
            self.send(Message::Decided(Box::new(record.clone())));
        }
    }

    pub(crate) fn on_outcome(&self, call: &str, outcome: Outcome, summary: &str) {
        self.send(Message::Ended(call.to_owned(), outcome, summary.to_owned(), Time::now()));
    }

    fn send(&self, message: Message) {
        self.missed.fetch_add(self.sender.try_send(message).is_err().into(), Ordering::Relaxed);
    }

    pub(crate) fn report(&self) -> Value {
        let ReplayReport { calls, different, shifts, unsure } = &*self.report.lock();
        json!({
            "policy_version": self.config.version, "since": self.since.rfc3339(),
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
            let description = crate::text::printable(&description);
            tracing::warn!(
                call = record.call,
                before,
                after,
                "the candidate policy decides differently on {description}"
            );
        }
    }
}
