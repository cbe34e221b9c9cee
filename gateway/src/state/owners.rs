//! Records the owner of each task, context and session.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cell, Change, ContextHistory, Entry, Key, Namespace, State};
use crate::config::Name;
use crate::id::Time;
use crate::keys::Digest;

/// How long an unused handle keeps its owner. This is long, because handles never expire at the
/// upstream. An origin that is over its quota loses its least recently used handle.
const IDLE_TTL: Duration = Duration::from_secs(366 * 24 * 3600);

/// The owner of one handle.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// A digest of the callers and the subject.
    pub(crate) identity: Digest,
    /// The gateway's task in which the handle first appeared.
    pub(crate) task: Name,
    pub(crate) since: Time,
    pub(super) until: Time,
    /// False for entries from state format 1. Any of those may be a context that is not yet in
    /// `PastContexts`, so it is added there on eviction.
    #[serde(default)]
    can_be_forgotten: bool,
}

impl Owner {
    pub(crate) fn new(identity: Digest, task: Name, since: Time) -> Self {
        Self { identity, task, since, until: since, can_be_forgotten: true }
    }
}

impl State {
    pub(crate) fn owner_of(&self, handle: Digest, now: Time) -> Option<&Owner> {
        self.get(Namespace::Owner.key(handle), now)
    }
}

impl Change {
    /// Claims or renews a handle, unless someone else owns it. `quota` is how many handles `origin`
    /// may own.
    pub(crate) fn own(handle: Digest, owner: Owner, origin: &Name, quota: usize) -> Self {
        let key = Namespace::Owner.key(handle);
        let own = Self::edit(key, origin, move |known: &mut Option<Owner>, now| {
            let known = known.get_or_insert_with(|| owner.clone());
            if known.identity == owner.identity {
                known.until = now + IDLE_TTL;
            }
        });
        own.with_eviction(key, origin, quota)
    }

    /// Like [`Change::own`], for a context. A context keeps its owner even after its cell is gone.
    pub(crate) fn own_context(handle: Digest, owner: Owner, origin: &Name, quota: usize) -> Self {
        let (identity, own) = (owner.identity, Self::own(handle, owner, origin, quota));
        Self::new(move |state, now| {
            if state.owner_of(handle, now).is_none() {
                if state.context_history(handle, identity, now) == ContextHistory::OtherOwner {
                    return;
                }
                state.remember_context(handle, identity, now);
            }
            own.run(state, now);
        })
    }

    /// The change that preserves what must outlive an evicted or expired entry.
    pub(crate) fn after_eviction(key: Key, entry: &Entry) -> Option<Self> {
        let Cell::Owner(owner) = &entry.cell else { return None };
        if owner.can_be_forgotten {
            return None;
        }
        let identity = owner.identity;
        Some(Self::new(move |state, now| state.remember_context(key.digest, identity, now)))
    }

    pub(crate) fn disown(handle: Digest) -> Self {
        Self::remove(Namespace::Owner.key(handle))
    }
}
