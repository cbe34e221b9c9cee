//! `data_dir/reserve`: disk space that is set aside, so that operators can still act on a full disk.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use reachgate_core::keys::random_bytes;
use reachgate_core::private_file::private_file_options;

use super::writer::AuditLog;

const FILE: &str = "reserve";
const RESERVE_BYTES: u64 = 512 << 10;
/// With less room than this, a disk counts as full.
const FULL_BELOW_BYTES: u64 = 32 << 10;
/// How long released space is left for the action that needed it.
const RELEASE_TIME: Duration = Duration::from_secs(1);

/// The room that is left on the folder's disk, where the system tells.
pub fn free_disk_bytes(folder: &Path) -> Option<u64> {
    #[cfg(unix)]
    return rustix::fs::statvfs(folder)
        .ok()
        .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    #[cfg(not(unix))]
    return folder.metadata().ok().and(None);
}

/// Frees half of the reserve if the disk is full, and returns whether it did. The other half is kept in
/// case another program takes the space first.
pub fn release_reserve_if_full(data_dir: &Path) -> bool {
    let halve = || {
        let file = private_file_options().write(true).open(data_dir.join(FILE))?;
        file.set_len(file.metadata()?.len() / 2)
    };
    free_disk_bytes(data_dir).is_some_and(|free| free < FULL_BELOW_BYTES) && halve().is_ok()
}

impl AuditLog {
    /// Makes sure that an operator's action can be stored. If that takes some of the reserve, calls are
    /// refused until it has been filled again.
    pub fn make_room(&self) {
        let mut released = self.reserve_released.lock();
        if self.folder.parent().is_some_and(release_reserve_if_full) {
            self.is_disk_full.store(true, Ordering::Relaxed);
            *released = Some(Instant::now());
        }
    }

    /// Brings the reserve to its size, or as near as the disk allows. This blocks on file I/O.
    pub fn fill_reserve(&self) {
        let fill = || -> io::Result<()> {
            let path = self.folder.with_file_name(FILE);
            let mut file = private_file_options().create(true).append(true).open(path)?;
            while file.metadata()?.len() < RESERVE_BYTES {
                // Random bytes, because some file systems store zeros without using any space.
                file.write_all(&random_bytes::<4096>()?)?;
            }
            Ok(())
        };
        let released = self.reserve_released.lock();
        if released.is_none_or(|time| time.elapsed() >= RELEASE_TIME) {
            let is_full = fill().is_err_and(|error| error.kind() == ErrorKind::StorageFull);
            self.is_disk_full.store(is_full, Ordering::Relaxed);
        }
    }
}
