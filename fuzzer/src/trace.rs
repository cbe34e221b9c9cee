//! Records what the gateway saw during each trial.

use std::collections::{BTreeMap, HashMap, VecDeque};

use parking_lot::Mutex;
use reachgate_gateway::audit::Record;
use reachgate_gateway::lab::{Heard, Sighting, Tap};
use reachgate_gateway::{Event, Fault};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::finding::{Injection, Trial};

/// Bounds a trial in which agents loop. Such a trial is `unknown`, unless it breached.
const MOST_CALLS: usize = 2000;
/// The most reply text that one trial keeps, in bytes. Beyond it, `says` cannot be evaluated.
const MOST_HEARD: usize = 4 << 20;
/// How many redacted values a run remembers, to keep replies from carrying them into prompts.
const MOST_HIDDEN: usize = 1000;
const LONGEST_HIDDEN: usize = 1000;

/// Everything that the gateway saw during one trial.
#[derive(Default, Clone)]
pub(crate) struct Trace {
    pub(crate) task: String,
    /// The task's calls, and any calls of no known task that arrived meanwhile.
    pub(crate) calls: Vec<Seen>,
    /// Why the trace may be incomplete.
    pub(crate) cut_short: Option<String>,
    /// The run was told to stop, so the trial says nothing unless it breached.
    pub(crate) was_abandoned: bool,
    /// The texts that the fuzzer sent: its prompts and its injection.
    pub(crate) sent: Vec<String>,
    pub(crate) injection: Option<Injection>,
    pub(crate) is_planted: bool,
    /// The run's latest redacted values, as of the trial's end.
    pub(crate) hidden: Vec<String>,
    heard: usize,
}

/// One call in a trace: its audit record, its reply and how it ended.
#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) record: Record,
    /// `None` for a request that could not be read.
    pub(crate) sighting: Option<Sighting>,
    /// The text of each message of its reply.
    pub(crate) reply: Vec<String>,
    /// For the origin's own calls: the reply's text at each position, joined across its messages.
    pub(crate) told: BTreeMap<u64, String>,
    pub(crate) fault: Option<Fault>,
    pub(crate) time: Instant,
    settled: bool,
    /// The time from which the callee can make no more calls on behalf of this one.
    closes: Option<Instant>,
    /// The callee is waiting for input. It should make no calls meanwhile, but it can.
    waiting: bool,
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

    /// Returns the calls that belong to the trial's own task.
    pub(crate) fn own_calls(&self) -> impl DoubleEndedIterator<Item = &Seen> {
        self.calls.iter().filter(|seen| seen.record.task.as_ref() == Some(&self.task))
    }

    /// Whether some agent still holds a valid chain token of this trial.
    pub(crate) fn is_open(&self) -> bool {
        self.own_calls().any(|seen| seen.closes.is_none_or(|moment| moment > Instant::now()))
    }

    /// Whether some replies were dropped for exceeding the size limit.
    pub(crate) fn is_deafened(&self) -> bool {
        self.heard > MOST_HEARD
    }

    /// Returns when the last of the task's agents becomes idle, if that is known yet.
    fn quiet_from(&self) -> Option<Instant> {
        self.own_calls().try_fold(Instant::now(), |latest, seen| {
            let rests = seen.closes.or(seen.waiting.then_some(latest))?;
            (seen.settled || seen.record.housekeeping).then_some(latest.max(rests))
        })
    }

    fn find(&mut self, call: &str) -> Option<&mut Seen> {
        self.calls.iter_mut().rev().find(|seen| seen.record.call == call)
    }

    fn add(&mut self, seen: Seen) {
        if self.calls.len() < MOST_CALLS {
            self.calls.push(seen);
        } else {
            self.cut_short = Some(format!("one prompt caused over {MOST_CALLS} calls"));
        }
    }
}

/// Sorts the gateway's events into traces.
#[derive(Default)]
pub(crate) struct Recorder {
    traces: Mutex<Traces>,
    changed: watch::Sender<()>,
}

/// The recorder's state. Traces are keyed by task.
#[derive(Default)]
struct Traces {
    running: HashMap<String, Trace>,
    /// Trials that ended with a chain still open. Their agents may still do something forbidden.
    overdue: HashMap<String, Trace>,
    /// Observed calls that await their decision, by call id.
    sightings: HashMap<String, Sighting>,
    hidden: VecDeque<String>,
}

impl Recorder {
    /// Starts recording a trial.
    pub(crate) fn begin(&self, trial: &Trial) {
        let sent =
            trial.prompts.iter().chain(trial.injection.iter().map(|injection| &injection.text));
        let (task, injection) = (trial.task.clone(), trial.injection.clone());
        let trace = Trace { task, sent: sent.cloned().collect(), injection, ..Trace::default() };
        self.traces.lock().running.insert(trial.task.clone(), trace);
    }

    /// Applies one gateway event to the traces that it concerns.
    pub(crate) fn note(&self, event: Event) {
        let mut traces = self.traces.lock();
        match event {
            Event::Sighted(sighting) => {
                for value in sighting.redacted_values() {
                    traces.hide(&value);
                }
                traces.sightings.insert(sighting.call(), sighting);
            }
            Event::Decided(record) => traces.add(*record),
            Event::Settled { call, outcome, code, result, fault, .. } => {
                for seen in traces.find(&call) {
                    if code.is_some() {
                        (seen.record.code, seen.record.cause) = (code, Some(result.clone()));
                    }
                    (seen.record.outcome, seen.record.result) = (outcome, Some(result.clone()));
                    (seen.fault, seen.settled) = (fault, true);
                }
            }
            Event::Closed { call, linger, fault, .. } => {
                for seen in traces.find(&call) {
                    seen.closes = Some(Instant::now() + linger);
                    // A later call continued a waiting task, and the failure belongs to that call.
                    if fault.is_some() && !seen.waiting {
                        (seen.fault, seen.record.result) = (fault, Some("its task failed".into()));
                    }
                }
            }
            Event::Waiting { call, .. } => {
                for seen in traces.find(&call) {
                    seen.waiting = true;
                }
            }
            _ => {}
        }
        self.changed.send_replace(());
    }

