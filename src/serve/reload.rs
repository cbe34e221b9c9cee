//! Takes up a changed policy without a restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use reachgate_gateway::{Config, Gateway};

use crate::signals::Hangups;

/// Contents are compared, and not times, since editors and Kubernetes replace files in many ways.
/// A change counts once two looks agree: half of a file can be a valid and looser policy.
const LOOK_EVERY: Duration = Duration::from_millis(400);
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
            failure: None,
        };
        let config = watched.read()?;
        Ok((watched, config))
    }

    pub(super) async fn keep_current(mut self, gateway: Arc<Gateway>, mut hangups: Hangups) {
        let (mut seen, mut looks) = (self.loaded.clone(), 0_u32);
        loop {
            let is_asked = tokio::time::timeout(LOOK_EVERY, hangups.next()).await.is_ok();
            let previous = std::mem::replace(&mut seen, self.contents());
            looks = looks.wrapping_add(1);
            let is_changed = seen != self.loaded;
            let is_retry = self.failure.is_some() && looks % RETRY_AFTER_LOOKS == 0;
            if is_asked || (seen == previous && (is_changed || is_retry)) {
                // Compiling a large policy takes a while.
                tokio::task::block_in_place(|| self.reload(&gateway, is_asked || is_changed));
            }
        }
    }

    fn reload(&mut self, gateway: &Gateway, is_news: bool) {
        let reloaded = self.read().and_then(|config| match self.role {
            Role::InForce => {
                super::warn_of_surprises(&config);
                Ok(gateway.reload(Arc::new(config))?)
            }
            Role::Candidate => Ok(gateway.compare_with(Arc::new(config))?),
        });
        let failure = reloaded.err().map(|error| error.to_string());
        match &failure {
            None => tracing::info!("reloaded {}", self.path.display()),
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

    fn contents(&self) -> Contents {
        std::iter::once(&self.path)
            .chain(&self.others)
            .map(|path| std::fs::read(path).ok())
            .collect()
    }
}
