//! Changes to the state, which a decision returns and a store commits.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls::AttachedCalls;
use super::paths::Paths;
use super::{
    Addition, Block, Breaker, BreakerState, Cell, CellContent, Entry, Hold, Holds, Key, Lease,
    Mark, Owner, PortablePolicy, PriorSuccess, State, Target, TaskMessage, TaskValues, VersionRead,
    VersionState, Window,
};
use crate::id::{CallId, Name, ReplicaId, Time};
use crate::keys::Digest;
use crate::record::Record;
use crate::state::{Link, McpSession, Question};

/// One operation on the cell under one key. It is plain data, so a store can run it again after a
/// conflict, and it can be kept until later or sent to another replica.
#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    pub(super) key: Key,
    /// The account that the cell counts against, if the operation creates it.
    account: Name,
    pub(super) operation: StateOperation,
}

/// What a [`Change`] does. The function that builds each kind of change describes it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum StateOperation {
    Set(Cell),
    Remove,
    Merge { from: Key, removes_source: bool },

    Count(Mark),
    Uncount(Mark),

    AddHold(Hold),
    Release(Vec<CallId>),
    MarkEnded(CallId),
    EndHoldAfter(CallId, Duration),
    DropEndedHolds,
    RenewLease(Duration),

    CloseCall,
    HandToHost(Time),
    Attach(CallId),
    Detach(CallId),
    StopAwaiting,
    StopTask { owner: Digest, is_final: bool, is_in_doubt: bool },

    Own { owner: Owner, quota: usize, is_context: bool },
    RememberContext { owner: Digest },

    CountError { breaker: Breaker, error: Digest, call: CallId },
    OpenBreaker(Duration),
    CloseBreaker { is_trial: bool },

    RecordSuccess(Duration),
    RecordVersion(VersionRead, Digest),
    BeginWrite(Hold, Duration),
    EndWrite { call: CallId, within: Duration, restored: Option<VersionState> },

    AddToHistory(Box<Record>),
    AddValues(Addition),
    RemoveValues(TaskMessage),
    SetBlock(Target, Option<Box<Block>>),
    DeclarePaths(Vec<String>),
    Pin { on_canary: bool, quota: usize },
    PublishPolicy(Arc<PortablePolicy>, Duration),
    RecordLoss(Vec<Block>),
    AcceptLoss(Time),
    OpenMcpSession(McpSession, usize),
    RenewMcpSession(Duration),
    SetLink(Name, Arc<Link>),
    Inquire(ReplicaId, Option<Question>),
}

impl Change {
    /// Sets a cell's content. A new cell is charged to `account`.
    pub fn set(key: Key, account: &Name, content: impl CellContent) -> Self {
        Self::charged(key, account, StateOperation::Set(content.into_cell()))
    }

    pub fn remove(key: Key) -> Self {
        Self::new(key, StateOperation::Remove)
    }

    /// Moves a cell to another key, merging it with any cell that is already there.
    pub fn merge(from: Key, to: Key) -> Self {
        Self::new(to, StateOperation::Merge { from, removes_source: true })
    }

    /// Copies a cell to another key, merging it with any cell that is already there.
    pub(crate) fn merge_copy(from: Key, to: Key) -> Self {
        Self::new(to, StateOperation::Merge { from, removes_source: false })
    }

    /// The change that must follow when an entry is evicted, or has expired.
    pub fn after_eviction(key: Key, entry: &Entry) -> Option<Self> {
        match &entry.cell {
            Cell::Owner(owner) => owner.after_eviction(key),
            Cell::OpenCallCell(opened) => Some(opened.after_eviction()),
            _ => None,
        }
    }

    /// A change that adds to no origin's quota.
    pub(super) fn new(key: Key, operation: StateOperation) -> Self {
        Self { key, account: Name::default(), operation }
    }

    /// A change that may create a cell, which is then charged to `account`.
    pub(super) fn charged(key: Key, account: &Name, operation: StateOperation) -> Self {
        Self { key, account: account.clone(), operation }
    }

