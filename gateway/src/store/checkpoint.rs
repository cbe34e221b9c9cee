//! Keeps files beside the store, to notice when the store has lost changes.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use reachgate_core::keys::Digest;
use reachgate_core::private_file::private_file_options;
use reachgate_core::state::{Block, Change};

const BLOCKS_FILE: &str = "blocks.json";

/// How far a store has advanced, as a major and a minor number. It only grows, unless changes are
/// lost.
pub(super) type Position = (u64, u64);

/// The last position seen, kept in `data_dir/checkpoint`. The file is written after the store and
/// is never synced, so it may be behind the store, but is ahead only of a store that has lost
/// changes.
pub(super) struct Checkpoint {
    data_dir: PathBuf,
    file: File,
    store: String,
    /// Whether the file was missing or empty, as opposed to describing this store or another.
    pub(super) is_first: bool,
    pub(super) position: Option<Position>,
}

impl Checkpoint {
    /// Opens the file. `store` identifies the store, so that moving a gateway to a new one is not
    /// taken for a loss.
    pub(super) fn open(data_dir: &Path, store: Digest) -> io::Result<Self> {
        let (path, store) = (data_dir.join("checkpoint"), String::from(store));
        let file = private_file_options().create(true).truncate(false).write(true).open(&path)?;
        let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        let position = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [name, major, minor] if name == store => major.parse().ok().zip(minor.parse().ok()),
            _ => None,
        };
        Ok(Self { data_dir: data_dir.to_owned(), file, store, is_first: text.is_empty(), position })
    }

    pub(super) fn is_ahead_of(&self, found: Position) -> bool {
        self.position.is_some_and(|seen| seen > found)
    }

    pub(super) fn update(&mut self, position @ (major, minor): Position) {
        if self.position.replace(position) == Some(position) {
            return;
        }
        // Always of one length, so that one write replaces all of it.
        let line = format!("{} {major:020} {minor:020}\n", self.store);
        if let Err(error) = self.file.rewind().and_then(|()| self.file.write_all(line.as_bytes())) {
            tracing::warn!("cannot write the state's checkpoint: {error}");
        }
    }

    /// The change that marks the state as lost and restores the blocks from their copy.
    pub(super) fn loss_change(&self) -> Change {
        Change::record_loss(backed_up_blocks(&self.data_dir))
    }
}

pub(crate) fn backed_up_blocks(data_dir: &Path) -> Vec<Block> {
    let copy = fs::read(data_dir.join(BLOCKS_FILE)).unwrap_or_default();
    serde_json::from_slice(&copy).unwrap_or_default()
}

/// Keeps `data_dir/blocks.json` current, so that no loss of the store lifts a block.
pub(crate) fn back_up_blocks(data_dir: &Path, blocks: &[Block]) -> io::Result<()> {
    let (path, json) = (data_dir.join(BLOCKS_FILE), serde_json::to_vec(blocks)?);
    if fs::read(&path).unwrap_or_else(|_| b"[]".to_vec()) == json {
        return Ok(());
    }
    let mut temp_file = tempfile::NamedTempFile::new_in(data_dir)?;
    temp_file.write_all(&json)?;
    temp_file.as_file().sync_all()?;
    temp_file.persist(path).map(drop).map_err(|failure| failure.error)
}
