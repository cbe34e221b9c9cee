//! The interface through which metrics, spans, notifications, rollouts and the fuzzer learn what the
//! engine does.

use std::sync::Arc;
use std::time::Duration;

use reachgate_core::decide::{Evaluation, ResolvedCall};
use reachgate_core::keys::Digest;
use reachgate_core::protocol::{CallStatus, UpstreamFault};
use reachgate_core::record::{OutcomeRecord, Record};
use reachgate_core::state::{BreakerTicket, OpenCall};

use super::{CallContext, EndedBy, Engine, PendingCall};
use crate::settings::Deployment;

/// Something that is told about calls. An observer cannot change a decision, and must not block.
/// It hears of each event before the caller can see the reply that goes with it.
pub trait Observer: Send + Sync {
    /// A call has been evaluated, and is about to be decided. Its arguments are not redacted.
    fn on_evaluated(&self, _evaluation: &Arc<Evaluation>) {}

    /// A request has been allowed, refused or held, or an operator has begun an admin action.
    fn on_decided(&self, _engine: &Engine, _decided: &Decided<'_>) {}

    /// A call is held for approval. `is_new` is false if an identical call asked for it first.
    fn on_held(&self, _engine: &Engine, _call: &ResolvedCall, _record: &Record, _is_new: bool) {}

    /// An upstream has given the caller a task, a context or a session.
    fn on_handle_issued(&self, _call: &CallContext, _handle: Digest) {}

    /// An admitted call has ended.
    fn on_settled(&self, _settlement: &Settlement<'_>) {}

    /// The outcome in `record` has been counted in these breakers, and may have opened one.
    fn on_breakers_counted(
        &self,
        _engine: &Arc<Engine>,
        _breakers: &[BreakerTicket],
        _record: &Record,
    ) {
    }

    /// The callee's task waits for its caller, and its chain token stays valid meanwhile. With
    /// shared state, this is not reported.
    fn on_waiting(&self, _call: &OpenCall) {}

    /// The callee has finished, and its chain token stays valid for the call's `linger`. `fault` is
    /// set if its task ended badly. With shared state, a task that outlives its reply is not reported.
    fn on_closed(&self, _call: &OpenCall, _fault: Option<UpstreamFault>) {}

    /// An admin action has taken effect.
    fn on_action(&self, _engine: &Engine, _record: &Record) {}

    /// A pinned tool has been listed with another definition, and is withheld.
    fn on_tool_changed(&self, _engine: &Engine, _record: &Record) {}

    /// A line could not be written to the audit log.
    fn on_audit_failure(&self) {}
}

/// A decision, as observers see it.
pub struct Decided<'a> {
    pub deployment: &'a Deployment,
    pub record: &'a Record,
    /// The request that was decided, unless the record is of something else, such as an admin action.
    pub(crate) request: Option<&'a PendingCall>,
}

/// How an admitted call ended, as observers see it.
pub struct Settlement<'a> {
    pub call: &'a CallContext,
    pub record: &'a OutcomeRecord,
    pub status: &'a CallStatus,
    pub(crate) ended_by: EndedBy,
    pub(crate) duration: Duration,
    /// `timeout`, `network` or `reply`, if the agent was too slow, unreachable or broken.
    pub(crate) error_kind: Option<&'static str>,
    /// Whether the upstream made a request of its caller during the call.
    pub(crate) has_asked_caller: bool,
}
