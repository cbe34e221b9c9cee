//! Sends each of the client's messages to the gateway over HTTP, and passes on what comes back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reachgate_client::messages::Messages;
use reachgate_core::json::value_at;
use reachgate_core::protocol::JSON;
use reachgate_core::protocol::mcp::headers::{SESSION, VERSION, encode_value, mirror_arguments};
use reachgate_core::protocol::mcp::{ENDPOINT_PATH, VERSION_KEY};
use reachgate_core::protocol::rpc_code::{INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::gateway::GatewayClient;
use super::holds::Questions;

pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const REOPEN_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    pub(super) gateway: GatewayClient,
    pub(super) questions: Questions,
    path: String,
    output: mpsc::Sender<Vec<u8>>,
    /// It is locked while a session is being opened.
    session: tokio::sync::Mutex<Session>,
    /// The schemas of the tools that want some arguments repeated in headers.
    mirrored: Mutex<HashMap<String, Value>>,
    /// Tells the feed that there is a new session.
    reopened: Notify,
}

#[derive(Clone, Default)]
struct Session {
    /// The client's `initialize`, with which the session can be opened again.
    hello: Option<Arc<Message>>,
    id: Option<String>,
    version: Option<String>,
}

/// A message as it was written, and parsed.
pub(super) struct Message {
    pub(super) bytes: Bytes,
    pub(super) json: Value,
}

impl Message {
    pub(super) fn from_json(json: Value) -> Self {
        Self { bytes: json.to_string().into(), json }
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        Some(Self { json: serde_json::from_slice(&bytes).ok()?, bytes: bytes.into() })
    }

    pub(super) fn text(&self, pointer: &str) -> Option<&str> {
        value_at(&self.json, pointer).as_str()
    }

    /// The id, if this is a request.
    fn request_id(&self) -> Option<&Value> {
        self.json.get("method").and(self.json.get("id"))
    }

    /// The revision, if the message names it, as a stateless one does.
    pub(super) fn version(&self) -> Option<&str> {
        value_at(&self.json, "/params/_meta").get(VERSION_KEY)?.as_str()
    }
}

impl Relay {
    pub(super) fn new(gateway: GatewayClient, path: String, output: mpsc::Sender<Vec<u8>>) -> Self {
        let (questions, session, mirrored, reopened) = Default::default();
        Self { gateway, questions, path, output, session, mirrored, reopened }
    }

    /// Relays until the input has ended and its requests have been answered.
    pub(super) async fn run(self: &Arc<Self>, mut lines: mpsc::Receiver<Vec<u8>>) {
        let (mut tasks, mut subscriptions) = (JoinSet::new(), JoinSet::new());
        let (mut requests, mut feed) = (HashMap::<String, AbortHandle>::new(), None);
        while let Some(line) = lines.recv().await {
            while tasks.try_join_next().or_else(|| subscriptions.try_join_next()).is_some() {}
            requests.retain(|_, task| !task.is_finished());
            if line.trim_ascii().is_empty() {
                continue;
            }
            let Some(message) = Message::parse(line) else {
                self.write(error(&Value::Null, PARSE_ERROR, "the line is not JSON")).await;
                continue;
            };
            let relay = Arc::clone(self);
            match (message.text("/method"), message.request_id().map(Value::to_string)) {
                (Some("initialize"), Some(_)) => self.initialize(Arc::new(message)).await,
                (Some("notifications/initialized"), _) => {
                    self.notify(&message).await;
                    feed.replace(subscriptions.spawn(relay.relay_feed()))
                        .inspect(AbortHandle::abort);
                }
                (Some("notifications/cancelled"), _) => {
                    let request =
                        requests.remove(&value_at(&message.json, "/params/requestId").to_string());
                    // Without a session, a request is cancelled by closing its stream.
                    tasks.spawn(async move {
                        if relay.session.lock().await.version.is_some() {
                            relay.notify(&message).await;
                        }
                        request.inspect(AbortHandle::abort);
                    });
                }
                (method, Some(id)) => {
                    let tasks = if method == Some("subscriptions/listen") {
                        &mut subscriptions
                    } else {
                        &mut tasks
                    };
                    requests.insert(id, tasks.spawn(relay.answer(message)));
                }
                (None, _) if self.questions.take_answer(&message) => {}
                _ => drop(tasks.spawn(async move { relay.notify(&message).await })),
            }
        }
        self.questions.close();
        while tasks.join_next().await.is_some() {}
    }

