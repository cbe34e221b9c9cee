//! Changes to the state, which the core returns and a store commits.

use std::sync::Arc;

use super::{Cell, CellContent, Entry, Key, State};
use crate::config::Name;
use crate::id::Time;

type ChangeFn = dyn Fn(&mut State, Time) + Send + Sync;

/// A change to the state. A store may have to run it more than once before it commits.
#[derive(Clone)]
pub(crate) struct Change(Arc<ChangeFn>);

impl Change {
    /// Edits one cell, which is `None` if absent. A new one is charged to `origin`.
    pub(crate) fn edit<T: CellContent>(
        key: Key,
        origin: &Name,
        edit: impl Fn(&mut Option<T>, Time) + Send + Sync + 'static,
    ) -> Self {
        let origin = origin.clone();
        Self::new(move |state, now| state.edit(key, &origin, now, |cell| edit(cell, now)))
    }

    pub(crate) fn set<T: CellContent + Clone + Send + Sync + 'static>(
        key: Key,
        origin: &Name,
        content: T,
    ) -> Self {
        Self::edit(key, origin, move |cell, _| *cell = Some(content.clone()))
    }

    /// Edits one cell, if it exists.
    pub(crate) fn amend<T: CellContent>(
        key: Key,
        amend: impl Fn(&mut T, Time) + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |state, now| state.amend(key, now, |content| amend(content, now)))
    }

    pub(crate) fn remove(key: Key) -> Self {
        Self::new(move |state, _| {
            if state.entry(key).is_some() {
                state.take(key);
                state.changed_keys.push(key);
            }
        })
    }

    /// Moves a cell to another key, merging it with any cell that is already there.
    pub(crate) fn merge(from: Key, to: Key) -> Self {
        let (add, remove) = (Self::merge_copy(from, to), Self::remove(from));
        Self::new(move |state, now| {
            add.run(state, now);
            remove.run(state, now);
        })
    }

    /// Copies a cell to another key, merging it with any cell that is already there.
    pub(crate) fn merge_copy(from: Key, to: Key) -> Self {
        Self::new(move |state, now| {
            let cells =
                [from, to].map(|key| state.entry(key).filter(|it| now < it.expires).cloned());
            let Some(mut entry) = cells.into_iter().flatten().reduce(Entry::merge) else { return };
            // The journal has nothing under the new key yet, so the whole window must be written.
            if let Cell::Window(window) = &mut entry.cell {
                window.mark_all_changed();
            }
            state.set_entry(to, entry);
            state.changed_keys.push(to);
        })
    }

    /// Runs this change, and then evicts the least recently edited cells of the key's pool until
    /// they fit `quota`.
    pub(crate) fn with_eviction(self, key: Key, origin: &Name, quota: usize) -> Self {
        let account = (key.namespace.pool(), origin.clone());
        Self::new(move |state, now| {
            self.run(state, now);
            state.evict_to_quota(account.clone(), quota, now);
        })
    }

    pub(super) fn new(run: impl Fn(&mut State, Time) + Send + Sync + 'static) -> Self {
        Self(Arc::new(run))
    }

    pub(super) fn run(&self, state: &mut State, now: Time) {
        (self.0)(state, now);
    }
}
