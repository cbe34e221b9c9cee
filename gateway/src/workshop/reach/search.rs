//! Searches chains breadth first, tracking what all the hops of each still allow.
//!
//! In the worst case there are exponentially many chains. The search drops one that cannot lead to
//! anything still wanted, or that allows no more than an earlier chain to the same agent.

use std::collections::HashMap;

use super::{Bits, Bound, Map};

/// The capabilities that a search reached, and the chains that reach them.
pub(crate) struct Found {
    pub(crate) reached: Bits,
    /// Capabilities that were neither reached nor ruled out when the search used up its effort.
    pub(crate) undecided: Bits,
    chains: Vec<Chain>,
    /// For each capability, the shortest chain from which it can be called.
    by: HashMap<usize, usize>,
}

struct Chain {
    agent: usize,
    allowed: Bits,
    /// The chain before its last hop, and that hop's capability.
    before: Option<(usize, usize)>,
    length: usize,
}

impl Map<'_> {
    /// Finds which of `wanted` the origin can reach, in at most `effort` operations on sets.
    pub(crate) fn search(
        &self,
        origin: &str,
        bound: Bound,
        wanted: &Bits,
        mut effort: usize,
    ) -> Found {
        let graph = self.graph(origin, bound);
        let mut found = Found {
            reached: self.nothing(),
            undecided: self.nothing(),
            chains: Vec::new(),
            by: HashMap::new(),
        };
        let Some((start, first)) =
            self.caller(origin).and_then(|start| Some((start, graph.agents.get(start)?)))
        else {
            return found;
        };
        let wanted = wanted.and(&first.potential);
        if wanted.is_empty() {
            return found;
        }
        for (allowed, agent) in graph.flow(start, self).iter().zip(&graph.agents) {
            found.undecided.add(&allowed.and(&agent.granted).and(&wanted));
        }
        found.push(
            Chain { agent: start, allowed: first.potential.clone(), before: None, length: 0 },
            &first.granted,
        );

        let mut at: HashMap<usize, Vec<usize>> = HashMap::new();
        let mut position = 0;
        while let Some(&Chain { agent, ref allowed, length, .. }) = found.chains.get(position) {
            // After one more hop, the depth limit would leave the callee unable to make a call.
            if length + 2 > self.config.limits.chain_depth || found.undecided.is_empty() {
                break;
            }
            let mut matters = found.undecided.clone();
            matters.add(&self.hops);
            let allowed = allowed.and(&matters);
            let edges = graph.agents.get(agent).filter(|_| allowed.meets(&found.undecided));
            for edge in edges.into_iter().flat_map(|agent| &agent.edges) {
                let (Some(hop), Some(callee)) =
                    (edge.capabilities.first_in(&allowed), graph.agents.get(edge.callee))
                else {
                    continue;
                };
                let next = allowed.and(&edge.onward).and(&callee.potential);
                let earlier = at.entry(edge.callee).or_default();
                let Some(left) = effort.checked_sub(3 + earlier.len()) else { return found };
                effort = left;
                let mut earlier_chains =
                    earlier.iter().filter_map(|position| found.chains.get(*position));
                if next.meets(&found.undecided)
                    && !earlier_chains.any(|chain| chain.allowed.covers(&next))
                {
                    earlier.push(found.chains.len());
                    found.push(
                        Chain {
                            agent: edge.callee,
                            allowed: next,
                            before: Some((position, hop)),
                            length: length + 1,
                        },
                        &callee.granted,
                    );
                }
            }
            position += 1;
        }
        Found { undecided: self.nothing(), ..found }
    }
}

impl Found {
    fn push(&mut self, chain: Chain, granted: &Bits) {
        let new = chain.allowed.and(granted).and(&self.undecided);
        self.by.extend(new.members().map(|capability| (capability, self.chains.len())));
        self.reached.add(&new);
        self.undecided = self.undecided.without(&new);
        self.chains.push(chain);
    }

    /// The capabilities of a shortest chain that ends in this one.
    pub(crate) fn path(&self, capability: usize) -> Vec<usize> {
        let last = self.by.get(&capability).map(|chain| (*chain, capability));
        let hops = std::iter::successors(last, |(chain, _)| self.chains.get(*chain)?.before);
        let mut path: Vec<usize> = hops.map(|(_, capability)| capability).collect();
        path.reverse();
        path
    }
}
