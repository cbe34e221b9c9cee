//! Reading the log as one record a call, in bounded memory.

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
/// In bytes. It stands for the size of a record that has left the queue and comes back.
const USUAL_RECORD: usize = 4 << 10;

/// Yields calls in the order in which they were decided. A call that stays open for very long
/// comes when it ends. A damaged line is an error, after which reading goes on.
pub struct Reader {
    lines: Lines,
    line: Vec<u8>,
    follows: bool,
    /// Calls whose lines do not match are passed over.
    wanted: Option<Regex>,
    queue: VecDeque<(String, usize)>,
    queued_bytes: usize,
    held: HashMap<String, Held>,
    /// The latest calls that were yielded while their tasks were running. One that fails comes again.
    running: VecDeque<(Box<Record>, usize)>,
    running_bytes: usize,
}

struct Held {
    record: Box<Record>,
    queued: bool,
    complete: bool,
    /// It has an outcome, which its task may still change.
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
            held: HashMap::new(),
            running: VecDeque::new(),
            running_bytes: 0,
        })
    }

    /// Yields each call when it ends, and again if evidence comes. `None` then only means that
    /// there is nothing more so far.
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
            let held = &mut self.held;
            let is_open = |call: &String| held.get(call).is_some_and(|held| !held.complete);
            let (call, bytes) = self.queue.pop_front_if(|(call, _)| crowded || !is_open(call))?;
            self.queued_bytes -= bytes;
            match held.get_mut(&call) {
                Some(open) if open.task_running && !open.complete => {
                    let record = held.remove(&call)?.record;
                    self.remember_running(record.clone(), bytes);
                    return Some(*record);
                }
                Some(open) if !open.complete => open.queued = false,
                Some(_) => return held.remove(&call).map(|held| *held.record),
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

    /// The call again, if it was yielded with its task running and that has now failed.
    fn end_running(&mut self, settlement: Settlement) -> Option<Record> {
        let position = self.running.iter().rposition(|(known, _)| known.call == settlement.call)?;
        let (mut record, bytes) = self.running.remove(position)?;
        self.running_bytes -= bytes;
        let is_news = record.outcome != settlement.outcome;
        record.settle(settlement);
        is_news.then_some(*record)
    }

    /// Returns a record that is to be shown now, though more may come of it.
    fn absorb(&mut self, entry: Entry<'_>) -> Option<Record> {
        match entry {
            Entry::Start { .. } => self.give_up_waiting(),
            Entry::Reload { .. } | Entry::Prune { .. } => {}
            Entry::Call(record) => {
                let record = Box::new(record.into_owned());
                let complete = record.outcome != Outcome::Unknown;
                self.queue.push_back((record.call.clone(), self.line.len()));
                self.queued_bytes += self.line.len();
                self.held.insert(
                    record.call.clone(),
                    Held { record, queued: true, complete, task_running: false },
                );
            }
            Entry::Outcome(settlement) => {
                let (call, is_last_word) = (settlement.call.clone(), !settlement.listening);
                let Some(held) = self.held.get_mut(&call) else {
                    return self.end_running(settlement.into_owned());
                };
                held.task_running = settlement.task_running;
                held.record.settle(settlement.into_owned());
                if held.task_running {
                    if !std::mem::replace(&mut held.queued, true) {
                        self.queued_bytes += USUAL_RECORD;
                        self.queue.push_front((call, USUAL_RECORD));
                    }
                    return None;
                }
                if !is_last_word {
                    return self.follows.then(|| Record::clone(&held.record));
                }
                self.complete(call);
            }
            Entry::Evidence(evidence) => {
                let call = evidence.call.clone();
                self.held.get_mut(&call)?.record.evidence = Some(evidence.into_owned());
                self.complete(call);
            }
        }
        None
    }

    fn complete(&mut self, call: String) {
        let Some(held) = self.held.get_mut(&call) else { return };
        held.complete = true;
        if !std::mem::replace(&mut held.queued, true) {
            self.queue.push_front((call, 0));
        }
    }

    /// Leaves every open call `unknown`.
    fn give_up_waiting(&mut self) {
        // Someone who follows has seen those that only wait for evidence.
        self.held.retain(|_, held| !self.follows || held.record.result.is_none());
        let mut open: Vec<_> = self
            .held
            .values()
            .map(|held| (held.record.time.clone(), held.record.call.clone()))
            .collect();
        open.sort();
        open.into_iter().rev().for_each(|(_, call)| self.complete(call));
    }

    fn is_passed_over(&self) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| match line::type_of(&self.line) {
            Some(b"call") => !wanted.is_match(&self.line),
            _ => self.held.values().all(|held| held.complete),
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
                Ok(false) if self.follows || self.held.is_empty() => return None,
                Ok(false) => self.give_up_waiting(),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
