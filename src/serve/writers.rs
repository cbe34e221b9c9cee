//! Detects whether some program is still writing a file. This works only on Linux.

use std::path::PathBuf;

#[cfg(not(target_os = "linux"))]
#[derive(Default)]
pub(super) struct Writers;

#[cfg(not(target_os = "linux"))]
impl Writers {
    pub(super) fn watch(&mut self, _files: &[PathBuf]) {}

    pub(super) fn unfinished(&mut self, _files: &[PathBuf]) -> Option<PathBuf> {
        None
    }
}

#[cfg(target_os = "linux")]
pub(super) use linux::Writers;

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashMap;
    use std::ffi::OsStr;
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::PermissionsExt;
    use std::time::{Duration, Instant};

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    use super::PathBuf;

    /// A file counts as closed this long after its last write, because inotify reports a change of
    /// a file's time as a write that no close follows.
    const WRITE_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

    /// Tracks which files are open for writing. inotify reports any user's writes once a file is
    /// watched. /proc shows earlier writers, among the processes that this user may inspect.
    pub(in crate::serve) struct Writers {
        inotify: Option<OwnedFd>,
        watched: HashMap<i32, PathBuf>,
        /// The time of the last write to each file that has not been closed since.
        open: HashMap<PathBuf, Instant>,
    }

    impl Default for Writers {
        fn default() -> Self {
            let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok();
            Self { inotify, watched: HashMap::new(), open: HashMap::new() }
        }
    }

    impl Writers {
        /// Processes the pending inotify events, and watches the files at their current paths.
        pub(in crate::serve) fn watch(&mut self, files: &[PathBuf]) {
            let Some(inotify) = &self.inotify else { return };
            let files: Vec<PathBuf> = files.iter().flat_map(|file| file.canonicalize()).collect();
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(inotify, &mut buffer);
            while let Ok(event) = events.next() {
                if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    self.open.clear();
                }
                let Some(mut path) = self.watched.get(&event.wd()).cloned() else { continue };
                path.extend(event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
                if event.events().contains(ReadFlags::MODIFY) {
                    if files.contains(&path) {
                        self.open.insert(path, Instant::now());
                    }
                } else {
                    self.open.remove(&path);
                }
            }
            // Watch the folder to see a file being replaced, and the file itself in case it is a
            // mount point.
            let flags = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
            for path in files.iter().flat_map(|file| file.ancestors().take(2)) {
                if let Ok(watch) = inotify::add_watch(inotify, path, flags) {
                    self.watched.insert(watch, path.to_owned());
                }
            }
        }

        /// Returns one of the files that is still being written, if any is.
        pub(in crate::serve) fn unfinished(&mut self, files: &[PathBuf]) -> Option<PathBuf> {
            self.watch(files);
            let files: Vec<PathBuf> = files.iter().flat_map(|file| file.canonicalize()).collect();
            self.open.retain(|_, written| written.elapsed() < WRITE_IDLE_TIMEOUT);
            let seen = files.iter().find(|file| self.open.contains_key(*file)).cloned();
            seen.or_else(|| open_for_writing(&files))
        }
    }

    fn open_for_writing(files: &[PathBuf]) -> Option<PathBuf> {
        let processes = std::fs::read_dir("/proc").ok()?.flatten();
        let descriptors =
            processes.flat_map(|process| std::fs::read_dir(process.path().join("fd")));
        descriptors.flatten().flatten().find_map(|descriptor| {
            let file =
                std::fs::read_link(descriptor.path()).ok().filter(|it| files.contains(it))?;
            // The link's own mode says how the file was opened.
            (descriptor.metadata().ok()?.permissions().mode() & 0o200 != 0).then_some(file)
        })
    }
}
