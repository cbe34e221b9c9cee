//! Keeps the servers that the gateway starts from reading its secrets and from changing its files.

#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod mounts;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The files and folders that a server must not change.
#[derive(Clone, Default)]
pub(crate) struct ProtectedFiles(Vec<ProtectedFile>);

#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
struct ProtectedFile {
    path: PathBuf,
    /// Held open, so that the file stays protected if it is renamed.
    opened: Option<Arc<File>>,
    is_readable: bool,
}

/// The restrictions of one running server.
#[derive(Default)]
pub(crate) struct Sandbox {
    /// The files and folders that the server may use. Landlock fixes them when it starts.
    allowed: Vec<PathBuf>,
    #[cfg(target_os = "linux")]
    mounts: Option<mounts::ReadOnlyMounts>,
}

impl ProtectedFiles {
    pub(crate) fn add(&mut self, path: &Path, is_readable: bool) {
        let opened = File::open(path).ok().filter(|_| cfg!(target_os = "linux")).map(Arc::new);
        self.0.push(ProtectedFile { path: path.to_owned(), opened, is_readable });
    }

    /// Runs `start` so that every process that it starts is in the sandbox.
    pub(crate) fn run_sandboxed<T: Send>(
        &self,
        start: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<(T, Sandbox)> {
        let runtime = tokio::runtime::Handle::current();
        on_new_thread(|| {
            let _context = runtime.enter();
            let sandbox = self.restrict_this_thread()?.unwrap_or_else(|| {
                static WARNING: std::sync::Once = std::sync::Once::new();
                WARNING.call_once(|| {
                    tracing::warn!(
                        "this system has no Landlock, so a server that the gateway starts can read \
                         and change the gateway's files: run it as another user, or in a container"
                    );
                });
                Sandbox::default()
            });
            Ok((start()?, sandbox))
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn restrict_this_thread(&self) -> io::Result<Option<Sandbox>> {
        Ok(None)
    }

    /// Returns `None` if the kernel has no Landlock.
    #[cfg(target_os = "linux")]
    fn restrict_this_thread(&self) -> io::Result<Option<Sandbox>> {
        let paths = self.real_paths();
        let mounts = mounts::ReadOnlyMounts::enter(paths.iter().map(|(path, _)| path)).ok();
        let allowed = landlock::other_entries(self, &paths);
        let is_enforced = landlock::restrict_this_thread(&allowed, &paths, mounts.is_none())?;
        Ok(is_enforced.then_some(Sandbox { allowed, mounts }))
    }

    /// Where the files are now, without links, and whether each may be read.
    #[cfg(target_os = "linux")]
    fn real_paths(&self) -> Vec<(PathBuf, bool)> {
        use std::os::fd::AsRawFd;

        let by_handle = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let names = self.0.iter().flat_map(|file| {
            [Some(file.path.clone()), file.opened.as_deref().map(by_handle)]
                .map(|path| (path, file.is_readable))
        });
        names
            .filter_map(|(path, is_readable)| Some((path?.canonicalize().ok()?, is_readable)))
            .collect()
    }
}

impl Sandbox {
    /// Whether one of the files has since come to lie where the server is allowed to go.
    pub(crate) fn exposes(&self, files: &ProtectedFiles) -> bool {
        let mut paths = files.0.iter().filter_map(|file| file.path.canonicalize().ok());
        !self.allowed.is_empty()
            && paths.any(|path| self.allowed.iter().any(|allowed| path.starts_with(allowed)))
    }

    /// Protects the files that have been replaced or added since the server started.
    #[cfg_attr(
        not(target_os = "linux"),
        expect(unused_variables, reason = "only Linux has a sandbox")
    )]
    pub(crate) fn renew(&self, files: &ProtectedFiles) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Some(mounts) = &self.mounts {
            mounts.renew(files.real_paths().iter().map(|(path, _)| path))?;
        }
        Ok(())
    }
}

/// A restriction or a change of namespace lasts as long as its thread.
fn on_new_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the sandbox could not be set up")))
    })
}
