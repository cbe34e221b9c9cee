//! Appends signed lines to the audit log, in batches.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use reachgate_core::id::Time;
use reachgate_core::keys::Signer;
use reachgate_core::private_file::{private_file_options, sync_folder};
use reachgate_core::record::{LateReply, OutcomeRecord, Record};

use super::line::{self, Head, LogEntry, MAX_LINE_BYTES};
use crate::retention::Retention;

/// A batch of lines is written as soon as it is this long.
const FULL_BATCH_BYTES: usize = 64 << 10;

/// The writer of the audit log.
pub struct AuditLog {
    key: Signer,
    pub(super) folder: PathBuf,
    pub(super) tail: Mutex<Tail>,
    /// The number of the last line known to be synced to disk.
    durable: Arc<tokio::sync::Mutex<u64>>,
    /// The error after which the file can no longer be trusted. Every later write fails.
    fatal_error: Arc<Mutex<Option<String>>>,
}

/// The end of the log, where lines are added.
pub(super) struct Tail {
    /// The head after the last line that is in the file.
    head: Head,
    batch: Batch,
    pub(super) segment: Segment,
    pub(super) retention: Retention,
}

/// Lines that wait to be written together, since a write costs far more than a line.
#[derive(Default)]
struct Batch {
    lines: Vec<u8>,
    /// The head after the last of these lines.
    head: Head,
    written: Arc<OnceLock<Result<(), String>>>,
}

/// A line that waits in a batch. Do not act on it until [`AuditLog::write`] has succeeded.
#[must_use]
pub struct QueuedLine {
    seq: u64,
    written: Arc<OnceLock<Result<(), String>>>,
}

impl QueuedLine {
    /// Lets the other calls that are ready add their lines first.
    pub async fn yield_for_batch(&self) {
        if self.written.get().is_none() {
            tokio::task::yield_now().await;
        }
    }
}

/// The file that is being written.
pub(super) struct Segment {
    pub(super) number: u64,
    pub(super) file: Arc<File>,
    pub(super) length: u64,
    pub(super) created_at: Time,
}

impl Segment {
    fn create(folder: &Path, number: u64) -> io::Result<Self> {
        let path = line::segment_path(folder, number);
        let file = private_file_options().create_new(true).append(true).open(&path)?;
        sync_folder(folder).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        Ok(Self { number, file: Arc::new(file), length: 0, created_at: Time::now() })
    }
}

impl AuditLog {
    /// Opens the log in a new file, so that nothing is ever appended to a line torn by a crash.
    pub fn open(
        data_dir: &Path,
        key: Signer,
        policy_version: &str,
        retention: Retention,
    ) -> io::Result<Self> {
        let folder = line::folder(data_dir);
        std::fs::create_dir_all(&folder)?;
        sync_folder(data_dir)?;
        let segments = line::segments(&folder)?;
        let mut heads = segments.iter().rev().filter_map(|(_, path)| last_head(path).transpose());
        let head: Head = heads.next().transpose()?.unwrap_or_default();
        let segment = Segment::create(&folder, segments.last().map_or(1, |(last, _)| last + 1))?;
        let tail = Mutex::new(Tail {
            batch: Batch { head: head.clone(), ..Batch::default() },
            head,
            segment,
            retention,
        });
        let log = Self { key, folder, tail, durable: Arc::default(), fatal_error: Arc::default() };
        let policy_version = policy_version.to_owned();
        log.append(&LogEntry::Start { time: Time::now().rfc3339(), policy_version })?;
        Ok(log)
    }

    pub fn queue_call(&self, record: &Record) -> QueuedLine {
        self.queue(&LogEntry::Call(Cow::Borrowed(record)))
    }

    pub fn queue_outcome(&self, outcome: &OutcomeRecord) -> QueuedLine {
        self.queue(&LogEntry::Outcome(Cow::Borrowed(outcome)))
    }

    pub fn append_late_reply(&self, late_reply: &LateReply) -> io::Result<u64> {
        self.append(&LogEntry::Evidence(Cow::Borrowed(late_reply)))
    }

    pub fn record_reload(&self, policy_version: &str, retention: Retention) -> io::Result<()> {
        self.append(&LogEntry::Reload {
            time: Time::now().rfc3339(),
            policy_version: policy_version.to_owned(),
        })?;
        self.tail.lock().retention = retention;
        Ok(())
    }

