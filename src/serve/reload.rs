//! Reloads a changed policy without a restart.

use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reachgate_core::policy::Policy;
use reachgate_core::yaml::Diagnostic;
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::settings::Deployment;

use super::writers::Writers;
use crate::signals::Hangups;

/// How often the files are read. Their contents are compared, not their times, because editors and
/// Kubernetes replace files in many ways. A change counts only once two polls agree and no program
/// is writing, because half of a file can be a valid but looser policy.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// How long a file that looks like a part of its previous version must stay unchanged before it is
/// loaded. A script may close a file between the parts that it writes.
const PARTIAL_WRITE_GRACE: Duration = Duration::from_secs(10);
/// The keys that restrict calls. A file that now has fewer of them may be only half written.
const RESTRICTIONS: &[&str] = &["kind", "forbid", "when", "cedar"];
/// A file that failed to load is retried after this many polls, in case what it lacked has
/// appeared.
const RETRY_AFTER_POLLS: u32 = 10;

/// The bytes of each watched file, or `None` for a file that cannot be read.
type Contents = Vec<Option<Vec<u8>>>;

/// What a watcher loads: the deployment in force, or a candidate policy.
pub(super) trait Reloadable: Sized {
    /// What a message calls it.
    const NAME: &str;

    fn load(path: &Path) -> Result<Self, Diagnostic>;

    /// The files that were read along with the configuration file itself.
    fn other_files(&self) -> Vec<PathBuf>;

    fn apply(self, gateway: &Gateway) -> io::Result<()>;
}

impl Reloadable for Deployment {
    const NAME: &str = "policy";

    fn load(path: &Path) -> Result<Self, Diagnostic> {
        Self::load(path)
    }

    fn other_files(&self) -> Vec<PathBuf> {
        self.other_files()
    }

    fn apply(self, gateway: &Gateway) -> io::Result<()> {
        super::warn_about_settings(&self);
        gateway.reload(Arc::new(self))
    }
}

/// A candidate sends no calls, so it needs no settings.
impl Reloadable for Policy {
    const NAME: &str = "candidate";

    fn load(path: &Path) -> Result<Self, Diagnostic> {
        Self::load(path)
    }

    fn other_files(&self) -> Vec<PathBuf> {
        self.cedar_files.clone()
    }

    fn apply(self, gateway: &Gateway) -> io::Result<()> {
        gateway.compare_with(Arc::new(self))
    }
}

/// Watches the files of one configuration, and reloads it when they change.
pub(super) struct ConfigWatcher<T> {
    loads: PhantomData<T>,
    path: PathBuf,
    other_files: Vec<PathBuf>,
    /// The files' contents at the last attempt to load them.
    loaded: Contents,
    /// The contents that the policy in force was loaded from.
    in_force: Contents,
    writers: Writers,
    /// Why the last reload failed, if it did.
    failure: Option<String>,
}

