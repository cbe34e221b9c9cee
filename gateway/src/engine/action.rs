//! Carries out admin actions. As with an agent's write, an action is recorded before it takes effect.

use reachgate_core::id::Time;
use reachgate_core::record::{
    Decision, MAX_REASON_LEN, MAX_RESULT_LEN, Outcome, OutcomeRecord, Record,
};
use reachgate_core::refusal::Refusal;
use reachgate_core::state::{Change, State};

use super::Engine;
use crate::settings::Deployment;
use crate::store::{StoreError, TransactionResult};

/// Why an admin request failed. Each holds the message for the operator.
#[derive(Clone)]
pub(crate) enum ActionError {
    BadRequest(String),
    Unauthorized(String),
    Forbidden(String),
    NotFound(String),
    /// The state has changed, or does not allow the action.
    Conflict(String),
    /// The audit log or the state store cannot be used.
    Unavailable(String),
}

impl ActionError {
    pub(crate) fn message(&self) -> &str {
        let (Self::BadRequest(message)
        | Self::Unauthorized(message)
        | Self::Forbidden(message)
        | Self::NotFound(message)
        | Self::Conflict(message)
        | Self::Unavailable(message)) = self;
        message
    }
}

impl From<StoreError> for ActionError {
    fn from(error: StoreError) -> Self {
        Self::Unavailable(Refusal::from(error).cause)
    }
}

impl Engine {
    /// The audit record of an action, with the fields that all actions share.
    pub(crate) fn action_record(
        &self,
        deployment: &Deployment,
        operator: &str,
        method: &str,
        reason: Option<&str>,
    ) -> Record {
        Record {
            time: Time::now().rfc3339(),
            call: self.ids.next().to_string(),
            operator: Some(operator.to_owned()),
            method: Some(method.to_owned()),
            reason: reason.map(|reason| deployment.scrubber().scrub_text(reason, MAX_REASON_LEN)),
            decision: Decision::Allow,
            policy_version: deployment.policy.version.clone(),
            ..Record::default()
        }
    }

    /// Records the action durably, applies the changes that `decide` returns, and records the
    /// outcome.
    pub(crate) async fn run_action<T: Send + 'static>(
        &self,
        record: Record,
        decide: impl Fn(&State, Time) -> Result<(T, Vec<Change>), ActionError> + Send + 'static,
    ) -> Result<T, ActionError> {
        let (deployment, started) = (self.deployment(), Time::now());
        let audit_failure = |error| ActionError::Unavailable(Refusal::audit_failed(&error).cause);
        self.log.make_room();
        let line = self.record(&deployment, &record).map_err(audit_failure)?;
        self.log.make_durable(line).await.map_err(audit_failure)?;

        let transaction = self.store.transact(move |state, now| match decide(state, now) {
            Ok((answer, changes)) => TransactionResult::new(Ok(answer), changes),
            Err(error) => TransactionResult::new(Err(error), Vec::new()),
        });
        let committed = async {
            let (answer, receipt) = transaction.await?;
            receipt.wait().await.map(|()| answer)
        };
        let (outcome, answer) = match committed.await {
            Ok(Ok(answer)) => (Outcome::Succeeded, Ok(answer)),
            Ok(Err(error)) => (Outcome::Failed, Err(error)),
            Err(error) => (Outcome::Unknown, Err(ActionError::from(error))),
        };

        let (result, now) =
            (answer.as_ref().map_or_else(ActionError::message, |_| "ok"), Time::now());
        let line = self.log.queue_outcome(&OutcomeRecord {
            time: now.rfc3339(),
            call: record.call.clone(),
            outcome,
            result: deployment.scrubber().scrub_text(result, MAX_RESULT_LEN),
            duration_ms: now.0.saturating_sub(started.0),
            ..OutcomeRecord::default()
        });
        let _ = self.write_line(&line, &record.call);
        if answer.is_ok() {
            self.notify(|observer| observer.on_action(self, &record));
        }
        answer
    }
}
