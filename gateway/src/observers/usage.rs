//! How much of a limit is in use.

use std::fmt;

use reachgate_core::id::Name;

/// What a limit applies to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Limit {
    /// The limit's key under `limits`.
    pub(crate) key: &'static str,
    /// What is counted.
    pub(crate) kind: &'static str,
    /// The origin or the stdio server that has this limit to itself.
    pub(crate) agent: Option<Name>,
    pub(crate) rule: Option<Name>,
}

pub(crate) struct Usage {
    pub(crate) limit: Limit,
    pub(crate) used: usize,
    pub(crate) max: usize,
}

impl Usage {
    pub(crate) fn percent(&self) -> usize {
        self.used.saturating_mul(100) / self.max.max(1)
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Limit { key, kind, agent, rule } = &self.limit;
        let rule = rule.as_ref().map(|rule| format!(" of rule {rule}")).unwrap_or_default();
        let agent = agent.as_ref().map(|agent| format!(" for {agent}")).unwrap_or_default();
        let (percent, max) = (self.percent(), self.max);
        write!(
            out,
            "The {kind}{rule}{agent} have reached {percent}% of limits.{key}, which is {max}"
        )
    }
}
