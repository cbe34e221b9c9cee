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
mod inquiries;
mod key;
mod loss;
mod mcp_sessions;
mod owners;
mod paths;
mod policies;
mod quota;
mod read_set;
mod rollouts;
mod task_values;
mod versions;
mod window;

use std::collections::{BTreeMap, btree_map};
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
pub use self::inquiries::{Answer, Question};
pub use self::key::{Durability, Key, Namespace, Pool};
pub use self::loss::Loss;
pub use self::mcp_sessions::{Link, McpSession};
pub use self::owners::Owner;
pub use self::policies::{PortablePolicy, PublishedPolicy};
use self::quota::Ledger;
pub use self::quota::{Account, rule_account, rule_of_account, user_share, whole_account};
pub(crate) use self::quota::{Full, user_account};
pub use self::read_set::MissingReads;
use self::read_set::ReadSet;
pub use self::rollouts::{Pin, Rollout, Stage};
pub use self::task_values::{Addition, MessageKind, TaskMessage, TaskValues, UNIT_BYTES};
pub use self::versions::{PriorSuccess, VersionRead, VersionState};
pub use self::window::{Mark, Window};
use crate::id::{Name, ReplicaId, Time};

/// How long an expired entry can still count against its origin's quota.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_BATCH_SIZE: usize = 4096;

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
    /// The keys whose listed expiry had passed at the last sweep, and that it has yet to look at.
    expired: Vec<Key>,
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

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.entries.keys().copied()
    }

    /// The entries of one namespace, including those that have expired.
    pub fn entries_in(&self, namespace: Namespace) -> impl Iterator<Item = (Key, &Entry)> {
        let entries = self.entries.range(namespace.key(0)..).map(|(key, entry)| (*key, entry));
        entries.take_while(move |(key, _)| key.namespace == namespace)
    }

    /// Applies the changes, and returns the keys whose cells changed.
    pub fn apply(&mut self, changes: &[Change], now: Time) -> Vec<Key> {
        for change in changes {
            change.run(self, now);
        }
        std::mem::take(&mut self.changed_keys)
    }

    /// Creates, edits or removes a cell. A new cell is charged to `account`.
    fn edit<T: CellContent>(
        &mut self,
        key: Key,
        account: &Name,
        now: Time,
        edit: impl FnOnce(&mut Option<T>),
    ) {
        self.note_read(key);
        let before = self.take(key).filter(|entry| now < entry.expires);
        let existed = before.is_some();
        let (account, mut content) = match before {
            Some(entry) => (entry.account, T::from_cell(entry.cell)),
            None => (account.clone(), None),
        };
        edit(&mut content);
        let after = content.map(|content| (content.expires(), content.into_cell()));
        let after = after.filter(|(expires, _)| now < *expires);
        if existed || after.is_some() {
            self.changed_keys.push(key);
        }
        if let Some((expires, cell)) = after {
            self.insert(key, Entry { account, expires, cell });
        }
    }

    /// Edits a cell in place, if it exists. The edit must not move it to another pool.
    fn amend<T: CellContent>(&mut self, key: Key, now: Time, amend: impl FnOnce(&mut T)) {
        self.note_read(key);
        let btree_map::Entry::Occupied(mut occupied) = self.entries.entry(key) else { return };
        let entry = occupied.get_mut();
        let (old_expiry, old_weight) = (entry.listed_expiry(), entry.cell.weight());
        let is_live = now < entry.expires;
        if is_live {
            self.changed_keys.push(key);
        }
        let content = T::from_cell_mut(&mut entry.cell).filter(|_| is_live);
        entry.expires = content.map_or(Time(0), |content| {
            amend(content);
            content.expires()
        });
        let kept = (now < entry.expires).then(|| (entry.listed_expiry(), entry.cell.weight()));
        if kept != Some((old_expiry, old_weight)) {
            for account in entry.accounts(key) {
                let Some(ledger) = self.ledgers.get_mut(&account) else { continue };
                match kept {
                    Some((expires, weight)) if expires == old_expiry => {
                        ledger.weight = ledger.weight.saturating_sub(old_weight) + weight;
                    }
                    Some((expires, weight)) => {
                        ledger.remove(key, old_expiry, old_weight);
                        ledger.add(key, expires, weight);
                    }
                    None => ledger.remove(key, old_expiry, old_weight),
                }
            }
        }
        if kept.is_none() {
            occupied.remove();
        }
    }

    /// Sets the entry at `key` without reporting it as changed, as a store does while it loads.
    pub fn set_entry(&mut self, key: Key, entry: Entry) {
        self.take(key);
        self.insert(key, entry);
    }

    /// Adds an entry under a key that has none.
    fn insert(&mut self, key: Key, mut entry: Entry) {
        self.charge(key, &mut entry);
        self.entries.insert(key, entry);
    }

    pub fn take(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.refund(key, &entry);
        Some(entry)
    }

    /// The part of a cell that has changed since the last call of this. See [`Window::take_delta`].
    pub fn take_delta(&mut self, key: Key) -> Option<(Entry, Time)> {
        let Entry { account, expires, cell } = self.entries.get_mut(&key)?;
        let (cell, from) = match cell {
            Cell::Window(window) => {
                let (delta, from) = window.take_delta();
                (delta.into_cell(), from)
            }

            Cell::PastContexts(contexts) => {
                let (delta, is_part) = contexts.take_delta();
                (delta.into_cell(), Time(is_part.into()))
            }
            whole => (whole.clone(), Time(0)),
        };
        Some((Entry { account: account.clone(), expires: *expires, cell }, from))
    }

    /// Removes expired entries. It looks for them once per `SWEEP_INTERVAL`, and removes only a batch at
    /// a time, since calls wait meanwhile.
    pub fn sweep(&mut self, now: Time) {
        if self.expired.is_empty()
            && now.since(self.last_sweep).max(self.last_sweep.since(now)) >= SWEEP_INTERVAL
        {
            self.last_sweep = now;
            self.ledgers.retain(|_, ledger| {
                let expired = ledger.by_expiry.iter().take_while(|(expires, _)| *expires <= now);
                self.expired.extend(expired.map(|(_, key)| *key));
                !ledger.by_expiry.is_empty()
            });
        }
        for key in self.expired.split_off(self.expired.len().saturating_sub(SWEEP_BATCH_SIZE)) {
            // An entry that has been extended is listed again.
            if let Some(entry) = self.take(key).filter(|entry| now < entry.expires) {
                self.insert(key, entry);
            }
        }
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
