//! Mounts the protected files read-only, in a namespace of the server's own.
//!
//! Landlock can keep a server from writing into a file only by keeping it from making any file beside
//! that one, such as its log. A mount has no such effect, but needs a privilege.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fstatvfs, openat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

pub(super) struct ReadOnlyMounts {
    namespace: File,
    /// The root folder, as the server sees it.
    root: File,
}

impl ReadOnlyMounts {
    /// Moves this thread into a new namespace with these mounts.
    pub(super) fn enter<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<Self> {
        unshare(UnshareFlags::NEWNS)?;
        // The system's later mounts reach the server, and these do not reach the system.
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let mounts =
            Self { namespace: File::open("/proc/thread-self/ns/mnt")?, root: File::open("/")? };
        mounts.mount(paths)?;
        Ok(mounts)
    }

    /// Mounts what is writable. A mount ends when an editor puts a new file in the old one's place.
    pub(super) fn renew<'a>(
        &self,
        paths: impl Iterator<Item = &'a PathBuf> + Clone + Send,
    ) -> io::Result<()> {
        if paths.clone().all(|path| self.is_read_only(path)) {
            return Ok(());
        }
        super::on_new_thread(|| {
            unshare(UnshareFlags::FS)?;
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
            self.mount(paths)
        })
    }

    fn mount<'a>(&self, paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<()> {
        for path in paths.filter(|path| !self.is_read_only(path)) {
            mount_bind(path, path)?;
            let flags =
                MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount_remount(path, MountFlags::BIND | flags, "")?;
        }
        Ok(())
    }

    fn is_read_only(&self, path: &Path) -> bool {
        let path = path.strip_prefix("/").unwrap_or(path);
        let found = openat(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .and_then(fstatvfs);
        found.is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY))
    }
}

#[expect(deprecated, reason = "it is unsound only with the flag `FILES`")]
fn unshare(flags: UnshareFlags) -> io::Result<()> {
    Ok(rustix::thread::unshare(flags)?)
}
