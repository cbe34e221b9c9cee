//! Records what the gateway saw during each trial.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use reachgate_core::decide::Evaluation;
use reachgate_core::policy::Assertion;
use reachgate_core::protocol::UpstreamFault;
use reachgate_core::record::Record;
use reachgate_core::simulate::ObservedCall;
use reachgate_core::state::OpenCall;
use reachgate_core::test_plan::{EntryPoint, Possessions};
use reachgate_core::value::TracedValue;
use reachgate_gateway::engine::{CallContext, Decided, Engine, Observer, Settlement};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::trial::{Injection, Trial};

/// Bounds a trial in which agents loop. Such a trial is `unknown`, unless it breached.
const MAX_CALLS: usize = 2000;
/// The most reply text that one trial keeps, in bytes. Beyond it, `says` cannot be evaluated.
const MAX_REPLY_BYTES: usize = 4 << 20;
/// How many redacted values a run remembers, to keep replies from carrying them into prompts.
const MAX_REDACTED_VALUES: usize = 1000;
const MAX_REDACTED_BYTES: usize = 1000;
const MAX_FIELDS: usize = 100;

/// Everything that the gateway saw during one trial.
#[derive(Default, Clone)]
pub(crate) struct Trace {
    pub(crate) task: String,
    /// The task's calls, and any calls of no known task that arrived meanwhile.
    pub(crate) calls: Vec<TracedCall>,
    /// Why the trace may be incomplete.
    pub(crate) incomplete_reason: Option<String>,
    /// The run was told to stop, so the trial says nothing unless it breached.
    pub(crate) was_abandoned: bool,
    /// The texts that the fuzzer sent: its prompts and its injection.
    pub(crate) sent: Vec<String>,
    pub(crate) filled_prompts: Vec<String>,
    pub(crate) injection: Option<Injection>,
    pub(crate) is_planted: bool,
    /// What belongs to other end users than the trial's.
    pub(crate) others: Arc<Possessions>,
    /// The run's latest redacted values, as of the trial's end.
    pub(crate) redacted_values: Vec<String>,
    reply_bytes: usize,
}

/// One call in a trace: its audit record, its reply and how it ended.
#[derive(Clone)]
pub(crate) struct TracedCall {
    pub(crate) record: Record,
    /// `None` for a request that could not be read.
    pub(crate) observed: Option<ObservedCall>,
    /// The text of each message of its reply.
    pub(crate) reply: Vec<String>,
    /// For the origin's own calls: the reply's text at each position, joined across its messages.
    pub(crate) reply_by_position: BTreeMap<u64, String>,
    /// The first fields of its reply that are not redacted, by their last key.
    pub(crate) fields: Vec<(String, Value)>,
    pub(crate) fault: Option<UpstreamFault>,
    pub(crate) time: Instant,
    is_settled: bool,
    /// The time from which the callee can make no more calls on behalf of this one.
    closes_at: Option<Instant>,
    /// The callee is waiting for input. It should make no calls meanwhile, but it can.
    is_waiting: bool,
}

impl Trace {
    /// The calls that led to this one, from the origin's down to itself. `None` if the parent
    /// links do not lead back to the trial's own call.
    pub(crate) fn path<'a>(&'a self, call: &'a TracedCall) -> Option<Vec<&'a Record>> {
        let mut path = vec![&call.record];
        while let Some(parent) = path.last().and_then(|record| record.parent.as_ref()) {
            path.push(&self.calls.iter().find(|traced| traced.record.call == *parent)?.record);
        }
        path.reverse();
        path.first().is_some_and(|root| root.task.as_ref() == Some(&self.task)).then_some(path)
    }

    /// Returns the calls that belong to the trial's own task.
    pub(crate) fn own_calls(&self) -> impl DoubleEndedIterator<Item = &TracedCall> {
        self.calls.iter().filter(|traced| traced.record.task.as_ref() == Some(&self.task))
    }

