//! What the gateway remembers between calls: cells under keys.
//!
//! The decision core reads a [`State`] and returns [`Change`]s. A store commits them without
//! knowing what a cell means, so each rule is written once, for a single process and for replicas.

mod approvals;
mod blocks;
mod breakers;
mod calls;
mod cell;
mod change;
mod contexts;
mod holds;
mod hosted;
mod key;
mod loss;
mod owners;
mod paths;
mod policies;
mod read_set;
mod rollouts;
mod task_values;
mod versions;
mod window;

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::time::Duration;

pub use self::approvals::{Approval, ApprovalRequest, Status, TaskHistory, Vote};
pub use self::blocks::{Block, MAX_BLOCKS, Target};
pub use self::breakers::{Breaker, BreakerState, BreakerTicket};
pub use self::calls::OpenCall;
pub use self::cell::{Cell, CellContent, Entry};
pub use self::change::Change;
use self::change::StateOperation;
pub use self::contexts::ContextHistory;
pub use self::holds::{Hold, HoldSource, Holds, Lease};
pub use self::hosted::HostedCall;
pub use self::key::{Durability, Key, Namespace, Pool};
pub use self::loss::Loss;
pub use self::owners::Owner;
pub use self::policies::{PortablePolicy, PublishedPolicy};
use self::read_set::ReadSet;
pub use self::read_set::{Account, MissingReads};
pub use self::rollouts::{Pin, Rollout, Stage};
pub use self::task_values::{Addition, MessageKind, TaskMessage, TaskValues};
pub use self::versions::{PriorSuccess, VersionRead, VersionState};
pub use self::window::{Mark, Window};
use crate::id::{Name, ReplicaId, Time};

/// How long an expired entry can still count against its origin's quota.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The cells in memory, and how much of each quota they use.
#[derive(Default)]
pub struct State {
    /// The replica that is reading this state.
    pub replica: ReplicaId,
    /// This is a tree because a hash table would take twice the memory, and stall every call while
    /// it grows.
    entries: BTreeMap<Key, Entry>,
    ledgers: BTreeMap<Account, Ledger>,
    /// Set if this is only a part of a state that is kept elsewhere.
    read_set: Option<ReadSet>,
    changed_keys: Vec<Key>,
    last_sweep: Time,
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
    pub fn new(replica: ReplicaId) -> Self {
        Self { replica, ..Self::default() }
    }

    /// The content of the cell at `key`, unless it is absent, expired or of another type.
    pub fn get<T: CellContent>(&self, key: Key, now: Time) -> Option<&T> {
        T::from_cell_ref(&self.entry(key).filter(|entry| now < entry.expires)?.cell)
    }

    /// The entry at `key`, even if it has expired.
    pub fn entry(&self, key: Key) -> Option<&Entry> {
        self.note_read(key);
        self.entries.get(&key)
    }

    fn note_read(&self, key: Key) {
        if let Some(read_set) = &self.read_set {
            read_set.note_read(key);
        }
    }

    /// Whether adding to the cell could use more of its origin's quota.
    pub(crate) fn may_grow(&self, key: Key) -> bool {
        self.entry(key).is_none_or(|entry| entry.cell.is_full())
    }

    /// How much of its quota in `pool` the origin uses.
    pub fn used_by(&self, pool: Pool, origin: &Name) -> usize {
        let account = (pool, origin.clone());
        let elsewhere =
            self.read_set.as_ref().map_or(0, |read_set| read_set.used_elsewhere(&account));
        elsewhere + self.ledgers.get(&account).map_or(0, |ledger| ledger.weight)
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.entries.keys().copied()
    }

    /// The keys of the entries that are charged to `account`.
    pub fn keys_of(&self, account: &Account) -> impl Iterator<Item = Key> {
        self.ledgers
            .get(account)
            .into_iter()
            .flat_map(|ledger| &ledger.by_expiry)
            .map(|(_, key)| *key)
    }

    /// Applies the changes, and returns the keys whose cells changed.
    pub fn apply(&mut self, changes: &[Change], now: Time) -> Vec<Key> {
        for change in changes {
            change.run(self, now);
        }
        std::mem::take(&mut self.changed_keys)
    }

    /// Creates, edits or removes a cell. A new cell is charged to `origin`.
    fn edit<T: CellContent>(
        &mut self,
        key: Key,
        origin: &Name,
        now: Time,
        edit: impl FnOnce(&mut Option<T>),
    ) {
        self.note_read(key);
        let before = self.take(key).filter(|entry| now < entry.expires);
        let existed = before.is_some();
        let (origin, mut content) = match before {
            Some(entry) => (entry.origin, T::from_cell(entry.cell)),
            None => (origin.clone(), None),
        };
        edit(&mut content);
        let after = content.map(|content| (content.expires(), content.into_cell()));
        let after = after.filter(|(expires, _)| now < *expires);
        if existed || after.is_some() {
            self.changed_keys.push(key);
        }
        if let Some((expires, cell)) = after {
            self.insert(key, Entry { origin, expires, cell });
        }
    }

