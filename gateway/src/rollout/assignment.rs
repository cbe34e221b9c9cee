//! Chooses which version of an agent a call goes to: the stable one or the canary.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Handle;
use crate::config::{Canary, Endpoint, Name};
use crate::decide::{Ownership, ResolvedCall};
use crate::id::Time;
use crate::keys::{Digest, Keys};
use crate::protocol::Outbound;
use crate::state::{Change, Key, Namespace, State};

const PIN_IDLE_TTL: Duration = Duration::from_secs(30 * 24 * 3600);

/// Which calls a canary receives.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    #[default]
    Running,
    /// The canary keeps its tasks, and gets no new ones.
    Paused,
    /// The canary gets no calls.
    RolledBack,
}

impl Stage {
    pub(crate) const ALL: [Self; 3] = [Self::Running, Self::Paused, Self::RolledBack];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::RolledBack => "rolled_back",
        }
    }
}

/// The state of an agent's canary. Replicas share it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Rollout {
    /// The canary's address. A canary at another address starts with fresh state.
    pub(crate) url: String,
    pub(crate) stage: Stage,
    /// Counts the resumptions, each of which begins a new sample.
    pub(crate) round: u64,
    pub(crate) time: Option<String>,
    pub(crate) by: Option<Name>,
    pub(crate) reason: Option<String>,
}

impl Rollout {
    pub(crate) fn key(canary: &Canary, keys: &Keys) -> Key {
        Namespace::Rollout.key(keys.digest([&canary.endpoint.agent]))
    }

    pub(crate) fn load(canary: &Canary, keys: &Keys, state: &State, now: Time) -> Self {
        let url = canary.endpoint.url.to_full_url();
        let known =
            state.get::<Self>(Self::key(canary, keys), now).filter(|known| known.url == url);
        known.cloned().unwrap_or(Self { url, ..Self::default() })
    }
}

/// Keeps a task, or a handle that the canary gave out, on the same variant.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pin {
    on_canary: bool,
    pub(crate) until: Time,
}

/// The variant that one call to an agent with a canary is assigned to.
#[derive(Clone)]
pub(crate) struct CanaryAssignment {
    pub(crate) canary: Canary,
    pub(crate) on_canary: bool,
    pub(crate) rollout: Rollout,
    pub(crate) task: Digest,
    keys: Arc<Keys>,
    origin: Name,
    quota: usize,
}

impl CanaryAssignment {
    /// The digest of the call's task. It is keyed, so that a caller cannot work out a task name
    /// that gets the variant it wants.
    pub(crate) fn task_digest(resolved: &ResolvedCall) -> Digest {
        resolved.request.keys.digest([&resolved.chain.origin, &resolved.chain.task])
    }

    /// Assigns a call to the variant that its handles or its task are pinned to, or else by
    /// percentage.
    pub(crate) fn choose(
        canary: &Canary,
        resolved: &ResolvedCall,
        state: &State,
        now: Time,
    ) -> Self {
        let ResolvedCall { request, chain, .. } = resolved;
        let assignment = Self {
            canary: canary.clone(),
            on_canary: false,
            rollout: Rollout::load(canary, &request.keys, state, now),
            task: Self::task_digest(resolved),
            keys: Arc::clone(&request.keys),
            origin: chain.origin.clone(),
            quota: request.config.limits.state_per_origin,
        };
        let pinned = |id| state.get::<Pin>(assignment.key(id), now).map(|pin| pin.on_canary);
        // Only the variant that gave out a session or a conversation can continue it.
        let ownership = Ownership::new(request, chain, now);
        let handle_pins =
            request.call.handles.iter().map(|handle| ownership.key(handle)).map(|handle| {
                let is_owned = state.owner_of(handle, now).is_some();
                pinned(handle).or(is_owned.then_some(false))
            });
        let known = handle_pins.max().flatten().or(pinned(assignment.task));
        let percentile =
            (u128::from(assignment.digest(assignment.task)) % 1_000_000) as f64 / 10_000.0;
        let on_canary = match assignment.rollout.stage {
            Stage::Running => known.unwrap_or(percentile < canary.percent),
            Stage::Paused => known.unwrap_or(false),
            Stage::RolledBack => false,
        };
        Self { on_canary, ..assignment }
    }

    /// Pins the call's task, and the handles that it refers to, to this variant.
    pub(crate) fn pin_task_and_handles(
        &self,
        ownership: &Ownership,
        handles: &[Handle],
    ) -> Vec<Change> {
        let handles = handles.iter().filter_map(|handle| self.pin_handle(ownership.key(handle)));
        handles.chain([self.pin(self.task)]).collect()
    }

    /// Pins a handle if the call went to the canary. A handle without a pin belongs to the stable
    /// version, as do those from before there was a canary.
    pub(crate) fn pin_handle(&self, handle: Digest) -> Option<Change> {
        self.on_canary.then(|| self.pin(handle))
    }

    /// Redirects a request for `stable` to the canary if it is assigned there, and returns the
    /// endpoint that gets it.
    pub(crate) fn divert(&self, stable: &Arc<Endpoint>, outbound: &mut Outbound) -> Arc<Endpoint> {
        if !self.on_canary {
            return Arc::clone(stable);
        }
        let (from, to) = (&stable.url, &self.canary.endpoint.url);
        for url in std::iter::once(&mut outbound.url).chain(&mut outbound.fallback_urls) {
            let rest = url.strip_prefix(&from.origin).unwrap_or("");
            let (path, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
            *url = match from.strip_base_path(path) {
                Some("") => format!("{}{query}", to.to_full_url()),
                Some(below) => format!("{}{below}{query}", to.to_base_url()),
                None => format!("{}{rest}", to.origin),
            };
        }
        Arc::clone(&self.canary.endpoint)
    }

    fn pin(&self, id: Digest) -> Change {
        let (key, on_canary) = (self.key(id), self.on_canary);
        let pin = Change::edit(key, &self.origin, move |pin: &mut Option<Pin>, now| {
            *pin = Some(Pin { on_canary, until: now + PIN_IDLE_TTL });
        });
        pin.with_eviction(key, &self.origin, self.quota)
    }

    fn key(&self, id: Digest) -> Key {
        Namespace::Variant.key(self.digest(id))
    }

    fn digest(&self, id: Digest) -> Digest {
        self.keys.digest([&*self.canary.endpoint.agent, &self.rollout.url, &String::from(id)])
    }
}
