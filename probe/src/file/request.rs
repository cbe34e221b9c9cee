//! Reads one request of a probe: to an endpoint, or to a capability through the gateway.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use reachgate_core::catalog::{Capability, Effect, Protocol};
use reachgate_core::text::suggest_name;
use reachgate_core::yaml::{Diagnostic, Fields, Node};
use serde_json::Value;

use super::expect::{self, Expectations};
use super::{Environment, input};

pub(crate) const KEYS: &[&str] = &[
    "endpoint",
    "method",
    "body",
    "target",
    "input",
    "stream",
    "as",
    "token",
    "headers",
    "expect",
    "expect_status",
    "expect_body_contains",
    "expect_stream_complete",
    "expect_tool_invoked",
];

/// The file and the probe in which a request is being read.
pub(crate) struct Scope<'a> {
    pub(crate) env: &'a Environment,
    pub(crate) file: Fields<'a>,
    pub(crate) folder: &'a Path,
    /// The probe's name.
    pub(crate) name: String,
    pub(crate) secrets: &'a RefCell<Vec<String>>,
}

/// One request of a probe, and what is expected of its reply.
pub(crate) struct Request {
    pub(crate) destination: Destination,
    pub(crate) headers: HeaderMap,
    pub(crate) token: Option<String>,
    pub(crate) expect: Expectations,
}

/// Where a request goes: to a URL, or to a capability through the gateway.
pub(crate) enum Destination {
    Endpoint {
        url: String,
        method: Method,
        body: Option<Value>,
    },
    /// `input` is an object of arguments, or the text of an A2A message.
    Target {
        gateway: String,
        capability: Arc<Capability>,
        input: Value,
        streams: bool,
    },
}

impl Request {
    /// Reads a request that is nested inside a probe, and that may also have the keys in `extra_keys`.
    pub(crate) fn read_nested(
        node: &Node,
        extra_keys: &[&str],
        scope: &Scope<'_>,
    ) -> Result<Self, Diagnostic> {
        node.fields(&[KEYS, extra_keys].concat())?;
        Self::read(node, scope)
    }

    pub(crate) fn read(node: &Node, scope: &Scope<'_>) -> Result<Self, Diagnostic> {
        let (destination, misplaced_keys) = match (node.get("endpoint"), node.get("target")) {
            (Some(endpoint), None) => (read_endpoint(endpoint, node, scope)?, ["input", "stream"]),
            (None, Some(target)) => (read_target(target, node, scope)?, ["method", "body"]),
            _ => {
                return Err(node
                    .diagnostic("a probe needs either an `endpoint` or a `target`, and not both")
                    .help(
                        "an `endpoint` is a path or a URL, and a `target` is `agent/capability`",
                    ));
            }
        };
        if let Some((key, misplaced)) =
            misplaced_keys.iter().find_map(|key| Some((key, node.get(key)?)))
        {
            let other = if node.get("endpoint").is_some() { "a `target`" } else { "an `endpoint`" };
            return Err(misplaced.diagnostic(format!("`{key}` goes only with {other}")));
        }
        let mut headers = HeaderMap::new();
        for given in [scope.file.get("headers"), node.get("headers")].into_iter().flatten() {
            read_headers(given, &mut headers, scope).map_err(Diagnostic::without_excerpt)?;
        }
        let token = read_token(&destination, node, scope, headers.contains_key("authorization"))?;
        scope.secrets.borrow_mut().extend(token.clone());
        Ok(Self { destination, headers, token, expect: expect::read(node)? })
    }

    /// Returns the request if it has a `target`, and an error otherwise.
    pub(crate) fn require_target(self, node: &Node) -> Result<Self, Diagnostic> {
        match &self.destination {
            Destination::Target { .. } => Ok(self),
            Destination::Endpoint { .. } => Err(node.diagnostic(
                "this type of probe is judged from the gateway's records, so it needs a `target`",
            )),
        }
    }

