//! Canaries: the choice between an agent's stable version and a new one, and the comparison of how
//! their tasks go. See docs/reference/rollouts.md.

mod action;
mod assignment;
mod sample;

use std::sync::Arc;

use parking_lot::Mutex;
use reachgate_core::catalog::Protocol;
use reachgate_core::decide::{Admitted, ResolvedCall};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::CallId;
use reachgate_core::keys::Digest;
use reachgate_core::protocol::{Outbound, TaskState};
use reachgate_core::record::{Outcome, Record};

pub(crate) use self::action::{AUTOMATIC_OPERATOR, apply_action};
use self::assignment::{Assignment, task_digest};
pub(crate) use self::sample::Action;
use self::sample::{CanarySample, Samples};
use super::UpstreamCall;
use crate::engine::{ActionError, CallContext, EndedBy, Engine, Observer, Settlement};
use crate::settings::UpstreamSettings;
use crate::store::StoreError;

/// Chooses the upstream of each call, and observes how the calls to agents with canaries end.
#[derive(Default)]
pub(crate) struct Canaries {
    pub(crate) samples: Arc<Samples>,
    /// The assignment of each call in flight to an agent with a canary.
    assignments: Mutex<FastMap<CallId, Assignment>>,
}

impl Canaries {
    /// Chooses between the agent's `stable` version and its canary, if it has one, and pins the
    /// call's task to that choice.
    pub(crate) async fn choose_upstream(
        &self,
        stable: &Arc<UpstreamSettings>,
        call: &CallContext,
        admitted: &Admitted,
    ) -> Result<Arc<UpstreamSettings>, StoreError> {
        // A campaign must be repeatable, and a card names the stable version's addresses.
        let is_card = call.endpoint.protocol == Protocol::A2a && call.is_discovery;
        let Some(canary) =
            stable.canary.as_ref().filter(|_| !call.deployment.is_test_run() && !is_card)
        else {
            return Ok(Arc::clone(stable));
        };
        let store = &call.engine.store;
        let assignment = Box::pin(
            store.read(|state, now| Assignment::choose(canary, call, admitted, state, now)),
        )
        .await?;
        // If the pin is lost, the task's hash still picks the same version until the rollout changes.
        drop(store.submit(assignment.pin_task_and_handles(call, admitted)));
        if call.uses_capability {
            self.add_sample(&call.engine, &assignment, CanarySample::default());
        }
        let chosen = Arc::clone(if assignment.on_canary { &canary.upstream } else { stable });
        self.assignments.lock().insert(call.id, assignment);
        Ok(chosen)
    }

    /// Adds a call to its canary's sample, and starts any action that is now due.
    fn add_sample(&self, engine: &Arc<Engine>, assignment: &Assignment, sample: CanarySample) {
        let due = self.samples.record(assignment, sample);
        if due.is_empty() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (engine, samples) = (Arc::clone(engine), Arc::clone(&self.samples));
        let (canary, round) = (assignment.canary.clone(), assignment.rollout.round);
        runtime.spawn(async move {
            for (action, reason) in due {
                match apply_action(
                    &engine,
                    AUTOMATIC_OPERATOR,
                    &canary,
                    action,
                    Some(&reason),
                    Some(round),
                )
                .await
                {
                    // A conflict means that another replica or an operator came first.
                    Ok(_) | Err(ActionError::Conflict(_)) => {}
                    Err(_) => samples.allow_retry(canary.agent(), action),
                }
            }
        });
    }
}

impl Observer for Canaries {
    fn on_held(&self, engine: &Engine, call: &ResolvedCall, _record: &Record, _is_new: bool) {
        let task = task_digest(&call.chain, &engine.keys);
        for agent in call.chain.callers().chain([&call.request.caller.agent]) {
            self.samples.note_hold(agent, task);
        }
    }

    fn on_handle_issued(&self, call: &CallContext, handle: Digest) {
        let pin = self.assignments.lock().get(&call.id).and_then(|it| it.pin_handle(handle, call));
        // The store commits this before the handle's owner, which the reply waits for.
        drop(call.engine.store.submit(pin.into_iter().collect()));
    }

    fn on_settled(&self, settlement: &Settlement<'_>) {
        let Some(assignment) = self.assignments.lock().remove(&settlement.call.id) else { return };
        let has_error = settlement.error_kind.is_some();
        let sample = CanarySample {
            is_complete: if has_error { Some(false) } else { task_completed(settlement) },
            has_error,
            needs_human: settlement.status.task_state == Some(TaskState::NeedsInput)
                || settlement.has_asked_caller,
        };
        self.add_sample(&settlement.call.engine, &assignment, sample);
    }
}

impl UpstreamCall {
    /// Rewrites a request for the agent's stable address, if the call goes to the canary.
    pub(crate) fn readdress(&self, outbound: &mut Outbound) {
        let stable = self.context.deployment.settings.upstreams.get(&self.context.endpoint.agent);
        let Some(stable) = stable.filter(|stable| !Arc::ptr_eq(stable, &self.settings)) else {
            return;
        };
        let (from, to) = (&stable.address.url, &self.settings.address.url);
        for url in std::iter::once(&mut outbound.url).chain(&mut outbound.fallback_urls) {
            let rest = url.strip_prefix(&from.origin).unwrap_or("");
            let (path, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
            *url = match from.strip_base_path(path) {
                Some("") => format!("{}{query}", to.to_full_url()),
                Some(below) => format!("{}{below}{query}", to.to_base_url()),
                None => format!("{}{rest}", to.origin),
            };
        }
    }
}

/// Whether the call shows that its task completed or failed, or `None` if it shows neither.
fn task_completed(Settlement { call, status, ended_by, .. }: &Settlement<'_>) -> Option<bool> {
    match (status.task_state, status.outcome) {
        (Some(TaskState::Completed), _) => Some(true),
        (Some(TaskState::Failed), _) => Some(false),
        (Some(TaskState::Cancelled | TaskState::NeedsInput), _) => None,
        _ if !call.uses_capability || status.is_partial => None,
        (None, Outcome::Succeeded) => Some(true),
        (None, Outcome::Failed) => Some(false),
        _ => (*ended_by == EndedBy::Upstream).then_some(false),
    }
}
