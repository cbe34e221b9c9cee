//! A local copy of the part of a remote state that one decision reads.
//!
//! A key that is not in the read set looks absent, and is noted as missing. The store then fetches
//! it and runs the decision again, so the core never has to declare what it will read.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use super::{Entry, Key, Pool, State};
use crate::config::Name;
use crate::id::ReplicaId;

/// One origin's share of a pool.
pub(crate) type Account = (Pool, Name);

/// The keys and accounts that were read but have not been fetched.
#[derive(Default, Clone)]
pub(crate) struct Wanted {
    pub(crate) keys: HashSet<Key>,
    pub(crate) accounts: HashSet<Account>,
}

impl Wanted {
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.accounts.is_empty()
    }

    pub(crate) fn extend(&mut self, more: Self) {
        self.keys.extend(more.keys);
        self.accounts.extend(more.accounts);
    }
}

/// Tracks which parts of the remote state have been fetched, and which are missing.
#[derive(Default)]
pub(super) struct Excerpt {
    known: HashSet<Key>,
    /// The weight of each account's entries that are not in the read set.
    elsewhere: HashMap<Account, usize>,
    wanted: Mutex<Wanted>,
    trims: HashMap<Account, usize>,
}

impl Excerpt {
    pub(super) fn want(&self, key: Key) {
        if !self.known.contains(&key) {
            self.wanted.lock().keys.insert(key);
        }
    }

    pub(super) fn used_elsewhere(&self, account: &Account) -> usize {
        self.elsewhere.get(account).copied().unwrap_or_else(|| {
            self.wanted.lock().accounts.insert(account.clone());
            0
        })
    }

    pub(super) fn trim_later(&mut self, account: Account, room: usize) {
        self.trims.insert(account, room);
    }
}

impl State {
    /// A state made of fetched cells. `used` gives the total weight of each account in the store.
    pub(crate) fn excerpt(
        replica: ReplicaId,
        cells: impl IntoIterator<Item = (Key, Option<Entry>)>,
        used: impl IntoIterator<Item = (Account, usize)>,
    ) -> Self {
        let (mut state, mut excerpt) = (Self::of(replica), Excerpt::default());
        for (key, entry) in cells {
            excerpt.known.insert(key);
            if let Some(entry) = entry {
                state.put(key, entry);
            }
        }
        for (account, weight) in used {
            let here = state.used_by(account.0, &account.1);
            excerpt.elsewhere.insert(account, weight.saturating_sub(here));
        }
        Self { excerpt: Some(excerpt), ..state }
    }

    pub(crate) fn is_excerpt(&self) -> bool {
        self.excerpt.is_some()
    }

    /// The keys and accounts that were read and found missing since this was last called.
    pub(crate) fn take_wanted(&mut self) -> Wanted {
        self.excerpt
            .as_ref()
            .map(|excerpt| std::mem::take(&mut *excerpt.wanted.lock()))
            .unwrap_or_default()
    }

    /// The accounts that the store has to trim, each with its quota.
    pub(crate) fn trims(&self) -> impl Iterator<Item = (&Account, &usize)> {
        self.excerpt.iter().flat_map(|excerpt| &excerpt.trims)
    }
}
