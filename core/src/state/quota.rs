//! Accounts, which limit how much state an origin, a rule or an end user can take.
//!
//! An account is named `ORIGIN`, or `ORIGIN/RULE` for a rule's entries. Once it is half full, each new
//! entry is also charged to its end user, under `USER@ACCOUNT`. So one user cannot fill the account, and
//! counting by user costs nothing while there is plenty of room.

use std::collections::BTreeSet;

use super::{Cell, Change, Entry, Key, Pool, State};
use crate::id::{Name, Time};
use crate::keys::Keys;

/// How many entries one eviction may list again, which takes about a millisecond.
pub(super) const MAX_RELISTED: usize = 1024;

/// A named share of a pool.
pub type Account = (Pool, Name);

/// The entries that are charged to one account.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) weight: usize,
    /// Each key, under its [`Entry::listed_expiry`].
    pub(super) by_expiry: BTreeSet<(Time, Key)>,
}

impl Ledger {
    pub(super) fn add(&mut self, key: Key, expires: Time, weight: usize) {
        self.weight += weight;
        self.by_expiry.insert((expires, key));
    }

    pub(super) fn remove(&mut self, key: Key, expires: Time, weight: usize) {
        self.weight = self.weight.saturating_sub(weight);
        self.by_expiry.remove(&(expires, key));
    }
}

/// Which limit keeps an account from growing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Full {
    Account,
    UserShare,
}

pub fn rule_account(origin: &str, rule: &str) -> Name {
    [origin, rule].join("/").into()
}

/// The rule whose entries an account of [`Pool::Rules`] holds. Those of format 1 name no rule.
pub fn rule_of_account(account: &str) -> Option<&str> {
    Some(account.split_once('/')?.1)
}

/// The end user's part of `account`, or the account itself if there is no end user.
pub(crate) fn user_account(account: &Name, subject: Option<&Name>, keys: &Keys) -> Name {
    subject.map_or_else(
        || account.clone(),
        |subject| format!("{:016x}@{account}", u128::from(keys.digest([subject])) as u64).into(),
    )
}

/// The whole account, if `account` is an end user's part of one.
pub fn whole_account(account: &str) -> Option<&str> {
    account.split_once('@').filter(|(user, _)| !user.contains('/')).map(|(_, whole)| whole)
}

/// How much one end user may add to an account that is half full.
pub fn user_share(limit: usize) -> usize {
    limit.div_ceil(100)
}

impl Entry {
    /// The time under which its ledgers list the entry. Every message extends a task's values, so they
    /// keep the time of their last listing, and are listed again only when they come up for removal.
    pub(super) fn listed_expiry(&self) -> Time {
        match &self.cell {
            Cell::TaskValues(values) => values.listed_expiry,
            _ => self.expires,
        }
    }

    /// The accounts that the entry counts against: the whole one, and then perhaps an end user's.
    pub fn accounts(&self, key: Key) -> impl Iterator<Item = Account> + use<> {
        let (whole, user) = match (self.pool(key), whole_account(&self.account)) {
            (Pool::Other, _) => ((Pool::Other, Name::default()), None),
            (pool, Some(whole)) => ((pool, whole.into()), Some((pool, self.account.clone()))),
            (pool, None) => ((pool, self.account.clone()), None),
        };
        std::iter::once(whole).chain(user)
    }
}

impl State {
    /// How many units the account uses.
    pub fn used_by(&self, pool: Pool, account: &Name) -> usize {
        let account = (pool, account.clone());
        let elsewhere =
            self.read_set.as_ref().map_or(0, |read_set| read_set.used_elsewhere(&account));
        elsewhere + self.ledgers.get(&account).map_or(0, |ledger| ledger.weight)
    }

    /// The names of the pool's accounts, apart from end users' parts of them.
    pub fn accounts_in(&self, pool: Pool) -> impl Iterator<Item = &Name> {
        let accounts = self.ledgers.range((pool, Name::default())..).map(|(account, _)| account);
        let names = accounts.take_while(move |(own, _)| *own == pool).map(|(_, name)| name);
        names.filter(|name| whole_account(name).is_none())
    }

