//! The decision core. It does no I/O: the caller passes in the time and a view of the state.
//!
//! A decision takes three steps, so that the slow one holds no lock. [`CallRequest::look_up_chain`]
//! finds the call's chain. [`ResolvedCall::evaluate`] runs every check that needs no state.
//! [`Evaluation::conclude`] checks and updates the state in one atomic step.

mod access;
mod ambiguity;
mod approval;
mod classify;
mod conclude;
mod evaluate;
mod implied_reads;
mod narrow;
mod ownership;
mod pending;
mod read_only;
mod record;
mod resolve;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod typing;

use std::sync::Arc;

pub(crate) use approval::Held;
pub(crate) use conclude::{Admitted, CallDecision};
pub(crate) use evaluate::Evaluation;
pub(crate) use ownership::Ownership;
pub(crate) use pending::Obligations;
pub(crate) use resolve::{ChainLookup, ResolvedCall};

use crate::call::Call;
use crate::chain::headers::ChainHeaders;
use crate::config::{Config, Endpoint};
use crate::id::CallId;
use crate::identity::Caller;
use crate::keys::Keys;

/// One authenticated call for the core to decide, with the configuration and keys to use.
pub(crate) struct CallRequest {
    pub(crate) config: Arc<Config>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) id: CallId,
    pub(crate) caller: Caller,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) chain_headers: ChainHeaders,
    pub(crate) call: Call,
}
