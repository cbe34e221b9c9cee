//! Reads the audit logs of one or more gateways as a single log.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;

use reachgate_audit::Reader;
use reachgate_core::record::Record;

/// The audit logs in one or more data folders.
pub(crate) struct MergedLog {
    folders: Vec<PathBuf>,
    /// Whether any read so far has met a damaged line.
    pub(crate) is_damaged: bool,
}

/// Iterates over every readable record in time order. It reports a damaged line and continues.
pub(crate) struct Records<'a> {
    reader: Reader,
    is_damaged: &'a mut bool,
    warns: bool,
}

impl MergedLog {
    pub(crate) fn new(mut folders: Vec<PathBuf>) -> Self {
        let mut seen = HashSet::new();
        folders
            .retain(|folder| seen.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone())));
        Self { folders, is_damaged: false }
    }

    pub(crate) fn records_since(&mut self, since: Option<String>) -> io::Result<Records<'_>> {
        self.open(|reader| reader.since(since))
    }

    pub(crate) fn records(&mut self) -> io::Result<Records<'_>> {
        self.open(|reader| reader)
    }

    /// Like [`Self::records`], but the iterator resumes after `None` once a gateway has written
    /// more.
    pub(crate) fn follow(&mut self) -> io::Result<Records<'_>> {
        self.open(Reader::following)
    }

    fn open(&mut self, prepare: impl FnOnce(Reader) -> Reader) -> io::Result<Records<'_>> {
        let folders: Vec<_> = self.folders.iter().map(PathBuf::as_path).collect();
        let reader = prepare(Reader::open_all(&folders)?);
        Ok(Records { reader, warns: !self.is_damaged, is_damaged: &mut self.is_damaged })
    }
}

impl Iterator for Records<'_> {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        let mut report = |error: &io::Error| {
            *self.is_damaged = true;
            if self.warns {
                eprintln!("warning: {error}");
            }
        };
        self.reader.find_map(|record| record.inspect_err(&mut report).ok())
    }
}
