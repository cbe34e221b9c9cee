//! Tracks open calls, which are the calls whose chain tokens are valid.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    BreakerTicket, Cell, CellContent, Change, Holds, Key, Namespace, Owner, State, StateOperation,
};
use crate::chain::Chain;
use crate::id::{CallId, Name, ReplicaId, Time};
use crate::keys::Digest;
use crate::state::{Entry, HostedCall, Pool};

/// A call that is being served. Its token is valid for as long as this record exists.
#[derive(Serialize, Deserialize)]
pub struct OpenCall {
    pub id: CallId,
    pub callee: Name,
    /// The callee's host, if it is a hosted agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
    /// For a call that fits no capability, its agent and its method, as in `files/read`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undeclared: Option<Name>,
    /// Includes the call's own hop.
    pub chain: Chain,
    pub linger: Duration,
    /// The keys of the rule state in which the call holds a slot until its task stops.
    pub holds: Vec<Key>,
    /// The breakers that count how its task ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub breakers: Vec<BreakerTicket>,
    /// The rules for which a person approved it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_under: Vec<Name>,
}

/// The cell of an open call.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenCallCell {
    pub call: Arc<OpenCall>,
    pub(super) closes: Time,
    /// The replica that is forwarding the call. If it dies before the reply, the token becomes
    /// invalid.
    carrier: Option<ReplicaId>,
    /// The key of the [`AttachedCalls`] of its task, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    task: Option<Key>,
    /// How many calls its account may keep open after their replies. Format 1 has no such limit.
    #[serde(default)]
    quota: Option<usize>,
}

impl OpenCall {
    pub fn key(call: CallId) -> Key {
        Namespace::Call.key(call.0)
    }
}

impl OpenCallCell {
    /// A call in flight has no quota, since the limit on requests bounds those.
    pub(super) fn pool(&self) -> Pool {
        match (self.carrier, self.task) {
            (Some(_), _) => Pool::Other,
            (None, Some(_)) => Pool::Tasks,
            (None, None) => Pool::Calls,
        }
    }

    /// The change that drops what was kept for a call that has been evicted.
    pub(super) fn after_eviction(&self) -> Change {
        match self.task {
            Some(task) => Change::new(task, StateOperation::Detach(self.call.id)),
            None => Change::remove(HostedCall::key(self.call.id)),
        }
    }
}

/// The calls that stay open while one task of an agent is unfinished.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AttachedCalls {
    calls: Vec<CallId>,
    /// The latest of these calls, until the task's outcome has been recorded for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    awaiting: Option<Arc<OpenCall>>,
    pub(super) until: Time,
    /// A copy, since the ids of other calls may push out the owner's own cell while the task runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) owner: Option<Owner>,
}

/// How long a finished task's result may take to be fetched, and still be recorded for its call.
const TIME_TO_FETCH: Duration = Duration::from_secs(300);

impl State {
    /// The call with this id, if its chain token is still valid.
    pub fn open_call(&self, id: CallId, now: Time) -> Option<&Arc<OpenCall>> {
        let opened = self.get::<OpenCallCell>(OpenCall::key(id), now)?;
        opened.carrier.is_none_or(|replica| self.is_alive(replica, now)).then_some(&opened.call)
    }

    /// The calls that stay open while `task` is unfinished. Empty unless `owner` owns the task.
    pub fn attached_calls(&self, task: Digest, owner: Digest, now: Time) -> Vec<Arc<OpenCall>> {
        let attached = self.get::<AttachedCalls>(Namespace::Attached.key(task), now);
        let is_ours = self.owner_of(task, now).is_some_and(|known: &Owner| known.identity == owner);
        if !is_ours {
            return Vec::new();
        }
        let calls = attached.into_iter().flat_map(|attached| &attached.calls);
        calls
            .filter_map(|id| {
                Some(Arc::clone(&self.get::<OpenCallCell>(OpenCall::key(*id), now)?.call))
            })
            .collect()
    }

    /// The call for which the outcome of `task` is still to be recorded, if `owner` owns the task.
    pub fn call_awaiting_outcome(
        &self,
        task: Digest,
        owner: Digest,
        now: Time,
    ) -> Option<&Arc<OpenCall>> {
        let attached = self.get::<AttachedCalls>(Namespace::Attached.key(task), now);
        self.owner_of(task, now).filter(|known| known.identity == owner)?;
        attached?.awaiting.as_ref()
    }

    /// Whether a host is running a call that it has yet to end.
    pub fn has_running_hosted_call(&self, now: Time) -> bool {
        self.hosted_calls().any(|call| call.obligations.is_some() && now < call.deadline)
    }

    pub fn hosted_calls(&self) -> impl Iterator<Item = &HostedCall> {
        self.entries_in(Namespace::Hosted).filter_map(|(_, it)| HostedCall::from_cell_ref(&it.cell))
    }

    /// Takes over the holds of the calls that the last run of this gateway left open.
    pub fn adopt_open_calls(&mut self, now: Time) {
        let cells = self.entries_in(Namespace::Call);
        let calls = cells.filter_map(|(_, entry)| OpenCallCell::from_cell_ref(&entry.cell));
        let (calls, replica): (Vec<_>, _) =
            (calls.map(|it| Arc::clone(&it.call)).collect(), self.replica);
        for call in calls {
            for key in &call.holds {
                self.amend(*key, now, |holds: &mut Holds| {
                    let own = holds.0.iter_mut().filter(|hold| hold.call == call.id);
                    own.for_each(|hold| hold.carrier = replica);
                });
            }
        }
        self.changed_keys.clear();
    }

