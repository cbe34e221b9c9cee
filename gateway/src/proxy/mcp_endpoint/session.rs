//! Finds the session that a request belongs to. It is kept in the state, so any replica can serve it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{StatusCode, request};
use reachgate_core::call::Caller;
use reachgate_core::chain::headers::{ChainHeaders, tokens_in_baggage};
use reachgate_core::header::single_value;
use reachgate_core::id::{Name, Time};
use reachgate_core::json::Object;
use reachgate_core::keys::random_bytes;
use reachgate_core::protocol::mcp::SESSION_VERSIONS;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::{Change, Key, McpSession, Namespace, State};
use reachgate_core::text::hex;
use serde_json::{Value, json};

use super::links::SESSION_HEADER;
use super::message::Message;
use crate::gateway::Gateway;
use crate::identity::Peer;
use crate::proxy::RequestHandler;
use crate::settings::Deployment;
use crate::store::TransactionResult;

/// How long an unused session is kept.
const IDLE_TTL: Duration = Duration::from_secs(30 * 24 * 3600);
/// A client of the 2026 revision has no session. Its calls are one task until it pauses for this long.
const STATELESS_IDLE_TTL: Duration = Duration::from_secs(3600);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
const MAX_HELLO_BYTES: usize = 4 << 10;

/// A session as one request sees it.
pub(super) struct Session {
    pub(super) gateway: Arc<Gateway>,
    pub(super) deployment: Arc<Deployment>,
    pub(super) peer: Arc<Peer>,
    pub(super) head: Arc<request::Parts>,
    pub(super) caller: Caller,
    /// The request's `_meta`, which may hold its chain token.
    pub(super) meta: Option<Box<Object>>,
    pub(super) is_stateless: bool,
    pub(super) key: Key,
    pub(super) stored: McpSession,
    /// The session's id, if this request has opened it.
    pub(super) new_id: Option<String>,
}

impl Session {
    pub(super) async fn find(
        handler: &RequestHandler<'_>,
        head: &Arc<request::Parts>,
        caller: Caller,
        message: &Message<'_>,
    ) -> Result<Arc<Self>, Refusal> {
        let (engine, deployment) = (&handler.gateway.engine, &handler.pending.deployment);
        let is_stateless = message.is_stateless();
        let new_id =
            (message.label() == "initialize" && !is_stateless).then(random_id).transpose()?;
        let id: Cow<'_, str> = match (
            &new_id,
            single_value(&head.headers, SESSION_HEADER).map_err(Refusal::bad_request)?,
        ) {
            // A stateless client may name itself, so that it shares no server's session with others.
            (_, client) if is_stateless => {
                json!([Box::pin(chain_owner(handler, message)).await?, client]).to_string().into()
            }
            (Some(id), _) => id.into(),
            (None, Some(id)) => id.into(),
            (None, None) => {
                let status = if message.verb == http::Method::POST {
                    StatusCode::BAD_REQUEST
                } else {
                    StatusCode::METHOD_NOT_ALLOWED
                };
                return Err(Refusal::bad_request(
                    "the request has no `Mcp-Session-Id`, so send `initialize` first",
                )
                .with_status(status));
            }
        };
        // With its owner in the key, a session cannot be found by anyone else.
        let (kind, ttl) =
            if is_stateless { ("stateless", STATELESS_IDLE_TTL) } else { ("session", IDLE_TTL) };
        let owner = [&caller.agent, caller.user.subject.as_deref().unwrap_or("")];
        let key =
            Namespace::McpSession.key(engine.keys.digest([kind, &id].into_iter().chain(owner)));

