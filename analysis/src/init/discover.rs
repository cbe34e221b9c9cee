//! Finds out what kind of agent is at an address, and writes its entry for the file.

use std::collections::BTreeMap;
use std::path::Path;

use http::StatusCode;
use reachgate_client::connection::Connection;
use reachgate_client::error::ClientError;
use reachgate_core::document::{Document, Variables};
use reachgate_core::json::Object;
use reachgate_core::pin::Definition;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::lenient;
use reachgate_core::url::Url;
use reachgate_core::yaml::{Diagnostic, Node, OutputNode, Source};
use serde_json::{Value, json};

use super::client::{DiscoveryClient, describe_error};
use super::{
    DiscoveredCapability, card, mcp, openapi, to_comment_line, to_variable_name, unique_name,
};

const MAX_CAPABILITIES: usize = 2000;

/// What `init` found out about one agent.
pub struct DiscoveredAgent {
    pub name: String,
    pub protocol: &'static str,
    /// What was left out of the file, and why.
    pub notes: Vec<String>,
    /// `url` and the keys of its protocol.
    pub(super) settings: Object,
    pub(super) comments: Vec<String>,
    pub(super) capabilities: Vec<DiscoveredCapability>,
    /// The keys whose values refer to variables. They take the place of those in `settings`.
    pub(super) references: Object,
    /// The variables to save in reachgate.env.
    pub(super) variables: BTreeMap<String, String>,
}

/// Asks an agent to describe itself. `address` is a URL, or a file with an agent card or an OpenAPI
/// document. `key` names the variable that holds a bearer token.
pub async fn discover(
    name: &str,
    address: &str,
    key: Option<&str>,
    config: &Path,
) -> Result<DiscoveredAgent, Diagnostic> {
    let variables = Variables::load_for_config(config)?;
    let bearer = key.map(|key| {
        let unset = Diagnostic::new(format!(
            "the `--key` for `{name}` does not name a variable that is set"
        ))
        .help(format!("export the key, and give the variable's name: --key {name}=VARIABLE"));
        variables.get(key).filter(|_| Variables::is_valid_name(key)).ok_or(unset)
    });
    let query =
        address.split_once('?').map(|(_, query)| query.to_owned()).filter(|it| !it.is_empty());
    let client = DiscoveryClient::new(bearer.transpose()?, query.clone());
    let found = match Url::parse(address) {
        Some(url) => client.probe(&url.to_full_url(), &url).await,
        None if Path::new(address).is_file() => {
            from_document(&parse(&Source::read(Path::new(address))?)?, None)
                .map_err(|cause| vec![(None, ClientError::InvalidReply(cause))])
        }
        None => {
            return Err(Diagnostic::new(format!(
                "the `--from` value for `{name}` is neither an http or https address nor a file"
            ))
            .help("write the full URL without a user name, such as `http://127.0.0.1:9001`"));
        }
    };
    let mut agent = found.map_err(|failures| {
        let needs_auth = failures.iter().any(|(_, error)| {
            matches!(
                error,
                ClientError::Status {
                    status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
                    ..
                }
            )
        });
        let describe = |(how, error): &FailedAttempt| match how {
            Some(how) => format!("{how}, {}", describe_error(error)),
            None => describe_error(error),
        };
        let causes: Vec<String> = failures.iter().map(describe).collect();
        let help = if needs_auth {
            format!("if it needs a bearer token, add --key {name}=VARIABLE")
        } else {
            "give an A2A agent's address, an MCP endpoint, or an OpenAPI document".to_owned()
        };
        Diagnostic::new(format!("could not get a description of `{name}`: {}", causes.join("; ")))
            .help(help)
    })?;
    agent.name = name.to_owned();
    // The query string of an OpenAPI document's URL does not apply to the service that it
    // describes.
    if let Some((query, Value::String(url))) =
        query.filter(|_| agent.protocol != "http").zip(agent.settings.get("url"))
    {
        let variable = format!("{}_QUERY", to_variable_name(name));
        agent.references.insert(
            "url".to_owned(),
            format!("{}?${{{variable}}}", url.replace("${", "$${")).into(),
        );
        agent.variables.insert(variable, query);
    }
    agent.references.extend(
        key.map(|key| {
            ("headers".to_owned(), json!({"Authorization": format!("Bearer ${{{key}}}")}))
        }),
    );
    agent.finish();
    Ok(agent)
}

