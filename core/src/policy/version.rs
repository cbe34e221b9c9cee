//! Computes a policy's version from its meaning, whatever its layout or deployment.

use std::sync::Arc;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Policy;
use crate::catalog::UPSTREAM_KEYS;
use crate::rules::SCORER_KEYS;
use crate::state::PortablePolicy;
use crate::text::hex;
use crate::yaml::{Diagnostic, Node, Source};

/// Reduces the policy's expanded sections to what another replica needs to compile them.
pub(super) fn to_portable(mut root: Node, cedar_files: &[Arc<Source>]) -> PortablePolicy {
    root.retain(|key, _| !["assert_never", "limits", "cedar"].contains(&key));
    for (_, agent) in root.get_mut("agents").into_iter().flat_map(Node::entries_mut) {
        // How the agent is reached, and how it proves who it is, make no difference to a decision.
        let is_callee = agent.get("url").or(agent.get("command")).is_some();
        if agent.get("command").is_some() {
            agent.set("protocol", "mcp");
        }
        agent.retain(|key, value| !UPSTREAM_KEYS.contains(&key) || !value.to_json().is_null());
        if is_callee {
            agent.set("url", "");
        }
        if let Some(auth) = agent.get_mut("auth") {
            auth.retain(|key, _| key.ends_with("jwt"));
        }
    }
    for rule in root.get_mut("rules").into_iter().flat_map(Node::items_mut) {
        rule.retain(|key, _| key == "scorer" || !SCORER_KEYS.contains(&key));
    }
    let cedar = cedar_files.iter().map(|file| file.text().to_owned()).collect();
    PortablePolicy { document: root.to_json(), cedar }
}

/// A digest that two policies share only if they make the same decisions. Comments, layout, key
/// order and the use of variables do not affect it.
pub(super) fn compute(policy: &PortablePolicy) -> String {
    let mut document = policy.document.clone();
    for section in ["grants", "rules"] {
        if let Some(items) = document.get_mut(section) {
            normalize(items);
        }
    }
    let policies = |text: &String| {
        let set = text.parse::<cedar_policy::PolicySet>().ok()?;
        let trees = set.policies().map(|policy| policy.to_json().ok());
        trees.collect::<Option<Vec<_>>>().map(Value::from)
    };
    let cedar = policy.cedar.iter().map(|text| policies(text).unwrap_or_else(|| json!(text)));
    let mut canonical = json!([document, cedar.collect::<Value>()]);
    canonical.sort_all_objects();
    short_digest([canonical.to_string().as_str()])
}

impl Policy {
    /// Compiles the policy that another replica has published.
    pub fn from_portable(portable: &PortablePolicy) -> Result<Self, Diagnostic> {
        let source = Source::new("another replica's policy", &portable.document.to_string());
        let cedar =
            portable.cedar.iter().map(|text| Source::new("another replica's Cedar file", text));
        Self::compile(&Node::parse(&source)?, &source, &cedar.collect::<Vec<_>>())
    }

    /// Whether a hop with this `version` was admitted by this policy. State of format 1 may name a
    /// policy by the digest of its files.
    pub fn has_version(&self, version: &str) -> bool {
        self.version == version || self.files_digest == version
    }
}

/// Gives equivalent grants and rules one form: `500` becomes `"500"`, lists of names are sorted,
/// and a condition becomes its syntax tree.
fn normalize(value: &mut Value) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                match member.as_str().filter(|_| key == "when").and_then(condition_tree) {
                    Some(tree) => *member = tree,
                    None => normalize(member),
                }
            }
        }
        Value::Array(items) => {
            items.iter_mut().for_each(normalize);
            if items.iter().all(Value::is_string) {
                items.sort_by(|one, other| one.as_str().cmp(&other.as_str()));
            }
            if let [only] = items.as_mut_slice() {
                *value = only.take();
            }
        }
        Value::Number(_) | Value::Bool(_) => *value = value.to_string().into(),
        Value::String(_) | Value::Null => {}
    }
}

fn condition_tree(when: &str) -> Option<Value> {
    let text = format!("permit(principal, action, resource) when {{\n{when}\n}};");
    cedar_policy::Policy::parse(None, text).ok()?.to_json().ok()
}

pub(super) fn short_digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut context = Sha256::new();
    for text in texts {
        context.update(text.as_bytes());
        context.update([0]);
    }
    hex(&context.finalize()).chars().take(12).collect()
}
