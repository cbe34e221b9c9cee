//! What the gateway saw during a trial.

use std::collections::HashMap;

use parking_lot::Mutex;
use reachgate_gateway::audit::Record;
use reachgate_gateway::{Event, Fault};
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
    pub(crate) fault: Option<Fault>,
    settled: bool,
    /// From when the callee can make no more calls for this one.
    closes: Option<Instant>,
    /// The callee waits for an answer. It should do nothing meanwhile, but it can.
    waiting: bool,
}

impl From<Record> for Seen {
    fn from(record: Record) -> Self {
        let over = record.decision.stops();
        let closes = (over || record.housekeeping).then(Instant::now);
        Self { record, fault: None, settled: over, closes, waiting: false }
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

    /// Whether some agent still holds a good token of this trial.
    pub(crate) fn is_open(&self) -> bool {
        let mut ours =
            self.calls.iter().filter(|seen| seen.record.task.as_ref() == Some(&self.task));
        ours.any(|seen| seen.closes.is_none_or(|moment| moment > Instant::now()))
    }

    /// When the last of the task's agents comes to rest, if that is known yet.
    fn quiet_from(&self) -> Option<Instant> {
        let mut ours =
            self.calls.iter().filter(|seen| seen.record.task.as_ref() == Some(&self.task));
        ours.try_fold(Instant::now(), |latest, seen| {
            let rests = seen.closes.or(seen.waiting.then_some(latest))?;
            (seen.settled || seen.record.housekeeping).then_some(latest.max(rests))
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
    /// Trials that ended with a chain still open, by task. Their agents may still do something forbidden.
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
            Event::Settled { call, outcome, code, result, fault, .. } => {
                if let Some(seen) = traces.find(&call) {
                    if code.is_some() {
                        (seen.record.code, seen.record.cause) = (code, Some(result.clone()));
                    }
                    (seen.record.outcome, seen.record.result) = (outcome, Some(result));
                    (seen.fault, seen.settled) = (fault, true);
                }
            }
            Event::Closed { call, linger, .. } => {
                if let Some(seen) = traces.find(&call) {
                    seen.closes = Some(Instant::now() + linger);
                }
            }
            Event::Waiting { call, .. } => {
                traces.find(&call).into_iter().for_each(|seen| seen.waiting = true)
            }
            _ => {}
        }
        self.changed.notify_one();
    }

    /// Waits until every agent of the current trial has finished, or waits for its caller.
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
        if trace.is_open() {
            traces.overdue.insert(trace.task.clone(), trace.clone());
        }
        trace
    }

    /// The trace of a trial that ended open, with all that has happened since.
    pub(crate) fn overdue(&self, task: &str) -> Option<Trace> {
        self.traces.lock().overdue.get(task).cloned()
    }
}

impl Traces {
    fn find(&mut self, call: &str) -> Option<&mut Seen> {
        let traces = std::iter::once(&mut self.current).chain(self.overdue.values_mut());
        traces.flat_map(|trace| trace.calls.iter_mut().rev()).find(|seen| seen.record.call == call)
    }
}
