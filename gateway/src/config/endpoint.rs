//! The settings of an agent that is called: its address, protocol, headers and capabilities.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::methods::Methods;
use super::{Canary, Capability, Files, FixedQuery, Name, Program, Url, capability, tls};
use crate::yaml::{Fields, Key, Node, Problem};

/// Long enough for an agent that waits on a model.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The placeholder in a header's value that is replaced with the end user's name.
pub(crate) const SUBJECT: &str = "{{subject}}";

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
    pub(crate) link: Link,
    pub(crate) protocol: Protocol,
    pub(crate) timeout: Duration,
    pub(crate) headers: HeaderMap,
    /// Headers with [`SUBJECT`] in their value.
    pub(crate) subject_headers: Vec<(HeaderName, String)>,
    pub(crate) pass_headers: Vec<HeaderName>,
    pub(crate) capabilities: Vec<Arc<Capability>>,
    pub(crate) methods: Methods,
    /// Whether the agent also calls, and so has a use for a chain token.
    pub(crate) calls_onward: bool,
    /// Paths below `url` at which the agent speaks its protocol too.
    pub(crate) interfaces: Vec<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) webhooks: Vec<Url>,
    pub(crate) file_urls: Vec<Url>,
    /// The kinds of request that an MCP server may send to its caller during a call.
    pub(crate) asks: Vec<&'static str>,
    /// Callers that may connect and read the agent's card or lists without a grant on it.
    pub(crate) discoverers: Vec<String>,
    /// Whether the agent's server treats `%2F` as part of a path segment, not as a separator.
    pub(crate) keeps_encoded_slashes: bool,
    /// Addresses outside the agent to which it may redirect its callers.
    pub(crate) redirects: Vec<Url>,
    pub(crate) canary: Option<Canary>,
}

/// How the gateway connects to an agent.
#[derive(Clone)]
pub(crate) enum Link {
    Http { tls: Option<Arc<rustls::ClientConfig>>, http2_only: bool },
    Program(Arc<Program>),
}

