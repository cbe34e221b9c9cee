//! Syncs the log's files to disk in their order, without holding up those who write lines.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use reachgate_core::private_file::sync_folder;

pub(super) struct Durability {
    folder: PathBuf,
    /// The files that have been rotated out, and are not synced yet.
    finished: Mutex<Vec<Arc<File>>>,
    syncing: Mutex<()>,
    /// The error after which the log can no longer be trusted. Every later write fails.
    fatal_error: OnceLock<String>,
}

impl Durability {
    pub(super) fn new(folder: PathBuf) -> Arc<Self> {
        let (finished, syncing, fatal_error) = Default::default();
        Arc::new(Self { folder, finished, syncing, fatal_error })
    }

    /// Has a finished file synced at once, so that a loss of power leaves no gap before the next one.
    pub(super) fn finish(self: &Arc<Self>, file: Arc<File>) {
        self.finished.lock().push(file);
        let this = Arc::clone(self);
        // Without a thread, the next sync does it.
        let _ = std::thread::Builder::new().spawn(move || this.sync_finished());
    }

    /// Syncs `file` and every file before it.
    pub(super) fn sync_through(&self, file: &File) -> io::Result<()> {
        self.sync_finished()?;
        file.sync_data().inspect_err(|error| self.fail(error))
    }

    /// Breaks the log for good. After a failed sync, the kernel may have dropped the data and still
    /// report success next time.
    pub(super) fn fail(&self, error: &io::Error) {
        let _ = self.fatal_error.set(error.to_string());
    }

    pub(super) fn check_usable(&self) -> io::Result<()> {
        self.fatal_error.get().map_or(Ok(()), |cause| {
            Err(io::Error::other(format!("an earlier write failed ({cause}); restart the gateway")))
        })
    }

    fn sync_finished(&self) -> io::Result<()> {
        let _syncing = self.syncing.lock();
        let files = std::mem::take(&mut *self.finished.lock());
        if !files.is_empty() {
            let synced = files.iter().try_for_each(|file| file.sync_data());
            synced
                .and_then(|()| sync_folder(&self.folder))
                .inspect_err(|error| self.fail(error))?;
        }
        self.check_usable()
    }
}
