//! `/api/rollouts` and `/api/canaries`, and the actions that the gateway takes on a canary
//! automatically.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Value, json};

use super::order::Note;
use super::{Failure, Visit, no_such_route};
use crate::audit::Record;
use crate::config::Canary;
use crate::gateway::Gateway;
use crate::rollout::{Action, Candidate, Posting, Rollout, Showing, Stage};
use crate::state::Change;
use crate::text::{quoted, suggestion};

/// The operator name that is recorded for automatic actions.
const THE_GATEWAY: &str = "(gateway)";

impl Gateway {
    /// Adds a call to its canary's sample, and carries out any action that is now due.
    pub(crate) fn judge_canary(self: &Arc<Self>, posting: &Posting, showing: Showing) {
        let due = self.samples.note(posting, showing);
        if due.is_empty() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let visit = Visit {
            gateway: Arc::clone(self),
            config: self.config(),
            operator: THE_GATEWAY.into(),
        };
        let (canary, round) = (posting.canary.clone(), posting.rollout.round);
        runtime.spawn(async move {
            for (action, reason) in due {
                let done = visit.act(&canary, action, Some(&reason), Some(round)).await;
                // A conflict means that another replica or an operator came first.
                if done.is_err_and(|Failure(status, _)| status != StatusCode::CONFLICT) {
                    visit.gateway.samples.try_again(&canary.endpoint.agent, action);
                }
            }
        });
    }
}

impl Visit {
    pub(super) async fn show_rollouts(&self) -> Result<Value, Failure> {
        let canaries = self.gateway.store.read(|state, now| {
            let rollout = |canary| (canary, Rollout::of(canary, &self.gateway.keys, state, now));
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

    pub(super) async fn steer_canary(
        &self,
        agent: &str,
        word: &str,
        note: Note,
    ) -> Result<Value, Failure> {
        let mut orders = [Action::Pause, Action::Resume, Action::RollBack].into_iter();
        let action = orders.find(|action| action.as_str() == word).ok_or_else(no_such_route)?;
        let Some(canary) = self.config.canaries().find(|canary| *canary.endpoint.agent == *agent)
        else {
            let known: Vec<_> =
                self.config.canaries().map(|canary| &canary.endpoint.agent).collect();
            let hint = if known.is_empty() {
                "no agent has one".to_owned()
            } else {
                suggestion(agent, known)
            };
            return Err(Failure(
                StatusCode::BAD_REQUEST,
                format!("{} has no canary: {hint}", quoted(agent)),
            ));
        };
        Ok(self.describe_canary(
            canary,
            &self.act(canary, action, note.reason.as_deref(), None).await?,
        ))
    }

    /// Applies `action` to a canary. An automatic action gives the `round` whose sample it is based
    /// on, and fails if another round has begun.
    async fn act(
        &self,
        canary: &Canary,
        action: Action,
        reason: Option<&str>,
        round: Option<u64>,
    ) -> Result<Rollout, Failure> {
        let agent = canary.endpoint.agent.clone();
        let record = Record {
            agent: Some(agent.to_string()),
            ..self.order(&format!("canary {}", action.as_str()), reason)
        };
        let (order, canary, keys, by) =
            (record.clone(), canary.clone(), Arc::clone(&self.gateway.keys), self.operator.clone());
        let (time, reason) = (Some(record.time.clone()), record.reason.clone());
        let done = self.carry_out(record, move |state, now| {
            let before = Rollout::of(&canary, &keys, state, now);
            let conflict = |words: &str| {
                Failure(StatusCode::CONFLICT, format!("the canary of `{agent}` {words}"))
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
            Ok((after.clone(), vec![Change::put(Rollout::key(&canary, &keys), &agent, after)]))
        });
        let rollout = done.await?;
        if round.is_some() {
            self.gateway.tell_of_canary(action, &order);
        }
        Ok(rollout)
    }

    fn describe_canary(&self, canary: &Canary, rollout: &Rollout) -> Value {
        let Canary { endpoint, percent, min_tasks, .. } = canary;
        let Rollout { url, stage, time, by, reason, .. } = rollout;
        let [stable, canary] = self.gateway.samples.tallies(&endpoint.agent, rollout);
        json!({
            "agent": endpoint.agent, "url": self.config.scrubber.name(url), "percent": percent, "min_tasks": min_tasks,
            "stage": stage, "time": time, "by": by, "reason": reason, "stable": stable, "canary": canary,
        })
    }
}
