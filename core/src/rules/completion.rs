//! What must happen to the state when a call completes.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::by::exact_id;
use crate::id::{CallId, Name};
use crate::keys::Keys;
use crate::record::Outcome;
use crate::state::{BreakerTicket, Change, Key, VersionRead, VersionState};

/// How a call completed, as far as rules need to know.
pub struct Completion<'a> {
    pub outcome: Outcome,
    /// The call succeeded in full, and the caller got the reply.
    pub is_success: bool,
    /// The call may or may not have taken effect.
    pub is_in_doubt: bool,
    /// The reply has ended, but the callee's task is still running.
    pub is_unfinished: bool,
    /// Identifies the upstream's error. Equal errors have equal values.
    pub error: Option<&'a str>,
    pub result: Option<&'a Value>,
}

impl Completion<'_> {
    pub const NOT_DISPATCHED: Self = Self {
        outcome: Outcome::NotDispatched,
        is_success: false,
        is_in_doubt: false,
        is_unfinished: false,
        error: None,
        result: None,
    };
}

/// A change to make when a call completes, which depends on how it did. It is plain data, so the
/// call can be settled later or on another replica.
#[derive(Clone, Serialize, Deserialize)]
pub enum CompletionHook {
    /// Makes the change if the call succeeded.
    OnSuccess(Change),
    /// Makes the change if the call was never sent.
    IfNotSent(Change),
    /// Frees the call's slot. An unfinished task keeps its slot until it stops.
    ReleaseSlot { key: Key, call: CallId },
    /// Frees the call's slot once `linger` has passed, or later if the callee never answered.
    ReleaseSlotAfter { key: Key, call: CallId, linger: Duration },
    /// Ends the hold of a write under `reconcile`. The hold stays if the write's outcome is unknown.
    EndTrackedWrite { key: Key, call: CallId },
    /// Counts the call's error or success in a breaker.
    CountInBreaker { ticket: BreakerTicket, account: Name, starts_test_call: bool },
    /// Ends a write under `fresh`. If it was never sent, the state returns to `before`.
    EndVersionedWrite { key: Key, call: CallId, within: Duration, before: VersionState },
    /// Records the version of `resource` that a read's result has at `pointer`.
    RecordVersion {
        key: Key,
        account: Name,
        read: VersionRead,
        pointer: Arc<str>,
        resource: Vec<String>,
    },
}

/// How long an agent that has not answered is assumed to keep working on the call.
const ASSUMED_WORK_TIME: Duration = Duration::from_secs(300);

impl CompletionHook {
    /// The change to make for a call that completed in this way, if there is one.
    pub fn run(&self, completion: &Completion<'_>, keys: &Keys) -> Option<Change> {
        let was_sent = completion.outcome != Outcome::NotDispatched;
        match self {
            Self::OnSuccess(change) => completion.is_success.then(|| change.clone()),
            Self::IfNotSent(change) => (!was_sent).then(|| change.clone()),
            Self::EndTrackedWrite { key, call } if completion.is_in_doubt => {
                Some(Change::mark_ended(*key, *call))
            }
            Self::ReleaseSlot { key, call } | Self::EndTrackedWrite { key, call } => {
                (!completion.is_unfinished).then(|| Change::release(*key, vec![*call]))
            }
            Self::ReleaseSlotAfter { key, call, linger } => {
                let is_unanswered = completion.outcome == Outcome::Unknown;
                let remaining =
                    if is_unanswered { ASSUMED_WORK_TIME.max(*linger) } else { *linger };
                (!completion.is_unfinished).then(|| Change::end_hold_after(*key, *call, remaining))
            }
            Self::CountInBreaker { ticket, account, starts_test_call } => {
                match (completion.error, completion.outcome) {
                    (Some(error), _) => {
                        Some(ticket.record_outcome(account, Some(keys.digest([error]))))
                    }
                    // The call counts when its task ends.
                    (None, _) if completion.is_unfinished => None,
                    (None, Outcome::Succeeded) => Some(ticket.record_outcome(account, None)),
                    // The trial showed nothing, so another call may try.
                    (None, _) => {
                        starts_test_call.then(|| Change::open_breaker(ticket.key, Duration::ZERO))
                    }
                }
            }
            Self::EndVersionedWrite { key, call, within, before } => {
                Some(Change::end_write(*key, *call, *within, (!was_sent).then(|| before.clone())))
            }
            Self::RecordVersion { key, account, read, pointer, resource } => {
                let shown =
                    completion.result.filter(|_| completion.is_success)?.pointer(pointer)?;
                let version = keys.digest(resource.iter().chain([&exact_id(shown)?]));
                Some(Change::record_version(*key, account, *read, version))
            }
        }
    }
}
