//! A candidate policy: every call is also evaluated against it, but its decisions are not enforced.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use parking_lot::Mutex;
use prometheus::IntCounterVec;
use serde_json::{Value, json};

use crate::audit::{Outcome, Record};
use crate::config::Config;
use crate::id::Time;
use crate::workshop::{Contest, Recorded};

/// No call waits for the comparison. Past this backlog, calls are left out and counted.
const BACKLOG: usize = 4096;

/// A message to the thread that evaluates the candidate.
enum News {
    Decided(Box<Record>),
    /// A call ended: its id, its outcome, the summary of its result, and the time.
    Ended(String, Outcome, String, Time),
}

/// A running comparison of a candidate policy with the current one. Dropping it ends its thread.
pub(crate) struct Candidate {
    pub(crate) config: Arc<Config>,
    since: Time,
    news: SyncSender<News>,
    missed: AtomicU64,
    found: Arc<Mutex<Recorded>>,
}

impl Candidate {
    pub(crate) fn start(
        current: Arc<Config>,
        config: Arc<Config>,
        counter: IntCounterVec,
    ) -> io::Result<Self> {
        let ((news, inbox), found) = (sync_channel(BACKLOG), Arc::<Mutex<Recorded>>::default());
        let (candidate, shared) = (Arc::clone(&config), Arc::clone(&found));
        std::thread::Builder::new()
            .name("candidate".to_owned())
            // Cedar recurses, so this thread needs as much stack as the main one.
            .stack_size(8 << 20)
            .spawn(move || {
                compare(Contest::live(&current, &candidate), &inbox, &shared, &counter)
            })?;
        Ok(Self { config, since: Time::now(), news, missed: AtomicU64::new(0), found })
    }

    pub(crate) fn decided(&self, record: &Record) {
        if !record.housekeeping && record.operator.is_none() {
            self.tell(News::Decided(Box::new(record.clone())));
        }
    }

    pub(crate) fn ended(&self, call: &str, outcome: Outcome, summary: &str) {
        self.tell(News::Ended(call.to_owned(), outcome, summary.to_owned(), Time::now()));
    }

    fn tell(&self, news: News) {
        self.missed.fetch_add(self.news.try_send(news).is_err().into(), Ordering::Relaxed);
    }

    pub(crate) fn report(&self) -> Value {
        let Recorded { calls, different, shifts, unsure } = &*self.found.lock();
        json!({
            "policy_version": self.config.version, "since": self.since.rfc3339(),
            "calls": calls, "different": different, "shifts": shifts, "unsure": unsure,
            "missed": self.missed.load(Ordering::Relaxed),
        })
    }
}

fn compare(
    mut contest: Contest,
    inbox: &Receiver<News>,
    found: &Mutex<Recorded>,
    counter: &IntCounterVec,
) {
    for news in inbox {
        let record = match news {
            News::Decided(record) => record,
            News::Ended(call, outcome, summary, time) => {
                contest.end(&call, outcome, &summary, time);
                continue;
            }
        };
        let Some(ruling) = contest.decide(&record) else { continue };
        let (before, after) = ruling.decisions();
        counter.with_label_values(&[before, after]).inc();
        let mut found = found.lock();
        let new_kind = contest.count(&record, ruling, &mut found).filter(|shift| shift.count == 1);
        let words = new_kind.map(|shift| {
            let cause = shift.cause.as_deref().unwrap_or("");
            format!("{} → {}: {cause}", shift.chain.join(" → "), shift.capability)
        });
        drop(found);
        if let Some(words) = words {
            let words = crate::text::printable(&words);
            tracing::warn!(
                call = record.call,
                before,
                after,
                "the candidate policy decides differently on {words}"
            );
        }
    }
}
