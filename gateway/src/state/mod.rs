//! What the gateway remembers between calls: cells under keys.
//!
//! The decision core reads a [`State`] and returns [`Change`]s. A store commits them without
//! knowing what a cell means, so each rule is written once, for a single process and for replicas.

mod calls;
mod cell;
mod change;
mod contexts;
mod excerpt;
mod holds;
mod key;
mod loss;
mod owners;
mod paths;
mod window;

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::time::Duration;

pub(crate) use self::cell::{Cell, Content, Entry};
pub(crate) use self::change::Change;
pub(crate) use self::contexts::Past;
use self::excerpt::Excerpt;
pub(crate) use self::excerpt::{Account, Wanted};
pub(crate) use self::holds::{Hold, Holds, Lease, Origins};
pub(crate) use self::key::{Keeping, Key, Pool, Shelf};
pub(crate) use self::loss::Loss;
pub(crate) use self::owners::Owner;
pub(crate) use self::window::{Mark, Window};
use crate::config::Name;
use crate::id::{ReplicaId, Time};

/// How long an expired entry can still count against its origin's quota.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The cells in memory, and how much of each quota they use.
#[derive(Default)]
pub(crate) struct State {
    /// The replica that is reading this state.
    pub(crate) replica: ReplicaId,
    /// This is a tree because a hash table would take twice the memory, and stall every call while
    /// it grows.
    entries: BTreeMap<Key, Entry>,
    ledgers: BTreeMap<Account, Ledger>,
    /// Set if this is only a part of a state that is kept elsewhere.
    excerpt: Option<Excerpt>,
    touched: Vec<Key>,
    swept: Time,
}

/// The entries that are charged to one account.
#[derive(Default)]
struct Ledger {
    weight: usize,
    by_expiry: BTreeSet<(Time, Key)>,
}

impl Ledger {
    fn add(&mut self, key: Key, expires: Time, weight: usize) {
        self.weight += weight;
        self.by_expiry.insert((expires, key));
    }

    fn remove(&mut self, key: Key, expires: Time, weight: usize) {
        self.weight = self.weight.saturating_sub(weight);
        self.by_expiry.remove(&(expires, key));
    }
}

impl State {
    pub(crate) fn of(replica: ReplicaId) -> Self {
        Self { replica, ..Self::default() }
    }

    /// The content of the cell at `key`, unless it is absent, expired or of another type.
    pub(crate) fn get<T: Content>(&self, key: Key, now: Time) -> Option<&T> {
        T::within(&self.entry(key).filter(|entry| now < entry.expires)?.cell)
    }

    /// The entry at `key`, even if it has expired.
    pub(crate) fn entry(&self, key: Key) -> Option<&Entry> {
        self.want(key);
        self.entries.get(&key)
    }

    fn want(&self, key: Key) {
        if let Some(excerpt) = &self.excerpt {
            excerpt.want(key);
        }
    }

    /// Whether adding to the cell could use more of its origin's quota.
    pub(crate) fn may_grow(&self, key: Key) -> bool {
        self.entry(key).is_none_or(|entry| entry.cell.is_brimming())
    }

    /// How much of its quota in `pool` the origin uses.
    pub(crate) fn used_by(&self, pool: Pool, origin: &Name) -> usize {
        let account = (pool, origin.clone());
        let elsewhere = self.excerpt.as_ref().map_or(0, |excerpt| excerpt.used_elsewhere(&account));
        elsewhere + self.ledgers.get(&account).map_or(0, |ledger| ledger.weight)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        self.entries.keys().copied()
    }

    /// Applies the changes, and returns the keys whose cells changed.
    pub(crate) fn apply(&mut self, changes: &[Change], now: Time) -> Vec<Key> {
        for change in changes {
            change.run(self, now);
        }
        std::mem::take(&mut self.touched)
    }

    /// Creates, edits or removes a cell. A new cell is charged to `origin`.
    fn edit<T: Content>(
        &mut self,
        key: Key,
        origin: &Name,
        now: Time,
        edit: impl FnOnce(&mut Option<T>),
    ) {
        self.want(key);
        let before = self.take(key).filter(|entry| now < entry.expires);
        let existed = before.is_some();
        let (origin, mut content) = match before {
            Some(entry) => (entry.origin, T::out_of(entry.cell)),
            None => (origin.clone(), None),
        };
        edit(&mut content);
        let after = content.map(|content| (content.expires(), content.into_cell()));
        let after = after.filter(|(expires, _)| now < *expires);
        if existed || after.is_some() {
            self.touched.push(key);
        }
        if let Some((expires, cell)) = after {
            self.insert(key, Entry { origin, expires, cell });
        }
    }

