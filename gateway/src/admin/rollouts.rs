//! `/api/rollouts` and `/api/canaries`: the candidate policy and the canaries.

use reachgate_core::state::Rollout;
use reachgate_core::text::{quoted, suggest_name};
use serde_json::{Value, json};

use super::{AdminRequest, ReasonBody, no_such_route};
use crate::engine::{ActionError, Engine};
use crate::settings::Canary;
use crate::upstream::canary::{Action, apply_action};

impl AdminRequest {
    pub(super) async fn show_rollouts(&self) -> Result<Value, ActionError> {
        let (Engine { store, keys, .. }, canaries) =
            (self.engine(), self.deployment.settings.canaries());
        let described = store.read(|state, now| {
            let describe =
                |canary: &&Canary| self.describe_canary(canary, &canary.rollout(state, keys, now));
            canaries.iter().map(describe).collect::<Vec<_>>()
        });
        let canaries = described.await?;
        Ok(json!({"candidate": self.gateway.candidate.report(), "canaries": canaries}))
    }

    pub(super) async fn control_canary(
        &self,
        agent: &str,
        action_name: &str,
        body: ReasonBody,
    ) -> Result<Value, ActionError> {
        let action = Action::parse(action_name)
            .filter(|action| *action != Action::Alert)
            .ok_or_else(no_such_route)?;
        let canaries = self.deployment.settings.canaries();
        let Some(canary) = canaries.iter().find(|canary| **canary.agent() == *agent) else {
            let known: Vec<_> = canaries.iter().map(|canary| canary.agent()).collect();
            let hint = if known.is_empty() {
                "no agent has one".to_owned()
            } else {
                suggest_name(agent, known)
            };
            return Err(ActionError::BadRequest(format!(
                "{} has no canary: {hint}",
                quoted(agent)
            )));
        };
        let rollout = apply_action(
            self.engine(),
            &self.operator,
            canary,
            action,
            body.reason.as_deref(),
            None,
        )
        .await?;
        Ok(self.describe_canary(canary, &rollout))
    }

    fn describe_canary(&self, canary: &Canary, rollout: &Rollout) -> Value {
        let (agent, Canary { percent, min_tasks, .. }) = (canary.agent(), canary);
        let Rollout { url, stage, time, by, reason, .. } = rollout;
        let [stable, canary] = self.gateway.canaries.samples.task_counts(agent, rollout);
        json!({
            "agent": agent, "url": self.deployment.scrubber().scrub_name(url), "percent": percent, "min_tasks": min_tasks,
            "stage": stage, "time": time, "by": by, "reason": reason, "stable": stable, "canary": canary,
        })
    }
}
