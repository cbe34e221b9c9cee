//! Brings the state that format 1 left in Redis up to date. A journal gets the same when it is read.

use reachgate_core::state::{Change, Pool, State};

use super::{Store, StoreError, TransactionResult};

const BATCH_SIZE: usize = 256;

impl Store {
    /// Remembers for ever who owns each context, even if its origin is no longer in the file. In format 1
    /// only a cell that Redis lets expire says so, and the id would then be free for anyone to take.
    pub(crate) async fn migrate_context_owners(&self) -> Result<(), StoreError> {
        let Self::Shared(store) = self else { return Ok(()) };
        for origin in store.accounts(Pool::Owners).await? {
            let owners = self.keys_of((Pool::Owners, origin)).await?;
            for keys in owners.chunks(BATCH_SIZE).map(<[_]>::to_vec) {
                let remember = move |state: &State, _| {
                    let changes = keys
                        .iter()
                        .filter_map(|key| Change::after_eviction(*key, state.entry(*key)?));
                    TransactionResult::new((), changes.collect())
                };
                store.transact(remember).await?;
            }
        }
        Ok(())
    }
}
