//! The delegation chain: everyone who led to a call, and what each of them may lead to.

pub(crate) mod headers;
pub(crate) mod token;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Name, Selection};
use crate::id::{CallId, Time};
use crate::identity::User;
use crate::json::Object;
use crate::state::Key;

/// What a call inherits from the calls before it.
///
/// INVARIANT (authority only narrows): a chain changes only through [`Chain::extended`], which
/// adds a hop, and a capability must pass every hop.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chain {
    pub(crate) origin: Name,
    pub(crate) user: User,
    pub(crate) task: Name,
    pub(crate) read_only: bool,
    pub(crate) deadline: Time,
    hops: Arc<[Arc<Hop>]>,
}

/// An earlier call of a chain.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hop {
    pub(crate) caller: Name,
    /// The `onward` of each grant that admitted the call.
    pub(crate) onward: Vec<Selection>,
    /// The version of the policy that admitted the hop. The other fields let the hop be evaluated
    /// against a later policy too.
    pub(crate) version: String,
    /// That policy, unless the hop was made on another replica and this one has yet to fetch it.
    #[serde(skip)]
    pub(crate) config: OnceLock<Arc<Config>>,
    pub(crate) capability: Name,
    pub(crate) args: Object,
    pub(crate) args_are_whole: bool,
}

impl Chain {
    pub(crate) fn start(origin: Name, user: User, task: Name, deadline: Time) -> Self {
        Self { origin, user, task, read_only: false, deadline, hops: Arc::default() }
    }

    pub(crate) fn extended(&self, hop: Hop) -> Self {
        Self { hops: self.hops.iter().cloned().chain([Arc::new(hop)]).collect(), ..self.clone() }
    }

    /// The earlier callers, origin first.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &Name> {
        self.hops.iter().map(|hop| &hop.caller)
    }

    /// The position of the next call: 1 for the origin's own.
    pub(crate) fn depth(&self) -> usize {
        self.hops.len() + 1
    }

    pub(crate) fn hops(&self) -> impl Iterator<Item = &Hop> {
        self.hops.iter().map(|hop| &**hop)
    }

    /// Links each hop of a chain that was read from a store to the policy that admitted it.
    pub(crate) fn link_policies(&self, known: &[Arc<Config>]) {
        for hop in self.hops() {
            // State of format 1 may name a policy by the digest of its files.
            let is_hop_policy = |config: &&Arc<Config>| {
                [&config.version, &config.files_digest].contains(&&hop.version)
            };
            if let Some(config) = known.iter().find(is_hop_policy) {
                hop.config.get_or_init(|| Arc::clone(config));
            }
        }
    }

    /// The chain as it was when the hop at `position` was made.
    pub(crate) fn before_hop(&self, position: usize) -> Self {
        Self { hops: self.hops.iter().take(position).cloned().collect(), ..self.clone() }
    }
}

/// A call that is being served. Its token is valid for as long as this record exists.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenCall {
    pub(crate) id: CallId,
    pub(crate) callee: Name,
    /// Includes the call's own hop.
    pub(crate) chain: Chain,
    pub(crate) linger: Duration,
    /// The keys of the rule state in which the call holds a slot until its task stops.
    pub(crate) holds: Vec<Key>,
    /// The breakers that count how its task ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) breakers: Vec<crate::rules::BreakerTicket>,
    /// The rules for which a person approved it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) approved_under: Vec<Name>,
}
