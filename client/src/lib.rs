//! The clients that reachgate uses to call other programs: HTTP, MCP, A2A and its own admin API.

pub mod a2a;
pub mod admin;
pub mod connection;
pub mod error;
pub mod mcp;
pub mod messages;
pub mod pool;
pub mod proxy;
pub mod redirect;
pub mod service;
pub mod tls;
