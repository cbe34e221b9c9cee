//! Computes what each origin can reach through any chain, from grants and `onward` alone.
//!
//! A condition that reads more than the origin is not solved. It is assumed once to be true and
//! once to be false, which gives an upper and a lower bound on what an origin can reach.

mod bits;
mod graph;
mod search;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub(super) use self::bits::Bits;
pub(super) use self::graph::Graph;
use crate::config::{Capability, Config, Selection};
use crate::policy::{Applies, Clause, Slice};
use crate::table::Table;

/// Which calls a search assumes to pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Bound {
    /// Every call that might pass for some arguments and some user.
    Most,
    /// Only the calls that pass without depending on a condition.
    Least,
}

/// An index of a policy's grants for reachability searches. It numbers callers and capabilities.
pub(super) struct Map<'a> {
    config: &'a Config,
    positions: Table<&'a str, usize>,
    callers: HashMap<&'a str, usize>,
    /// Each caller's links, by the caller's index.
    links: Vec<Vec<Link<'a>>>,
    /// The capabilities of the agents that call onward.
    hops: Bits,
    /// A cache, keyed by the address of a selection.
    selections: RefCell<HashMap<*const (), Rc<Bits>>>,
    graphs: RefCell<Graphs>,
}

/// Cached graphs by origin and bound. Origins that no condition names share the key `None`.
type Graphs = HashMap<(Option<String>, Bound), Rc<Graph>>;

/// The capabilities of one callee on which one caller has the same clauses.
struct Link<'a> {
    /// The callee's index among the callers, if it can make calls itself.
    callee: Option<usize>,
    capabilities: Bits,
    slice: &'a Slice,
}

impl<'a> Map<'a> {
    pub(super) fn of(config: &'a Config) -> Self {
        let all = config.capabilities();
        let callers: Vec<&str> = config.catalog.callers().map(|name| &**name).collect();
        let numbers: HashMap<&str, usize> = callers.iter().copied().zip(0..).collect();
        let (mut groups, mut known) = (Vec::new(), HashMap::new());
        for (position, capability) in all.iter().enumerate() {
            let Some(slices) = config.policy.slices(&capability.name) else { continue };
            let callee = numbers.get(capability.agent()).copied();
            let group = *known.entry((Arc::as_ptr(slices), callee)).or_insert_with(|| {
                groups.push((slices, callee, Bits::of(all.len(), [])));
                groups.len() - 1
            });
            if let Some((.., members)) = groups.get_mut(group) {
                members.insert(position);
            }
        }
        let links_of = |caller: &&str| {
            let (mut links, mut known) = (Vec::<Link<'_>>::new(), HashMap::new());
            for (slices, callee, members) in &groups {
                let slice = Some(slices.of(caller)).filter(|slice| !slice.clauses.is_empty());
                let Some(slice) = slice else { continue };
                let position = *known.entry((Arc::as_ptr(slice), *callee)).or_insert(links.len());
                match links.get_mut(position) {
                    Some(link) => link.capabilities.add(members),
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
            .filter(|(_, capability)| numbers.contains_key(capability.agent()));
        Self {
            config,
            positions: all.iter().map(|capability| capability.name()).zip(0..).collect(),
            links: callers.iter().map(links_of).collect(),
            hops: Bits::of(all.len(), hops.map(|(position, _)| position)),
            callers: numbers,
            selections: RefCell::default(),
            graphs: RefCell::default(),
        }
    }

    /// Indexes an amended copy of the configuration, reusing the selections that the two share.
    pub(super) fn after<'b>(&'b self, amended: &'b Config) -> Map<'b> {
        Map { selections: self.selections.clone(), ..Map::of(amended) }
    }

    pub(super) fn graph(&self, origin: &str, bound: Bound) -> Rc<Graph> {
        let clauses = &self.config.policy.clauses;
        let named =
            clauses.iter().any(|clause| clause.names_origin(origin)).then(|| origin.to_owned());
        let bound = if self.has_conditions() { bound } else { Bound::Most };
        let mut graphs = self.graphs.borrow_mut();
        Rc::clone(graphs.entry((named, bound)).or_insert_with(|| {
            let applies: HashMap<*const Clause, Applies> = clauses
                .iter()
                .map(|clause| (Arc::as_ptr(clause), clause.applies_for(origin)))
                .collect();
            // A `forbid` that may apply counts in the lower bound, and not in the upper bound.
            let counts = |clause: &Arc<Clause>| match applies.get(&Arc::as_ptr(clause)) {
                Some(Applies::Always) => true,
                Some(Applies::Never) => false,
                _ => clause.is_permit == (bound == Bound::Most),
            };
            Rc::new(Graph::of(self, &counts))
        }))
    }

    pub(super) fn has_conditions(&self) -> bool {
        self.config.policy.clauses.iter().any(|clause| clause.is_conditional())
    }

    pub(super) fn caller(&self, name: &str) -> Option<usize> {
        self.callers.get(name).copied()
    }

    pub(super) fn bits<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Bits {
        Bits::of(
            self.positions.len(),
            names.into_iter().filter_map(|name| self.positions.get(name).copied()),
        )
    }

    pub(super) fn selected(&self, selection: &'a Selection) -> Rc<Bits> {
        let mut known = self.selections.borrow_mut();
        let bits = || Rc::new(self.bits(selection.iter().map(|name| &**name)));
        Rc::clone(known.entry(Arc::as_ptr(selection).cast()).or_insert_with(bits))
    }

    pub(super) fn capabilities(
        &self,
        positions: impl IntoIterator<Item = usize>,
    ) -> Vec<&'a Arc<Capability>> {
        positions
            .into_iter()
            .filter_map(|position| self.config.capabilities().get(position))
            .collect()
    }

    pub(super) fn names(&self, bits: &Bits) -> Vec<String> {
        self.capabilities(bits.members())
            .iter()
            .map(|capability| capability.name().to_owned())
            .collect()
    }

    pub(super) fn everything(&self) -> Bits {
        Bits::of(self.positions.len(), 0..self.positions.len())
    }

    pub(super) fn nothing(&self) -> Bits {
        self.bits([])
    }
}
