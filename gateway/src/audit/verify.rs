//! Verifies the audit log's hash chain.

use std::io;
use std::path::Path;

use super::line::{self, Entry, Head};
use super::lines::Lines;
use crate::keys::{Keys, Signer};

/// The list is kept short, because one error usually explains the rest.
const MOST_FAULTS: usize = 20;
const TRIES: usize = 5;

/// The result of verifying a log.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    pub lines: u64,
    /// How many earlier lines retention has dropped.
    pub pruned: u64,
    /// `SEQ:MAC` of the last line.
    pub head: String,
    /// One message for each place where a line was changed, removed or moved.
    pub faults: Vec<String>,
    /// The `file:line` of each line that a crash left unfinished. Those calls were never sent.
    pub torn: Vec<String>,
    /// The expected head names a line that retention has deleted, so it proves nothing.
    pub is_head_too_old: bool,
}

/// The state of one pass over the log.
struct Walk {
    key: Signer,
    found: Verification,
    head: Option<Head>,
    /// The first line and its location, until a `prune` line shows which head it follows.
    unanchored: Option<(Vec<u8>, String)>,
    kept_head: Option<Head>,
}

/// Verifies the log in `data_dir`. `expected_head` is a head that an earlier run printed, and the
/// log must still hold that line.
pub fn verify(data_dir: &Path, kept_head: Option<&str>) -> io::Result<Verification> {
    let kept_head = kept_head.map(parse_head).transpose()?;
    for _ in 0..TRIES {
        if let Some(found) = walk(data_dir, kept_head.clone())? {
            return Ok(found);
        }
    }
    Err(io::Error::other("retention is deleting the log's files faster than they can be verified"))
}

/// Verifies the log once. Returns `None` if retention deleted a file meanwhile, which would look
/// like a gap.
fn walk(data_dir: &Path, kept_head: Option<Head>) -> io::Result<Option<Verification>> {
    let mut lines = Lines::open(data_dir)?;
    let key = Keys::read(data_dir)?.audit;
    let mut walk =
        Walk { key, found: Verification::default(), head: None, unanchored: None, kept_head };
    let mut line = Vec::new();
    while lines.next(&mut line)? {
        walk.found.lines += 1;
        if let Err(fault) = walk.step(&line, &lines) {
            walk.fault(format!("{} {fault}", lines.place()));
        }
    }
    if lines.was_overtaken {
        return Ok(None);
    }
    Ok(Some(Verification { torn: lines.torn, ..walk.finish() }))
}

fn parse_head(text: &str) -> io::Result<Head> {
    let (seq, mac) = text.trim().split_once(':').unwrap_or_default();
    let is_mac = mac.len() == 64 && mac.bytes().all(|byte| byte.is_ascii_hexdigit());
    let head = seq.parse().ok().filter(|_| is_mac).map(|seq| Head { seq, mac: mac.to_lowercase() });
    head.ok_or_else(|| {
        io::Error::other("a head is a number, `:` and 64 hex digits, as `audit verify` prints it")
    })
}

impl Walk {
    fn step(&mut self, line: &[u8], lines: &Lines) -> Result<(), String> {
        let Some((claimed, signed)) = Head::claimed_by(line) else {
            return Err(line::parse(line).err().unwrap_or_else(|| "has been changed".to_owned()));
        };
        // After an error, continue from the head that the line claims, so that later errors show
        // too.
        let before = match self.head.replace(claimed.clone()) {
            Some(before) => before,
            None if claimed.seq <= 1 => Head::default(),
            None => {
                self.found.pruned = claimed.seq - 1;
                self.unanchored = Some((line.to_vec(), lines.place()));
                self.note_prune(line);
                return self.meet_kept_head(&claimed);
            }
        };
        match before.seq.saturating_add(1) {
            next if claimed.seq != next => Err(format!(
                "is record {} where {next} should be: records were removed, added or moved",
                claimed.seq
            )),
            _ if before.sign(&self.key, signed) != claimed.mac => {
                Err("has been changed, or was written under another key".to_owned())
            }
            _ => {
                self.note_prune(line);
                self.meet_kept_head(&claimed)
            }
        }
    }

    /// A log that does not begin at record 1 must hold a signed `prune` line for the missing
    /// records.
    fn note_prune(&mut self, line: &[u8]) {
        if line::type_of(line) == Some(b"prune")
            && let Ok(Entry::Prune { through, .. }) = line::parse(line)
            && let Some((first, place)) =
                self.unanchored.take_if(|_| through.seq == self.found.pruned)
        {
            let is_whole = Head::claimed_by(&first)
                .is_some_and(|(head, signed)| through.sign(&self.key, signed) == head.mac);
            if !is_whole {
                self.fault(format!("{place} has been changed"));
            }
            self.kept_head.take_if(|kept| *kept == through);
        }
    }

    fn meet_kept_head(&mut self, head: &Head) -> Result<(), String> {
        match self.kept_head.take_if(|kept| kept.seq == head.seq) {
            Some(kept) if kept != *head => {
                Err("is not the head that was given: the log was cut and written anew".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn finish(mut self) -> Verification {
        let head = self.head.take().unwrap_or_default();
        if let Some((_, place)) = self.unanchored.take() {
            let missing = std::mem::take(&mut self.found.pruned);
            self.fault(format!(
                "the {missing} records before {place} are missing, and retention did not drop them"
            ));
        }
        match self.kept_head.take() {
            Some(kept) if kept.seq <= self.found.pruned => self.found.is_head_too_old = true,
            Some(kept) if kept.seq > head.seq => self.fault(format!(
                "the log ends at record {}, and the head that was given is record {}: its tail was cut",
                head.seq, kept.seq
            )),
            Some(kept) => self.fault(format!("record {}, the head that was given, is missing or changed", kept.seq)),
            None => {}
        }
        Verification { head: format!("{}:{}", head.seq, head.mac), ..self.found }
    }

    fn fault(&mut self, fault: String) {
        match self.found.faults.len() {
            ..MOST_FAULTS => self.found.faults.push(fault),
            MOST_FAULTS => self.found.faults.push("and more".to_owned()),
            _ => {}
        }
    }
}
