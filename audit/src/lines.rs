//! Reads the log line by line across its files, while a gateway may still be writing to it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::line::{self, MAX_LINE_BYTES};

/// A reader of raw lines that moves on to each new file as it appears.
pub(super) struct LineReader {
    folder: PathBuf,
    unread_files: VecDeque<(u64, PathBuf)>,
    /// The number of the last file that was opened.
    opened: Option<u64>,
    current: Option<SegmentReader>,
    /// The `file:line` of each unfinished line that an earlier file ends in.
    pub(super) torn_lines: Vec<String>,
    /// Whether retention deleted a file after it was listed and before it was read.
    pub(super) missed_pruned_file: bool,
}

struct SegmentReader {
    path: PathBuf,
    reader: BufReader<File>,
    line: u64,
    ends_unfinished: bool,
}

impl LineReader {
    pub(super) fn open(data_dir: &Path) -> io::Result<Self> {
        let folder = line::folder(data_dir);
        let segments = line::segments(&folder).map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::NotFound => format!("there is no audit log in {}", folder.display()),
                _ => format!("cannot read {}: {error}", folder.display()),
            };
            io::Error::new(error.kind(), message)
        })?;
        Ok(Self {
            folder,
            unread_files: segments.into(),
            opened: None,
            current: None,
            torn_lines: Vec::new(),
            missed_pruned_file: false,
        })
    }

    /// Skips the files that lie wholly before the last `bytes` of the log.
    pub(super) fn skip_to_last(&mut self, bytes: u64) {
        let mut seen = 0;
        let is_recent = |(_, path): &&(u64, PathBuf)| {
            let before = seen;
            seen += path.metadata().map_or(0, |file| file.len());
            before < bytes
        };
        let recent = self.unread_files.iter().rev().take_while(is_recent).count();
        self.unread_files.drain(..self.unread_files.len() - recent);
    }

    /// The `file:line` of the line that was read last.
    pub(super) fn location(&self) -> String {
        self.current
            .as_ref()
            .map_or_else(String::new, |s| format!("{}:{}", s.path.display(), s.line))
    }

    /// Reads the next line, and returns false at the end of what has been written so far. A line
    /// that is too long is returned empty.
    pub(super) fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        loop {
            if self.read(line)? {
                return Ok(true);
            }
            if self.unread_files.is_empty() {
                let segments = line::segments(&self.folder).unwrap_or_default();
                self.unread_files
                    .extend(segments.into_iter().filter(|(number, _)| Some(*number) > self.opened));
                if self.unread_files.is_empty() {
                    return Ok(false);
                }
                // The current file may have grown before the next was begun.
                continue;
            }
            if let Some(torn) = self.current.take().filter(|segment| segment.ends_unfinished) {
                self.torn_lines.push(format!("{}:{}", torn.path.display(), torn.line + 1));
            }
            let Some((number, path)) = self.unread_files.pop_front() else { continue };
            self.opened = Some(number);
            let file = match File::open(&path) {
                Ok(file) => file,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.missed_pruned_file = true;
                    continue;
                }
                Err(error) => {
                    return Err(io::Error::other(format!(
                        "cannot read {}: {error}",
                        path.display()
                    )));
                }
            };
            let reader = BufReader::with_capacity(64 << 10, file);
            self.current = Some(SegmentReader { path, reader, line: 0, ends_unfinished: false });
        }
    }

    fn read(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        let read = self.current.as_mut().map_or(Ok(false), |segment| segment.read(line));
        read.inspect_err(|_| self.current = None)
    }
}

impl SegmentReader {
    /// A last line without a line break is being written, or was torn. Its call was never sent.
    fn read(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        let length = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', line)?;
        self.ends_unfinished = false;
        if !line.ends_with(b"\n") {
            if (length as u64) < MAX_LINE_BYTES {
                self.ends_unfinished = length > 0;
                // Seek back to read it afresh, because the writer truncates a line that it could
                // not finish.
                io::Seek::seek(&mut self.reader, io::SeekFrom::Current(-(length as i64)))?;
                return Ok(false);
            }
            self.reader.skip_until(b'\n')?;
            line.clear();
        }
        self.line += 1;
        Ok(true)
    }
}
