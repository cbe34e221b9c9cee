//! A local copy of the part of a remote state that one decision reads.
//!
//! A key that is not in the read set looks absent, and is noted as missing. The store then fetches
//! it and runs the decision again, so the core never has to declare what it will read.

use parking_lot::Mutex;

use super::{Account, Entry, Key, State};
use crate::fast_hash::{FastMap, FastSet};
use crate::id::ReplicaId;

/// The keys and accounts that were read but have not been fetched.
#[derive(Default, Clone)]
pub struct MissingReads {
    pub keys: FastSet<Key>,
    pub accounts: FastSet<Account>,
}

impl MissingReads {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.accounts.is_empty()
    }

    pub fn extend(&mut self, more: Self) {
        self.keys.extend(more.keys);
        self.accounts.extend(more.accounts);
    }
}

/// Tracks which parts of the remote state have been fetched, and which are missing.
#[derive(Default)]
pub(super) struct ReadSet {
    fetched: FastSet<Key>,
    /// The weight of each account's entries that are not in the read set.
    elsewhere: FastMap<Account, usize>,
    missing: Mutex<MissingReads>,
    evictions: FastMap<Account, usize>,
}

impl ReadSet {
    pub(super) fn note_read(&self, key: Key) {
        if !self.fetched.contains(&key) {
            self.missing.lock().keys.insert(key);
        }
    }

    pub(super) fn used_elsewhere(&self, account: &Account) -> usize {
        self.elsewhere.get(account).copied().unwrap_or_else(|| {
            self.missing.lock().accounts.insert(account.clone());
            0
        })
    }

    pub(super) fn defer_eviction(&mut self, account: Account, quota: usize) {
        self.evictions.insert(account, quota);
    }
}

impl State {
    /// A state made of fetched cells. `used` gives the total weight of each account in the store.
    pub fn from_read_set(
        replica: ReplicaId,
        cells: impl IntoIterator<Item = (Key, Option<Entry>)>,
        used: impl IntoIterator<Item = (Account, usize)>,
    ) -> Self {
        let (mut state, mut read_set) = (Self::new(replica), ReadSet::default());
        for (key, entry) in cells {
            read_set.fetched.insert(key);
            if let Some(entry) = entry {
                state.set_entry(key, entry);
            }
        }
        for (account, weight) in used {
            let here = state.used_by(account.0, &account.1);
            read_set.elsewhere.insert(account, weight.saturating_sub(here));
        }
        Self { read_set: Some(read_set), ..state }
    }

    pub fn is_partial(&self) -> bool {
        self.read_set.is_some()
    }

    /// The keys and accounts that were read and found missing since this was last called.
    pub fn take_missing(&mut self) -> MissingReads {
        self.read_set
            .as_ref()
            .map(|read_set| std::mem::take(&mut *read_set.missing.lock()))
            .unwrap_or_default()
    }

    /// The accounts that the store has to trim, each with its quota.
    pub fn pending_evictions(&self) -> impl Iterator<Item = (&Account, &usize)> {
        self.read_set.iter().flat_map(|read_set| &read_set.evictions)
    }
}
