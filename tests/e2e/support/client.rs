//! A caller that can send anything, well formed or not.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::patiently;

#[derive(Clone)]
pub(crate) struct Call {
    verb: String,
    url: String,
    headers: HeaderMap,
    body: Bytes,
}

impl Call {
    pub(crate) fn new(verb: &str, url: String) -> Self {
        Self { verb: verb.to_owned(), url, headers: HeaderMap::new(), body: Bytes::new() }
    }

    /// Each test agent's token is its name followed by `-token`.
    pub(crate) fn by(self, agent: &str) -> Self {
        self.header("authorization", &format!("Bearer {agent}-token"))
    }

    pub(crate) fn chain(self, token: &str) -> Self {
        self.header("reach-chain", token)
    }

    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        self
    }

    pub(crate) fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }.header("content-type", "application/json")
    }

    pub(crate) fn json(self, body: Value) -> Self {
        self.body(body.to_string())
    }

    pub(crate) fn rpc(self, method: &str, params: Value) -> Self {
        self.json(json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}))
    }

    pub(crate) fn tool(self, name: &str, arguments: Value) -> Self {
        self.rpc("tools/call", json!({"name": name, "arguments": arguments}))
    }

    pub(crate) fn say(self, text: &str) -> Self {
        self.message("SendMessage", json!({"parts": [{"text": text}]}))
    }

    /// An A2A message with these members, and the required ones that they leave out.
    pub(crate) fn message(self, method: &str, members: Value) -> Self {
        let mut message = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]});
        message.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
        self.rpc(method, json!({"message": message})).header("a2a-version", "1.0")
    }

    /// Returns when the reply's headers have arrived.
    pub(crate) async fn open(self) -> Stream {
        let mut request = Request::builder().method(self.verb.as_str()).uri(self.url);
        *request.headers_mut().unwrap() = self.headers;
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client.request(request.body(Full::new(self.body)).unwrap());
        let (head, body) = patiently("a reply", response).await.unwrap().into_parts();
        Stream { status: head.status.as_u16(), headers: head.headers, body, unread: String::new() }
    }

    pub(crate) async fn send(self) -> Reply {
        let Stream { status, headers, body, .. } = self.open().await;
        let bytes = patiently("the whole reply", body.collect()).await.unwrap().to_bytes();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        Reply { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
    }

    /// Sends in the background, while the test plays the callee.
    pub(crate) fn start(self) -> JoinHandle<Reply> {
        tokio::spawn(self.send())
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) json: Value,
    pub(crate) text: String,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The gateway's code, or `ok` if it passed the call on and relayed the answer.
    pub(crate) fn code(&self) -> &str {
        self.header("reach-error").unwrap_or("ok")
    }
}

pub(crate) struct Stream {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    body: Incoming,
    unread: String,
}

impl Stream {
    /// The JSON of the next event that has any, or `None` at the end of the stream.
    pub(crate) async fn event(&mut self) -> Option<Value> {
        loop {
            while let Some((event, rest)) = self.unread.split_once("\n\n") {
                let data: String =
                    event.lines().filter_map(|line| line.strip_prefix("data:")).collect();
                self.unread = rest.to_owned();
                if !data.trim().is_empty() {
                    return Some(serde_json::from_str(&data).unwrap());
                }
            }
            let frame = patiently("an event", self.body.frame()).await?.unwrap();
            self.unread += std::str::from_utf8(frame.data_ref().unwrap()).unwrap();
        }
    }
}
