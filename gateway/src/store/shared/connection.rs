//! The connection to Redis, and how cells are laid out there. docs/reference/state.md describes it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reachgate_core::fast_hash::FastSet;
use reachgate_core::id::{Name, ReplicaId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::state::{
    Account, Change, Entry, Key, MissingReads, Namespace, Pool, State, user_share, whole_account,
};
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Pipeline, RedisError, Value};

use super::{AccountPage, Index};
use crate::redis_servers::{Primary, RedisServers, count_replicas, info};
use crate::settings::Redis;
use crate::store::checkpoint::Checkpoint;
use crate::store::{FORMAT_VERSION, StoreError};

/// How long Redis's replicas have to take a commit. It is shorter than the connection's time-out.
const REPLICATION_TIMEOUT_MILLIS: u64 = 1000;
const REPLICA_COUNT_INTERVAL: Duration = Duration::from_secs(1);
/// How long the other replicas wait for one that has asked for a turn.
const TURN_MILLIS: u64 = 250;
/// How long a key outlives the replica or the end user that it is about: 30 days.
const MONTH_SECONDS: u64 = 30 * 24 * 3600;

/// A connection to Redis that loads snapshots and commits changes, and reconnects when needed.
pub(super) struct RedisConnection {
    servers: RedisServers,
    connection: Option<MultiplexedConnection>,
    prefix: String,
    /// If Redis can fail over: how many replicas must take each commit, and when they were counted.
    redis_replicas: Option<(usize, Instant)>,
    keys: Arc<Keys>,
    replica: String,

    /// Holds the highest `sequence` that Redis has shown. `sequence` counts all commits of
    /// non-transient cells.
    checkpoint: Checkpoint,
    /// The number of this replica's last commit of non-transient cells. It reveals a loss even
    /// after other replicas have raised `sequence` again.
    last_persistent_commit: u64,
    /// The change that marks the state as lost, from when a loss is found until it is committed.
    loss: Option<Change>,
    /// The changes that must follow from entries that have been evicted.
    pub(super) after_evictions: Vec<Change>,
    /// Each commit leaves its number, so that one which got no answer can be looked up.
    commits: u64,
    is_in_doubt: bool,
}

/// Some cells as they were at one moment. Redis watches them until the next command.
#[derive(Default)]
pub(super) struct Snapshot {
    /// By Redis's clock, so that replicas agree on every window.
    pub(super) now: Time,
    cells: HashMap<Key, Option<Entry>>,
    used: HashMap<Account, usize>,
    pub(super) unreadable: FastSet<Key>,
    pub(super) is_other_replicas_turn: bool,
    is_our_turn: bool,
    lacks_format_marker: bool,
    /// Whether Redis has state of format 1 but no `sequence`, which is needed to detect a loss.
    lacks_sequence: bool,
    /// The change that marks the state as lost. It is applied before any other.
    pub(super) loss: Option<Change>,
}

impl Snapshot {
    pub(super) fn state(&self, replica: ReplicaId) -> State {
        State::from_read_set(replica, self.cells.clone(), self.used.clone())
    }
}

impl RedisConnection {
    pub(super) fn new(
        redis: &Redis,
        keys: Arc<Keys>,
        replica: ReplicaId,

        checkpoint: Checkpoint,
    ) -> Self {
        Self {
            servers: redis.servers.clone(),
            redis_replicas: None,
            connection: None,
            prefix: redis.servers.prefix.clone(),
            keys,
            replica: format!("{:016x}", replica.0),
            checkpoint,
            last_persistent_commit: 0,
            loss: None,
            after_evictions: Vec::new(),
            commits: 0,
            is_in_doubt: false,
        }
    }

    pub(super) fn disconnect(&mut self) {
        self.connection = None;
    }

