//! The settings of an agent that is called: its address, protocol, headers and capabilities.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::methods::MethodIndex;
use super::{Canary, Capability, Files, FixedQuery, Name, Program, Url, capability, tls};
use crate::yaml::{Diagnostic, Fields, Key, Node};

/// Long enough for an agent that waits on a model.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The placeholder in a header's value that is replaced with the end user's name.
pub(crate) const SUBJECT_PLACEHOLDER: &str = "{{subject}}";

pub(super) const KEYS: &[&[&str]] =
    &[COMMON_KEYS, URL_KEYS, PROGRAM_KEYS, A2A_KEYS, MCP_KEYS, HTTP_KEYS];
const COMMON_KEYS: &[&str] = &["protocol", "timeout", "capabilities", "allow_discovery"];
const URL_KEYS: &[&str] = &["url", "headers", "pass_headers", "tls", "http2", "canary"];
const PROGRAM_KEYS: &[&str] = &["command", "env", "sandbox"];
const A2A_KEYS: &[&str] = &["interfaces", "tenant", "allow_webhooks", "allow_file_urls"];
const HTTP_KEYS: &[&str] = &["encoded_slashes", "allow_redirects"];
const MCP_KEYS: &[&str] = &["allow_asks", "command"];

/// The protocol that an agent is called with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    A2a,
    Mcp,
    JsonRpc,
    Http,
}

/// How the gateway calls one agent.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) agent: Name,
    /// The agent's address, or a placeholder if the agent is a program.
    pub(crate) url: Url,
    pub(crate) query: Option<FixedQuery>,
    pub(crate) transport: UpstreamTransport,
    pub(crate) protocol: Protocol,
    pub(crate) timeout: Duration,
    pub(crate) headers: HeaderMap,
    /// Headers with [`SUBJECT`] in their value.
    pub(crate) subject_headers: Vec<(HeaderName, String)>,
    pub(crate) pass_headers: Vec<HeaderName>,
    pub(crate) capabilities: Vec<Arc<Capability>>,
    pub(crate) methods: MethodIndex,
    /// Whether the agent also calls, and so has a use for a chain token.
    pub(crate) calls_onward: bool,
    /// Paths below `url` at which the agent speaks its protocol too.
    pub(crate) interfaces: Vec<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) webhooks: Vec<Url>,
    pub(crate) file_urls: Vec<Url>,
    /// The kinds of request that an MCP server may send to its caller during a call.
    pub(crate) allowed_server_requests: Vec<&'static str>,
    /// Callers that may connect and read the agent's card or lists without a grant on it.
    pub(crate) discovery_callers: Vec<String>,
    /// Whether the agent's server treats `%2F` as part of a path segment, not as a separator.
    pub(crate) keeps_encoded_slashes: bool,
    /// Addresses outside the agent to which it may redirect its callers.
    pub(crate) redirects: Vec<Url>,
    pub(crate) canary: Option<Canary>,
}

/// How the gateway connects to an agent.
#[derive(Clone)]
pub(crate) enum UpstreamTransport {
    Http { tls: Option<Arc<rustls::ClientConfig>>, http2_only: bool },
    Program(Arc<Program>),
}

impl UpstreamTransport {
    /// Whether connections or processes made for one can serve the other.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Http { tls, http2_only },
                Self::Http { tls: other_tls, http2_only: other_http2_only },
            ) => {
                tls.as_ref().map(Arc::as_ptr) == other_tls.as_ref().map(Arc::as_ptr)
                    && http2_only == other_http2_only
            }
            (Self::Program(one), Self::Program(other)) => one == other,
            _ => false,
        }
    }
}

