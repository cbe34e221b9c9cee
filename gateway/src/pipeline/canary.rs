//! The steps that a call takes only if its agent, or one in its chain, has a canary.

use crate::call::Operation;
use crate::config::Protocol;
use crate::decide::{Admitted, ResolvedCall};
use crate::forward::CallContext;
use crate::gateway::Gateway;
use crate::protocol::Outbound;
use crate::refusal::Refusal;
use crate::rollout::{CanaryAssignment, CanarySample};

/// Chooses between the stable and the canary version, if the agent has a canary. Campaigns are
/// never diverted, because they must be repeatable. Nor are agent cards, which name the stable
/// version's addresses.
pub(super) async fn choose(
    gateway: &Gateway,
    resolved: &ResolvedCall,
) -> Result<Option<Box<CanaryAssignment>>, Refusal> {
    let request = &resolved.request;
    let Some(canary) = &request.endpoint.canary else {
        return Ok(None);
    };
    let is_card =
        request.endpoint.protocol == Protocol::A2a && request.call.operation == Operation::Discover;
    if request.config.is_test_run || is_card {
        return Ok(None);
    }
    Ok(Some(
        gateway
            .store
            .read(|state, now| Box::new(CanaryAssignment::choose(canary, resolved, state, now)))
            .await?,
    ))
}

/// Sends the call to its assigned version, and pins its task there.
pub(super) fn apply_assignment(
    assignment: Box<CanaryAssignment>,
    resolved: &ResolvedCall,
    admitted: &Admitted,
    context: &mut CallContext,
    outbound: &mut Outbound,
) {
    // If the pin is lost, the task's hash still picks the same version until the rollout changes.
    drop(context.gateway.store.submit(
        assignment.pin_task_and_handles(&admitted.ownership, &resolved.request.call.handles),
    ));
    context.endpoint = assignment.divert(&context.endpoint, outbound);
    if context.uses_capability {
        context.gateway.record_canary_sample(&assignment, CanarySample::default());
    }
    context.assignment = Some(assignment);
}

/// Notes a hold in the canary sample of each agent in the chain.
pub(super) fn note_hold(gateway: &Gateway, resolved: &ResolvedCall) {
    let task = CanaryAssignment::task_digest(resolved);
    for agent in resolved.chain.callers().chain([&resolved.request.caller.agent]) {
        gateway.samples.note_hold(agent, task);
    }
}
