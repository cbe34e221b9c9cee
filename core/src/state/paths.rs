//! The paths below its `url` that an agent has declared in its card.

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, State, StateOperation};
use crate::id::{Name, Time};
use crate::keys::Keys;
use crate::url::Url;

const MAX_PATHS: usize = 32;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Paths(Vec<String>);

impl Paths {
    pub(super) fn add(&mut self, paths: &[String]) {
        let mut new: Vec<_> = paths.iter().filter(|path| !self.0.contains(path)).cloned().collect();
        new.dedup();
        self.0.splice(..0, new);
        self.0.truncate(MAX_PATHS);
    }
}

fn paths_key(agent: &str, url: &Url, keys: &Keys) -> Key {
    Namespace::Paths.key(keys.digest([agent, &url.to_full_url()]))
}

impl State {
    pub fn declared_paths(&self, agent: &str, url: &Url, keys: &Keys, now: Time) -> Vec<String> {
        self.get::<Paths>(paths_key(agent, url, keys), now).cloned().unwrap_or_default().0
    }
}

impl Change {
    /// Adds the paths from an agent's card. Earlier paths stay, because a card may differ by caller
    /// or version.
    pub fn declare_paths(agent: &Name, url: &Url, keys: &Keys, paths: Vec<String>) -> Self {
        Self::charged(paths_key(agent, url, keys), agent, StateOperation::DeclarePaths(paths))
    }
}