impl Endpoint {
    pub(super) fn read(
        key: &Key,
        fields: Fields<'_>,
        files: &Files<'_>,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let protocol = read_protocol(key, fields)?;
        let (url, query, transport) = if fields.get("command").is_some() {
            reject_keys(fields, URL_KEYS, "with `url`, not with `command`")?;
            let placeholder = Url { origin: "http://stdio".to_owned(), path: "/".to_owned() };
            (
                placeholder,
                None,
                UpstreamTransport::Program(Arc::new(Program::read(fields, files.folder, secrets)?)),
            )
        } else {
            reject_keys(fields, PROGRAM_KEYS, "with `command`")?;
            let tls = fields.read("tls", |node| tls::read_client(node, files))?;
            let (url, query) = Url::read_with_query(fields.require("url")?, secrets)?;
            if !url.origin.starts_with("https:") {
                reject_keys(fields, &["tls"], "with an https `url`")?;
            }
            (
                url,
                query,
                UpstreamTransport::Http {
                    tls,
                    http2_only: fields.read("http2", Node::boolean)?.unwrap_or(false),
                },
            )
        };
        let request_kinds = ["sampling", "elicitation", "roots"].map(|word| (word, word));
        let calls_onward = fields.get("auth").is_some();
        let callee = capability::Callee { name: &key.name, protocol, calls_onward };
        let mut endpoint = Self {
            agent: key.name.as_str().into(),
            url,
            query,
            transport,
            protocol,
            timeout: fields.read("timeout", Node::duration)?.unwrap_or(DEFAULT_TIMEOUT),
            headers: HeaderMap::new(),
            subject_headers: Vec::new(),
            pass_headers: fields.read_each("pass_headers", read_passed_header)?,
            capabilities: capability::read_all(&callee, fields.get("capabilities"))?,
            methods: MethodIndex::default(),
            calls_onward,
            interfaces: fields.read_each("interfaces", read_interface)?,
            tenant: fields.read("tenant", Node::scalar_text)?,
            webhooks: fields.read_each("allow_webhooks", Url::read)?,
            file_urls: fields.read_each("allow_file_urls", Url::read)?,
            allowed_server_requests: fields
                .read_each("allow_asks", |node| node.choice("kind of request", &request_kinds))?,
            discovery_callers: fields.texts("allow_discovery")?,
            keeps_encoded_slashes: fields.read("encoded_slashes", Node::boolean)?.unwrap_or(false),
            redirects: fields.read_each("allow_redirects", Url::read)?,
            canary: None,
        };
        endpoint.methods = MethodIndex::new(&endpoint.capabilities);
        fields
            .read("headers", |node| endpoint.read_headers(node, secrets))
            .map_err(Diagnostic::without_excerpt)?;
        endpoint.canary = fields.read("canary", |node| Canary::read(node, &endpoint, secrets))?;
        Ok(endpoint)
    }

    fn read_headers(&mut self, node: &Node, secrets: &mut Vec<String>) -> Result<(), Diagnostic> {
        for (key, node) in node.entries()? {
            let (name, value, text) = read_header(key, node, secrets)?;
            if text.replace(SUBJECT_PLACEHOLDER, "").contains("{{") {
                return Err(node.diagnostic(format!(
                    "only {SUBJECT_PLACEHOLDER} can be filled into `{name}`"
                )));
            }
            // A caller must never be able to supply a header that the operator sets.
            self.pass_headers.retain(|passed| *passed != name);
            if text.contains(SUBJECT_PLACEHOLDER) {
                self.subject_headers.push((name, text));
            } else {
                self.headers.insert(name, value);
            }
        }
        Ok(())
    }

