//! Searching the log from its end, a page at a time, in bounded time and memory.
//!
//! Calls are found by reading backwards. Their outcomes are on later lines, usually close by, so
//! each batch of calls is then completed by reading forwards from them.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use regex::bytes::Regex;

use super::cursor::Files;
use super::line::{self, Entry};
use super::{Criteria, Cursor, Outcome, Record};

/// How much one search reads before it returns a cursor.
const BUDGET_BYTES: u64 = 64 << 20;
/// How far past a call its outcome is looked for.
const OUTCOME_WITHIN_BYTES: u64 = 64 << 20;
/// How far after a call a search starts when it must also find the rest of that call's task.
const NEAR_BYTES: u64 = 32 << 20;
/// The limit on the lines in one batch, and on those in one page.
const HELD_BYTES: usize = 4 << 20;
const LARGEST_BATCH: usize = 4096;

/// Where a backwards search starts.
#[derive(Clone, Copy)]
pub(crate) enum Start {
    Before(Cursor),
    Near(Cursor),
}

/// A call that a search found.
pub(crate) struct Found {
    pub(crate) record: Record,
    /// The position at which the call's line starts.
    pub(crate) at: Cursor,
    bytes: usize,
}

/// One page of search results.
#[derive(Default)]
pub(crate) struct Page {
    /// The matching calls, newest first.
    pub(crate) calls: Vec<Found>,
    /// Where the next page starts, or `None` if no older call can match.
    pub(crate) next: Option<Cursor>,
    /// The number of unreadable lines that might have been matching calls.
    pub(crate) damaged: usize,
}

/// Finds up to `limit` calls that match `criteria`, reading backwards from `start`.
pub(crate) fn search(
    data_dir: &Path,
    criteria: &Criteria,
    start: Start,
    limit: usize,
) -> io::Result<Page> {
    search_within(data_dir, criteria, start, limit, BUDGET_BYTES)
}

fn search_within(
    data_dir: &Path,
    criteria: &Criteria,
    start: Start,
    limit: usize,
    budget: u64,
) -> io::Result<Page> {
    let files = Files::list(data_dir)?;
    let next = Some(match start {
        Start::Before(cursor) => cursor,
        Start::Near(cursor) => files.later(cursor, NEAR_BYTES),
    });
    let prefilters = criteria.prefilters().map_err(io::Error::other)?;
    let mut scan = Scan { files, criteria, prefilters, next, budget, damaged: 0 };
    let (mut calls, mut bytes, mut batch_size) = (Vec::new(), 0, limit);
    while scan.next.is_some() && scan.budget > 0 {
        let mut batch = scan.candidates(batch_size)?;
        scan.settle(&mut batch)?;
        for found in batch.into_iter().filter(|found| criteria.admit(&found.record)) {
            let next = Some(found.at);
            bytes += found.bytes;
            calls.push(found);
            if calls.len() >= limit || bytes >= HELD_BYTES {
                return Ok(Page { calls, next, damaged: scan.damaged });
            }
        }
        batch_size = LARGEST_BATCH.min(batch_size * 2);
    }
    Ok(Page { calls, next: scan.next, damaged: scan.damaged })
}

/// The progress of one search.
struct Scan<'a> {
    files: Files,
    criteria: &'a Criteria,
    prefilters: Vec<Regex>,
    next: Option<Cursor>,
    budget: u64,
    damaged: usize,
}

impl Scan<'_> {
    /// The next calls that may match, newest first.
    fn candidates(&mut self, most: usize) -> io::Result<Vec<Found>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while self.budget > 0
            && let Some(cursor) = self.next
        {
            let Some(block) = self.files.block_before(cursor)? else {
                self.next = None;
                break;
            };
            let lines = if self.may_hold(&block.bytes) { block.lines() } else { Vec::new() };
            for (at, line) in lines.into_iter().rev() {
                let Some(record) = self.candidate(line) else { continue };
                batch.push(Found { record, at, bytes: line.len() });
                bytes += line.len();
                if batch.len() >= most || bytes >= HELD_BYTES {
                    self.spend(block.bytes.len());
                    self.next = Some(at);
                    return Ok(batch);
                }
            }
            // A block without a whole line is the rest of one that is far too long.
            self.spend(if block.bytes.is_empty() { HELD_BYTES } else { block.bytes.len() });
            self.next = if self.is_too_old(&block.bytes) { None } else { Some(block.start) };
        }
        Ok(batch)
    }

    fn may_hold(&self, bytes: &[u8]) -> bool {
        self.prefilters.iter().all(|prefilter| prefilter.is_match(bytes))
    }

    fn candidate(&mut self, line: &[u8]) -> Option<Record> {
        let may_fit = line::type_of(line).is_none_or(|kind| kind == b"call")
            && line::time_of(line).is_none_or(|time| self.criteria.cover(time))
            && self.may_hold(line);
        if !may_fit {
            return None;
        }
        match line::parse(line) {
            Ok(Entry::Call(record)) => Some(record.into_owned()),
            Ok(_) => None,
            Err(_) => {
                self.damaged += 1;
                None
            }
        }
    }

    /// Whether everything before this block is older than `since`. A call's line has the time of
    /// its arrival, which can be long before it was written, so only an outcome's time shows that.
    fn is_too_old(&self, block: &[u8]) -> bool {
        self.criteria.since.is_some()
            && block
                .split(|byte| *byte == b'\n')
                .find(|line| line::type_of(line) == Some(b"outcome"))
                .and_then(line::time_of)
                .is_some_and(|time| self.criteria.start_after(time))
    }

    /// Completes each call with its outcome from later lines.
    fn settle(&mut self, batch: &mut [Found]) -> io::Result<()> {
        let open = batch.iter_mut().rev().filter(|found| found.record.outcome == Outcome::Unknown);
        let mut oldest_first = Vec::new();
        let mut open: HashMap<Vec<u8>, &mut Found> = open
            .map(|found| (found.record.call.clone().into_bytes(), found))
            .inspect(|(call, found)| oldest_first.push((call.clone(), found.at)))
            .collect();
        let (mut lines, mut line, mut read) = (self.files.forwards(), Vec::new(), 0);
        for (call, at) in oldest_first {
            if !open.contains_key(&call) {
                continue;
            }
            lines.skip_to(at)?;
            let horizon = self.files.later(at, OUTCOME_WITHIN_BYTES);
            while open.contains_key(&call) && lines.at < horizon && lines.next(&mut line)? {
                read += line.len();
                match line::type_of(&line) {
                    Some(b"start") => open.retain(|_, found| found.at >= lines.at),
                    Some(b"outcome" | b"evidence") => absorb(&mut open, &line),
                    _ => {}
                }
            }
        }
        self.spend(read);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) {
        self.budget = self.budget.saturating_sub(bytes as u64);
    }
}

/// Applies an outcome or evidence line to its call, and removes the call from `open` if no more
/// lines will follow.
fn absorb(open: &mut HashMap<Vec<u8>, &mut Found>, line: &[u8]) {
    let Some(call) = line::call_ended_by(line) else { return };
    let Some(found) = open.get_mut(call) else { return };
    let is_last_word = match line::parse(line) {
        Ok(Entry::Outcome(settlement)) => {
            let is_listening = settlement.listening || settlement.task_running;
            found.record.settle(settlement.into_owned());
            !is_listening
        }
        Ok(Entry::Evidence(evidence)) => {
            found.record.evidence = Some(evidence.into_owned());
            true
        }
        _ => false,
    };
    if is_last_word {
        open.remove(call);
    }
}

#[cfg(test)]
mod tests;
