//! Strips secrets, addresses and programs from the file, for commands that need only the policy.

use std::path::Path;
use std::sync::Arc;

use super::{Config, Variables, parent_dir};
use crate::yaml::{Diagnostic, Node, Source};

/// Replaces every real address. The `.invalid` domain never resolves.
pub(super) const PLACEHOLDER_URL: &str = "https://offline.invalid";
const DEPLOYMENT_KEYS: &[&str] = &[
    "listen",
    "public_url",
    "tls",
    "allowed_hosts",
    "allowed_origins",
    "data_dir",
    "state",
    "audit",
    "admin",
    "telemetry",
];
const CONNECTION_KEYS: &[&str] = &[
    "canary",
    "command",
    "env",
    "sandbox",
    "tls",
    "pass_headers",
    "interfaces",
    "tenant",
    "allow_webhooks",
    "allow_file_urls",
    "allow_redirects",
];

impl Config {
    /// Compiles the policy alone. The result can decide calls but cannot send them.
    pub(crate) fn compile_offline(
        mut root: Node,
        source: &Arc<Source>,
        path: &Path,
        variables: &Variables,
    ) -> Result<Self, Diagnostic> {
        // Check for unknown keys before stripping any, so that a typo gets the right suggestion.
        root.fields(super::KEYS)?;
        strip(&mut root);
        Self::compile_tree(root, source, parent_dir(path), &|name| variables.get(name))
    }
}

/// Replaces an agent's token or certificate with a placeholder token that is unique to the agent.
pub(super) fn set_placeholder_token(name: &str, auth: &mut Node) {
    auth.retain(|key, _| key != "certificate");
    auth.set("token", &format!("offline-{}", crate::text::hex(name.as_bytes())));
}

/// Removes or replaces every setting that belongs to the deployment and not to the policy.
pub(super) fn strip(root: &mut Node) {
    root.retain(|key, _| !DEPLOYMENT_KEYS.contains(&key));
    for (name, agent) in root.get_mut("agents").into_iter().flat_map(Node::entries_mut) {
        strip_caller(name, agent);
        strip_callee(agent);
    }
    for rule in root.get_mut("rules").into_iter().flat_map(Node::items_mut) {
        rule.retain(|key, _| key != "headers");
        if rule.get("scorer").is_some() {
            rule.set("scorer", PLACEHOLDER_URL);
        }
    }
    let entries = root.get_mut("fuzz").and_then(|fuzz| fuzz.get_mut("entries"));
    for args in
        entries.into_iter().flat_map(Node::items_mut).filter_map(|entry| entry.get_mut("args"))
    {
        args.edit_text(&mut |text, _| *text = text.replace("${", "$${"));
    }
}

/// Replaces an agent's credentials. Declared JWT claims stay, because conditions read them.
fn strip_caller(name: &str, agent: &mut Node) {
    let strip_issuer = |issuer: &mut Node| {
        issuer.retain(|key, _| !["match", "subject_prefix"].contains(&key));
        for (key, text) in
            [("issuer", PLACEHOLDER_URL), ("audience", name), ("jwks", PLACEHOLDER_URL)]
        {
            issuer.set(key, text);
        }
    };
    if let Some(issuer) = agent.get_mut("subject_jwt") {
        strip_issuer(issuer);
    }
    let Some(auth) = agent.get_mut("auth") else { return };
    for (key, issuer) in auth.entries_mut() {
        if key.ends_with("jwt") {
            strip_issuer(issuer);
        }
    }
    if auth.get("token").or(auth.get("certificate")).is_some() {
        set_placeholder_token(name, auth);
    }
}

/// Replaces an agent's address and connection settings. A header that names the end user stays,
/// because a chain without an end user is then refused.
fn strip_callee(agent: &mut Node) {
    if agent.get("command").is_some() && agent.get("protocol").is_none() {
        agent.set("protocol", "mcp");
    }
    if agent.get("command").or(agent.get("url")).is_some() {
        agent.set("url", PLACEHOLDER_URL);
    }
    agent.retain(|key, _| !CONNECTION_KEYS.contains(&key));
    if let Some(headers) = agent.get_mut("headers") {
        headers.retain(|_, value| value.text().is_ok_and(|text| text.contains("{{")));
        headers.edit_text(&mut |text, _| super::SUBJECT_PLACEHOLDER.clone_into(text));
    }
}
