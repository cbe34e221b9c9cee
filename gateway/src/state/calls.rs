//! Tracks open calls, which are the calls whose chain tokens are valid.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cell, Change, Holds, Key, Namespace, Owner, State};
use crate::chain::OpenCall;
use crate::id::{CallId, ReplicaId, Time};
use crate::keys::Digest;

/// The cell of an open call.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OpenCallCell {
    pub(crate) call: Arc<OpenCall>,
    pub(super) closes: Time,
    /// The replica that is forwarding the call. If it dies before the reply, the token becomes
    /// invalid.
    carrier: Option<ReplicaId>,
    is_working: bool,
}

/// The calls that stay open while one task of an agent is unfinished.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct AttachedCalls {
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
    pub(crate) fn open_call(&self, id: CallId, now: Time) -> Option<&Arc<OpenCall>> {
        let opened = self.get::<OpenCallCell>(call_key(id), now)?;
        opened.carrier.is_none_or(|replica| self.is_alive(replica, now)).then_some(&opened.call)
    }

    /// The calls that stay open while `task` is unfinished. Empty unless `owner` owns the task.
    pub(crate) fn attached_calls(
        &self,
        task: Digest,
        owner: Digest,
        now: Time,
    ) -> Vec<Arc<OpenCall>> {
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
    pub(crate) fn call_awaiting_outcome(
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
    pub(crate) fn has_running_task(&self, now: Time) -> bool {
        self.entries.values().any(|entry| {
            matches!(&entry.cell, Cell::OpenCallCell(opened) if opened.is_working && now < opened.closes)
        })
    }

    fn close(&mut self, id: CallId, now: Time) {
        self.amend(call_key(id), now, |opened: &mut OpenCallCell| {
            opened.closes = opened.closes.min(now + opened.call.linger);
            (opened.carrier, opened.is_working) = (None, false);
        });
    }
}

impl Change {
    pub(crate) fn open_call(call: Arc<OpenCall>, replica: ReplicaId) -> Self {
        Self::edit(call_key(call.id), &call.chain.origin.clone(), move |cell, _| {
            let (call, closes) = (Arc::clone(&call), call.chain.deadline);
            *cell = Some(OpenCallCell { call, closes, carrier: Some(replica), is_working: false });
        })
    }

    pub(crate) fn close_call(call: CallId) -> Self {
        Self::new(move |state, now| state.close(call, now))
    }

    /// Keeps the call's token valid until the task is seen to reach a final state.
    pub(crate) fn attach(call: CallId, task: Digest) -> Self {
        Self::new(move |state, now| {
            let opened = state.get::<OpenCallCell>(call_key(call), now);
            let Some(opened) = opened.filter(|opened| opened.carrier.is_some()) else { return };
            let (origin, closes) = (opened.call.chain.origin.clone(), opened.closes);
            let awaiting = Some(Arc::clone(&opened.call));
            state.amend(call_key(call), now, |opened: &mut OpenCallCell| {
                (opened.carrier, opened.is_working) = (None, true);
            });
            // Expired calls are dropped, or a task that never finishes would collect ids without
            // limit.
            let earlier = state.get::<AttachedCalls>(Namespace::Attached.key(task), now).cloned();
            let AttachedCalls { mut calls, until, .. } = earlier.unwrap_or_default();
            calls.retain(|id| state.get::<OpenCallCell>(call_key(*id), now).is_some());
            calls.push(call);
            state.edit(Namespace::Attached.key(task), &origin, now, |cell| {
                *cell = Some(AttachedCalls { calls, awaiting, until: until.max(closes) });
            });
        })
    }

    /// Notes that the task's outcome has been recorded, or will be when its call is settled.
    pub(crate) fn stop_awaiting(task: Digest) -> Self {
        Self::amend(Namespace::Attached.key(task), |attached: &mut AttachedCalls, _| {
            attached.awaiting = None;
            if attached.calls.is_empty() {
                attached.until = Time(0);
            }
        })
    }

    /// Notes that the owner's task has stopped working: for good, or until its caller sends more
    /// input.
    pub(crate) fn stop_task(
        task: Digest,
        owner: Digest,
        is_final: bool,
        is_in_doubt: bool,
    ) -> Self {
        Self::new(move |state, now| {
            let calls = state.attached_calls(task, owner, now);
            for call in &calls {
                for key in &call.holds {
                    state.amend(*key, now, |holds: &mut Holds| {
                        if is_in_doubt {
                            holds.mark_ended(call.id);
                        } else {
                            holds.release(&[call.id]);
                        }
                    });
                }
                if is_final {
                    state.close(call.id, now);
                } else {
                    state.amend(call_key(call.id), now, |opened: &mut OpenCallCell| {
                        opened.is_working = false;
                    });
                }
            }
            if is_final && !calls.is_empty() {
                state.amend(Namespace::Attached.key(task), now, |attached: &mut AttachedCalls| {
                    attached.calls.clear();
                    let wait = attached.awaiting.as_ref().map_or(Duration::ZERO, |_| TIME_TO_FETCH);
                    attached.until = now + wait;
                });
            }
        })
    }
}
