//! Whose each task, context and session is.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cell, Change, Entry, Key, Past, Shelf, State};
use crate::config::Name;
use crate::id::Time;
use crate::keys::Digest;

/// Handles never expire at the upstream, so they are kept long. An origin that has too many
/// loses the one that it has not used for longest.
const KEPT_UNUSED: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// Stands for the callers and the subject.
    pub(crate) identity: Digest,
    /// The gateway's task in which the handle first appeared.
    pub(crate) task: Name,
    pub(crate) since: Time,
    pub(super) until: Time,
    /// False in the state of format 1, where any handle may be a context that is nowhere else.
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
        self.get(Shelf::Owner.key(handle), now)
    }
}

impl Change {
    /// Has no effect on a handle that is someone else's. `room` is how many `origin` may hold.
    pub(crate) fn own(handle: Digest, owner: Owner, origin: &Name, room: usize) -> Self {
        let key = Shelf::Owner.key(handle);
        let own = Self::edit(key, origin, move |known: &mut Option<Owner>, now| {
            let known = known.get_or_insert_with(|| owner.clone());
            if known.identity == owner.identity {
                known.until = now + KEPT_UNUSED;
            }
        });
        own.evicting(key, origin, room)
    }

    /// As [`Change::own`], for a context, which stays its owner's after its cell has gone.
    pub(crate) fn own_context(handle: Digest, owner: Owner, origin: &Name, room: usize) -> Self {
        let (identity, own) = (owner.identity, Self::own(handle, owner, origin, room));
        Self::new(move |state, now| {
            if state.owner_of(handle, now).is_none() {
                if state.past_of(handle, identity, now) == Past::Anothers {
                    return;
                }
                state.remember_context(handle, identity, now);
            }
            own.run(state, now);
        })
    }

    /// What must be kept of an entry that is evicted or expires.
    pub(crate) fn after_eviction(key: Key, entry: &Entry) -> Option<Self> {
        let Cell::Owner(owner) = &entry.cell else { return None };
        let identity = Some(owner.identity).filter(|_| !owner.can_be_forgotten)?;
        Some(Self::new(move |state, now| state.remember_context(key.digest, identity, now)))
    }

    pub(crate) fn disown(handle: Digest) -> Self {
        Self::remove(Shelf::Owner.key(handle))
    }
}
