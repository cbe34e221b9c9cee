//! The store of a single gateway: state in memory, and a thread that writes the journal.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use reachgate_core::fast_hash::FastSet;
use reachgate_core::id::{ReplicaId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::state::{Durability, Key, State};
use tokio::sync::watch;

use super::handover::Handover;
use super::journal::{Journal, JournalLine};
use super::{Receipt, StoreError, TransactionResult};

/// A rate counter may lose 100 ms in a crash. Waiting half of that leaves time to write.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(50);
/// Calls wait for the lock while cells are copied out, so that is done in small batches.
const COPY_BATCH_SIZE: usize = 256;

/// A store that keeps the state in this process, with or without a journal.
pub(crate) struct Embedded {
    pub(super) replica: ReplicaId,
    common: Arc<Common>,
    journal_thread: Option<JoinHandle<()>>,
    handover: Option<Handover>,
}

/// What the store shares with its journal thread.
struct Common {
    inner: Mutex<Inner>,
    work: Condvar,
    progress: watch::Sender<WriteProgress>,
}

#[derive(Default)]
struct Inner {
    state: State,
    unwritten: FastSet<Key>,
    /// How many rounds of writing have begun.
    rounds: u64,
    /// Whether someone is waiting for the next round to be synced to disk.
    sync_requested: bool,
    is_closing: bool,
}

/// The last round of writing that was tried, the last that was synced, and the last error.
#[derive(Default)]
struct WriteProgress {
    tried: u64,
    synced: u64,
    failure: String,
}

/// A round of writing that has yet to end.
pub(crate) struct Flush(watch::Receiver<WriteProgress>, u64);

impl Flush {
    pub(super) async fn wait(self) -> Result<(), StoreError> {
        let Self(mut progress, round) = self;
        match progress.wait_for(|progress| progress.tried >= round).await {
            Ok(progress) if progress.synced >= round => Ok(()),
            Ok(progress) => {
                Err(StoreError(format!("its journal cannot be written: {}", progress.failure)))
            }
            Err(_) => Err(StoreError("the gateway is stopping".to_owned())),
        }
    }
}

impl Embedded {
    pub(super) fn in_memory(replica: ReplicaId) -> Self {
        let inner = Mutex::new(Inner { state: State::new(replica), ..Inner::default() });
        let common = Common { inner, work: Condvar::new(), progress: watch::Sender::default() };
        Self { replica, common: Arc::new(common), journal_thread: None, handover: None }
    }

    pub(super) fn open(data_dir: &Path, keys: &Arc<Keys>, replica: ReplicaId) -> io::Result<Self> {
        let mut store = Self::in_memory(replica);
        let journal = Journal::open(data_dir, keys, &mut store.common.inner.lock().state)?;
        let handover = Handover { data_dir: data_dir.to_owned(), keys: Arc::clone(keys) };
        handover.restore(&mut store.common.inner.lock().state)?;
        store.handover = Some(handover);
        let common = Arc::clone(&store.common);
        let journal_thread = std::thread::Builder::new().name("journal".to_owned());
        store.journal_thread =
            Some(journal_thread.spawn(move || common.run_journal_writer(journal))?);
        Ok(store)
    }

    pub(super) fn read<T>(&self, reader: impl FnOnce(&State, Time) -> T) -> T {
        reader(&self.common.inner.lock().state, Time::now())
    }

    pub(super) fn transact<T>(
        &self,
        decide: impl FnOnce(&State, Time) -> TransactionResult<T>,
    ) -> (T, Receipt) {
        let mut inner = self.common.inner.lock();
        // Read under the lock, so that transactions see time in their own order.
        let now = Time::now();
        inner.state.sweep(now);
        let TransactionResult { answer, changes, .. } = decide(&inner.state, now);
        let touched = inner.state.apply(&changes, now);
        (answer, self.queue_for_journal(&mut inner, touched))
    }

    pub(super) fn clear_rule_state(&self) {
        let mut inner = self.common.inner.lock();
        let touched = inner.state.clear_rule_state();
        let _ = self.queue_for_journal(&mut inner, touched);
    }

    pub(super) fn close(&self) -> Receipt {
        let mut inner = self.common.inner.lock();
        if let Some(Err(error)) = self.handover.as_ref().map(|it| it.save(&inner.state)) {
            tracing::error!("cannot save the running tasks for the next start: {error}");
        }
        self.request_sync(&mut inner)
    }

    /// Queues the touched cells for the journal. The receipt waits only if one of them is durable.
    fn queue_for_journal(&self, inner: &mut Inner, mut touched: Vec<Key>) -> Receipt {
        touched.retain(|key| {
            self.journal_thread.is_some() && key.namespace.durability().is_journaled()
        });
        if inner.unwritten.is_empty() && !touched.is_empty() {
            self.common.work.notify_one();
        }
        inner.unwritten.extend(&touched);
        if touched.iter().any(|key| key.namespace.durability() == Durability::Durable) {
            self.request_sync(inner)
        } else {
            Receipt::Stored
        }
    }

    fn request_sync(&self, inner: &mut Inner) -> Receipt {
        if self.journal_thread.is_none() {
            return Receipt::Stored;
        }
        inner.sync_requested = true;
        self.common.work.notify_one();
        Receipt::Journal(Flush(self.common.progress.subscribe(), inner.rounds + 1))
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.common.inner.lock().is_closing = true;
        self.common.work.notify_one();
        if let Some(journal_thread) = self.journal_thread.take() {
            let _ = journal_thread.join();
        }
    }
}

impl Common {
    /// Writes the journal until the store closes. One sync serves every call that arrived during
    /// the one before.
    fn run_journal_writer(&self, mut journal: Journal) {
        let mut has_failed = false;
        loop {
            let mut inner = self.inner.lock();
            let can_wait = |inner: &mut Inner| !inner.sync_requested && !inner.is_closing;
            self.work.wait_while(&mut inner, |inner| can_wait(inner) && inner.unwritten.is_empty());
            self.work.wait_while_for(&mut inner, can_wait, MAX_WRITE_DELAY);
            let (syncs, is_last) = (!can_wait(&mut inner), inner.is_closing);
            let keys: Vec<Key> = std::mem::take(&mut inner.unwritten).into_iter().collect();
            (inner.rounds, inner.sync_requested) = (inner.rounds + 1, false);
            let round = inner.rounds;
            drop(inner);

            // A failed round has consumed the cells' deltas, so the next one writes whole cells.
            let line = if has_failed { JournalLine::full } else { JournalLine::delta };
            let written = if journal.is_damaged() {
                journal.rewrite(self.all_lines())
            } else {
                journal.append(self.lines(keys.clone(), line), syncs)
            };
            if !has_failed && let Err(error) = &written {
                tracing::error!("cannot write the state: {error}");
            }
            has_failed = written.is_err();
            if has_failed {
                self.inner.lock().unwritten.extend(keys);
            }
            self.progress.send_modify(|progress| {
                progress.tried = round;
                match written {
                    Ok(()) if syncs => progress.synced = round,
                    Ok(()) => {}
                    Err(error) => progress.failure = error.to_string(),
                }
            });
            if is_last {
                return;
            }
            if journal.needs_compaction()
                && let Err(error) = journal.rewrite(self.all_lines())
            {
                tracing::warn!("cannot compact the state's journal: {error}");
            }
        }
    }

    fn all_lines(&self) -> impl Iterator<Item = JournalLine> {
        let is_persistent = |key: &Key| key.namespace.durability().is_journaled();
        let keys = self.inner.lock().state.keys().filter(is_persistent).collect();
        self.lines(keys, JournalLine::full)
    }

    fn lines(
        &self,
        keys: Vec<Key>,
        line: fn(&mut State, Key) -> JournalLine,
    ) -> impl Iterator<Item = JournalLine> {
        (0..keys.len()).step_by(COPY_BATCH_SIZE).flat_map(move |start| {
            let (state, batch) = (&mut self.inner.lock().state, keys.iter().skip(start));
            batch.take(COPY_BATCH_SIZE).map(|key| line(state, *key)).collect::<Vec<_>>()
        })
    }
}