        let known = engine
            .store
            .read_with(key, |state, now| state.get::<McpSession>(key, now).cloned())
            .await?;
        let stored = match known {
            Some(stored) => stored,
            None if is_stateless || new_id.is_some() => {
                let task = format!("s-{}", random_id()?.split_at(16).0).into();
                let session = McpSession {
                    task,
                    hello: Arc::new(hello(message)?),
                    links: Arc::default(),
                    until: Time::now() + ttl,
                };
                let open = Change::open_mcp_session(
                    key,
                    &caller,
                    &engine.keys,
                    session.clone(),
                    deployment.limits().state_per_origin,
                );
                let keep_first = move |state: &State, now| {
                    TransactionResult::new(
                        state.get::<McpSession>(key, now).cloned(),
                        vec![open.clone()],
                    )
                };
                Box::pin(engine.store.transact(keep_first)).await?.0.unwrap_or(session)
            }
            None => {
                return Err(Refusal::bad_request("the session has ended, so open a new one")
                    .with_status(StatusCode::NOT_FOUND));
            }
        };
        if stored.until + RENEWAL_INTERVAL < Time::now() + ttl {
            engine.store.submit_best_effort(Change::renew_mcp_session(key, ttl));
        }
        let (gateway, peer) = (Arc::clone(handler.gateway), Arc::clone(handler.peer));
        let (deployment, head, meta) =
            (Arc::clone(deployment), Arc::clone(head), message.params.meta.clone());
        Ok(Arc::new(Self {
            gateway,
            deployment,
            peer,
            head,
            caller,
            meta,
            is_stateless,
            key,
            stored,
            new_id,
        }))
    }

    pub(super) fn task(&self) -> Name {
        let named = ChainHeaders::read(&self.head.headers).ok().and_then(|it| it.task);
        named.map_or_else(|| self.stored.task.clone(), Name::from)
    }

    /// The servers that the caller may connect to.
    pub(super) fn servers(&self) -> Vec<Name> {
        let policy = &self.gateway.engine.deployment().policy;
        let may_connect = |agent: &&Name| {
            policy.is_observing()
                || policy
                    .endpoint(agent)
                    .is_some_and(|it| policy.may_discover(&self.caller.agent, it))
        };
        policy.mcp_names.servers().filter(may_connect).cloned().collect()
    }

    pub(super) async fn is_open(&self) -> bool {
        let read = self
            .gateway
            .engine
            .store
            .read_with(self.key, |state, now| state.get::<McpSession>(self.key, now).is_some());
        read.await.unwrap_or(false)
    }

    pub(super) async fn end(&self) -> Result<(), Refusal> {
        Ok(self.gateway.engine.store.submit(vec![Change::remove(self.key)]).wait().await?)
    }
}

fn random_id() -> Result<String, Refusal> {
    random_bytes::<16>()
        .map(|id| hex(&id))
        .map_err(|error| Refusal::new(Code::Unavailable, error.to_string()))
}

/// Whose chain a stateless request is in. An agent that serves many users must not share a server's
/// session among them.
async fn chain_owner(
    handler: &RequestHandler<'_>,
    message: &Message<'_>,
) -> Result<String, Refusal> {
    let in_body = tokens_in_baggage(message.meta("baggage").and_then(Value::as_str).unwrap_or(""));
    let Some(token) = handler.chain_headers()?.tokens.into_iter().chain(in_body).next() else {
        return Ok(String::new());
    };
    let chain = handler.gateway.engine.find_chain(&token).await?;
    Ok(chain.map(|chain| json!([chain.origin, chain.user.subject]).to_string()).unwrap_or_default())
}

/// What each server is told in `initialize`. For a stateless client it offers nothing, since a server's
/// requests in a session could not reach that client.
fn hello(message: &Message<'_>) -> Result<Value, Refusal> {
    let request: Value = serde_json::from_slice(&message.body).unwrap_or_default();
    let given = |key| {
        request.get("params").and_then(|params| params.get(key)).filter(|_| !message.is_stateless())
    };
    let version = SESSION_VERSIONS
        .into_iter()
        .find(|it| given("protocolVersion").is_some_and(|given| given == it));
    let hello = json!({
        "protocolVersion": version.or(SESSION_VERSIONS.first().copied()),
        "capabilities": given("capabilities").unwrap_or(&json!({})),
        "clientInfo": {
            "name": given("clientInfo").and_then(|it| it.get("name")).unwrap_or(&"reachgate".into()),
            "version": given("clientInfo").and_then(|it| it.get("version")).unwrap_or(&env!("CARGO_PKG_VERSION").into()),
        },
    });
    if hello.to_string().len() > MAX_HELLO_BYTES {
        return Err(Refusal::new(
            Code::TooLarge,
            format!("the client's name and capabilities take more than {MAX_HELLO_BYTES} bytes"),
        ));
    }
    Ok(hello)
}
