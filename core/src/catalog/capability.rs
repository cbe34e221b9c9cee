//! `capabilities`: the things that an agent can be asked to do.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Params, Protocol, Route, UriPattern};
use crate::id::Name;
use crate::json::{Object, to_text};
use crate::pin;
use crate::redact::{collect_secret_names, is_secret_name};
use crate::text::{fold_key, suggest_name};
use crate::yaml::{Diagnostic, Fields, Key, Node};

const KEYS: &[&str] = &[
    "method",
    "resource",
    "prompt",
    "match",
    "effect",
    "params",
    "optional",
    "redact",
    "no_redact",
    "linger",
    "stub",
    "reply_when",
    "pin",
    "scopes",
];

/// What a call of a capability does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Read,
    Write,
    /// Asks another agent to act, and changes nothing by itself.
    Delegate,
}

impl Effect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Delegate => "delegate",
        }
    }
}

/// What a request names on the wire.
#[derive(Debug, Clone, PartialEq)]
pub enum Method {
    /// An MCP tool, a JSON-RPC method, or `message` for A2A.
    Named(String),
    Route(Route),
    Resource(UriPattern),
    /// `*` stands for the prompts that no other capability names.
    Prompt(String),
    /// Any method that no other capability names.
    Wildcard,
}

impl Method {
    /// The arguments that are part of the address.
    pub fn variables(&self) -> Vec<&str> {
        match self {
            Self::Route(route) => route.variables().collect(),
            Self::Resource(pattern) => pattern.variables().collect(),
            Self::Named(_) | Self::Prompt(_) | Self::Wildcard => Vec::new(),
        }
    }
}

/// One thing that an agent can be asked to do.
pub struct Capability {
    pub name: Name,
    pub agent: Name,
    pub protocol: Protocol,
    pub method: Method,
    pub matches: Object,
    pub effect: Effect,
    pub params: Option<Params>,
    /// The names under `redact`, and the declared arguments that are secret by name or by schema.
    pub redact: Vec<String>,
    /// Argument names that look like secrets but are not.
    pub no_redact: Vec<String>,
    pub linger: Duration,
    pub stub: Option<Value>,
    /// The condition as written. The `Authorizer` holds the compiled form.
    pub reply_when: Option<Node>,
    /// The digest of an MCP tool's definition, as it was reviewed.
    pub pin: Option<String>,
    /// What a token exchange asks for, for a call of this capability.
    pub scopes: Vec<String>,
}

impl Capability {
    /// The full name, `agent/capability`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn agent(&self) -> &str {
        &self.agent
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn effect(&self) -> Effect {
        self.effect
    }

    /// The name on the wire, or `*`.
    pub fn method(&self) -> &str {
        match &self.method {
            Method::Named(name) | Method::Prompt(name) => name,
            Method::Resource(pattern) => pattern.as_str(),
            Method::Route(route) => route.as_str(),
            Method::Wildcard => "*",
        }
    }

    /// The MCP method through which the capability is called.
    pub fn mcp_method(&self) -> &'static str {
        match self.method {
            Method::Resource(_) => "resources/read",
            Method::Prompt(_) => "prompts/get",
            _ => "tools/call",
        }
    }

    /// The arguments that select this capability among those of its method.
    pub fn matches(&self) -> &serde_json::Map<String, Value> {
        &self.matches
    }

    /// The JSON Schema of the declared arguments, as an object.
    pub fn schema(&self) -> Option<&Value> {
        self.params.as_ref().map(Params::schema)
    }

    pub(crate) fn argument_schema(&self, argument: &str) -> Option<&Value> {
        self.schema()?.get("properties")?.get(argument)
    }

    /// Whether `value` is acceptable for the declared argument `name`.
    pub fn accepts(&self, name: &str, value: &Value) -> bool {
        self.params.as_ref().is_none_or(|params| params.check_one(name, value).is_ok())
    }

    /// Whether `key` is in the capability's `redact` list.
    pub(crate) fn redacts(&self, key: &str) -> bool {
        contains_name(&self.redact, key)
    }

    /// Whether the value under `key` stays out of logs and reports.
    pub fn hides(&self, key: &str) -> bool {
        self.redacts(key) || (is_secret_name(key) && !contains_name(&self.no_redact, key))
    }

    /// The argument names that a call may use, or `None` if it may use any.
    pub fn argument_names(&self) -> Option<Vec<&str>> {
        let declared = self.params.as_ref()?.names();
        Some(declared.chain(self.matches.keys().map(String::as_str)).collect())
    }

    /// Whether both have the same method, or patterns that a lenient server cannot tell apart.
    pub fn clashes_with(&self, other: &Self) -> bool {
        match (&self.method, &other.method) {
            (Method::Route(one), Method::Route(other)) => one.is_ambiguous_with(other),
            (Method::Resource(one), Method::Resource(other)) => one.is_ambiguous_with(other),
            (one, other) => one == other,
        }
    }

    /// A capability with every setting at its default.
    fn with_defaults(agent: &Callee<'_>, name: &str) -> Self {
        let Callee { name: agent, protocol, calls_onward } = *agent;
        // An agent that cannot call through the gateway can only act by itself.
        let delegates = protocol.takes_messages() && name == "message" && calls_onward;
        Self {
            name: format!("{agent}/{name}").into(),
            agent: agent.into(),
            protocol,
            method: Method::Named("message".to_owned()),
            matches: Object::new(),
            effect: if delegates { Effect::Delegate } else { Effect::Write },
            params: None,
            redact: Vec::new(),
            no_redact: Vec::new(),
            linger: Duration::ZERO,
            stub: None,
            reply_when: None,
            pin: None,
            scopes: Vec::new(),
        }
    }
}

