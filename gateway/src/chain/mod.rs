//! The delegation chain: everyone who led to a call, and what each of them may lead to.

pub(crate) mod carrier;
pub(crate) mod token;

use std::sync::Arc;
use std::time::Duration;

use crate::config::{Name, Selection};
use crate::id::{CallId, Time};

/// What a call inherits from the calls before it.
///
/// INVARIANT (authority only narrows): a chain changes only through [`Chain::extended`], which
/// adds a hop, and a capability must pass every hop.
#[derive(Debug, Clone)]
pub(crate) struct Chain {
    pub(crate) origin: Name,
    pub(crate) subject: Option<Name>,
    pub(crate) task: Name,
    pub(crate) read_only: bool,
    pub(crate) deadline: Time,
    hops: Vec<Arc<Hop>>,
}

/// An earlier call of a chain.
#[derive(Debug)]
pub(crate) struct Hop {
    pub(crate) caller: Name,
    /// The `onward` of each grant that admitted the call.
    pub(crate) onward: Vec<Selection>,
}

impl Chain {
    pub(crate) fn start(origin: Name, subject: Option<Name>, task: Name, deadline: Time) -> Self {
        Self { origin, subject, task, read_only: false, deadline, hops: Vec::new() }
    }

    pub(crate) fn extended(&self, hop: Hop) -> Self {
        let mut chain = self.clone();
        chain.hops.push(Arc::new(hop));
        chain
    }

    /// The earlier callers, origin first.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &Name> {
        self.hops.iter().map(|hop| &hop.caller)
    }

    /// The position of the next call: 1 for the origin's own.
    pub(crate) fn depth(&self) -> usize {
        self.hops.len() + 1
    }

    /// The first hop that may not lead to `capability`.
    pub(crate) fn barrier(&self, capability: &str) -> Option<&Hop> {
        let bars = |hop: &&Arc<Hop>| !hop.onward.iter().any(|onward| onward.contains(capability));
        self.hops.iter().find(bars).map(|hop| &**hop)
    }
}

/// A call that is being served. Its token is good for as long as this record is.
#[derive(Debug)]
pub(crate) struct OpenCall {
    pub(crate) id: CallId,
    pub(crate) callee: Name,
    /// Includes the call's own hop.
    pub(crate) chain: Chain,
    pub(crate) linger: Duration,
}
