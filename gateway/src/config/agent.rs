//! `agents`: whoever calls, is called, or both.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::{Capability, Limits, Name, capability};
use crate::identity::Credentials;
use crate::yaml::{Fields, Key, Node, Problem};

/// Long enough for an agent that waits on a model.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const CALLER_KEYS: &[&str] = &["auth", "starts_tasks", "chain_ttl"];
const CALLEE_KEYS: &[&str] =
    &["url", "protocol", "timeout", "headers", "pass_headers", "capabilities"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    A2a,
    Mcp,
    JsonRpc,
    Http,
}

pub(crate) struct Agent {
    pub(crate) name: Name,
    pub(crate) can_call: bool,
    pub(crate) starts_tasks: bool,
    pub(crate) chain_ttl: Duration,
    pub(crate) endpoint: Option<Arc<Endpoint>>,
}

/// The side of an agent that is called.
pub(crate) struct Endpoint {
    pub(crate) agent: Name,
    pub(crate) url: Url,
    pub(crate) protocol: Protocol,
    pub(crate) timeout: Duration,
    pub(crate) headers: HeaderMap,
    pub(crate) pass_headers: Vec<HeaderName>,
    pub(crate) capabilities: Vec<Arc<Capability>>,
}

impl Endpoint {
    /// An address that fits no template, as it may be shown: it could hold a redacted variable.
    pub(crate) fn showable<'a>(&self, address: &'a str) -> &'a str {
        let redacts_a_variable = |capability: &Arc<Capability>| {
            capability.method.variables().iter().any(|v| capability.redact.iter().any(|r| r == v))
        };
        if self.capabilities.iter().any(redacts_a_variable) { "[redacted]" } else { address }
    }

    /// `/{agent}`, as it stands in a URL.
    pub(crate) fn public_path(&self) -> String {
        format!(
            "/{}",
            percent_encoding::utf8_percent_encode(&self.agent, percent_encoding::CONTROLS)
        )
    }
}

/// An `http` or `https` address, without a user, a query or a fragment.
pub(crate) struct Url {
    pub(crate) origin: String,
    pub(crate) path: String,
}

impl Url {
    /// The address without a final slash, ready to have a path appended.
    pub(crate) fn trimmed(&self) -> String {
        format!("{}{}", self.origin, self.path.trim_end_matches('/'))
    }
}

#[derive(Default)]
pub(super) struct Roster {
    pub(super) agents: Vec<Arc<Agent>>,
    pub(super) credentials: Credentials,
    pub(super) secrets: Vec<String>,
}

pub(super) fn read_all(node: &Node, limits: &Limits) -> Result<Roster, Problem> {
    let mut roster = Roster::default();
    for (key, node) in node.entries()? {
        let agent = read(key, node, limits, &mut roster)?;
        roster.agents.push(Arc::new(agent));
    }
    if roster.agents.is_empty() {
        return Err(node.problem("there are no agents").help("list who calls and who is called"));
    }
    Ok(roster)
}

fn read(key: &Key, node: &Node, limits: &Limits, roster: &mut Roster) -> Result<Agent, Problem> {
    let name: Name = key.name.as_str().into();
    if !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    {
        return Err(key
            .place
            .problem(format!("`{name}` cannot be the name of an agent"))
            .help("start with a letter or digit, and use only those, `-`, `_` and `.`"));
    }
    let fields = node.fields(&[CALLER_KEYS, CALLEE_KEYS].concat())?;
    for (keys, needed) in [(CALLER_KEYS, "auth"), (CALLEE_KEYS, "url")] {
        let stray = keys.iter().find(|key| fields.get(key).is_some());
        if let (Some(stray), None) = (stray, fields.get(needed)) {
            return Err(key
                .place
                .problem(format!("`{name}` has `{stray}` but no `{needed}`"))
                .help("an agent that calls needs `auth`, and one that is called needs `url`"));
        }
    }
    let can_call = fields.read("auth", |auth| read_auth(auth, &name, roster))?.is_some();
    let endpoint = fields.read("url", |_| read_endpoint(key, fields, &mut roster.secrets))?;
    let starts_tasks = fields.read("starts_tasks", Node::flag)?.unwrap_or(false);
    if !can_call && endpoint.is_none() {
        return Err(key
            .place
            .problem(format!("`{name}` can neither call nor be called"))
            .help("give it `auth`, `url`, or both"));
    }
    if starts_tasks && endpoint.is_some() {
        return Err(fields
            .need("starts_tasks")?
            .problem(format!(
                "`{name}` has both `url` and `starts_tasks`, so it could shed a caller's chain"
            ))
            .help(format!(
                "give its own jobs a second identity, such as `{name}-jobs`, \
                 with its own token and `starts_tasks: true`"
            )));
    }
    let chain_ttl = fields.read("chain_ttl", |ttl| match starts_tasks {
        true => ttl.duration(),
        false => Err(ttl.problem("`chain_ttl` belongs on an agent with `starts_tasks`")),
    })?;
    Ok(Agent {
        name,
        can_call,
        starts_tasks,
        chain_ttl: chain_ttl.unwrap_or(limits.chain_ttl),
        endpoint: endpoint.map(Arc::new),
    })
}

