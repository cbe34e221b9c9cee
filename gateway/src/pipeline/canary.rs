//! The steps that a call takes only if its agent, or one in its chain, has a canary.

use crate::call::Ask;
use crate::config::Protocol;
use crate::decide::{Admitted, Traced};
use crate::forward::Passage;
use crate::gateway::Gateway;
use crate::protocol::Outbound;
use crate::refusal::Refusal;
use crate::rollout::{Posting, Showing};

/// A campaign must repeat itself, and a card names the stable side's addresses, so neither is diverted.
pub(super) async fn choose(
    gateway: &Gateway,
    traced: &Traced,
) -> Result<Option<Box<Posting>>, Refusal> {
    let case = &traced.case;
    let Some(canary) = case.endpoint.canary.as_ref().filter(|_| !case.config.is_trial) else {
        return Ok(None);
    };
    let is_card = case.endpoint.protocol == Protocol::A2a && case.call.ask == Ask::Discover;
    if is_card {
        return Ok(None);
    }
    Ok(Some(
        gateway
            .store
            .read(|state, now| Box::new(Posting::choose(canary, traced, state, now)))
            .await?,
    ))
}

pub(super) fn post(
    posting: Box<Posting>,
    traced: &Traced,
    admitted: &Admitted,
    passage: &mut Passage,
    outbound: &mut Outbound,
) {
    // Without a pin, the task's lot still puts it on the same side until something changes.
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

pub(super) fn note_hold(gateway: &Gateway, traced: &Traced) {
    let task = Posting::task_of(traced);
    for agent in traced.chain.callers().chain([&traced.case.caller.agent]) {
        gateway.samples.note_hold(agent, task);
    }
}
