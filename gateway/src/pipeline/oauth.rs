//! How an MCP client finds the issuer of its token: the metadata and the challenge of RFC 9728.

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, Response};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::{RequestHandler, address, split_path};
use crate::audit::{Decision, Outcome, Record};
use crate::config::{Config, Endpoint, Protocol};
use crate::identity::Issuer;
use crate::protocol::JSON;
use crate::refusal::Refusal;

const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

impl RequestHandler<'_> {
    /// The reply, if the request is for an agent's metadata. That needs no credential.
    pub(super) fn resource_metadata(&mut self) -> Option<Result<Response<Bytes>, Refusal>> {
        let path = self.head.uri.path().strip_prefix(METADATA_PATH)?;
        let agent = percent_decode_str(path.trim_matches('/')).decode_utf8_lossy();
        // A client that builds the address itself includes the path of `public_url`.
        let endpoint = self.config.endpoint(agent.rsplit('/').next()?)?;
        let issuers = issuers_for(&self.config, endpoint);
        if self.head.method != Method::GET || issuers.is_empty() {
            return None;
        }
        let mut metadata = json!({
            "resource": address::public_url(&self.config, self.head, endpoint),
            "authorization_servers": distinct(issuers.iter().map(|issuer| &*issuer.name)),
            "bearer_methods_supported": ["header"],
        });
        // A token with the scopes of two agents would fit both, and be refused.
        if let [only] = issuers.as_slice()
            && only.scopes().count() > 0
            && let Some(metadata) = metadata.as_object_mut()
        {
            metadata.insert("scopes_supported".to_owned(), distinct(only.scopes()).into());
        }
        let mut response = Response::new(Bytes::from(metadata.to_string()));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
        self.record.agent = Some(endpoint.agent.to_string());
        (self.record.method, self.record.housekeeping) = (Some("resource metadata".into()), true);
        if let Err(refusal) = address::check(&self.config, self.head) {
            return Some(Err(self.refuse(refusal)));
        }
        let (decision, outcome) = (Decision::Allow, Outcome::Succeeded);
        let record = Record { decision, outcome, ..std::mem::take(&mut self.record) };
        let recorded = self.gateway.record_or_count(&self.config, record);
        Some(recorded.map(|()| response).map_err(|error| Refusal::audit_failed(&error)))
    }

    /// Adds the metadata's address to the challenge of a refusal, if it has one.
    pub(super) fn add_to_challenge(&self, response: &mut Response<Bytes>) -> Option<()> {
        let challenge = response.headers_mut().get_mut(WWW_AUTHENTICATE)?;
        let endpoint = self.config.endpoint(&split_path(self.head).0)?;
        issuers_for(&self.config, endpoint).first()?;
        let (base, agent) = (address::public_base(&self.config, self.head), endpoint.public_path());
        let has_token = self.head.headers.contains_key(AUTHORIZATION);
        let error = if has_token { r#", error="invalid_token""# } else { "" };
        let realm = challenge.to_str().ok()?;
        let extended =
            format!(r#"{realm}{error}, resource_metadata="{base}{METADATA_PATH}{agent}""#);
        *challenge = extended.try_into().ok()?;
        Some(())
    }
}

/// The token issuers of the callers that may connect to `endpoint`.
fn issuers_for<'a>(config: &'a Config, endpoint: &Endpoint) -> Vec<&'a Issuer> {
    let may_connect = |caller: &str| {
        endpoint.protocol == Protocol::Mcp
            && (config.is_observing() || config.may_discover(caller, endpoint))
    };
    let issuers = config.credentials.issuers.iter();
    issuers.filter(|(caller, _)| may_connect(caller)).map(|(_, issuer)| issuer).collect()
}

/// Removes duplicates and keeps the order, since a client takes the first.
fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    texts.filter(|text| seen.insert(*text)).collect()
}
