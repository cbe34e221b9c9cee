//! Computes what each origin can reach through any chain, from grants and `onward` alone.
//!
//! A condition that reads more than the origin is not solved. It is assumed once to be true and
//! once to be false, which gives an upper and a lower bound on what an origin can reach.

mod bit_set;
mod graph;
mod search;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use reachgate_core::catalog::{Capability, Selection};
use reachgate_core::cedar::{Applicability, Clause, Slice};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::policy::{Assertion, Policy};

pub(super) use self::bit_set::BitSet;
pub(super) use self::graph::Graph;

/// Which calls a search assumes to pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Bound {
    /// Every call that might pass for some arguments and some user.
    Upper,
    /// Only the calls that pass without depending on a condition.
    Lower,
}

/// An index of a policy's grants for reachability searches. It numbers callers and capabilities.
pub(super) struct GrantIndex<'a> {
    policy: &'a Policy,
    positions: FastMap<&'a str, usize>,
    callers: HashMap<&'a str, usize>,
    /// Each caller's links, by the caller's index.
    links: Vec<Vec<Link<'a>>>,
    /// The capabilities of the agents that call onward.
    onward_capabilities: BitSet,
    /// A cache, keyed by the address of a selection.
    selections: RefCell<HashMap<*const (), Rc<BitSet>>>,
    graphs: RefCell<GraphCache>,
}

/// Cached graphs by origin and bound. Origins that no condition names share the key `None`.
type GraphCache = HashMap<(Option<String>, Bound), Rc<Graph>>;

/// The capabilities of one callee on which one caller has the same clauses.
struct Link<'a> {
    /// The callee's index among the callers, if it can make calls itself.
    callee: Option<usize>,
    capabilities: BitSet,
    slice: &'a Slice,
}

impl<'a> GrantIndex<'a> {
    pub(super) fn new(policy: &'a Policy) -> Self {
        let all = policy.capabilities();
        let callers: Vec<&str> = policy.catalog.callers().map(|name| &**name).collect();
        let caller_indexes: HashMap<&str, usize> = callers.iter().copied().zip(0..).collect();
        let (mut groups, mut cache) = (Vec::new(), HashMap::new());
        for (position, capability) in all.iter().enumerate() {
            let Some(slices) = policy.authorizer.slices(&capability.name) else { continue };
            let callee = caller_indexes.get(capability.agent()).copied();
            let group = *cache.entry((Arc::as_ptr(slices), callee)).or_insert_with(|| {
                groups.push((slices, callee, BitSet::from_members(all.len(), [])));
                groups.len() - 1
            });
            if let Some((.., members)) = groups.get_mut(group) {
                members.insert(position);
            }
        }
        let links_of = |caller: &&str| {
            let (mut links, mut cache) = (Vec::<Link<'_>>::new(), HashMap::new());
            for (slices, callee, members) in &groups {
                let slice =
                    Some(slices.for_caller(caller)).filter(|slice| !slice.clauses.is_empty());
                let Some(slice) = slice else { continue };
                let position = *cache.entry((Arc::as_ptr(slice), *callee)).or_insert(links.len());
                match links.get_mut(position) {
                    Some(link) => link.capabilities.union_with(members),
                    None => {
                        links.push(Link { callee: *callee, capabilities: members.clone(), slice })
                    }
                }
            }
            links
        };
        let hops = all
            .iter()
            .enumerate()
            .filter(|(_, capability)| caller_indexes.contains_key(capability.agent()));
        Self {
            policy,
            positions: all.iter().map(|capability| capability.name()).zip(0..).collect(),
            links: callers.iter().map(links_of).collect(),
            onward_capabilities: BitSet::from_members(
                all.len(),
                hops.map(|(position, _)| position),
            ),
            callers: caller_indexes,
            selections: RefCell::default(),
            graphs: RefCell::default(),
        }
    }

    /// Indexes an amended copy of the configuration, reusing the selections that the two share.
    pub(super) fn for_amended<'b>(&'b self, amended: &'b Policy) -> GrantIndex<'b> {
        GrantIndex { selections: self.selections.clone(), ..GrantIndex::new(amended) }
    }

    pub(super) fn graph(&self, origin: &str, bound: Bound) -> Rc<Graph> {
        let clauses = &self.policy.authorizer.clauses;
        let named =
            clauses.iter().any(|clause| clause.names_origin(origin)).then(|| origin.to_owned());
        let bound = if self.has_conditions() { bound } else { Bound::Upper };
        let mut graphs = self.graphs.borrow_mut();
        Rc::clone(graphs.entry((named, bound)).or_insert_with(|| {
            let applies: HashMap<*const Clause, Applicability> = clauses
                .iter()
                .map(|clause| (Arc::as_ptr(clause), clause.applies_for(origin)))
                .collect();
            // A `forbid` that may apply counts in the lower bound, and not in the upper bound.
            let is_included = |clause: &Arc<Clause>| match applies.get(&Arc::as_ptr(clause)) {
                Some(Applicability::Always) => true,
                Some(Applicability::Never) => false,
                _ => clause.is_permit == (bound == Bound::Upper),
            };
            Rc::new(Graph::build(self, &is_included))
        }))
    }

    pub(super) fn has_conditions(&self) -> bool {
        self.policy.authorizer.clauses.iter().any(|clause| clause.is_conditional())
    }

    pub(super) fn caller_index(&self, name: &str) -> Option<usize> {
        self.callers.get(name).copied()
    }

    pub(super) fn to_set<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> BitSet {
        BitSet::from_members(
            self.positions.len(),
            names.into_iter().filter_map(|name| self.positions.get(name).copied()),
        )
    }

    pub(super) fn selection_set(&self, selection: &'a Selection) -> Rc<BitSet> {
        let mut cache = self.selections.borrow_mut();
        let bits = || Rc::new(self.to_set(selection.iter().map(|name| &**name)));
        Rc::clone(cache.entry(Arc::as_ptr(selection).cast()).or_insert_with(bits))
    }

    pub(super) fn capabilities(
        &self,
        positions: impl IntoIterator<Item = usize>,
    ) -> Vec<&'a Arc<Capability>> {
        positions
            .into_iter()
            .filter_map(|position| self.policy.capabilities().get(position))
            .collect()
    }

    pub(super) fn names(&self, bits: &BitSet) -> Vec<String> {
        self.capabilities(bits.members())
            .iter()
            .map(|capability| capability.name().to_owned())
            .collect()
    }

    pub(super) fn full_set(&self) -> BitSet {
        BitSet::from_members(self.positions.len(), 0..self.positions.len())
    }

    pub(super) fn empty_set(&self) -> BitSet {
        self.to_set([])
    }
}

/// Limits on the set operations in one search: the first for everything that an origin reaches, the
/// second for the capabilities that one assertion names. Both allow far more chains than a readable
/// policy has.
pub(super) const SEARCH_BUDGET: usize = 400_000;
pub(super) const PROOF_BUDGET: usize = 20_000_000;

/// Whether grants might still lead from `origin` to anything that the assertion names.
pub(super) fn is_within_reach(index: &GrantIndex<'_>, assertion: &Assertion, origin: &str) -> bool {
    let found = index.search(
        origin,
        Bound::Upper,
        &index.to_set(assertion.reach.iter().map(|c| c.name())),
        SEARCH_BUDGET,
    );
    !found.reached.is_empty() || !found.undecided.is_empty()
}
