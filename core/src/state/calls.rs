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
    is_working: bool,
}

/// The calls that stay open while one task of an agent is unfinished.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AttachedCalls {
    calls: Vec<CallId>,
    /// The latest of these calls, until the task's outcome has been recorded for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    awaiting: Option<Arc<OpenCall>>,
    pub(super) until: Time,
}

/// How long a finished task's result may take to be fetched, and still be recorded for its call.
const TIME_TO_FETCH: Duration = Duration::from_secs(300);

fn call_key(call: CallId) -> Key {
    Namespace::Call.key(call.0)
}

impl State {
    /// The call with this id, if its chain token is still valid.
    pub fn open_call(&self, id: CallId, now: Time) -> Option<&Arc<OpenCall>> {
        let opened = self.get::<OpenCallCell>(call_key(id), now)?;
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
            .filter_map(|id| Some(Arc::clone(&self.get::<OpenCallCell>(call_key(*id), now)?.call)))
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

    /// Whether an agent is still working on a task whose call has been answered.
    pub fn has_running_task(&self, now: Time) -> bool {
        self.entries.values().any(|entry| {
            matches!(&entry.cell, Cell::OpenCallCell(opened) if opened.is_working && now < opened.closes)
        })
    }

    pub(super) fn close_call(&mut self, key: Key, now: Time) {
        self.amend(key, now, |opened: &mut OpenCallCell| {
            opened.closes = opened.closes.min(now + opened.call.linger);
            (opened.carrier, opened.is_working) = (None, false);
        });
    }

    pub(super) fn hand_to_host(&mut self, key: Key, deadline: Time, now: Time) {
        self.amend(key, now, |opened: &mut OpenCallCell| {
            (opened.carrier, opened.is_working) = (None, true);
            opened.closes = opened.closes.min(deadline);
        });
    }

    pub(super) fn attach(&mut self, call: CallId, task: Key, now: Time) {
        let opened = self.get::<OpenCallCell>(call_key(call), now);
        let Some(opened) = opened.filter(|opened| opened.carrier.is_some()) else { return };
        let (origin, closes) = (opened.call.chain.origin.clone(), opened.closes);
        let awaiting = Some(Arc::clone(&opened.call));
        self.amend(call_key(call), now, |opened: &mut OpenCallCell| {
            (opened.carrier, opened.is_working) = (None, true);
        });
        // Expired calls are dropped, or a task that never finishes would collect ids without limit.
        let AttachedCalls { mut calls, until, .. } =
            self.get(task, now).cloned().unwrap_or_default();
        calls.retain(|id| self.get::<OpenCallCell>(call_key(*id), now).is_some());
        calls.push(call);
        let attached = AttachedCalls { calls, awaiting, until: until.max(closes) };
        self.set_cell(task, &origin, attached.into_cell(), now);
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
                self.close_call(call_key(call.id), now);
            } else {
                self.amend(call_key(call.id), now, |opened: &mut OpenCallCell| {
                    opened.is_working = false
                });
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
    pub(super) fn stop_awaiting(&mut self) {
        self.awaiting = None;
        if self.calls.is_empty() {
            self.until = Time(0);
        }
    }
}

impl Change {
    /// Makes the call's chain token valid. `replica` is the one that forwards the call.
    pub fn open_call(call: Arc<OpenCall>, replica: ReplicaId) -> Self {
        let (key, origin, closes) =
            (call_key(call.id), call.chain.origin.clone(), call.chain.deadline);
        Self::set(
            key,
            &origin,
            OpenCallCell { call, closes, carrier: Some(replica), is_working: false },
        )
    }

    /// Keeps the call's token valid until `deadline`, whatever happens to the replica that began it.
    pub fn hand_to_host(call: CallId, deadline: Time) -> Self {
        Self::new(call_key(call), StateOperation::HandToHost(deadline))
    }

    /// Ends the validity of the call's chain token, once its `linger` has passed.
    pub(crate) fn close_call(call: CallId) -> Self {
        Self::new(call_key(call), StateOperation::CloseCall)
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
