//! Picks out the part of the file that is policy.

use crate::catalog::{SUBJECT_PLACEHOLDER, UPSTREAM_KEYS};
use crate::document::{Document, Variables};
use crate::rules::SCORER_KEYS;
use crate::yaml::{Diagnostic, Node};

pub(super) const POLICY_KEYS: &[&str] =
    &["version", "mode", "limits", "agents", "grants", "cedar", "rules", "assert_never"];

/// The policy's sections, without the values of addresses and credentials. Their keys stay, because
/// they show whether an agent calls or is called.
pub(super) fn policy_part(document: &Document) -> Result<Node, Diagnostic> {
    let mut root = document.sections(|key| POLICY_KEYS.contains(&key))?;
    for (_, agent) in root.get_mut("agents").into_iter().flat_map(Node::entries_mut) {
        for (key, value) in agent.entries_mut() {
            match key {
                "auth" => value.entries_mut().for_each(|(_, credential)| keep_claims(credential)),
                "subject_jwt" => keep_claims(value),
                "headers" => keep_subject_headers(value, &document.variables),
                _ if UPSTREAM_KEYS.contains(&key) => value.clear(),
                _ => {}
            }
        }
    }
    for rule in root.get_mut("rules").into_iter().flat_map(Node::items_mut) {
        for (key, value) in rule.entries_mut() {
            if SCORER_KEYS.contains(&key) {
                value.clear();
            }
        }
    }
    Ok(root)
}

/// Clears a credential, except for the claims that a JWT issuer declares for conditions to read.
fn keep_claims(credential: &mut Node) {
    credential.retain(|key, _| key == "claims");
    if credential.get("claims").is_none() {
        credential.clear();
    }
}

/// Clears `headers`, except for the fact that one names the end user. A chain without an end user
/// is then refused.
fn keep_subject_headers(headers: &mut Node, variables: &Variables) {
    headers.retain(|_, value| {
        value.text().is_ok_and(|text| variables.expand_known(text).contains("{{"))
    });
    if headers.entries().is_ok_and(|kept| !kept.is_empty()) {
        headers.edit_text(&mut |text, _| SUBJECT_PLACEHOLDER.clone_into(text));
    } else {
        headers.clear();
    }
}
