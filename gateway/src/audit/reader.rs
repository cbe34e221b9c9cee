//! Reading the log as one record a call, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::line::{self, Entry, FORMAT, LONGEST_LINE};
use super::{Outcome, Record};

/// How many records, and how many bytes of them, wait behind a call that has no outcome yet.
const HELD_RECORDS: usize = 10_000;
const HELD_BYTES: usize = 8 << 20;

/// Yields calls in the order in which they were decided. A call that stays open for very long
/// comes when it ends. A damaged line is an error, after which reading goes on.
pub struct Reader {
    files: VecDeque<PathBuf>,
    current: Option<Segment>,
    queue: VecDeque<(String, usize)>,
    queued_bytes: usize,
    held: HashMap<String, Held>,
}

struct Segment {
    path: PathBuf,
    lines: BufReader<File>,
    line: u64,
}

struct Held {
    record: Record,
    queued: bool,
    complete: bool,
}

impl Reader {
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        let folder = line::folder(data_dir);
        let segments = line::segments(&folder).map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::NotFound => format!("there is no audit log in {}", folder.display()),
                _ => format!("cannot read {}: {error}", folder.display()),
            };
            io::Error::new(error.kind(), message)
        })?;
        Ok(Self {
            files: segments.into_iter().map(|(_, path)| path).collect(),
            current: None,
            queue: VecDeque::new(),
            queued_bytes: 0,
            held: HashMap::new(),
        })
    }

    fn take_ready(&mut self) -> Option<Record> {
        loop {
            let crowded = self.queue.len() > HELD_RECORDS || self.queued_bytes > HELD_BYTES;
            let held = &mut self.held;
            let is_open = |call: &String| held.get(call).is_some_and(|held| !held.complete);
            let (call, bytes) = self.queue.pop_front_if(|(call, _)| crowded || !is_open(call))?;
            self.queued_bytes -= bytes;
            match held.get_mut(&call) {
                Some(open) if !open.complete => open.queued = false,
                Some(_) => return held.remove(&call).map(|held| held.record),
                None => {}
            }
        }
    }

    fn absorb(&mut self, entry: Entry<'_>, bytes: usize) {
        match entry {
            Entry::Start { .. } => self.give_up_waiting(),
            Entry::Reload { .. } => {}
            Entry::Call(record) => {
                let record = record.into_owned();
                let complete = record.outcome != Outcome::Unknown;
                self.queue.push_back((record.call.clone(), bytes));
                self.queued_bytes += bytes;
                self.held.insert(record.call.clone(), Held { record, queued: true, complete });
            }
            Entry::Outcome(settlement) => {
                if let Some(held) = self.held.get_mut(&settlement.call) {
                    if !std::mem::replace(&mut held.queued, true) {
                        self.queue.push_front((settlement.call.clone(), 0));
                    }
                    held.record.settle(settlement.into_owned());
                    held.complete = true;
                }
            }
        }
    }

    /// Leaves every open call `unknown`.
    fn give_up_waiting(&mut self) {
        let mut passed_over = Vec::new();
        for (call, held) in &mut self.held {
            held.complete = true;
            if !std::mem::replace(&mut held.queued, true) {
                passed_over.push((&held.record.time, call));
            }
        }
        passed_over.sort();
        for (_, call) in passed_over.into_iter().rev() {
            self.queue.push_front((call.clone(), 0));
        }
    }

    /// The next entry and its size, or `None` at the end of the log.
    fn next_entry(&mut self) -> io::Result<Option<(Entry<'static>, usize)>> {
        loop {
            let mut segment = match self.current.take() {
                Some(segment) => segment,
                None => match self.files.pop_front() {
                    Some(path) => Segment::open(path)?,
                    None => return Ok(None),
                },
            };
            if let Some(line) = segment.next_line()? {
                let entry = segment.parse(&line);
                self.current = Some(segment);
                return entry.map(|entry| Some((entry, line.len())));
            }
        }
    }
}

impl Iterator for Reader {
    type Item = io::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(record) = self.take_ready() {
                return Some(Ok(record));
            }
            match self.next_entry() {
                Ok(Some((entry, bytes))) => self.absorb(entry, bytes),
                Ok(None) if self.held.is_empty() => return None,
                Ok(None) => self.give_up_waiting(),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl Segment {
    fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::open(&path).map_err(|error| {
            io::Error::other(format!("cannot read {}: {error}", path.display()))
        })?;
        Ok(Self { path, lines: BufReader::new(file), line: 0 })
    }

    /// A last line without a line break is being written, or was torn. Its call was never sent.
    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let length = (&mut self.lines).take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        self.line += 1;
        if length as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
            self.lines.skip_until(b'\n')?;
            return Ok(Some(Vec::new()));
        }
        Ok(line.ends_with(b"\n").then_some(line))
    }

    fn parse(&self, line: &[u8]) -> io::Result<Entry<'static>> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u32,
        }
        let cause = match serde_json::from_slice::<Versioned>(line) {
            Ok(Versioned { v }) if v != FORMAT => format!("has format {v}: use a newer reachgate"),
            _ => match serde_json::from_slice(line) {
                Ok(entry) => return Ok(entry),
                Err(_) => "is not an audit record".to_owned(),
            },
        };
        let message = format!("{}:{} {cause}", self.path.display(), self.line);
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}
