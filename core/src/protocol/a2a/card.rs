//! Fetches and rewrites the agent card. Clients send their calls to the URLs in the card, so none
//! of them may bypass the gateway.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{is_protocol_header, member};
use crate::call::{Call, Operation};
use crate::json::Object;
use crate::protocol::{
    CallStatus, CallerView, Decoded, Exchange, Incoming, OutputSchemas, ReplyAnalysis, Signal,
    envelope, url,
};
use crate::refusal::Refusal;
use crate::text::fold_key;
use crate::url::Url;

/// The paths of the card. Clients of A2A 0.2, and some later frameworks, ask for the second.
pub(super) const PATHS: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];
/// Two bindings in two versions need four. The rest is room for aliases.
const MAX_INTERFACES: usize = 16;

/// The members that the gateway removes or rewrites, in any spelling. Signatures are among them
/// because they are not valid for the rewritten card.
const REPLACED_KEYS: &[&str] = &[
    "supportedinterfaces",
    "url",
    "additionalinterfaces",
    "preferredtransport",
    "signatures",
    "security",
    "securityschemes",
    "securityrequirements",
];

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    request.refuse_body()?;
    // The card may be below the agent's `url`, or at any prefix of it up to the origin.
    let Url { origin, path } = &request.address.url;
    let parent = |path: &&str| path.rsplit_once('/').map(|(parent, _)| parent.len());
    let path = path.trim_end_matches('/');
    let prefixes = std::iter::successors(Some(path), |prefix| path.get(..parent(prefix)?));
    let mut urls = prefixes.map(|prefix| format!("{origin}{prefix}{}", request.path));
    let mut outbound = request.to_outbound(is_protocol_header);
    outbound.url = urls.next().unwrap_or_default();
    outbound.fallback_urls = urls.collect();
    Ok(Decoded {
        call: Call::new(Operation::Discover, "card"),
        outbound,
        exchange: Arc::new(Card::from_request(request)),
    })
}

/// The settings needed to rewrite one agent's card.
pub(super) struct Card {
    public_url: String,
    upstream: Url,
    allows_webhooks: bool,
    tenant: Option<String>,
    if_none_match: String,
}

/// One way to reach the agent. `url` is first the URL in the card, and after [`Card::proxied`] the
/// path below the agent.
#[derive(PartialEq)]
struct Interface<'a> {
    url: String,
    binding: &'a str,
    version: &'a str,
    tenant: &'a str,
}

impl Exchange for Card {
    fn if_none_match(&self) -> Option<&str> {
        Some(&self.if_none_match)
    }

    fn extract_result(&self, _message: &Value) -> Option<Value> {
        None
    }

    fn stub(&self, _value: Option<&Value>, _: OutputSchemas<'_>) -> Value {
        Value::Null
    }

    fn read(&self, message: &mut Value, _view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal> {
        let card =
            message.as_object_mut().ok_or_else(|| envelope::unexpected_reply("an agent card"))?;
        let paths = self.rewrite(card);
        let signals =
            vec![Signal::DeclaredPaths(paths), Signal::Finished(CallStatus::succeeded("card"))];
        Ok(ReplyAnalysis { edited: true, signals, ..ReplyAnalysis::default() })
    }
}

impl Card {
    pub(super) fn from_request(request: &Incoming<'_>) -> Self {
        Self {
            public_url: (request.public_url)(),
            upstream: request.address.url.clone(),
            tenant: request.address.tenant.clone(),
            if_none_match: request.header("if-none-match").ok().flatten().unwrap_or("").to_owned(),
            allows_webhooks: !request.address.webhooks.is_empty(),
        }
    }

    /// Returns the paths below the agent's `url` that the card now sends clients to.
    fn rewrite(&self, card: &mut Object) -> Vec<String> {
        let original = card.clone();
        card.retain(|key, _| !REPLACED_KEYS.contains(&fold_key(key).as_str()));
        let (current, legacy) = (
            self.proxied(current_interfaces(&original)),
            self.proxied(legacy_interfaces(&original)),
        );
        let address = |interface: &Interface<'_>| format!("{}{}", self.public_url, interface.url);
        let mut bearer = Object::new();
        if let Some(preferred) = legacy.first() {
            card.insert("url".to_owned(), address(preferred).into());
            card.insert("preferredTransport".to_owned(), preferred.binding.into());
            let all =
                legacy.iter().map(|each| json!({"url": address(each), "transport": each.binding}));
            card.insert("additionalInterfaces".to_owned(), all.collect());
            card.insert("security".to_owned(), json!([{"reachgate": []}]));
            bearer.extend([
                ("type".to_owned(), "http".into()),
                ("scheme".to_owned(), "Bearer".into()),
            ]);
        }
        if !current.is_empty() || legacy.is_empty() {
            let all = current.iter().map(|each| {
                let mut interface = json!({
                    "url": address(each), "protocolBinding": each.binding,
                    "protocolVersion": each.version, "tenant": each.tenant,
                });
                if let Some(members) = interface.as_object_mut() {
                    members.retain(|_, value| value != "");
                }
                interface
            });
            card.insert("supportedInterfaces".to_owned(), all.collect());
            card.insert("securityRequirements".to_owned(), json!([{"schemes": {"reachgate": {}}}]));
            bearer.insert("httpAuthSecurityScheme".to_owned(), json!({"scheme": "Bearer"}));
        }
        card.insert("securitySchemes".to_owned(), json!({"reachgate": bearer}));
        let skills = card.get_mut("skills").and_then(Value::as_array_mut).into_iter().flatten();
        for skill in skills.filter_map(Value::as_object_mut) {
            skill.retain(|key, _| !key.starts_with("security"));
        }
        if let Some(push) =
            card.get_mut("capabilities").and_then(|c| c.get_mut("pushNotifications"))
        {
            *push = (*push == true && self.allows_webhooks).into();
        }
        current
            .into_iter()
            .chain(legacy)
            .map(|each| each.url)
            .filter(|path| !path.is_empty())
            .collect()
    }

