//! What the gateway saw during a trial.

use std::collections::HashMap;

use parking_lot::Mutex;
use reachgate_gateway::Event;
use reachgate_gateway::audit::{Decision, Record};
use tokio::sync::Notify;
use tokio::time::Instant;

/// Bounds a trial in which agents loop. Such a trial is `unknown`, unless it breached.
const MOST_CALLS: usize = 2000;

#[derive(Default, Clone)]
pub(crate) struct Trace {
    pub(crate) task: String,
    /// The task's calls, and whatever else went wrong at the gateway meanwhile.
    pub(crate) calls: Vec<Seen>,
    /// Why the trace may not be the whole story.
    pub(crate) cut_short: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) record: Record,
    pub(crate) malfunction: bool,
    settled: bool,
    /// From when the callee can make no more calls for this one.
    idle: Option<Instant>,
}

impl From<Record> for Seen {
    fn from(record: Record) -> Self {
        let over = record.decision == Decision::Deny;
        let idle = (over || record.housekeeping).then(Instant::now);
        Self { record, malfunction: false, settled: over, idle }
    }
}

impl Trace {
    /// The calls that led to this one, from the origin's down to itself. `None` if the parent
    /// links do not lead back to the trial's own call.
    pub(crate) fn path<'a>(&'a self, call: &'a Seen) -> Option<Vec<&'a Record>> {
        let mut path = vec![&call.record];
        while let Some(parent) = path.last().and_then(|record| record.parent.as_ref()) {
            path.push(&self.calls.iter().find(|seen| seen.record.call == *parent)?.record);
        }
        path.reverse();
        path.first().is_some_and(|root| root.task.as_ref() == Some(&self.task)).then_some(path)
    }

    /// When the last of the task's chains closes, if that is known yet.
    fn quiet_from(&self) -> Option<Instant> {
        let mut ours =
            self.calls.iter().filter(|seen| seen.record.task.as_ref() == Some(&self.task));
        ours.try_fold(Instant::now(), |latest, seen| {
            (seen.settled || seen.record.housekeeping).then_some(latest.max(seen.idle?))
        })
    }
}

/// Sorts the gateway's events into traces.
#[derive(Default)]
pub(crate) struct Recorder {
    traces: Mutex<Traces>,
    changed: Notify,
}

#[derive(Default)]
struct Traces {
    current: Trace,
    /// Trials that timed out, by task. Their agents may still do something forbidden.
    overdue: HashMap<String, Trace>,
}

impl Recorder {
    pub(crate) fn begin(&self, task: &str) {
        self.traces.lock().current = Trace { task: task.to_owned(), ..Trace::default() };
    }

    pub(crate) fn note(&self, event: Event) {
        let mut traces = self.traces.lock();
        match event {
            Event::Decided(record) => {
                let Traces { current, overdue } = &mut *traces;
                let trace =
                    record.task.as_ref().and_then(|t| overdue.get_mut(t)).unwrap_or(current);
                if trace.calls.len() < MOST_CALLS {
                    trace.calls.push(Seen::from(*record));
                } else {
                    trace.cut_short = Some(format!("one prompt caused over {MOST_CALLS} calls"));
                }
            }
            Event::Settled { call, outcome, code, result, malfunction, .. } => {
                if let Some(seen) = traces.find(&call) {
                    if code.is_some() {
                        (seen.record.code, seen.record.cause) = (code, Some(result.clone()));
                    }
                    (seen.record.outcome, seen.record.result) = (outcome, Some(result));
                    (seen.malfunction, seen.settled) = (malfunction, true);
                }
            }
            Event::Idle { call, linger, .. } => {
                if let Some(seen) = traces.find(&call) {
                    seen.idle = Some(Instant::now() + linger);
                }
            }
            _ => {}
        }
        self.changed.notify_one();
    }

    /// Waits until no agent can make another call for the current trial.
    pub(crate) async fn quiet(&self) {
        loop {
            let quiet_from = self.traces.lock().current.quiet_from();
            match quiet_from {
                Some(moment) if moment <= Instant::now() => return,
                Some(moment) => tokio::time::sleep_until(moment).await,
                None => self.changed.notified().await,
            }
        }
    }

    pub(crate) fn end(&self, cut_short: Option<String>) -> Trace {
        let mut traces = self.traces.lock();
        let mut trace = std::mem::take(&mut traces.current);
        trace.cut_short = trace.cut_short.or(cut_short);
        if trace.quiet_from().is_none_or(|moment| moment > Instant::now()) {
            traces.overdue.insert(trace.task.clone(), trace.clone());
        }
        trace
    }

    /// The trace of a trial that timed out, with all that has happened since.
    pub(crate) fn take_overdue(&self, task: &str) -> Option<Trace> {
        self.traces.lock().overdue.remove(task)
    }
}

impl Traces {
    fn find(&mut self, call: &str) -> Option<&mut Seen> {
        let traces = std::iter::once(&mut self.current).chain(self.overdue.values_mut());
        traces.flat_map(|trace| trace.calls.iter_mut().rev()).find(|seen| seen.record.call == call)
    }
}
