//! The graph of calls that are granted for one origin, and two quick upper bounds on where they
//! lead.

use std::rc::Rc;
use std::sync::Arc;

use reachgate_core::cedar::Clause;

use super::{BitSet, GrantIndex};

/// Who may call whom in the chains of one origin.
pub(crate) struct Graph {
    /// One node for each caller, by index.
    pub(super) agents: Vec<AgentNode>,
}

pub(super) struct AgentNode {
    pub(super) granted: BitSet,
    pub(super) edges: Vec<Edge>,
    /// An upper bound on the capabilities that a chain can reach from this agent.
    pub(super) max_reach: BitSet,
}

/// Granted calls to an agent that can itself make calls.
pub(super) struct Edge {
    pub(super) callee: usize,
    pub(super) capabilities: BitSet,
    pub(super) onward: Rc<BitSet>,
}

impl Graph {
    /// Builds the graph from the clauses for which `is_included` is true.
    pub(super) fn build(
        index: &GrantIndex<'_>,
        is_included: &dyn Fn(&Arc<Clause>) -> bool,
    ) -> Self {
        let agent = |links: &Vec<super::Link<'_>>| {
            let (mut granted, mut edges) = (index.empty_set(), Vec::new());
            for link in links {
                let clauses = || link.slice.clauses.iter().filter(|clause| is_included(clause));
                if clauses().next().is_none() || clauses().any(|clause| !clause.is_permit) {
                    continue;
                }
                granted.union_with(&link.capabilities);
                let Some(callee) = link.callee else { continue };
                let onward = clauses().map(|clause| index.selection_set(&clause.onward)).reduce(
                    |mut all, more| {
                        Rc::make_mut(&mut all).union_with(&more);
                        all
                    },
                );
                let onward = onward.filter(|onward| !onward.is_empty());
                edges.extend(onward.map(|onward| Edge {
                    callee,
                    capabilities: link.capabilities.clone(),
                    onward,
                }));
            }
            AgentNode { max_reach: granted.clone(), granted, edges }
        };
        let mut graph = Self { agents: index.links.iter().map(agent).collect() };
        while (0..graph.agents.len()).rev().fold(false, |has_grown, agent| {
            graph.propagate_reach(agent).unwrap_or(false) | has_grown
        }) {}
        graph
    }

    fn propagate_reach(&mut self, agent: usize) -> Option<bool> {
        let mut max_reach = self.agents.get(agent)?.max_reach.clone();
        for edge in &self.agents.get(agent)?.edges {
            max_reach
                .union_with(&edge.onward.intersection(&self.agents.get(edge.callee)?.max_reach));
        }
        Some(self.agents.get_mut(agent)?.max_reach.union_changed(&max_reach))
    }

    pub(crate) fn max_reach(&self, agent: usize) -> Option<&BitSet> {
        Some(&self.agents.get(agent)?.max_reach)
    }

    pub(crate) fn granted(&self, agent: usize) -> Option<&BitSet> {
        Some(&self.agents.get(agent)?.granted)
    }

    /// For each caller, everything that any chain from `origin` still allows when it reaches that
    /// caller. Chains are merged where they meet, so this may overestimate but never
    /// underestimates.
    pub(crate) fn propagate_allowed(&self, origin: usize, index: &GrantIndex<'_>) -> Vec<BitSet> {
        let mut allowed = vec![index.empty_set(); self.agents.len()];
        if let Some(own) = allowed.get_mut(origin) {
            *own = index.full_set();
        }
        let mut changed = std::collections::BTreeSet::from([origin]);
        while let Some(caller) = changed.pop_first() {
            let Some((agent, own)) = self.agents.get(caller).zip(allowed.get(caller).cloned())
            else {
                continue;
            };
            for edge in agent.edges.iter().filter(|edge| edge.capabilities.intersects(&own)) {
                let Some(callee_allowed) = allowed
                    .get_mut(edge.callee)
                    .filter(|callee_allowed| !callee_allowed.is_superset(&own))
                else {
                    continue;
                };
                if callee_allowed.union_changed(&own.intersection(&edge.onward)) {
                    changed.insert(edge.callee);
                }
            }
        }
        allowed
    }
}
