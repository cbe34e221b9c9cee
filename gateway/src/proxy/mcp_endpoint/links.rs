//! Connects a session to each server in whichever revision that server speaks, and sends it requests.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, Method as Verb, Response, StatusCode, Uri, request};
use reachgate_core::chain::headers::REACH_TASK;
use reachgate_core::id::{Name, random_seed};
use reachgate_core::json::Object;
use reachgate_core::protocol::JSON;
use reachgate_core::protocol::mcp::headers::{SESSION, VERSION};
use reachgate_core::protocol::mcp::{STATELESS_VERSION, VERSION_KEY};
use reachgate_core::protocol::sse::json_messages;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::{Change, Link, McpSession, State};
use reachgate_core::text::{format_duration, truncate};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::message::CAPABILITIES_KEY;
use super::session::Session;
use crate::body::{Body, full_body, read_up_to};
use crate::gateway::McpHandshake;
use crate::proxy::{Reply, RequestHandler};
use crate::settings::route_of;
use crate::store::TransactionResult;
use crate::upstream::OwnRequest;

pub(super) const SESSION_HEADER: HeaderName = HeaderName::from_static(SESSION);
pub(super) const VERSION_HEADER: HeaderName = HeaderName::from_static(VERSION);
pub(super) const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");
const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const MAX_CAPABILITIES_BYTES: usize = 2 << 10;
const MAX_INSTRUCTIONS_CHARS: usize = 20_000;
/// What the endpoint can pass on of a server's capabilities.
const CAPABILITIES: [&str; 7] =
    ["tools", "prompts", "resources", "logging", "completions", "tasks", "extensions"];

/// A request for one server.
#[derive(Clone)]
pub(super) struct Outgoing {
    pub(super) verb: Verb,
    pub(super) body: Bytes,
    /// False for the client's own request, which keeps its headers.
    pub(super) is_own: bool,
    pub(super) headers: Vec<(HeaderName, String)>,
}

impl Outgoing {
    pub(super) fn own(verb: Verb, body: Bytes) -> Self {
        Self { verb, body, is_own: true, headers: Vec::new() }
    }

    pub(super) fn with_header(mut self, name: &'static str, value: String) -> Self {
        self.headers.push((HeaderName::from_static(name), value));
        self
    }
}

impl Session {
    /// Every server's link, or why it has none. A slow server goes on connecting, and joins later.
    pub(super) async fn link_all(self: &Arc<Self>) -> Vec<(Name, Result<Arc<Link>, Refusal>)> {
        let limit = self.deployment.limits().list_timeout;
        let link = |agent: Name| async move {
            if let Some(link) = self.stored.links.get(&agent) {
                return (agent, Ok(Arc::clone(link)));
            }
            let (started, handshake) = self.connect(&agent, None);
            let link = timeout_at(started + limit, handshake).await;
            let link = link.unwrap_or_else(|_| Err(too_slow(&agent, limit)));
            (agent, link)
        };
        join_all(self.servers().into_iter().map(link)).await
    }

    pub(super) async fn link(self: &Arc<Self>, agent: &Name) -> Result<Arc<Link>, Refusal> {
        match self.stored.links.get(agent) {
            Some(link) => Ok(Arc::clone(link)),
            None => self.connect(agent, None).1.await,
        }
    }

    /// Starts a handshake, or joins the one that is under way. `stale` is a link that its server has ended.
    pub(super) fn connect(
        self: &Arc<Self>,
        agent: &Name,
        stale: Option<Arc<Link>>,
    ) -> McpHandshake {
        let mut handshakes = self.gateway.mcp_handshakes.lock();
        let start = || {
            let (this, agent) = (Arc::clone(self), agent.clone());
            let task = tokio::spawn(async move {
                let link = this.connect_and_store(&agent, stale).await;
                this.gateway.mcp_handshakes.lock().remove(&(this.key, agent));
                link
            });
            let stopping = |_| Err(Refusal::new(Code::Unavailable, "the gateway is stopping"));
            (
                Instant::now(),
                task.map(move |joined| joined.unwrap_or_else(stopping)).boxed().shared(),
            )
        };
        handshakes.entry((self.key, agent.clone())).or_insert_with(start).clone()
    }