/// Whether `key` is one of `names`, ignoring case and underscores.
pub fn contains_name(names: &[String], key: &str) -> bool {
    if names.is_empty() {
        return false;
    }
    let key = fold_key(key);
    names.iter().any(|name| fold_key(name) == key)
}

/// The agent whose capabilities are read.
pub(super) struct Callee<'a> {
    pub(super) name: &'a str,
    pub(super) protocol: Protocol,
    pub(super) calls_onward: bool,
}

pub(super) fn read_all(
    agent: &Callee<'_>,
    node: Option<&Node>,
) -> Result<Vec<Arc<Capability>>, Diagnostic> {
    let mut capabilities: Vec<Arc<Capability>> = Vec::new();
    for (key, node) in node.map_or(Ok(&[][..]), Node::entries)? {
        let capability = read(agent, key, node)?;
        for earlier in &capabilities {
            check_distinct(earlier, &capability, key)?;
        }
        capabilities.push(Arc::new(capability));
    }
    Ok(if capabilities.is_empty() { implicit(agent) } else { capabilities })
}

/// The capabilities of an agent that declares none.
pub(super) fn implicit(agent: &Callee<'_>) -> Vec<Arc<Capability>> {
    let message = || Arc::new(Capability::with_defaults(agent, "message"));
    agent.protocol.takes_messages().then(message).into_iter().collect()
}

fn read(agent: &Callee<'_>, key: &Key, node: &Node) -> Result<Capability, Diagnostic> {
    let name = key.name.as_str();
    if name.is_empty() || name.contains(|c: char| c == '*' || c == ',' || c.is_control()) {
        return Err(key
            .location
            .diagnostic(format!("`{name}` cannot be the name of a capability"))
            .help("leave out `*` and `,`; the name on the wire can go in `method`"));
    }
    let fields = node.fields(KEYS)?;
    let effects =
        [Effect::Read, Effect::Write, Effect::Delegate].map(|effect| (effect.as_str(), effect));
    let defaults = Capability::with_defaults(agent, name);
    let method = read_method(agent.protocol, key, fields)?;
    let only_reads = matches!(method, Method::Resource(_) | Method::Prompt(_));
    let default_effect = if only_reads { Effect::Read } else { defaults.effect };
    let mut capability = Capability {
        method,
        matches: fields.read("match", read_matches)?.unwrap_or_default(),
        effect: fields.read("effect", |n| n.choice("effect", &effects))?.unwrap_or(default_effect),
        params: fields.read("params", |node| Params::read(node, fields.list("optional")))?,
        redact: fields.texts("redact")?,
        no_redact: fields.texts("no_redact")?,
        linger: fields.read("linger", Node::duration)?.unwrap_or_default(),
        stub: fields.get("stub").map(Node::to_json),
        reply_when: fields.get("reply_when").cloned(),
        pin: fields.read("pin", read_pin)?,
        scopes: read_scopes(fields)?,
        ..defaults
    };
    if capability.effect != Effect::Read
        && let Some(node) = &capability.reply_when
    {
        return Err(node
            .diagnostic(
                "`reply_when` is for reads, because withholding a reply cannot undo a write",
            )
            .help("if this changes nothing, give it `effect: read`"));
    }
    if let Some(node) = fields.get("pin")
        && !(agent.protocol == Protocol::Mcp && matches!(capability.method, Method::Named(_)))
    {
        return Err(node.diagnostic("`pin` goes only with a capability that names one MCP tool"));
    }
    check_argument_names(&capability, fields)?;
    let declared = capability.params.iter().flat_map(Params::names);
    let declared = declared.chain(capability.method.variables());
    let mut secrets: Vec<_> = declared.filter(|it| is_secret_name(it)).map(str::to_owned).collect();
    if let Some(schema) = capability.schema() {
        collect_secret_names(schema, &mut secrets);
    }
    secrets.retain(|name| !contains_name(&capability.no_redact, name) && !capability.redacts(name));
    capability.redact.extend(secrets);
    Ok(capability)
}

