//! Searches chains breadth first, tracking what all the hops of each still allow.
//!
//! In the worst case there are exponentially many chains. The search drops one that cannot lead to
//! anything still wanted, or that allows no more than an earlier chain to the same agent.

use std::collections::HashMap;

use super::{BitSet, Bound, GrantIndex};

/// The capabilities that a search reached, and the chains that reach them.
pub(crate) struct SearchResult {
    pub(crate) reached: BitSet,
    /// Capabilities that were neither reached nor ruled out when the search used up its effort.
    pub(crate) undecided: BitSet,
    chains: Vec<Chain>,
    /// For each capability, the shortest chain from which it can be called.
    shortest_chain: HashMap<usize, usize>,
}

struct Chain {
    agent: usize,
    allowed: BitSet,
    /// The chain before its last hop, and that hop's capability.
    parent: Option<(usize, usize)>,
    length: usize,
}

impl GrantIndex<'_> {
    /// Finds which of `targets` the origin can reach, in at most `budget` operations on sets.
    pub(crate) fn search(
        &self,
        origin: &str,
        bound: Bound,
        targets: &BitSet,
        mut budget: usize,
    ) -> SearchResult {
        let graph = self.graph(origin, bound);
        let mut found = SearchResult {
            reached: self.empty_set(),
            undecided: self.empty_set(),
            chains: Vec::new(),
            shortest_chain: HashMap::new(),
        };
        let Some((start, first)) =
            self.caller_index(origin).and_then(|start| Some((start, graph.agents.get(start)?)))
        else {
            return found;
        };
        let targets = targets.intersection(&first.max_reach);
        if targets.is_empty() {
            return found;
        }
        for (allowed, agent) in graph.propagate_allowed(start, self).iter().zip(&graph.agents) {
            found
                .undecided
                .union_with(&allowed.intersection(&agent.granted).intersection(&targets));
        }
        found.push(
            Chain { agent: start, allowed: first.max_reach.clone(), parent: None, length: 0 },
            &first.granted,
        );

        let mut chains_by_agent: HashMap<usize, Vec<usize>> = HashMap::new();
        let mut position = 0;
        while let Some(&Chain { agent, ref allowed, length, .. }) = found.chains.get(position) {
            // After one more hop, the depth limit would leave the callee unable to make a call.
            if length + 2 > self.policy.limits.chain_depth || found.undecided.is_empty() {
                break;
            }
            let mut relevant = found.undecided.clone();
            relevant.union_with(&self.onward_capabilities);
            let allowed = allowed.intersection(&relevant);
            let edges = graph.agents.get(agent).filter(|_| allowed.intersects(&found.undecided));
            for edge in edges.into_iter().flat_map(|agent| &agent.edges) {
                let (Some(hop), Some(callee)) =
                    (edge.capabilities.first_common(&allowed), graph.agents.get(edge.callee))
                else {
                    continue;
                };
                let next = allowed.intersection(&edge.onward).intersection(&callee.max_reach);
                let earlier = chains_by_agent.entry(edge.callee).or_default();
                let Some(left) = budget.checked_sub(3 + earlier.len()) else { return found };
                budget = left;
                let mut earlier_chains =
                    earlier.iter().filter_map(|position| found.chains.get(*position));
                if next.intersects(&found.undecided)
                    && !earlier_chains.any(|chain| chain.allowed.is_superset(&next))
                {
                    earlier.push(found.chains.len());
                    found.push(
                        Chain {
                            agent: edge.callee,
                            allowed: next,
                            parent: Some((position, hop)),
                            length: length + 1,
                        },
                        &callee.granted,
                    );
                }
            }
            position += 1;
        }
        SearchResult { undecided: self.empty_set(), ..found }
    }
}

impl SearchResult {
    fn push(&mut self, chain: Chain, granted: &BitSet) {
        let new = chain.allowed.intersection(granted).intersection(&self.undecided);
        self.shortest_chain.extend(new.members().map(|capability| (capability, self.chains.len())));
        self.reached.union_with(&new);
        self.undecided = self.undecided.difference(&new);
        self.chains.push(chain);
    }

    /// The capabilities of a shortest chain that ends in this one.
    pub(crate) fn path(&self, capability: usize) -> Vec<usize> {
        let last = self.shortest_chain.get(&capability).map(|chain| (*chain, capability));
        let hops = std::iter::successors(last, |(chain, _)| self.chains.get(*chain)?.parent);
        let mut path: Vec<usize> = hops.map(|(_, capability)| capability).collect();
        path.reverse();
        path
    }
}
