//! Keeps the policies that open chains began under, because a chain may do only what both those and
//! the current policy allow.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reachgate_core::chain::Chain;
use reachgate_core::id::Time;
use reachgate_core::policy::Policy;
use reachgate_core::state::{Change, Namespace};

use super::Engine;
use crate::store::StoreError;

/// How often the policy in force must be published again.
pub(crate) const PUBLISH_INTERVAL: Duration = Duration::from_secs(60);

/// How many policies are kept in memory. With Redis, any other is fetched again when a chain needs
/// it. Without Redis, such a chain is refused.
const MAX_RECENT_POLICIES: usize = 64;

/// The policies that chains may still need, each with the time until which it is kept. The most
/// recently published is last.
#[derive(Default)]
pub(super) struct RecentPolicies(Mutex<Vec<(Arc<Policy>, Time)>>);

impl RecentPolicies {
    fn add(&self, policy: &Arc<Policy>, kept_for: Duration) {
        let (mut policies, now) = (self.0.lock(), Time::now());
        let mut until = now + kept_for;
        if let Some(position) =
            policies.iter().position(|(known, _)| known.version == policy.version)
        {
            until = until.max(policies.remove(position).1);
        }
        policies.retain(|(_, until)| now < *until);
        if policies.len() >= MAX_RECENT_POLICIES {
            policies.remove(0);
        }
        policies.push((Arc::clone(policy), until));
    }

    fn find(&self, version: &str) -> Option<Arc<Policy>> {
        let policies = self.0.lock();
        policies
            .iter()
            .find(|(policy, _)| policy.has_version(version))
            .map(|(policy, _)| Arc::clone(policy))
    }
}

impl Engine {
    /// Keeps `policy`, here and for other replicas, until every chain that could begin before its
    /// next publication has ended.
    pub(crate) fn publish_policy(&self, policy: &Arc<Policy>) {
        let kept_for = policy.longest_chain_ttl() + 10 * PUBLISH_INTERVAL;
        self.policies.add(policy, kept_for);
        if self.store.is_shared() {
            drop(self.store.submit(vec![publication(policy, kept_for)]));
        }
    }

    /// Stores the policies that open chains began under, for the next run of a single gateway.
    pub(crate) fn save_policies(&self) {
        if self.store.peek(|state, _| state.entries_in(Namespace::Call).next().is_some())
            == Some(true)
        {
            let (policies, now) = (self.policies.0.lock().clone(), Time::now());
            let changes =
                policies.iter().map(|(policy, until)| publication(policy, until.since(now)));
            drop(self.store.submit(changes.collect()));
        }
    }

    /// The policies of those hops of `chain` that were not made under `current`. One that is no
    /// longer available is left out.
    pub(super) async fn earlier_policies(
        &self,
        chain: &Chain,
        current: &Policy,
    ) -> Result<Vec<Arc<Policy>>, StoreError> {
        let mut found = Vec::new();
        for hop in chain.hops() {
            if current.has_version(&hop.version) {
                continue;
            }
            match self.policies.find(&hop.version) {
                Some(policy) => found.push(policy),
                None => found.extend(Box::pin(self.fetch_policy(&hop.version)).await?),
            }
        }
        Ok(found)
    }

    /// Compiles a policy that another replica has published.
    async fn fetch_policy(&self, version: &str) -> Result<Option<Arc<Policy>>, StoreError> {
        let Some(portable) =
            self.store.read(|state, now| state.published_policy(version, now)).await?
        else {
            return Ok(None);
        };
        let compiling = tokio::task::spawn_blocking(move || Policy::from_portable(&portable).ok());
        let Ok(Some(mut policy)) = compiling.await else {
            tracing::error!(
                "cannot load policy version {version}, which another replica published"
            );
            return Ok(None);
        };
        version.clone_into(&mut policy.version);
        let policy = Arc::new(policy);
        self.policies.add(&policy, policy.longest_chain_ttl());
        Ok(Some(policy))
    }
}

fn publication(policy: &Policy, kept_for: Duration) -> Change {
    Change::publish_policy(&policy.version, Arc::clone(&policy.portable), kept_for)
}
