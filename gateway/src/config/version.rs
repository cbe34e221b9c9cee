//! Computes a policy's version from its meaning, whatever its layout or deployment.

use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Config, offline};
use crate::text::hex;
use crate::yaml::{Diagnostic, Node, Source};

/// Top-level keys that are left out of the policy document.
const NON_POLICY_KEYS: &[&str] = &["assert_never", "fuzz", "tests", "limits", "cedar"];

/// The policy with its variables filled in, and without any credential or address.
/// Another replica can compile it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PortablePolicy {
    document: Value,
    cedar: Vec<String>,
}

impl PortablePolicy {
    pub(super) fn new(mut expanded: Node, cedar_files: &[Arc<Source>]) -> Self {
        offline::strip(&mut expanded);
        expanded.retain(|key, _| !NON_POLICY_KEYS.contains(&key));
        for (_, agent) in expanded.get_mut("agents").into_iter().flat_map(Node::entries_mut) {
            agent.retain(|key, _| !["timeout", "http2"].contains(&key));
        }
        let cedar = cedar_files.iter().map(|file| file.text().to_owned()).collect();
        Self { document: expanded.to_json(), cedar }
    }

    /// A digest that two policies share only if they make the same decisions. Comments, layout, key
    /// order and the use of variables do not affect it.
    pub(super) fn version(&self) -> String {
        let mut document = self.document.clone();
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
        let cedar = self.cedar.iter().map(|text| policies(text).unwrap_or_else(|| json!(text)));
        let mut canonical = json!([document, cedar.collect::<Value>()]);
        canonical.sort_all_objects();
        short_digest([canonical.to_string().as_str()])
    }

    pub(crate) fn compile(&self) -> Result<Config, Diagnostic> {
        let source = Source::new("another replica's policy", &self.document.to_string());
        let mut root = Node::parse(&source)?;
        root.edit_text(&mut |text, _| *text = text.replace("${", "$${"));
        let cedar = self.cedar.iter().map(|text| Source::new("another replica's Cedar file", text));
        Config::compile_with_cedar(root, &source, cedar.collect(), Path::new(""), &|_| None)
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
    let mut context = digest::Context::new(&digest::SHA256);
    for text in texts {
        context.update(text.as_bytes());
        context.update(&[0]);
    }
    hex(context.finish().as_ref()).chars().take(12).collect()
}
