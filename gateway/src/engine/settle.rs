//! Records how an admitted call ended. That happens exactly once for each call.

use std::sync::atomic::Ordering;
use std::time::Duration;

use reachgate_core::id::Time;
use reachgate_core::protocol::{CallStatus, UpstreamFault};
use reachgate_core::record::{MAX_RESULT_LEN, Outcome, OutcomeRecord};
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::rules::Completion;

use super::{CallContext, CallProgress, InFlightCall, Settlement};

/// Who ended a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EndedBy {
    Upstream,
    Gateway(Code),
    Caller,
}

impl InFlightCall {
    /// Records how the call ended: it updates the rules' state, queues the outcome for the audit
    /// log, and tells the observers. Only the first settlement counts. [`InFlightCall::flush`] waits
    /// until all of that is stored.
    pub(crate) fn settle(&mut self, status: CallStatus, ended_by: EndedBy) {
        if std::mem::replace(&mut self.is_settled, true) {
            return;
        }
        let duration = self.context.started.elapsed();
        self.run_completion_hooks(&status, ended_by);
        if status.outcome != Outcome::Succeeded {
            self.trace_broken_reply();
        }

        let record = self.outcome_record(&status, ended_by, duration);
        self.share_outcome(&record);
        let CallContext { engine, deployment, id, .. } = &*self.context;
        self.unwritten_outcome = self.has_record.then(|| engine.log.queue_outcome(&record));
        if record.code.is_some_and(|code| code != Code::NotAllowed) && self.has_record {
            tracing::warn!("call {id}: {}", record.result);
        }
        if let Some(mut whole) = self.context.record.clone() {
            whole.apply_outcome(record.clone());
            engine.notify(|observer| {
                observer.on_breakers_counted(engine, &self.admitted.obligations.breakers, &whole)
            });
            engine.add_to_task_history(deployment, &whole);
        }

        let settlement = Settlement {
            call: &self.context,
            record: &record,
            status: &status,
            ended_by,
            duration,
            error_kind: self.error_kind(&status, ended_by),
            has_asked_caller: self.server_requests.load(Ordering::Relaxed) > 0,
        };
        engine.notify(|observer| observer.on_settled(&settlement));
        if self.unfinished_task.is_none()
            && let Some(open) = &self.admitted.open
        {
            engine.notify(|observer| observer.on_closed(open, None));
        }
    }

    /// Settles a call whose reply ended normally. `fallback` is the status if the reply showed none.
    pub(crate) fn settle_at_end_of_reply(&mut self, fallback: CallStatus) {
        let status = self.status.take().unwrap_or(fallback);
        self.settle(status, EndedBy::Upstream);
    }

    /// Settles the call and closes its chain, even if its task was last seen running.
    pub(crate) fn settle_and_close_chain(&mut self, status: CallStatus) {
        (self.unfinished_task, self.awaits_outcome) = (None, false);
        self.settle(status, EndedBy::Upstream);
    }

    /// Settles the call as failed by the gateway, and returns what to tell the caller.
    pub(crate) fn settle_as_failed(&mut self, outcome: Outcome, mut refusal: Refusal) -> Refusal {
        let outcome = if self.result_checks.has_withheld { Outcome::Failed } else { outcome };
        // A retry could repeat a write.
        refusal.retryable &= outcome == Outcome::NotDispatched || !self.context.may_have_effects();
        self.settle(CallStatus::new(outcome, &refusal.cause), EndedBy::Gateway(refusal.code));
        refusal
    }

    /// Settles a call whose caller has gone away, or whose gateway is stopping.
    pub(crate) fn settle_as_abandoned(&mut self) {
        if self.is_settled {
            return;
        }
        let status = match (self.status.take(), self.progress) {
            (Some(answered), _) if answered.outcome != Outcome::Unknown => answered,
            (_, CallProgress::Unsent) => {
                CallStatus::new(Outcome::NotDispatched, "abandoned before it was sent")
            }
            _ => CallStatus::new(Outcome::Unknown, "abandoned before the answer"),
        };
        self.settle(status, EndedBy::Caller);
    }

    /// [`InFlightCall::settle_as_failed`], followed by [`InFlightCall::flush`].
    pub(crate) async fn abort(&mut self, outcome: Outcome, refusal: Refusal) -> Refusal {
        let refusal = self.settle_as_failed(outcome, refusal);
        self.flush().await;
        refusal
    }

    /// Runs the rules' completion hooks, and closes the call unless its task is still running.
    fn run_completion_hooks(&mut self, status: &CallStatus, ended_by: EndedBy) {
        let (outcome, is_unfinished) = (status.outcome, self.unfinished_task.is_some());
        let error = match ended_by {
            EndedBy::Gateway(Code::Unavailable | Code::BadRequest) | EndedBy::Caller => None,
            EndedBy::Gateway(code) => Some(code.to_string()),
            EndedBy::Upstream if outcome == Outcome::Succeeded || is_unfinished => None,
            EndedBy::Upstream => Some(status.error_key()),
        };
        let is_complete =
            !status.is_partial && !is_unfinished && self.result_checks.would_withhold.is_none();
        let completion = Completion {
            outcome,
            is_success: outcome == Outcome::Succeeded && is_complete,
            is_in_doubt: status.is_effect_unknown(),
            is_unfinished,
            error: error.as_deref(),
            result: self.result_checks.result.as_ref(),
        };
        self.submit(self.admitted.completion_changes(&completion));
    }

    fn outcome_record(
        &self,
        status: &CallStatus,
        ended_by: EndedBy,
        duration: Duration,
    ) -> OutcomeRecord {
        let (code, result) = match (ended_by, &self.result_checks.would_withhold) {
            (EndedBy::Gateway(code), _) => (Some(code), status.summary.as_str()),
            (_, Some(refusal)) => (Some(refusal.code), refusal.cause.as_str()),
            _ if self.is_stubbed => (None, "stub: not sent"),
            _ => (None, status.summary.as_str()),
        };
        OutcomeRecord {
            time: Time::now().rfc3339(),
            call: self.context.id.text(),
            outcome: status.outcome,
            code,
            result: self.context.deployment.scrubber().scrub_text(result, MAX_RESULT_LEN),
            duration_ms: u64::try_from(duration.as_millis()).unwrap_or(u64::MAX),
            would_deny: self.result_checks.would_withhold.is_some(),
            listening: self.expects_late_reply,
            task_running: self.awaits_outcome,
        }
    }

    /// The kind of error that the call met, if any. A refusal by the agent, or a task that it
    /// reports as failed, is not an error.
    fn error_kind(&self, status: &CallStatus, ended_by: EndedBy) -> Option<&'static str> {
        // An event feed may fall silent or end at any time.
        let expects_reply = !self.context.is_discovery || self.progress != CallProgress::Replied;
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
}

impl Drop for InFlightCall {
    fn drop(&mut self) {
        self.settle_as_abandoned();
        self.write_outcome();
        self.context
            .engine
            .in_flight
            .fetch_sub(usize::from(!self.context.is_discovery), Ordering::SeqCst);
    }
}
