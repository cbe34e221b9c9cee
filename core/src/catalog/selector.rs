//! Selectors such as `warehouse/*`, and the names that they choose among.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Agent, Capability, Shape};
use crate::fast_hash::{FastMap, FastSet};
use crate::id::Name;
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Node, SourceLocation};

/// A set of capability names.
pub type Selection = Arc<FastSet<Name>>;

/// Every agent and capability in the file.
pub struct Catalog {
    pub agents: FastMap<Name, Arc<Agent>>,
    callers: Vec<Arc<Agent>>,
    capabilities: Vec<Arc<Capability>>,
    /// The claims that conditions can read.
    pub claims: Vec<(String, Shape)>,
    by_name: HashMap<Name, Arc<Capability>>,
    /// The range of each agent's capabilities.
    by_agent: HashMap<Name, Range<usize>>,
    /// A cache, so that thousands of grants with the same broad selectors share one set.
    selections: Mutex<HashMap<Vec<String>, Selection>>,
}

impl Catalog {
    pub(super) fn new(agents: &[Arc<Agent>], claims: Vec<(String, Shape)>) -> Self {
        let endpoints = agents.iter().filter_map(|agent| agent.endpoint.as_ref());
        let capabilities: Vec<_> = endpoints.flat_map(|e| e.capabilities.clone()).collect();
        let mut by_agent = HashMap::new();
        for (position, capability) in capabilities.iter().enumerate() {
            by_agent.entry(capability.agent.clone()).or_insert(position..position).end += 1;
        }
        Self {
            agents: agents.iter().map(|agent| (agent.name.clone(), Arc::clone(agent))).collect(),
            by_agent,
            callers: agents.iter().filter(|agent| agent.can_call).cloned().collect(),
            by_name: capabilities.iter().map(|c| (c.name.clone(), Arc::clone(c))).collect(),
            capabilities,
            claims,
            selections: Mutex::default(),
        }
    }

    pub fn capabilities(&self) -> &[Arc<Capability>] {
        &self.capabilities
    }

    pub fn capability(&self, name: &str) -> Option<&Arc<Capability>> {
        self.by_name.get(name)
    }

    pub fn callers(&self) -> impl Iterator<Item = &Name> {
        self.callers.iter().map(|agent| &agent.name)
    }

    /// The chosen capabilities, in the order of the file.
    pub(crate) fn resolve(&self, selection: &Selection) -> Vec<&Arc<Capability>> {
        match selection.iter().next().filter(|_| selection.len() == 1) {
            Some(only) => self.capability(only).into_iter().collect(),
            None => self.capabilities.iter().filter(|c| selection.contains(&c.name)).collect(),
        }
    }

    /// The capabilities that one selector, or a list of them, chooses.
    pub(crate) fn select_nodes(&self, nodes: &[Node]) -> Result<Selection, Diagnostic> {
        let selectors = nodes.iter().map(|node| Ok((node.text()?, node.location())));
        self.select(&selectors.collect::<Result<Vec<_>, Diagnostic>>()?)
    }

    /// Like [`Catalog::select_nodes`], but an empty list is an error.
    pub(crate) fn select_non_empty(&self, node: &Node) -> Result<Selection, Diagnostic> {
        if node.items().is_empty() {
            return Err(node
                .diagnostic("this names no capability")
                .help("write `agent/capability`"));
        }
        self.select_nodes(node.items())
    }

    /// The capabilities that `texts` select. Each text may hold several selectors, separated by
    /// commas.
    pub fn select(&self, texts: &[(&str, &SourceLocation)]) -> Result<Selection, Diagnostic> {
        let key: Vec<String> = texts.iter().map(|(text, _)| (*text).to_owned()).collect();
        if let Some(selection) = self.selections.lock().get(&key) {
            return Ok(Arc::clone(selection));
        }
        let mut names = FastSet::default();
        for (text, location) in texts {
            for selector in text.split(',').map(str::trim) {
                names.extend(self.match_selector(selector, location)?);
            }
        }
        let selection = Arc::new(names);
        self.selections.lock().insert(key, Arc::clone(&selection));
        Ok(selection)
    }

