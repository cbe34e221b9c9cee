//! The state that replicas share through Redis or Valkey.
//!
//! One task owns the connection. It takes all the transactions that are waiting, fetches the cells
//! that they read, runs them in order, and commits them together unless another replica has
//! changed one of those cells meanwhile. So calls on one replica never race each other.

mod job;
mod link;
mod worker;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::job::{Answer, Job, Post, Transaction};
use self::link::Link;
use self::worker::{Errand, Worker};
use super::checkpoint::Checkpoint;
use super::{Outage, Receipt, Step};
use crate::config::{Config, Redis};
use crate::id::{ReplicaId, Time};
use crate::keys::Keys;
use crate::state::{Change, Key, Shelf, State, Wanted};

/// Any other policy is fetched and compiled again when a chain needs it.
const POLICIES_KEPT: usize = 8;

/// The policies that this replica has compiled, oldest first.
type Policies = Arc<Mutex<Vec<Arc<Config>>>>;

/// A handle to the worker that owns the Redis connection.
pub(crate) struct Shared {
    replica: ReplicaId,
    errands: mpsc::UnboundedSender<Errand>,
    policies: Policies,
}

/// A sorted set of keys that Redis keeps beside the cells.
pub(super) enum Index {
    Listed(Shelf),
    Account(crate::state::Account),
}

pub(super) fn stopped() -> Outage {
    Outage("the gateway is stopping".to_owned())
}

impl Shared {
    /// Starts the worker. This succeeds even while Redis is down.
    pub(super) fn open(
        redis: &Redis,
        config: &Arc<Config>,
        keys: &Arc<Keys>,
        replica: ReplicaId,
    ) -> io::Result<Self> {
        let policies = Arc::new(Mutex::new(vec![Arc::clone(config)]));
        let checkpoint = Checkpoint::open(&config.data_dir, keys.digest([&redis.prefix]))?;
        let link = Link::new(redis, Arc::clone(keys), replica, Arc::clone(&policies), checkpoint);
        // Each command belongs to a request in flight, so the limit on those bounds the queue.
        let (errands, queue) = mpsc::unbounded_channel();
        let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        runtime.spawn(Worker::new(link, replica).run(queue));
        Ok(Self { replica, errands, policies })
    }

    pub(super) async fn read<T>(&self, reader: impl Fn(&State, Time) -> T) -> Result<T, Outage> {
        let (mut state, mut now) = (State::excerpt(self.replica, [], []), Time::now());
        let mut wanted = Wanted::default();
        loop {
            {
                let answer = reader(&state, now);
                let more = state.take_wanted();
                if more.is_empty() {
                    return Ok(answer);
                }
                wanted.extend(more);
            }
            let Wanted { keys, accounts } = wanted.clone();
            let copy = move |state: &State, now| {
                let cells = keys.iter().map(|key| (*key, state.entry(*key).cloned()));
                let used = accounts.iter().map(|it| (it.clone(), state.used_by(it.0, &it.1)));
                Step::new((State::excerpt(state.replica, cells, used), now), Vec::new())
            };
            (state, now) = self.transact(copy).await?;
        }
    }

    pub(super) async fn transact<T: Send + 'static>(
        &self,
        decide: impl Fn(&State, Time) -> Step<T> + Send + 'static,
    ) -> Result<T, Outage> {
        let (sender, receiver) = oneshot::channel();
        let mut awaited = Awaited { store: self, receiver };
        self.submit(Transaction::new(decide, sender));
        let (answer, _undo) = (&mut awaited.receiver).await.map_err(|_| stopped())??;
        Ok(answer)
    }

    pub(super) fn post(&self, changes: Vec<Change>) -> Receipt {
        let (sender, receiver) = oneshot::channel();
        self.submit(Post { sender: Some(sender), ..Post::lasting(changes) });
        Receipt::Queued(receiver)
    }

    pub(super) fn post_if_up(&self, change: Change) {
        self.submit(Post { outlasts_outages: false, ..Post::lasting(vec![change]) });
    }

    pub(super) async fn keys(&self, index: Index, most: usize) -> Result<Vec<Key>, Outage> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.errands.send(Errand::List { index, most, sender });
        receiver.await.map_err(|_| stopped())?
    }

    pub(super) fn remember_policy(&self, config: &Arc<Config>) {
        let mut policies = self.policies.lock();
        policies.retain(|known| known.version != config.version);
        policies.push(Arc::clone(config));
        let surplus = policies.len().saturating_sub(POLICIES_KEPT);
        policies.drain(..surplus);
    }

    /// Ends this replica's lease, so that the others need not wait for it to expire.
    pub(super) fn leave(&self) -> Receipt {
        self.post(vec![Change::lease(self.replica, Duration::ZERO)])
    }

    fn submit(&self, job: impl Job + 'static) {
        let _ = self.errands.send(Errand::Job(Box::new(job)));
    }
}

/// Undoes a transaction whose answer had arrived when its caller went away.
struct Awaited<'a, T> {
    store: &'a Shared,
    receiver: oneshot::Receiver<Answer<T>>,
}

impl<T> Drop for Awaited<'_, T> {
    fn drop(&mut self) {
        self.receiver.close();
        if let Ok(Ok((_, undo))) = self.receiver.try_recv() {
            self.store.submit(Post::lasting(undo));
        }
    }
}