    /// Reads and watches the `wanted` cells. With `requests_turn`, it also asks the other replicas
    /// to wait.
    pub(super) async fn load(
        &mut self,
        wanted: &MissingReads,
        requests_turn: bool,
    ) -> Result<Snapshot, StoreError> {
        self.learn_prefix().await?;
        let (keys, accounts): (Vec<_>, Vec<_>) =
            (wanted.keys.iter().collect(), wanted.accounts.iter().collect());
        let names: Vec<String> = keys.iter().map(|key| self.redis_key(key)).collect();
        let (format_marker, turn) = (self.redis_key("format"), self.redis_key("turn"));
        let mut commands = redis::pipe();
        commands
            .cmd("UNWATCH")
            .ignore()
            .cmd("WATCH")
            .arg(self.commit_key())
            .arg(&format_marker)
            .arg(&names)
            .ignore();
        if requests_turn {
            commands
                .cmd("SET")
                .arg(&turn)
                .arg(&self.replica)
                .arg("NX")
                .arg("PX")
                .arg(TURN_MILLIS)
                .ignore();
        }
        commands.cmd("TIME").cmd("MGET").arg(&format_marker).arg(&turn);
        commands.arg(self.redis_key("sequence")).arg(self.commit_key()).arg(&names);
        for account in &accounts {
            commands.zcount(self.usage_key(account), Time::now().0, "+inf");
        }
        let mut replies = self.query_with_reconnect::<Vec<Value>>(&commands).await?.into_iter();
        let (seconds, microseconds): (u64, u64) = parse(replies.next())?;
        let mut values = parse::<Vec<Option<Vec<u8>>>>(replies.next())?.into_iter();
        let (format_marker, turn) = (values.next().flatten(), values.next().flatten());
        self.check_format_marker(format_marker.as_deref())?;
        let mut number = || String::from_utf8(values.next()??).ok()?.parse::<u64>().ok();
        let (sequence, own_last_commit) = (number().unwrap_or(0), number().unwrap_or(0));
        if self.loss.is_none() {
            if self.checkpoint.is_ahead_of((0, sequence))
                || own_last_commit < self.last_persistent_commit
            {
                self.loss = Some(self.checkpoint.loss_change());
            } else if self.redis_replicas.is_none() {
                // A failover may undo another gateway's commit that has not been confirmed yet.
                self.checkpoint.update((0, sequence));
            }
        }

        let is_our_turn = turn.as_deref() == Some(self.replica.as_bytes());
        let mut snapshot = Snapshot {
            now: Time(seconds.saturating_mul(1000).saturating_add(microseconds / 1000)),
            is_other_replicas_turn: turn.is_some() && !is_our_turn,
            is_our_turn,
            lacks_format_marker: format_marker.is_none(),
            lacks_sequence: format_marker.is_some() && sequence == 0,
            loss: self.loss.clone(),
            ..Snapshot::default()
        };
        for (key, value) in keys.into_iter().zip(values) {
            match value.map(|sealed| self.unseal(*key, &sealed)) {
                Some(None) => drop(snapshot.unreadable.insert(*key)),
                entry => drop(snapshot.cells.insert(*key, entry.flatten())),
            }
        }
        for account in accounts {
            snapshot.used.insert(account.clone(), parse(replies.next())?);
        }
        Ok(snapshot)
    }