    /// Ends the session, so that its servers stop.
    pub(super) async fn close(&self) {
        let end = async {
            let session = self.session.lock().await.clone();
            if session.id.is_some() {
                let _ = self
                    .gateway
                    .send(Method::DELETE, &self.path, &session.headers(), Bytes::new())
                    .await;
            }
        };
        let _ = timeout(CLOSE_TIMEOUT, end).await;
        self.gateway.close().await;
        let _ = timeout(CLOSE_TIMEOUT, self.output.send(Vec::new())).await;
    }

    pub(super) async fn write(&self, message: Message) {
        let _ = self.output.send(message.bytes.into()).await;
    }

    async fn initialize(&self, hello: Arc<Message>) {
        self.questions.set_capabilities(value_at(&hello.json, "/params/capabilities"));
        let response = self.open_session(&mut *self.session.lock().await, &hello).await;
        self.write(response.unwrap_or_else(|cause| failure(&hello, &cause))).await;
    }

    async fn open_session(
        &self,
        session: &mut Session,
        hello: &Arc<Message>,
    ) -> Result<Message, String> {
        let mut reply = self
            .gateway
            .send(Method::POST, &self.path, &Session::default().headers(), hello.bytes.clone())
            .await?;
        let response =
            self.read_response(&mut reply, hello).await.ok_or_else(|| describe(&reply))?;
        if let Some(version) = response.text("/result/protocolVersion") {
            let (id, version) =
                (reply.header(SESSION).map(str::to_owned), Some(version.to_owned()));
            *session = Session { hello: Some(Arc::clone(hello)), id, version };
        }
        Ok(response)
    }

    async fn answer(self: Arc<Self>, request: Message) {
        let response = self.request_with_approval(&request).await;
        self.write(response.unwrap_or_else(|cause| failure(&request, &cause))).await;
    }

    /// Sends a request. Returns its response, and the id of the approval that it is held for.
    pub(super) async fn request(
        &self,
        request: &Message,
    ) -> Result<(Message, Option<String>), String> {
        let mut reply = self.send(Method::POST, Some(request), None).await?;
        let is_held = reply.header("reach-error") == Some("APPROVAL_REQUIRED");
        let approval = reply.header("reach-approval").filter(|_| is_held).map(str::to_owned);
        loop {
            if let Some(response) = self.read_response(&mut reply, request).await {
                let tools =
                    value_at(&response.json, "/result/tools").as_array().into_iter().flatten();
                let schemas = tools.filter_map(|tool| {
                    Some((tool.get("name")?.as_str()?.to_owned(), tool.get("inputSchema")?))
                });
                let mirrored =
                    schemas.filter(|(_, schema)| schema.to_string().contains("x-mcp-header"));
                self.mirrored.lock().extend(mirrored.map(|(name, schema)| (name, schema.clone())));
                return Ok((response, approval));
            }
            // A server may close a stream on purpose, and expect the client to resume it.
            let event_id = reply.last_event_id.take().ok_or_else(|| describe(&reply))?;
            sleep(REOPEN_DELAY).await;
            reply = self.send(Method::GET, None, Some(&event_id)).await?;
            if reply.head.status.is_success() {
                reply.last_event_id = Some(event_id);
            }
        }
    }

    /// Passes on the messages that come before the response to `request`, and returns that response.
    async fn read_response(&self, reply: &mut Messages, request: &Message) -> Option<Message> {
        let id = request.request_id()?;
        while let Some(bytes) = reply.next().await {
            let Some(mut message) = Message::parse(bytes) else { continue };
            if message.json.get("method").is_some() {
                self.write(message).await;
            } else if message.json.get("id") == Some(id) {
                return Some(message);
            } else if value_at(&message.json, "/error/code").is_i64() {
                // The request was refused before its id was read.
                message.json.as_object_mut()?.insert("id".to_owned(), id.clone());
                return Some(Message::from_json(message.json));
            } else if let Some(cause) = message.text("/error/message") {
                return Some(failure(request, cause));
            }
        }
        None
    }

    /// Sends a notification, or an answer to a server's request.
    async fn notify(&self, message: &Message) {
        if message.json.is_array() {
            return self
                .write(error(
                    &Value::Null,
                    INVALID_REQUEST,
                    "send one message on each line, and no batch",
                ))
                .await;
        }
        match self.send(Method::POST, Some(message), None).await {
            Ok(reply) if reply.head.status.is_success() => {}
            Ok(reply) => {
                tracing::warn!("a message of the client's was not accepted: {}", describe(&reply))
            }
            Err(cause) => tracing::warn!("{cause}"),
        }
    }