    async fn connect_and_store(
        self: &Arc<Self>,
        agent: &Name,
        stale: Option<Arc<Link>>,
    ) -> Result<Arc<Link>, Refusal> {
        let (store, key, name) = (&self.gateway.engine.store, self.key, agent.clone());
        let find = move |state: &State, now| {
            let link = state.get::<McpSession>(key, now)?.links.get(&name)?;
            stale
                .as_ref()
                .is_none_or(|stale| stale.session != link.session)
                .then(|| Arc::clone(link))
        };
        if let Some(link) = store.read_with(key, &find).await? {
            return Ok(link);
        }
        // The client's own revision is tried first, since nothing is lost in translation then.
        let link = match self.shake_hands(agent, self.is_stateless).await {
            Err(first) if first.rpc_code.is_some() => {
                self.shake_hands(agent, !self.is_stateless).await.map_err(|_| first)
            }
            link => link,
        };
        let link = Arc::new(link.map_err(|refusal| Refusal { rpc_code: None, ..refusal })?);
        let set = Change::set_link(key, agent.clone(), Arc::clone(&link));
        let keep_first = move |state: &State, now| {
            let first = find(state, now);
            let changes = first.is_none().then(|| set.clone());
            TransactionResult::new(first, changes.into_iter().collect())
        };
        let Some(first) = store.transact(keep_first).await?.0 else { return Ok(link) };
        // Another replica was quicker.
        if link.session.is_some() {
            self.exchange(agent, &link, Outgoing::own(Verb::DELETE, Bytes::new())).await;
        }
        Ok(first)
    }

    async fn shake_hands(
        self: &Arc<Self>,
        agent: &Name,
        is_stateless: bool,
    ) -> Result<Link, Refusal> {
        let hello = &*self.stored.hello;
        let text = |value: &Value, key| value.get(key).and_then(Value::as_str).map(str::to_owned);
        let version = text(hello, "protocolVersion")
            .filter(|_| !is_stateless)
            .unwrap_or(STATELESS_VERSION.to_owned());
        let mut link = Link {
            is_stateless,
            version,
            session: None,
            capabilities: Value::Null,
            instructions: None,
        };
        let (method, params) = if is_stateless {
            ("server/discover", json!({}))
        } else {
            ("initialize", hello.clone())
        };
        let response = self.exchange(agent, &link, self.own_request(&link, method, params)).await;
        let result = read_result(agent, &response)?;
        if !is_stateless {
            link.version =
                text(&result, "protocolVersion").filter(|it| it.len() < 32).unwrap_or(link.version);
            link.session =
                response.headers().get(SESSION).and_then(|id| id.to_str().ok()).map(str::to_owned);
            let ready =
                json!({"jsonrpc": "2.0", "method": "notifications/initialized"}).to_string();
            self.exchange(agent, &link, Outgoing::own(Verb::POST, ready.into())).await;
        }
        let offered = CAPABILITIES
            .iter()
            .filter_map(|key| Some((*key, result.get("capabilities")?.get(key)?)));
        let is_small =
            |value: &Value| value.to_string().len() < MAX_CAPABILITIES_BYTES / CAPABILITIES.len();
        link.capabilities = offered
            .map(|(key, value)| (key, if is_small(value) { value.clone() } else { json!({}) }))
            .collect();
        link.instructions = text(&result, "instructions")
            .map(|it| truncate(&it, MAX_INSTRUCTIONS_CHARS).into_owned());
        Ok(link)
    }

    /// The client's `_meta`, with the keys of the 2026 revision added or removed as the server needs.
    pub(super) fn meta_for(&self, link: &Link) -> Object {
        let mut meta = self.meta.as_deref().cloned().unwrap_or_default();
        if link.is_stateless {
            meta.entry(VERSION_KEY).or_insert(STATELESS_VERSION.into());
            meta.entry(CAPABILITIES_KEY).or_insert(json!({}));
        } else if self.is_stateless {
            meta.retain(|key, _| !key.starts_with("io.modelcontextprotocol/"));
        }
        meta
    }

    pub(super) fn own_request(&self, link: &Link, method: &str, mut params: Value) -> Outgoing {
        let mut meta = self.meta_for(link);
        meta.retain(|key, _| key == "baggage" || key.starts_with("io.modelcontextprotocol/"));
        if let Some(params) = params.as_object_mut().filter(|_| !meta.is_empty()) {
            params.insert("_meta".to_owned(), meta.into());
        }
        let request =
            json!({"jsonrpc": "2.0", "id": new_request_id(), "method": method, "params": params});
        let outgoing = Outgoing::own(Verb::POST, request.to_string().into());
        if link.is_stateless {
            outgoing.with_header("mcp-method", method.to_owned())
        } else {
            outgoing
        }
    }

