//! The scorers of `risk` rules.

use std::time::Duration;

use http::HeaderMap;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::url::read_service_url;
use reachgate_core::yaml::{Diagnostic, Node};

use super::headers::read_fixed_headers;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

/// The service that scores calls for one rule.
pub(crate) struct Scorer {
    pub(crate) url: String,
    pub(crate) headers: HeaderMap,
    pub(crate) timeout: Duration,
}

/// Reads the scorer of each of `rules` that has one.
pub(super) fn read_all(
    rules: &[Node],
    secrets: &mut Vec<String>,
) -> Result<FastMap<Name, Scorer>, Diagnostic> {
    let mut scorers = FastMap::default();
    for rule in rules.iter().map(Node::unchecked_fields) {
        let Some(url) = rule.get("scorer") else { continue };
        let scorer = Scorer {
            url: read_service_url(url, secrets)?,
            headers: rule
                .read("headers", |node| read_fixed_headers(node, secrets))?
                .unwrap_or_default(),
            timeout: rule.read("timeout", Node::duration)?.unwrap_or(DEFAULT_TIMEOUT),
        };
        scorers.insert(rule.require("name")?.text()?.into(), scorer);
    }
    Ok(scorers)
}
