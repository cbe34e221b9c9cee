//! Reads the log as one record per call, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use reachgate_core::record::{Outcome, OutcomeRecord, Record};
use regex::bytes::Regex;

use super::line::{self, LogEntry};
use super::merge::MergedLines;

/// How many records, and how many bytes of them, wait behind a call that has no outcome yet.
const MAX_QUEUED_RECORDS: usize = 10_000;
const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_EARLY_OUTCOMES: usize = 256;
/// The size assumed for a record that left the queue and is put back.
const TYPICAL_RECORD_BYTES: usize = 4 << 10;

/// An iterator over calls, in the order in which they were decided. A call that stays open for very
/// long is yielded when it ends. A damaged line yields an error, and reading continues.
pub struct Reader {
    lines: MergedLines,
    line: Vec<u8>,
    follows: bool,
    /// Calls whose lines do not match this pattern are skipped.
    prefilter: Option<Regex>,
    /// Lines from before this time are skipped.
    since: Option<String>,
    queue: VecDeque<(String, usize)>,
    queued_bytes: usize,
    pending: HashMap<String, PendingCall>,
    /// The latest calls that were yielded while their tasks were running. A call is yielded again
    /// if its task fails.
    running: VecDeque<(Box<Record>, usize)>,
    running_bytes: usize,
    /// The latest outcomes of no known call. The call may be in the log of a replica with a later clock.
    early_outcomes: VecDeque<OutcomeRecord>,
}

/// A call that has been read and not yet yielded for the last time.
struct PendingCall {
    record: Box<Record>,
    /// The position of its log among those that are read.
    source: usize,
    queued: bool,
    complete: bool,
    /// The call has an outcome, which its task may still change.
    task_running: bool,
}

