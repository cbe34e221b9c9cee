//! The policy's part of an agent that is called: its protocol and its capabilities.

use std::sync::Arc;

use serde_json::Value;

use super::methods::MethodIndex;
use super::{Capability, capability};
use crate::catalog::Method;
use crate::id::Name;
use crate::pin::Definition;
use crate::yaml::{Diagnostic, Fields, Key, Node, reject_keys};

/// The placeholder in a header's value that is replaced with the end user's name.
pub const SUBJECT_PLACEHOLDER: &str = "{{subject}}";

pub(super) const KEYS: &[&[&str]] =
    &[COMMON_KEYS, URL_KEYS, PROGRAM_KEYS, A2A_KEYS, MCP_KEYS, HTTP_KEYS];
const COMMON_KEYS: &[&str] = &["protocol", "runs_in", "timeout", "capabilities", "allow_discovery"];
const URL_KEYS: &[&str] =
    &["url", "headers", "pass_headers", "tls", "http2", "canary", "token_exchange"];
const PROGRAM_KEYS: &[&str] = &["command", "env", "sandbox", "cwd"];
const A2A_KEYS: &[&str] = &["interfaces", "tenant", "allow_webhooks", "allow_file_urls"];
const HTTP_KEYS: &[&str] = &["encoded_slashes", "allow_redirects"];
const MCP_KEYS: &[&str] = &["allow_asks", "command"];

/// The keys that say where the agent is and how to connect to it. The gateway reads their values.
pub(crate) const UPSTREAM_KEYS: &[&str] = &[
    "url",
    "headers",
    "pass_headers",
    "tls",
    "http2",
    "canary",
    "timeout",
    "command",
    "env",
    "sandbox",
    "cwd",
    "token_exchange",
    "interfaces",
    "tenant",
    "allow_webhooks",
    "allow_file_urls",
    "allow_redirects",
];

/// The protocol that an agent is called with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    A2a,
    Mcp,
    JsonRpc,
    Http,
    /// The agent runs in its caller's process, which asks for each decision.
    Hosted,
}

impl Protocol {
    /// Whether such an agent has the capability `message` unless it declares others.
    pub fn takes_messages(self) -> bool {
        matches!(self, Self::A2a | Self::Hosted)
    }
}

/// An agent in its role as a callee.
pub struct Endpoint {
    pub agent: Name,
    pub protocol: Protocol,
    /// The agent in whose process a hosted agent runs.
    pub host: Option<Name>,
    pub capabilities: Vec<Arc<Capability>>,
    pub methods: MethodIndex,
    /// Whether the agent also calls, and so has a use for a chain token.
    pub calls_onward: bool,
    /// Whether the agent is sent the end user's name in a header.
    pub requires_subject: bool,
    /// The kinds of request that an MCP server may send to its caller during a call.
    pub allowed_server_requests: Vec<&'static str>,
    /// Callers that may connect and read the agent's card or lists without a grant on it.
    pub discovery_callers: Vec<String>,
    /// Whether the agent's server treats `%2F` as part of a path segment, not as a separator.
    pub keeps_encoded_slashes: bool,
}