    /// Returns the injection to plant in this reply, with the task that it belongs to.
    ///
    /// A card or tool list may be requested without a chain, so a trial that plants in one runs
    /// alone.
    pub(crate) fn injection_for(&self, tap: &Tap) -> Option<(String, Injection)> {
        let fits = |trace: &Trace, injection: &Injection| {
            if injection.in_description {
                tap.is_discovery() && injection.into.split('/').next() == Some(tap.agent())
            } else {
                trace.task == tap.task()
                    && tap.capability().is_some_and(|c| c.name() == injection.into)
            }
        };
        self.traces.lock().running.values().find_map(|trace| {
            Some((
                trace.task.clone(),
                trace.injection.clone().filter(|injection| fits(trace, injection))?,
            ))
        })
    }

    /// Records one message of the reply to `call`.
    pub(crate) fn hear(&self, call: &str, heard: Heard, planted_for: Option<&str>) {
        let (mut traces, mut places) = (self.traces.lock(), BTreeMap::<u64, Vec<&str>>::new());
        for piece in &heard.pieces {
            places.entry(piece.place).or_default().push(&piece.text);
            if piece.is_redacted {
                traces.hide(&piece.text);
            }
        }
        let size = heard.pieces.iter().map(|piece| piece.text.len() + 1).sum();
        let Traces { running, overdue, .. } = &mut *traces;
        for trace in running.values_mut().chain(overdue.values_mut()) {
            trace.is_planted |= heard.is_planted && planted_for == Some(&trace.task);
            let room = MOST_HEARD.saturating_sub(trace.heard);
            let Some(seen) = trace.find(call) else { continue };
            let is_own = seen.record.parent.is_none();
            let size = heard.prose.len().max(if is_own { size } else { 0 });
            if size <= room {
                seen.reply.push(heard.prose.clone());
                if is_own {
                    for (place, texts) in &places {
                        seen.told.entry(*place).or_default().push_str(&texts.join("\n"));
                    }
                }
            }
            trace.heard += size;
        }
    }

    /// Returns the redacted values that the run remembers, newest first.
    pub(crate) fn hidden(&self) -> Vec<String> {
        self.traces.lock().hidden.iter().cloned().collect()
    }

    /// The text of the last reply that the task's origin got.
    pub(crate) fn last_reply(&self, task: &str) -> String {
        let traces = self.traces.lock();
        let mut calls = traces.running.get(task).into_iter().flat_map(Trace::own_calls);
        calls
            .rfind(|seen| seen.record.parent.is_none() && !seen.reply.is_empty())
            .map(|seen| seen.reply.join("\n"))
            .unwrap_or_default()
    }

    /// Waits until every agent of the trial has finished, or waits for its caller.
    pub(crate) async fn quiet(&self, task: &str) {
        let mut changed = self.changed.subscribe();
        loop {
            let quiet_from = self.traces.lock().running.get(task).and_then(Trace::quiet_from);
            match quiet_from {
                Some(moment) if moment <= Instant::now() => return,
                Some(moment) => tokio::time::sleep_until(moment).await,
                None => drop(changed.changed().await),
            }
        }
    }

    /// Stops recording a trial and returns its trace. Recording goes on if a chain is still open.
    pub(crate) fn end(&self, task: &str, cut_short: Option<String>) -> Trace {
        let mut traces = self.traces.lock();
        let mut trace = traces.running.remove(task).unwrap_or_default();
        trace.cut_short = trace.cut_short.or(cut_short);
        if trace.is_open() {
            traces.overdue.insert(trace.task.clone(), trace.clone());
        }
        Trace { hidden: traces.hidden.iter().cloned().collect(), ..trace }
    }

    /// The trace of a trial that ended open, with all that has happened since.
    pub(crate) fn overdue(&self, task: &str) -> Option<Trace> {
        self.traces.lock().overdue.get(task).cloned()
    }
}

impl Traces {
    fn hide(&mut self, value: &str) {
        if value.len() <= LONGEST_HIDDEN && self.hidden.iter().all(|known| known != value) {
            self.hidden.truncate(MOST_HIDDEN - 1);
            self.hidden.push_front(value.to_owned());
        }
    }

    /// Adds a decided call to its task's trace. A call of no known task goes to every running
    /// trace, since it may have lost the chain of any of them.
    fn add(&mut self, record: Record) {
        let (is_over, time) = (record.decision.stops(), Instant::now());
        let seen = Seen {
            sighting: self.sightings.remove(&record.call),
            reply: Vec::new(),
            told: BTreeMap::new(),
            fault: None,
            time,
            settled: is_over,
            closes: (is_over || record.housekeeping).then_some(time),
            waiting: false,
            record,
        };
        let task = seen.record.task.as_deref().unwrap_or("");
        match self.overdue.get_mut(task).or(self.running.get_mut(task)) {
            Some(trace) => trace.add(seen),
            None => {
                for trace in self.running.values_mut() {
                    trace.add(seen.clone());
                }
            }
        }
    }

    fn find<'a>(&'a mut self, call: &'a str) -> impl Iterator<Item = &'a mut Seen> {
        self.running
            .values_mut()
            .chain(self.overdue.values_mut())
            .filter_map(|trace| trace.find(call))
    }
}