    pub(super) fn run(&self, state: &mut State, now: Time) {
        use StateOperation as Op;
        let (key, account) = (self.key, &self.account);
        match &self.operation {
            Op::Set(cell) => state.set_cell(key, account, cell.clone(), now),
            Op::Remove => state.remove(key),
            Op::Merge { from, removes_source } => state.merge(*from, key, *removes_source, now),

            Op::Count(mark) => state.count(key, account, mark, now),
            Op::Uncount(mark) => state.amend(key, now, |window: &mut Window| window.subtract(mark)),

            Op::AddHold(hold) => state.edit(key, account, now, |holds: &mut Option<Holds>| {
                holds.get_or_insert_default().0.push(hold.clone());
            }),
            Op::Release(calls) => state.amend(key, now, |holds: &mut Holds| holds.release(calls)),
            Op::MarkEnded(call) => {
                state.amend(key, now, |holds: &mut Holds| holds.mark_ended(*call))
            }
            Op::EndHoldAfter(call, time) => {
                state.amend(key, now, |holds: &mut Holds| holds.end_at(*call, now + *time))
            }
            Op::DropEndedHolds => {
                state.amend(key, now, |holds: &mut Holds| holds.0.retain(|hold| now < hold.until))
            }
            Op::RenewLease(length) => {
                state.set_cell(key, account, Lease { until: now + *length }.into_cell(), now)
            }

            Op::CloseCall => state.close_call(key, now),
            Op::HandToHost(deadline) => state.hand_to_host(key, *deadline, now),
            Op::Attach(call) => state.attach(*call, key, now),
            Op::Detach(call) => {
                state.amend(key, now, |attached: &mut AttachedCalls| attached.detach(*call))
            }
            Op::StopAwaiting => state.amend(key, now, AttachedCalls::stop_awaiting),
            Op::StopTask { owner, is_final, is_in_doubt } => {
                state.stop_task(key, *owner, *is_final, *is_in_doubt, now)
            }

            Op::Own { owner, quota, is_context } => {
                state.own(key, account, owner, *quota, *is_context, now)
            }
            Op::RememberContext { owner } => _ = state.remember_context(key.digest, *owner, now),

            Op::CountError { breaker, error, call } => {
                state.edit(key, account, now, |cell| breaker.count_error(cell, *error, *call, now));
            }
            Op::OpenBreaker(length) => {
                state.amend(key, now, |cell: &mut BreakerState| cell.open_until(now + *length))
            }
            Op::CloseBreaker { is_trial } => {
                state.edit(key, account, now, |cell| BreakerState::close(cell, *is_trial))
            }

            Op::RecordSuccess(within) => {
                state.set_cell(
                    key,
                    account,
                    PriorSuccess { since: now, until: now + *within }.into_cell(),
                    now,
                );
            }
            Op::RecordVersion(read, version) => {
                state.edit(key, account, now, |cell: &mut Option<VersionState>| {
                    cell.get_or_insert_default().record(read, *version);
                })
            }
            Op::BeginWrite(write, within) => {
                state.set_cell(
                    key,
                    account,
                    VersionState::during_write(write, *within, now).into_cell(),
                    now,
                );
            }
            Op::EndWrite { call, within, restored } => {
                state.amend(key, now, |cell: &mut VersionState| {
                    cell.end_write(*call, restored.as_ref(), now + *within);
                })
            }

            Op::AddToHistory(record) => state.add_to_history(key, account, record, now),
            Op::AddValues(addition) => state.add_values(key, account, addition, now),
            Op::RemoveValues(message) => {
                state.amend(key, now, |values: &mut TaskValues| values.remove(message))
            }
            Op::SetBlock(target, block) => state.set_block(target, block.as_deref(), now),
            Op::DeclarePaths(paths) => {
                state.edit(key, account, now, |known: &mut Option<Paths>| {
                    known.get_or_insert_default().add(paths);
                })
            }
            Op::Pin { on_canary, quota } => state.pin(key, account, *on_canary, *quota, now),
            Op::PublishPolicy(policy, kept_for) => {
                state.publish_policy(key, policy, now + *kept_for, now)
            }
            Op::RecordLoss(blocks) => state.record_loss(blocks, now),
            Op::Inquire(replica, question) => state.inquire(*replica, question.as_ref(), now),
            Op::OpenMcpSession(session, quota) => {
                state.open_mcp_session(key, account, session, *quota, now)
            }
            Op::RenewMcpSession(length) => {
                state.amend(key, now, |session: &mut McpSession| session.until = now + *length)
            }
            Op::SetLink(agent, link) => state.amend(key, now, |session: &mut McpSession| {
                Arc::make_mut(&mut session.links).insert(agent.clone(), Arc::clone(link));
            }),
            Op::AcceptLoss(noticed) => state.accept_loss(*noticed, now),
        }
    }
}

impl State {
    pub(super) fn set_cell(&mut self, key: Key, account: &Name, cell: Cell, now: Time) {
        self.edit(key, account, now, |content| *content = Some(cell));
    }

    fn remove(&mut self, key: Key) {
        if self.entry(key).is_some() {
            self.take(key);
            self.changed_keys.push(key);
        }
    }

    fn merge(&mut self, from: Key, to: Key, removes_source: bool, now: Time) {
        let entries = [from, to].map(|key| self.entry(key).filter(|it| now < it.expires).cloned());
        if let Some(mut entry) = entries.into_iter().flatten().reduce(Entry::merge) {
            // The journal has nothing under the new key yet, so the whole window must be written.
            if let Cell::Window(window) = &mut entry.cell {
                window.mark_all_changed();
            }
            self.set_entry(to, entry);
            self.changed_keys.push(to);
        }
        if removes_source {
            self.remove(from);
        }
    }
}
