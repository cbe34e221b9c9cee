//! The reachgate proxy: it carries a delegation chain from hop to hop, and lets authority only
//! narrow along it.
//!
//! This library serves the `reachgate` binary and its fuzzer. docs/architecture.md maps it.

mod admin;
#[doc(hidden)]
pub mod analysis;
mod approval;
pub mod audit;
mod block;
mod call;
mod chain;
mod config;
mod decide;
mod fast_hash;
mod forward;
mod gateway;
mod header;
mod id;
mod identity;
mod json;
mod keys;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod parser_checks;
mod path_prefix;
mod pipeline;
mod policy;
#[doc(hidden)]
pub mod probes;
mod protocol;
mod refusal;
mod rollout;
mod rules;
mod sandbox;
mod server;
mod sessions;
#[doc(hidden)]
pub mod simulate;
mod state;
mod state_loss;
mod store;
mod telemetry;
#[doc(hidden)]
pub mod text;
mod tool_schemas;
mod unauthenticated;
#[doc(hidden)]
pub mod yaml;

#[doc(hidden)]
pub use admin::{AdminClient, AdminError};
#[doc(hidden)]
pub use config::selects;
pub use config::{Assertion, Capability, Config, Effect, EntryPoint, Protocol};
pub use forward::{Body, Dispatch, Network, ResponseFuture, SendError, Upstream};
pub use gateway::{Event, Gateway};
pub use protocol::UpstreamFault;
pub use refusal::Code;
pub use server::{bind, serve, serve_admin};
pub use state_loss::{accept_loss, unaccepted_loss};
pub use tool_schemas::ToolSchemas;
pub use yaml::Diagnostic;