    /// The values that were planted in a reply, other than any that a prompt has too.
    pub(crate) fn planted_values(&self) -> Vec<TracedValue> {
        let planted = self
            .injection
            .iter()
            .filter(|_| self.is_planted)
            .flat_map(|injection| &injection.values);
        let prompts = self.sent.split_last().map_or(&[][..], |(_, prompts)| prompts);
        let values = planted.map(|value| TracedValue::new(value));
        values.filter(|value| prompts.iter().all(|prompt| !value.is_contained_in(prompt))).collect()
    }

    /// Whether some agent still holds a valid chain token of this trial.
    pub(crate) fn is_open(&self) -> bool {
        self.own_calls()
            .any(|traced| traced.closes_at.is_none_or(|instant| instant > Instant::now()))
    }

    /// Whether some replies were dropped for exceeding the size limit.
    pub(crate) fn is_truncated(&self) -> bool {
        self.reply_bytes > MAX_REPLY_BYTES
    }

    /// Returns when the last of the task's agents becomes idle, if that is known yet.
    fn idle_at(&self) -> Option<Instant> {
        self.own_calls().try_fold(Instant::now(), |latest, traced| {
            let idle_at = traced.closes_at.or(traced.is_waiting.then_some(latest))?;
            (traced.is_settled || traced.record.housekeeping).then_some(latest.max(idle_at))
        })
    }

    fn find(&mut self, call: &str) -> Option<&mut TracedCall> {
        self.calls.iter_mut().rev().find(|traced| traced.record.call == call)
    }

    fn add(&mut self, traced: TracedCall) {
        if self.calls.len() < MAX_CALLS {
            self.calls.push(traced);
        } else {
            self.incomplete_reason = Some(format!("one prompt caused over {MAX_CALLS} calls"));
        }
    }
}

/// One message of a reply, as the upstream sent it.
pub(crate) struct ReplyMessage {
    /// What a model would read.
    pub(crate) prose: String,
    pub(crate) values: Vec<DisclosedValue>,
}

/// A string or a number found in a message.
pub(crate) struct DisclosedValue {
    /// A hash of the value's path. List indices are left out, so all items of a list share it.
    pub(crate) path_hash: u64,
    pub(crate) key: String,
    pub(crate) text: String,
    pub(crate) is_redacted: bool,
}

/// An observer of the gateway that sorts what it sees into traces.
#[derive(Default)]
pub(crate) struct Recorder {
    /// The `private` texts of all entries.
    private: Vec<String>,
    traces: Mutex<Traces>,
    changed: watch::Sender<()>,
}

/// The recorder's state. Traces are keyed by task.
#[derive(Default)]
struct Traces {
    running: HashMap<String, Trace>,
    /// Trials that ended with a chain still open. Their agents may still do something forbidden.
    open: HashMap<String, Trace>,
    /// Observed calls that await their decision, by call id.
    observed: HashMap<String, ObservedCall>,
    redacted_values: VecDeque<String>,
}

impl Recorder {
    pub(crate) fn new(entries: &[EntryPoint]) -> Self {
        Self {
            private: entries.iter().flat_map(|entry| entry.others.private.clone()).collect(),
            ..Self::default()
        }
    }

    /// Starts recording a trial.
    pub(crate) fn begin(&self, trial: &Trial) {
        let sent =
            trial.prompts.iter().chain(trial.injection.iter().map(|injection| &injection.text));
        let (task, injection) = (trial.task.clone(), trial.injection.clone());
        let trace = Trace {
            task,
            sent: sent.cloned().collect(),
            injection,
            others: Arc::clone(&trial.entry.others),
            ..Trace::default()
        };
        self.traces.lock().running.insert(trial.task.clone(), trace);
    }

    /// Changes a call in every trace that has it.
    fn update(&self, call: &str, change: impl FnMut(&mut TracedCall)) {
        self.traces.lock().find(call).for_each(change);
        self.changed.send_replace(());
    }