    /// Writes the `touched` cells of `state`. False if a cell of the snapshot has changed since.
    pub(super) async fn commit(
        &mut self,
        snapshot: &Snapshot,
        state: &State,
        touched: &FastSet<Key>,
    ) -> Result<bool, StoreError> {
        let mut commands = redis::pipe();
        self.commits += 1;
        commands.atomic().set_ex(self.commit_key(), self.commits, MONTH_SECONDS).ignore();
        if snapshot.lacks_format_marker {
            commands.set(self.redis_key("format"), self.format_marker()).ignore();
        }
        if snapshot.is_our_turn {
            commands.del(self.redis_key("turn")).ignore();
        }
        let mut indexes = HashSet::new();
        for key in touched {
            let before = snapshot.cells.get(key).and_then(Option::as_ref);
            for (index, members, _) in
                before.into_iter().flat_map(|entry| self.indexes(*key, entry))
            {
                commands.zrem(index, members).ignore();
            }
            let Some(entry) = state.entry(*key) else {
                commands.del(self.redis_key(key)).ignore();
                continue;
            };
            commands.cmd("SET").arg(self.redis_key(key)).arg(self.seal(*key, entry)?);
            if entry.expires != Time::NEVER {
                commands.arg("PX").arg(entry.expires.0.saturating_sub(snapshot.now.0).max(1));
            }
            commands.ignore();
            for (index, members, is_per_user) in self.indexes(*key, entry) {
                let scored: Vec<_> =
                    members.iter().map(|member| (entry.expires.0, member)).collect();
                commands.zadd_multiple(&index, &scored).ignore();
                if key.namespace.pool() == Pool::ApprovalsPerUser || is_per_user {
                    commands.expire(&index, MONTH_SECONDS.cast_signed()).ignore();
                }
                indexes.insert(index);
            }
        }
        for index in indexes {
            commands.zrembyscore(index, "-inf", snapshot.now.0).ignore();
        }
        let is_persistent = touched.iter().any(|key| key.namespace.durability().is_journaled());
        if snapshot.loss.is_some() {
            // This exceeds any number that a replica has seen, so that one loss is reported once.
            commands.set(self.redis_key("sequence"), snapshot.now.0.saturating_mul(1000)).ignore();
        }
        commands
            .incr(self.redis_key("sequence"), u8::from(is_persistent || snapshot.lacks_sequence));
        let trims: Vec<_> = state
            .pending_evictions()
            .map(|(own @ (pool, name), quota)| {
                let whole =
                    whole_account(name).map_or_else(|| own.clone(), |whole| (*pool, whole.into()));
                (self.usage_key(&whole), self.usage_key(own), *quota)
            })
            .collect();
        for (whole, own, _) in &trims {
            commands.zcard(whole).zcard(own);
        }
        self.is_in_doubt = true;
        let numbers = self.query::<Option<Vec<u64>>>(&commands).await?;
        if numbers.is_some() {
            self.wait_for_replicas().await?;
        }
        self.is_in_doubt = false;
        let Some((sequence, sizes)) = numbers.as_deref().and_then(<[u64]>::split_first) else {
            return Ok(false);
        };
        self.loss = None;
        self.checkpoint.update((0, *sequence));
        if is_persistent {
            self.last_persistent_commit = self.commits;
        }
        let mut evicted = HashMap::<&str, usize>::new();
        for ((whole, own, quota), [all, users]) in trims.iter().zip(sizes.as_chunks().0) {
            let evicted = evicted.entry(whole).or_default();
            let excess = (*all as usize).saturating_sub(quota + *evicted);
            let over_share = (*users as usize).saturating_sub(user_share(*quota));
            let (index, count) =
                if over_share > 0 { (own, excess.min(over_share)) } else { (whole, excess) };
            if count > 0 {
                *evicted += count;
                // The next commit tries again.
                let _ = self.evict(index, count).await;
            }
        }
        Ok(true)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// Whether the commit that got no answer was made. If it is still on its way, touching a key
    /// that it watches makes sure that it never is.
    pub(super) async fn was_last_commit_applied(&mut self) -> Result<bool, StoreError> {
        self.learn_prefix().await?;
        let mut commands = redis::pipe();
        commands
            .incr(self.commit_key(), 0)
            .expire(self.commit_key(), MONTH_SECONDS.cast_signed())
            .ignore();
        let (last,): (u64,) = self.query_with_reconnect(&commands).await?;
        self.is_in_doubt = false;
        Ok(last == self.commits)
    }

    pub(super) async fn list(
        &mut self,
        index: &Index,
        limit: usize,
    ) -> Result<Vec<Key>, StoreError> {
        self.learn_prefix().await?;
        let mut commands = redis::pipe();
        let limit = isize::try_from(limit).unwrap_or(isize::MAX);
        let (name, from) = match index {
            Index::Listed(namespace) => (self.listing_key(*namespace), Time::now().0),
            Index::Account(account) => (self.usage_key(account), 0),
        };
        commands.zrangebyscore_limit(name, from, "+inf", 0, limit);
        let (members,): (Vec<String>,) = self.query_with_reconnect(&commands).await?;
        Ok(members.iter().filter_map(|member| member.parse().ok()).collect())
    }

    /// One page of a scan for the pool's accounts, and the cursor of the next, which is 0 at the end.
    pub(super) async fn scan_accounts(
        &mut self,
        pool: Pool,
        cursor: u64,
    ) -> Result<AccountPage, StoreError> {
        self.learn_prefix().await?;
        let mut commands = redis::pipe();
        commands
            .cmd("SCAN")
            .arg(cursor)
            .arg("MATCH")
            .arg(format!("*:used:{}:*", pool.as_str()))
            .arg("COUNT")
            .arg(1000);
        let ((next, names),): ((u64, Vec<String>),) = self.query_with_reconnect(&commands).await?;
        let prefix = self.usage_key(&(pool, Name::default()));
        Ok((
            names.iter().filter_map(|name| name.strip_prefix(&prefix)).map(Name::from).collect(),
            next,
        ))
    }

    async fn evict(&mut self, usage_key: &str, count: usize) -> Result<(), StoreError> {
        let (oldest,): (Vec<(String, f64)>,) =
            self.query(redis::pipe().cmd("ZPOPMIN").arg(usage_key).arg(count)).await?;
        let names: Vec<String> = oldest.iter().map(|(member, _)| self.redis_key(member)).collect();
        let (values,): (Vec<Option<Vec<u8>>>,) =
            self.query(redis::pipe().cmd("MGET").arg(&names).del(&names).ignore()).await?;
        let mut removals = redis::pipe();
        for ((member, _), sealed) in oldest.iter().zip(values) {
            let Some((key, sealed)) = member.parse().ok().zip(sealed) else { continue };
            let Some(entry) = self.unseal(key, &sealed) else { continue };
            self.after_evictions.extend(Change::after_eviction(key, &entry));
            for (index, members, _) in self.indexes(key, &entry) {
                removals.zrem(index, members).ignore();
            }
        }
        if removals.is_empty() { Ok(()) } else { self.query(&removals).await }
    }

    /// Waits until every replica of Redis has the commit, so that a failover cannot lose it. A replica that
    /// has left may be the new primary.
    async fn wait_for_replicas(&mut self) -> Result<(), StoreError> {
        let Some(((count, counted), connection)) =
            self.redis_replicas.as_mut().zip(self.connection.as_mut())
        else {
            return Ok(());
        };
        if counted.elapsed() >= REPLICA_COUNT_INTERVAL {
            (*count, *counted) = (count_replicas(connection).await.max(*count), Instant::now());
        }
        let needed = *count;
        if needed > 0
            && self
                .query::<(usize,)>(
                    redis::pipe().cmd("WAIT").arg(needed).arg(REPLICATION_TIMEOUT_MILLIS),
                )
                .await?
                .0
                < needed
        {
            return Err(StoreError("Redis: a replica did not confirm the change".to_owned()));
        }
        Ok(())
    }

    /// Connects if need be, since the names of the keys depend on the kind of server.
    async fn learn_prefix(&mut self) -> Result<(), StoreError> {
        if self.connection.is_none() {
            self.connect().await?;
        }
        Ok(())
    }

    /// The sorted sets that index the entry by its expiry. Each comes with the entry's members in it, and
    /// with whether it is one end user's.
    fn indexes(&self, key: Key, entry: &Entry) -> Vec<(String, Vec<String>, bool)> {
        let member = |unit| if unit == 0 { key.to_string() } else { format!("{key}#{unit}") };
        let accounts = entry.accounts(key).filter(|(pool, _)| *pool != Pool::Other);
        let usage = accounts.enumerate().map(|(position, account)| {
            let members = (0..entry.cell.weight().max(1)).map(member).collect();
            (self.usage_key(&account), members, position > 0)
        });
        let listing = key
            .namespace
            .is_listed()
            .then(|| (self.listing_key(key.namespace), vec![member(0)], false));
        usage.chain(listing).collect()
    }

    fn redis_key(&self, rest: impl std::fmt::Display) -> String {
        format!("{}:{rest}", self.prefix)
    }

    fn usage_key(&self, (pool, origin): &Account) -> String {
        self.redis_key(format_args!("used:{}:{origin}", pool.as_str()))
    }

    fn commit_key(&self) -> String {
        self.redis_key(format_args!("commit:{}", self.replica))
    }

    fn listing_key(&self, namespace: Namespace) -> String {
        self.redis_key(format_args!("all:{}", namespace.as_str()))
    }

    fn format_marker(&self) -> String {
        format!("{FORMAT_VERSION} {}", String::from(self.keys.fingerprint()))
    }

    /// Checks the stored format and key fingerprint. A replica with another key would keep counts
    /// of its own, and miss every block.
    fn check_format_marker(&self, found: Option<&[u8]>) -> Result<(), StoreError> {
        match found {
            Some(found) if !found.starts_with(format!("{FORMAT_VERSION} ").as_bytes()) => {
                Err(StoreError("Redis holds state of another format: use a newer reachgate".to_owned()))
            }
            Some(found) if found != self.format_marker().as_bytes() => Err(StoreError(
                "Redis holds state under another `state.key`: use that key, or another `state.prefix`".to_owned(),
            )),
            _ => Ok(()),
        }
    }

    /// Encrypts and authenticates a cell. Open chains hold arguments and claims, and whoever could
    /// change a cell could lift a limit.
    fn seal(&self, key: Key, entry: &Entry) -> Result<String, StoreError> {
        let sealed = serde_json::to_string(entry)
            .ok()
            .and_then(|json| self.keys.seal(&key.to_string(), &json));
        sealed.ok_or_else(|| StoreError("a state entry could not be encrypted".to_owned()))
    }

    fn unseal(&self, key: Key, sealed: &[u8]) -> Option<Entry> {
        let json = self.keys.unseal(&key.to_string(), std::str::from_utf8(sealed).ok()?)?;
        serde_json::from_str(&json).ok()
    }

    /// Runs commands that change no cell, and reconnects if Redis has dropped the connection.
    async fn query_with_reconnect<T: FromRedisValue>(
        &mut self,
        commands: &Pipeline,
    ) -> Result<T, StoreError> {
        if let Some(connection) = &mut self.connection {
            match commands.query_async(connection).await {
                Err(error) if error.is_connection_dropped() => self.disconnect(),
                answer => return answer.map_err(to_store_error),
            }
        }
        self.connect().await?;
        self.query(commands).await
    }

    /// Runs commands without ever reconnecting: a new connection would not be watching the
    /// snapshot's cells.
    async fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> Result<T, StoreError> {
        let connection = self
            .connection
            .as_mut()
            .ok_or_else(|| StoreError("the connection was lost".to_owned()))?;
        commands.query_async(connection).await.map_err(to_store_error)
    }

    async fn connect(&mut self) -> Result<(), StoreError> {
        let Primary { connection, prefix, can_fail_over } =
            self.servers.connect().await.map_err(to_store_error)?;
        let connection = self.connection.insert(connection);
        self.prefix = prefix;
        self.redis_replicas = if can_fail_over {
            Some((count_replicas(connection).await, Instant::now()))
        } else {
            None
        };
        let policy = info(connection, "memory").await.get::<String>("maxmemory_policy");
        if policy.is_some_and(|policy| policy != "noeviction") {
            tracing::warn!(
                "Redis may evict blocks and rule counts when it is short of memory: set its maxmemory-policy to noeviction"
            );
        }
        Ok(())
    }
}

fn parse<T: FromRedisValue>(reply: Option<Value>) -> Result<T, StoreError> {
    let parsed = reply.and_then(|reply| T::from_redis_value(reply).ok());
    parsed.ok_or_else(|| StoreError("Redis gave an answer of an unexpected form".to_owned()))
}

fn to_store_error(error: RedisError) -> StoreError {
    let cause = if error.is_timeout() { "no answer in time".to_owned() } else { error.to_string() };
    StoreError(format!(
        "Redis: {}",
        reachgate_core::text::truncate(cause.trim_end_matches('.'), 200)
    ))
}
