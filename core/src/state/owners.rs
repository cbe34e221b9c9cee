//! Records the owner of each task, context and session.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls::AttachedCalls;
use super::{Change, ContextHistory, Key, Namespace, Pool, State, StateOperation};
use crate::call::HandleKind;
use crate::id::{Name, Time};
use crate::keys::{Digest, Keys};

/// How long an unused handle keeps its owner. This is long, because handles never expire at the
/// upstream. An origin that is over its quota loses its least recently used handle.
const IDLE_TTL: Duration = Duration::from_secs(366 * 24 * 3600);

/// The owner of one handle.
#[derive(Clone, Serialize, Deserialize)]
pub struct Owner {
    /// A digest of the callers and the subject.
    pub identity: Digest,
    /// The gateway's task in which the handle first appeared.
    pub task: Name,
    pub since: Time,
    pub(super) until: Time,
    /// False for entries from state format 1. Any of those may be a context that is not yet in
    /// `PastContexts`, so it is added there on eviction.
    #[serde(default)]
    can_be_forgotten: bool,
}

impl Owner {
    pub fn new(identity: Digest, task: Name, since: Time) -> Self {
        Self { identity, task, since, until: since, can_be_forgotten: true }
    }

    pub(super) fn after_eviction(&self, key: Key) -> Option<Change> {
        let remember =
            || Change::new(key, StateOperation::RememberContext { owner: self.identity });
        (!self.can_be_forgotten).then(remember)
    }
}

impl State {
    /// Whether someone owns a task with this id at this agent.
    pub fn has_task(&self, agent: &str, id: &str, keys: &Keys, now: Time) -> bool {
        self.owner_of(keys.digest([HandleKind::Task.as_str(), agent, id]), now).is_some()
    }

    pub(crate) fn owner_of(&self, handle: Digest, now: Time) -> Option<&Owner> {
        let of_task =
            || self.get::<AttachedCalls>(Namespace::Attached.key(handle), now)?.owner.as_ref();
        self.get(Namespace::Owner.key(handle), now).or_else(of_task)
    }

    pub(super) fn own(
        &mut self,
        key: Key,
        account: &Name,
        owner: &Owner,
        quota: usize,
        is_context: bool,
        now: Time,
    ) {
        if is_context
            && self.get::<Owner>(key, now).is_none()
            && self.remember_context(key.digest, owner.identity, now) == ContextHistory::OtherOwner
        {
            return;
        }
        let charged = self.account_to_charge(Pool::Owners, account, quota);
        self.edit(key, &charged, now, |known: &mut Option<Owner>| {
            let known = known.get_or_insert_with(|| owner.clone());
            if known.identity == owner.identity {
                known.until = now + IDLE_TTL;
            }
        });
        self.evict_to_quota(Pool::Owners, account, quota, now);
    }
}

impl Change {
    /// Claims or renews a handle, unless someone else owns it. `quota` is how many handles `account`
    /// may own. A context keeps its owner even after its cell is gone.
    pub fn own(
        handle: Digest,
        kind: HandleKind,
        owner: Owner,
        account: &Name,
        quota: usize,
    ) -> Self {
        let operation =
            StateOperation::Own { owner, quota, is_context: kind == HandleKind::Context };
        Self::charged(Namespace::Owner.key(handle), account, operation)
    }

    pub fn disown(handle: Digest) -> Self {
        Self::remove(Namespace::Owner.key(handle))
    }
}
