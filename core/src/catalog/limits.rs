//! `limits`: a bound on everything that a peer controls.

use std::time::Duration;

use crate::refusal::{Code, Refusal};
use crate::yaml::{Diagnostic, Node};

/// serde_json has its own nesting limit, so `json_depth` cannot usefully be higher.
const MAX_JSON_DEPTH: usize = 120;

/// The `limits` section. Sizes are in bytes.
#[derive(Debug, Clone)]
pub struct Limits {
    pub body_size: usize,
    /// The largest reply, or event of a stream, that the gateway reads whole.
    pub reply_size: usize,
    pub header_size: usize,
    pub json_depth: usize,
    /// The most JSON values in a request, or in a reply that the gateway has to read.
    pub json_values: usize,
    pub chain_depth: usize,
    pub chain_ttl: Duration,
    pub connections: usize,
    /// How long a caller has to send its headers, and again to send its body.
    pub request_timeout: Duration,
    /// How long a connection may stay idle between requests.
    pub idle_timeout: Duration,
    pub stream_idle: Duration,
    /// How long the single MCP endpoint waits for one server's handshake or list.
    pub list_timeout: Duration,
    /// How many tasks, other open calls, owned ids and canary assignments an origin may have, of each.
    pub state_per_origin: usize,
    /// How many entries a rule may keep for one origin.
    pub state_per_rule: usize,
    pub approvals_per_origin: usize,
    /// How long the gateway keeps waiting for the reply to a write after its caller has stopped
    /// waiting.
    pub late_reply: Duration,
    /// The total size of all request bodies in memory at one time.
    pub body_memory: usize,
    /// The same for replies, apart from small ones.
    pub reply_memory: usize,
    pub stdio_processes: usize,
    /// How much of one task's requests and replies is kept to tell where values came from.
    pub provenance_per_task: usize,
    pub provenance_per_origin: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_size: 4 << 20,
            // Replies carry images and documents more often than requests do.
            reply_size: 16 << 20,
            header_size: 64 << 10,
            json_depth: 64,
            json_values: 250_000,
            // Real chains have a handful of hops. This stops agents that call each other in a loop.
            chain_depth: 16,
            chain_ttl: Duration::from_secs(3600),
            connections: 4096,
            request_timeout: Duration::from_secs(30),
            // A load balancer must close first, or its next request races with us. Most wait 60 s,
            // and Google Cloud's 600 s.
            idle_timeout: Duration::from_secs(620),
            stream_idle: Duration::from_secs(300),
            list_timeout: Duration::from_secs(10),
            state_per_origin: 100_000,
            state_per_rule: 2_000_000,
            approvals_per_origin: 1000,
            late_reply: Duration::from_secs(300),
            body_memory: 256 << 20,
            reply_memory: 256 << 20,
            stdio_processes: 32,
            // About a million tokens, which is as much as a model can have read.
            provenance_per_task: 4 << 20,
            provenance_per_origin: 128 << 20,
        }
    }
}

impl Limits {
    /// Refuses `json` if it has too many values. `what` names it in the message.
    pub fn check_values(&self, json: &[u8], what: &str) -> Result<(), Refusal> {
        if crate::json::has_more_values_than(json, self.json_values) {
            let cause =
                format!("the {what} has more than the limit of {} values", self.json_values);
            return Err(Refusal::new(Code::TooLarge, cause));
        }
        Ok(())
    }

    pub fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&[
            "body_size",
            "reply_size",
            "header_size",
            "json_depth",
            "json_values",
            "chain_depth",
            "chain_ttl",
            "connections",
            "request_timeout",
            "idle_timeout",
            "stream_idle",
            "list_timeout",
            "state_per_origin",
            "state_per_rule",
            "reply_memory",
            "approvals_per_origin",
            "late_reply",
            "body_memory",
            "stdio_processes",
            "provenance_per_task",
            "provenance_per_origin",
        ])?;
        let size = |key, default| Ok(fields.read(key, Node::size)?.unwrap_or(default));
        let count = |key, default| Ok(fields.read(key, Node::positive)?.unwrap_or(default));
        let time = |key, default| Ok(fields.read(key, Node::duration)?.unwrap_or(default));
        let default = Self::default();
        let limits = Self {
            body_size: size("body_size", default.body_size)?,
            reply_size: size("reply_size", default.reply_size)?,
            header_size: size("header_size", default.header_size)?,
            json_depth: count("json_depth", default.json_depth)?,
            json_values: count("json_values", default.json_values)?,
            chain_depth: count("chain_depth", default.chain_depth)?,
            chain_ttl: time("chain_ttl", default.chain_ttl)?,
            connections: count("connections", default.connections)?,
            request_timeout: time("request_timeout", default.request_timeout)?,
            idle_timeout: time("idle_timeout", default.idle_timeout)?,
            stream_idle: time("stream_idle", default.stream_idle)?,
            list_timeout: time("list_timeout", default.list_timeout)?,
            state_per_origin: count("state_per_origin", default.state_per_origin)?,
            state_per_rule: count(
                "state_per_rule",
                count("state_per_origin", default.state_per_rule)?,
            )?,
            reply_memory: size("reply_memory", default.reply_memory)?,
            approvals_per_origin: count("approvals_per_origin", default.approvals_per_origin)?,
            late_reply: time("late_reply", default.late_reply)?,
            body_memory: size("body_memory", default.body_memory)?,
            stdio_processes: count("stdio_processes", default.stdio_processes)?,
            provenance_per_task: size("provenance_per_task", default.provenance_per_task)?,
            provenance_per_origin: size("provenance_per_origin", default.provenance_per_origin)?,
        };
        if limits.json_depth > MAX_JSON_DEPTH {
            let message = format!("`json_depth` can be at most {MAX_JSON_DEPTH}");
            return Err(fields.require("json_depth")?.diagnostic(message));
        }
        Ok(limits)
    }
}
