//! The `reachgate` binary against real sockets. A refusal is proved by what the upstream received.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a test fails by panicking, in its helpers too"
)]

mod a2a;
mod arguments;
mod audit;
mod chain;
#[cfg(feature = "fuzzer")]
mod demo;
mod examples;
#[cfg(feature = "fuzzer")]
mod fuzz;
mod http_routes;
mod mcp;
mod observe;
mod rules;
mod support;
mod upstream_failures;
