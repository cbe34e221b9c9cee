//! The two things that can be asked of the shared state, and what each does when Redis fails it.

use tokio::sync::oneshot;

use crate::id::Time;
use crate::state::{Change, State};
use crate::store::{Outage, Step};

/// Why a job was not committed.
#[derive(Clone)]
pub(super) struct Setback {
    pub(super) outage: Outage,
    pub(super) kind: SetbackKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SetbackKind {
    NotCommitted,
    /// The commit was sent, and no answer came.
    MaybeCommitted,
    /// The job needs a cell that cannot be read, so trying again is of no use.
    Hopeless,
}

pub(super) trait Job: Send {
    fn decide(&mut self, state: &State, now: Time) -> Vec<Change>;

    /// Returns the changes that are still to be made.
    fn finish(self: Box<Self>, result: Result<(), Setback>) -> Vec<Change>;
}

/// With the changes that would undo it.
pub(super) type Answer<T> = Result<(T, Vec<Change>), Outage>;

pub(super) struct Transaction<F, T> {
    decide: F,
    decided: Option<(T, Vec<Change>)>,
    sender: oneshot::Sender<Answer<T>>,
}

impl<F, T> Transaction<F, T> {
    pub(super) fn new(decide: F, sender: oneshot::Sender<Answer<T>>) -> Self {
        Self { decide, decided: None, sender }
    }
}

impl<F: Fn(&State, Time) -> Step<T> + Send, T: Send> Job for Transaction<F, T> {
    fn decide(&mut self, state: &State, now: Time) -> Vec<Change> {
        self.decided = None;
        if self.sender.is_closed() {
            return Vec::new();
        }
        let Step { answer, changes, undo } = (self.decide)(state, now);
        self.decided = Some((answer, undo));
        changes
    }

    fn finish(self: Box<Self>, result: Result<(), Setback>) -> Vec<Change> {
        match (result, self.decided) {
            (Ok(()), Some(decided)) => match self.sender.send(Ok(decided)) {
                Err(Ok((_, undo))) => undo,
                _ => Vec::new(),
            },
            (Ok(()), None) => Vec::new(),
            (Err(Setback { outage, kind }), decided) => {
                let _ = self.sender.send(Err(outage));
                let undo = decided.filter(|_| kind == SetbackKind::MaybeCommitted);
                undo.into_iter().flat_map(|(_, undo)| undo).filter(Change::is_repeatable).collect()
            }
        }
    }
}

pub(super) struct Post {
    pub(super) changes: Vec<Change>,
    pub(super) sender: Option<oneshot::Sender<Result<(), Outage>>>,
    pub(super) outlasts_outages: bool,
}

impl Post {
    pub(super) fn lasting(changes: Vec<Change>) -> Self {
        Self { changes, sender: None, outlasts_outages: true }
    }
}

impl Job for Post {
    fn decide(&mut self, _state: &State, _now: Time) -> Vec<Change> {
        self.changes.clone()
    }

    fn finish(mut self: Box<Self>, result: Result<(), Setback>) -> Vec<Change> {
        match result.as_ref().map_err(|setback| setback.kind) {
            _ if !self.outlasts_outages => self.changes.clear(),
            Ok(()) | Err(SetbackKind::Hopeless) => self.changes.clear(),
            Err(SetbackKind::MaybeCommitted) => self.changes.retain(Change::is_repeatable),
            Err(SetbackKind::NotCommitted) => {}
        }
        if let Some(sender) = self.sender {
            let _ = sender.send(result.map_err(|setback| setback.outage));
        }
        self.changes
    }
}
