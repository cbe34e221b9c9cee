//! The steps that a call takes only if its agent, or one in its chain, has a canary.

use crate::call::Ask;
use crate::config::Protocol;
use crate::decide::{Admitted, Traced};
use crate::forward::Passage;
use crate::gateway::Gateway;
use crate::protocol::Outbound;
use crate::refusal::Refusal;
use crate::rollout::{Posting, Showing};

/// Chooses between the stable and the canary version, if the agent has a canary. Campaigns are
/// never diverted, because they must be repeatable. Nor are agent cards, which name the stable
/// version's addresses.
pub(super) async fn choose(
    gateway: &Gateway,
    traced: &Traced,
) -> Result<Option<Box<Posting>>, Refusal> {
    let case = &traced.case;
    let Some(canary) = &case.endpoint.canary else {
        return Ok(None);
    };
    let is_card = case.endpoint.protocol == Protocol::A2a && case.call.ask == Ask::Discover;
    if case.config.is_trial || is_card {
        return Ok(None);
    }
    Ok(Some(
        gateway
            .store
            .read(|state, now| Box::new(Posting::choose(canary, traced, state, now)))
            .await?,
    ))
}

/// Sends the call to its assigned version, and pins its task there.
pub(super) fn post(
    posting: Box<Posting>,
    traced: &Traced,
    admitted: &Admitted,
    passage: &mut Passage,
    outbound: &mut Outbound,
) {
    // If the pin is lost, the task's hash still picks the same version until the rollout changes.
    drop(
        passage
            .gateway
            .store
            .post(posting.settle_in(&admitted.ownership, &traced.case.call.handles)),
    );
    passage.endpoint = posting.divert(&passage.endpoint, outbound);
    if passage.invokes {
        passage.gateway.judge_canary(&posting, Showing::default());
    }
    passage.posting = Some(posting);
}

/// Notes a hold in the canary sample of each agent in the chain.
pub(super) fn note_hold(gateway: &Gateway, traced: &Traced) {
    let task = Posting::task_of(traced);
    for agent in traced.chain.callers().chain([&traced.case.caller.agent]) {
        gateway.samples.note_hold(agent, task);
    }
}
