//! The delegation chain: everyone who led to a call, and what each of them may lead to.

pub mod headers;
pub mod token;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::call::User;
use crate::catalog::Selection;
use crate::id::{Name, Time};
use crate::json::Object;

/// What a call inherits from the calls before it.
///
/// INVARIANT (authority only narrows): a chain changes only through [`Chain::extended`], which
/// adds a hop, and a capability must pass every hop.
#[derive(Clone, Serialize, Deserialize)]
pub struct Chain {
    pub origin: Name,
    pub user: User,
    pub task: Name,
    pub read_only: bool,
    pub deadline: Time,
    hops: Arc<[Arc<Hop>]>,
}

/// An earlier call of a chain.
#[derive(Serialize, Deserialize)]
pub struct Hop {
    pub caller: Name,
    /// The `onward` of each grant that admitted the call.
    pub onward: Vec<Selection>,
    /// The version of the policy that admitted the hop. The other fields let the hop be evaluated
    /// against a later policy too.
    pub version: String,
    pub capability: Name,
    pub args: Object,
    pub args_are_whole: bool,
}

impl Chain {
    pub fn start(origin: Name, user: User, task: Name, deadline: Time) -> Self {
        Self { origin, user, task, read_only: false, deadline, hops: Arc::default() }
    }

    pub fn extended(&self, hop: Hop) -> Self {
        Self { hops: self.hops.iter().cloned().chain([Arc::new(hop)]).collect(), ..self.clone() }
    }

    /// The earlier callers, origin first.
    pub fn callers(&self) -> impl Iterator<Item = &Name> {
        self.hops.iter().map(|hop| &hop.caller)
    }

    /// The position of the next call: 1 for the origin's own.
    pub fn depth(&self) -> usize {
        self.hops.len() + 1
    }

    pub fn hops(&self) -> impl Iterator<Item = &Hop> {
        self.hops.iter().map(|hop| &**hop)
    }

    /// The chain as it was when the hop at `position` was made.
    pub(crate) fn before_hop(&self, position: usize) -> Self {
        Self { hops: self.hops.iter().take(position).cloned().collect(), ..self.clone() }
    }
}
