//! Verifies the audit log's hash chain.

use std::io;
use std::path::Path;

use reachgate_core::keys::{Keys, Signer};

use super::line::{self, Head, LogEntry};
use super::lines::LineReader;

/// The list is kept short, because one error usually explains the rest.
const MAX_ERRORS: usize = 20;
const MAX_ATTEMPTS: usize = 5;

/// The result of verifying a log.
#[derive(Debug, Default)]
pub struct Verification {
    pub lines: u64,
    /// How many earlier lines retention has dropped.
    pub pruned: u64,
    /// `SEQ:MAC` of the last line.
    pub head: String,
    /// One message for each place where a line was changed, removed or moved.
    pub errors: Vec<String>,
    /// The `file:line` of each line that a crash left unfinished. Those calls were never sent.
    pub torn_lines: Vec<String>,
    /// The expected head names a line that retention has deleted, so it proves nothing.
    pub is_head_too_old: bool,
}

/// The state of one pass over the log.
struct Verifier {
    key: Signer,
    report: Verification,
    head: Option<Head>,
    /// The first line and its location, until a `prune` line shows which head it follows.
    unanchored: Option<(Vec<u8>, String)>,
    expected_head: Option<Head>,
}

/// Verifies the log in `data_dir`. `expected_head` is a head that an earlier run printed, and the
/// log must still hold that line.
pub fn verify(data_dir: &Path, expected_head: Option<&str>) -> io::Result<Verification> {
    let expected_head = expected_head.map(parse_head).transpose()?;
    for _ in 0..MAX_ATTEMPTS {
        if let Some(report) = verify_once(data_dir, expected_head.clone())? {
            return Ok(report);
        }
    }
    Err(io::Error::other("retention is deleting the log's files faster than they can be verified"))
}

/// Verifies the log once. Returns `None` if retention deleted a file meanwhile, which would look
/// like a gap.
fn verify_once(data_dir: &Path, expected_head: Option<Head>) -> io::Result<Option<Verification>> {
    let mut lines = LineReader::open(data_dir)?;
    let key = Keys::read(data_dir)?.audit;
    let mut verifier = Verifier {
        key,
        report: Verification::default(),
        head: None,
        unanchored: None,
        expected_head,
    };
    let mut line = Vec::new();
    while lines.next(&mut line)? {
        verifier.report.lines += 1;
        if let Err(error) = verifier.check_line(&line, &lines) {
            verifier.add_error(format!("{} {error}", lines.location()));
        }
    }
    if lines.missed_pruned_file {
        return Ok(None);
    }
    Ok(Some(Verification { torn_lines: lines.torn_lines, ..verifier.finish() }))
}

fn parse_head(text: &str) -> io::Result<Head> {
    let (seq, mac) = text.trim().split_once(':').unwrap_or_default();
    let is_mac = mac.len() == 64 && mac.bytes().all(|byte| byte.is_ascii_hexdigit());
    let head = seq.parse().ok().filter(|_| is_mac).map(|seq| Head { seq, mac: mac.to_lowercase() });
    head.ok_or_else(|| {
        io::Error::other("a head is a number, `:` and 64 hex digits, as `audit verify` prints it")
    })
}

impl Verifier {
    fn check_line(&mut self, line: &[u8], lines: &LineReader) -> Result<(), String> {
        let Some((claimed, signed)) = Head::from_line(line) else {
            return Err(line::parse(line).err().unwrap_or_else(|| "has been changed".to_owned()));
        };
        // After an error, continue from the head that the line claims, so that later errors show
        // too.
        let previous = match self.head.replace(claimed.clone()) {
            Some(previous) => previous,
            None if claimed.seq <= 1 => Head::default(),
            None => {
                self.report.pruned = claimed.seq - 1;
                self.unanchored = Some((line.to_vec(), lines.location()));
                self.check_prune(line);
                return self.check_expected_head(&claimed);
            }
        };
        match previous.seq.saturating_add(1) {
            next if claimed.seq != next => Err(format!(
                "is record {} where {next} should be: records were removed, added or moved",
                claimed.seq
            )),
            _ if previous.sign(&self.key, signed) != claimed.mac => {
                Err("has been changed, or was written under another key".to_owned())
            }
            _ => {
                self.check_prune(line);
                self.check_expected_head(&claimed)
            }
        }
    }

    /// A log that does not begin at record 1 must hold a signed `prune` line for the missing
    /// records.
    fn check_prune(&mut self, line: &[u8]) {
        if line::type_of(line) == Some(b"prune")
            && let Ok(LogEntry::Prune { through, .. }) = line::parse(line)
            && let Some((first, location)) =
                self.unanchored.take_if(|_| through.seq == self.report.pruned)
        {
            let is_intact = Head::from_line(&first)
                .is_some_and(|(head, signed)| through.sign(&self.key, signed) == head.mac);
            if !is_intact {
                self.add_error(format!("{location} has been changed"));
            }
            self.expected_head.take_if(|expected| *expected == through);
        }
    }

    fn check_expected_head(&mut self, head: &Head) -> Result<(), String> {
        match self.expected_head.take_if(|expected| expected.seq == head.seq) {
            Some(expected) if expected != *head => {
                Err("is not the head that was given: the log was cut and written anew".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn finish(mut self) -> Verification {
        let head = self.head.take().unwrap_or_default();
        if let Some((_, location)) = self.unanchored.take() {
            let missing = std::mem::take(&mut self.report.pruned);
            self.add_error(format!(
                "the {missing} records before {location} are missing, and retention did not drop them"
            ));
        }
        match self.expected_head.take() {
            Some(expected) if expected.seq <= self.report.pruned => self.report.is_head_too_old = true,
            Some(expected) if expected.seq > head.seq => self.add_error(format!(
                "the log ends at record {}, and the head that was given is record {}: the latest records have been removed",
                head.seq, expected.seq
            )),
            Some(expected) => self.add_error(format!("record {}, the head that was given, is missing or changed", expected.seq)),
            None => {}
        }
        Verification { head: format!("{}:{}", head.seq, head.mac), ..self.report }
    }

    fn add_error(&mut self, error: String) {
        match self.report.errors.len() {
            ..MAX_ERRORS => self.report.errors.push(error),
            MAX_ERRORS => self.report.errors.push("and more".to_owned()),
            _ => {}
        }
    }
}
