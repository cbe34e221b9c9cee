//! Shares policies between replicas, so that each can check a chain against the policy it began
//! under.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Outage, Store};
use crate::chain::Chain;
use crate::config::{Config, Name, PortablePolicy};
use crate::id::Time;
use crate::state::{Change, Key, Shelf};

pub(crate) const PUBLISH_EVERY: Duration = Duration::from_secs(60);

/// A policy that a replica has put in the shared store, and when it expires.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Published {
    policy: Arc<PortablePolicy>,
    pub(crate) until: Time,
}

fn key_of(version: &str) -> Key {
    Shelf::Policy.key(u64::from_str_radix(version, 16).unwrap_or(0))
}

impl Store {
    /// Publishes the policy. It is kept until every chain that could begin before the next
    /// publication has ended.
    pub(crate) fn publish_policy(&self, config: &Arc<Config>) {
        let Self::Shared(store) = self else { return };
        store.remember_policy(config);
        let longest_chain = config.agents.values().map(|agent| agent.chain_ttl).max();
        let kept_for = longest_chain.unwrap_or_default() + 10 * PUBLISH_EVERY;
        let policy = Arc::clone(&config.portable);
        let publish = move |known: &mut Option<Published>, now: Time| {
            let until = known.as_ref().map_or(now, |known| known.until).max(now + kept_for);
            *known = Some(Published { policy: Arc::clone(&policy), until });
        };
        drop(self.post(vec![Change::edit(key_of(&config.version), &Name::default(), publish)]));
    }

    /// Loads the published policy of each hop that was made under a version other than `current`.
    pub(crate) async fn fetch_policies(&self, chain: &Chain, current: &str) -> Result<(), Outage> {
        let Self::Shared(store) = self else { return Ok(()) };
        for hop in chain.hops().filter(|hop| hop.version != current && hop.config.get().is_none()) {
            let key = key_of(&hop.version);
            let found = self.read(|state, now| state.get::<Published>(key, now).cloned()).await?;
            let Some(Published { policy, .. }) = found else { continue };
            match tokio::task::spawn_blocking(move || policy.compile().ok()).await {
                Ok(Some(mut config)) => {
                    config.version.clone_from(&hop.version);
                    let config = Arc::new(config);
                    store.remember_policy(&config);
                    chain.recall_policies(&[config]);
                }
                _ => tracing::error!(
                    "cannot load policy version {}, which another replica published",
                    hop.version
                ),
            }
        }
        Ok(())
    }
}
