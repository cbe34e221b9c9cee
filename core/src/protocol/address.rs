//! Where an agent is, as far as its protocol needs to know.

use bytes::Bytes;

use crate::id::Name;
use crate::url::{FixedQuery, Url};

/// An agent's URL, and the other addresses that requests to it may name.
#[derive(Clone)]
pub struct Address {
    pub agent: Name,
    pub url: Url,
    pub query: Option<FixedQuery>,
    /// Paths below `url` at which the agent speaks its protocol too.
    pub interfaces: Vec<String>,
    pub tenant: Option<String>,
    pub webhooks: Vec<Url>,
    pub file_urls: Vec<Url>,
}

impl Address {
    /// Removes the secret fields of the configured query from `reply`. Servers repeat a request's
    /// URL in links and error pages.
    pub fn redact_fixed_query(&self, reply: Bytes) -> Bytes {
        match self.query.as_ref().and_then(|query| query.secret_fields.as_ref()) {
            Some(fields) if fields.is_match(&reply) => {
                fields.replace_all(&reply, b"hidden").into_owned().into()
            }
            _ => reply,
        }
    }
}
