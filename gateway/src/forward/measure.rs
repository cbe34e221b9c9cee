//! Reports how a call ended to the metrics, its trace span and the canary's sample.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Passage;
use super::flight::{Ender, Flight};
use crate::audit::Outcome;
use crate::protocol::{Fate, Fault, Standing};
use crate::refusal::Code;
use crate::rollout::Showing;

impl Flight {
    pub(super) fn measure(&self, standing: &Standing, ender: Ender, duration: Duration) {
        let Passage { gateway, endpoint, span, posting, is_work, .. } = &*self.passage;
        let error = self.error(standing, ender);
        gateway.metrics.ended(
            &endpoint.agent,
            standing.outcome,
            error,
            is_work.then_some(duration),
        );
        if let Some(span) = span {
            let code = if let Ender::Gateway(code) = ender { Some(code) } else { None };
            gateway.end_span(span, standing.outcome, code);
        }
        if let Some(posting) = posting {
            let showing = Showing {
                is_complete: error.map(|_| false).or(self.completes(standing, ender)),
                has_error: error.is_some(),
                needs_a_person: standing.fate == Some(Fate::NeedsAPerson)
                    || self.asks.load(Ordering::Relaxed) > 0,
            };
            gateway.judge_canary(posting, showing);
        }
    }

    /// The kind of error that the call met, if any. A refusal by the agent, or a task that it
    /// reports as failed, is not an error.
    fn error(&self, standing: &Standing, ender: Ender) -> Option<&'static str> {
        // An event feed may fall silent or end at any time.
        let is_owed_an_answer = self.passage.is_work || self.awaited.lock().is_some();
        let is_broken = standing.fault == Some(Fault::Broken) && standing.fate.is_none();
        match ender {
            Ender::Gateway(Code::Timeout) if is_owed_an_answer => Some("timeout"),
            Ender::Gateway(Code::NetworkError)
                if is_owed_an_answer || standing.outcome == Outcome::NotDispatched =>
            {
                Some("network")
            }
            Ender::Upstream
                if is_broken || (is_owed_an_answer && standing.outcome == Outcome::Unknown) =>
            {
                Some("reply")
            }
            _ => None,
        }
    }

    /// Whether the call shows that its task completed or failed, or `None` if it shows neither.
    fn completes(&self, standing: &Standing, ender: Ender) -> Option<bool> {
        match (standing.fate, standing.outcome) {
            (Some(Fate::Completed), _) => Some(true),
            (Some(Fate::Failed), _) => Some(false),
            (Some(Fate::Cancelled | Fate::NeedsAPerson), _) => None,
            _ if !self.passage.invokes || standing.is_partial => None,
            (None, Outcome::Succeeded) => Some(true),
            (None, Outcome::Failed) => Some(false),
            _ => (ender == Ender::Upstream).then_some(false),
        }
    }
}
