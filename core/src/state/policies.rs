//! The policies that replicas publish for each other, so that each can check a chain against the
//! policy that it began under.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Change, Key, Namespace, State, StateOperation};
use crate::id::{Name, Time};

/// A policy with its variables filled in, and without any credential or address.
#[derive(Clone, Serialize, Deserialize)]
pub struct PortablePolicy {
    pub(crate) document: Value,
    /// The text of each Cedar file.
    pub(crate) cedar: Vec<String>,
}

/// A policy that a replica has put in the shared store, and when it expires.
#[derive(Clone, Serialize, Deserialize)]
pub struct PublishedPolicy {
    policy: Arc<PortablePolicy>,
    pub(super) until: Time,
}

fn policy_key(version: &str) -> Key {
    Namespace::Policy.key(u64::from_str_radix(version, 16).unwrap_or(0))
}

impl State {
    pub fn published_policy(&self, version: &str, now: Time) -> Option<Arc<PortablePolicy>> {
        self.get::<PublishedPolicy>(policy_key(version), now).map(|known| Arc::clone(&known.policy))
    }

    pub(super) fn publish_policy(
        &mut self,
        key: Key,
        policy: &Arc<PortablePolicy>,
        until: Time,
        now: Time,
    ) {
        self.edit(key, &Name::default(), now, |known: &mut Option<PublishedPolicy>| {
            let until = known.as_ref().map_or(until, |known| known.until.max(until));
            *known = Some(PublishedPolicy { policy: Arc::clone(policy), until });
        });
    }
}

impl Change {
    /// Keeps the policy in the state for at least `kept_for`.
    pub fn publish_policy(version: &str, policy: Arc<PortablePolicy>, kept_for: Duration) -> Self {
        Self::new(policy_key(version), StateOperation::PublishPolicy(policy, kept_for))
    }
}
