//! An index of an agent's capabilities by method, so that lookup time does not grow with their
//! number.

use std::sync::Arc;

use super::{Capability, Method};
use crate::fast_hash::{FastMap, FastSet};
use crate::text::fold_key;

/// One agent's capabilities, grouped by what a request names.
#[derive(Clone, Default)]
pub struct MethodIndex {
    named: NameIndex,
    prompts: NameIndex,
    /// Routes and resources, which are patterns.
    addresses: Vec<Arc<Capability>>,
    wildcard: Vec<Arc<Capability>>,
}

/// Capabilities by exact name, and the case-folded forms of those names.
#[derive(Clone, Default)]
struct NameIndex {
    exact: FastMap<String, Vec<Arc<Capability>>>,
    folded: FastSet<String>,
}

impl MethodIndex {
    pub(super) fn new(capabilities: &[Arc<Capability>]) -> Self {
        let mut methods = Self::default();
        for capability in capabilities {
            let list = match &capability.method {
                Method::Named(name) => methods.named.list_for(name),
                Method::Prompt(name) => methods.prompts.list_for(name),
                Method::Route(_) | Method::Resource(_) => &mut methods.addresses,
                Method::Wildcard => &mut methods.wildcard,
            };
            list.push(Arc::clone(capability));
        }
        methods
    }

    /// The capabilities that serve `method`. Their `match` settings choose among them.
    pub fn lookup(&self, method: &Method) -> impl Iterator<Item = &Arc<Capability>> {
        let (named, address) = match method {
            Method::Named(name) => (self.named.get(name), None),
            Method::Prompt(name) => {
                (self.prompts.get(name).or_else(|| self.prompts.get("*")), None)
            }
            address if self.addresses.iter().any(|c| c.method == *address) => {
                (Some(&*self.addresses), Some(address))
            }
            _ => (None, None),
        };
        let candidates = named.unwrap_or(&self.wildcard).iter();
        candidates.filter(move |capability| address.is_none_or(|own| capability.method == *own))
    }
}

impl NameIndex {
    fn list_for(&mut self, name: &str) -> &mut Vec<Arc<Capability>> {
        self.folded.insert(fold_key(name));
        self.exact.entry(name.to_owned()).or_default()
    }

    /// The capabilities for `name`. A name that differs from a known one only in spelling gets an
    /// empty list and no fallback to `*`, because a lenient server would run `Delete` as `delete`.
    fn get(&self, name: &str) -> Option<&[Arc<Capability>]> {
        let exact = self.exact.get(name).map(Vec::as_slice);
        exact.or_else(|| self.folded.contains(&fold_key(name.trim())).then_some(&[]))
    }
}
