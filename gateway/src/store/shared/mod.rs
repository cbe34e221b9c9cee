//! The state that replicas share through Redis or Valkey.
//!
//! One task owns the connection. It takes all the transactions that are waiting, fetches the cells
//! that they read, runs them in order, and commits them together unless another replica has
//! changed one of those cells meanwhile. So calls on one replica never race each other.

mod connection;
mod job;
mod worker;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reachgate_core::id::{Name, ReplicaId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::state::{Change, Key, MissingReads, Namespace, Pool, State, whole_account};
use tokio::sync::{mpsc, oneshot};

use self::connection::RedisConnection;
use self::job::{Job, Submission, Transaction, TransactionReply};
use self::worker::{Command, RuleAccounts, Worker};
use super::checkpoint::Checkpoint;
use super::{Receipt, StoreError, TransactionResult};
use crate::settings::Redis;
use crate::store::shared::job::{Fetch, Fetched};

/// A handle to the worker that owns the Redis connection.
pub(crate) struct Shared {
    pub(super) replica: ReplicaId,
    commands: mpsc::UnboundedSender<Command>,
    pub(super) rule_accounts: RuleAccounts,
}

/// A sorted set of keys that Redis keeps beside the cells.
pub(super) enum Index {
    Listed(Namespace),
    Account(reachgate_core::state::Account),
}

/// Some accounts, and the cursor from which a scan goes on.
type AccountPage = (Vec<Name>, u64);

pub(super) fn stopping_error() -> StoreError {
    StoreError("the gateway is stopping".to_owned())
}

impl Shared {
    /// Starts the worker. This succeeds even while Redis is down.
    pub(super) fn open(
        redis: &Redis,
        data_dir: &Path,
        keys: &Arc<Keys>,
        replica: ReplicaId,
    ) -> io::Result<Self> {
        let checkpoint = Checkpoint::open(data_dir, keys.digest([&redis.servers.prefix]))?;
        let connection = RedisConnection::new(redis, Arc::clone(keys), replica, checkpoint);
        // Each command belongs to a request in flight, so the limit on those bounds the queue.
        let (commands, queue) = mpsc::unbounded_channel();
        let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        let rule_accounts = RuleAccounts::default();
        runtime.spawn(Worker::new(connection, replica, Arc::clone(&rule_accounts)).run(queue));
        Ok(Self { replica, commands, rule_accounts })
    }

    pub(super) async fn read<T>(
        &self,
        first: Option<Key>,
        reader: impl Fn(&State, Time) -> T,
    ) -> Result<T, StoreError> {
        let mut wanted = MissingReads::default();
        wanted.keys.extend(first);
        loop {
            let (mut state, now) = if wanted.is_empty() {
                (State::from_read_set(self.replica, [], []), Time::now())
            } else {
                let (sender, receiver) = oneshot::channel();
                self.enqueue(Fetch { wanted: wanted.clone(), fetched: None, sender });
                let Fetched { cells, used, now } =
                    receiver.await.map_err(|_| stopping_error())??;
                (State::from_read_set(self.replica, cells, used), now)
            };
            let answer = reader(&state, now);
            let more = state.take_missing();
            if more.is_empty() {
                return Ok(answer);
            }
            wanted.extend(more);
        }
    }

    pub(super) async fn transact<T: Send + 'static>(
        &self,
        decide: impl Fn(&State, Time) -> TransactionResult<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (sender, receiver) = oneshot::channel();
        let mut guard = UndoGuard { store: self, receiver };
        self.enqueue(Transaction::new(decide, sender));
        let (answer, _undo) = (&mut guard.receiver).await.map_err(|_| stopping_error())??;
        Ok(answer)
    }

    pub(super) fn submit(&self, changes: Vec<Change>) -> Receipt {
        let (sender, receiver) = oneshot::channel();
        self.enqueue(Submission { sender: Some(sender), ..Submission::with_retry(changes) });
        Receipt::Queued(receiver)
    }

    pub(super) fn submit_best_effort(&self, change: Change) {
        self.enqueue(Submission {
            retries_after_outage: false,
            ..Submission::with_retry(vec![change])
        });
    }

    pub(super) async fn keys(&self, index: Index, limit: usize) -> Result<Vec<Key>, StoreError> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.commands.send(Command::List { index, limit, sender });
        receiver.await.map_err(|_| stopping_error())?
    }

    /// Every account of the pool. Calls are served between the pages of the scan.
    pub(super) async fn accounts(&self, pool: Pool) -> Result<BTreeSet<Name>, StoreError> {
        let (mut accounts, mut cursor) = (BTreeSet::new(), 0);
        loop {
            let (sender, receiver) = oneshot::channel();
            let _ = self.commands.send(Command::ScanAccounts { pool, cursor, sender });
            let (page, next) = receiver.await.map_err(|_| stopping_error())??;
            accounts.extend(page.into_iter().filter(|name| whole_account(name).is_none()));
            if next == 0 {
                return Ok(accounts);
            }
            cursor = next;
        }
    }

    /// Ends this replica's lease, so that the others need not wait for it to expire.
    pub(super) fn release_lease(&self) -> Receipt {
        self.submit(vec![Change::lease(self.replica, Duration::ZERO)])
    }

    fn enqueue(&self, job: impl Job + 'static) {
        let _ = self.commands.send(Command::Job(Box::new(job)));
    }
}

/// Undoes a transaction whose answer had arrived when its caller went away.
struct UndoGuard<'a, T> {
    store: &'a Shared,
    receiver: oneshot::Receiver<TransactionReply<T>>,
}

impl<T> Drop for UndoGuard<'_, T> {
    fn drop(&mut self) {
        self.receiver.close();
        if let Ok(Ok((_, undo))) = self.receiver.try_recv() {
            self.store.enqueue(Submission::with_retry(undo));
        }
    }
}
