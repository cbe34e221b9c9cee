//! Reads the log as one record per call, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use regex::bytes::Regex;

use super::line::{self, Entry};
use super::lines::Lines;
use super::{Outcome, Record, Settlement};

/// How many records, and how many bytes of them, wait behind a call that has no outcome yet.
const HELD_RECORDS: usize = 10_000;
const HELD_BYTES: usize = 4 << 20;
/// The size assumed for a record that left the queue and is put back.
const USUAL_RECORD: usize = 4 << 10;

/// An iterator over calls, in the order in which they were decided. A call that stays open for very
/// long is yielded when it ends. A damaged line yields an error, and reading continues.
pub struct Reader {
    lines: Lines,
    line: Vec<u8>,
    follows: bool,
    /// Calls whose lines do not match this pattern are skipped.
    wanted: Option<Regex>,
    queue: VecDeque<(String, usize)>,
    queued_bytes: usize,
    pending: HashMap<String, Held>,
    /// The latest calls that were yielded while their tasks were running. A call is yielded again
    /// if its task fails.
    running: VecDeque<(Box<Record>, usize)>,
    running_bytes: usize,
}

/// A call that has been read and not yet yielded for the last time.
struct Held {
    record: Box<Record>,
    queued: bool,
    complete: bool,
    /// The call has an outcome, which its task may still change.
    task_running: bool,
}

impl Reader {
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        Ok(Self {
            lines: Lines::open(data_dir)?,
            line: Vec::new(),
            follows: false,
            wanted: None,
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

    /// Reads about the last `bytes` of the log, and parses only the calls whose lines match.
    pub(crate) fn searching(mut self, wanted: Regex, bytes: u64) -> Self {
        self.lines.skip_to_last(bytes);
        Self { wanted: Some(wanted), ..self }
    }

    fn take_ready(&mut self) -> Option<Record> {
        loop {
            let crowded =
                self.follows || self.queue.len() > HELD_RECORDS || self.queued_bytes > HELD_BYTES;
            let pending = &mut self.pending;
            let is_open =
                |call: &String| pending.get(call).is_some_and(|pending| !pending.complete);
            let (call, bytes) = self.queue.pop_front_if(|(call, _)| crowded || !is_open(call))?;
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
        while self.running_bytes > HELD_BYTES
            && let Some((_, bytes)) = self.running.pop_front()
        {
            self.running_bytes -= bytes;
        }
    }

    /// Returns the call again if it was yielded with its task running and the task has now failed.
    fn end_running(&mut self, settlement: Settlement) -> Option<Record> {
        let position = self.running.iter().rposition(|(known, _)| known.call == settlement.call)?;
        let (mut record, bytes) = self.running.remove(position)?;
        self.running_bytes -= bytes;
        let is_news = record.outcome != settlement.outcome;
        record.settle(settlement);
        is_news.then_some(*record)
    }

    /// Applies one line. Returns a record that should be yielded now, though later lines may add to
    /// it.
    fn absorb(&mut self, entry: Entry<'_>) -> Option<Record> {
        match entry {
            Entry::Start { .. } => self.give_up_waiting(),
            Entry::Reload { .. } | Entry::Prune { .. } => {}
            Entry::Call(record) => {
                let record = Box::new(record.into_owned());
                let complete = record.outcome != Outcome::Unknown;
                self.queue.push_back((record.call.clone(), self.line.len()));
                self.queued_bytes += self.line.len();
                self.pending.insert(
                    record.call.clone(),
                    Held { record, queued: true, complete, task_running: false },
                );
            }
            Entry::Outcome(settlement) => {
                let (call, is_last_word) = (settlement.call.clone(), !settlement.listening);
                let Some(pending) = self.pending.get_mut(&call) else {
                    return self.end_running(settlement.into_owned());
                };
                pending.task_running = settlement.task_running;
                pending.record.settle(settlement.into_owned());
                if pending.task_running {
                    if !std::mem::replace(&mut pending.queued, true) {
                        self.queued_bytes += USUAL_RECORD;
                        self.queue.push_front((call, USUAL_RECORD));
                    }
                    return None;
                }
                if !is_last_word {
                    return self.follows.then(|| Record::clone(&pending.record));
                }
                self.complete(call);
            }
            Entry::Evidence(evidence) => {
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

    /// Stops waiting for outcomes, which leaves every open call `unknown`.
    fn give_up_waiting(&mut self) {
        // A following reader has already yielded the calls that only wait for a late reply.
        self.pending.retain(|_, pending| !self.follows || pending.record.result.is_none());
        let mut open: Vec<_> = self
            .pending
            .values()
            .map(|pending| (pending.record.time.clone(), pending.record.call.clone()))
            .collect();
        open.sort();
        for (_, call) in open.into_iter().rev() {
            self.complete(call);
        }
    }

    fn is_passed_over(&self) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| match line::type_of(&self.line) {
            Some(b"call") => !wanted.is_match(&self.line),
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
                Ok(true) if self.is_passed_over() => {}
                Ok(true) => match line::parse(&self.line).map(|entry| self.absorb(entry)) {
                    Ok(None) => {}
                    Ok(Some(record)) => return Some(Ok(record)),
                    Err(cause) => {
                        let message = format!("{} {cause}", self.lines.place());
                        return Some(Err(io::Error::new(io::ErrorKind::InvalidData, message)));
                    }
                },
                Ok(false) if self.follows || self.pending.is_empty() => return None,
                Ok(false) => self.give_up_waiting(),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