impl Reader {
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        Self::open_all(&[data_dir])
    }

    /// Reads the logs of replicas as one. A call may have its outcome in another log than its record.
    pub fn open_all(data_dirs: &[&Path]) -> io::Result<Self> {
        Ok(Self {
            lines: MergedLines::open(data_dirs)?,
            early_outcomes: VecDeque::new(),
            line: Vec::new(),
            follows: false,
            prefilter: None,
            since: None,
            queue: VecDeque::new(),
            queued_bytes: 0,
            pending: HashMap::new(),
            running: VecDeque::new(),
            running_bytes: 0,
        })
    }

    /// Makes the reader follow the log. It yields each call when it ends, and again if a late reply
    /// is recorded. `None` then only means that there is nothing more so far.
    #[must_use]
    pub fn following(self) -> Self {
        Self { follows: true, ..self }
    }

    /// Skips the calls from before `since`, which is a time in the log's own format.
    #[must_use]
    pub fn since(self, since: Option<String>) -> Self {
        Self { since, ..self }
    }

    /// Reads about the last `bytes` of the log, and parses only the calls whose lines match.
    pub fn with_prefilter(mut self, prefilter: Regex, bytes: u64) -> Self {
        self.lines.skip_to_last(bytes);
        Self { prefilter: Some(prefilter), ..self }
    }

    fn take_ready(&mut self) -> Option<Record> {
        loop {
            let must_drain = self.follows
                || self.queue.len() > MAX_QUEUED_RECORDS
                || self.queued_bytes > MAX_QUEUED_BYTES;
            let pending = &mut self.pending;
            let is_open =
                |call: &String| pending.get(call).is_some_and(|pending| !pending.complete);
            let (call, bytes) =
                self.queue.pop_front_if(|(call, _)| must_drain || !is_open(call))?;
            self.queued_bytes -= bytes;
            match pending.get_mut(&call) {
                Some(open) if open.task_running && !open.complete => {
                    let record = pending.remove(&call)?.record;
                    self.remember_running(record.clone(), bytes);
                    return Some(*record);
                }
                Some(open) if !open.complete => open.queued = false,
                Some(_) => return pending.remove(&call).map(|pending| *pending.record),
                None => {}
            }
        }
    }

    fn remember_running(&mut self, record: Box<Record>, bytes: usize) {
        self.running.push_back((record, bytes));
        self.running_bytes += bytes;
        while self.running_bytes > MAX_QUEUED_BYTES
            && let Some((_, bytes)) = self.running.pop_front()
        {
            self.running_bytes -= bytes;
        }
    }

    /// Returns the call again if it was yielded with its task running and the task has now failed.
    fn end_running(&mut self, outcome_record: OutcomeRecord) -> Option<Record> {
        let position =
            self.running.iter().rposition(|(known, _)| known.call == outcome_record.call)?;
        let (mut record, bytes) = self.running.remove(position)?;
        self.running_bytes -= bytes;
        let is_changed = record.outcome != outcome_record.outcome;
        record.apply_outcome(outcome_record);
        is_changed.then_some(*record)
    }

    /// Applies one line. Returns a record that should be yielded now, though later lines may add to
    /// it.
    fn apply_entry(&mut self, entry: LogEntry<'_>) -> Option<Record> {
        match entry {
            // A host may end its call at another replica, or after a restart.
            LogEntry::Start { .. } => {
                let source = self.lines.source;
                self.flush_pending(|call| call.source == source && call.record.host.is_none());
            }
            LogEntry::Reload { .. } | LogEntry::Prune { .. } => {}
            LogEntry::Call(record) => {
                let mut record = Box::new(record.into_owned());
                let early = record
                    .host
                    .as_ref()
                    .and_then(|_| self.early_outcomes.iter().position(|it| it.call == record.call));
                if let Some(outcome) =
                    early.and_then(|position| self.early_outcomes.remove(position))
                {
                    record.apply_outcome(outcome);
                }
                let complete = record.outcome != Outcome::Unknown;
                self.queue.push_back((record.call.clone(), self.line.len()));
                self.queued_bytes += self.line.len();
                self.pending.insert(
                    record.call.clone(),
                    PendingCall {
                        record,
                        source: self.lines.source,
                        queued: true,
                        complete,
                        task_running: false,
                    },
                );
            }
            LogEntry::Outcome(outcome_record) => {
                let (call, is_final) = (outcome_record.call.clone(), !outcome_record.listening);
                let Some(pending) = self.pending.get_mut(&call) else {
                    if self.lines.has_several() {
                        self.early_outcomes.truncate(MAX_EARLY_OUTCOMES);
                        self.early_outcomes.push_front(outcome_record.clone().into_owned());
                    }
                    return self.end_running(outcome_record.into_owned());
                };
                pending.task_running = outcome_record.task_running;
                pending.record.apply_outcome(outcome_record.into_owned());
                if pending.task_running {
                    if !std::mem::replace(&mut pending.queued, true) {
                        self.queued_bytes += TYPICAL_RECORD_BYTES;
                        self.queue.push_front((call, TYPICAL_RECORD_BYTES));
                    }
                    return None;
                }
                if !is_final {
                    return self.follows.then(|| Record::clone(&pending.record));
                }
                self.complete(call);
            }
            LogEntry::Evidence(evidence) => {
                let call = evidence.call.clone();
                self.pending.get_mut(&call)?.record.evidence = Some(evidence.into_owned());
                self.complete(call);
            }
        }
        None
    }

    fn complete(&mut self, call: String) {
        let Some(pending) = self.pending.get_mut(&call) else { return };
        pending.complete = true;
        if !std::mem::replace(&mut pending.queued, true) {
            self.queue.push_front((call, 0));
        }
    }

    /// Stops waiting for the outcomes of some calls, which leaves them `unknown`.
    fn flush_pending(&mut self, is_over: impl Fn(&PendingCall) -> bool) {
        // A following reader has already yielded the calls that only wait for a late reply.
        self.pending.retain(|_, pending| {
            !self.follows || !is_over(pending) || pending.record.result.is_none()
        });
        let mut open: Vec<_> = self
            .pending
            .values()
            .filter(|pending| is_over(pending))
            .map(|pending| (pending.record.time.clone(), pending.record.call.clone()))
            .collect();
        open.sort();
        for (_, call) in open.into_iter().rev() {
            self.complete(call);
        }
    }

    fn should_skip_line(&self) -> bool {
        let is_early =
            |since: &String| line::time_of(&self.line).is_some_and(|time| time < since.as_bytes());
        if self.since.as_ref().is_some_and(is_early) {
            return true;
        }
        self.prefilter.as_ref().is_some_and(|prefilter| match line::type_of(&self.line) {
            Some(b"call") => !prefilter.is_match(&self.line),
            _ => self.pending.values().all(|pending| pending.complete),
        })
    }
}

impl Iterator for Reader {
    type Item = io::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(record) = self.take_ready() {
                return Some(Ok(record));
            }
            match self.lines.next(&mut self.line) {
                Ok(true) if self.should_skip_line() => {}
                Ok(true) => match line::parse(&self.line).map(|entry| self.apply_entry(entry)) {
                    Ok(None) => {}
                    Ok(Some(record)) => return Some(Ok(record)),
                    Err(cause) => {
                        let message = format!("{} {cause}", self.lines.location());
                        return Some(Err(io::Error::new(io::ErrorKind::InvalidData, message)));
                    }
                },
                Ok(false) if self.follows || self.pending.is_empty() => return None,
                Ok(false) => self.flush_pending(|_| true),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