fn parse(source: &std::sync::Arc<Source>) -> Result<Value, Diagnostic> {
    match lenient::parse(source.text().as_bytes()) {
        Some(json) => Ok(json.value),
        None => Ok(Node::parse_lenient(source)?.to_json()),
    }
}

fn from_document(document: &Value, source_url: Option<&Url>) -> Result<DiscoveredAgent, String> {
    if document.get("openapi").or(document.get("swagger")).is_some() {
        return openapi::read(document, source_url);
    }
    card::read(document, source_url)
        .ok_or_else(|| "it is neither an agent card nor an OpenAPI document".to_owned())
}

/// What an address was tried as, if it was tried as several things, and why that failed.
type FailedAttempt = (Option<&'static str>, ClientError);

impl DiscoveryClient {
    /// Tries the address as each kind of agent. The error lists why each attempt failed.
    async fn probe(&self, address: &str, url: &Url) -> Result<DiscoveredAgent, Vec<FailedAttempt>> {
        let is_document =
            [".json", ".yaml", ".yml"].iter().any(|extension| url.path.ends_with(extension));
        if is_document {
            return self.fetch_document(address).await.map_err(|error| vec![(None, error)]);
        }
        let cards = |base: &str| {
            [card::PATH, card::LEGACY_PATH]
                .map(|path| ("as an A2A agent", Some(format!("{base}{path}"))))
        };
        let documents = [address.to_owned(), format!("{}/openapi.json", url.to_base_url())]
            .map(|location| ("as an OpenAPI document", Some(location)));
        let at_origin = cards(&url.origin).into_iter().filter(|_| url.to_base_url() != url.origin);
        let mut failures: Vec<FailedAttempt> = Vec::new();
        for (how, location) in cards(&url.to_base_url())
            .into_iter()
            .chain([("as an MCP server", None)])
            .chain(documents)
            .chain(at_origin)
        {
            let found = match location {
                Some(location) => self.fetch_document(&location).await,
                None => {
                    mcp::discover(&Connection {
                        transport: self,
                        base: url.to_full_url(),
                        token: None,
                        task: None,
                    })
                    .await
                }
            };
            match found {
                Ok(found) => return Ok(found),
                Err(error @ ClientError::Unreachable(_)) if failures.is_empty() => {
                    return Err(vec![(None, error)]);
                }
                Err(error) if failures.iter().all(|(tried, _)| *tried != Some(how)) => {
                    failures.push((Some(how), error))
                }
                Err(_) => {}
            }
        }
        Err(failures)
    }

    async fn fetch_document(&self, location: &str) -> Result<DiscoveredAgent, ClientError> {
        let body = self.get(location).await?;
        let document = parse(&Source::new("the reply", &String::from_utf8_lossy(&body))).map_err(
            |diagnostic| {
                let cause = to_comment_line(diagnostic.message());
                ClientError::InvalidReply(format!("the reply is neither JSON nor YAML: {cause}"))
            },
        )?;
        from_document(&document, Url::parse(location).as_ref()).map_err(ClientError::InvalidReply)
    }
}

impl DiscoveredAgent {
    pub(super) fn new(protocol: &'static str, url: &str) -> Self {
        let settings = [("url", url), ("protocol", protocol)]
            .into_iter()
            .map(|(key, text)| (key.to_owned(), text.into()))
            .collect();
        Self {
            name: String::new(),
            protocol,
            notes: Vec::new(),
            settings,
            comments: Vec::new(),
            capabilities: Vec::new(),
            references: Object::new(),
            variables: BTreeMap::new(),
        }
    }

    pub(super) fn example_agent() -> Self {
        let comments = vec!["An agent that takes A2A messages and calls others. Put your own here, or use `init --from`.".to_owned()];
        Self { name: "assistant".to_owned(), comments, ..Self::new("a2a", "http://127.0.0.1:9001") }
    }

    pub(super) fn example_tools() -> Self {
        let comments = [
            "A server of tools: `mcp`, `jsonrpc` or `http`. `learn` adds the capabilities that it sees used.",
            "Give its key to the gateway alone: headers: {Authorization: \"Bearer ${TOOLS_KEY}\"}",
        ];
        Self {
            name: "tools".to_owned(),
            comments: comments.map(str::to_owned).into(),
            ..Self::new("mcp", "http://127.0.0.1:9002/mcp")
        }
    }

    pub(super) fn calls_onward(&self) -> bool {
        self.protocol == "a2a"
    }

    pub fn capability_count(&self) -> usize {
        self.capabilities.len().max(usize::from(self.calls_onward()))
    }

    /// How many of its capabilities the agent describes as read-only.
    pub fn read_only_hint_count(&self) -> usize {
        self.capabilities.iter().filter(|discovered| discovered.read_only_hint.is_some()).count()
    }

    pub(super) fn write(&self, agent: &mut OutputNode) {
        for comment in self.comments.iter().chain(&self.notes) {
            agent.comment(comment);
        }
        for (key, value) in &self.settings {
            agent.set(key, OutputNode::literal(value));
        }
        for (key, value) in &self.references {
            agent.set(key, OutputNode::verbatim(value));
        }
        for DiscoveredCapability {
            name, settings, description, read_only_hint, unchecked, ..
        } in &self.capabilities
        {
            let capability = agent
                .entry("capabilities")
                .set(name, OutputNode::literal(&settings.clone().into()));
            if let Some(text) = description.as_deref().map(to_comment_line)
                && !text.is_empty()
            {
                capability.comment(text);
            }
            if !unchecked.is_empty() {
                let unchecked: Vec<&str> = unchecked.iter().map(String::as_str).collect();
                capability.comment(format!("Not checked: {}.", unchecked.join("; ")));
            }
            if let Some(hint) = read_only_hint {
                capability.comment(format!(
                    "To confirm: {hint}. If it changes nothing, make its `effect` `read`."
                ));
            }
        }
    }

    /// The definitions of its tools, as they are pinned.
    pub fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.capabilities.iter().flat_map(|capability| &capability.definition)
    }

    pub(super) fn finish(&mut self) {
        self.retain_loadable();
        self.note_unchecked();
    }

    fn note_unchecked(&mut self) {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for what in self.capabilities.iter().flat_map(|discovered| &discovered.unchecked) {
            *counts.entry(what).or_default() += 1;
        }
        self.notes.extend(counts.into_iter().map(|(what, count)| {
            let noun = if count == 1 { "capability" } else { "capabilities" };
            format!("Not checked in {count} {noun}: {what}.")
        }));
    }

    /// Drops the capabilities that do not load, so that one bad description does not fail the whole
    /// file.
    fn retain_loadable(&mut self) {
        let mut candidates = std::mem::take(&mut self.capabilities);
        if candidates.len() > MAX_CAPABILITIES {
            self.notes.push(format!(
                "Left out: all but the first {MAX_CAPABILITIES} of its {} capabilities.",
                candidates.len()
            ));
            candidates.truncate(MAX_CAPABILITIES);
        }
        let mut kept: Vec<std::sync::Arc<reachgate_core::catalog::Capability>> = Vec::new();
        for mut discovered in candidates {
            discovered.name = unique_name(&discovered.name, &|name| {
                self.capabilities.iter().any(|earlier| earlier.name == name)
            });
            discovered.settings.retain(|key, value| key != "method" || *value != *discovered.name);
            let loaded = self.load(&discovered).and_then(|capability| {
                let clashes = kept.iter().any(|earlier| earlier.clashes_with(&capability));
                if clashes {
                    Err("an earlier capability matches the same calls".to_owned())
                } else {
                    Ok(capability)
                }
            });
            match loaded {
                Ok(capability) => {
                    kept.push(capability);
                    self.capabilities.push(discovered);
                }
                Err(cause) => self.notes.push(format!(
                    "Left out: `{}`, since {}.",
                    discovered.name,
                    to_comment_line(&cause)
                )),
            }
        }
    }

    fn load(
        &self,
        discovered: &DiscoveredCapability,
    ) -> Result<std::sync::Arc<reachgate_core::catalog::Capability>, String> {
        let agent = json!({"url": null, "protocol": self.protocol, "capabilities": {&discovered.name: discovered.settings}});
        let text =
            OutputNode::literal(&json!({"version": 1, "agents": {"agent": agent}})).to_flow();
        let policy =
            Document::parse(Source::new("", &text), Path::new(""), Variables::from_fn(|_| None))
                .and_then(|document| Policy::read(&document))
                .map_err(|diagnostic| diagnostic.message().to_owned())?;
        // The agent chooses the name, so it must not become a wildcard that matches every method.
        policy
            .capabilities()
            .first()
            .filter(|capability| !capability.method().contains('*'))
            .cloned()
            .ok_or_else(|| "its name is a wildcard".to_owned())
    }
}
