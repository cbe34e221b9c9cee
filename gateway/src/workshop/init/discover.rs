//! Finds out what kind of agent is at an address, and writes its entry for the file.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::asker::{Asker, UNREACHABLE, successful};
use super::{Offer, card, free_name, in_variable_name, mcp, openapi, remark};
use crate::config::{Config, Url, Variables};
use crate::json::Object;
use crate::protocol::lenient;
use crate::yaml::{Draft, Node, Problem, Source};

const MOST_CAPABILITIES: usize = 2000;

/// What `init` found out about one agent.
pub struct Described {
    pub name: String,
    pub protocol: &'static str,
    /// What was left out of the file, and why.
    pub notes: Vec<String>,
    /// `url` and the keys of its protocol.
    pub(super) keys: Object,
    pub(super) comments: Vec<String>,
    pub(super) offers: Vec<Offer>,
    /// The name of the variable that holds the agent's credential.
    key: Option<String>,
    /// The query string of the given address, if every request needs it. It may hold a credential.
    query: Option<String>,
}

/// Asks an agent to describe itself. `address` is a URL, or a file with an agent card or an OpenAPI
/// document. `key` names the variable that holds a bearer token.
pub async fn describe(
    name: &str,
    address: &str,
    key: Option<&str>,
    config: &Path,
) -> Result<Described, Problem> {
    let variables = Variables::beside(config)?;
    let bearer = key.map(|key| {
        let unset =
            Problem::new(format!("the `--key` for `{name}` does not name a variable that is set"))
                .help(format!(
                    "export the key, and give the variable's name: --key {name}=VARIABLE"
                ));
        variables.get(key).filter(|_| Variables::is_name(key)).ok_or(unset)
    });
    let query =
        address.split_once('?').map(|(_, query)| query.to_owned()).filter(|it| !it.is_empty());
    let asker = Asker::direct(bearer.transpose()?, query.clone());
    let found = match Url::parse(address) {
        Some(url) => asker.search(&url.whole(), &url).await,
        None if Path::new(address).is_file() => {
            of_document(&parse(&Source::read(Path::new(address))?)?, None)
                .map_err(|cause| vec![cause])
        }
        None => {
            return Err(Problem::new(format!(
                "the `--from` value for `{name}` is neither an http or https address nor a file"
            ))
            .help("write the full URL without a user name, such as `http://127.0.0.1:9001`"));
        }
    };
    let mut described = found.map_err(|causes| {
        let is_locked =
            causes.iter().any(|cause| cause.contains(" 401 ") || cause.contains(" 403 "));
        let help = if is_locked {
            format!("if it needs a bearer token, add --key {name}=VARIABLE")
        } else {
            "give an A2A agent's address, an MCP endpoint, or an OpenAPI document".to_owned()
        };
        Problem::new(format!("could not get a description of `{name}`: {}", causes.join("; ")))
            .help(help)
    })?;
    (described.name, described.key) = (name.to_owned(), key.map(str::to_owned));
    // The query string of an OpenAPI document's URL does not apply to the service that it
    // describes.
    described.query = query.filter(|_| described.protocol != "http");
    described.keep_what_loads();
    described.note_unchecked();
    Ok(described)
}

fn parse(source: &std::sync::Arc<Source>) -> Result<Value, Problem> {
    match lenient::parse(source.text().as_bytes()) {
        Some(json) => Ok(json.value),
        None => Ok(Node::parse_foreign(source)?.to_json()),
    }
}

fn of_document(document: &Value, at: Option<&Url>) -> Result<Described, String> {
    if document.get("openapi").or(document.get("swagger")).is_some() {
        return openapi::read(document, at);
    }
    card::read(document, at)
        .ok_or_else(|| "it is neither an agent card nor an OpenAPI document".to_owned())
}

impl Asker {
    /// Tries the address as each kind of agent. The error lists why each attempt failed.
    async fn search(&self, address: &str, url: &Url) -> Result<Described, Vec<String>> {
        let is_document =
            [".json", ".yaml", ".yml"].iter().any(|ending| url.path.ends_with(ending));
        if is_document {
            return self.read(address).await.map_err(|cause| vec![cause]);
        }
        let cards = |base: &str| {
            [card::PATH, card::LEGACY_PATH]
                .map(|path| ("as an A2A agent", Some(format!("{base}{path}"))))
        };
        let documents = [address.to_owned(), format!("{}/openapi.json", url.trimmed())]
            .map(|place| ("as an OpenAPI document", Some(place)));
        let at_origin = cards(&url.origin).into_iter().filter(|_| url.trimmed() != url.origin);
        let mut causes: Vec<(&str, String)> = Vec::new();
        for (how, place) in cards(&url.trimmed())
            .into_iter()
            .chain([("as an MCP server", None)])
            .chain(documents)
            .chain(at_origin)
        {
            let found = match place {
                Some(place) => self.read(&place).await,
                None => mcp::read(self, url).await,
            };
            match found {
                Ok(found) => return Ok(found),
                Err(cause) if causes.is_empty() && cause.starts_with(UNREACHABLE) => {
                    return Err(vec![cause]);
                }
                Err(cause) if causes.iter().all(|(tried, _)| *tried != how) => {
                    causes.push((how, cause))
                }
                Err(_) => {}
            }
        }
        Err(causes.into_iter().map(|(how, cause)| format!("{how}, {cause}")).collect())
    }

