//! How an MCP client finds the issuer of its token: the metadata and the challenge of RFC 9728.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, Response};
use percent_encoding::percent_decode_str;
use reachgate_core::catalog::Protocol;
use reachgate_core::protocol::JSON;
use reachgate_core::protocol::mcp::ENDPOINT_PATH;
use reachgate_core::record::{Decision, Outcome};
use reachgate_core::refusal::Refusal;
use serde_json::json;

use super::{RequestHandler, address, mcp_endpoint, split_path};
use crate::identity::Issuer;
use crate::settings::Deployment;

const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

impl RequestHandler<'_> {
    /// The reply, if the request is for an agent's metadata. That needs no credential.
    pub(super) fn resource_metadata(&mut self) -> Option<Result<Response<Bytes>, Refusal>> {
        let path = self.head.uri.path().strip_prefix(METADATA_PATH)?;
        let agent = percent_decode_str(path.trim_matches('/')).decode_utf8_lossy();
        // A client that builds the address itself includes the path of `public_url`.
        let deployment = Arc::clone(&self.pending.deployment);
        let name = if format!("/{agent}").ends_with(ENDPOINT_PATH) {
            None
        } else {
            agent.rsplit('/').next()
        };
        let (path, issuers) = find_resource(&deployment, name)?;
        if self.head.method != Method::GET || issuers.is_empty() {
            return None;
        }
        let mut metadata = json!({
            "resource": address::public_base(&deployment.settings, self.head) + &path,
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
        let record = &mut self.pending.record;
        record.agent = name.map(str::to_owned);
        (record.method, record.housekeeping) = (Some("resource metadata".into()), true);
        if let Err(refusal) = address::check(&deployment.settings, self.head) {
            return Some(Err(refusal));
        }
        (record.decision, record.outcome) = (Decision::Allow, Outcome::Succeeded);
        self.pending.is_discovery = true;
        let recorded = self.gateway.engine.record_request(&mut self.pending);
        Some(recorded.map(|()| response).map_err(|error| Refusal::audit_failed(&error)))
    }

    /// Adds the metadata's address to the challenge of a refusal, if it has one.
    pub(super) fn add_to_challenge(&self, response: &mut Response<Bytes>) -> Option<()> {
        let challenge = response.headers_mut().get_mut(WWW_AUTHENTICATE)?;
        let deployment = &self.pending.deployment;
        let name = (!mcp_endpoint::is_for_it(self.head)).then(|| split_path(self.head).0);
        let (agent, _) = find_resource(deployment, name.as_deref())
            .filter(|(_, issuers)| !issuers.is_empty())?;
        let base = address::public_base(&deployment.settings, self.head);
        let has_token = self.head.headers.contains_key(AUTHORIZATION);
        let error = if has_token { r#", error="invalid_token""# } else { "" };
        let realm = challenge.to_str().ok()?;
        let extended =
            format!(r#"{realm}{error}, resource_metadata="{base}{METADATA_PATH}{agent}""#);
        *challenge = extended.try_into().ok()?;
        Some(())
    }
}

/// The path of the agent, or else of the single MCP endpoint, and the token issuers of the callers that
/// may connect there.
fn find_resource<'a>(
    Deployment { policy, settings }: &'a Deployment,
    agent: Option<&str>,
) -> Option<(String, Vec<&'a Issuer>)> {
    let path = agent
        .map_or(Some(ENDPOINT_PATH.to_owned()), |it| Some(policy.endpoint(it)?.public_path()))?;
    let servers = || {
        policy.endpoints().filter(|it| {
            it.protocol == Protocol::Mcp && agent.is_none_or(|agent| *it.agent == *agent)
        })
    };
    let may_connect =
        |caller: &str| servers().any(|it| policy.is_observing() || policy.may_discover(caller, it));
    let issuers = settings.credentials.issuers.iter().filter(|(caller, _)| may_connect(caller));
    Some((path, issuers.map(|(_, issuer)| issuer).collect()))
}

/// Removes duplicates and keeps the order, since a client takes the first.
fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    texts.filter(|text| seen.insert(*text)).collect()
}
