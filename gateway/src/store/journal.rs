//! Reads and writes `data_dir/state.jsonl`: a header, then cells as they change. The last line for
//! a key counts.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use reachgate_core::id::Time;
use reachgate_core::keys::{Digest, Keys};
use reachgate_core::private_file::{private_file_options, sync_folder};
use reachgate_core::state::{Cell, Change, Entry, Key, State};
use serde::{Deserialize, Serialize};

use super::FORMAT_VERSION;
use super::checkpoint::Checkpoint;

/// A journal is compacted once it is this much longer than twice its last compacted size.
const COMPACTION_SLACK_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    v: u32,
    /// The key's fingerprint. Under another key, lookups would silently miss every cell.
    key: Digest,
    /// How many times the journal has been rewritten.
    #[serde(default)]
    generation: u64,
}

/// One line of the journal: the new content of a cell.
#[derive(Serialize, Deserialize)]
pub(super) struct JournalLine {
    key: Key,
    /// `None` if the cell is gone.
    entry: Option<Entry>,
    /// For a window: its marks that expire before this are in earlier lines. For past contexts, any time
    /// but zero says that the line has only the new ones.
    #[serde(default)]
    from: Time,
}

impl JournalLine {
    pub(super) fn full(state: &mut State, key: Key) -> Self {
        Self { key, entry: state.entry(key).cloned(), from: Time(0) }
    }

    /// A line with only what has changed in the cell since it was last written.
    pub(super) fn delta(state: &mut State, key: Key) -> Self {
        let (entry, from) = state.take_delta(key).unzip();
        Self { key, entry, from: from.unwrap_or_default() }
    }

    fn replay(self, state: &mut State, now: Time) {
        let earlier = state.take(self.key).map(|entry| entry.cell);
        // A context of format 1 must keep its owner after its cell has expired.
        let remembered = self.entry.as_ref().and_then(|it| Change::after_eviction(self.key, it));
        state.apply(remembered.as_slice(), now);
        let Some(mut entry) = self.entry.filter(|entry| now < entry.expires) else { return };
        match (&mut entry.cell, earlier) {
            (Cell::Window(delta), Some(Cell::Window(earlier))) => {
                delta.prepend_earlier(*earlier, self.from, now)
            }
            (Cell::PastContexts(delta), Some(Cell::PastContexts(earlier)))
                if self.from > Time(0) =>
            {
                delta.prepend_earlier(*earlier)
            }
            _ => {}
        }
        state.set_entry(self.key, entry);
    }
}

/// The open journal file.
pub(super) struct Journal {
    path: PathBuf,
    header: Header,
    checkpoint: Checkpoint,
    /// The file, or `None` after a failure that leaves its content unknown.
    file: Option<File>,
    length: u64,
    compact_at: u64,
}

impl Journal {
    /// Reads the journal into `state`.
    pub(super) fn open(data_dir: &Path, keys: &Keys, state: &mut State) -> io::Result<Self> {
        let path = data_dir.join("state.jsonl");
        let header = Header { v: FORMAT_VERSION, key: keys.fingerprint(), generation: 0 };
        let checkpoint = Checkpoint::open(data_dir, Digest::from(0))?;
        let mut journal = Self {
            path,
            header,
            checkpoint,
            file: None,
            length: 0,
            compact_at: COMPACTION_SLACK_BYTES,
        };
        if journal.path.try_exists()? {
            let file = private_file_options().read(true).append(true).open(&journal.path)?;
            journal.replay(&file, state)?;
            // Anything after the last line break was torn by a crash, and no call relied on it.
            file.set_len(journal.length)?;
            file.sync_data()?;
            journal.file = Some(file);
        }
        // A gateway that kept no checkpoint still shows by its audit log that it has run here.
        let has_run_before = journal.checkpoint.is_first && data_dir.join("audit").exists();
        let is_lost = journal.checkpoint.is_ahead_of((journal.header.generation, journal.length))
            || (journal.file.is_none() && has_run_before);
        if is_lost {
            state.apply(&[journal.checkpoint.loss_change()], Time::now());
            journal.header.generation = journal.checkpoint.position.unwrap_or_default().0;
        }
        if is_lost || journal.file.is_none() {
            let is_persistent = |key: &Key| key.namespace.durability().is_journaled();
            let keys: Vec<Key> = state.keys().filter(is_persistent).collect();
            journal.rewrite(keys.into_iter().map(|key| JournalLine::full(state, key)))?;
        }
        journal.update_checkpoint();
        Ok(journal)
    }