    /// Returns the interfaces that the gateway can proxy, each with its path below the agent.
    fn proxied<'a>(&'a self, mut offered: Vec<Interface<'a>>) -> Vec<Interface<'a>> {
        offered.retain(|interface| matches!(interface.binding, "JSONRPC" | "HTTP+JSON"));
        if let Some(tenant) = &self.tenant {
            offered.retain(|each| {
                each.version.starts_with('1') && ["", tenant].contains(&each.tenant)
            });
            for each in &mut offered {
                each.tenant = tenant;
            }
        }
        offered.truncate(MAX_INTERFACES);
        // Agents often advertise another host than their `url`. Then only the paths can be compared.
        let has_matching_address =
            offered.iter().any(|interface| self.path_below_agent(&interface.url).is_some());
        let mut proxied: Vec<Interface<'_>> = Vec::new();
        for interface in offered {
            let guess = || {
                let is_first = proxied
                    .iter()
                    .all(|p| (p.binding, p.version) != (interface.binding, interface.version));
                let path = Url::parse(&interface.url).map(|url| url.path).unwrap_or_default();
                (is_first && !has_matching_address)
                    .then(|| self.upstream.strip_base_path(&path).unwrap_or("").to_owned())
            };
            let path = self.path_below_agent(&interface.url).or_else(guess);
            let path = path.filter(|path| path.len() <= 200 && url::parse_segments(path).is_ok());
            let interface = path.map(|url| Interface { url, ..interface });
            proxied.extend(interface.filter(|interface| !proxied.contains(interface)));
        }
        proxied
    }

    /// Returns the path below the agent, if `address` is at or below the agent's `url` or already
    /// points to the gateway.
    fn path_below_agent(&self, address: &str) -> Option<String> {
        let url = Url::parse(address)?;
        let gateway = Url::parse(&self.public_url).filter(|gateway| gateway.origin == url.origin);
        if let Some(rest) =
            gateway.and_then(|gateway| gateway.strip_base_path(&url.path).map(str::to_owned))
        {
            return Some(if rest == "/" { String::new() } else { rest });
        }
        let is_local = url.is_loopback() || matches!(url.host(), "0.0.0.0" | "[::]");
        let without_host = |url: &Url| url.origin.replacen(url.host(), "", 1);
        let is_upstream = url.origin == self.upstream.origin
            || (is_local && without_host(&url) == without_host(&self.upstream));
        if is_upstream { self.upstream.strip_base_path(&url.path).map(str::to_owned) } else { None }
    }
}

fn str_or<'a>(value: Option<&'a Value>, default: &'a str) -> &'a str {
    value.and_then(Value::as_str).unwrap_or(default)
}

fn array_member<'a>(card: &'a Object, key: &str) -> impl Iterator<Item = &'a Value> {
    member(card, key).and_then(Value::as_array).into_iter().flatten()
}

fn current_interfaces(card: &Object) -> Vec<Interface<'_>> {
    let all = array_member(card, "supportedInterfaces").map(|each| Interface {
        url: str_or(each.get("url"), "").to_owned(),
        binding: str_or(each.as_object().and_then(|it| member(it, "protocolBinding")), ""),
        version: str_or(each.as_object().and_then(|it| member(it, "protocolVersion")), ""),
        tenant: str_or(each.get("tenant"), ""),
    });
    all.filter(|each| matches!(each.version.split('.').next(), Some("" | "0" | "1"))).collect()
}

/// Returns the interfaces of a 0.3 card, with the preferred one first.
fn legacy_interfaces(card: &Object) -> Vec<Interface<'_>> {
    let preferred = (card.get("url"), member(card, "preferredTransport"));
    let others = array_member(card, "additionalInterfaces")
        .map(|each| (each.get("url"), each.get("transport")));
    let all = std::iter::once(preferred).chain(others).filter(|(url, _)| url.is_some());
    all.map(|(url, binding)| Interface {
        url: str_or(url, "").to_owned(),
        binding: str_or(binding, "JSONRPC"),
        version: "",
        tenant: "",
    })
    .collect()
}
