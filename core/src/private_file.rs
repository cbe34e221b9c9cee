//! Files that only their owner can read.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

/// Options for a file that only its owner can read.
pub fn private_file_options() -> fs::OpenOptions {
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Writes a file that only its owner can read. It is renamed into place, so that a reader never
/// sees half of it.
pub fn write_private_file(path: &Path, text: &str) -> io::Result<()> {
    let temp_path = path.with_extension(format!("new{}", std::process::id()));
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    private_file_options()
        .create(true)
        .write(true)
        .truncate(true)
        .open(&temp_path)?
        .write_all(text.as_bytes())?;
    std::fs::rename(temp_path, path)
}

/// Makes a new file's name survive a loss of power.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { fs::File::open(folder)?.sync_all() } else { Ok(()) }
}
