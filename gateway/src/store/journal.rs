//! `data_dir/state.jsonl`: a header, then cells as they change. The last line for a key counts.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::FORMAT;
use crate::id::Time;
use crate::keys::{Digest, Keys, private_file, sync_folder};
use crate::state::{Cell, Entry, Key, State};

/// A journal is written afresh once it is this much longer than twice what it last needed.
const SLACK: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    v: u32,
    /// Under another key, every cell would silently be out of reach.
    key: Digest,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Line {
    key: Key,
    /// `None` if the cell is gone.
    entry: Option<Entry>,
    /// For a window: its marks that expire before this are in earlier lines.
    #[serde(default)]
    from: Time,
}

impl Line {
    pub(super) fn whole(state: &mut State, key: Key) -> Self {
        Self { key, entry: state.entry(key).cloned(), from: Time(0) }
    }

    pub(super) fn news(state: &mut State, key: Key) -> Self {
        let (entry, from) = state.take_news(key).unzip();
        Self { key, entry, from: from.unwrap_or_default() }
    }

    fn replay(self, state: &mut State, now: Time) {
        let earlier = state.take(self.key).map(|entry| entry.cell);
        let Some(mut entry) = self.entry.filter(|entry| now < entry.expires) else { return };
        if let (Cell::Window(news), Some(Cell::Window(earlier))) = (&mut entry.cell, earlier) {
            news.follow(*earlier, self.from, now);
        }
        state.put(self.key, entry);
    }
}

pub(super) struct Journal {
    path: PathBuf,
    header: Header,
    /// `None` once it is not known what the file holds.
    file: Option<File>,
    length: u64,
    bloated_at: u64,
}

impl Journal {
    /// Reads the journal into `state`.
    pub(super) fn open(data_dir: &Path, keys: &Keys, state: &mut State) -> io::Result<Self> {
        let (path, header) =
            (data_dir.join("state.jsonl"), Header { v: FORMAT, key: keys.fingerprint() });
        let mut journal = Self { path, header, file: None, length: 0, bloated_at: SLACK };
        if !journal.path.try_exists()? {
            journal.rewrite(std::iter::empty())?;
            return Ok(journal);
        }
        let file = private_file().read(true).append(true).open(&journal.path)?;
        journal.replay(&file, state)?;
        // What follows the last line break was torn by a crash, and nothing was done on it.
        file.set_len(journal.length)?;
        journal.file = Some(file);
        Ok(journal)
    }

    fn replay(&mut self, file: &File, state: &mut State) -> io::Result<()> {
        let (mut reader, mut line, now) = (BufReader::new(file), Vec::new(), Time::now());
        let refuse = |number: u64, cause: &str| {
            io::Error::other(format!(
                "{}:{number} {cause}. Moving the file away forgets every rule's counts, \
                 and all approvals and blocks",
                self.path.display()
            ))
        };
        for number in 1.. {
            line.clear();
            reader.read_until(b'\n', &mut line)?;
            if number == 1 {
                self.header.check(&line).map_err(|cause| refuse(number, &cause))?;
            } else if line.ends_with(b"\n") {
                let read = serde_json::from_slice::<Line>(&line);
                read.map_err(|_| refuse(number, "is damaged"))?.replay(state, now);
            } else {
                break;
            }
            self.length += line.len() as u64;
        }
        Ok(())
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn is_bloated(&self) -> bool {
        self.length > self.bloated_at
    }

    pub(super) fn append(
        &mut self,
        lines: impl Iterator<Item = Line>,
        syncs: bool,
    ) -> io::Result<()> {
        let file = self.file.take().ok_or_else(|| io::Error::other("it failed earlier"))?;
        if let Err(error) = write(&file, lines) {
            // A full disk may have taken part of a line.
            self.file = file.set_len(self.length).ok().map(|()| file);
            return Err(error);
        }
        // After a failed sync the kernel may have dropped the data and still report success.
        syncs.then(|| file.sync_data()).transpose()?;
        self.length = file.metadata()?.len();
        self.file = Some(file);
        Ok(())
    }

    /// Replaces the file in one step, so that a crash leaves the old one or the new.
    pub(super) fn rewrite(&mut self, lines: impl Iterator<Item = Line>) -> io::Result<()> {
        self.bloated_at = self.length + SLACK;
        let draft = self.path.with_extension("new");
        let _ = fs::remove_file(&draft);
        let file = private_file().create_new(true).append(true).open(&draft)?;
        let written = write(&file, std::iter::once(&self.header))
            .and_then(|()| write(&file, lines))
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(&draft, &self.path));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.file = None;
        self.path.parent().map(sync_folder).transpose()?;
        self.length = file.metadata()?.len();
        self.bloated_at = 2 * self.length + SLACK;
        self.file = Some(file);
        Ok(())
    }
}

impl Header {
    fn check(&self, line: &[u8]) -> Result<(), String> {
        let found: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
        match (found.get("v").and_then(|v| v.as_u64()), Self::deserialize(&found)) {
            (Some(v), _) if v != u64::from(FORMAT) => {
                Err(format!("has format {v}: use a newer reachgate"))
            }
            (_, Ok(header)) if header.key != self.key => {
                Err("was written under another `key` file: put that one back".to_owned())
            }
            (_, Ok(_)) if line.ends_with(b"\n") => Ok(()),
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