    /// Updates the checkpoint. Everything written so far must already be synced.
    fn update_checkpoint(&mut self) {
        self.checkpoint.update((self.header.generation, self.length));
    }

    fn replay(&mut self, file: &File, state: &mut State) -> io::Result<()> {
        let (mut reader, mut line, now) = (BufReader::new(file), Vec::new(), Time::now());
        let refuse = |number: u64, cause: &str| {
            io::Error::other(format!(
                "{}:{number} {cause}. To start without it, move the file away, start the gateway, and run \
                 `reachgate state accept-loss`. That loses every rule's counts and all approvals",
                self.path.display()
            ))
        };
        for number in 1.. {
            line.clear();
            reader.read_until(b'\n', &mut line)?;
            if number == 1 {
                self.header = self.header.check(&line).map_err(|cause| refuse(number, &cause))?;
            } else if line.ends_with(b"\n") {
                let read = serde_json::from_slice::<JournalLine>(&line);
                read.map_err(|_| refuse(number, "is damaged"))?.replay(state, now);
            } else {
                // Compaction holds up writes, so a journal that is mostly live must not begin with one.
                let live = state.keys().count() as u64;
                self.compact_at += 2 * live * (self.length / number);
                break;
            }
            self.length += line.len() as u64;
        }
        Ok(())
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn needs_compaction(&self) -> bool {
        self.length > self.compact_at
    }

    pub(super) fn append(
        &mut self,
        lines: impl Iterator<Item = JournalLine>,
        syncs: bool,
    ) -> io::Result<()> {
        let file = self
            .file
            .take()
            .ok_or_else(|| io::Error::other("an earlier write to the journal failed"))?;
        if let Err(error) = write(&file, lines) {
            // A full disk may have taken part of a line.
            self.file = file.set_len(self.length).ok().map(|()| file);
            return Err(error);
        }
        // After a failed sync the kernel may have dropped the data and still report success.
        if syncs {
            file.sync_data()?;
        }
        self.length = file.metadata()?.len();
        self.file = Some(file);
        if syncs {
            self.update_checkpoint();
        }
        Ok(())
    }

    /// Replaces the file in one step, so that a crash leaves the old one or the new.
    pub(super) fn rewrite(&mut self, lines: impl Iterator<Item = JournalLine>) -> io::Result<()> {
        self.compact_at = self.length + COMPACTION_SLACK_BYTES;
        let header = Header { generation: self.header.generation + 1, ..self.header };
        let temp_path = self.path.with_extension("new");
        let _ = fs::remove_file(&temp_path);
        let file = private_file_options().create_new(true).append(true).open(&temp_path)?;
        let written = write(&file, std::iter::once(&header))
            .and_then(|()| write(&file, lines))
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(&temp_path, &self.path));
        written.inspect_err(|_| drop(fs::remove_file(&temp_path)))?;
        (self.file, self.header) = (None, header);
        if let Some(folder) = self.path.parent() {
            sync_folder(folder)?;
        }
        self.length = file.metadata()?.len();
        self.compact_at = 2 * self.length + COMPACTION_SLACK_BYTES;
        self.file = Some(file);
        self.update_checkpoint();
        Ok(())
    }
}

impl Header {
    fn check(&self, line: &[u8]) -> Result<Self, String> {
        let found: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
        match (found.get("v").and_then(|v| v.as_u64()), Self::deserialize(&found)) {
            (Some(v), _) if v != u64::from(FORMAT_VERSION) => {
                Err(format!("has format {v}: use a newer reachgate"))
            }
            (_, Ok(header)) if header.key != self.key => {
                Err("was written under another `key` file: restore that key file".to_owned())
            }
            (_, Ok(header)) if line.ends_with(b"\n") => Ok(header),
            _ => Err("is damaged".to_owned()),
        }
    }
}

fn write(file: &File, lines: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, file);
    for line in lines {
        serde_json::to_writer(&mut out, &line)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}
