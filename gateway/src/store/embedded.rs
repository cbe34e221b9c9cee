//! The store of a single gateway: state in memory, and a thread that writes the journal.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::journal::{Journal, Line};
use super::{Outage, Receipt, Step};
use crate::id::{ReplicaId, Time};
use crate::keys::Keys;
use crate::state::{Keeping, Key, State};
use crate::table::Set;

/// A rate counter may lose 100 ms in a crash. Waiting half of that leaves time to write.
const WRITE_WITHIN: Duration = Duration::from_millis(50);
/// Calls wait for the lock while cells are copied out, so that is done in small batches.
const COPIED_AT_ONCE: usize = 256;

/// A store that keeps the state in this process, with or without a journal.
pub(crate) struct Embedded {
    common: Arc<Common>,
    keeper: Option<JoinHandle<()>>,
}

/// What the store shares with its journal thread.
struct Common {
    inner: Mutex<Inner>,
    work: Condvar,
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct Inner {
    state: State,
    unwritten: Set<Key>,
    /// How many rounds of writing have begun.
    rounds: u64,
    /// Whether someone is waiting for the next round to be synced to disk.
    is_awaited: bool,
    is_closing: bool,
}

/// The last round of writing that was tried, the last that was synced, and the last error.
#[derive(Default)]
struct Progress {
    tried: u64,
    synced: u64,
    failure: String,
}

/// A round of writing that has yet to end.
pub(crate) struct Flush(watch::Receiver<Progress>, u64);

impl Flush {
    pub(super) async fn done(self) -> Result<(), Outage> {
        let Self(mut progress, round) = self;
        match progress.wait_for(|progress| progress.tried >= round).await {
            Ok(progress) if progress.synced >= round => Ok(()),
            Ok(progress) => {
                Err(Outage(format!("its journal cannot be written: {}", progress.failure)))
            }
            Err(_) => Err(Outage("the gateway is stopping".to_owned())),
        }
    }
}

impl Embedded {
    pub(super) fn in_memory(replica: ReplicaId) -> Self {
        let inner = Mutex::new(Inner { state: State::of(replica), ..Inner::default() });
        let common = Common { inner, work: Condvar::new(), progress: watch::Sender::default() };
        Self { common: Arc::new(common), keeper: None }
    }

    pub(super) fn open(data_dir: &Path, keys: &Keys, replica: ReplicaId) -> io::Result<Self> {
        let mut store = Self::in_memory(replica);
        let journal = Journal::open(data_dir, keys, &mut store.common.inner.lock().state)?;
        let common = Arc::clone(&store.common);
        let keeper = std::thread::Builder::new().name("journal".to_owned());
        store.keeper = Some(keeper.spawn(move || common.keep(journal))?);
        Ok(store)
    }

    pub(super) fn read<T>(&self, reader: impl FnOnce(&State, Time) -> T) -> T {
        reader(&self.common.inner.lock().state, Time::now())
    }

    pub(super) fn transact<T>(&self, decide: impl FnOnce(&State, Time) -> Step<T>) -> (T, Receipt) {
        let mut inner = self.common.inner.lock();
        // Read under the lock, so that transactions see time in their own order.
        let now = Time::now();
        inner.state.sweep(now);
        let Step { answer, changes, .. } = decide(&inner.state, now);
        let touched = inner.state.apply(&changes, now);
        (answer, self.note(&mut inner, touched))
    }

    pub(super) fn forget_rules(&self) {
        let mut inner = self.common.inner.lock();
        let touched = inner.state.forget_rules();
        let _ = self.note(&mut inner, touched);
    }

    pub(super) fn flush(&self) -> Receipt {
        self.next_round(&mut self.common.inner.lock())
    }

    /// Queues the touched cells for the journal. The receipt waits only if one of them is durable.
    fn note(&self, inner: &mut Inner, mut touched: Vec<Key>) -> Receipt {
        touched.retain(|key| self.keeper.is_some() && key.shelf.keeping() != Keeping::Transient);
        if inner.unwritten.is_empty() && !touched.is_empty() {
            self.common.work.notify_one();
        }
        inner.unwritten.extend(&touched);
        if touched.iter().any(|key| key.shelf.keeping() == Keeping::Durable) {
            self.next_round(inner)
        } else {
            Receipt::Kept
        }
    }

    fn next_round(&self, inner: &mut Inner) -> Receipt {
        if self.keeper.is_none() {
            return Receipt::Kept;
        }
        inner.is_awaited = true;
        self.common.work.notify_one();
        Receipt::Journal(Flush(self.common.progress.subscribe(), inner.rounds + 1))
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.common.inner.lock().is_closing = true;
        self.common.work.notify_one();
        if let Some(keeper) = self.keeper.take() {
            let _ = keeper.join();
        }
    }
}

impl Common {
    /// Writes the journal until the store closes. One sync serves every call that arrived during
    /// the one before.
    fn keep(&self, mut journal: Journal) {
        let mut has_failed = false;
        loop {
            let mut inner = self.inner.lock();
            let is_calm = |inner: &mut Inner| !inner.is_awaited && !inner.is_closing;
            self.work.wait_while(&mut inner, |inner| is_calm(inner) && inner.unwritten.is_empty());
            self.work.wait_while_for(&mut inner, is_calm, WRITE_WITHIN);
            let (syncs, is_last) = (!is_calm(&mut inner), inner.is_closing);
            let keys: Vec<Key> = std::mem::take(&mut inner.unwritten).into_iter().collect();
            (inner.rounds, inner.is_awaited) = (inner.rounds + 1, false);
            let round = inner.rounds;
            drop(inner);

            // A failed round has consumed the cells' deltas, so the next one writes whole cells.
            let line = if has_failed { Line::whole } else { Line::news };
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
            if journal.is_bloated()
                && let Err(error) = journal.rewrite(self.all_lines())
            {
                tracing::warn!("cannot compact the state's journal: {error}");
            }
        }
    }

    fn all_lines(&self) -> impl Iterator<Item = Line> {
        let is_kept = |key: &Key| key.shelf.keeping() != Keeping::Transient;
        let keys = self.inner.lock().state.keys().filter(is_kept).collect();
        self.lines(keys, Line::whole)
    }

    fn lines(
        &self,
        keys: Vec<Key>,
        line: fn(&mut State, Key) -> Line,
    ) -> impl Iterator<Item = Line> {
        (0..keys.len()).step_by(COPIED_AT_ONCE).flat_map(move |start| {
            let (state, some) = (&mut self.inner.lock().state, keys.iter().skip(start));
            some.take(COPIED_AT_ONCE).map(|key| line(state, *key)).collect::<Vec<_>>()
        })
    }
}
