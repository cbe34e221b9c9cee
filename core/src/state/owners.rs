//! Records the owner of each task, context and session.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cell, Change, ContextHistory, Entry, Key, Namespace, Pool, State, StateOperation};
use crate::call::HandleKind;
use crate::id::{Name, Time};
use crate::keys::Digest;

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
}

impl State {
    pub(crate) fn owner_of(&self, handle: Digest, now: Time) -> Option<&Owner> {
        self.get(Namespace::Owner.key(handle), now)
    }

    pub(super) fn own(
        &mut self,
        key: Key,
        origin: &Name,
        owner: &Owner,
        quota: usize,
        is_context: bool,
        now: Time,
    ) {
        if is_context && self.owner_of(key.digest, now).is_none() {
            if self.context_history(key.digest, owner.identity, now) == ContextHistory::OtherOwner {
                return;
            }
            self.remember_context(key.digest, owner.identity, now);
        }
        self.edit(key, origin, now, |known: &mut Option<Owner>| {
            let known = known.get_or_insert_with(|| owner.clone());
            if known.identity == owner.identity {
                known.until = now + IDLE_TTL;
            }
        });
        self.evict_to_quota(Pool::Owners, origin, quota, now);
    }
}

impl Change {
    /// Claims or renews a handle, unless someone else owns it. `quota` is how many handles `origin`
    /// may own. A context keeps its owner even after its cell is gone.
    pub fn own(
        handle: Digest,
        kind: HandleKind,
        owner: Owner,
        origin: &Name,
        quota: usize,
    ) -> Self {
        let operation =
            StateOperation::Own { owner, quota, is_context: kind == HandleKind::Context };
        Self::charged(Namespace::Owner.key(handle), origin, operation)
    }

    /// The change that preserves what must outlive an evicted or expired entry.
    pub fn after_eviction(key: Key, entry: &Entry) -> Option<Self> {
        let Cell::Owner(owner) = &entry.cell else { return None };
        if owner.can_be_forgotten {
            return None;
        }
        Some(Self::new(key, StateOperation::RememberContext { owner: owner.identity }))
    }

    pub fn disown(handle: Digest) -> Self {
        Self::remove(Namespace::Owner.key(handle))
    }
}
