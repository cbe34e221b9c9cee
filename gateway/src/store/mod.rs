//! Where the state is kept: in this process with a journal, or in Redis for replicas to share.

mod checkpoint;
mod embedded;
mod handover;
mod journal;
mod migration;
mod shared;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use reachgate_core::id::{Name, ReplicaId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::{Account, Change, Key, Namespace, Pool, State};
use tokio::sync::oneshot;

pub(crate) use self::checkpoint::{back_up_blocks, backed_up_blocks};
use self::embedded::{Embedded, Flush};
use self::shared::Shared;
use crate::settings::{Settings, Storage};

/// The format of the journal, and of what is kept in Redis.
const FORMAT_VERSION: u32 = 1;

/// The gateway's state, behind one interface for both kinds of storage.
pub(crate) enum Store {
    Embedded(Embedded),
    Shared(Shared),
}

/// What a transaction has decided.
pub(crate) struct TransactionResult<T> {
    pub(crate) answer: T,
    pub(crate) changes: Vec<Change>,
    /// The changes that reverse `changes`, if the answer is never delivered.
    pub(crate) undo: Vec<Change>,
}

impl<T> TransactionResult<T> {
    pub(crate) fn new(answer: T, changes: Vec<Change>) -> Self {
        Self { answer, changes, undo: Vec::new() }
    }
}

/// Why the state cannot be read or written. It holds no address or password.
#[derive(Debug, Clone)]
pub(crate) struct StoreError(String);

impl From<StoreError> for Refusal {
    fn from(StoreError(cause): StoreError) -> Self {
        Self::new(Code::Unavailable, format!("the state store cannot be used: {cause}"))
    }
}

/// Tells when some changes have been stored durably.
#[derive(Default)]
#[must_use]
pub(crate) enum Receipt {
    #[default]
    Stored,
    Journal(Flush),
    Queued(oneshot::Receiver<Result<(), StoreError>>),
}

impl Receipt {
    pub(crate) async fn wait(self) -> Result<(), StoreError> {
        match self {
            Self::Stored => Ok(()),
            Self::Journal(flush) => Box::pin(flush.wait()).await,
            Self::Queued(answer) => answer.await.unwrap_or_else(|_| Err(shared::stopping_error())),
        }
    }
}

impl Store {
    pub(crate) fn open(settings: &Settings, keys: &Arc<Keys>) -> io::Result<Self> {
        let replica = ReplicaId(u64::from_be_bytes(reachgate_core::keys::random_bytes()?));
        Ok(match &settings.storage {
            Storage::Memory => Self::Embedded(Embedded::in_memory(replica)),
            Storage::Journal => Self::Embedded(Embedded::open(&settings.data_dir, keys, replica)?),
            Storage::Redis(redis) => {
                Self::Shared(Shared::open(redis, &settings.data_dir, keys, replica)?)
            }
        })
    }

    /// Runs `reader` on the state. It may be called more than once.
    pub(crate) async fn read<T>(
        &self,
        reader: impl Fn(&State, Time) -> T,
    ) -> Result<T, StoreError> {
        match self {
            Self::Embedded(store) => Ok(store.read(reader)),
            Self::Shared(store) => Box::pin(store.read(None, reader)).await,
        }
    }

    /// As [`Store::read`], for a reader that is known to need `key`.
    pub(crate) async fn read_with<T>(
        &self,
        key: Key,
        reader: impl Fn(&State, Time) -> T,
    ) -> Result<T, StoreError> {
        match self {
            Self::Embedded(store) => Ok(store.read(reader)),
            Self::Shared(store) => Box::pin(store.read(Some(key), reader)).await,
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
        decide: impl Fn(&State, Time) -> TransactionResult<T> + Send + 'static,
    ) -> Result<(T, Receipt), StoreError> {
        match self {
            Self::Embedded(store) => Ok(store.transact(decide)),
            Self::Shared(store) => Ok((Box::pin(store.transact(decide)).await?, Receipt::Stored)),
        }
    }

    /// Submits changes, which are committed before any later operation. If the store is down, they
    /// are committed when it returns.
    pub(crate) fn submit(&self, changes: Vec<Change>) -> Receipt {
        match self {
            _ if changes.is_empty() => Receipt::Stored,
            Self::Embedded(store) => store.transact(|_, _| TransactionResult::new((), changes)).1,
            Self::Shared(store) => store.submit(changes),
        }
    }

    /// As [`Store::submit`], for a change that is not worth keeping through an outage.
    pub(crate) fn submit_best_effort(&self, change: Change) {
        match self {
            Self::Embedded(_) => drop(self.submit(vec![change])),
            Self::Shared(store) => store.submit_best_effort(change),
        }
    }

    /// Lists up to `limit` keys of a namespace that can be listed.
    pub(crate) async fn keys(
        &self,
        namespace: Namespace,
        limit: usize,
    ) -> Result<Vec<Key>, StoreError> {
        match self {
            Self::Embedded(store) => Ok(store.read(|state, now| {
                let live = state.entries_in(namespace).filter(|(_, entry)| now < entry.expires);
                live.map(|(key, _)| key).take(limit).collect()
            })),
            Self::Shared(store) => store.keys(shared::Index::Listed(namespace), limit).await,
        }
    }

    /// Lists the keys that are charged to `account`.
    pub(crate) async fn keys_of(&self, account: Account) -> Result<Vec<Key>, StoreError> {
        match self {
            Self::Embedded(store) => Ok(store.read(|state, _| state.keys_of(&account).collect())),
            Self::Shared(store) => store.keys(shared::Index::Account(account), usize::MAX).await,
        }
    }

    /// The rules' accounts that are in use. In Redis, only those that this replica has needed are known.
    pub(crate) fn rule_accounts(&self) -> Vec<Name> {
        match self {
            Self::Embedded(store) => {
                store.read(|state, _| state.accounts_in(Pool::Rules).cloned().collect())
            }
            Self::Shared(store) => store.rule_accounts.lock().iter().cloned().collect(),
        }
    }

    pub(crate) fn replica(&self) -> ReplicaId {
        match self {
            Self::Embedded(store) => store.replica,
            Self::Shared(store) => store.replica,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(_))
    }

    pub(crate) fn clear_rule_state(&self) {
        if let Self::Embedded(store) = self {
            store.clear_rule_state();
        }
    }

    /// Waits until every submitted change has been stored, or has failed.
    pub(crate) async fn close(&self) {
        let receipt = match self {
            Self::Embedded(store) => store.close(),
            Self::Shared(store) => store.release_lease(),
        };
        if let Err(StoreError(cause)) = receipt.wait().await {
            tracing::error!("the last changes to the state could not be saved: {cause}");
        }
    }
}
