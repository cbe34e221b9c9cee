//! The `reachgate` binary against real sockets. A refusal is proved by what the upstream received.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a test fails by panicking, in its helpers too"
)]

mod a2a;
mod a2a_cards;
mod a2a_dialects;
mod a2a_errors;
mod accounts;
mod approvals;
mod arguments;
mod audit;
mod audit_files;
mod blocks;
mod canaries;
mod candidate;
mod capacity;
mod chain;
mod connections;
mod constraints;
mod contexts;
mod crashes;
#[cfg(feature = "fuzzer")]
mod demo;
mod examples;
mod failover;
mod formats;
#[cfg(target_os = "linux")]
mod full_disk;
#[cfg(feature = "fuzzer")]
mod fuzz;
mod hosted;
mod http_arguments;
mod http_routes;
mod identity;
mod issuers;
mod limits;
mod mcp;
mod mcp_asks;
mod mcp_endpoint;
mod mcp_resources;
mod mcp_results;
mod mcp_sessions;
mod mcp_topics;
mod neighbours;
mod observe;
mod operation;
mod paths;
mod policy;
mod policy_versions;
#[cfg(feature = "fuzzer")]
mod probe;
mod provenance;
mod replicas;
mod replies;
mod restarts;
mod rule_kinds;
mod rules;
#[cfg(target_os = "linux")]
mod sandbox;
mod secrets;
mod state_loss;
mod support;
mod telemetry;
mod tls;
mod upstream_failures;