fn read_pin(node: &Node) -> Result<String, Diagnostic> {
    let pin = node.scalar_text()?.trim().to_lowercase();
    let digits =
        pin.strip_prefix(pin::PREFIX).filter(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    if digits.is_none_or(|digits| digits.len() != 2 * pin::DIGEST_BYTES) {
        return Err(node
            .diagnostic("this is not a pin")
            .help("remove it, and run `reachgate pin --add`"));
    }
    Ok(pin)
}

/// Reads `scopes`, as a list or in OAuth's own form, with spaces between them.
pub fn read_scopes(fields: Fields<'_>) -> Result<Vec<String>, Diagnostic> {
    let texts = fields.texts("scopes")?;
    let mut scopes: Vec<_> =
        texts.iter().flat_map(|it| it.split_whitespace()).map(str::to_owned).collect();
    scopes.sort();
    scopes.dedup();
    Ok(scopes)
}

fn read_method(protocol: Protocol, key: &Key, fields: Fields<'_>) -> Result<Method, Diagnostic> {
    match ["method", "resource", "prompt"].map(|key| fields.get(key)) {
        [_, None, None] => {}
        [None, Some(uri), None] if protocol == Protocol::Mcp => {
            return UriPattern::parse(uri.text()?).map(Method::Resource).map_err(|cause| {
                uri.diagnostic(cause)
                    .help("write a URI, in which `{name}` is one segment and `*` is the rest")
            });
        }
        [None, None, Some(name)] if protocol == Protocol::Mcp => {
            return Ok(Method::Prompt(name.scalar_text()?));
        }
        _ => {
            let message = "a capability may have only one of `method`, `resource` and `prompt`, and the last two need `protocol: mcp`";
            return Err(key.location.diagnostic(message));
        }
    }
    let given = fields.read("method", Node::text)?;
    let location = fields.get("method").map_or(&key.location, Node::location);
    match (protocol, given.unwrap_or(&key.name)) {
        (Protocol::A2a, _) if given.is_none_or(|method| method == "message") => {
            Ok(Method::Named("message".to_owned()))
        }
        (Protocol::A2a, _) => Err(location
            .diagnostic("an A2A capability cannot have a `method` other than `message`")
            .help("use `match` to tell messages apart by their data part")),
        (_, "*") => Ok(Method::Wildcard),
        (Protocol::Http, route) => Route::parse(route).map(Method::Route).map_err(|cause| {
            location
                .diagnostic(cause)
                .help("set `method` to a route, such as `POST /orders/{id}/refund`")
        }),
        (_, name) => Ok(Method::Named(name.to_owned())),
    }
}

/// Reads a `match`: the value that each of some arguments or claims must have.
pub fn read_matches(node: &Node) -> Result<Object, Diagnostic> {
    let entry = |(key, node): &(Key, Node)| match node.to_json() {
        value @ (Value::String(_) | Value::Number(_) | Value::Bool(_)) => {
            Ok((key.name.clone(), value))
        }
        _ => Err(node
            .diagnostic("`match` compares an argument with one text, number or boolean")
            .help("to allow several values, give the argument an `enum` in `params`")),
    };
    node.entries()?.iter().map(entry).collect()
}

fn check_argument_names(capability: &Capability, fields: Fields<'_>) -> Result<(), Diagnostic> {
    let Some(known) = capability.argument_names() else {
        return match fields.get("optional") {
            Some(node) => Err(node.diagnostic(
                "`optional` lists names from `params`, but this capability has no `params`",
            )),
            None => Ok(()),
        };
    };
    // A misspelled name would leave the value in the log.
    for node in fields.list("redact") {
        let name = node.text()?;
        let nested = capability.params.as_ref().is_some_and(|params| params.may_nest(name));
        if !known.contains(&name) && !nested {
            return Err(node
                .diagnostic(format!("`{}` has no argument `{name}`", capability.name))
                .help(suggest_name(name, &known)));
        }
    }
    if let Some(variable) = capability.method.variables().iter().find(|v| !known.contains(v)) {
        return Err(fields
            .require("params")?
            .diagnostic(format!("`params` leaves out `{variable}`, which is part of the address"))
            .help(format!("add `{variable}: {{type: string}}`")));
    }
    Ok(())
}

/// Checks that no call could match both capabilities.
fn check_distinct(earlier: &Capability, later: &Capability, key: &Key) -> Result<(), Diagnostic> {
    let both = || format!("`{}` and `{}`", earlier.name, later.name);
    if earlier.clashes_with(later) && earlier.method != later.method {
        return Err(key
            .location
            .diagnostic(format!("{} are two spellings of the same address", both()))
            .help(format!("write `{}` for both", earlier.method())));
    }
    let differ = earlier.matches.iter().any(|(name, value)| {
        later.matches.get(name).is_some_and(|other| {
            // In an address, `1` and `"1"` are the same text.
            let as_text =
                earlier.protocol == Protocol::Http || matches!(earlier.method, Method::Resource(_));
            if as_text { to_text(value) != to_text(other) } else { value != other }
        })
    });
    if earlier.method == later.method && !differ {
        return Err(key.location.diagnostic(format!("one call could fit both {}", both())).help(
            "capabilities that share a method need different values for a common `match` key",
        ));
    }
    Ok(())
}