    async fn read(&self, place: &str) -> Result<Described, String> {
        let reply = successful(
            self.send(
                "GET",
                place,
                &[("accept", "application/json, application/yaml")],
                String::new(),
            )
            .await?,
        )?;
        let document = parse(&Source::new("the reply", &String::from_utf8_lossy(reply.body())))
            .map_err(|problem| {
                format!("the reply is neither JSON nor YAML: {}", remark(problem.message()))
            })?;
        of_document(&document, Url::parse(place).as_ref())
    }
}

impl Described {
    pub(super) fn new(protocol: &'static str, url: &str) -> Self {
        let keys = [("url", url), ("protocol", protocol)]
            .into_iter()
            .map(|(key, text)| (key.to_owned(), text.into()))
            .collect();
        Self {
            name: String::new(),
            protocol,
            notes: Vec::new(),
            keys,
            comments: Vec::new(),
            offers: Vec::new(),
            key: None,
            query: None,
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

    pub fn capabilities(&self) -> usize {
        self.offers.len().max(usize::from(self.calls_onward()))
    }

    /// How many of its capabilities the agent describes as read-only.
    pub fn hints(&self) -> usize {
        self.offers.iter().filter(|offer| offer.read_only_hint.is_some()).count()
    }

    pub(super) fn write(&self, agent: &mut Draft) {
        for comment in self.comments.iter().chain(&self.notes) {
            agent.comment(comment);
        }
        for (key, value) in &self.keys {
            agent.set(key, Draft::literal(value));
        }
        if let Some(((variable, _), Value::String(url))) =
            self.query_variable().zip(self.keys.get("url"))
        {
            let url = format!("{}?${{{variable}}}", url.replace("${", "$${"));
            agent.entry("url").replace(Draft::verbatim(&url.into()));
        }
        if let Some(key) = &self.key {
            agent.set(
                "headers",
                Draft::verbatim(&json!({"Authorization": format!("Bearer ${{{key}}}")})),
            );
        }
        for Offer { name, keys, description, read_only_hint, unchecked } in &self.offers {
            let capability =
                agent.entry("capabilities").set(name, Draft::literal(&keys.clone().into()));
            if let Some(text) = description.as_deref().map(remark)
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

    pub(super) fn query_variable(&self) -> Option<(String, String)> {
        Some((format!("{}_QUERY", in_variable_name(&self.name)), self.query.clone()?))
    }

    fn note_unchecked(&mut self) {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for what in self.offers.iter().flat_map(|offer| &offer.unchecked) {
            *counts.entry(what).or_default() += 1;
        }
        self.notes.extend(counts.into_iter().map(|(what, count)| {
            let noun = if count == 1 { "capability" } else { "capabilities" };
            format!("Not checked in {count} {noun}: {what}.")
        }));
    }

    /// Drops the capabilities that do not load, so that one bad description does not fail the whole
    /// file.
    fn keep_what_loads(&mut self) {
        let mut offers = std::mem::take(&mut self.offers);
        if offers.len() > MOST_CAPABILITIES {
            self.notes.push(format!(
                "Left out: all but the first {MOST_CAPABILITIES} of its {} capabilities.",
                offers.len()
            ));
            offers.truncate(MOST_CAPABILITIES);
        }
        let mut kept: Vec<std::sync::Arc<crate::Capability>> = Vec::new();
        for mut offer in offers {
            offer.name = free_name(&offer.name, &|name| {
                self.offers.iter().any(|earlier| earlier.name == name)
            });
            offer.keys.retain(|key, value| key != "method" || *value != *offer.name);
            let loaded = self.load(&offer).and_then(|capability| {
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
                    self.offers.push(offer);
                }
                Err(cause) => self.notes.push(format!(
                    "Left out: `{}`, since {}.",
                    offer.name,
                    remark(&cause)
                )),
            }
        }
    }

    fn load(&self, offer: &Offer) -> Result<std::sync::Arc<crate::Capability>, String> {
        let agent = json!({"url": "http://offline.invalid", "protocol": self.protocol, "capabilities": {&offer.name: offer.keys}});
        let text = Draft::literal(&json!({"version": 1, "agents": {"agent": agent}})).flow();
        let config = Config::compile(&Source::new("", &text), Path::new(""), &|_| None)
            .map_err(|problem| problem.message().to_owned())?;
        // The agent chooses the name, so it must not become a wildcard that matches every method.
        config
            .capabilities()
            .first()
            .filter(|capability| !capability.method().contains('*'))
            .cloned()
            .ok_or_else(|| "its name is a wildcard".to_owned())
    }
}
