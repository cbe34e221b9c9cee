//! `running.jsonl`: what a gateway that stops cleanly leaves for the next one to start in its folder.
//!
//! The file is deleted as it is read. After a later crash it would be out of date.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use reachgate_core::id::Time;
use reachgate_core::keys::Keys;
use reachgate_core::private_file::{private_file_options, sync_folder};
use reachgate_core::state::{Durability, Entry, Key, State};

const FILE: &str = "running.jsonl";

/// Saves and restores the cells that the journal does not keep. Each line is encrypted.
pub(super) struct Handover {
    pub(super) data_dir: PathBuf,
    pub(super) keys: Arc<Keys>,
}

impl Handover {
    pub(super) fn save(&self, state: &State) -> io::Result<()> {
        let mut saved = state
            .keys()
            .filter(|key| key.namespace.durability() == Durability::UntilCrash)
            .peekable();
        if saved.peek().is_none() {
            return Ok(());
        }
        let temporary = self.data_dir.join(FILE).with_extension("new");
        let written = self
            .write(state, saved, &temporary)
            .and_then(|()| std::fs::rename(&temporary, self.data_dir.join(FILE)));
        written.inspect_err(|_| drop(std::fs::remove_file(&temporary)))
    }

    fn write(
        &self,
        state: &State,
        saved: impl Iterator<Item = Key>,
        path: &Path,
    ) -> io::Result<()> {
        let mut file = BufWriter::new(
            private_file_options().create(true).write(true).truncate(true).open(path)?,
        );
        for key in saved {
            let json = serde_json::to_string(&(key, state.entry(key)))?;
            writeln!(file, "\"{}\"", self.keys.seal(FILE, &json).unwrap_or_default())?;
        }
        file.into_inner()?.sync_data()
    }

    /// A line that cannot be read is left out, as it would be after a crash.
    pub(super) fn restore(&self, state: &mut State) -> io::Result<()> {
        let path = self.data_dir.join(FILE);
        if !path.try_exists()? {
            return Ok(());
        }
        for line in BufReader::new(File::open(&path)?).lines().map_while(Result::ok) {
            let json = self.keys.unseal(FILE, line.trim_matches('"')).unwrap_or_default();
            if let Ok((key, entry)) = serde_json::from_str::<(Key, Entry)>(&json) {
                state.set_entry(key, entry);
            }
        }
        state.adopt_open_calls(Time::now());
        state.adopt_task_values(Time::now());
        std::fs::remove_file(&path)?;
        sync_folder(Path::new(&self.data_dir))
    }
}
