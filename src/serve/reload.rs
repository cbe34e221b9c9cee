//! Takes up a changed policy without a restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reachgate_gateway::{Config, Gateway};

use super::writers::Writers;
use crate::signals::Hangups;

/// Contents are compared, and not times, since editors and Kubernetes replace files in many ways.
/// A change counts once two looks agree and nobody is writing: half of a file can be a valid and
/// looser policy.
const LOOK_EVERY: Duration = Duration::from_millis(400);
/// A script may close a file between the parts that it writes. So a file that looks like a
/// part of the one before has to stay as it is for this long.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(10);
/// Each of these that a file has lost may be a restriction that has yet to be written.
const RESTRICTIONS: &[&str] = &["kind", "forbid", "when", "cedar"];
/// A bad file is tried again after this many looks, in case what it lacked has appeared.
const RETRY_AFTER_LOOKS: u32 = 10;

type Contents = Vec<Option<Vec<u8>>>;

#[derive(Clone, Copy)]
pub(super) enum Role {
    InForce,
    /// It sends nothing, so it needs no secret.
    Candidate,
}

/// A configuration, and the files that it was loaded from.
pub(super) struct Watched {
    role: Role,
    path: PathBuf,
    others: Vec<PathBuf>,
    loaded: Contents,
    /// What the policy in force was loaded from.
    in_force: Contents,
    writers: Writers,
    /// Why the files on disk are not the policy in force.
    failure: Option<String>,
}

impl Watched {
    pub(super) fn load(path: &Path, role: Role) -> Result<(Self, Config), crate::Error> {
        let mut watched = Self {
            role,
            path: path.to_owned(),
            others: Vec::new(),
            loaded: Vec::new(),
            in_force: Vec::new(),
            writers: Writers::default(),
            failure: None,
        };
        // Only a first reading tells which other files there are.
        let started = Instant::now();
        loop {
            let config = watched.read();
            match watched.unfinished() {
                None if watched.contents() == watched.loaded => {
                    watched.in_force.clone_from(&watched.loaded);
                    return Ok((watched, config?));
                }
                Some(cause) if started.elapsed() > WAIT_FOR_THE_REST => return Err(cause.into()),
                _ => std::thread::sleep(LOOK_EVERY),
            }
        }
    }

    pub(super) async fn keep_current(mut self, gateway: Arc<Gateway>, mut hangups: Hangups) {
        let (mut seen, mut seen_since, mut looks) = (self.loaded.clone(), Instant::now(), 0_u32);
        let (mut is_asked, mut last_reason) = (false, None);
        loop {
            is_asked |= tokio::time::timeout(LOOK_EVERY, hangups.next()).await.is_ok();
            self.writers.watch(&self.paths());
            let previous = std::mem::replace(&mut seen, self.contents());
            if seen != previous {
                seen_since = Instant::now();
            }
            looks = looks.wrapping_add(1);
            let is_changed = seen != self.loaded;
            let is_retry = self.failure.is_some() && looks % RETRY_AFTER_LOOKS == 0;
            if !is_asked && !(seen == previous && (is_changed || is_retry)) {
                continue;
            }
            let is_early = !is_asked && seen_since.elapsed() < WAIT_FOR_THE_REST;
            // Compiling a large policy takes a while.
            let reason = tokio::task::block_in_place(|| {
                self.unfinished()
                    .or_else(|| self.cut_short(&seen).filter(|_| is_early))
                    .or_else(|| self.reload(&gateway, is_asked || is_changed, &seen))
            });
            if let Some(reason) = reason.as_ref().filter(|_| reason != last_reason) {
                tracing::warn!("not loaded yet: {reason}");
            }
            is_asked &= reason.is_some();
            last_reason = reason;
        }
    }

    fn unfinished(&mut self) -> Option<String> {
        let file = self.writers.unfinished(&self.paths())?;
        Some(format!("{} is still open for writing", file.display()))
    }

    /// Says so if a file has lost its end, or a rule, a `forbid`, a condition or its Cedar files.
    fn cut_short(&self, seen: &Contents) -> Option<String> {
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
            WAIT_FOR_THE_REST.as_secs()
        ))
    }

    /// Returns why it has to be tried again, if the files were not `seen` all the while.
    fn reload(&mut self, gateway: &Gateway, is_news: bool, seen: &Contents) -> Option<String> {
        let config = self.read();
        let has_moved = self.loaded.first() != seen.first() || self.loaded != self.contents();
        let moved = || has_moved.then(|| "the files changed while they were read".to_owned());
        if let Some(reason) = self.unfinished().or_else(moved) {
            self.loaded.clone_from(&self.in_force);
            return Some(reason);
        }
        let reloaded = config.and_then(|config| match self.role {
            Role::InForce => {
                super::warn_of_surprises(&config);
                Ok(gateway.reload(Arc::new(config))?)
            }
            Role::Candidate => Ok(gateway.compare_with(Arc::new(config))?),
        });
        let failure = reloaded.err().map(|error| error.to_string());
        match &failure {
            None => {
                self.in_force.clone_from(&self.loaded);
                tracing::info!("reloaded {}", self.path.display());
            }
            Some(cause) if is_news || failure != self.failure => {
                let what = match self.role {
                    Role::InForce => "policy",
                    Role::Candidate => "candidate",
                };
                tracing::error!("not reloaded, and the old {what} stays: {cause}");
            }
            Some(_) => {}
        }
        self.failure = failure;
        None
    }

    fn read(&mut self) -> Result<Config, crate::Error> {
        // Taken first, so that a change made during the load is seen as one afterwards.
        self.loaded = self.contents();
        let config = match self.role {
            Role::InForce => Config::load(&self.path),
            Role::Candidate => Config::load_offline(&self.path),
        }?;
        if config.other_files() != self.others {
            self.others = config.other_files().to_vec();
            self.loaded.truncate(1);
            self.loaded.extend(self.others.iter().map(|path| std::fs::read(path).ok()));
        }
        Ok(config)
    }

    fn paths(&self) -> Vec<PathBuf> {
        std::iter::once(&self.path).chain(&self.others).cloned().collect()
    }

    fn contents(&self) -> Contents {
        self.paths().iter().map(|path| std::fs::read(path).ok()).collect()
    }
}