    /// Edits a call that no replica is forwarding any more. If it stays open, it counts against its
    /// account from now on, and the account's oldest call may have to close.
    fn release_carrier(&mut self, key: Key, now: Time, edit: impl FnOnce(&mut OpenCallCell)) {
        self.note_read(key);
        let Some(Entry { account, cell: Cell::OpenCallCell(mut opened), .. }) =
            self.take(key).filter(|entry| now < entry.expires)
        else {
            return;
        };
        self.changed_keys.push(key);
        opened.carrier = None;
        edit(&mut opened);
        if now < opened.closes {
            let (pool, quota) = (opened.pool(), opened.quota.unwrap_or(usize::MAX));
            let account = self.account_to_charge(pool, &account, quota);
            let (expires, cell) = (opened.closes, Cell::OpenCallCell(opened));
            self.insert(key, Entry { account: account.clone(), expires, cell });
            self.evict_to_quota(pool, &account, quota, now);
        }
    }

    pub(super) fn close_call(&mut self, key: Key, now: Time) {
        self.release_carrier(key, now, |opened| {
            opened.closes = opened.closes.min(now + opened.call.linger);
            opened.task = None;
        });
    }

    pub(super) fn hand_to_host(&mut self, key: Key, deadline: Time, now: Time) {
        self.release_carrier(key, now, |opened| opened.closes = opened.closes.min(deadline));
    }

    pub(super) fn attach(&mut self, call: CallId, task: Key, now: Time) {
        let opened = self.get::<OpenCallCell>(OpenCall::key(call), now);
        let Some(opened) = opened.filter(|opened| opened.carrier.is_some()) else { return };
        let (origin, closes) = (opened.call.chain.origin.clone(), opened.closes);
        let awaiting = Some(Arc::clone(&opened.call));
        // Expired calls are dropped, or a task that never finishes would collect ids without limit.
        let AttachedCalls { mut calls, until, .. } =
            self.get(task, now).cloned().unwrap_or_default();
        calls.retain(|id| self.get::<OpenCallCell>(OpenCall::key(*id), now).is_some());
        calls.push(call);
        let owner = self.owner_of(task.digest, now).cloned();
        let attached = AttachedCalls { calls, awaiting, until: until.max(closes), owner };
        self.set_cell(task, &origin, attached.into_cell(), now);
        self.release_carrier(OpenCall::key(call), now, |opened| opened.task = Some(task));
    }

    pub(super) fn stop_task(
        &mut self,
        task: Key,
        owner: Digest,
        is_final: bool,
        is_in_doubt: bool,
        now: Time,
    ) {
        let calls = self.attached_calls(task.digest, owner, now);
        for call in &calls {
            for key in &call.holds {
                self.amend(*key, now, |holds: &mut Holds| {
                    if is_in_doubt {
                        holds.mark_ended(call.id);
                    } else {
                        holds.release(&[call.id]);
                    }
                });
            }
            if is_final {
                self.close_call(OpenCall::key(call.id), now);
            }
        }
        if is_final && !calls.is_empty() {
            self.amend(task, now, |attached: &mut AttachedCalls| {
                attached.calls.clear();
                attached.until =
                    if attached.awaiting.is_some() { now + TIME_TO_FETCH } else { now };
            });
        }
    }
}

impl AttachedCalls {
    pub(super) fn detach(&mut self, call: CallId) {
        self.calls.retain(|id| *id != call);
        if self.calls.is_empty() || self.awaiting.as_ref().is_some_and(|it| it.id == call) {
            self.stop_awaiting();
        }
    }

    pub(super) fn stop_awaiting(&mut self) {
        self.awaiting = None;
        if self.calls.is_empty() {
            self.until = Time(0);
        }
    }
}

impl Change {
    /// Makes the call's chain token valid. `replica` is the one that forwards the call, and `quota` is
    /// how many calls `account` may keep open after their replies.
    pub fn open_call(
        call: Arc<OpenCall>,
        replica: ReplicaId,
        account: &Name,
        quota: usize,
    ) -> Self {
        let (key, closes) = (OpenCall::key(call.id), call.chain.deadline);
        let (carrier, quota) = (Some(replica), Some(quota));
        Self::set(key, account, OpenCallCell { call, closes, carrier, task: None, quota })
    }

    /// Keeps the call's token valid until `deadline`, whatever happens to the replica that began it.
    pub fn hand_to_host(call: CallId, deadline: Time) -> Self {
        Self::new(OpenCall::key(call), StateOperation::HandToHost(deadline))
    }

    /// Ends the validity of the call's chain token, once its `linger` has passed.
    pub(crate) fn close_call(call: CallId) -> Self {
        Self::new(OpenCall::key(call), StateOperation::CloseCall)
    }

    /// Keeps the call's token valid until the task is seen to reach a final state.
    pub fn attach(call: CallId, task: Digest) -> Self {
        Self::new(Namespace::Attached.key(task), StateOperation::Attach(call))
    }

    /// Notes that the task's outcome has been recorded, or will be when its call is settled.
    pub fn stop_awaiting(task: Digest) -> Self {
        Self::new(Namespace::Attached.key(task), StateOperation::StopAwaiting)
    }

    /// Notes that the owner's task has stopped working: for good, or until its caller sends more
    /// input.
    pub fn stop_task(task: Digest, owner: Digest, is_final: bool, is_in_doubt: bool) -> Self {
        Self::new(
            Namespace::Attached.key(task),
            StateOperation::StopTask { owner, is_final, is_in_doubt },
        )
    }
}
