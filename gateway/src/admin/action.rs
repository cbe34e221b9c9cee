//! Carries out an operator's action. As with an agent's write, it is recorded before it takes
//! effect.

use serde::Deserialize;

use super::{AdminRequest, ApiError};
use crate::audit::{Decision, Outcome, OutcomeRecord, Record};
use crate::id::Time;
use crate::refusal::Refusal;
use crate::state::{Change, State};
use crate::store::TransactionResult;

const MAX_REASON_LEN: usize = 2000;

/// The body of an action that takes only an optional reason.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ReasonBody {
    pub(super) reason: Option<String>,
}

impl AdminRequest {
    /// The audit record of an action, with the fields that all actions share.
    pub(super) fn action_record(&self, method: &str, reason: Option<&str>) -> Record {
        Record {
            time: Time::now().rfc3339(),
            call: self.gateway.ids.next().to_string(),
            operator: Some(self.operator.to_string()),
            method: Some(method.to_owned()),
            reason: reason.map(|reason| self.config.scrubber.scrub_text(reason, MAX_REASON_LEN)),
            decision: Decision::Allow,
            policy_version: self.config.version.clone(),
            ..Record::default()
        }
    }

    /// Records the action durably, applies the changes that `decide` returns, and records the
    /// outcome.
    pub(super) async fn execute_action<T: Send + 'static>(
        &self,
        record: Record,
        decide: impl Fn(&State, Time) -> Result<(T, Vec<Change>), ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (gateway, call, started) = (&self.gateway, record.call.clone(), Time::now());
        let audit_failure = |error| Refusal::audit_failed(&error);
        let line = gateway.record(&self.config, record).map_err(audit_failure)?;
        gateway.log.make_durable(line).await.map_err(audit_failure)?;
        let decided = gateway.store.transact(move |state, now| match decide(state, now) {
            Ok((answer, changes)) => TransactionResult::new(Ok(answer), changes),
            Err(failure) => TransactionResult::new(Err(failure), Vec::new()),
        });
        let committed = async {
            let (answer, receipt) = decided.await?;
            receipt.wait().await.map(|()| answer)
        };
        let (outcome, answer) = match committed.await {
            Ok(Ok(answer)) => (Outcome::Succeeded, Ok(answer)),
            Ok(Err(failure)) => (Outcome::Failed, Err(failure)),
            Err(error) => (Outcome::Unknown, Err(ApiError::from(error))),
        };
        let result = self
            .config
            .scrubber
            .scrub_text(answer.as_ref().map_or_else(|failure| &*failure.1, |_| "ok"), 500);
        let now = Time::now();
        let duration_ms = now.0.saturating_sub(started.0);
        let line = gateway.settle(
            OutcomeRecord {
                time: now.rfc3339(),
                call: call.clone(),
                outcome,
                result,
                duration_ms,
                ..OutcomeRecord::default()
            },
            None,
        );
        let _ = gateway.write_line(&line, call);
        answer
    }
}
