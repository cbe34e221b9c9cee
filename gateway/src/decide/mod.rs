//! The deciding core. It does no I/O, and is given its clock and a view of the state.
//!
//! A decision takes three steps, so that the slow one holds no lock:
//! [`Case::lineage`] finds the call's chain, [`Traced::review`] applies everything that needs no
//! memory, and [`Review::conclude`] checks and counts against the state as one atomic step.

mod access;
mod ambiguity;
mod ask;
mod classify;
mod conclude;
mod narrow;
mod ownership;
mod read_only;
mod record;
mod review;
mod tally;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod topics;
mod trace;
mod typing;

use std::sync::Arc;

pub(crate) use ask::Held;
pub(crate) use conclude::{Admitted, Verdict};
pub(crate) use ownership::Ownership;
pub(crate) use review::Review;
pub(crate) use tally::Duties;
pub(crate) use trace::{Lineage, Traced};

use crate::call::Call;
use crate::chain::carrier::Presented;
use crate::config::{Config, Endpoint};
use crate::id::CallId;
use crate::identity::Caller;
use crate::keys::Keys;

/// One call, put to the core.
pub(crate) struct Case {
    pub(crate) config: Arc<Config>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) id: CallId,
    pub(crate) caller: Caller,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) presented: Presented,
    pub(crate) call: Call,
}
