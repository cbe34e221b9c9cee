//! A call of a hosted agent, from its admission until its host says how it ended.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Key, Namespace, OpenCall};
use crate::chain::Chain;
use crate::id::{CallId, Name, ReplicaId, Time};
use crate::json::Object;
use crate::record::{OutcomeRecord, Record};

/// How long after its deadline a call is kept, so that a gateway can record that it timed out.
const GRACE: Duration = Duration::from_secs(60);

/// All that any replica needs to settle the call.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostedCall {
    pub open: Arc<OpenCall>,
    pub caller: Name,
    /// The replica that began the call, and whose audit log has its record.
    pub replica: ReplicaId,
    /// Set once another replica has settled the call, for the first to copy into its log.
    pub outcome: Option<OutcomeRecord>,
    pub started: Time,
    pub deadline: Time,
    pub may_write: bool,
    /// Whether the task keeps the values of the result.
    pub traces_values: bool,
    /// The arguments, if a `reply_when` needs them.
    pub args: Option<Object>,
    /// A summary of the audit record, if a breaker or the task's history needs it.
    pub record: Option<Box<Record>>,
    /// What the rules need at the end, as JSON. It is `None` for a call that a stub has settled.
    pub obligations: Option<String>,
}

impl HostedCall {
    pub fn key(call: CallId) -> Key {
        Namespace::Hosted.key(call.0)
    }

    /// The chain in which the call was made.
    pub fn chain(&self) -> Chain {
        self.open.chain.before_hop(self.open.chain.depth().saturating_sub(2))
    }

    pub(super) fn kept_until(&self) -> Time {
        self.deadline + GRACE
    }
}
