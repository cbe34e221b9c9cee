//! Who is calling.

use std::collections::HashMap;

use aws_lc_rs::digest;
use http::HeaderMap;
use http::header::AUTHORIZATION;

use crate::config::Name;
use crate::refusal::{Code, Refusal};

/// An agent whose credential was accepted.
#[derive(Debug, Clone)]
pub(crate) struct Caller {
    pub(crate) agent: Name,
    /// The end user. It counts only where a chain starts.
    pub(crate) subject: Option<Name>,
}

#[derive(Default)]
pub(crate) struct Credentials {
    /// Keyed by digest, so that the time a look-up takes says nothing about any token.
    tokens: HashMap<Vec<u8>, Caller>,
}

impl Credentials {
    /// Returns the agent that had the token before, if any.
    pub(crate) fn add_token(&mut self, token: &str, agent: Name) -> Option<Name> {
        let earlier = self.tokens.insert(digest_of(token), Caller { agent, subject: None });
        earlier.map(|caller| caller.agent)
    }

    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Caller, Refusal> {
        let refuse = |cause| Refusal::new(Code::Unauthenticated, cause);
        if headers.contains_key("reach-subject") {
            return Err(refuse("`Reach-Subject` cannot be verified"));
        }
        let mut values = headers.get_all(AUTHORIZATION).iter();
        let value = values.next().ok_or_else(|| refuse("the request has no credential"))?;
        if values.next().is_some() {
            return Err(refuse("the request has more than one credential"));
        }
        let (_, token) = value
            .to_str()
            .ok()
            .and_then(|text| text.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refuse("the credential is not a bearer token"))?;
        let caller = self.tokens.get(&digest_of(token.trim()));
        caller.cloned().ok_or_else(|| refuse("the token belongs to no agent"))
    }
}

fn digest_of(token: &str) -> Vec<u8> {
    digest::digest(&digest::SHA256, token.as_bytes()).as_ref().to_vec()
}
