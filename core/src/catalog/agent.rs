//! The `agents` section: everything that calls through the gateway, is called, or both.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::claims::read_issuer_claims;
use super::{Catalog, ClaimTypes, Endpoint, Limits, Shape, endpoint};
use crate::id::Name;
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Fields, Key, Node, reject_keys};

const CALLER_KEYS: &[&str] = &["auth", "starts_tasks", "chain_ttl", "subject_jwt"];

const HOSTED_KEYS: &[&str] = &["runs_in", "capabilities", "timeout"];

/// One entry of `agents`.
pub struct Agent {
    pub name: Name,
    pub can_call: bool,
    /// Whether the agent is an origin, which may call without having been called.
    pub starts_tasks: bool,
    pub chain_ttl: Duration,
    /// Whether requests without a credential count as this agent's.
    pub is_anonymous: bool,
    /// The claims of the agent's end users, or `None` if it has no JWT issuer to name any.
    pub user_claims: Option<ClaimTypes>,
    /// The agents that run in this one's process.
    pub hosted: Vec<Name>,
    /// How the agent is called, or `None` if it only makes calls.
    pub endpoint: Option<Arc<Endpoint>>,
}

impl Agent {
    /// The agent in whose process this one runs, if it is a hosted agent.
    pub fn host(&self) -> Option<&Name> {
        self.endpoint.as_ref()?.host.as_ref()
    }
}

impl Catalog {
    /// Reads the `agents` section.
    pub fn read(node: &Node, limits: &Limits) -> Result<Self, Diagnostic> {
        let (mut agents, mut claims) = (Vec::new(), BTreeMap::new());
        for (key, node) in node.entries()? {
            agents.push(read(key, node, limits, &mut claims)?);
        }
        link_hosts(&mut agents, node)?;
        let agents: Vec<_> = agents.into_iter().map(Arc::new).collect();
        if agents.is_empty() {
            return Err(node
                .diagnostic("there are no agents")
                .help("list who calls and who is called"));
        }
        let callers = || agents.iter().filter(|agent| agent.can_call).map(|agent| &*agent.name);
        for listed in node.entries()?.iter().filter_map(|(_, agent)| agent.get("allow_discovery")) {
            for item in listed.items() {
                let name = item.text()?;
                if callers().all(|caller| caller != name) {
                    return Err(item
                        .diagnostic(format!("`{name}` is not an agent with `auth`"))
                        .help(suggest_name(name, callers())));
                }
            }
        }
        Ok(Self::new(&agents, claims.into_iter().collect()))
    }
}

fn read(
    key: &Key,
    node: &Node,
    limits: &Limits,
    claims: &mut BTreeMap<String, Shape>,
) -> Result<Agent, Diagnostic> {
    let name: Name = key.name.as_str().into();
    if !is_agent_name(&name) {
        return Err(key
            .location
            .diagnostic(format!("`{name}` cannot be the name of an agent"))
            .help("start with a letter or digit, and use only those, `-`, `_` and `.`"));
    }
    let fields = node.fields(&[CALLER_KEYS, &endpoint::KEYS.concat()].concat())?;
    let is_hosted = fields.get("runs_in").is_some();
    let can_call = is_hosted || fields.get("auth").is_some();
    let is_callee = is_hosted || fields.get("url").or(fields.get("command")).is_some();
    if is_hosted {
        let others: Vec<_> = [CALLER_KEYS, &endpoint::KEYS.concat()]
            .concat()
            .into_iter()
            .filter(|key| !HOSTED_KEYS.contains(key))
            .collect();
        reject_keys(
            fields,
            &others,
            "without `runs_in`: a hosted agent has no address or credential of its own",
        )?;
    }
    check_roles(key, fields, can_call, is_callee)?;

    let endpoint = is_callee.then(|| Endpoint::read(key, fields)).transpose()?;

    let starts_tasks = fields.read("starts_tasks", Node::boolean)?.unwrap_or(false);
    if starts_tasks && is_callee {
        return Err(fields
            .require("starts_tasks")?
            .diagnostic(format!(
                "`{name}` can be called and has `starts_tasks`, so it could drop its caller's chain and escape that chain's limits"
            ))
            .help(format!(
                "give its own jobs a second identity, such as `{name}-jobs`, \
                 with its own token and `starts_tasks: true`"
            )));
    }
    let auth = fields.get("auth");
    let subject_jwt = fields.get("subject_jwt").or(auth.and_then(|auth| auth.get("subject_jwt")));
    if let Some(node) = subject_jwt.or(fields.get("chain_ttl")).filter(|_| !starts_tasks) {
        return Err(node.diagnostic(
            "this setting applies only to an origin, so it needs `starts_tasks: true`",
        ));
    }
    let mut user_claims = None;
    for issuer in auth.and_then(|auth| auth.get("jwt")).into_iter().chain(subject_jwt) {
        user_claims = Some(read_issuer_claims(issuer, claims)?);
    }
    Ok(Agent {
        is_anonymous: auth.is_some_and(|auth| auth.text().is_ok_and(|text| text == "anonymous")),
        user_claims,
        name,
        can_call,
        starts_tasks,
        chain_ttl: fields.read("chain_ttl", Node::duration)?.unwrap_or(limits.chain_ttl),
        hosted: Vec::new(),
        endpoint: endpoint.map(Arc::new),
    })
}

pub fn is_agent_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
}

/// Checks each `runs_in`, and tells each host which agents it has.
fn link_hosts(agents: &mut [Agent], section: &Node) -> Result<(), Diagnostic> {
    let can_host = |agent: &Agent| agent.can_call && agent.host().is_none();
    for (key, node) in section.entries()? {
        let Some(node) = node.get("runs_in") else { continue };
        let name = node.text()?;
        match agents.iter_mut().find(|agent| &*agent.name == name && can_host(agent)) {
            Some(host) => host.hosted.push(key.name.as_str().into()),
            None => {
                let hosts = agents.iter().filter(|it| can_host(it)).map(|it| &*it.name);
                return Err(node
                    .diagnostic(format!(
                        "`{name}` is not an agent with `auth`, so nothing can run in it"
                    ))
                    .help(suggest_name(name, hosts)));
            }
        }
    }
    Ok(())
}

/// Checks that the agent has `auth` if it has caller keys, and an address if it has callee keys.
fn check_roles(
    key: &Key,
    fields: Fields<'_>,
    can_call: bool,
    is_callee: bool,
) -> Result<(), Diagnostic> {
    let fail = |what: String| {
        let help = "an agent that calls needs `auth`, and one that is called needs `url` or `command`. One that is part of another's process needs only `runs_in`";
        Err(key.location.diagnostic(format!("`{}` {what}", key.name)).help(help))
    };
    let roles =
        [(CALLER_KEYS.to_vec(), can_call, "auth"), (endpoint::KEYS.concat(), is_callee, "url")];
    for (keys, present, needed) in roles {
        if let Some(unexpected) = keys.iter().find(|key| !present && fields.get(key).is_some()) {
            return fail(format!("has `{unexpected}` but no `{needed}`"));
        }
    }
    if can_call || is_callee { Ok(()) } else { fail("can neither call nor be called".to_owned()) }
}
