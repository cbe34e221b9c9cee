//! Shares policies between replicas, so that each can check a chain against the policy it began
//! under.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Store, StoreError};
use crate::chain::Chain;
use crate::config::{Config, Name, PortablePolicy};
use crate::id::Time;
use crate::state::{Change, Key, Namespace};

pub(crate) const PUBLISH_INTERVAL: Duration = Duration::from_secs(60);

/// A policy that a replica has put in the shared store, and when it expires.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PublishedPolicy {
    policy: Arc<PortablePolicy>,
    pub(crate) until: Time,
}

fn policy_key(version: &str) -> Key {
    Namespace::Policy.key(u64::from_str_radix(version, 16).unwrap_or(0))
}

impl Store {
    /// Publishes the policy. It is kept until every chain that could begin before the next
    /// publication has ended.
    pub(crate) fn publish_policy(&self, config: &Arc<Config>) {
        let Self::Shared(store) = self else { return };
        store.cache_policy(config);
        let longest_chain = config.agents.values().map(|agent| agent.chain_ttl).max();
        let kept_for = longest_chain.unwrap_or_default() + 10 * PUBLISH_INTERVAL;
        let policy = Arc::clone(&config.portable);
        let publish = move |known: &mut Option<PublishedPolicy>, now: Time| {
            let until = known.as_ref().map_or(now, |known| known.until).max(now + kept_for);
            *known = Some(PublishedPolicy { policy: Arc::clone(&policy), until });
        };
        drop(self.submit(vec![Change::edit(
            policy_key(&config.version),
            &Name::default(),
            publish,
        )]));
    }

    /// Loads the published policy of each hop that was made under a version other than `current`.
    pub(crate) async fn fetch_policies(
        &self,
        chain: &Chain,
        current: &str,
    ) -> Result<(), StoreError> {
        let Self::Shared(store) = self else { return Ok(()) };
        for hop in chain.hops().filter(|hop| hop.version != current && hop.config.get().is_none()) {
            let key = policy_key(&hop.version);
            let found =
                self.read(|state, now| state.get::<PublishedPolicy>(key, now).cloned()).await?;
            let Some(PublishedPolicy { policy, .. }) = found else { continue };
            match tokio::task::spawn_blocking(move || policy.compile().ok()).await {
                Ok(Some(mut config)) => {
                    config.version.clone_from(&hop.version);
                    let config = Arc::new(config);
                    store.cache_policy(&config);
                    chain.link_policies(&[config]);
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
