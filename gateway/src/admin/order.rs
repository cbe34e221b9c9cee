//! Carries out an operator's action. As with an agent's write, it is recorded before it takes
//! effect.

use serde::Deserialize;

use super::{Failure, Visit};
use crate::audit::{Decision, Outcome, Record, Settlement};
use crate::id::Time;
use crate::refusal::Refusal;
use crate::state::{Change, State};
use crate::store::Step;

const LONGEST_REASON: usize = 2000;

/// The body of an action that takes only an optional reason.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Note {
    pub(super) reason: Option<String>,
}

impl Visit {
    /// The audit record of an action, with the fields that all actions share.
    pub(super) fn order(&self, method: &str, reason: Option<&str>) -> Record {
        Record {
            time: Time::now().rfc3339(),
            call: self.gateway.ids.next().to_string(),
            operator: Some(self.operator.to_string()),
            method: Some(method.to_owned()),
            reason: reason.map(|reason| self.config.scrubber.text(reason, LONGEST_REASON)),
            decision: Decision::Allow,
            policy_version: self.config.version.clone(),
            ..Record::default()
        }
    }

    /// Records the action durably, applies the changes that `decide` returns, and records the
    /// outcome.
    pub(super) async fn carry_out<T: Send + 'static>(
        &self,
        record: Record,
        decide: impl Fn(&State, Time) -> Result<(T, Vec<Change>), Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (gateway, call, started) = (&self.gateway, record.call.clone(), Time::now());
        let unrecorded = |error| Refusal::unrecorded(&error);
        let line = gateway.record(&self.config, record).map_err(unrecorded)?;
        gateway.log.make_durable(line).await.map_err(unrecorded)?;
        let decided = gateway.store.transact(move |state, now| match decide(state, now) {
            Ok((answer, changes)) => Step::new(Ok(answer), changes),
            Err(failure) => Step::new(Err(failure), Vec::new()),
        });
        let kept = async {
            let (answer, receipt) = decided.await?;
            receipt.kept().await.map(|()| answer)
        };
        let (outcome, answer) = match kept.await {
            Ok(Ok(answer)) => (Outcome::Succeeded, Ok(answer)),
            Ok(Err(failure)) => (Outcome::Failed, Err(failure)),
            Err(outage) => (Outcome::Unknown, Err(Failure::from(outage))),
        };
        let result = self
            .config
            .scrubber
            .text(answer.as_ref().map_or_else(|failure| &*failure.1, |_| "ok"), 500);
        let now = Time::now();
        let duration_ms = now.0.saturating_sub(started.0);
        let line = gateway.settle(
            Settlement {
                time: now.rfc3339(),
                call: call.clone(),
                outcome,
                result,
                duration_ms,
                ..Settlement::default()
            },
            None,
        );
        let _ = gateway.write_line(&line, call);
        answer
    }
}