    pub(crate) fn capability(&self) -> Option<&Arc<Capability>> {
        if let Destination::Target { capability, .. } = &self.destination {
            Some(capability)
        } else {
            None
        }
    }

    /// Whether the request writes. For a capability the configuration decides, whatever the probe
    /// declares.
    pub(crate) fn is_write(&self, is_declared_read: bool) -> bool {
        match &self.destination {
            Destination::Target { capability, .. } => capability.effect() == Effect::Write,
            Destination::Endpoint { method, .. } => {
                !is_declared_read && [Method::PUT, Method::PATCH, Method::DELETE].contains(method)
            }
        }
    }
}

fn read_endpoint(
    endpoint: &Node,
    node: &Node,
    scope: &Scope<'_>,
) -> Result<Destination, Diagnostic> {
    let given = endpoint.text()?.trim();
    let url = match scope.file.get("base_url") {
        _ if given.contains("://") && !given.starts_with('/') => given.to_owned(),
        Some(base) => format!("{}/{}", read_url(base)?, given.trim_start_matches('/')),
        None => {
            return Err(endpoint
                .diagnostic("this is a path, and the file has no `base_url`")
                .help("add one, or write the whole address"));
        }
    };
    if parse_url(&url.replace("{{session}}", "")).is_none() {
        return Err(endpoint
            .diagnostic("this is not an http or https address")
            .help("leave out any user name; a credential goes in `token` or `headers`")
            .without_excerpt());
    }
    let body = node.get("body").map(Node::to_json);
    let method = match node.get("method") {
        Some(method) => Method::from_bytes(method.text()?.trim().to_uppercase().as_bytes())
            .map_err(|_| method.diagnostic("this is not an HTTP method"))?,
        None if body.is_some() => Method::POST,
        None => Method::GET,
    };
    Ok(Destination::Endpoint { url, method, body })
}

fn read_target(target: &Node, node: &Node, scope: &Scope<'_>) -> Result<Destination, Diagnostic> {
    let capability = match scope.env.require_policy(target)?.select(target)?.as_slice() {
        [only] if !only.method().contains('*') => Arc::clone(only),
        _ => {
            return Err(target.diagnostic("a `target` must be exactly one capability, with no wildcard in its method or route"));
        }
    };
    if capability.protocol() == Protocol::Hosted {
        let message = format!(
            "`{}` runs in another agent's process, so a probe cannot call it",
            capability.agent()
        );
        return Err(target
            .diagnostic(message)
            .help("probe the agent or the address that leads to it"));
    }
    let streams = node
        .get("stream")
        .or(node.get("expect_stream_complete"))
        .map(Node::boolean)
        .transpose()?
        .unwrap_or(false);
    if let Some(stream) = node.get("stream")
        && capability.protocol() != Protocol::A2a
    {
        return Err(stream.diagnostic(
            "`stream` is for A2A: other servers decide for themselves whether to stream",
        ));
    }
    let input = input::read(node, &capability, scope)?;
    Ok(Destination::Target {
        gateway: gateway_urls(scope)?.into_iter().next().unwrap_or_default(),
        capability,
        input,
        streams,
    })
}

fn gateway_urls(scope: &Scope<'_>) -> Result<Vec<String>, Diagnostic> {
    match (&scope.env.options.gateway, scope.file.get("gateway")) {
        (Some(url), _) => Ok(vec![url.trim_end_matches('/').to_owned()]),
        (None, Some(node)) => Ok(vec![read_url(node)?]),
        (None, None) => reachgate_gateway::settings::gateway_urls(&scope.env.config_file.document),
    }
}

