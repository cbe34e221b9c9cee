//! How the gateway reaches an agent: its address, transport and headers.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName};
use reachgate_client::connection::percent_encode;
use reachgate_client::tls::read_client;
use reachgate_core::catalog::SUBJECT_PLACEHOLDER;
use reachgate_core::document::Files;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::Address;
use reachgate_core::protocol::url::parse_segments;
use reachgate_core::url::Url;
use reachgate_core::yaml::{Diagnostic, Fields, Node, reject_keys};

use super::headers::{read_header, read_passed_header};
use super::{Canary, Program};
use crate::settings::TokenExchange;

/// Long enough for an agent that waits on a model.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// How the gateway calls one agent, or the agent's canary.
#[derive(Clone)]
pub(crate) struct UpstreamSettings {
    /// The agent's address. Its URL is a placeholder if the agent is a program.
    pub(crate) address: Address,
    /// `/AGENT` at the gateway.
    pub(crate) route: Option<PathAndQuery>,
    pub(crate) transport: UpstreamTransport,
    pub(crate) timeout: Duration,
    pub(crate) headers: HeaderMap,
    /// The headers with [`SUBJECT_PLACEHOLDER`] in their value.
    pub(crate) subject_headers: Vec<(HeaderName, String)>,
    pub(crate) pass_headers: Vec<HeaderName>,
    /// Addresses outside the agent to which it may redirect its callers.
    pub(crate) redirects: Vec<Url>,
    pub(crate) token_exchange: Option<Arc<TokenExchange>>,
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

/// Reads the settings of every agent that can be called.
pub(super) fn read_all(
    agents: &Node,
    policy: &Policy,
    files: &Files<'_>,
    secrets: &mut Vec<String>,
) -> Result<FastMap<Name, Arc<UpstreamSettings>>, Diagnostic> {
    let mut all = FastMap::default();
    for (key, node) in agents.entries()? {
        if let Some(endpoint) = policy.endpoint(&key.name).filter(|it| it.host.is_none()) {
            let settings =
                UpstreamSettings::read(&endpoint.agent, node.unchecked_fields(), files, secrets)?;
            if let Some(scoped) = endpoint
                .capabilities
                .iter()
                .find(|it| !it.scopes.is_empty() && settings.token_exchange.is_none())
            {
                return Err(key.location.diagnostic(format!(
                    "`{}` has `scopes`, which do nothing without `token_exchange`",
                    scoped.name
                )));
            }
            all.insert(endpoint.agent.clone(), Arc::new(settings));
        }
    }
    Ok(all)
}

/// Reads the `timeout` of each hosted agent that has one.
pub(super) fn read_hosted_timeouts(agents: &Node) -> Result<FastMap<Name, Duration>, Diagnostic> {
    let mut all = FastMap::default();
    for (key, node) in agents.entries()? {
        if let Some((timeout, _)) = node.get("timeout").zip(node.get("runs_in")) {
            all.insert(key.name.as_str().into(), timeout.duration()?);
        }
    }
    Ok(all)
}

pub(crate) fn route_of(agent: &str) -> Option<PathAndQuery> {
    ["/", &percent_encode(agent)].concat().try_into().ok()
}

impl UpstreamSettings {
    fn read(
        agent: &Name,
        fields: Fields<'_>,
        files: &Files<'_>,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let (url, query, transport) = if fields.get("command").is_some() {
            let placeholder = Url { origin: "http://stdio".to_owned(), path: "/".to_owned() };
            let program = Program::read(fields, files.folder, secrets)?;
            (placeholder, None, UpstreamTransport::Program(Arc::new(program)))
        } else {
            let tls = fields.read("tls", |node| read_client(node, files))?;
            let (url, query) = Url::read_with_query(fields.require("url")?, secrets)?;
            if !url.origin.starts_with("https:") {
                reject_keys(fields, &["tls"], "with an https `url`")?;
            }
            let http2_only = fields.read("http2", Node::boolean)?.unwrap_or(false);
            (url, query, UpstreamTransport::Http { tls, http2_only })
        };
        let address = Address {
            agent: agent.clone(),
            url,
            query,
            interfaces: fields.read_each("interfaces", read_interface)?,
            tenant: fields.read("tenant", Node::scalar_text)?,
            webhooks: fields.read_each("allow_webhooks", Url::read)?,
            file_urls: fields.read_each("allow_file_urls", Url::read)?,
        };
        let mut settings = Self {
            address,
            route: route_of(agent),
            transport,
            timeout: fields.read("timeout", Node::duration)?.unwrap_or(DEFAULT_TIMEOUT),
            headers: HeaderMap::new(),
            subject_headers: Vec::new(),
            pass_headers: fields.read_each("pass_headers", read_passed_header)?,
            redirects: fields.read_each("allow_redirects", Url::read)?,
            token_exchange: fields
                .read("token_exchange", |node| TokenExchange::read(node, secrets).map(Arc::new))
                .map_err(Diagnostic::without_excerpt)?,
            canary: None,
        };
        fields
            .read("headers", |node| settings.read_headers(node, secrets))
            .map_err(Diagnostic::without_excerpt)?;
        let has_shared_credential = settings.headers.contains_key(AUTHORIZATION)
            || settings.subject_headers.iter().any(|(name, _)| name == AUTHORIZATION);
        if let Some(node) = fields.get("token_exchange").filter(|_| has_shared_credential) {
            let message = "`token_exchange` sets the `Authorization` header, so `headers` may not";
            return Err(node.diagnostic(message).without_excerpt());
        }
        settings.canary = fields.read("canary", |node| Canary::read(node, &settings, secrets))?;
        Ok(settings)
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

    /// Where the agent's calls go: a URL or a command line.
    pub(super) fn describe_address(&self) -> String {
        match &self.transport {
            UpstreamTransport::Http { .. } => self.address.url.to_full_url(),
            UpstreamTransport::Program(program) => {
                format!("{} {}", program.path.display(), program.arguments.join(" "))
            }
        }
    }
}

fn read_interface(node: &Node) -> Result<String, Diagnostic> {
    match node.text()? {
        path if path.starts_with('/') && parse_segments(path).is_ok() => Ok(path.to_owned()),
        _ => Err(node
            .diagnostic("this is not a path")
            .help("write what follows `url`, such as `/a2a/rest`")),
    }
}
