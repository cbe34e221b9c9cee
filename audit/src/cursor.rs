//! Positions in the audit log, and reading forwards or backwards from one.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::line::{self, MAX_LINE_BYTES};

const BLOCK_BYTES: u64 = 256 << 10;

/// A byte position in the log. It stays valid as the log grows and is pruned.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    file: u64,
    offset: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.file, self.offset)
    }
}

impl Cursor {
    pub const END: Self = Self { file: u64::MAX, offset: u64::MAX };

    pub fn parse(text: &str) -> Option<Self> {
        let (file, offset) = text.split_once('-')?;
        Some(Self { file: file.parse().ok()?, offset: offset.parse().ok()? })
    }

    /// The position `bytes` further on in the same file.
    pub(super) fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset.saturating_add(bytes as u64), ..self }
    }
}

/// The log's files as they were at one moment, oldest first.
pub(super) struct LogFiles(Vec<Segment>);

struct Segment {
    number: u64,
    path: PathBuf,
    length: u64,
}

/// A run of whole lines from one file.
pub(super) struct Block {
    pub(super) start: Cursor,
    pub(super) bytes: Vec<u8>,
}

impl LogFiles {
    pub(super) fn list(data_dir: &Path) -> io::Result<Self> {
        let segments = line::segments(&line::folder(data_dir))?.into_iter();
        let measure = |(number, path): (u64, PathBuf)| {
            Some(Segment { number, length: path.metadata().ok()?.len(), path })
        };
        Ok(Self(segments.filter_map(measure).collect()))
    }

    /// The position `bytes` after `cursor`, or the end of the log.
    pub(super) fn advance(&self, cursor: Cursor, mut bytes: u64) -> Cursor {
        for segment in self.0.iter().filter(|segment| segment.number >= cursor.file) {
            let from = if segment.number == cursor.file { cursor.offset } else { 0 };
            match bytes.checked_sub(segment.length.saturating_sub(from)) {
                Some(rest) => bytes = rest,
                None => return Cursor { file: segment.number, offset: from + bytes },
            }
        }
        Cursor::END
    }

    /// The last lines that end at or before `cursor`. `None` at the start of the log.
    pub(super) fn block_before(&self, cursor: Cursor) -> io::Result<Option<Block>> {
        let is_before =
            |segment: &&Segment| segment.length > 0 && Cursor::start_of(segment) < cursor;
        let Some(segment) = self.0.iter().rfind(is_before) else { return Ok(None) };
        // Pruning takes the oldest file first, so nothing is left before one that has gone.
        let Some(mut file) = segment.open()? else { return Ok(None) };
        let end = segment.length.min(if segment.number == cursor.file {
            cursor.offset
        } else {
            u64::MAX
        });
        let mut size = BLOCK_BYTES;
        loop {
            let start = end.saturating_sub(size);
            let mut bytes = Vec::with_capacity((end - start) as usize);
            file.seek(SeekFrom::Start(start))?;
            (&mut file).take(end - start).read_to_end(&mut bytes)?;
            bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
            let partial = if start == 0 { 0 } else { bytes.as_slice().skip_until(b'\n')? };
            bytes.drain(..partial);
            if !bytes.is_empty() || start == 0 || size > MAX_LINE_BYTES {
                let start = Cursor { file: segment.number, offset: start };
                let start = if bytes.is_empty() { start } else { start.plus(partial) };
                return Ok(Some(Block { start, bytes }));
            }
            size *= 2;
        }
    }

    pub(super) fn forward_reader(&self) -> ForwardReader<'_> {
        ForwardReader { files: self, at: Cursor::default(), reader: None }
    }
}

impl Cursor {
    fn start_of(segment: &Segment) -> Self {
        Self { file: segment.number, offset: 0 }
    }
}

impl Segment {
    fn open(&self) -> io::Result<Option<File>> {
        match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }
}

impl Block {
    /// The block's lines, oldest first, each with the position at which it starts.
    pub(super) fn lines(&self) -> Vec<(Cursor, &[u8])> {
        let (mut lines, mut rest, mut at) = (Vec::new(), self.bytes.as_slice(), self.start);
        while let Some((line, after)) = first_line(rest) {
            lines.push((at, line));
            (rest, at) = (after, at.plus(line.len()));
        }
        lines
    }
}

fn first_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = { bytes }.skip_until(b'\n').ok().filter(|length| *length > 0)?;
    bytes.split_at_checked(length)
}

/// Reads lines towards the end of the log, and can skip ahead.
pub(super) struct ForwardReader<'a> {
    files: &'a LogFiles,
    pub(super) at: Cursor,
    reader: Option<BufReader<File>>,
}

impl ForwardReader<'_> {
    /// Moves ahead to `cursor`. An earlier position is ignored.
    pub(super) fn skip_to(&mut self, cursor: Cursor) -> io::Result<()> {
        if cursor <= self.at {
            return Ok(());
        }
        match &mut self.reader {
            Some(reader) if cursor.file == self.at.file => {
                reader.seek_relative((cursor.offset - self.at.offset) as i64)?;
            }
            _ => self.reader = None,
        }
        self.at = cursor;
        Ok(())
    }

    /// Reads the next line, and returns false at the end. A line that is too long comes in pieces.
    pub(super) fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        while let Some(segment) = self.files.0.iter().find(|known| known.number >= self.at.file) {
            self.at = self.at.max(Cursor::start_of(segment));
            if self.reader.is_none()
                && let Some(mut file) = segment.open()?
            {
                file.seek(SeekFrom::Start(self.at.offset))?;
                self.reader = Some(BufReader::with_capacity(64 << 10, file));
            }
            if let Some(reader) = &mut self.reader
                && reader.take(MAX_LINE_BYTES).read_until(b'\n', line)? > 0
            {
                self.at = self.at.plus(line.len());
                return Ok(true);
            }
            let Some(file) = segment.number.checked_add(1) else { break };
            (self.at, self.reader) = (Cursor { file, offset: 0 }, None);
        }
        Ok(false)
    }
}