    /// Waits until line `seq` would survive a loss of power. One sync serves all who are waiting.
    pub async fn make_durable(&self, seq: u64) -> io::Result<()> {
        let mut durable = Arc::clone(&self.durable).lock_owned().await;
        if *durable >= seq {
            return Ok(());
        }
        self.check_usable()?;
        let (written, file) = {
            let tail = self.tail.lock();
            (tail.head.seq, Arc::clone(&tail.segment.file))
        };
        let fatal_error = Arc::clone(&self.fatal_error);
        tokio::task::spawn_blocking(move || sync(&file, &fatal_error).map(|()| *durable = written))
            .await?
    }

    /// Makes sure that the line is in the file. Returns its number, for [`AuditLog::make_durable`].
    pub fn write(&self, line: &QueuedLine) -> io::Result<u64> {
        if line.written.get().is_none() {
            self.write_batch(&mut self.tail.lock());
        }
        match line.written.get() {
            Some(Ok(())) => Ok(line.seq),
            failure => {
                Err(io::Error::other(failure.and_then(|it| it.clone().err()).unwrap_or_default()))
            }
        }
    }

    pub(super) fn append(&self, entry: &LogEntry<'_>) -> io::Result<u64> {
        self.write(&self.queue(entry))
    }

    fn queue(&self, entry: &LogEntry<'_>) -> QueuedLine {
        let mut tail = self.tail.lock();
        let Batch { lines, head, written } = &mut tail.batch;
        head.append_signed(&self.key, entry, lines);
        let line = QueuedLine { seq: head.seq, written: Arc::clone(written) };
        if lines.len() >= FULL_BATCH_BYTES {
            self.write_batch(&mut tail);
        }
        line
    }

    /// Writes all of the batch or none of it. After a failure, the next line follows on from the
    /// file's last.
    fn write_batch(&self, tail: &mut Tail) {
        if tail.batch.lines.is_empty() {
            return;
        }
        let written = self.write_lines(tail);
        match written {
            Ok(()) => tail.head.clone_from(&tail.batch.head),
            Err(_) => tail.batch.head.clone_from(&tail.head),
        }
        tail.batch.lines.clear();
        let _ = std::mem::take(&mut tail.batch.written).set(written.map_err(|e| e.to_string()));
    }

    fn write_lines(&self, tail: &mut Tail) -> io::Result<()> {
        self.check_usable()?;
        if tail.segment.length >= tail.retention.rotate_size {
            self.rotate(tail)?;
        }
        let Tail { segment, batch, .. } = tail;
        if let Err(error) = (&*segment.file).write_all(&batch.lines) {
            // A full disk may have taken part of a line.
            if segment.file.set_len(segment.length).is_err() {
                *self.fatal_error.lock() = Some(error.to_string());
            }
            return Err(error);
        }
        segment.length += batch.lines.len() as u64;
        Ok(())
    }

    /// The old file is synced first, so that no loss of power can leave a gap before the new one.
    pub(super) fn rotate(&self, tail: &mut Tail) -> io::Result<()> {
        self.sync(&tail.segment.file)?;
        tail.segment = Segment::create(&self.folder, tail.segment.number + 1)?;
        Ok(())
    }

    pub(super) fn sync(&self, file: &File) -> io::Result<()> {
        sync(file, &self.fatal_error)
    }

    fn check_usable(&self) -> io::Result<()> {
        match &*self.fatal_error.lock() {
            Some(cause) => Err(io::Error::other(format!(
                "an earlier write failed ({cause}); restart the gateway"
            ))),
            None => Ok(()),
        }
    }
}

/// Syncs the file. A failure breaks the log for good, because the kernel may have dropped the data
/// and still report success next time.
fn sync(file: &File, fatal_error: &Mutex<Option<String>>) -> io::Result<()> {
    file.sync_data().inspect_err(|error| *fatal_error.lock() = Some(error.to_string()))
}

/// The head after the last whole line of a file, if it has one.
pub(super) fn last_head(path: &Path) -> io::Result<Option<Head>> {
    let mut file = File::open(path)?;
    // A killed gateway may have left unsynced lines. They must reach the disk before any that
    // follow them.
    let _ = file.sync_data();
    let length = file.metadata()?.len();
    file.seek(SeekFrom::Start(length.saturating_sub(2 * MAX_LINE_BYTES)))?;
    let mut end = Vec::new();
    file.read_to_end(&mut end)?;
    // What follows the last line break is empty, or torn.
    let Some(line) = end.rsplit(|byte| *byte == b'\n').nth(1) else { return Ok(None) };
    serde_json::from_slice(line).map(Some).map_err(|_| {
        io::Error::other(format!(
            "the last line of {} is not an audit record; move the file away to keep it as evidence",
            path.display()
        ))
    })
}