    /// Edits a cell in place, if it exists.
    fn amend<T: Content>(&mut self, key: Key, now: Time, amend: impl FnOnce(&mut T)) {
        self.want(key);
        let btree_map::Entry::Occupied(mut place) = self.entries.entry(key) else { return };
        let entry = place.get_mut();
        let (expired, weighed) = (entry.expires, entry.cell.weight());
        if now < expired {
            self.touched.push(key);
        }
        let content = T::within_mut(&mut entry.cell).filter(|_| now < expired);
        entry.expires = content.map_or(Time(0), |content| {
            amend(content);
            content.expires()
        });
        let kept = (now < entry.expires).then(|| (entry.expires, entry.cell.weight()));
        if kept != Some((expired, weighed))
            && let Some(ledger) = self.ledgers.get_mut(&entry.account(key))
        {
            ledger.remove(key, expired, weighed);
            if let Some((expires, weight)) = kept {
                ledger.add(key, expires, weight);
            }
        }
        if kept.is_none() {
            place.remove();
        }
    }

    /// Evicts the account's entries, earliest expiry first, until they fit `quota`.
    fn trim(&mut self, account: Account, room: usize, now: Time) {
        if let Some(excerpt) = &mut self.excerpt {
            return excerpt.trim_later(account, room);
        }
        while let Some(ledger) = self.ledgers.get(&account).filter(|ledger| ledger.weight > room)
            && let Some(&(_, key)) = ledger.by_expiry.first()
        {
            let evicted = self.take(key).and_then(|entry| Change::after_eviction(key, &entry));
            if let Some(change) = evicted {
                change.run(self, now);
            }
            self.touched.push(key);
        }
    }

    /// Sets the entry at `key` without reporting it as changed, as a store does while it loads.
    pub(crate) fn put(&mut self, key: Key, entry: Entry) {
        self.take(key);
        self.insert(key, entry);
    }

    /// Adds an entry under a key that has none.
    fn insert(&mut self, key: Key, entry: Entry) {
        let ledger = self.ledgers.entry(entry.account(key)).or_default();
        ledger.add(key, entry.expires, entry.cell.weight());
        self.entries.insert(key, entry);
    }

    pub(crate) fn take(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        if let Some(ledger) = self.ledgers.get_mut(&entry.account(key)) {
            ledger.remove(key, entry.expires, entry.cell.weight());
        }
        Some(entry)
    }

    /// The part of a cell that has changed since the last call of this. See [`Window::take_delta`].
    pub(crate) fn take_news(&mut self, key: Key) -> Option<(Entry, Time)> {
        let Entry { origin, expires, cell } = self.entries.get_mut(&key)?;
        let (cell, from) = match cell {
            Cell::Window(window) => {
                let (news, from) = window.take_news();
                (news.into_cell(), from)
            }
            whole => (whole.clone(), Time(0)),
        };
        Some((Entry { origin: origin.clone(), expires: *expires, cell }, from))
    }

    /// Removes expired entries, at most once per `SWEEP_INTERVAL`.
    pub(crate) fn sweep(&mut self, now: Time) {
        if now.since(self.swept).max(self.swept.since(now)) < SWEEP_INTERVAL {
            return;
        }
        self.swept = now;
        let expired = self.ledgers.values().flat_map(|ledger| {
            ledger.by_expiry.iter().take_while(|(expires, _)| *expires <= now).map(|(_, key)| *key)
        });
        for key in expired.collect::<Vec<_>>() {
            self.take(key);
        }
        self.ledgers.retain(|_, ledger| !ledger.by_expiry.is_empty());
    }

    /// Removes the state of every rule and approval, and returns the keys.
    pub(crate) fn forget_rules(&mut self) -> Vec<Key> {
        let is_a_rules = |key: &Key| {
            key.shelf.pool() == Pool::Rules || matches!(key.shelf, Shelf::Approval | Shelf::Request)
        };
        let keys: Vec<Key> = self.keys().filter(is_a_rules).collect();
        for key in &keys {
            self.take(*key);
        }
        keys
    }
}
