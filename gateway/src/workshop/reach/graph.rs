//! The graph of calls that are granted for one origin, and two quick upper bounds on where they
//! lead.

use std::rc::Rc;
use std::sync::Arc;

use super::{Bits, Map};
use crate::policy::Clause;

/// Who may call whom in the chains of one origin.
pub(crate) struct Graph {
    /// One node for each caller, by index.
    pub(super) agents: Vec<Agent>,
}

pub(super) struct Agent {
    pub(super) granted: Bits,
    pub(super) edges: Vec<Edge>,
    /// An upper bound on the capabilities that a chain can reach from this agent.
    pub(super) potential: Bits,
}

/// Granted calls to an agent that can itself make calls.
pub(super) struct Edge {
    pub(super) callee: usize,
    pub(super) capabilities: Bits,
    pub(super) onward: Rc<Bits>,
}

impl Graph {
    /// Builds the graph from the clauses for which `counts` is true.
    pub(super) fn of(map: &Map<'_>, counts: &dyn Fn(&Arc<Clause>) -> bool) -> Self {
        let agent = |links: &Vec<super::Link<'_>>| {
            let (mut granted, mut edges) = (map.nothing(), Vec::new());
            for link in links {
                let clauses = || link.slice.clauses.iter().filter(|clause| counts(clause));
                if clauses().next().is_none() || clauses().any(|clause| !clause.is_permit) {
                    continue;
                }
                granted.add(&link.capabilities);
                let Some(callee) = link.callee else { continue };
                let onward =
                    clauses().map(|clause| map.selected(&clause.onward)).reduce(|mut all, more| {
                        Rc::make_mut(&mut all).add(&more);
                        all
                    });
                let onward = onward.filter(|onward| !onward.is_empty());
                edges.extend(onward.map(|onward| Edge {
                    callee,
                    capabilities: link.capabilities.clone(),
                    onward,
                }));
            }
            Agent { potential: granted.clone(), granted, edges }
        };
        let mut graph = Self { agents: map.links.iter().map(agent).collect() };
        while (0..graph.agents.len()).rev().fold(false, |has_grown, agent| {
            graph.raise_potential(agent).unwrap_or(false) | has_grown
        }) {}
        graph
    }

    fn raise_potential(&mut self, agent: usize) -> Option<bool> {
        let mut potential = self.agents.get(agent)?.potential.clone();
        for edge in &self.agents.get(agent)?.edges {
            potential.add(&edge.onward.and(&self.agents.get(edge.callee)?.potential));
        }
        Some(self.agents.get_mut(agent)?.potential.grows_by(&potential))
    }

    pub(crate) fn potential(&self, agent: usize) -> Option<&Bits> {
        Some(&self.agents.get(agent)?.potential)
    }

    pub(crate) fn granted(&self, agent: usize) -> Option<&Bits> {
        Some(&self.agents.get(agent)?.granted)
    }

    /// For each caller, everything that any chain from `origin` still allows when it reaches that
    /// caller. Chains are merged where they meet, so this may overestimate but never
    /// underestimates.
    pub(crate) fn flow(&self, origin: usize, map: &Map<'_>) -> Vec<Bits> {
        let mut allowed = vec![map.nothing(); self.agents.len()];
        if let Some(own) = allowed.get_mut(origin) {
            *own = map.everything();
        }
        let mut changed = std::collections::BTreeSet::from([origin]);
        while let Some(caller) = changed.pop_first() {
            let Some((agent, own)) = self.agents.get(caller).zip(allowed.get(caller).cloned())
            else {
                continue;
            };
            for edge in agent.edges.iter().filter(|edge| edge.capabilities.meets(&own)) {
                let Some(theirs) =
                    allowed.get_mut(edge.callee).filter(|theirs| !theirs.covers(&own))
                else {
                    continue;
                };
                if theirs.grows_by(&own.and(&edge.onward)) {
                    changed.insert(edge.callee);
                }
            }
        }
        allowed
    }
}