fn read_auth(node: &Node, agent: &Name, roster: &mut Roster) -> Result<(), Problem> {
    let mut read_tokens = || {
        let tokens = node.fields(&["token"])?.need("token")?;
        if tokens.items().is_empty() {
            return Err(tokens.problem(format!("`{agent}` has no token")));
        }
        for item in tokens.items() {
            // A secret read from a file often ends in a line break.
            let token = item.text()?.trim();
            if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(item
                    .problem(format!("the token of `{agent}` cannot be sent in a header"))
                    .help("it must be ASCII, not empty, and without spaces or a `Bearer` prefix"));
            }
            let holder = roster.credentials.add_token(token, agent.clone());
            if let Some(other) = holder.filter(|other| other != agent) {
                return Err(item
                    .problem(format!("`{agent}` and `{other}` have the same token"))
                    .help("a token says who is calling, so give each agent its own"));
            }
            roster.secrets.push(token.to_owned());
        }
        Ok(())
    };
    read_tokens().map_err(Problem::without_excerpt)
}

fn read_endpoint(
    key: &Key,
    fields: Fields<'_>,
    secrets: &mut Vec<String>,
) -> Result<Endpoint, Problem> {
    let protocols = [
        ("a2a", Protocol::A2a),
        ("mcp", Protocol::Mcp),
        ("jsonrpc", Protocol::JsonRpc),
        ("http", Protocol::Http),
    ];
    let Some(protocol) = fields.read("protocol", |node| node.choice("protocol", &protocols))?
    else {
        return Err(key
            .place
            .problem(format!("`{}` has a `url` but no `protocol`", key.name))
            .help("add `protocol:` with one of `a2a`, `mcp`, `jsonrpc` and `http`"));
    };
    let headers = fields.read("headers", |node| read_headers(node, secrets));
    let passed = fields.list("pass_headers").iter().map(passed_header);
    Ok(Endpoint {
        agent: key.name.as_str().into(),
        url: url(fields.need("url")?)?,
        protocol,
        timeout: fields.read("timeout", Node::duration)?.unwrap_or(DEFAULT_TIMEOUT),
        headers: headers.map_err(Problem::without_excerpt)?.unwrap_or_default(),
        pass_headers: passed.collect::<Result<_, _>>()?,
        capabilities: capability::read_all(&key.name, protocol, fields.get("capabilities"))?,
    })
}

pub(super) fn url(node: &Node) -> Result<Url, Problem> {
    let text = node.text()?.trim();
    let parsed = text.parse::<Uri>().ok();
    let parts = parsed.as_ref().and_then(|uri| Some((uri.scheme_str()?, uri.authority()?, uri)));
    match parts {
        Some(_) if text.contains(['@', '?', '#']) => Err(node
            .problem("this address has a user name, a query or a fragment")
            .help("leave them out; credentials for the upstream go in `headers`")
            .without_excerpt()),
        Some((scheme @ ("http" | "https"), authority, uri)) if has_valid_port(authority) => {
            Ok(Url { origin: format!("{scheme}://{authority}"), path: uri.path().to_owned() })
        }
        _ => Err(node
            .problem("this is not an http or https address")
            .help("write it whole, such as `http://127.0.0.1:9001/mcp`")),
    }
}

fn has_valid_port(authority: &http::uri::Authority) -> bool {
    authority.port().is_some() || authority.as_str() == authority.host()
}

fn read_headers(node: &Node, secrets: &mut Vec<String>) -> Result<HeaderMap, Problem> {
    let mut headers = HeaderMap::new();
    for (key, node) in node.entries()? {
        let name = header_name(&key.name).map_err(|message| key.place.problem(message))?;
        let text = node.text()?.trim();
        let mut value = HeaderValue::from_str(text)
            .map_err(|_| node.problem(format!("the value of `{name}` is not one line of text")))?;
        value.set_sensitive(true);
        headers.insert(name, value);
        // In `Bearer abc`, the secret is the last word.
        secrets.extend(text.rsplit(' ').next().map(str::to_owned));
    }
    Ok(headers)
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
