//! An agent that remembers every request, and answers as the test says.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::with_timeout;

#[derive(Debug, Clone)]
pub(crate) struct Received {
    pub(crate) verb: String,
    pub(crate) target: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Received {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn token(&self) -> &str {
        self.header("reach-chain").expect("the callee got no chain token")
    }
}

pub(crate) fn json_reply(body: Value) -> Response {
    axum::Json(body).into_response()
}

pub(crate) fn result(request: &Received, result: Value) -> Response {
    json_reply(json!({"jsonrpc": "2.0", "id": request.json()["id"], "result": result}))
}

pub(crate) struct Upstream {
    pub(crate) url: String,
    received: Arc<Mutex<Vec<Received>>>,
    held: tokio::sync::Mutex<mpsc::UnboundedReceiver<HeldRequest>>,
    server: tokio::task::JoinHandle<()>,
}

/// A request that the test answers when it chooses.
pub(crate) struct HeldRequest {
    pub(crate) request: Received,
    answer: oneshot::Sender<Response>,
}

impl Upstream {
    /// Answers everything with a JSON-RPC success.
    pub(crate) async fn always_ok() -> Self {
        Self::answering(|request| async move { result(&request, json!({"ok": true})) }).await
    }

    /// Answers nothing until the test does, through [`Upstream::next`].
    pub(crate) async fn holding() -> Self {
        let (sender, held) = mpsc::unbounded_channel();
        let mut upstream = Self::answering(move |request| {
            let (answer, answered) = oneshot::channel();
            let _ = sender.send(HeldRequest { request, answer });
            async { answered.await.unwrap_or_else(|_| http::StatusCode::GONE.into_response()) }
        })
        .await;
        upstream.held = held.into();
        upstream
    }

    pub(crate) async fn answering<F>(
        answer: impl Fn(Received) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response> + Send,
    {
        let received = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&received);
        let router = axum::Router::new().fallback(move |request: Request| async move {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let (verb, target) = (head.method.to_string(), head.uri.to_string());
            let request = Received { verb, target, headers: head.headers, body };
            log.lock().unwrap().push(request.clone());
            answer(request).await
        });
        let listener = reachgate_gateway::server::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, received, held: mpsc::unbounded_channel().1.into(), server }
    }

    pub(crate) async fn next(&self) -> HeldRequest {
        with_timeout("a request at the upstream", self.held.lock().await.recv()).await.unwrap()
    }

    pub(crate) fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    pub(crate) fn last(&self) -> Received {
        self.received().pop().expect("the upstream received nothing")
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.server.abort();
    }
}

impl HeldRequest {
    pub(crate) fn respond(self, response: impl IntoResponse) {
        let _ = self.answer.send(response.into_response());
    }

    pub(crate) fn answer(self, value: Value) {
        let response = result(&self.request, value);
        self.respond(response);
    }

    /// Begins an event stream, which ends when the feed is dropped.
    pub(crate) fn stream(self) -> EventSender {
        let (sender, mut receiver) = mpsc::unbounded_channel::<String>();
        let chunks = futures_util::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>))
        });
        let id = self.request.json()["id"].clone();
        self.respond(([("content-type", "text/event-stream")], Body::from_stream(chunks)));
        EventSender { sender, id }
    }
}

pub(crate) struct EventSender {
    sender: mpsc::UnboundedSender<String>,
    id: Value,
}

impl EventSender {
    pub(crate) fn raw(&self, text: impl Into<String>) {
        self.sender.send(text.into()).unwrap();
    }

    pub(crate) fn result(&self, result: Value) {
        self.raw(format!(
            "data: {}\r\n\r\n",
            json!({"jsonrpc": "2.0", "id": self.id, "result": result})
        ));
    }

    pub(crate) async fn wait_for_disconnect(&self) {
        with_timeout("the gateway to hang up", self.sender.closed()).await;
    }
}
