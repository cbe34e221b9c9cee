//! The decision core. It does no I/O: the caller passes in the time and a view of the state.
//!
//! A decision takes three steps, so that the slow one holds no lock. [`CallRequest::look_up_chain`]
//! finds the call's chain. [`ResolvedCall::evaluate`] runs every check that needs no state.
//! [`Evaluation::conclude`] checks and updates the state in one atomic step.

mod ambiguity;
mod approval;
mod classify;
mod conclude;
mod evaluate;
mod implied_reads;
mod narrow;
mod ownership;
mod pending;
mod provenance;
mod read_only;
mod record;
mod resolve;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod typing;

use std::sync::Arc;

pub use approval::Held;
pub use conclude::{Admitted, CallDecision};
pub use evaluate::Evaluation;
pub use ownership::Ownership;
pub use pending::Obligations;
pub use provenance::Tracer;
pub use resolve::{ChainLookup, ResolvedCall};

use crate::call::{Call, Caller};
use crate::catalog::Endpoint;
use crate::chain::headers::ChainHeaders;
use crate::fast_hash::FastMap;
use crate::id::{CallId, Name};
use crate::keys::Keys;
use crate::policy::Policy;
use crate::redact::Scrubber;

/// What a decision needs to know about the deployment. The default is for simulated calls.
#[derive(Clone, Default)]
pub struct Environment {
    /// Keeps the deployment's credentials out of records.
    pub scrubber: Scrubber,
    /// Each agent's URL or command line. An approval holds only while this stays the same.
    pub addresses: FastMap<Name, String>,
    /// Whether anyone could answer a request for approval.
    pub has_operators: bool,
    /// Whether calls come from a campaign or another test run, and so are not evidence of real use.
    pub is_test_run: bool,
}

/// One authenticated call for the core to decide, with the policy and keys to use.
pub struct CallRequest {
    pub policy: Arc<Policy>,
    pub environment: Arc<Environment>,
    pub keys: Arc<Keys>,
    pub id: CallId,
    pub caller: Caller,
    pub endpoint: Arc<Endpoint>,
    pub chain_headers: ChainHeaders,
    pub call: Call,
}

impl CallRequest {
    fn upstream_address(&self) -> &str {
        self.environment.addresses.get(&self.endpoint.agent).map_or("", String::as_str)
    }
}
