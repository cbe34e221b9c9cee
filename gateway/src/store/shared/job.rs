//! The kinds of job for the shared store, and what each does when Redis fails.

use reachgate_core::id::Time;
use reachgate_core::state::{Account, Change, Entry, Key, MissingReads, State};
use tokio::sync::oneshot;

use crate::store::{StoreError, TransactionResult};

/// Work that runs on a snapshot of the state, and is then told whether it was committed.
pub(super) trait Job: Send {
    fn decide(&mut self, state: &State, now: Time) -> Vec<Change>;

    fn finish(self: Box<Self>, result: Result<(), StoreError>) -> FollowUp;
}

/// The changes that are still to be made, depending on whether a job's own were committed. After a
/// commit that got no answer, that is only known once the worker has reconnected.
#[derive(Default)]
pub(super) struct FollowUp {
    pub(super) if_committed: Vec<Change>,
    pub(super) if_not_committed: Vec<Change>,
}

/// A transaction's answer, with the changes that would undo it.
pub(super) type TransactionReply<T> = Result<(T, Vec<Change>), StoreError>;

/// A job that decides from the state, and sends its answer once that is committed.
pub(super) struct Transaction<F, T> {
    decide: F,
    decided: Option<(T, Vec<Change>)>,
    sender: oneshot::Sender<TransactionReply<T>>,
}

impl<F, T> Transaction<F, T> {
    pub(super) fn new(decide: F, sender: oneshot::Sender<TransactionReply<T>>) -> Self {
        Self { decide, decided: None, sender }
    }
}

impl<F: Fn(&State, Time) -> TransactionResult<T> + Send, T: Send> Job for Transaction<F, T> {
    fn decide(&mut self, state: &State, now: Time) -> Vec<Change> {
        self.decided = None;
        if self.sender.is_closed() {
            return Vec::new();
        }
        let TransactionResult { answer, changes, undo } = (self.decide)(state, now);
        self.decided = Some((answer, undo));
        changes
    }

    fn finish(self: Box<Self>, result: Result<(), StoreError>) -> FollowUp {
        let undelivered = match (result, self.decided) {
            (Ok(()), Some(decided)) => self.sender.send(Ok(decided)).err().and_then(Result::ok),
            (Ok(()), None) => None,
            (Err(error), decided) => {
                let _ = self.sender.send(Err(error));
                decided
            }
        };
        FollowUp {
            if_committed: undelivered.map(|(_, undo)| undo).unwrap_or_default(),
            if_not_committed: Vec::new(),
        }
    }
}

/// A job that copies some cells out, for a reader to work on.
pub(super) struct Fetch {
    pub(super) wanted: MissingReads,
    pub(super) fetched: Option<Fetched>,
    pub(super) sender: oneshot::Sender<Result<Fetched, StoreError>>,
}

pub(super) struct Fetched {
    pub(super) cells: Vec<(Key, Option<Entry>)>,
    pub(super) used: Vec<(Account, usize)>,
    pub(super) now: Time,
}

impl Job for Fetch {
    fn decide(&mut self, state: &State, now: Time) -> Vec<Change> {
        let cells = self.wanted.keys.iter().map(|key| (*key, state.entry(*key).cloned())).collect();
        let used = self.wanted.accounts.iter().map(|it| (it.clone(), state.used_by(it.0, &it.1)));
        self.fetched = Some(Fetched { cells, used: used.collect(), now });
        Vec::new()
    }

    fn finish(self: Box<Self>, result: Result<(), StoreError>) -> FollowUp {
        let Self { fetched, sender, .. } = *self;
        let _ = sender.send(result.and_then(|()| fetched.ok_or_else(super::stopping_error)));
        FollowUp::default()
    }
}

/// A job that applies a fixed list of changes.
pub(super) struct Submission {
    pub(super) changes: Vec<Change>,
    pub(super) sender: Option<oneshot::Sender<Result<(), StoreError>>>,
    pub(super) retries_after_outage: bool,
}

impl Submission {
    pub(super) fn with_retry(changes: Vec<Change>) -> Self {
        Self { changes, sender: None, retries_after_outage: true }
    }
}

impl Job for Submission {
    fn decide(&mut self, _state: &State, _now: Time) -> Vec<Change> {
        self.changes.clone()
    }

    fn finish(self: Box<Self>, result: Result<(), StoreError>) -> FollowUp {
        if let Some(sender) = self.sender {
            let _ = sender.send(result);
        }
        FollowUp {
            if_committed: Vec::new(),
            if_not_committed: if self.retries_after_outage { self.changes } else { Vec::new() },
        }
    }
}
