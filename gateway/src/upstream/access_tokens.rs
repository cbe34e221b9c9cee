//! Trades end users' tokens for those that agents accept (RFC 8693), and keeps them until they expire.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Request};
use parking_lot::Mutex;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::keys::Digest;
use reachgate_core::redact::MIN_SECRET_LEN;
use reachgate_core::refusal::{Code, Refusal};
use serde_json::Value;

use crate::engine::CallContext;
use crate::settings::TokenExchange;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 64 << 10;
const MAX_CACHED: usize = 20_000;
/// A token is given up this long before its end, so that it does not expire on the way.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);
const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// The errors of RFC 6749 and RFC 8693. Any other text of the server's could hold a token.
const USER_ERRORS: [&str; 5] =
    ["invalid_grant", "invalid_request", "invalid_scope", "access_denied", "invalid_token"];
const SETUP_ERRORS: [&str; 4] =
    ["invalid_client", "invalid_target", "unauthorized_client", "unsupported_grant_type"];

/// Calls that need the same token wait for one exchange.
type Slot = Arc<tokio::sync::Mutex<Option<AccessToken>>>;

/// The tokens by user's token, agent and scopes. They are only ever in memory.
#[derive(Default)]
pub(crate) struct AccessTokens(Mutex<FastMap<Digest, Slot>>);

#[derive(Clone)]
pub(crate) struct AccessToken {
    pub(crate) header: HeaderValue,
    key: Digest,
    expires: Instant,
}

impl AccessTokens {
    pub(crate) async fn get(
        &self,
        exchange: &TokenExchange,
        call: &CallContext,
    ) -> Result<AccessToken, Refusal> {
        let user_token = call.chain.user.token.as_ref().ok_or_else(|| {
            let agent = &call.endpoint.agent;
            Refusal::not_allowed(format!("`{agent}` is called with its end user's own rights, and this chain has no user's token"))
        })?;
        let own_scopes = call.capability.as_ref().map(|it| &it.scopes).filter(|it| !it.is_empty());
        let scopes = own_scopes.unwrap_or(&exchange.scopes);
        let form = url::form_urlencoded::Serializer::new(exchange.form.clone())
            .append_pair("subject_token", &user_token.0)
            .extend_pairs((!scopes.is_empty()).then(|| ("scope", scopes.join(" "))))
            .finish();

        let key = call.engine.keys.digest([&exchange.url, &form]);
        let slot = self.slot(key);
        let mut cached = slot.lock().await;
        if let Some(token) = cached.as_ref().filter(|token| Instant::now() < token.expires) {
            return Ok(token.clone());
        }
        let (header, lifetime) = request(exchange, form, scopes, call).await?;
        let expires = Instant::now() + lifetime.saturating_sub(EXPIRY_MARGIN.min(lifetime / 2));
        Ok(cached.insert(AccessToken { header, key, expires }).clone())
    }

    /// Drops a token that its agent did not accept.
    pub(crate) fn forget(&self, token: &AccessToken) {
        self.0.lock().remove(&token.key);
    }

    fn slot(&self, key: Digest) -> Slot {
        let mut slots = self.0.lock();
        if slots.len() >= MAX_CACHED && !slots.contains_key(&key) {
            let (now, mut kept) = (Instant::now(), 0..MAX_CACHED * 3 / 4);
            let is_live = |slot: &Slot| {
                slot.try_lock().map_or(true, |it| it.as_ref().is_some_and(|it| now < it.expires))
            };
            slots.retain(|_, slot| is_live(slot) && kept.next().is_some());
        }
        Arc::clone(slots.entry(key).or_default())
    }
}

impl AccessToken {
    /// Removes the token from a reply, since an agent may echo its request's headers.
    pub(crate) fn redact(&self, reply: bytes::Bytes) -> bytes::Bytes {
        let token =
            self.header.to_str().ok().and_then(|it| it.strip_prefix("Bearer ")).unwrap_or("");
        // JSON may escape the characters of base64, so the parts between them are hidden one by one.
        let parts = token.split(['/', '+', '=']).filter(|part| part.len() >= MIN_SECRET_LEN);
        let mut places = Vec::new();
        for part in parts.chain([token]).filter(|part| !part.is_empty()) {
            places.extend(memchr::memmem::find_iter(&reply, part).map(|start| (start, part.len())));
        }
        if places.is_empty() {
            return reply;
        }
        let mut hidden = Vec::from(reply);
        for (start, length) in places {
            hidden.iter_mut().skip(start).take(length).for_each(|byte| *byte = b'x');
        }
        hidden.into()
    }
}

/// Returns the `Authorization` header for the agent, and how long it is valid.
async fn request(
    exchange: &TokenExchange,
    form: String,
    scopes: &[String],
    call: &CallContext,
) -> Result<(HeaderValue, Duration), Refusal> {
    let describe =
        |cause: &str| format!("the token exchange for `{}` failed: {cause}", call.endpoint.agent);
    let request = Request::post(&exchange.url)
        .header(AUTHORIZATION, exchange.authorization.clone())
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .header(ACCEPT, "application/json");
    let request = request
        .body(form.into())
        .map_err(|_| Refusal::misconfigured(describe("its `url` is not valid")))?;
    let unreachable = |cause: String| Refusal::new(Code::NetworkError, describe(&cause));
    let response = call.engine.services.send(request, TIMEOUT, MAX_ANSWER_BYTES).await;
    let response = response.map_err(|error| unreachable(error.to_string()))?;
    let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let text = |key| answer.get(key).and_then(Value::as_str).unwrap_or("");

    let denial = || describe(&format!("the authorization server answered `{}`", text("error")));
    match response.status() {
        _ if USER_ERRORS.contains(&text("error")) => return Err(Refusal::not_allowed(denial())),
        _ if SETUP_ERRORS.contains(&text("error")) => return Err(Refusal::misconfigured(denial())),
        status if !status.is_success() => {
            return Err(unreachable(format!("the authorization server answered {status}")));
        }
        _ => {}
    }
    let header = HeaderValue::try_from(format!("Bearer {}", text("access_token"))).ok();
    let is_bearer =
        !text("access_token").is_empty() && text("token_type").eq_ignore_ascii_case("bearer");
    let mut header = header
        .filter(|_| is_bearer)
        .ok_or_else(|| Refusal::misconfigured(describe("the answer has no bearer token")))?;
    header.set_sensitive(true);
    // Some servers add scopes that only name the user. Any other would widen what the call can do.
    let is_unasked = |scope: &str| {
        !["openid", "profile", "email"].contains(&scope) && scopes.iter().all(|it| it != scope)
    };
    if !scopes.is_empty() && text("scope").split_whitespace().any(is_unasked) {
        return Err(Refusal::misconfigured(describe(
            "the token has more scopes than were asked for",
        )));
    }
    let seconds =
        answer.get("expires_in").and_then(|it| it.as_u64().or_else(|| it.as_str()?.parse().ok()));
    Ok((header, seconds.map_or(DEFAULT_LIFETIME, Duration::from_secs).min(MAX_LIFETIME)))
}
