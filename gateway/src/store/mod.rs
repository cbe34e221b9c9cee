//! Where the state is kept: in this process with a journal, or in Redis for replicas to share.

mod checkpoint;
mod embedded;
mod journal;
mod migration;
mod policies;
mod shared;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use tokio::sync::oneshot;

pub(crate) use self::checkpoint::copy_blocks;
use self::embedded::{Embedded, Flush};
pub(crate) use self::policies::{PUBLISH_EVERY, Published};
use self::shared::Shared;
use crate::config::{Config, Storage};
use crate::id::{ReplicaId, Time};
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Key, Shelf, State};

/// The format of the journal, and of what is kept in Redis.
const FORMAT: u32 = 1;

/// The gateway's state, behind one interface for both kinds of storage.
pub(crate) enum Store {
    Embedded(Embedded),
    Shared(Shared),
}

/// What a transaction has decided.
pub(crate) struct Step<T> {
    pub(crate) answer: T,
    pub(crate) changes: Vec<Change>,
    /// The changes that reverse `changes`, if the answer is never delivered.
    pub(crate) undo: Vec<Change>,
}

impl<T> Step<T> {
    pub(crate) fn new(answer: T, changes: Vec<Change>) -> Self {
        Self { answer, changes, undo: Vec::new() }
    }
}

/// Why the state cannot be read or written. It holds no address or password.
#[derive(Debug, Clone)]
pub(crate) struct Outage(String);

impl From<Outage> for Refusal {
    fn from(Outage(cause): Outage) -> Self {
        Self::new(Code::Unavailable, format!("the state store cannot be used: {cause}"))
    }
}

/// Tells when some changes have been stored durably.
#[derive(Default)]
#[must_use]
pub(crate) enum Receipt {
    #[default]
    Kept,
    Journal(Flush),
    Queued(oneshot::Receiver<Result<(), Outage>>),
}

impl Receipt {
    pub(crate) async fn kept(self) -> Result<(), Outage> {
        match self {
            Self::Kept => Ok(()),
            Self::Journal(flush) => Box::pin(flush.done()).await,
            Self::Queued(answer) => answer.await.unwrap_or_else(|_| Err(shared::stopped())),
        }
    }
}

impl Store {
    pub(crate) fn open(config: &Arc<Config>, keys: &Arc<Keys>) -> io::Result<Self> {
        let replica = ReplicaId(u64::from_be_bytes(crate::keys::random()?));
        Ok(match &config.storage {
            Storage::Memory => Self::Embedded(Embedded::in_memory(replica)),
            Storage::Journal => Self::Embedded(Embedded::open(&config.data_dir, keys, replica)?),
            Storage::Redis(redis) => Self::Shared(Shared::open(redis, config, keys, replica)?),
        })
    }

    /// Runs `reader` on the state. It may be called more than once.
    pub(crate) async fn read<T>(&self, reader: impl Fn(&State, Time) -> T) -> Result<T, Outage> {
        match self {
            Self::Embedded(store) => Ok(store.read(reader)),
            Self::Shared(store) => Box::pin(store.read(reader)).await,
        }
    }

    /// Reads without waiting. Returns `None` if the state is shared with other gateways.
    pub(crate) fn peek<T>(&self, reader: impl FnOnce(&State, Time) -> T) -> Option<T> {
        match self {
            Self::Embedded(store) => Some(store.read(reader)),
            Self::Shared(_) => None,
        }
    }

    /// Decides and commits as one step: no other change comes between the two. `decide` may be
    /// called more than once, and its last result counts.
    pub(crate) async fn transact<T: Send + 'static>(
        &self,
        decide: impl Fn(&State, Time) -> Step<T> + Send + 'static,
    ) -> Result<(T, Receipt), Outage> {
        match self {
            Self::Embedded(store) => Ok(store.transact(decide)),
            Self::Shared(store) => Ok((Box::pin(store.transact(decide)).await?, Receipt::Kept)),
        }
    }

    /// Submits changes, which are committed before any later operation. If the store is down, they
    /// are committed when it returns.
    pub(crate) fn post(&self, changes: Vec<Change>) -> Receipt {
        match self {
            _ if changes.is_empty() => Receipt::Kept,
            Self::Embedded(store) => store.transact(|_, _| Step::new((), changes)).1,
            Self::Shared(store) => store.post(changes),
        }
    }

    /// As [`Store::post`], for a change that is not worth keeping through an outage.
    pub(crate) fn post_if_up(&self, change: Change) {
        match self {
            Self::Embedded(_) => drop(self.post(vec![change])),
            Self::Shared(store) => store.post_if_up(change),
        }
    }

    /// Lists up to `limit` keys of a namespace that can be listed.
    pub(crate) async fn keys(&self, shelf: Shelf, most: usize) -> Result<Vec<Key>, Outage> {
        match self {
            Self::Embedded(store) => Ok(store.read(|state, now| {
                let on_shelf = state.keys().filter(|key| key.shelf == shelf);
                let live =
                    on_shelf.filter(|key| state.entry(*key).is_some_and(|e| now < e.expires));
                live.take(most).collect()
            })),
            Self::Shared(store) => store.keys(shared::Index::Listed(shelf), most).await,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(_))
    }

    pub(crate) fn forget_rules(&self) {
        if let Self::Embedded(store) = self {
            store.forget_rules();
        }
    }

    /// Waits until every submitted change has been stored, or has failed.
    pub(crate) async fn close(&self) {
        let receipt = match self {
            Self::Embedded(store) => store.flush(),
            Self::Shared(store) => store.leave(),
        };
        if let Err(Outage(cause)) = receipt.kept().await {
            tracing::error!("the last changes to the state could not be saved: {cause}");
        }
    }
}
