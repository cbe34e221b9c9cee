//! The decision core. It does no I/O: the caller passes in the time and a view of the state.
//!
//! A decision takes three steps, so that the slow one holds no lock. [`CallRequest::look_up_chain`]
//! finds the call's chain. [`ResolvedCall::evaluate`] runs every check that needs no state.
//! [`Evaluation::conclude`] checks and updates the state in one atomic step.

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

/// One authenticated call for the core to decide, with the configuration and keys to use.
pub(crate) struct Case {
    pub(crate) config: Arc<Config>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) id: CallId,
    pub(crate) caller: Caller,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) presented: Presented,
    pub(crate) call: Call,
}
