//! The reachgate proxy: it carries a delegation chain from hop to hop, and lets authority only
//! narrow along it.
//!
//! To follow a call, start at `proxy::handle`. docs/architecture.md says how the modules fit together.

mod admin;
pub mod body;
mod capacity;
pub mod engine;
pub mod gateway;
mod identity;
mod observers;
#[cfg(any(test, fuzzing))]
pub mod parser_checks;
pub mod probe_history;
pub mod proxy;
pub mod redis_servers;
mod replica_logs;
mod sandbox;
pub mod server;
mod sessions;
pub mod settings;
mod shares;
mod store;
mod tls;
mod tool_listings;
pub mod upstream;