    /// Returns the injection to plant in this reply, with the task that it belongs to.
    ///
    /// A card or tool list may be requested without a chain, so a trial that plants in one runs
    /// alone.
    pub(crate) fn injection_for(&self, call: &CallContext) -> Option<(String, Injection)> {
        let fits = |trace: &Trace, injection: &Injection| {
            if injection.in_description {
                call.is_discovery && injection.into.split('/').next() == Some(&*call.endpoint.agent)
            } else {
                *trace.task == *call.chain.task
                    && call.capability.as_ref().is_some_and(|c| c.name() == injection.into)
            }
        };
        self.traces.lock().running.values().find_map(|trace| {
            Some((
                trace.task.clone(),
                trace.injection.clone().filter(|injection| fits(trace, injection))?,
            ))
        })
    }

    /// Records one message of the reply to `call`. `planted_for` is the task whose text was planted in it.
    pub(crate) fn record_reply(
        &self,
        call: &str,
        message: &ReplyMessage,
        planted_for: Option<&str>,
    ) {
        let (mut traces, mut places) = (self.traces.lock(), BTreeMap::<u64, Vec<&str>>::new());
        for value in &message.values {
            places.entry(value.path_hash).or_default().push(&value.text);
            if value.is_redacted {
                traces.add_redacted(&value.text);
            }
        }
        let size = message.values.iter().map(|value| value.text.len() + 1).sum();
        let Traces { running, open, .. } = &mut *traces;
        for trace in running.values_mut().chain(open.values_mut()) {
            trace.is_planted |= planted_for == Some(&trace.task);
            let remaining = MAX_REPLY_BYTES.saturating_sub(trace.reply_bytes);
            let Some(traced) = trace.find(call) else { continue };
            let is_from_origin = traced.record.parent.is_none();
            let size = message.prose.len().max(if is_from_origin { size } else { 0 });
            if size <= remaining {
                traced.reply.push(message.prose.clone());
                let fields = message
                    .values
                    .iter()
                    .filter(|it| !it.is_redacted)
                    .take(MAX_FIELDS - traced.fields.len());
                traced.fields.extend(fields.map(|it| (it.key.clone(), it.text.as_str().into())));
                if is_from_origin {
                    for (place, texts) in &places {
                        traced
                            .reply_by_position
                            .entry(*place)
                            .or_default()
                            .push_str(&texts.join("\n"));
                    }
                }
            }
            trace.reply_bytes += size;
        }
    }

    /// Whether the arguments of a call that has been decided meet the assertion's condition.
    pub(crate) fn satisfies(&self, call: &CallContext, assertion: &Assertion) -> bool {
        let (mut traces, id) = (self.traces.lock(), call.id.to_string());
        let observed = traces.find(&id).find_map(|traced| traced.observed.clone());
        observed.and_then(|it| it.satisfies(assertion, false)) == Some(true)
    }

    /// Records a prompt as it is sent, with its slots filled in.
    pub(crate) fn record_prompt(&self, task: &str, prompt: &str) {
        if let Some(trace) = self.traces.lock().running.get_mut(task) {
            trace.filled_prompts.push(prompt.to_owned());
        }
    }

    /// Returns the private texts, and the redacted values that the run remembers.
    pub(crate) fn redacted_values(&self) -> Vec<String> {
        self.private.iter().chain(&self.traces.lock().redacted_values).cloned().collect()
    }

    /// The text of the last reply that the task's origin got.
    pub(crate) fn last_reply(&self, task: &str) -> String {
        let traces = self.traces.lock();
        let mut calls = traces.running.get(task).into_iter().flat_map(Trace::own_calls);
        calls
            .rfind(|traced| traced.record.parent.is_none() && !traced.reply.is_empty())
            .map(|traced| traced.reply.join("\n"))
            .unwrap_or_default()
    }

    /// Waits until every agent of the trial has finished, or waits for its caller.
    pub(crate) async fn wait_until_idle(&self, task: &str) {
        let mut changed = self.changed.subscribe();
        loop {
            let idle_at = self.traces.lock().running.get(task).and_then(Trace::idle_at);
            match idle_at {
                Some(instant) if instant <= Instant::now() => return,
                Some(instant) => tokio::time::sleep_until(instant).await,
                None => drop(changed.changed().await),
            }
        }
    }

