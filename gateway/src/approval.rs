//! The stored state of calls that are held for approval, and how an operator's decision changes it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::audit::Record;
use crate::config::{Config, Name};
use crate::id::{ApprovalId, Time};
use crate::keys::Keys;
use crate::state::{Change, Key, Namespace, State};

/// How many calls of a task replicas share with each other, for how long, and for how many tasks.
const MAX_HISTORY_CALLS: usize = 30;
const HISTORY_TTL: Duration = Duration::from_secs(3600);
const HISTORIES_PER_ORIGIN: usize = 5000;

/// The state of one approval. Its key is a digest of everything that it covers, so that a call
/// finds its own approval and no other.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Approval {
    pub(crate) id: ApprovalId,
    pub(crate) expires: Time,
    pub(crate) votes: Vec<Vote>,
    pub(crate) denied_by: Option<Name>,
}

/// The approval for one rule. Each rule that holds a call needs one of its own approvers.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub(crate) rule: Name,
    pub(crate) by: Option<Name>,
}

/// A held call as an operator sees it. It is stored under the approval's id, and holds no redacted
/// value.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ApprovalRequest {
    pub(crate) approval: Key,
    pub(crate) expires: Time,
    pub(crate) record: Box<Record>,
    pub(crate) upstream: String,
    /// The arguments are not shown whole: they are too long, or hold what looks like a token.
    pub(crate) is_cut: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Pending,
    Approved,
    Denied,
}

impl Approval {
    pub(crate) fn status(&self) -> Status {
        match self.denied_by {
            Some(_) => Status::Denied,
            None if self.votes.iter().all(|vote| vote.by.is_some()) => Status::Approved,
            None => Status::Pending,
        }
    }

    pub(crate) fn remove(&self, key: Key) -> [Change; 2] {
        [Change::remove(key), Change::remove(self.id.request_key())]
    }

    /// The approval after `operator` has said yes or no, or why they may not.
    pub(crate) fn with_decision(
        &self,
        config: &Config,
        operator: &Name,
        approves: bool,
    ) -> Result<Self, ApprovalError> {
        let may_decide = |vote: &Vote| {
            let approvers = config.approvers_of(&vote.rule);
            approvers.is_empty() || approvers.contains(operator)
        };
        if !self.votes.iter().any(may_decide) {
            return Err(ApprovalError::NotAnApprover);
        }
        let mut decided = self.clone();
        let mut open = decided
            .votes
            .iter_mut()
            .filter(|vote| vote.by.is_none() && may_decide(vote))
            .peekable();
        match self.status() {
            Status::Denied => return Err(ApprovalError::AlreadyDecided(Status::Denied)),
            // An approval that has not been used can be taken back.
            _ if !approves => decided.denied_by = Some(operator.clone()),
            _ if open.peek().is_none() => {
                return Err(ApprovalError::AlreadyDecided(Status::Approved));
            }
            _ => open.for_each(|vote| vote.by = Some(operator.clone())),
        }
        Ok(decided)
    }
}

/// Why an operator's decision on an approval was rejected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApprovalError {
    NotAnApprover,
    AlreadyDecided(Status),
}

impl Config {
    /// The operators who may approve for `rule`. The list is empty if any operator may.
    pub(crate) fn approvers_of(&self, rule: &str) -> &[Name] {
        let settings = self
            .rules
            .iter()
            .find(|known| &*known.name == rule)
            .and_then(|rule| rule.approval_settings());
        settings.map_or(&[], |settings| &settings.approvers)
    }
}

impl ApprovalId {
    /// The state key of this approval's request.
    pub(crate) fn request_key(self) -> Key {
        Namespace::Request.key(self.0)
    }
}

impl State {
    /// A request that has neither expired nor been used.
    pub(crate) fn approval_request(
        &self,
        key: Key,
        now: Time,
    ) -> Option<(&ApprovalRequest, &Approval)> {
        let request = self.get::<ApprovalRequest>(key, now)?;
        let approval = self.get::<Approval>(request.approval, now)?;
        (approval.id.request_key() == key).then_some((request, approval))
    }
}

/// The calls of a task so far, shared between replicas. Each replica logs only its own calls, and
/// an approver needs to see all of them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TaskHistory {
    pub(crate) calls: Vec<Record>,
    pub(crate) until: Time,
}

impl TaskHistory {
    /// The key of the task that `record` is in.
    pub(crate) fn key(record: &Record, keys: &Keys) -> Key {
        let task = [record.chain.first(), record.subject.as_ref(), record.task.as_ref()];
        Namespace::TaskHistory.key(keys.digest(task.map(|part| part.map_or("", String::as_str))))
    }

    /// Adds a call, or replaces its earlier record. When the history is full, the task's first call
    /// stays.
    pub(crate) fn add_call(record: Record, origin: &Name, keys: &Keys) -> Change {
        let key = Self::key(&record, keys);
        let change = Change::edit(key, origin, move |history: &mut Option<Self>, now| {
            let Self { calls, until } = history.get_or_insert_default();
            match calls.iter_mut().find(|known| known.call == record.call) {
                Some(known) => known.clone_from(&record),
                None => calls.push(record.clone()),
            }
            if calls.len() > MAX_HISTORY_CALLS {
                calls.remove(1);
            }
            *until = now + HISTORY_TTL;
        });
        change.with_eviction(key, origin, HISTORIES_PER_ORIGIN)
    }
}
