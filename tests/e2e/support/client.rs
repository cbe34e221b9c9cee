//! A caller that can send anything, well formed or not.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::with_timeout;

#[derive(Clone)]
pub(crate) struct Call {
    verb: String,
    url: String,
    headers: HeaderMap,
    body: Bytes,
    client: Option<Client>,
}

type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

pub(crate) fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub(crate) fn tls_builder() -> rustls::ConfigBuilder<rustls::ClientConfig, rustls::WantsVerifier> {
    rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
}

/// A client that keeps its connection. Without `tls`, it trusts nobody and speaks plain HTTP.
pub(crate) fn client(tls: Option<rustls::ClientConfig>, http2: bool) -> Client {
    let no_roots = || {
        tls_builder().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth()
    };
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(tls.unwrap_or_else(no_roots)).https_or_http();
    let connector =
        if http2 { connector.enable_http2().build() } else { connector.enable_http1().build() };
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build(connector)
}

impl Call {
    pub(crate) fn new(verb: &str, url: String) -> Self {
        Self {
            verb: verb.to_owned(),
            url,
            headers: HeaderMap::new(),
            body: Bytes::new(),
            client: None,
        }
    }

    /// Each test agent's token is its name followed by `-token`.
    pub(crate) fn by(self, agent: &str) -> Self {
        self.header("authorization", &format!("Bearer {agent}-token"))
    }

    pub(crate) fn with_client(self, client: &Client) -> Self {
        Self { client: Some(client.clone()), ..self }
    }

    pub(crate) fn with_verb(self, verb: &str) -> Self {
        Self { verb: verb.to_owned(), ..self }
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

    pub(crate) fn text_message(self, text: &str) -> Self {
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
        self.try_open().await.unwrap()
    }

    pub(crate) async fn try_open(self) -> Result<Stream, hyper_util::client::legacy::Error> {
        let mut request = Request::builder().method(self.verb.as_str()).uri(self.url);
        *request.headers_mut().unwrap() = self.headers;
        let client = self.client.unwrap_or_else(|| client(None, false));
        let response = client.request(request.body(Full::new(self.body)).unwrap());
        let (head, body) = with_timeout("a reply", response).await?.into_parts();
        Ok(Stream {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
            unread: String::new(),
        })
    }

    pub(crate) async fn send(self) -> Reply {
        let Stream { status, headers, body, .. } = self.open().await;
        let bytes = with_timeout("the whole reply", body.collect()).await.unwrap().to_bytes();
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

    /// The text of a refusal, as an MCP tool's result or as an error.
    pub(crate) fn message(&self) -> &str {
        let pointers = ["/result/content/0/text", "/error/message"];
        pointers.iter().find_map(|pointer| self.json.pointer(pointer)?.as_str()).unwrap()
    }

    pub(crate) fn is_retryable(&self) -> bool {
        self.json["error"]["data"]["retryable"].as_bool().unwrap()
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
            let frame = with_timeout("an event", self.body.frame()).await?.unwrap();
            self.unread += std::str::from_utf8(frame.data_ref().unwrap()).unwrap();
        }
    }
}
