//! Records the reply to a write that arrives after the call was settled as `unknown`.

use std::sync::Arc;

use reachgate_core::decide::Obligations;
use reachgate_core::id::Time;
use reachgate_core::protocol::CallStatus;
use reachgate_core::record::{LateReply, MAX_RESULT_LEN, Outcome};
use reachgate_core::refusal::Code;
use reachgate_core::rules::Completion;

use super::{CallContext, InFlightCall};

/// Records one late reply as evidence. The call's outcome stays `unknown`, because its caller did
/// not see the reply.
pub(crate) struct LateReplyRecorder {
    context: Arc<CallContext>,
    /// The completion hooks that have yet to run.
    obligations: Obligations,
}

impl InFlightCall {
    /// Notes that the gateway will go on waiting for the reply once the call is settled. To the
    /// rules, a write whose caller has left stays in flight until its reply or its time-out.
    pub(crate) fn expect_late_reply(&mut self, has_caller_left: bool) -> LateReplyRecorder {
        self.expects_late_reply = true;
        let obligations = if has_caller_left {
            std::mem::take(&mut self.admitted.obligations)
        } else {
            Obligations::default()
        };
        LateReplyRecorder { context: Arc::clone(&self.context), obligations }
    }
}

impl LateReplyRecorder {
    /// Tells the rules that the call is no longer in flight.
    pub(crate) fn run_completion_hooks(&self, has_timed_out: bool) {
        let CallContext { engine, record, .. } = &*self.context;
        let error = has_timed_out.then_some(Code::Timeout.as_str());
        let completion = Completion {
            outcome: Outcome::Unknown,
            is_in_doubt: true,
            error,
            ..Completion::NOT_DISPATCHED
        };
        drop(engine.store.submit(self.obligations.changes(&completion, &engine.keys)));
        if let Some(record) = record {
            engine.notify(|observer| {
                observer.on_breakers_counted(engine, &self.obligations.breakers, record)
            });
        }
    }

    pub(crate) fn record(&self, status: &CallStatus) {
        let CallContext { engine, deployment, id, .. } = &*self.context;
        let evidence = LateReply {
            time: Time::now().rfc3339(),
            call: id.to_string(),
            outcome: status.outcome,
            result: deployment.scrubber().scrub_text(&status.summary, MAX_RESULT_LEN),
        };
        if let Err(error) = engine.log.append_late_reply(&evidence) {
            tracing::error!("cannot record the late reply to call {id}: {error}");
        }
    }
}