    fn match_selector(
        &self,
        selector: &str,
        location: &SourceLocation,
    ) -> Result<Vec<Name>, Diagnostic> {
        if let Some(capability) = self.capability(selector) {
            return Ok(vec![capability.name.clone()]);
        }
        let all = || self.capabilities.iter().map(|capability| &capability.name);
        let own = selector
            .split_once('/')
            .and_then(|(agent, _)| self.capabilities.get(self.by_agent.get(agent)?.clone()));
        let candidates =
            own.unwrap_or(&self.capabilities).iter().map(|capability| &capability.name);
        let names: Vec<Name> = candidates.filter(|name| selects(selector, name)).cloned().collect();
        if !names.is_empty() {
            return Ok(names);
        }
        let help = if self.capabilities.iter().any(|c| &*c.agent == selector) {
            format!("a selector is `agent/capability`: did you mean `{selector}/*`?")
        } else if selector.ends_with("/*") {
            let mut agents: Vec<_> =
                self.capabilities.iter().map(|c| format!("{}/*", c.agent)).collect();
            agents.dedup();
            suggest_name(selector, agents)
        } else {
            suggest_name(selector, all())
        };
        Err(location.diagnostic(format!("`{selector}` matches no capability")).help(help))
    }

    /// The origins that `node` selects. Naming an agent that is not an origin is an error.
    pub(crate) fn select_origins(&self, node: &Node) -> Result<Vec<String>, Diagnostic> {
        let callers = self.select_callers(node)?;
        let is_named =
            |name: &str| node.items().iter().any(|item| item.text().is_ok_and(|t| t == name));
        let (origins, others): (Vec<_>, Vec<_>) =
            callers.iter().partition(|agent| agent.starts_tasks);
        match others.iter().find(|agent| origins.is_empty() || is_named(&agent.name)) {
            Some(agent) => Err(node
                .diagnostic(format!("`{}` never starts a chain", agent.name))
                .help("name an origin: an agent with `starts_tasks: true`")),
            None => Ok(origins.iter().map(|agent| agent.name.to_string()).collect()),
        }
    }

    /// The callers that a name, a pattern, or a list of them, chooses.
    pub(crate) fn select_callers(&self, node: &Node) -> Result<Vec<Arc<Agent>>, Diagnostic> {
        let mut chosen: Vec<Arc<Agent>> = Vec::new();
        for item in node.items() {
            let pattern = item.text()?;
            let mut found = self.callers.iter().filter(|a| glob(pattern, &a.name)).peekable();
            if found.peek().is_none() {
                return Err(item
                    .diagnostic(format!("`{pattern}` is not an agent with `auth`"))
                    .help(suggest_name(pattern, self.callers())));
            }
            for agent in found {
                if chosen.iter().all(|earlier| earlier.name != agent.name) {
                    chosen.push(Arc::clone(agent));
                }
            }
        }
        if chosen.is_empty() {
            return Err(node
                .diagnostic("this names no agent")
                .help(suggest_name("", self.callers())));
        }
        Ok(chosen)
    }
}

/// Whether `selector` matches the capability `name`. A `*` does not cross the first slash, but `*`
/// alone matches everything.
pub fn selects(selector: &str, name: &str) -> bool {
    match (selector.split_once('/'), name.split_once('/')) {
        (Some(pattern), Some(name)) => glob(pattern.0, name.0) && glob(pattern.1, name.1),
        _ => selector == "*",
    }
}

/// Whether `text` fits `pattern`, in which `*` stands for any text.
pub(crate) fn glob(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    text.strip_prefix(first)
        .and_then(|text| text.strip_suffix(last))
        .and_then(|text| {
            middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::selects;

    #[test]
    fn wildcards_match_within_one_side_of_the_slash() {
        for selector in ["*", "*/*", "shop/*", "*/stock.query", "s*p/stock.*", "shop/*o*q*y"] {
            assert!(selects(selector, "shop/stock.query"), "{selector}");
        }
        for selector in ["shop*", "shop/stock", "sho*hop/*", "*/query", "shop/*q*o*"] {
            assert!(!selects(selector, "shop/stock.query"), "{selector}");
        }
    }
}