impl Endpoint {
    /// The pins of the capabilities that name this tool.
    pub fn pins_of(&self, tool: &str) -> impl Iterator<Item = &str> + use<'_> {
        let named: Vec<_> = self
            .methods
            .lookup(&Method::Named(tool.to_owned()))
            .filter_map(|it| it.pin.as_deref())
            .collect();
        named.into_iter()
    }

    /// Whether an item of `tools/list` is no longer what was reviewed.
    pub fn has_changed(&self, tool: &Value) -> bool {
        let name = tool.get("name").and_then(Value::as_str).unwrap_or("");
        self.pins_of(name).any(|pin| pin != Definition::of(tool).pin())
    }

    pub(super) fn read(key: &Key, fields: Fields<'_>) -> Result<Self, Diagnostic> {
        let protocol = read_protocol(key, fields)?;
        if fields.get("command").is_some() {
            reject_keys(fields, URL_KEYS, "with `url`, not with `command`")?;
        } else {
            reject_keys(fields, PROGRAM_KEYS, "with `command`")?;
        }
        let host = fields.read("runs_in", Node::text)?.map(Name::from);
        let calls_onward = host.is_some() || fields.get("auth").is_some();
        let callee = capability::Callee { name: &key.name, protocol, calls_onward };
        let capabilities = capability::read_all(&callee, fields.get("capabilities"))?;
        let request_kinds = ["sampling", "elicitation", "roots"].map(|word| (word, word));
        let headers = fields.get("headers").map(Node::to_json).unwrap_or_default();
        Ok(Self {
            agent: key.name.as_str().into(),
            protocol,
            host,
            methods: MethodIndex::new(&capabilities),
            capabilities,
            calls_onward,
            requires_subject: headers.to_string().contains(SUBJECT_PLACEHOLDER),
            allowed_server_requests: fields
                .read_each("allow_asks", |node| node.choice("kind of request", &request_kinds))?,
            discovery_callers: fields.texts("allow_discovery")?,
            keeps_encoded_slashes: fields.read("encoded_slashes", Node::boolean)?.unwrap_or(false),
        })
    }

    /// A hosted agent that the file does not declare, for observe mode.
    pub fn undeclared(agent: &str, host: &Name) -> Self {
        let protocol = Protocol::Hosted;
        let capabilities =
            capability::implicit(&capability::Callee { name: agent, protocol, calls_onward: true });
        Self {
            agent: agent.into(),
            protocol,
            host: Some(host.clone()),
            methods: MethodIndex::new(&capabilities),
            capabilities,
            calls_onward: true,
            requires_subject: false,
            allowed_server_requests: Vec::new(),
            discovery_callers: Vec::new(),
            keeps_encoded_slashes: false,
        }
    }

    /// `address` for use in logs and messages. It is hidden if any of the agent's address templates
    /// has a redacted variable, because the address could contain that value.
    pub(crate) fn redact_address<'a>(&self, address: &'a str) -> &'a str {
        let redacts_a_variable = |capability: &Arc<Capability>| {
            capability.method.variables().iter().any(|v| capability.redact.iter().any(|r| r == v))
        };
        if self.capabilities.iter().any(redacts_a_variable) { "[redacted]" } else { address }
    }

    /// The agent's path on the gateway, `/{agent}`, percent-encoded.
    pub fn public_path(&self) -> String {
        format!(
            "/{}",
            percent_encoding::utf8_percent_encode(&self.agent, percent_encoding::CONTROLS)
        )
    }
}

fn read_protocol(key: &Key, fields: Fields<'_>) -> Result<Protocol, Diagnostic> {
    if fields.get("runs_in").is_some() {
        return Ok(Protocol::Hosted);
    }
    let protocols = [
        ("a2a", Protocol::A2a),
        ("mcp", Protocol::Mcp),
        ("jsonrpc", Protocol::JsonRpc),
        ("http", Protocol::Http),
    ];
    let stated = fields.read("protocol", |node| node.choice("protocol", &protocols))?;
    let protocol = stated.or(fields.get("command").map(|_| Protocol::Mcp)).ok_or_else(|| {
        key.location
            .diagnostic(format!("`{}` has a `url` but no `protocol`", key.name))
            .help("add `protocol:` with one of `a2a`, `mcp`, `jsonrpc` and `http`")
    })?;
    if protocol != Protocol::A2a {
        reject_keys(fields, A2A_KEYS, "with `protocol: a2a`")?;
    }
    if protocol != Protocol::Mcp {
        reject_keys(fields, MCP_KEYS, "with `protocol: mcp`")?;
    }
    if protocol != Protocol::Http {
        reject_keys(fields, HTTP_KEYS, "with `protocol: http`")?;
    }
    Ok(protocol)
}
