//! Landlock can only allow, so it is given everything else: each other entry of each folder that leads
//! to a protected file.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus,
};
use rustix::thread::CapabilitySet;

use super::ProtectedFiles;

/// Leaves the thread `allowed`, and those of the protected files that are readable. With `limits_writes`,
/// nothing new can be made in a folder that leads to one. Returns false if the kernel has no Landlock.
pub(super) fn restrict_this_thread(
    allowed: &[PathBuf],
    real_paths: &[(PathBuf, bool)],
    limits_writes: bool,
) -> io::Result<bool> {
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
    let access = if limits_writes {
        AccessFs::from_all(ABI::V3) & !(AccessFs::Execute | AccessFs::ReadDir)
    } else {
        AccessFs::ReadFile
            | AccessFs::Truncate
            | AccessFs::RemoveFile
            | AccessFs::RemoveDir
            | AccessFs::Refer
    };
    let file_access = access & AccessFs::from_file(ABI::V3);
    let others = allowed.iter().map(|path| {
        let access = if path.is_dir() { access } else { file_access };
        (path, access)
    });
    let is_private = |path: &Path| {
        real_paths.iter().any(|(it, is_readable)| !is_readable && path.starts_with(it))
    };
    let readable = real_paths.iter().filter(|(path, _)| !is_private(path));

    let ruleset = Ruleset::default().handle_access(access).and_then(Ruleset::create);
    let mut ruleset = ruleset.map_err(io::Error::other)?;
    for (path, access) in others.chain(readable.map(|(path, _)| (path, AccessFs::ReadFile.into())))
    {
        let Ok(opened) = PathFd::new(path) else { continue };
        ruleset = ruleset.add_rule(PathBeneath::new(opened, access)).map_err(io::Error::other)?;
    }
    Ok(ruleset.restrict_self().map_err(io::Error::other)?.ruleset != RulesetStatus::NotEnforced)
}

/// Every other entry of each folder that leads to a protected file.
pub(super) fn other_entries(
    files: &ProtectedFiles,
    real_paths: &[(PathBuf, bool)],
) -> Vec<PathBuf> {
    let protected = || real_paths.iter().map(|(path, _)| path);
    let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
    let inodes: Vec<_> = protected().filter_map(|it| it.metadata().ok().map(identity)).collect();
    let mut folders = BTreeSet::new();
    let written =
        files.0.iter().filter(|it| it.path.exists()).flat_map(|it| std::path::absolute(&it.path));
    for path in written.chain(protected().cloned()) {
        add_folders_leading_to(&path, &mut folders);
    }
    let is_public = |folder: &&PathBuf| !protected().any(|it| folder.starts_with(it));
    let entries = folders.iter().filter(is_public).flat_map(std::fs::read_dir).flatten().flatten();
    // A link needs no rule of its own, and one would apply to whatever it points to.
    let others = entries.filter(|entry| {
        let is_other =
            |found: std::fs::Metadata| !found.is_symlink() && !inodes.contains(&identity(found));
        !folders.contains(&entry.path()) && entry.metadata().is_ok_and(is_other)
    });
    others.map(|entry| entry.path()).collect()
}

/// The folders of the links on the way count too, or a link could be replaced. The path must exist, which
/// shows that its links form no loop.
fn add_folders_leading_to(path: &Path, folders: &mut BTreeSet<PathBuf>) {
    for step in path.ancestors() {
        let Some(Ok(folder)) = step.parent().map(Path::canonicalize) else { continue };
        folders.extend(folder.ancestors().map(Path::to_owned));
        if let Ok(target) = step.read_link() {
            add_folders_leading_to(&folder.join(target), folders);
        }
    }
}
