//! The names under which the single MCP endpoint offers every server's tools and prompts.

use std::sync::Arc;

use super::{Capability, Method, Protocol};
use crate::fast_hash::FastMap;
use crate::id::Name;
use crate::keys::sha256;
use crate::text::hex;

const SEPARATOR: &str = "__";
/// Model APIs accept this many letters, digits, `_` and `-` in a tool's name.
const MAX_NAME_LEN: usize = 64;
const MAX_PREFIX_LEN: usize = 32;
const DIGEST_LEN: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ItemKind {
    Tool,
    Prompt,
}

/// Finds the server behind a name.
#[derive(Default)]
pub struct McpNames {
    /// Each server with its `AGENT__`, sorted by name.
    servers: Vec<(Name, String)>,
    /// The server and its own name for each item that a capability names. Tools come first.
    declared: [FastMap<String, (Name, String)>; 2],
}

/// `AGENT__NAME`. A part that no model API would accept is changed, and gets a digest to keep it distinct.
pub fn public_name(agent: &str, name: &str) -> String {
    let prefix = prefix_of(agent);
    let name = fit(name, MAX_NAME_LEN - prefix.len());
    prefix + &name
}

fn prefix_of(agent: &str) -> String {
    fit(agent, MAX_PREFIX_LEN) + SEPARATOR
}

fn fit(name: &str, max_len: usize) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if name.len() <= max_len && name.chars().all(is_allowed) {
        return name.to_owned();
    }
    let kept = name.chars().map(|c| if is_allowed(c) { c } else { '_' });
    let digest = hex(&sha256(name));
    kept.take(max_len - DIGEST_LEN - 1)
        .chain(['-'])
        .chain(digest.chars().take(DIGEST_LEN))
        .collect()
}

impl McpNames {
    /// Fails with the later capability and a message if two would get the same name.
    pub fn new<'a>(
        servers: impl Iterator<Item = &'a Name>,
        capabilities: &'a [Arc<Capability>],
    ) -> Result<Self, (&'a Capability, String)> {
        let mut names = Self {
            servers: servers.map(|it| (it.clone(), prefix_of(it))).collect(),
            ..Self::default()
        };
        names.servers.sort();
        for capability in capabilities.iter().filter(|it| it.protocol == Protocol::Mcp) {
            let [tools, prompts] = &mut names.declared;
            let (declared, name) = match &capability.method {
                Method::Named(name) => (tools, name),
                Method::Prompt(name) if name != "*" => (prompts, name),
                _ => continue,
            };
            let (public, own) =
                (public_name(&capability.agent, name), (capability.agent.clone(), name.clone()));
            if let Some((agent, other)) =
                declared.insert(public.clone(), own.clone()).filter(|it| *it != own)
            {
                let both = format!("`{other}` of `{agent}` and `{name}` of `{}`", capability.agent);
                return Err((
                    capability,
                    format!("{both} would both be `{public}` at /.reach/mcp"),
                ));
            }
        }
        Ok(names)
    }

    pub fn servers(&self) -> impl Iterator<Item = &Name> {
        self.servers.iter().map(|(agent, _)| agent)
    }

    /// The server that `public` leads to, and its own name for the item. That is `None` if the name may
    /// have been changed, so that only the server's list can tell.
    pub fn resolve<'a>(
        &'a self,
        kind: ItemKind,
        public: &'a str,
    ) -> Option<(&'a Name, Option<&'a str>)> {
        if let Some((agent, name)) = self.declared.get(kind as usize)?.get(public) {
            return Some((agent, Some(name)));
        }
        let fitting = self
            .servers
            .iter()
            .filter_map(|(agent, prefix)| Some((agent, public.strip_prefix(prefix)?)));
        let (agent, rest) = fitting.min_by_key(|(_, rest)| rest.len())?;
        let has_digest = rest.rsplit_once('-').is_some_and(|(_, end)| {
            end.len() == DIGEST_LEN && end.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        Some((agent, (!has_digest).then_some(rest)))
    }
}

#[test]
fn every_name_fits_model_apis_and_stays_distinct() {
    let long = "x".repeat(80);
    let pairs = [
        ("git", "log"),
        ("git", "a.b"),
        ("git", "a/b"),
        ("git", "a_b"),
        ("文件", "读"),
        ("文件", "写"),
        (&long, &long),
        (&long, "y"),
    ];
    let names: std::collections::HashSet<_> =
        pairs.map(|(agent, name)| public_name(agent, name)).into();
    let valid = regex::Regex::new("^[a-zA-Z0-9_-]{1,64}$").unwrap();
    assert!(names.len() == pairs.len() && names.iter().all(|it| valid.is_match(it)), "{names:?}");
    assert!(names.contains("git__log") && names.contains("git__a_b"));
}
