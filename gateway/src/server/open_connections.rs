//! The open connections of one listener, and which of them to close when there are too many.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use super::activity::Activity;

/// How long a new connection usually has to show a credential before it may be closed.
const TIME_TO_IDENTIFY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OpenConnections {
    /// Each task returns its connection's number.
    tasks: JoinSet<u64>,
    /// By number, and so oldest first.
    open: BTreeMap<u64, Connection>,
    count: u64,
}

struct Connection {
    task: AbortHandle,
    accepted: Instant,
    activity: Activity,
    caller: Arc<OnceLock<Name>>,
    refusals: Weak<()>,
}

impl OpenConnections {
    pub(super) fn spawn(
        &mut self,
        activity: Activity,
        caller: Arc<OnceLock<Name>>,
        refusals: Weak<()>,
        served: impl Future<Output = ()> + Send + 'static,
    ) {
        self.count += 1;
        let number = self.count;
        let task = self.tasks.spawn(served.map(move |()| number));
        self.open.insert(
            number,
            Connection { task, accepted: Instant::now(), activity, caller, refusals },
        );
    }

    /// Waits until a connection has ended. Returns false if none is open.
    pub(super) async fn join_next(&mut self) -> bool {
        match self.tasks.join_next().await {
            Some(Ok(number)) => drop(self.open.remove(&number)),
            Some(Err(error)) if error.is_panic() => {
                self.open.retain(|_, it| it.task.id() != error.id())
            }
            Some(Err(_)) => {}
            None => return false,
        }
        true
    }

    pub(super) async fn close_all(mut self) {
        self.tasks.shutdown().await;
    }

    /// Makes room for one more connection, and returns false if every one is in use.
    pub(super) fn make_room(&mut self, limit: usize) -> bool {
        if self.open.len() < limit {
            return true;
        }
        let number = self
            .oldest_unidentified(limit)
            .or_else(|| self.claim_refused())
            .or_else(|| self.claim_longest_idle());
        let closed = number.and_then(|number| self.open.remove(&number));
        closed.inspect(|connection| connection.task.abort()).is_some()
    }

    /// Even a new one qualifies if such connections take up half of the limit.
    fn oldest_unidentified(&self, limit: usize) -> Option<u64> {
        let mut unidentified = self.open.iter().filter(|(_, it)| it.caller.get().is_none());
        let (number, oldest) = unidentified.next()?;
        let is_due = oldest.accepted.elapsed() >= TIME_TO_IDENTIFY;
        (is_due || unidentified.count() >= limit / 2).then_some(*number)
    }

    /// A connection whose requests are all over their caller's share, and still sending their bodies.
    fn claim_refused(&self) -> Option<u64> {
        let mut refused = self.open.iter().filter(|(_, it)| it.refusals.strong_count() > 1);
        refused
            .find(|(_, it)| it.activity.close_if_open(it.refusals.strong_count().saturating_sub(1)))
            .map(|(number, _)| *number)
    }

    /// An idle connection of the caller that has the most. It begins no request after this.
    fn claim_longest_idle(&self) -> Option<u64> {
        let mut counts = FastMap::<&Name, usize>::default();
        for caller in self.open.values().filter_map(|it| it.caller.get()) {
            *counts.entry(caller).or_default() += 1;
        }
        let idle = self.open.iter().filter_map(|(number, it)| {
            Some((counts.get(it.caller.get()?)?, Reverse(it.activity.idle_since()?), *number))
        });
        let (.., number) = idle.max()?;
        self.open.get(&number)?.activity.close_if_open(0).then_some(number)
    }
}
