//! Keeps the servers that the gateway starts from reading its secrets.
//!
//! Landlock can only allow, so it is given everything else: each other entry of each folder that
//! leads to a private file.

mod paths;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use self::paths::OwnPaths;

/// Files and folders, each held open so that it stays private if it is renamed.
#[derive(Clone, Default)]
pub(crate) struct PrivateFiles(Vec<(PathBuf, Option<Arc<std::fs::File>>)>);

impl PrivateFiles {
    pub(crate) fn extend(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let open = |path| std::fs::File::open(path).ok().filter(|_| cfg!(target_os = "linux"));
        self.0.extend(paths.into_iter().map(|path| (path.clone(), open(path).map(Arc::new))));
    }

    /// Runs `start` where it, and every process that it starts, cannot read, replace or remove these files.
    pub(crate) fn run_sandboxed<T: Send>(
        &self,
        start: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        // A restriction lasts as long as its thread.
        let runtime = tokio::runtime::Handle::current();
        let restricted = || {
            let _context = runtime.enter();
            if !self.0.is_empty() && !self.restrict_this_thread()? {
                static WARNING: std::sync::Once = std::sync::Once::new();
                WARNING.call_once(|| {
                    tracing::warn!(
                        "this system has no Landlock, so a server that the gateway starts can read \
                         the gateway's secrets: run it as another user, or in a container"
                    );
                });
            }
            start()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, restricted)?;
            thread.join().unwrap_or_else(|_| {
                Err(io::Error::other("the process could not be started in its sandbox"))
            })
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn restrict_this_thread(&self) -> io::Result<bool> {
        Ok(false)
    }

    /// Applies Landlock to this thread. Returns false if the kernel does not support it.
    #[cfg(target_os = "linux")]
    fn restrict_this_thread(&self) -> io::Result<bool> {
        use landlock::{
            AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
        };
        use rustix::thread::CapabilitySet;

        // With these, root could read the gateway's memory and environment all the same.
        let mut sets = rustix::thread::capabilities(None)?;
        let dangerous_capabilities =
            CapabilitySet::SYS_ADMIN | CapabilitySet::PERFMON | CapabilitySet::SYS_RAWIO;
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            set.remove(dangerous_capabilities);
        }
        rustix::thread::set_capabilities(None, sets)?;
        // Without `Refer`, no file could be moved from one folder to another.
        // Whoever could replace the configuration, or move the data folder, could read them later.
        // Writing is left to `OwnPaths`, or no server could make a file beside the configuration.
        let file_access = AccessFs::ReadFile | AccessFs::Truncate;
        let access = file_access | AccessFs::RemoveFile | AccessFs::RemoveDir | AccessFs::Refer;
        let ruleset = Ruleset::default().handle_access(access).and_then(Ruleset::create);
        let mut ruleset = ruleset.map_err(io::Error::other)?;
        for path in self.allowed_paths() {
            let Ok(opened) = PathFd::new(&path) else { continue };
            let access = if path.is_dir() { access } else { file_access };
            ruleset =
                ruleset.add_rule(PathBeneath::new(opened, access)).map_err(io::Error::other)?;
        }
        Ok(ruleset.restrict_self().map_err(io::Error::other)?.ruleset != RulesetStatus::NotEnforced)
    }

    /// The paths to allow: every other entry of each folder that leads to a private file.
    #[cfg(target_os = "linux")]
    fn allowed_paths(&self) -> Vec<PathBuf> {
        use std::collections::BTreeSet;
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::MetadataExt;

        let current_path =
            |file: &std::fs::File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let names = self
            .0
            .iter()
            .flat_map(|(path, file)| [Some(path.clone()), file.as_deref().map(current_path)]);
        let private: Vec<PathBuf> = names.filter_map(|path| path?.canonicalize().ok()).collect();
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        let inodes: Vec<_> =
            private.iter().filter_map(|it| it.metadata().ok().map(identity)).collect();
        let folders: BTreeSet<_> =
            private.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        let is_public =
            |folder: &&&std::path::Path| !private.iter().any(|it| folder.starts_with(it));
        let entries =
            folders.iter().filter(is_public).flat_map(std::fs::read_dir).flatten().flatten();
        // A link needs no rule of its own, and one would apply to whatever it points to.
        let others = entries.filter(|entry| {
            let is_other = |found: std::fs::Metadata| {
                !found.is_symlink() && !inodes.contains(&identity(found))
            };
            !folders.contains(&*entry.path()) && entry.metadata().is_ok_and(is_other)
        });
        others.map(|entry| entry.path()).collect()
    }
}
