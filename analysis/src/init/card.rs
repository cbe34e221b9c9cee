//! Describes an A2A agent from its agent card.

use reachgate_core::url::Url;
use serde_json::Value;

use super::{DiscoveredAgent, to_comment_line};

pub(super) const PATH: &str = "/.well-known/agent-card.json";
pub(super) const LEGACY_PATH: &str = "/.well-known/agent.json";
const MAX_SKILLS: usize = 10;

/// Reads an agent card. `source_url` is where it was fetched from, and overrides the host that it names.
pub(super) fn read(card: &Value, source_url: Option<&Url>) -> Option<DiscoveredAgent> {
    let list = |key: &str| card.get(key).and_then(Value::as_array).into_iter().flatten();
    let interfaces = list("supportedInterfaces").chain([card]).chain(list("additionalInterfaces"));
    let is_proxied = |interface: &&Value| {
        let binding = ["protocolBinding", "transport", "preferredTransport"]
            .iter()
            .find_map(|key| interface.get(key)?.as_str());
        matches!(binding, None | Some("JSONRPC" | "HTTP+JSON"))
    };
    let offered: Vec<Url> = interfaces
        .filter(is_proxied)
        .filter_map(|interface| Url::parse(interface.get("url")?.as_str()?))
        .collect();
    let first = offered.first().filter(|_| {
        card.get("name").is_some() && card.get("skills").or(card.get("capabilities")).is_some()
    })?;
    let base = source_url.map(|source_url| Url {
        origin: source_url.origin.clone(),
        path: source_url
            .path
            .rsplit_once("/.well-known/")
            .map_or(first.path.as_str(), |(base, _)| base)
            .to_owned(),
    });
    let base = base.unwrap_or_else(|| first.clone());
    let mut paths: Vec<&str> = offered
        .iter()
        .filter_map(|url| base.strip_base_path(&url.path))
        .filter(|path| !["", "/"].contains(path))
        .collect();
    paths.sort_unstable();
    paths.dedup();
    paths.retain(|path| reachgate_core::protocol::url::parse_segments(path).is_ok());

    let mut agent = DiscoveredAgent::new("a2a", &base.to_full_url());
    if !paths.is_empty() {
        agent.settings.insert("interfaces".to_owned(), paths.into());
    }
    let text = |value: &Value, key: &str| {
        value.get(key).and_then(Value::as_str).map(to_comment_line).filter(|text| !text.is_empty())
    };
    agent.comments.extend(text(card, "description"));
    let skills: Vec<String> = list("skills")
        .filter_map(|skill| text(skill, "name").or_else(|| text(skill, "id")))
        .collect();
    if !skills.is_empty() {
        agent.comments.push(format!(
            "Skills: {}. An A2A message does not name a skill, so the agent's only capability is `message`.",
            reachgate_core::text::join_truncated(&skills, MAX_SKILLS)
        ));
    }
    Some(agent)
}
