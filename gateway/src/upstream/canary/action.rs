//! Pauses, resumes or rolls back a canary, for an operator or automatically.

use std::sync::Arc;

use reachgate_core::id::Name;
use reachgate_core::record::Record;
use reachgate_core::state::{Change, Rollout, Stage};

use super::Action;
use crate::engine::{ActionError, Engine};
use crate::settings::Canary;

/// The operator name that is recorded for automatic actions.
pub(crate) const AUTOMATIC_OPERATOR: &str = "(gateway)";

/// Applies `action` to a canary. An automatic action gives the `round` whose sample it is based on,
/// and fails if another round has begun.
pub(crate) async fn apply_action(
    engine: &Engine,
    operator: &str,
    canary: &Canary,
    action: Action,
    reason: Option<&str>,
    round: Option<u64>,
) -> Result<Rollout, ActionError> {
    let (agent, method) = (canary.agent().clone(), format!("canary {}", action.as_str()));
    let record = Record {
        agent: Some(agent.to_string()),
        ..engine.action_record(&engine.deployment(), operator, &method, reason)
    };
    let (canary, keys, by) = (canary.clone(), Arc::clone(&engine.keys), Name::from(operator));
    let (time, reason) = (Some(record.time.clone()), record.reason.clone());
    let result = engine.run_action(record, move |state, now| {
        let before = canary.rollout(state, &keys, now);
        let conflict =
            |message: &str| ActionError::Conflict(format!("the canary of `{agent}` {message}"));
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
        Ok((after.clone(), vec![Change::set(Rollout::key(&agent, &keys), &agent, after)]))
    });
    result.await
}
