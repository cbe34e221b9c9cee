//! Reads the lines of several logs in the order of their times.

use std::io;
use std::path::Path;

use super::line;
use super::lines::LineReader;

/// The logs of one or more gateways.
pub(super) struct MergedLines {
    logs: Vec<Log>,
    /// The position of the log that the last line came from.
    pub(super) source: usize,
}

struct Log {
    lines: LineReader,
    /// A line that has been read ahead, if `has_line` is set.
    line: Vec<u8>,
    has_line: bool,
}

impl MergedLines {
    pub(super) fn open(data_dirs: &[&Path]) -> io::Result<Self> {
        let open = |data_dir: &&Path| {
            Ok(Log { lines: LineReader::open(data_dir)?, line: Vec::new(), has_line: false })
        };
        Ok(Self { logs: data_dirs.iter().map(open).collect::<io::Result<_>>()?, source: 0 })
    }

    pub(super) fn has_several(&self) -> bool {
        self.logs.len() > 1
    }

    pub(super) fn skip_to_last(&mut self, bytes: u64) {
        self.logs.iter_mut().for_each(|log| log.lines.skip_to_last(bytes));
    }

    /// The `file:line` of the line that was read last.
    pub(super) fn location(&self) -> String {
        self.logs.get(self.source).map(|log| log.lines.location()).unwrap_or_default()
    }

    /// Reads the next line, and returns false at the end of what has been written so far.
    pub(super) fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        for log in self.logs.iter_mut().filter(|log| !log.has_line) {
            log.has_line = log.lines.next(&mut log.line)?;
        }
        let ready = self.logs.iter_mut().enumerate().filter(|(_, log)| log.has_line);
        let earliest = ready.min_by(|(_, one), (_, other)| {
            line::time_of(&one.line).cmp(&line::time_of(&other.line))
        });
        let Some((source, log)) = earliest else { return Ok(false) };
        std::mem::swap(line, &mut log.line);
        (log.has_line, self.source) = (false, source);
        Ok(true)
    }
}
