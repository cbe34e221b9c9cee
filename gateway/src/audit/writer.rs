//! Appending to the log.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::Mutex;

use super::line::{self, Entry, Head, LONGEST_LINE};
use super::{Record, Settlement};
use crate::id::Time;
use crate::keys::{private_file, sync_folder};

pub(crate) struct Log {
    key: hmac::Key,
    file: Arc<File>,
    tail: Mutex<Tail>,
    /// The number of the last line known to be on the disk itself.
    durable: Arc<tokio::sync::Mutex<u64>>,
    broken: Arc<Mutex<Option<String>>>,
}

struct Tail {
    head: Head,
    length: u64,
}

impl Log {
    /// Starts a new file, so that a line torn by a crash is never written after.
    pub(crate) fn open(data_dir: &Path, key: hmac::Key, policy_version: &str) -> io::Result<Self> {
        let folder = line::folder(data_dir);
        std::fs::create_dir_all(&folder)?;
        let segments = line::segments(&folder)?;
        let mut heads = segments.iter().rev().filter_map(|(_, path)| last_head(path).transpose());
        let head = heads.next().transpose()?.unwrap_or_default();
        let path = line::segment_path(&folder, segments.last().map_or(1, |(last, _)| last + 1));
        let log = Self {
            key,
            file: Arc::new(private_file().create_new(true).append(true).open(path)?),
            tail: Mutex::new(Tail { head, length: 0 }),
            durable: Arc::default(),
            broken: Arc::default(),
        };
        let policy_version = policy_version.to_owned();
        log.append(&Entry::Start { time: Time::now().rfc3339(), policy_version })?;
        sync_folder(&folder)?;
        sync_folder(data_dir)?;
        Ok(log)
    }

    /// Returns the line's number, for [`Log::make_durable`].
    pub(crate) fn record(&self, record: &Record) -> io::Result<u64> {
        self.append(&Entry::Call(Cow::Borrowed(record)))
    }

    pub(crate) fn settle(&self, settlement: &Settlement) -> io::Result<u64> {
        self.append(&Entry::Outcome(Cow::Borrowed(settlement)))
    }

    pub(crate) fn reload(&self, policy_version: &str) -> io::Result<u64> {
        self.append(&Entry::Reload {
            time: Time::now().rfc3339(),
            policy_version: policy_version.to_owned(),
        })
    }

    /// Waits until line `seq` would survive a loss of power. One sync serves all who are waiting.
    pub(crate) async fn make_durable(&self, seq: u64) -> io::Result<()> {
        let mut durable = Arc::clone(&self.durable).lock_owned().await;
        if *durable >= seq {
            return Ok(());
        }
        self.check_unbroken()?;
        let written = self.tail.lock().head.seq;
        let (file, broken) = (Arc::clone(&self.file), Arc::clone(&self.broken));
        tokio::task::spawn_blocking(move || {
            // After a failed sync the kernel may have dropped the data and still report success.
            file.sync_data().inspect_err(|error| *broken.lock() = Some(error.to_string()))?;
            *durable = written;
            Ok(())
        })
        .await?
    }

    fn append(&self, entry: &Entry<'_>) -> io::Result<u64> {
        let entry = serde_json::to_string(entry)?;
        let mut tail = self.tail.lock();
        self.check_unbroken()?;
        let (line, head) = tail.head.seal(&self.key, &entry);
        if let Err(error) = (&*self.file).write_all(line.as_bytes()) {
            // A full disk may have taken part of the line.
            if self.file.set_len(tail.length).is_err() {
                *self.broken.lock() = Some(error.to_string());
            }
            return Err(error);
        }
        tail.length += line.len() as u64;
        tail.head = head;
        Ok(tail.head.seq)
    }

    fn check_unbroken(&self) -> io::Result<()> {
        match &*self.broken.lock() {
            Some(cause) => Err(io::Error::other(format!("it failed earlier ({cause}); restart"))),
            None => Ok(()),
        }
    }
}

/// The head after the last whole line of a file, if it has one.
fn last_head(path: &Path) -> io::Result<Option<Head>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    file.seek(SeekFrom::Start(length.saturating_sub(2 * LONGEST_LINE)))?;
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