    /// Relays what the servers send outside any request.
    async fn relay_feed(self: Arc<Self>) {
        loop {
            match self.send(Method::GET, None, None).await {
                Ok(reply) if reply.head.status.is_client_error() => self.reopened.notified().await,
                Ok(mut reply) if reply.head.status.is_success() => {
                    while let Some(bytes) = reply.next().await {
                        if let Some(message) =
                            Message::parse(bytes).filter(|it| it.json.get("method").is_some())
                        {
                            self.write(message).await;
                        }
                    }
                }
                _ => {}
            }
            sleep(REOPEN_DELAY).await;
        }
    }

    /// Sends a request in the session, and in a new one if that has ended. A client on stdio could not
    /// open another.
    async fn send(
        &self,
        verb: Method,
        message: Option<&Message>,
        event_id: Option<&[u8]>,
    ) -> Result<Messages, String> {
        let body = message.map(|it| it.bytes.clone()).unwrap_or_default();
        if let Some(headers) = message.and_then(|it| self.stateless_headers(it)) {
            return self.gateway.send(verb, &self.path, &headers, body).await;
        }
        let used = self.session.lock().await.clone();
        let mut headers = used.headers();
        headers.extend(
            event_id
                .and_then(|id| HeaderValue::from_bytes(id).ok())
                .map(|id| (HeaderName::from_static("last-event-id"), id)),
        );
        let reply = self.gateway.send(verb.clone(), &self.path, &headers, body.clone()).await?;
        let is_request = message.is_some_and(|it| it.request_id().is_some());
        let has_ended =
            is_request && used.id.is_some() && reply.head.status == StatusCode::NOT_FOUND;
        let Some(hello) = used.hello.filter(|_| has_ended) else { return Ok(reply) };
        let mut session = self.session.lock().await;
        if session.id == used.id {
            self.open_session(&mut session, &hello).await?;
            let ready =
                json!({"jsonrpc": "2.0", "method": "notifications/initialized"}).to_string();
            self.gateway.send(Method::POST, &self.path, &session.headers(), ready.into()).await?;
            self.reopened.notify_one();
        }
        let headers = session.headers();
        drop(session);
        self.gateway.send(verb, &self.path, &headers, body).await
    }

    /// The headers that repeat parts of a stateless request.
    fn stateless_headers(&self, message: &Message) -> Option<HeaderMap> {
        let mut headers = Session {
            version: Some(message.version()?.to_owned()),
            id: (self.path == ENDPOINT_PATH).then(|| self.gateway.task.clone()),
            hello: None,
        }
        .headers();
        let name = ["/params/name", "/params/uri", "/params/taskId"]
            .into_iter()
            .find_map(|it| message.text(it));
        let own = [("mcp-method", message.text("/method")), ("mcp-name", name)];
        let own = own.into_iter().filter_map(|(header, value)| {
            Some((HeaderName::from_static(header), encode_value(value?)))
        });
        let schemas = self.mirrored.lock();
        let schema = name
            .filter(|_| message.text("/method") == Some("tools/call"))
            .and_then(|name| schemas.get(name));
        let mirrors = schema
            .into_iter()
            .flat_map(|it| mirror_arguments(it, value_at(&message.json, "/params/arguments")));
        headers.extend(
            own.chain(mirrors).filter_map(|(name, value)| Some((name, value.try_into().ok()?))),
        );
        Some(headers)
    }
}

impl Session {
    fn headers(&self) -> HeaderMap {
        let all = [
            (ACCEPT, Some("application/json, text/event-stream")),
            (CONTENT_TYPE, Some(JSON)),
            (HeaderName::from_static(SESSION), self.id.as_deref()),
            (HeaderName::from_static(VERSION), self.version.as_deref()),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, HeaderValue::from_str(value?).ok()?)))
            .collect()
    }
}

fn describe(reply: &Messages) -> String {
    match reply.head.status {
        status if status.is_success() => {
            "the reply broke off, so the outcome is unknown".to_owned()
        }
        status => format!("the gateway answered {status}"),
    }
}

/// The response for a request that the gateway did not answer.
fn failure(request: &Message, cause: &str) -> Message {
    tracing::error!("{cause}");
    error(value_at(&request.json, "/id"), INTERNAL_ERROR, cause)
}

fn error(id: &Value, code: i32, message: &str) -> Message {
    Message::from_json(
        json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}),
    )
}
