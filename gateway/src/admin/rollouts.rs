//! `/api/rollouts` and `/api/canaries`, and the actions that the gateway takes on a canary
//! automatically.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Value, json};

use super::action::ReasonBody;
use super::{AdminRequest, ApiError, no_such_route};
use crate::audit::Record;
use crate::config::Canary;
use crate::gateway::Gateway;
use crate::rollout::{Action, CanaryAssignment, CanarySample, Candidate, Rollout, Stage};
use crate::state::Change;
use crate::text::{quoted, suggest_name};

/// The operator name that is recorded for automatic actions.
const AUTOMATIC_OPERATOR: &str = "(gateway)";

impl Gateway {
    /// Adds a call to its canary's sample, and carries out any action that is now due.
    pub(crate) fn record_canary_sample(
        self: &Arc<Self>,
        assignment: &CanaryAssignment,
        sample: CanarySample,
    ) {
        let due = self.samples.record(assignment, sample);
        if due.is_empty() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let request = AdminRequest {
            gateway: Arc::clone(self),
            config: self.config(),
            operator: AUTOMATIC_OPERATOR.into(),
        };
        let (canary, round) = (assignment.canary.clone(), assignment.rollout.round);
        runtime.spawn(async move {
            for (action, reason) in due {
                let result =
                    request.apply_canary_action(&canary, action, Some(&reason), Some(round)).await;
                // A conflict means that another replica or an operator came first.
                if result.is_err_and(|ApiError(status, _)| status != StatusCode::CONFLICT) {
                    request.gateway.samples.allow_retry(&canary.endpoint.agent, action);
                }
            }
        });
    }
}

impl AdminRequest {
    pub(super) async fn show_rollouts(&self) -> Result<Value, ApiError> {
        let canaries = self.gateway.store.read(|state, now| {
            let rollout = |canary| (canary, Rollout::load(canary, &self.gateway.keys, state, now));
            self.config.canaries().map(rollout).collect::<Vec<_>>()
        });
        let canaries: Vec<_> = canaries
            .await?
            .iter()
            .map(|(canary, rollout)| self.describe_canary(canary, rollout))
            .collect();
        Ok(
            json!({"candidate": self.gateway.candidate.read().as_ref().map(Candidate::report), "canaries": canaries}),
        )
    }

    pub(super) async fn control_canary(
        &self,
        agent: &str,
        action_name: &str,
        body: ReasonBody,
    ) -> Result<Value, ApiError> {
        let mut actions = [Action::Pause, Action::Resume, Action::RollBack].into_iter();
        let action =
            actions.find(|action| action.as_str() == action_name).ok_or_else(no_such_route)?;
        let Some(canary) = self.config.canaries().find(|canary| *canary.endpoint.agent == *agent)
        else {
            let known: Vec<_> =
                self.config.canaries().map(|canary| &canary.endpoint.agent).collect();
            let hint = if known.is_empty() {
                "no agent has one".to_owned()
            } else {
                suggest_name(agent, known)
            };
            return Err(ApiError(
                StatusCode::BAD_REQUEST,
                format!("{} has no canary: {hint}", quoted(agent)),
            ));
        };
        Ok(self.describe_canary(
            canary,
            &self.apply_canary_action(canary, action, body.reason.as_deref(), None).await?,
        ))
    }

    /// Applies `action` to a canary. An automatic action gives the `round` whose sample it is based
    /// on, and fails if another round has begun.
    async fn apply_canary_action(
        &self,
        canary: &Canary,
        action: Action,
        reason: Option<&str>,
        round: Option<u64>,
    ) -> Result<Rollout, ApiError> {
        let agent = canary.endpoint.agent.clone();
        let record = Record {
            agent: Some(agent.to_string()),
            ..self.action_record(&format!("canary {}", action.as_str()), reason)
        };
        let (action_record, canary, keys, by) =
            (record.clone(), canary.clone(), Arc::clone(&self.gateway.keys), self.operator.clone());
        let (time, reason) = (Some(record.time.clone()), record.reason.clone());
        let result = self.execute_action(record, move |state, now| {
            let before = Rollout::load(&canary, &keys, state, now);
            let conflict = |message: &str| {
                ApiError(StatusCode::CONFLICT, format!("the canary of `{agent}` {message}"))
            };
            let (stage, round) = match (action, before.stage) {
                _ if round.is_some_and(|round| round != before.round) => {
                    return Err(conflict("has been resumed since this action was decided"));
                }
                (Action::Alert, _) => return Ok((before, Vec::new())),
                (Action::Resume, Stage::Running) => return Err(conflict("is running already")),
                (Action::Resume, _) => (Stage::Running, before.round + 1),
                (_, Stage::RolledBack) => return Err(conflict("has been rolled back already")),
                (Action::Pause, Stage::Paused) => return Err(conflict("is paused already")),
                (Action::Pause, _) => (Stage::Paused, before.round),
                (Action::RollBack, _) => (Stage::RolledBack, before.round),
            };
            let after = Rollout {
                stage,
                round,
                time: time.clone(),
                by: Some(by.clone()),
                reason: reason.clone(),
                ..before
            };
            Ok((after.clone(), vec![Change::set(Rollout::key(&canary, &keys), &agent, after)]))
        });
        let rollout = result.await?;
        if round.is_some() {
            self.gateway.notify_canary_action(action, &action_record);
        }
        Ok(rollout)
    }

    fn describe_canary(&self, canary: &Canary, rollout: &Rollout) -> Value {
        let Canary { endpoint, percent, min_tasks, .. } = canary;
        let Rollout { url, stage, time, by, reason, .. } = rollout;
        let [stable, canary] = self.gateway.samples.task_counts(&endpoint.agent, rollout);
        json!({
            "agent": endpoint.agent, "url": self.config.scrubber.scrub_name(url), "percent": percent, "min_tasks": min_tasks,
            "stage": stage, "time": time, "by": by, "reason": reason, "stable": stable, "canary": canary,
        })
    }
}
