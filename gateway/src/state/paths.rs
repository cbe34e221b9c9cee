//! The paths below its `url` that an agent has declared in its card.

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, State};
use crate::config::Endpoint;
use crate::id::Time;
use crate::keys::Keys;

const MAX_PATHS: usize = 32;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Paths(Vec<String>);

fn paths_key(endpoint: &Endpoint, keys: &Keys) -> Key {
    Namespace::Paths.key(keys.digest([&*endpoint.agent, &endpoint.url.to_full_url()]))
}

impl State {
    pub(crate) fn declared_paths(
        &self,
        endpoint: &Endpoint,
        keys: &Keys,
        now: Time,
    ) -> Vec<String> {
        self.get::<Paths>(paths_key(endpoint, keys), now).cloned().unwrap_or_default().0
    }
}

impl Change {
    /// Adds the paths from an agent's card. Earlier paths stay, because a card may differ by caller
    /// or version.
    pub(crate) fn declare_paths(endpoint: &Endpoint, keys: &Keys, paths: Vec<String>) -> Self {
        Self::edit(
            paths_key(endpoint, keys),
            &endpoint.agent,
            move |known: &mut Option<Paths>, _| {
                let Paths(known) = known.get_or_insert_default();
                let mut new: Vec<_> =
                    paths.iter().filter(|p| !known.contains(p)).cloned().collect();
                new.dedup();
                known.splice(..0, new);
                known.truncate(MAX_PATHS);
            },
        )
    }
}
