//! Dropping the oldest files of the log, in a way that leaves the rest verifiable.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Log;
use super::line::{self, Entry};
use super::writer::last_head;
use crate::id::Time;

const RESERVE: usize = 16 << 10;
const DAY: Duration = Duration::from_secs(24 * 3600);

impl Log {
    /// Blocks while it reads and removes files.
    pub(crate) fn apply_retention(&self) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let retention = tail.retention;
        // Whole files go, so none may span much of the time for which they are kept.
        let is_old =
            |keep_for: Duration| Time::now().since(tail.segment.begun) >= DAY.min(keep_for / 4);
        if tail.segment.length > 0 && retention.keep_for.is_some_and(is_old) {
            self.rotate(&mut tail)?;
        }
        let current = tail.segment.number;
        drop(tail);
        if retention.keep_for.is_none() && retention.keep_size.is_none() {
            return Ok(());
        }
        let files = line::segments(&self.folder)?
            .into_iter()
            .map(|(n, path)| Ok((n, path.metadata()?, path)));
        let files = files.collect::<io::Result<Vec<_>>>()?;
        let mut size: u64 = files.iter().map(|(_, file, _)| file.len()).sum();
        for (_, file, path) in files.iter().take_while(|(number, ..)| *number < current) {
            let age = file.modified()?.elapsed().unwrap_or_default();
            if retention.keep_size.is_none_or(|most| size <= most)
                && retention.keep_for.is_none_or(|most| age < most)
            {
                break;
            }
            self.prune(path)?;
            size -= file.len();
        }
        if self.reserve().metadata().map_or(true, |reserve| reserve.len() < RESERVE as u64) {
            // Not zeros, which some file systems store in no room at all.
            let _ = std::fs::write(self.reserve(), crate::keys::random::<RESERVE>()?);
        }
        Ok(())
    }

    /// Given up on a full disk, to make room for the line that lets an old file go.
    fn reserve(&self) -> PathBuf {
        self.folder.with_file_name("reserve")
    }

    /// The log says what is dropped before it is, so a missing file is never taken for this.
    fn prune(&self, path: &Path) -> io::Result<()> {
        if let Some(through) = last_head(path)? {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let entry = Entry::Prune { time: Time::now().rfc3339(), file, through };
            self.append(&entry).or_else(|error| {
                std::fs::remove_file(self.reserve()).map_or(Err(error), |()| self.append(&entry))
            })?;
            let current = Arc::clone(&self.tail.lock().segment.file);
            self.sync(&current)?;
        }
        std::fs::remove_file(path)
    }
}
