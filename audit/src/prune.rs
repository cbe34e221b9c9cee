//! Deletes the oldest files of the log, in a way that leaves the rest verifiable.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reachgate_core::id::Time;

use crate::line::{self, LogEntry};
use crate::writer::{AuditLog, last_head};

const DAY: Duration = Duration::from_secs(24 * 3600);

impl AuditLog {
    /// Deletes the files that are past the age or size limit. This blocks on file I/O.
    pub fn apply_retention(&self) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let retention = tail.retention;
        // Only whole files are deleted, so no file may span much of the retention period.
        let is_old = |keep_for: Duration| {
            Time::now().since(tail.segment.created_at) >= DAY.min(keep_for / 4)
        };
        let is_long = retention.keep_size.is_some() && tail.segment.length >= retention.rotate_size;
        if is_long || (tail.segment.length > 0 && retention.keep_for.is_some_and(is_old)) {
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
            if retention.keep_size.is_none_or(|limit| size <= limit)
                && retention.keep_for.is_none_or(|limit| age < limit)
            {
                break;
            }
            self.prune(path)?;
            size -= file.len();
        }
        Ok(())
    }

    /// Deletes a file after recording that in the log, so that pruning can be told from tampering.
    fn prune(&self, path: &Path) -> io::Result<()> {
        if let Some(through) = last_head(path)? {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let entry = LogEntry::Prune { time: Time::now().rfc3339(), file, through };
            self.make_room();
            self.append(&entry)?;
            let current = Arc::clone(&self.tail.lock().segment.file);
            self.durability.sync_through(&current)?;
        }
        std::fs::remove_file(path)
    }
}
