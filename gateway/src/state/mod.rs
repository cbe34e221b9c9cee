//! What the gateway remembers between calls.
//!
//! The core reads a [`State`] and answers with [`Change`]s. Only the [`Store`] applies them.

mod open_calls;
mod owners;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use owners::Owner;
pub(crate) use windows::{Mark, Window};

use crate::chain::OpenCall;
use crate::config::{Endpoint, Name};
use crate::id::{CallId, Time};
use crate::keys::Digest;

/// How long an expired entry can go on taking up its origin's room.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

const MOST_DECLARED_PATHS: usize = 32;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) calls: open_calls::OpenCalls,
    pub(crate) owners: owners::Owners,
    pub(crate) windows: windows::Windows,
    /// The paths that an agent has declared, by its name and address.
    declared: HashMap<(Name, String), Vec<String>>,
    swept: Time,
}

#[derive(Clone)]
pub(crate) enum Change {
    Count {
        key: Digest,
        mark: Mark,
        origin: Name,
    },
    Uncount {
        key: Digest,
        mark: Mark,
    },
    Open(Arc<OpenCall>),
    /// The call's token now stays good until the task is seen to be final.
    Attach {
        call: CallId,
        task: Digest,
    },
    /// The call's task waits for its caller.
    Rest(CallId),
    Close(CallId),
    /// Has no effect on a handle that is someone else's. `room` is how many the origin may hold.
    Own {
        handle: Digest,
        owner: Owner,
        room: usize,
    },
    Disown(Digest),
    Declare {
        agent: Name,
        url: String,
        paths: Vec<String>,
    },
}

impl Change {
    /// The change that takes a count back.
    pub(crate) fn inverse(&self) -> Option<Self> {
        match self {
            Self::Count { key, mark, .. } => Some(Self::Uncount { key: *key, mark: mark.clone() }),
            _ => None,
        }
    }
}

impl State {
    pub(crate) fn apply(&mut self, changes: impl IntoIterator<Item = Change>, now: Time) {
        for change in changes {
            match change {
                Change::Count { key, mark, origin } => self.windows.count(key, mark, origin),
                Change::Uncount { key, mark } => self.windows.uncount(key, &mark),
                Change::Open(call) => self.calls.open(call),
                Change::Attach { call, task } => self.calls.attach(call, task),
                Change::Rest(call) => self.calls.rest(call),
                Change::Close(call) => self.calls.close(call, now),
                Change::Own { handle, owner, room } => self.owners.own(handle, owner, room),
                Change::Disown(handle) => self.owners.disown(handle),
                Change::Declare { agent, url, mut paths } => {
                    // A card may differ by caller or version, so earlier paths stay.
                    let known = self.declared.entry((agent, url)).or_default();
                    paths.retain(|path| !known.contains(path));
                    paths.dedup();
                    known.splice(..0, paths);
                    known.truncate(MOST_DECLARED_PATHS);
                }
            }
        }
    }

    pub(crate) fn declared_paths(&self, endpoint: &Endpoint) -> Vec<String> {
        self.declared
            .get(&(endpoint.agent.clone(), endpoint.url.whole()))
            .cloned()
            .unwrap_or_default()
    }

    fn sweep(&mut self, now: Time) {
        if now.since(self.swept).max(self.swept.since(now)) >= SWEEP_INTERVAL {
            self.calls.sweep(now);
            self.windows.sweep(now);
            self.swept = now;
        }
    }
}

/// The state of one gateway, in memory.
#[derive(Default)]
pub(crate) struct Store(Mutex<State>);

impl Store {
    pub(crate) fn read<T>(&self, reader: impl FnOnce(&State) -> T) -> T {
        reader(&self.0.lock())
    }

    /// Decides and commits as one step: no other change comes between the two.
    pub(crate) fn transact<T>(&self, decide: impl FnOnce(&State, Time) -> (T, Vec<Change>)) -> T {
        let mut state = self.0.lock();
        // Read under the lock, so that transactions see time in their own order.
        let now = Time::now();
        state.sweep(now);
        let (answer, changes) = decide(&state, now);
        state.apply(changes, now);
        answer
    }

    pub(crate) fn commit(&self, changes: Vec<Change>) {
        if !changes.is_empty() {
            self.transact(|_, _| ((), changes));
        }
    }

    pub(crate) fn forget_rules(&self) {
        self.0.lock().windows = windows::Windows::default();
    }
}

/// How many entries of some kind each origin has caused.
#[derive(Default)]
struct Usage(HashMap<Name, usize>);

impl Usage {
    fn of(&self, origin: &str) -> usize {
        self.0.get(origin).copied().unwrap_or(0)
    }

    fn add(&mut self, origin: &Name) {
        *self.0.entry(origin.clone()).or_default() += 1;
    }

    fn release(&mut self, origin: &str) {
        if let Some(count) = self.0.get_mut(origin) {
            *count = count.saturating_sub(1);
        }
    }
}