    /// Edits a cell in place, if it exists.
    fn amend<T: CellContent>(&mut self, key: Key, now: Time, amend: impl FnOnce(&mut T)) {
        self.note_read(key);
        let btree_map::Entry::Occupied(mut occupied) = self.entries.entry(key) else { return };
        let entry = occupied.get_mut();
        let (old_expiry, old_weight) = (entry.expires, entry.cell.weight());
        if now < old_expiry {
            self.changed_keys.push(key);
        }
        let content = T::from_cell_mut(&mut entry.cell).filter(|_| now < old_expiry);
        entry.expires = content.map_or(Time(0), |content| {
            amend(content);
            content.expires()
        });
        let kept = (now < entry.expires).then(|| (entry.expires, entry.cell.weight()));
        if kept != Some((old_expiry, old_weight))
            && let Some(ledger) = self.ledgers.get_mut(&entry.account(key))
        {
            ledger.remove(key, old_expiry, old_weight);
            if let Some((expires, weight)) = kept {
                ledger.add(key, expires, weight);
            }
        }
        if kept.is_none() {
            occupied.remove();
        }
    }

    /// Evicts the account's entries, earliest expiry first, until they fit `quota`.
    fn evict_to_quota(&mut self, pool: Pool, origin: &Name, quota: usize, now: Time) {
        let account = (pool, origin.clone());
        if let Some(read_set) = &mut self.read_set {
            return read_set.defer_eviction(account, quota);
        }
        while let Some(ledger) = self.ledgers.get(&account).filter(|ledger| ledger.weight > quota)
            && let Some(&(_, key)) = ledger.by_expiry.first()
        {
            let evicted = self.take(key).and_then(|entry| Change::after_eviction(key, &entry));
            if let Some(change) = evicted {
                change.run(self, now);
            }
            self.changed_keys.push(key);
        }
    }

    /// Sets the entry at `key` without reporting it as changed, as a store does while it loads.
    pub fn set_entry(&mut self, key: Key, entry: Entry) {
        self.take(key);
        self.insert(key, entry);
    }

    /// Adds an entry under a key that has none.
    fn insert(&mut self, key: Key, entry: Entry) {
        let ledger = self.ledgers.entry(entry.account(key)).or_default();
        ledger.add(key, entry.expires, entry.cell.weight());
        self.entries.insert(key, entry);
    }

    pub fn take(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        if let Some(ledger) = self.ledgers.get_mut(&entry.account(key)) {
            ledger.remove(key, entry.expires, entry.cell.weight());
        }
        Some(entry)
    }

    /// The part of a cell that has changed since the last call of this. See [`Window::take_delta`].
    pub fn take_delta(&mut self, key: Key) -> Option<(Entry, Time)> {
        let Entry { origin, expires, cell } = self.entries.get_mut(&key)?;
        let (cell, from) = match cell {
            Cell::Window(window) => {
                let (delta, from) = window.take_delta();
                (delta.into_cell(), from)
            }

            whole => (whole.clone(), Time(0)),
        };
        Some((Entry { origin: origin.clone(), expires: *expires, cell }, from))
    }

    /// Removes expired entries, at most once per `SWEEP_INTERVAL`.
    pub fn sweep(&mut self, now: Time) {
        if now.since(self.last_sweep).max(self.last_sweep.since(now)) < SWEEP_INTERVAL {
            return;
        }
        self.last_sweep = now;
        let old_expiry = self.ledgers.values().flat_map(|ledger| {
            ledger.by_expiry.iter().take_while(|(expires, _)| *expires <= now).map(|(_, key)| *key)
        });
        for key in old_expiry.collect::<Vec<_>>() {
            self.take(key);
        }
        self.ledgers.retain(|_, ledger| !ledger.by_expiry.is_empty());
    }

    /// Removes the state of every rule and approval, and returns the keys.
    pub fn clear_rule_state(&mut self) -> Vec<Key> {
        let is_rule_state = |key: &Key| {
            key.namespace.pool() == Pool::Rules
                || matches!(
                    key.namespace,
                    Namespace::Approval | Namespace::Request | Namespace::TaskValues
                )
        };
        let keys: Vec<Key> = self.keys().filter(is_rule_state).collect();
        for key in &keys {
            self.take(*key);
        }
        keys
    }
}
