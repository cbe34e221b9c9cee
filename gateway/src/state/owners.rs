//! Whose each task, context and session is.

use std::collections::hash_map::Entry as Slot;
use std::collections::{BTreeMap, HashMap};

use crate::config::Name;
use crate::id::Time;
use crate::keys::Digest;

#[derive(Debug, Clone)]
pub(crate) struct Owner {
    /// Stands for the callers and the subject.
    pub(crate) identity: Digest,
    pub(crate) origin: Name,
    /// The gateway's task in which the handle first appeared.
    pub(crate) task: Name,
    pub(crate) since: Time,
}

/// Handles never expire at the upstream, so an origin that has too many loses the one it has not
/// used for longest.
#[derive(Default)]
pub(crate) struct Owners {
    by_handle: HashMap<Digest, (Owner, u64)>,
    by_last_use: HashMap<Name, BTreeMap<u64, Digest>>,
    uses: u64,
}

impl Owners {
    pub(crate) fn of(&self, handle: Digest) -> Option<&Owner> {
        self.by_handle.get(&handle).map(|(owner, _)| owner)
    }

    pub(super) fn own(&mut self, handle: Digest, owner: Owner, room: usize) {
        self.uses += 1;
        let order = self.by_last_use.entry(owner.origin.clone()).or_default();
        match self.by_handle.entry(handle) {
            Slot::Occupied(held) if held.get().0.identity != owner.identity => return,
            Slot::Occupied(mut held) => {
                order.remove(&std::mem::replace(&mut held.get_mut().1, self.uses));
            }
            Slot::Vacant(free) => drop(free.insert((owner, self.uses))),
        }
        order.insert(self.uses, handle);
        while order.len() > room
            && let Some((_, oldest)) = order.pop_first()
        {
            self.by_handle.remove(&oldest);
        }
    }

    pub(super) fn disown(&mut self, handle: Digest) {
        if let Some((owner, last_use)) = self.by_handle.remove(&handle)
            && let Some(order) = self.by_last_use.get_mut(&owner.origin)
        {
            order.remove(&last_use);
        }
    }
}
