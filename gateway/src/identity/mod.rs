//! Authenticates callers, and finds the end user that they act for.

mod certificate;
mod jwt;
mod key_set;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use http::header::AUTHORIZATION;
use reachgate_core::call::{Caller, User, UserToken};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::header;
use reachgate_core::id::Name;
use reachgate_core::keys::sha256;
use reachgate_core::refusal::{Code, Refusal};

pub(crate) use self::certificate::Certificate;
pub(crate) use self::jwt::Issuer;
use self::jwt::Purpose;
pub(crate) use self::key_set::{KeySet, KeySource};

/// What the connection tells about its caller.
#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) certificate: Option<Certificate>,
    /// Whether the connection arrived when `limits.connections` were already open.
    pub(crate) is_over_limit: bool,
    /// The first agent that has identified itself on the connection.
    pub(crate) caller: Arc<OnceLock<Name>>,
    /// A request holds a clone while it only waits to be refused.
    pub(crate) refusals: Arc<()>,
}

/// Every configured credential, and the agent that it identifies.
#[derive(Default, Clone)]
pub(crate) struct Credentials {
    /// Keyed by digest, so that the time a look-up takes says nothing about any token.
    tokens: FastMap<[u8; 32], Caller>,
    certificates: HashMap<String, Name>,
    pub(crate) issuers: Vec<(Name, Issuer)>,
    /// The issuer that verifies `Reach-Subject`, for each agent that may send that header.
    pub(crate) subject_issuers: HashMap<Name, Issuer>,
    pub(crate) anonymous: Option<Name>,
    /// Whether a user's token stays with their chain, to be exchanged.
    pub(crate) keeps_user_tokens: bool,
}

impl Credentials {
    /// Adds a bearer token. Returns the agent that had it before, if any.
    pub(crate) fn add_token(&mut self, token: &str, caller: Caller) -> Option<Name> {
        self.tokens.insert(sha256(token), caller).map(|earlier| earlier.agent)
    }

    /// Adds a certificate name. Returns the agent that had it before, if any.
    pub(crate) fn add_certificate(&mut self, name: &str, agent: Name) -> Option<Name> {
        self.certificates.insert(normalize_name(name), agent)
    }

    pub(crate) fn refresh_stale_keys(&self) {
        let caller_issuers = self.issuers.iter().map(|(_, issuer)| issuer);
        for issuer in caller_issuers.chain(self.subject_issuers.values()) {
            issuer.keys.refresh_if_stale();
        }
    }

    /// Authenticates a request. `certificate` has the names in the caller's certificate, which TLS
    /// has verified.
    pub(crate) async fn authenticate(
        &self,
        headers: &HeaderMap,
        certificate: Option<&[String]>,
    ) -> Result<Caller, Refusal> {
        let mut named = certificate
            .into_iter()
            .flatten()
            .filter_map(|n| self.certificates.get(&normalize_name(n)));
        let authorization =
            header::single_value(headers, AUTHORIZATION).map_err(unauthenticated)?;
        let caller = match (authorization, named.clone().next()) {
            (Some(value), _) => self.authenticate_bearer(value).await?,
            (None, Some(agent)) => agent.clone().into(),
            (None, None) if certificate.is_some() => {
                return Err(unauthenticated("the certificate belongs to no agent"));
            }
            (None, None) => self
                .anonymous
                .clone()
                .ok_or_else(|| unauthenticated("the request has no credential"))?
                .into(),
        };
        if named.any(|agent| *agent != caller.agent) {
            return Err(unauthenticated("the request's credentials belong to different agents"));
        }
        Ok(caller)
    }

    /// The user in the `Reach-Subject` of an agent that starts chains.
    pub(crate) async fn verify_subject(
        &self,
        agent: &str,
        headers: &HeaderMap,
    ) -> Result<Option<User>, Refusal> {
        let Some(value) =
            header::single_value(headers, "reach-subject").map_err(unauthenticated)?
        else {
            return Ok(None);
        };
        let issuer = self.subject_issuers.get(agent);
        let issuer = issuer.ok_or_else(|| {
            unauthenticated(format!(
                "`{agent}` has no `subject_jwt` setting, so its `Reach-Subject` cannot be verified"
            ))
        })?;
        let user =
            Box::pin(self.verify(issuer, bearer_token(value).unwrap_or(value), Purpose::NamesUser))
                .await;
        user.map(Some).map_err(|refusal| Refusal {
            cause: format!("`Reach-Subject`: {}", refusal.cause),
            ..refusal
        })
    }

    async fn verify(
        &self,
        issuer: &Issuer,
        token: &str,
        purpose: Purpose,
    ) -> Result<User, Refusal> {
        let user = issuer.verify(token, purpose).await?;
        Ok(User { token: self.keeps_user_tokens.then(|| UserToken(token.into())), ..user })
    }

    async fn authenticate_bearer(&self, value: &str) -> Result<Caller, Refusal> {
        let token = bearer_token(value)
            .ok_or_else(|| unauthenticated("the credential is not a bearer token"))?;
        if let Some(caller) = self.tokens.get(&sha256(token)) {
            return Ok(caller.clone());
        }
        let claims = jwt::unverified_claims(token).filter(|_| !self.issuers.is_empty());
        let claims = claims.ok_or_else(|| unauthenticated("the token belongs to no agent"))?;
        let mut matching = self.issuers.iter().filter(|(_, issuer)| issuer.matches_claims(&claims));
        match (matching.next(), matching.next()) {
            (Some((agent, issuer)), None) => Ok(Caller {
                host: None,
                agent: agent.clone(),
                user: Box::pin(self.verify(issuer, token, Purpose::Authenticates)).await?,
            }),
            (None, _) => {
                Err(unauthenticated("the JWT's issuer, audience and claims match no agent"))
            }
            (Some(_), Some(_)) => Err(unauthenticated("the JWT matches more than one agent")),
        }
    }
}

/// The token in a `Bearer <token>` header value.
pub(crate) fn bearer_token(value: &str) -> Option<&str> {
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Case matters in the path of a SPIFFE id, and not in a DNS name.
fn normalize_name(name: &str) -> String {
    if name.contains("://") { name.to_owned() } else { name.to_ascii_lowercase() }
}

fn unauthenticated(cause: impl Into<String>) -> Refusal {
    Refusal::new(Code::Unauthenticated, cause).with_status(http::StatusCode::UNAUTHORIZED)
}
