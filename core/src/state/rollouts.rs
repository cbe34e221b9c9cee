//! The stored state of canaries: the stage of each, and the version that each task is pinned to.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, Pool, State, StateOperation};
use crate::id::{Name, Time};
use crate::keys::Keys;
use crate::url::Url;

const PIN_IDLE_TTL: Duration = Duration::from_secs(30 * 24 * 3600);

/// Which calls a canary receives.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Running,
    /// The canary keeps its tasks, and gets no new ones.
    Paused,
    /// The canary gets no calls.
    RolledBack,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Running, Self::Paused, Self::RolledBack];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::RolledBack => "rolled_back",
        }
    }
}

/// The state of an agent's canary. Replicas share it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Rollout {
    /// The canary's address. A canary at another address starts with fresh state.
    pub url: String,
    pub stage: Stage,
    /// Counts the resumptions, each of which begins a new sample.
    pub round: u64,
    pub time: Option<String>,
    pub by: Option<Name>,
    pub reason: Option<String>,
}

/// Keeps a task, or a handle that the canary gave out, on the same variant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pin {
    pub on_canary: bool,
    pub until: Time,
}

impl Rollout {
    pub fn key(agent: &str, keys: &Keys) -> Key {
        Namespace::Rollout.key(keys.digest([agent]))
    }
}

impl State {
    /// The state of the agent's canary at `url`.
    pub fn rollout(&self, agent: &str, url: &Url, keys: &Keys, now: Time) -> Rollout {
        let url = url.to_full_url();
        let known =
            self.get::<Rollout>(Rollout::key(agent, keys), now).filter(|known| known.url == url);
        known.cloned().unwrap_or(Rollout { url, ..Rollout::default() })
    }

    pub(super) fn pin(
        &mut self,
        key: Key,
        origin: &Name,
        on_canary: bool,
        quota: usize,
        now: Time,
    ) {
        self.edit(key, origin, now, |pin| {
            *pin = Some(Pin { on_canary, until: now + PIN_IDLE_TTL })
        });
        self.evict_to_quota(Pool::Variants, origin, quota, now);
    }
}

impl Change {
    /// Sets or renews a pin. `quota` is how many pins `origin` may have.
    pub fn pin(key: Key, origin: &Name, on_canary: bool, quota: usize) -> Self {
        Self::charged(key, origin, StateOperation::Pin { on_canary, quota })
    }
}
