//! Finds out what is at an address, and writes that down as an agent.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};

use super::{Offer, card, free_name, mcp, openapi, remark};
use crate::config::{Config, Url, Variables};
use crate::forward::Services;
use crate::json::Object;
use crate::yaml::{Draft, Node, Problem, Source};

const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_DOCUMENT: usize = 32 << 20;
const MOST_CAPABILITIES: usize = 2000;

pub struct Described {
    pub name: String,
    pub protocol: &'static str,
    /// What could not be written down, and why.
    pub notes: Vec<String>,
    /// `url` and the keys of its protocol.
    pub(super) keys: Object,
    pub(super) comments: Vec<String>,
    pub(super) offers: Vec<Offer>,
    /// The variable with the credential that it wants.
    key: Option<String>,
}

/// Asks only at the address that the operator gave, and follows no redirect.
pub(super) struct Asker {
    services: Services,
    bearer: Option<String>,
}

/// `address` is a URL, or a file with a card or an OpenAPI document. `key` names a variable.
pub async fn describe(
    name: &str,
    address: &str,
    key: Option<&str>,
    config: &Path,
) -> Result<Described, Problem> {
    let variables = Variables::beside(config)?;
    let bearer = key.map(|key| {
        let unset = Problem::new(format!("the key of `{name}` is not in a variable that is set"))
            .help(format!("export it, and give the variable's name: --key {name}=VARIABLE"));
        variables.get(key).filter(|_| Variables::is_name(key)).ok_or(unset)
    });
    let asker = Asker { services: Services::default(), bearer: bearer.transpose()? };
    let found = match Url::parse(address) {
        Some(url) => asker.search(address, &url).await,
        None if Path::new(address).is_file() => {
            of_document(&Node::parse(&Source::read(Path::new(address))?)?.to_json(), None)
                .map_err(|cause| vec![cause])
        }
        None => {
            return Err(Problem::new(format!(
                "what is given for `{name}` is neither an http or https address nor a file"
            ))
            .help("write it whole and without a user name, such as `http://127.0.0.1:9001`"));
        }
    };
    let mut described = found.map_err(|causes| {
        let is_locked =
            causes.iter().any(|cause| cause.contains(" 401 ") || cause.contains(" 403 "));
        let help = if is_locked {
            format!("if it wants a bearer token, add --key {name}=VARIABLE")
        } else {
            "give an A2A agent's address, an MCP endpoint, or an OpenAPI document".to_owned()
        };
        Problem::new(format!("found nothing to read for `{name}`: {}", causes.join("; ")))
            .help(help)
    })?;
    (described.name, described.key) = (name.to_owned(), key.map(str::to_owned));
    described.keep_what_loads();
    Ok(described)
}

fn of_document(document: &Value, at: Option<&Url>) -> Result<Described, String> {
    if document.get("openapi").or(document.get("swagger")).is_some() {
        return openapi::read(document, at);
    }
    card::read(document, at)
        .ok_or_else(|| "it is neither an agent card nor an OpenAPI document".to_owned())
}

impl Asker {
    /// Or what each try gave.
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
        let text = String::from_utf8_lossy(reply.body());
        let document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .ok()
            .or_else(|| serde_saphyr::from_str(&text).ok());
        of_document(
            &document.ok_or("the reply is neither JSON nor YAML")?,
            Url::parse(place).as_ref(),
        )
    }

    pub(super) async fn send(
        &self,
        verb: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Response<Bytes>, String> {
        let bearer = self.bearer.as_ref().map(|token| format!("Bearer {}", token.trim()));
        let headers = headers
            .iter()
            .copied()
            .chain(bearer.as_deref().map(|bearer| ("authorization", bearer)));
        let request = headers
            .fold(Request::builder().method(verb).uri(url), |request, (name, value)| {
                request.header(name, value)
            });
        let request = request.body(body).map_err(|_| "the address or the key cannot be sent")?;
        self.services
            .send(request, TIMEOUT, LARGEST_DOCUMENT)
            .await
            .map_err(|cause| format!("{UNREACHABLE}: {cause}"))
    }
}

const UNREACHABLE: &str = "it cannot be reached";

pub(super) fn successful(reply: Response<Bytes>) -> Result<Response<Bytes>, String> {
    match reply.status() {
        status if status.is_success() => Ok(reply),
        status if status.is_redirection() => {
            Err(format!("it answered {status}: give the address that it redirects to"))
        }
        status => Err(format!("it answered {status}")),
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

    /// How many of them it says only read.
    pub fn hints(&self) -> usize {
        self.offers.iter().filter(|offer| offer.read_only_hint.is_some()).count()
    }

    pub(super) fn write(&self, agent: &mut Draft) {
        self.comments.iter().chain(&self.notes).for_each(|comment| _ = agent.comment(comment));
        self.keys.iter().for_each(|(key, value)| _ = agent.set(key, Draft::literal(value)));
        if let Some(key) = &self.key {
            agent.set(
                "headers",
                Draft::verbatim(&json!({"Authorization": format!("Bearer ${{{key}}}")})),
            );
        }
        for Offer { name, keys, description, read_only_hint } in &self.offers {
            let capability =
                agent.entry("capabilities").set(name, Draft::literal(&keys.clone().into()));
            description
                .iter()
                .map(|text| remark(text))
                .filter(|text| !text.is_empty())
                .for_each(|text| _ = capability.comment(text));
            if let Some(hint) = read_only_hint {
                capability.comment(format!(
                    "To confirm: {hint}. If it changes nothing, make its `effect` `read`."
                ));
            }
        }
    }

    /// One odd description costs its own capability, and not the whole file.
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
                    Err("an earlier one has its address".to_owned())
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
        // A name of the agent's choosing must not come to stand for all others.
        config
            .capabilities()
            .first()
            .filter(|capability| !capability.method().contains('*'))
            .cloned()
            .ok_or_else(|| "its name is a wildcard".to_owned())
    }
}
