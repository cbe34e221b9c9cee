//! Chooses which version of an agent a call goes to: the stable one or the canary.

use reachgate_core::chain::Chain;
use reachgate_core::decide::Admitted;
use reachgate_core::id::Time;
use reachgate_core::keys::{Digest, Keys};
use reachgate_core::state::{Change, Key, Namespace, Pin, Rollout, Stage, State};

use crate::engine::CallContext;
use crate::settings::Canary;

/// The variant that one call to an agent with a canary is assigned to.
#[derive(Clone)]
pub(super) struct Assignment {
    pub(super) canary: Canary,
    pub(super) on_canary: bool,
    pub(super) rollout: Rollout,
    pub(super) task: Digest,
}

/// The digest of a chain's task. It is keyed, so that a caller cannot work out a task name that gets
/// the variant it wants.
pub(super) fn task_digest(chain: &Chain, keys: &Keys) -> Digest {
    keys.digest([&chain.origin, &chain.task])
}

impl Assignment {
    /// Assigns a call to the variant that its handles or its task are pinned to, or else by
    /// percentage.
    pub(super) fn choose(
        canary: &Canary,
        call: &CallContext,
        admitted: &Admitted,
        state: &State,
        now: Time,
    ) -> Self {
        let keys = &call.engine.keys;
        let mut assignment = Self {
            canary: canary.clone(),
            on_canary: false,
            rollout: canary.rollout(state, keys, now),
            task: task_digest(&call.chain, keys),
        };
        let pinned =
            |id| state.get::<Pin>(assignment.pin_key(id, keys), now).map(|pin| pin.on_canary);
        // Only the variant that gave out a session or a conversation can continue it.
        let handle_pin =
            call.handles.iter().filter_map(|handle| pinned(admitted.ownership.key(handle))).max();
        let known =
            handle_pin.or(admitted.continues_a_handle.then_some(false)).or(pinned(assignment.task));
        let percentile =
            (u128::from(assignment.digest(assignment.task, keys)) % 1_000_000) as f64 / 10_000.0;
        assignment.on_canary = match assignment.rollout.stage {
            Stage::Running => known.unwrap_or(percentile < canary.percent),
            Stage::Paused => known.unwrap_or(false),
            Stage::RolledBack => false,
        };
        assignment
    }

    /// Pins the call's task, and the handles that it names, to this variant.
    pub(super) fn pin_task_and_handles(
        &self,
        call: &CallContext,
        admitted: &Admitted,
    ) -> Vec<Change> {
        let handles = call
            .handles
            .iter()
            .filter_map(|handle| self.pin_handle(admitted.ownership.key(handle), call));
        handles.chain([self.pin(self.task, call)]).collect()
    }

    /// Pins a handle if the call went to the canary. A handle without a pin belongs to the stable
    /// version, as do those from before there was a canary.
    pub(super) fn pin_handle(&self, handle: Digest, call: &CallContext) -> Option<Change> {
        self.on_canary.then(|| self.pin(handle, call))
    }

    fn pin(&self, id: Digest, call: &CallContext) -> Change {
        let quota = call.deployment.limits().state_per_origin;
        Change::pin(self.pin_key(id, &call.engine.keys), &call.chain.origin, self.on_canary, quota)
    }

    fn pin_key(&self, id: Digest, keys: &Keys) -> Key {
        Namespace::Variant.key(self.digest(id, keys))
    }

    fn digest(&self, id: Digest, keys: &Keys) -> Digest {
        keys.digest([&**self.canary.agent(), &self.rollout.url, &String::from(id)])
    }
}