    /// `address` for use in logs and messages. It is hidden if any of the agent's address templates
    /// has a redacted variable, because the address could contain that value.
    pub(crate) fn redact_address<'a>(&self, address: &'a str) -> &'a str {
        let redacts_a_variable = |capability: &Arc<Capability>| {
            capability.method.variables().iter().any(|v| capability.redact.iter().any(|r| r == v))
        };
        if self.capabilities.iter().any(redacts_a_variable) { "[redacted]" } else { address }
    }

    /// Removes the secret fields of the configured query from `reply`. Servers repeat a request's
    /// URL in links and error pages.
    pub(crate) fn redact_fixed_query(&self, reply: Bytes) -> Bytes {
        match self.query.as_ref().and_then(|query| query.secret_fields.as_ref()) {
            Some(fields) if fields.is_match(&reply) => {
                fields.replace_all(&reply, b"hidden").into_owned().into()
            }
            _ => reply,
        }
    }

    /// Where the agent's calls go: a URL or a command line.
    pub(crate) fn address(&self) -> String {
        match &self.transport {
            UpstreamTransport::Http { .. } => self.url.to_full_url(),
            UpstreamTransport::Program(program) => {
                format!("{} {}", program.path.display(), program.arguments.join(" "))
            }
        }
    }

    /// The agent's path on the gateway, `/{agent}`, percent-encoded.
    pub(crate) fn public_path(&self) -> String {
        format!(
            "/{}",
            percent_encoding::utf8_percent_encode(&self.agent, percent_encoding::CONTROLS)
        )
    }
}

/// Reads `headers` for a service that is not an agent.
pub(super) fn read_fixed_headers(
    node: &Node,
    secrets: &mut Vec<String>,
) -> Result<HeaderMap, Diagnostic> {
    let read = |(key, node): &(Key, Node)| {
        read_header(key, node, secrets).map(|(name, value, _)| (name, value))
    };
    let headers = node.entries().and_then(|entries| entries.iter().map(read).collect());
    headers.map_err(Diagnostic::without_excerpt)
}

fn read_header(
    key: &Key,
    node: &Node,
    secrets: &mut Vec<String>,
) -> Result<(HeaderName, HeaderValue, String), Diagnostic> {
    let name = parse_header_name(&key.name).map_err(|message| key.location.diagnostic(message))?;
    let text = node.scalar_text()?.trim().replace("{{ subject }}", SUBJECT_PLACEHOLDER);
    let mut value = HeaderValue::from_str(&text)
        .map_err(|_| node.diagnostic(format!("the value of `{name}` is not one line of text")))?;
    value.set_sensitive(true);
    // In `Bearer abc`, the secret is the last word.
    secrets.extend(
        text.split(SUBJECT_PLACEHOLDER)
            .filter_map(|part| Some(part.rsplit(' ').next()?.to_owned())),
    );
    Ok((name, value, text))
}

fn read_protocol(key: &Key, fields: Fields<'_>) -> Result<Protocol, Diagnostic> {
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

/// Fails if any of `keys` is present. `requirement` completes the message "`key` goes only ...".
fn reject_keys(fields: Fields<'_>, keys: &[&str], requirement: &str) -> Result<(), Diagnostic> {
    match keys.iter().find_map(|key| Some((key, fields.get(key)?))) {
        Some((key, node)) => {
            Err(node.diagnostic(format!("`{key}` goes only {requirement}")).without_excerpt())
        }
        None => Ok(()),
    }
}

fn read_interface(node: &Node) -> Result<String, Diagnostic> {
    match node.text()? {
        path if path.starts_with('/') && crate::protocol::url::parse_segments(path).is_ok() => {
            Ok(path.to_owned())
        }
        _ => Err(node
            .diagnostic("this is not a path")
            .help("write what follows `url`, such as `/a2a/rest`")),
    }
}

fn read_passed_header(node: &Node) -> Result<HeaderName, Diagnostic> {
    match parse_header_name(node.text()?).map_err(|message| node.diagnostic(message))? {
        http::header::AUTHORIZATION => Err(node
            .diagnostic("a caller's credential is never passed on")
            .help("give the upstream a credential of its own in `headers`")),
        name => Ok(name),
    }
}

fn parse_header_name(text: &str) -> Result<HeaderName, String> {
    const FRAMING: &[&str] = &[
        "connection",
        "content-encoding",
        "content-length",
        "content-type",
        "accept-encoding",
        "expect",
        "host",
        "keep-alive",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    let name = HeaderName::try_from(text).map_err(|_| "this is not the name of a header")?;
    if name.as_str().starts_with("reach-") || FRAMING.contains(&name.as_str()) {
        return Err(format!("the gateway sets or removes `{text}` itself"));
    }
    Ok(name)
}