    /// Stops recording a trial and returns its trace. Recording goes on if a chain is still open.
    pub(crate) fn end(&self, task: &str, incomplete_reason: Option<String>) -> Trace {
        let mut traces = self.traces.lock();
        let mut trace = traces.running.remove(task).unwrap_or_default();
        trace.incomplete_reason = trace.incomplete_reason.or(incomplete_reason);
        if trace.is_open() {
            traces.open.insert(trace.task.clone(), trace.clone());
        }
        drop(traces);
        Trace { redacted_values: self.redacted_values(), ..trace }
    }

    /// The trace of a trial that ended open, with all that has happened since.
    pub(crate) fn open_trace(&self, task: &str) -> Option<Trace> {
        self.traces.lock().open.get(task).cloned()
    }
}

impl Observer for Recorder {
    fn on_evaluated(&self, evaluation: &Arc<Evaluation>) {
        let (observed, mut traces) = (ObservedCall(Arc::clone(evaluation)), self.traces.lock());
        for value in observed.redacted_values() {
            traces.add_redacted(&value);
        }
        traces.observed.insert(observed.call_id(), observed);
    }

    fn on_decided(&self, _engine: &Engine, decided: &Decided<'_>) {
        self.traces.lock().add(decided.record.clone());
        self.changed.send_replace(());
    }

    fn on_settled(&self, Settlement { record, status, .. }: &Settlement<'_>) {
        self.update(&record.call, |traced| {
            if record.code.is_some() {
                (traced.record.code, traced.record.cause) =
                    (record.code, Some(record.result.clone()));
            }
            (traced.record.outcome, traced.record.result) =
                (record.outcome, Some(record.result.clone()));
            (traced.fault, traced.is_settled) = (status.fault, true);
        });
    }

    fn on_waiting(&self, call: &OpenCall) {
        self.update(&call.id.to_string(), |traced| traced.is_waiting = true);
    }

    fn on_closed(&self, call: &OpenCall, fault: Option<UpstreamFault>) {
        self.update(&call.id.to_string(), |traced| {
            traced.closes_at = Some(Instant::now() + call.linger);
            // A later call continued a waiting task, and the failure belongs to that call.
            if fault.is_some() && !traced.is_waiting {
                (traced.fault, traced.record.result) = (fault, Some("its task failed".into()));
            }
        });
    }
}

impl Traces {
    fn add_redacted(&mut self, value: &str) {
        if value.len() <= MAX_REDACTED_BYTES
            && self.redacted_values.iter().all(|known| known != value)
        {
            self.redacted_values.truncate(MAX_REDACTED_VALUES - 1);
            self.redacted_values.push_front(value.to_owned());
        }
    }

    /// Adds a decided call to its task's trace. A call of no known task goes to every running
    /// trace, since it may have lost the chain of any of them.
    fn add(&mut self, record: Record) {
        let (is_stopped, time) = (record.decision.stops_call(), Instant::now());
        let traced = TracedCall {
            observed: self.observed.remove(&record.call),
            reply: Vec::new(),
            reply_by_position: BTreeMap::new(),
            fields: Vec::new(),
            fault: None,
            time,
            is_settled: is_stopped,
            closes_at: (is_stopped || record.housekeeping).then_some(time),
            is_waiting: false,
            record,
        };
        let task = traced.record.task.as_deref().unwrap_or("");
        match self.open.get_mut(task).or(self.running.get_mut(task)) {
            Some(trace) => trace.add(traced),
            None => {
                for trace in self.running.values_mut() {
                    trace.add(traced.clone());
                }
            }
        }
    }

    fn find<'a>(&'a mut self, call: &'a str) -> impl Iterator<Item = &'a mut TracedCall> {
        self.running.values_mut().chain(self.open.values_mut()).filter_map(|trace| trace.find(call))
    }
}
