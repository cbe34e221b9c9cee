//! Searching the log from its end, a page at a time, in bounded time and memory.
//!
//! Calls are found by reading backwards. Their outcomes are on later lines, usually close by, so
//! each batch of calls is then completed by reading forwards from them.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use reachgate_core::record::{Outcome, Record};
use regex::bytes::Regex;

use super::cursor::LogFiles;
use super::line::{self, LogEntry};
use super::{Cursor, SearchFilter};

/// How much one search reads before it returns a cursor.
const BUDGET_BYTES: u64 = 64 << 20;
/// How far past a call its outcome is looked for.
const OUTCOME_LOOKAHEAD_BYTES: u64 = 64 << 20;
/// How far after a call a search starts when it must also find the rest of that call's task.
const NEAR_BYTES: u64 = 32 << 20;
/// The limit on the lines in one batch, and on those in one page.
const MAX_BUFFERED_BYTES: usize = 4 << 20;
const MAX_BATCH_SIZE: usize = 4096;

/// Where a backwards search starts.
#[derive(Clone, Copy)]
pub enum SearchStart {
    Before(Cursor),
    Near(Cursor),
}

/// A call that a search found.
pub struct SearchHit {
    pub record: Record,
    /// The position at which the call's line starts.
    pub at: Cursor,
    bytes: usize,
}

/// One page of search results.
#[derive(Default)]
pub struct Page {
    /// The matching calls, newest first.
    pub calls: Vec<SearchHit>,
    /// Where the next page starts, or `None` if no older call can match.
    pub next: Option<Cursor>,
    /// The number of unreadable lines that might have been matching calls.
    pub damaged: usize,
}

/// Finds up to `limit` calls that match `filter`, reading backwards from `start`.
pub fn search(
    data_dir: &Path,
    filter: &SearchFilter,
    start: SearchStart,
    limit: usize,
) -> io::Result<Page> {
    search_with_budget(data_dir, filter, start, limit, BUDGET_BYTES)
}

fn search_with_budget(
    data_dir: &Path,
    filter: &SearchFilter,
    start: SearchStart,
    limit: usize,
    budget: u64,
) -> io::Result<Page> {
    let files = LogFiles::list(data_dir)?;
    let next = Some(match start {
        SearchStart::Before(cursor) => cursor,
        SearchStart::Near(cursor) => files.advance(cursor, NEAR_BYTES),
    });
    let prefilters = filter.prefilters().map_err(io::Error::other)?;
    let mut scan = Scan { files, filter, prefilters, next, budget, damaged: 0 };
    let (mut calls, mut bytes, mut batch_size) = (Vec::new(), 0, limit);
    while scan.next.is_some() && scan.budget > 0 {
        let mut batch = scan.next_candidates(batch_size)?;
        scan.fill_outcomes(&mut batch)?;
        for hit in batch.into_iter().filter(|hit| filter.matches(&hit.record)) {
            let next = Some(hit.at);
            bytes += hit.bytes;
            calls.push(hit);
            if calls.len() >= limit || bytes >= MAX_BUFFERED_BYTES {
                return Ok(Page { calls, next, damaged: scan.damaged });
            }
        }
        batch_size = MAX_BATCH_SIZE.min(batch_size * 2);
    }
    Ok(Page { calls, next: scan.next, damaged: scan.damaged })
}

/// The progress of one search.
struct Scan<'a> {
    files: LogFiles,
    filter: &'a SearchFilter,
    prefilters: Vec<Regex>,
    next: Option<Cursor>,
    budget: u64,
    damaged: usize,
}

impl Scan<'_> {
    /// The next calls that may match, newest first.
    fn next_candidates(&mut self, limit: usize) -> io::Result<Vec<SearchHit>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while self.budget > 0
            && let Some(cursor) = self.next
        {
            let Some(block) = self.files.block_before(cursor)? else {
                self.next = None;
                break;
            };
            let lines =
                if self.matches_prefilters(&block.bytes) { block.lines() } else { Vec::new() };
            for (at, line) in lines.into_iter().rev() {
                let Some(record) = self.parse_candidate(line) else { continue };
                batch.push(SearchHit { record, at, bytes: line.len() });
                bytes += line.len();
                if batch.len() >= limit || bytes >= MAX_BUFFERED_BYTES {
                    self.spend(block.bytes.len());
                    self.next = Some(at);
                    return Ok(batch);
                }
            }
            // A block without a whole line is the rest of one that is far too long.
            self.spend(if block.bytes.is_empty() { MAX_BUFFERED_BYTES } else { block.bytes.len() });
            self.next = if self.is_too_old(&block.bytes) { None } else { Some(block.start) };
        }
        Ok(batch)
    }

    fn matches_prefilters(&self, bytes: &[u8]) -> bool {
        self.prefilters.iter().all(|prefilter| prefilter.is_match(bytes))
    }

    fn parse_candidate(&mut self, line: &[u8]) -> Option<Record> {
        let may_match = line::type_of(line).is_none_or(|kind| kind == b"call")
            && line::time_of(line).is_none_or(|time| self.filter.covers_time(time))
            && self.matches_prefilters(line);
        if !may_match {
            return None;
        }
        match line::parse(line) {
            Ok(LogEntry::Call(record)) => Some(record.into_owned()),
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
        self.filter.since.is_some()
            && block
                .split(|byte| *byte == b'\n')
                .find(|line| line::type_of(line) == Some(b"outcome"))
                .and_then(line::time_of)
                .is_some_and(|time| self.filter.starts_after(time))
    }

    /// Completes each call with its outcome from later lines.
    fn fill_outcomes(&mut self, batch: &mut [SearchHit]) -> io::Result<()> {
        let open = batch.iter_mut().rev().filter(|hit| hit.record.outcome == Outcome::Unknown);
        let mut oldest_first = Vec::new();
        let mut open: HashMap<Vec<u8>, &mut SearchHit> = open
            .map(|hit| (hit.record.call.clone().into_bytes(), hit))
            .inspect(|(call, hit)| oldest_first.push((call.clone(), hit.at)))
            .collect();
        let (mut lines, mut line, mut read) = (self.files.forward_reader(), Vec::new(), 0);
        for (call, at) in oldest_first {
            if !open.contains_key(&call) {
                continue;
            }
            lines.skip_to(at)?;
            let horizon = self.files.advance(at, OUTCOME_LOOKAHEAD_BYTES);
            while open.contains_key(&call) && lines.at < horizon && lines.next(&mut line)? {
                read += line.len();
                match line::type_of(&line) {
                    Some(b"start") => open.retain(|_, hit| hit.at >= lines.at),
                    Some(b"outcome" | b"evidence") => apply_line(&mut open, &line),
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
fn apply_line(open: &mut HashMap<Vec<u8>, &mut SearchHit>, line: &[u8]) {
    let Some(call) = line::call_id_of(line) else { return };
    let Some(hit) = open.get_mut(call) else { return };
    let is_final = match line::parse(line) {
        Ok(LogEntry::Outcome(outcome_record)) => {
            let expects_more = outcome_record.listening || outcome_record.task_running;
            hit.record.apply_outcome(outcome_record.into_owned());
            !expects_more
        }
        Ok(LogEntry::Evidence(evidence)) => {
            hit.record.evidence = Some(evidence.into_owned());
            true
        }
        _ => false,
    };
    if is_final {
        open.remove(call);
    }
}

#[cfg(test)]
mod tests;