impl Link {
    /// Whether connections or processes made for one can serve the other.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Http { tls, http2_only }, Self::Http { tls: theirs, http2_only: too }) => {
                tls.as_ref().map(Arc::as_ptr) == theirs.as_ref().map(Arc::as_ptr)
                    && http2_only == too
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
    ) -> Result<Self, Problem> {
        let protocol = read_protocol(key, fields)?;
        let (url, query, link) = if fields.get("command").is_some() {
            forbid(fields, URL_KEYS, "with `url`, not with `command`")?;
            let placeholder = Url { origin: "http://stdio".to_owned(), path: "/".to_owned() };
            (
                placeholder,
                None,
                Link::Program(Arc::new(Program::read(fields, files.folder, secrets)?)),
            )
        } else {
            forbid(fields, PROGRAM_KEYS, "with `command`")?;
            let tls = fields.read("tls", |node| tls::client(node, files))?;
            let (url, query) = Url::read_with_query(fields.need("url")?, secrets)?;
            if !url.origin.starts_with("https:") {
                forbid(fields, &["tls"], "with an https `url`")?;
            }
            (
                url,
                query,
                Link::Http { tls, http2_only: fields.read("http2", Node::flag)?.unwrap_or(false) },
            )
        };
        let asks = ["sampling", "elicitation", "roots"].map(|word| (word, word));
        let calls_onward = fields.get("auth").is_some();
        let callee = capability::Callee { name: &key.name, protocol, calls_onward };
        let mut endpoint = Self {
            agent: key.name.as_str().into(),
            url,
            query,
            link,
            protocol,
            timeout: fields.read("timeout", Node::duration)?.unwrap_or(DEFAULT_TIMEOUT),
            headers: HeaderMap::new(),
            subject_headers: Vec::new(),
            pass_headers: fields.each("pass_headers", passed_header)?,
            capabilities: capability::read_all(&callee, fields.get("capabilities"))?,
            methods: Methods::default(),
            calls_onward,
            interfaces: fields.each("interfaces", interface)?,
            tenant: fields.read("tenant", Node::word)?,
            webhooks: fields.each("allow_webhooks", Url::read)?,
            file_urls: fields.each("allow_file_urls", Url::read)?,
            asks: fields.each("allow_asks", |node| node.choice("kind of request", &asks))?,
            discoverers: fields.texts("allow_discovery")?,
            keeps_encoded_slashes: fields.read("encoded_slashes", Node::flag)?.unwrap_or(false),
            redirects: fields.each("allow_redirects", Url::read)?,
            canary: None,
        };
        endpoint.methods = Methods::of(&endpoint.capabilities);
        fields
            .read("headers", |node| endpoint.read_headers(node, secrets))
            .map_err(Problem::without_excerpt)?;
        endpoint.canary = fields.read("canary", |node| Canary::read(node, &endpoint, secrets))?;
        Ok(endpoint)
    }

    fn read_headers(&mut self, node: &Node, secrets: &mut Vec<String>) -> Result<(), Problem> {
        for (key, node) in node.entries()? {
            let (name, value, text) = read_header(key, node, secrets)?;
            if text.replace(SUBJECT, "").contains("{{") {
                return Err(node.problem(format!("only {SUBJECT} can be filled into `{name}`")));
            }
            // A caller must never be able to supply a header that the operator sets.
            self.pass_headers.retain(|passed| *passed != name);
            if text.contains(SUBJECT) {
                self.subject_headers.push((name, text));
            } else {
                self.headers.insert(name, value);
            }
        }
        Ok(())
    }

    /// `address` for use in logs and messages. It is hidden if any of the agent's address templates
    /// has a redacted variable, because the address could contain that value.
    pub(crate) fn showable<'a>(&self, address: &'a str) -> &'a str {
        let redacts_a_variable = |capability: &Arc<Capability>| {
            capability.method.variables().iter().any(|v| capability.redact.iter().any(|r| r == v))
        };
        if self.capabilities.iter().any(redacts_a_variable) { "[redacted]" } else { address }
    }

    /// Removes the secret fields of the configured query from `reply`. Servers repeat a request's
    /// URL in links and error pages.
    pub(crate) fn without_fixed_query(&self, reply: Bytes) -> Bytes {
        match self.query.as_ref().and_then(|query| query.secret_fields.as_ref()) {
            Some(fields) if fields.is_match(&reply) => {
                fields.replace_all(&reply, b"hidden").into_owned().into()
            }
            _ => reply,
        }
    }

    /// Where the agent's calls go: a URL or a command line.
    pub(crate) fn address(&self) -> String {
        match &self.link {
            Link::Http { .. } => self.url.whole(),
            Link::Program(program) => {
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
) -> Result<HeaderMap, Problem> {
    let read = |(key, node): &(Key, Node)| {
        read_header(key, node, secrets).map(|(name, value, _)| (name, value))
    };
    let headers = node.entries().and_then(|entries| entries.iter().map(read).collect());
    headers.map_err(Problem::without_excerpt)
}

fn read_header(
    key: &Key,
    node: &Node,
    secrets: &mut Vec<String>,
) -> Result<(HeaderName, HeaderValue, String), Problem> {
    let name = header_name(&key.name).map_err(|message| key.place.problem(message))?;
    let text = node.word()?.trim().replace("{{ subject }}", SUBJECT);
    let mut value = HeaderValue::from_str(&text)
        .map_err(|_| node.problem(format!("the value of `{name}` is not one line of text")))?;
    value.set_sensitive(true);
    // In `Bearer abc`, the secret is the last word.
    secrets
        .extend(text.split(SUBJECT).filter_map(|part| Some(part.rsplit(' ').next()?.to_owned())));
    Ok((name, value, text))
}

fn read_protocol(key: &Key, fields: Fields<'_>) -> Result<Protocol, Problem> {
    let protocols = [
        ("a2a", Protocol::A2a),
        ("mcp", Protocol::Mcp),
        ("jsonrpc", Protocol::JsonRpc),
        ("http", Protocol::Http),
    ];
    let stated = fields.read("protocol", |node| node.choice("protocol", &protocols))?;
    let protocol = stated.or(fields.get("command").map(|_| Protocol::Mcp)).ok_or_else(|| {
        key.place
            .problem(format!("`{}` has a `url` but no `protocol`", key.name))
            .help("add `protocol:` with one of `a2a`, `mcp`, `jsonrpc` and `http`")
    })?;
    if protocol != Protocol::A2a {
        forbid(fields, A2A_KEYS, "with `protocol: a2a`")?;
    }
    if protocol != Protocol::Mcp {
        forbid(fields, MCP_KEYS, "with `protocol: mcp`")?;
    }
    if protocol != Protocol::Http {
        forbid(fields, HTTP_KEYS, "with `protocol: http`")?;
    }
    Ok(protocol)
}

/// Fails if any of `keys` is present. `requirement` completes the message "`key` goes only ...".
fn forbid(fields: Fields<'_>, keys: &[&str], goes: &str) -> Result<(), Problem> {
    match keys.iter().find_map(|key| Some((key, fields.get(key)?))) {
        Some((key, node)) => {
            Err(node.problem(format!("`{key}` goes only {goes}")).without_excerpt())
        }
        None => Ok(()),
    }
}

fn interface(node: &Node) -> Result<String, Problem> {
    match node.text()? {
        path if path.starts_with('/') && crate::protocol::url::segments(path).is_ok() => {
            Ok(path.to_owned())
        }
        _ => Err(node
            .problem("this is not a path")
            .help("write what follows `url`, such as `/a2a/rest`")),
    }
}

fn passed_header(node: &Node) -> Result<HeaderName, Problem> {
    match header_name(node.text()?).map_err(|message| node.problem(message))? {
        http::header::AUTHORIZATION => Err(node
            .problem("a caller's credential is never passed on")
            .help("give the upstream a credential of its own in `headers`")),
        name => Ok(name),
    }
}

fn header_name(text: &str) -> Result<HeaderName, String> {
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
