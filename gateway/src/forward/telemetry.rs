//! Reports how a call ended to the metrics, its trace span and the canary's sample.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::CallContext;
use super::in_flight::{EndedBy, InFlightCall};
use crate::audit::Outcome;
use crate::protocol::{CallStatus, TaskState, UpstreamFault};
use crate::refusal::Code;
use crate::rollout::CanarySample;

impl InFlightCall {
    pub(super) fn report_telemetry(
        &self,
        status: &CallStatus,
        ended_by: EndedBy,
        duration: Duration,
    ) {
        let CallContext { gateway, endpoint, span, assignment, blocks_shutdown: is_work, .. } =
            &*self.context;
        let error = self.error_kind(status, ended_by);
        gateway.metrics.record_outcome(
            &endpoint.agent,
            status.outcome,
            error,
            is_work.then_some(duration),
        );
        if let Some(span) = span {
            let code = if let EndedBy::Gateway(code) = ended_by { Some(code) } else { None };
            gateway.end_span(span, status.outcome, code);
        }
        if let Some(assignment) = assignment {
            let sample = CanarySample {
                is_complete: error.map(|_| false).or(self.task_completed(status, ended_by)),
                has_error: error.is_some(),
                needs_human: status.task_state == Some(TaskState::NeedsInput)
                    || self.server_requests.load(Ordering::Relaxed) > 0,
            };
            gateway.record_canary_sample(assignment, sample);
        }
    }

    /// The kind of error that the call met, if any. A refusal by the agent, or a task that it
    /// reports as failed, is not an error.
    fn error_kind(&self, status: &CallStatus, ended_by: EndedBy) -> Option<&'static str> {
        // An event feed may fall silent or end at any time.
        let expects_reply = self.context.blocks_shutdown || self.pending_reply.lock().is_some();
        let is_broken =
            status.fault == Some(UpstreamFault::Unhealthy) && status.task_state.is_none();
        match ended_by {
            EndedBy::Gateway(Code::Timeout) if expects_reply => Some("timeout"),
            EndedBy::Gateway(Code::NetworkError)
                if expects_reply || status.outcome == Outcome::NotDispatched =>
            {
                Some("network")
            }
            EndedBy::Upstream
                if is_broken || (expects_reply && status.outcome == Outcome::Unknown) =>
            {
                Some("reply")
            }
            _ => None,
        }
    }

    /// Whether the call shows that its task completed or failed, or `None` if it shows neither.
    fn task_completed(&self, status: &CallStatus, ended_by: EndedBy) -> Option<bool> {
        match (status.task_state, status.outcome) {
            (Some(TaskState::Completed), _) => Some(true),
            (Some(TaskState::Failed), _) => Some(false),
            (Some(TaskState::Cancelled | TaskState::NeedsInput), _) => None,
            _ if !self.context.uses_capability || status.is_partial => None,
            (None, Outcome::Succeeded) => Some(true),
            (None, Outcome::Failed) => Some(false),
            _ => (ended_by == EndedBy::Upstream).then_some(false),
        }
    }
}