impl<T: Reloadable> ConfigWatcher<T> {
    /// Loads the configuration for the first time, waiting for any writer to finish.
    pub(super) fn load(path: &Path) -> Result<(Self, T), crate::Error> {
        let mut watcher = Self {
            loads: PhantomData,
            path: path.to_owned(),
            other_files: Vec::new(),
            loaded: Vec::new(),
            in_force: Vec::new(),
            writers: Writers::default(),
            failure: None,
        };
        // The other files are known only after a first read, so read until nothing changes.
        let started = Instant::now();
        loop {
            let config = watcher.read();
            match watcher.check_writers() {
                None if watcher.contents() == watcher.loaded => {
                    watcher.in_force.clone_from(&watcher.loaded);
                    return Ok((watcher, config?));
                }
                Some(cause) if started.elapsed() > PARTIAL_WRITE_GRACE => return Err(cause.into()),
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// Reloads the configuration whenever its files change or SIGHUP arrives. It never returns.
    pub(super) async fn watch(mut self, gateway: Arc<Gateway>, mut hangups: Hangups) {
        let (mut seen, mut seen_since, mut polls) = (self.loaded.clone(), Instant::now(), 0_u32);
        let (mut is_forced, mut last_reason) = (false, None);
        loop {
            is_forced |= tokio::time::timeout(POLL_INTERVAL, hangups.next()).await.is_ok();
            self.writers.watch(&self.paths());
            let previous = std::mem::replace(&mut seen, self.contents());
            if seen != previous {
                seen_since = Instant::now();
            }
            polls = polls.wrapping_add(1);
            let is_changed = seen != self.loaded;
            let is_retry = self.failure.is_some() && polls % RETRY_AFTER_POLLS == 0;
            if !is_forced && !(seen == previous && (is_changed || is_retry)) {
                continue;
            }
            let is_early = !is_forced && seen_since.elapsed() < PARTIAL_WRITE_GRACE;
            // Compiling a large policy takes a while.
            let reason = tokio::task::block_in_place(|| {
                self.check_writers()
                    .or_else(|| self.check_truncation(&seen).filter(|_| is_early))
                    .or_else(|| self.reload(&gateway, is_forced || is_changed, &seen))
            });
            if let Some(reason) = &reason
                && last_reason.as_ref() != Some(reason)
            {
                tracing::warn!("not loaded yet: {reason}");
            }
            is_forced &= reason.is_some();
            last_reason = reason;
        }
    }

    /// Returns a reason to wait if some program still has one of the files open for writing.
    fn check_writers(&mut self) -> Option<String> {
        let file = self.writers.unfinished(&self.paths())?;
        Some(format!("{} is still open for writing", file.display()))
    }

    /// Returns a reason to wait if a file has lost its end, a rule, a `forbid`, a condition or its
    /// Cedar files.
    fn check_truncation(&self, seen: &Contents) -> Option<String> {
        let count = |text: &[u8], word: &str| String::from_utf8_lossy(text).matches(word).count();
        let mut files = self.paths().into_iter().zip(&self.in_force).zip(seen);
        let ((file, _), _) = files.find(|((_, old), new)| {
            old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| {
                (old.starts_with(new) && old.trim_ascii_end() != new.trim_ascii_end())
                    || RESTRICTIONS.iter().any(|word| count(new, word) < count(old, word))
            })
        })?;
        Some(format!(
            "{} may be half written. It is loaded if it stays as it is for {} s, or on SIGHUP",
            file.display(),
            PARTIAL_WRITE_GRACE.as_secs()
        ))
    }

    /// Loads the files and applies them. Returns a reason to retry if they changed from `seen`
    /// meanwhile.
    fn reload(&mut self, gateway: &Gateway, always_log: bool, seen: &Contents) -> Option<String> {
        let config = self.read();
        let has_changed = self.loaded.first() != seen.first() || self.loaded != self.contents();
        let changed = || has_changed.then(|| "the files changed while they were read".to_owned());
        if let Some(reason) = self.check_writers().or_else(changed) {
            self.loaded.clone_from(&self.in_force);
            return Some(reason);
        }
        let reloaded = config.and_then(|config| Ok(config.apply(gateway)?));
        let failure = reloaded.err().map(|error| error.to_string());
        match &failure {
            None => {
                self.in_force.clone_from(&self.loaded);
                tracing::info!("reloaded {}", self.path.display());
            }
            Some(cause) if always_log || failure != self.failure => {
                tracing::error!("not reloaded, and the old {} stays: {cause}", T::NAME);
            }
            Some(_) => {}
        }
        self.failure = failure;
        None
    }

    fn read(&mut self) -> Result<T, crate::Error> {
        // Read the contents first, so that a change made during the load is noticed afterwards.
        self.loaded = self.contents();
        let config = T::load(&self.path)?;
        if config.other_files() != self.other_files {
            self.other_files = config.other_files();
            self.loaded.truncate(1);
            self.loaded.extend(self.other_files.iter().map(|path| std::fs::read(path).ok()));
        }
        Ok(config)
    }

    fn paths(&self) -> Vec<PathBuf> {
        std::iter::once(&self.path).chain(&self.other_files).cloned().collect()
    }

    fn contents(&self) -> Contents {
        self.paths().iter().map(|path| std::fs::read(path).ok()).collect()
    }
}
