//! Appends signed lines to the audit log, in batches.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use reachgate_core::id::Time;
use reachgate_core::keys::Signer;
use reachgate_core::private_file::{private_file_options, sync_folder};
use reachgate_core::record::{LateReply, OutcomeRecord, Record};

use super::durability::Durability;
use super::line::{self, Head, LogEntry, MAX_LINE_BYTES};
use crate::retention::Retention;

/// A batch of lines is written as soon as it is this long.
const FULL_BATCH_BYTES: usize = 64 << 10;
const TYPICAL_LINE_BYTES: usize = 1024;

/// The writer of the audit log. Lines are added under one lock and written under another, so that calls
/// need not wait for a write in order to join the next.
pub struct AuditLog {
    key: Signer,
    pub(super) folder: PathBuf,
    batch: Mutex<Batch>,
    /// Whoever needs both locks takes this one first.
    pub(super) tail: Mutex<Tail>,
    /// The number of the last line known to be synced to disk.
    durable: Arc<tokio::sync::Mutex<u64>>,
    pub(super) durability: Arc<Durability>,
    /// Set while the room that is left is for operators' actions, and not for calls.
    pub(super) is_disk_full: AtomicBool,
    pub(super) reserve_released: Mutex<Option<Instant>>,
}

/// The end of the log, where lines are written.
pub(super) struct Tail {
    /// The head after the last line that is in the file.
    head: Head,
    /// The last batch that was written, whose memory the next one uses again.
    spare: Batch,
    pub(super) segment: Segment,
    pub(super) retention: Retention,
}

/// Lines that wait to be written together, since a write costs far more than a line.
#[derive(Default)]
struct Batch {
    lines: Vec<u8>,
    /// The head after the last of these lines.
    head: Head,
    written: Arc<OnceLock<io::Result<()>>>,
}

/// A line that waits in a batch. Do not act on it until [`AuditLog::write`] has succeeded.
#[must_use]
pub struct QueuedLine {
    seq: u64,
    written: Arc<OnceLock<io::Result<()>>>,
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
        sync_folder(&folder)?;
        let log = Self {
            key,
            batch: Mutex::new(Batch { head: head.clone(), ..Batch::default() }),
            tail: Mutex::new(Tail { head, spare: Batch::default(), segment, retention }),
            durable: Arc::default(),
            durability: Durability::new(folder.clone()),
            is_disk_full: AtomicBool::new(false),
            reserve_released: Mutex::default(),
            folder,
        };
        let policy_version = policy_version.to_owned();
        log.append(&LogEntry::Start { time: Time::now().rfc3339(), policy_version })?;
        Ok(log)
    }

    pub fn queue_call(&self, record: &Record) -> QueuedLine {
        if record.operator.is_none() && self.is_disk_full.load(Ordering::Relaxed) {
            let failure = Err(io::Error::from(io::ErrorKind::StorageFull));
            return QueuedLine { seq: 0, written: Arc::new(failure.into()) };
        }
        self.queue(&LogEntry::Call(Cow::Borrowed(record)))
    }

    pub fn queue_outcome(&self, outcome: &OutcomeRecord) -> QueuedLine {
        self.queue(&LogEntry::Outcome(Cow::Borrowed(outcome)))
    }

    pub fn append_late_reply(&self, late_reply: &LateReply) -> io::Result<u64> {
        self.append(&LogEntry::Evidence(Cow::Borrowed(late_reply)))
    }

    pub fn record_reload(&self, policy_version: &str, retention: Retention) -> io::Result<()> {
        self.make_room();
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
        let (written, file) = {
            let tail = self.tail.lock();
            (tail.head.seq, Arc::clone(&tail.segment.file))
        };
        let durability = Arc::clone(&self.durability);
        tokio::task::spawn_blocking(move || {
            durability.sync_through(&file).map(|()| *durable = written)
        })
        .await?
    }

    /// Makes sure that the line is in the file. Returns its number, for [`AuditLog::make_durable`].
    pub fn write(&self, line: &QueuedLine) -> io::Result<u64> {
        if line.written.get().is_none() {
            let mut tail = self.tail.lock();
            if line.written.get().is_none() {
                self.write_batch(&mut tail);
            }
        }
        match line.written.get() {
            Some(Ok(())) => Ok(line.seq),
            Some(Err(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            None => Err(io::Error::other("the line was not written")),
        }
    }

    pub(super) fn append(&self, entry: &LogEntry<'_>) -> io::Result<u64> {
        self.write(&self.queue(entry))
    }

    fn queue(&self, entry: &LogEntry<'_>) -> QueuedLine {
        let mut json = Vec::with_capacity(TYPICAL_LINE_BYTES);
        // Writing to memory does not fail, and every key is text.
        let _ = serde_json::to_writer(&mut json, entry);
        let mut batch = self.batch.lock();
        let Batch { lines, head, written } = &mut *batch;
        head.append_signed(&self.key, &json, lines);
        let line = QueuedLine { seq: head.seq, written: Arc::clone(written) };
        if lines.len() >= FULL_BATCH_BYTES {
            drop(batch);
            let _ = self.write(&line);
        }
        line
    }

    /// Writes all of the batch or none of it. After a failure, the next line follows on from the
    /// file's last.
    fn write_batch(&self, tail: &mut Tail) {
        let mut taken = std::mem::take(&mut tail.spare);
        {
            let mut batch = self.batch.lock();
            taken.head.clone_from(&batch.head);
            std::mem::swap(&mut *batch, &mut taken);
        }
        let written = self.write_lines(tail, &taken.lines);
        match &written {
            Ok(()) => std::mem::swap(&mut tail.head, &mut taken.head),
            // The lines that were added meanwhile follow on from the lost ones.
            Err(error) => {
                let restart = Batch { head: tail.head.clone(), ..Batch::default() };
                let later = std::mem::replace(&mut *self.batch.lock(), restart);
                let _ = later.written.set(Err(io::Error::new(error.kind(), error.to_string())));
            }
        }
        let _ = taken.written.set(written);
        taken.lines.clear();
        tail.spare = Batch { written: Arc::default(), ..taken };
    }

    fn write_lines(&self, tail: &mut Tail, lines: &[u8]) -> io::Result<()> {
        self.durability.check_usable()?;
        if tail.segment.length >= tail.retention.rotate_size {
            self.rotate(tail)?;
        }
        let segment = &mut tail.segment;
        if let Err(error) = (&*segment.file).write_all(lines) {
            // A full disk may have taken part of a line.
            if segment.file.set_len(segment.length).is_err() {
                self.durability.fail(&error);
            }
            return Err(error);
        }
        segment.length += lines.len() as u64;
        Ok(())
    }

    pub(super) fn rotate(&self, tail: &mut Tail) -> io::Result<()> {
        let next = Segment::create(&self.folder, tail.segment.number + 1)?;
        self.durability.finish(std::mem::replace(&mut tail.segment, next).file);
        Ok(())
    }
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