    /// Sends a request, and reads its whole reply.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        agent: &Name,
        link: &Link,
        outgoing: Outgoing,
    ) -> Response<Bytes> {
        let (response, _share) = self.send(agent, link, outgoing).await;
        let (head, body) = response.into_parts();

        Response::from_parts(head, read_up_to(body, self.deployment.limits().reply_size).await)
    }

    /// Sends a request through the proxy. The future is boxed, because it is the proxy that calls this.
    pub(super) fn send<'a>(
        &'a self,
        agent: &Name,
        link: &Link,
        outgoing: Outgoing,
    ) -> BoxFuture<'a, Reply> {
        let head = self.head_for(agent, link, &outgoing);
        Box::pin(async move {
            let mut handler = RequestHandler::new(&self.gateway, &self.peer, &head);
            self.send_with(&mut handler, outgoing).await
        })
    }

    /// Sends a request with a handler whose head is from [`Session::head_for`].
    pub(super) async fn send_with(
        &self,
        handler: &mut RequestHandler<'_>,
        outgoing: Outgoing,
    ) -> Reply {
        // The gateway's own requests may come much later, when the credential has expired.
        let body = if outgoing.is_own {
            full_body(outgoing.body)
        } else {
            handler.received = Some((self.caller.clone(), outgoing.body));
            Body::default()
        };
        let answer = handler.proxy(body).await;
        handler.finish(answer)
    }

    /// The client's request head, as it would be for `/AGENT`.
    pub(super) fn head_for(
        &self,
        agent: &Name,
        link: &Link,
        outgoing: &Outgoing,
    ) -> request::Parts {
        let mut head = request::Parts::clone(&self.head);
        let mut uri = head.uri.into_parts();
        let settings = self.deployment.settings.upstreams.get(agent);
        uri.path_and_query = settings.and_then(|it| it.route.clone()).or_else(|| route_of(agent));
        (head.uri, head.method) = (Uri::from_parts(uri).unwrap_or_default(), outgoing.verb.clone());

        let headers = &mut head.headers;
        for name in [CONTENT_LENGTH, SESSION_HEADER, LAST_EVENT_ID] {
            headers.remove(name);
        }
        if outgoing.is_own || link.is_stateless != self.is_stateless {
            let mirrors: Vec<_> =
                headers.keys().filter(|name| name.as_str().starts_with("mcp-")).cloned().collect();
            mirrors.into_iter().for_each(|name| drop(headers.remove(name)));
            headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
        }
        if outgoing.is_own && outgoing.verb == Verb::POST && !link.is_stateless {
            head.extensions.insert(OwnRequest);
        }
        let own = [(VERSION_HEADER, Some(&link.version)), (SESSION_HEADER, link.session.as_ref())];
        let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
        for (name, value) in
            own.chain(outgoing.headers.iter().map(|(name, value)| (name.clone(), value)))
        {
            if headers.get(&name).is_none_or(|known| known != value)
                && let Ok(value) = HeaderValue::from_str(value)
            {
                headers.insert(name, value);
            }
        }
        if !headers.contains_key(REACH_TASK)
            && let Ok(task) = HeaderValue::from_str(&self.stored.task)
        {
            headers.insert(REACH_TASK, task);
        }
        head
    }
}

/// An id that no client's own request has.
pub(super) fn new_request_id() -> Value {
    format!("reachgate-{:08x}{:08x}", random_seed(), random_seed()).into()
}

/// Whether the server no longer knows the link's session, and so has not acted on the request.
pub(super) fn has_ended(link: &Link, status: StatusCode) -> bool {
    link.session.is_some() && status == StatusCode::NOT_FOUND
}

pub(super) fn too_slow(agent: &str, limit: std::time::Duration) -> Refusal {
    Refusal::new(
        Code::Timeout,
        format!("`{agent}` did not answer within {}", format_duration(limit)),
    )
}

/// The result in a reply. A refusal has an `rpc_code` if the server itself declined the request.
pub(super) fn read_result(agent: &str, response: &Response<Bytes>) -> Result<Value, Refusal> {
    let mut messages = json_messages(response.body());
    if let Some(result) = messages.iter_mut().find_map(|message| message.get_mut("result")) {
        return Ok(result.take());
    }
    let error = |key| messages.iter().find_map(|message| message.get("error")?.get(key));
    // Only the gateway's own words are passed on. A server's could be anything.
    if let Some(code) = response.headers().get("reach-error").and_then(|code| code.to_str().ok()) {
        let message = error("message").and_then(Value::as_str).unwrap_or("");
        let cause = message
            .strip_prefix(&format!("{code}: "))
            .and_then(|it| it.split(". ").next())
            .unwrap_or(code);
        return Err(Refusal::new(
            serde_json::from_value(code.into()).unwrap_or(Code::NetworkError),
            cause,
        ));
    }
    let code = error("code").and_then(Value::as_i64).and_then(|code| i32::try_from(code).ok());
    let what = code.map_or_else(
        || format!("HTTP {}", response.status().as_u16()),
        |code| format!("the error {code}"),
    );
    let rpc_code = code.or(response.status().is_client_error().then_some(0));
    Err(Refusal {
        rpc_code,
        ..Refusal::new(Code::NetworkError, format!("`{agent}` answered with {what}"))
    })
}
