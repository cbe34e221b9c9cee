//! `data_dir/sessions/`: a file for each open MCP session.
//!
//! `serve` and `fuzz` have different states and keys, and both use these files, so a session that
//! was opened under one goes on under the other. A file's name is a digest of the session's id and
//! of its owner. For a stdio server, its content is what a new process has to be told.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reachgate_core::fast_hash::FastSet;
use reachgate_core::private_file::private_file_options;
use reachgate_core::text::hex;
use sha2::{Digest, Sha256};

/// Many clients never end their sessions.
const IDLE_TTL: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_PER_CALLER: usize = 10_000;

/// The folder of session files.
pub(crate) struct Sessions {
    folder: PathBuf,
    /// The names of the files that were used since the last [`Sessions::prune`].
    used: Mutex<FastSet<String>>,
}

/// The sessions of one caller, and its end user, with one server.
#[derive(Clone, Copy)]
pub(crate) struct CallerSessions<'a> {
    all: &'a Sessions,
    agent: &'a str,
    caller: &'a str,
    user: &'a str,
}

impl Sessions {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, used: Mutex::default() }
    }

    pub(crate) fn for_caller<'a>(
        &'a self,
        agent: &'a str,
        caller: &'a str,
        user: Option<&'a str>,
    ) -> CallerSessions<'a> {
        CallerSessions { all: self, agent, caller, user: user.unwrap_or("") }
    }

    /// Removes the files that have gone unused for too long, and each caller's oldest past its limit.
    pub(crate) fn prune(&self) {
        let (used, now) = (std::mem::take(&mut *self.used.lock()), SystemTime::now());
        for name in used {
            let file = OpenOptions::new().append(true).open(self.folder.join(name));
            let _ = file.and_then(|file| file.set_modified(now));
        }
        let mut by_caller: HashMap<String, Vec<(Duration, PathBuf)>> = HashMap::new();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            if let (Some((caller, _)), Ok(modified)) = (name.split_once('-'), modified) {
                let age = now.duration_since(modified).unwrap_or_default();
                by_caller.entry(caller.to_owned()).or_default().push((age, entry.path()));
            }
        }
        for mut files in by_caller.into_values() {
            files.sort();
            for (newer, (age, path)) in files.into_iter().enumerate() {
                if newer >= MAX_PER_CALLER || age > IDLE_TTL {
                    let _ = fs::remove_file(path);
                }
            }
        }
    }
}

impl CallerSessions<'_> {
    /// Creates the session's file. An existing file keeps its content.
    pub(crate) fn add(self, id: &str) {
        self.write(id, private_file_options().create(true).append(true), &[]);
    }

    pub(crate) fn save(self, id: &str, content: &[u8]) {
        self.write(id, private_file_options().create(true).write(true).truncate(true), content);
    }

    pub(crate) fn load(self, id: &str) -> Option<Vec<u8>> {
        fs::read(self.path(id)).ok()
    }

    pub(crate) fn remove(self, id: &str) {
        let _ = fs::remove_file(self.path(id));
    }

    pub(crate) fn note_use(self, id: &str) {
        let name = self.name(id);
        self.all.used.lock().insert(name);
    }

    /// Writes the session's file. A failure is only logged, since the session works without its
    /// file until the gateway stops.
    fn write(self, id: &str, options: &OpenOptions, content: &[u8]) {
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.all.folder)?;
            options.open(self.path(id))?.write_all(content)
        };
        if let Err(error) = write() {
            tracing::warn!("a session with `{}` cannot be saved: {error}", self.agent);
        }
    }

    fn path(self, id: &str) -> PathBuf {
        self.all.folder.join(self.name(id))
    }

    fn name(self, id: &str) -> String {
        let digest = |parts: &[&str], length: usize| {
            let mut hasher = Sha256::new();
            for part in parts {
                hasher.update((part.len() as u64).to_be_bytes());
                hasher.update(part);
            }
            hex(hasher.finalize().get(..length).unwrap_or_default())
        };
        let session = digest(&[self.agent, self.caller, self.user, id], 16);
        format!("{}-{session}", digest(&[self.caller], 4))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_is_found_by_its_owner_alone_and_kept_while_it_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let sessions = Sessions::new(folder.path().join("sessions"));
        let own = sessions.for_caller("files", "app", Some("alice"));
        for id in ["used", "forgotten"] {
            own.save(id, b"hello");
            own.add(id);
            let file = OpenOptions::new().append(true).open(own.path(id)).unwrap();
            file.set_modified(SystemTime::now() - 2 * IDLE_TTL).unwrap();
        }
        assert_eq!(sessions.for_caller("files", "app", Some("bob")).load("used"), None);
        assert_eq!(sessions.for_caller("files", "other", Some("alice")).load("used"), None);
        own.note_use("used");
        sessions.prune();
        assert_eq!((own.load("used"), own.load("forgotten")), (Some(b"hello".to_vec()), None));
    }
}