    /// The keys of the entries that are charged to `account`.
    pub fn keys_of(&self, account: &Account) -> impl Iterator<Item = Key> {
        let entries = self.ledgers.get(account).into_iter().flat_map(|ledger| &ledger.by_expiry);
        entries.map(|(_, key)| *key)
    }

    /// Whether adding to the cell could use another unit.
    pub(crate) fn may_grow(&self, key: Key) -> bool {
        self.entry(key).is_none_or(|entry| entry.cell.is_full())
    }

    /// The account to charge for a new entry of `account`, which may be an end user's.
    pub(crate) fn account_to_charge(&self, pool: Pool, account: &Name, limit: usize) -> Name {
        let whole = whole_account(account).map(Name::from);
        whole.filter(|it| self.used_by(pool, it) < limit / 2).unwrap_or_else(|| account.clone())
    }

    pub(crate) fn check_room(
        &self,
        pool: Pool,
        account: &Name,
        limit: usize,
        needed: usize,
    ) -> Result<(), Full> {
        let used = self.used_by(pool, account);
        match whole_account(account) {
            Some(whole) if self.used_by(pool, &whole.into()) + needed > limit => Err(Full::Account),
            // A call with a list of ids may need more than a small share at once.
            Some(_) if used >= user_share(limit) => Err(Full::UserShare),
            None if used + needed > limit => Err(Full::Account),
            _ => Ok(()),
        }
    }

    /// Evicts entries, earliest expiry first, until the whole account fits `limit`. An end user who
    /// is over their share loses their own entries, so that they cannot push out those of others.
    ///
    /// An entry that has been extended is listed again instead. Other calls wait meanwhile, so after
    /// [`MAX_RELISTED`] of those the rest is left to the account's next call.
    pub(super) fn evict_to_quota(&mut self, pool: Pool, account: &Name, limit: usize, now: Time) {
        let own = (pool, account.clone());
        if let Some(read_set) = &mut self.read_set {
            return read_set.defer_eviction(own, limit);
        }
        let whole = whole_account(account).map_or_else(|| own.clone(), |it| (pool, it.into()));
        let mut relisted = 0;
        while relisted < MAX_RELISTED
            && let Some(all) = self.ledgers.get(&whole).filter(|ledger| ledger.weight > limit)
            && let ledger = self.ledgers.get(&own).filter(|it| it.weight > user_share(limit))
            && let Some(&(_, key)) = ledger.unwrap_or(all).by_expiry.first()
        {
            let evicted = self.take(key);
            match evicted {
                Some(entry) if entry.listed_expiry() < entry.expires => {
                    self.insert(key, entry);
                    relisted += 1;
                }
                _ => {
                    if let Some(change) = evicted.and_then(|it| Change::after_eviction(key, &it)) {
                        change.run(self, now);
                    }
                    self.changed_keys.push(key);
                }
            }
        }
    }

    /// Adds an entry to its accounts. Its account's name is replaced by one that all the entries share.
    pub(super) fn charge(&mut self, key: Key, entry: &mut Entry) {
        // A part of the state is never swept, so only a quota needs its ledger.
        if self.read_set.is_some() && entry.pool(key) == Pool::Other {
            return;
        }
        if let Cell::TaskValues(values) = &mut entry.cell {
            values.listed_expiry = entry.expires;
        }
        let weight = entry.cell.weight();
        for account in entry.accounts(key) {
            let known = self.ledgers.entry(account);
            if known.key().1 == entry.account {
                entry.account = known.key().1.clone();
            }
            known.or_default().add(key, entry.expires, weight);
        }
    }

    pub(super) fn refund(&mut self, key: Key, entry: &Entry) {
        for account in entry.accounts(key) {
            let Some(ledger) = self.ledgers.get_mut(&account) else { continue };
            ledger.remove(key, entry.listed_expiry(), entry.cell.weight());
        }
    }
}