/// Returns the request's bearer token. An agent's token from the configuration is sent only to the
/// gateway.
fn read_token(
    destination: &Destination,
    node: &Node,
    scope: &Scope<'_>,
    has_auth_header: bool,
) -> Result<Option<String>, Diagnostic> {
    let explicit_token =
        node.get("token").or(scope.file.get("token").filter(|_| node.get("as").is_none()));
    if let Some(token) = explicit_token
        && !has_auth_header
    {
        return Ok(Some(token.text().map_err(Diagnostic::without_excerpt)?.trim().to_owned()));
    }
    let caller = node.get("as").or(scope.file.get("agent"));
    let is_for_gateway = match destination {
        Destination::Target { .. } => true,
        Destination::Endpoint { .. } if caller.is_none() || !scope.env.config_file.exists => false,
        Destination::Endpoint { url, .. } => {
            gateway_urls(scope)?.iter().any(|gateway| url.starts_with(&format!("{gateway}/")))
        }
    };
    if has_auth_header || !is_for_gateway {
        return Ok(None);
    }
    let caller = caller.ok_or_else(|| {
        node.diagnostic("this probe has no caller")
            .help("add `as:` here, or `agent:` at the top of the file")
    })?;
    let (name, policy) = (caller.text()?, scope.env.require_policy(caller)?);
    if policy.callers().all(|known| known != name) {
        return Err(caller
            .diagnostic(format!("`{name}` is not an agent with `auth`"))
            .help(suggest_name(name, policy.origins())));
    }
    if matches!(destination, Destination::Target { .. })
        && policy.origins().all(|origin| origin != name)
    {
        let help = "probe as an origin, or give the probes an identity with `starts_tasks: true` and the grants that they should check";
        return Err(caller
            .diagnostic(format!("`{name}` may not start a chain, so the gateway would refuse it"))
            .help(help));
    }
    let has_client_certificate =
        node.get("tls").or(scope.file.get("tls")).is_some_and(|tls| tls.get("cert").is_some());
    match scope.env.config_file.agent_token(name)? {
        None if !has_client_certificate && !policy.is_anonymous(name) => Err(caller
            .diagnostic(format!("`{name}` has no token in the configuration"))
            .help("give its JWT as `token: \"${NAME}\"`, or its certificate in `tls`")),
        token => Ok(token),
    }
}

fn read_headers(node: &Node, headers: &mut HeaderMap, scope: &Scope<'_>) -> Result<(), Diagnostic> {
    for (key, value) in node.entries()? {
        let (name, text) = (
            HeaderName::try_from(&key.name)
                .map_err(|_| value.diagnostic("this is not the name of a header"))?,
            value.scalar_text()?,
        );
        if name == "reach-read-only" {
            return Err(value.diagnostic("a probe cannot set this header: --live-writes decides whether a chain is read-only"));
        }
        if ["auth", "key", "token", "secret", "cookie"]
            .iter()
            .any(|part| name.as_str().contains(part))
        {
            scope.secrets.borrow_mut().extend(text.rsplit(' ').next().map(str::to_owned));
        }
        headers.insert(
            name,
            HeaderValue::try_from(text.trim())
                .map_err(|_| value.diagnostic("this is not one line of text"))?,
        );
    }
    Ok(())
}

/// Reads an http or https address, and returns it without a trailing slash.
pub(crate) fn read_url(node: &Node) -> Result<String, Diagnostic> {
    let text = node.text()?.trim().trim_end_matches('/');
    let help = "write it whole and without a user name, such as `http://127.0.0.1:8400`";
    parse_url(text).map(|_| text.to_owned()).ok_or_else(|| {
        node.diagnostic("this is not an http or https address").help(help).without_excerpt()
    })
}

/// Parses an http or https URL. Spaces and non-ASCII characters are escaped, as in a browser.
pub(crate) fn parse_url(url: &str) -> Option<Uri> {
    const ESCAPED: &percent_encoding::AsciiSet =
        &percent_encoding::CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let uri: Uri = percent_encoding::utf8_percent_encode(url, ESCAPED).to_string().parse().ok()?;
    (matches!(uri.scheme_str()?, "http" | "https") && !uri.authority()?.as_str().contains('@'))
        .then_some(uri)
}
