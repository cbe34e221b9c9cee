//! The stored state of calls that are held for approval, and of the tasks that they belong to.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Pool, StateOperation};
use crate::call::User;
use crate::id::{ApprovalId, Name, Time};
use crate::keys::Keys;
use crate::record::Record;
use crate::state::{Change, Key, Namespace, State};

/// How many calls of a task replicas share with each other, for how long, and for how many tasks.
const MAX_HISTORY_CALLS: usize = 30;
const HISTORY_TTL: Duration = Duration::from_secs(3600);
const HISTORIES_PER_ORIGIN: usize = 5000;

/// The state of one approval. Its key is a digest of everything that it covers, so that a call
/// finds its own approval and no other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Approval {
    pub id: ApprovalId,
    pub expires: Time,
    pub votes: Vec<Vote>,
    pub denied_by: Option<Name>,
}

/// The approval for one rule. Each rule that holds a call needs one of its own approvers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Vote {
    pub rule: Name,
    pub by: Option<Name>,
}

/// A held call as an operator sees it. It is stored under the approval's id, and holds no redacted
/// value.
#[derive(Clone, Serialize, Deserialize)]
pub struct ApprovalRequest {
    pub approval: Key,
    pub expires: Time,
    pub record: Box<Record>,
    pub upstream: String,
    /// The arguments are not shown whole: they are too long, or hold what looks like a token.
    pub is_cut: bool,
    /// Who may answer as the origin. See [`Approval::requester`].
    #[serde(default)]
    pub requester: Name,
    /// The change that vouches for the call's untrusted values, once it is approved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vouch: Option<Change>,
    /// The other tasks in which the same call has been held.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_tasks: Vec<String>,
    /// A sentence with each guarded value that was cut from the record's arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cut_values: Vec<String>,
}

impl ApprovalRequest {
    pub fn describe_sources(&self) -> Vec<String> {
        [self.cut_values.clone(), self.record.describe_sources()].concat()
    }

    pub fn is_held_in(&self, task: &str) -> bool {
        self.record.task.iter().chain(&self.later_tasks).any(|own| own == task)
    }

    /// A copy that is held in `task` too, unless this one is already.
    pub(crate) fn with_task(&self, task: String) -> Option<Self> {
        const MAX_LATER_TASKS: usize = 16;
        let latest = self
            .later_tasks
            .iter()
            .skip((self.later_tasks.len() + 1).saturating_sub(MAX_LATER_TASKS));
        (!self.is_held_in(&task))
            .then(|| Self { later_tasks: latest.cloned().chain([task]).collect(), ..self.clone() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pending,
    Approved,
    Denied,
}

impl Approval {
    /// The name under which the requests of an origin's end user are counted and found.
    pub fn requester(origin: &Name, user: &User, keys: &Keys) -> Name {
        let of_subject = |subject| Name::from(String::from(keys.digest([origin, subject])));
        user.subject.as_ref().map_or_else(|| origin.clone(), of_subject)
    }

    pub fn status(&self) -> Status {
        match self.denied_by {
            Some(_) => Status::Denied,
            None if self.votes.iter().all(|vote| vote.by.is_some()) => Status::Approved,
            None => Status::Pending,
        }
    }

    pub fn remove(&self, key: Key) -> [Change; 2] {
        [Change::remove(key), Change::remove(self.id.request_key())]
    }
}

impl ApprovalId {
    /// The state key of this approval's request.
    pub fn request_key(self) -> Key {
        Namespace::Request.key(self.0)
    }
}

impl State {
    /// A request that has neither expired nor been used.
    pub fn approval_request(&self, key: Key, now: Time) -> Option<(&ApprovalRequest, &Approval)> {
        let request = self.get::<ApprovalRequest>(key, now)?;
        let approval = self.get::<Approval>(request.approval, now)?;
        (approval.id.request_key() == key).then_some((request, approval))
    }
}

/// The calls of a task so far, shared between replicas. Each replica logs only its own calls, and
/// an approver needs to see all of them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TaskHistory {
    pub calls: Vec<Record>,
    pub until: Time,
}

impl TaskHistory {
    /// The key of the task that `record` is in.
    pub fn key(record: &Record, keys: &Keys) -> Key {
        let task = [record.chain.first(), record.subject.as_ref(), record.task.as_ref()];
        Namespace::TaskHistory.key(keys.digest(task.map(|part| part.map_or("", String::as_str))))
    }

    /// Adds a call, or replaces its earlier record. When the history is full, the task's first call
    /// stays.
    pub fn add_call(record: Record, origin: &Name, keys: &Keys) -> Change {
        Change::charged(
            Self::key(&record, keys),
            origin,
            StateOperation::AddToHistory(Box::new(record)),
        )
    }
}

impl State {
    pub(super) fn add_to_history(&mut self, key: Key, origin: &Name, record: &Record, now: Time) {
        self.edit(key, origin, now, |history: &mut Option<TaskHistory>| {
            let TaskHistory { calls, until } = history.get_or_insert_default();
            match calls.iter_mut().find(|known| known.call == record.call) {
                Some(known) => known.clone_from(record),
                None => calls.push(record.clone()),
            }
            if calls.len() > MAX_HISTORY_CALLS {
                calls.remove(1);
            }
            *until = now + HISTORY_TTL;
        });
        self.evict_to_quota(Pool::TaskHistories, origin, HISTORIES_PER_ORIGIN, now);
    }
}
