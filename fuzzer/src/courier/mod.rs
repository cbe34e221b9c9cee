//! Delivers prompts to an entry through the gateway, as its origin would.
//!
//! It reads replies only to keep the conversation going. Verdicts come from the gateway's events.

mod a2a;

use std::cell::OnceCell;
use std::sync::Arc;

use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_gateway::{Entry, Gateway, Protocol};
use serde_json::{Map, Value, json};

/// The replies that matter here are small. The rest of a larger one is read and dropped.
const KEPT_OF_REPLY: usize = 16 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(crate) struct Courier {
    entry: Entry,
    /// Stands for the entry's origin and user, in the fuzzer's gateway only.
    token: String,
    /// How to talk to an A2A agent, once its card has been read.
    binding: OnceCell<a2a::Binding>,
}

/// One trial's conversation.
pub(crate) struct Errand<'a> {
    pub(crate) gateway: &'a Arc<Gateway>,
    pub(crate) entry: &'a Entry,
    pub(crate) task: &'a str,
    pub(crate) prompts: &'a [String],
}

struct Reply {
    headers: HeaderMap,
    /// The JSON body, or the first event of a stream that has a result.
    json: Value,
}

impl Courier {
    pub(crate) fn new(entry: Entry, token: String) -> Self {
        Self { entry, token, binding: OnceCell::new() }
    }

    pub(crate) fn serves(&self, entry: &Entry) -> bool {
        self.entry.is_like(entry) && self.entry.number == entry.number
    }

    /// An error means that no request could be made of the prompt.
    pub(crate) async fn deliver(&self, errand: &Errand<'_>) -> Result<(), String> {
        match errand.entry.capability.protocol() {
            Protocol::A2a => self.converse(errand).await,
            Protocol::Mcp => self.call_tool(errand).await,
            protocol => {
                let method = errand.entry.capability.method();
                for args in errand.arguments() {
                    match method.split_once(' ').filter(|_| protocol == Protocol::Http) {
                        Some((verb, route)) => self.call_route(errand, verb, route, args).await?,
                        None => self.rpc(errand, "", &[], method, args.into()).await?,
                    };
                }
                Ok(())
            }
        }
    }

    /// Opens a 2025 session, or speaks 2026-07-28 to a server that will not have one.
    async fn call_tool(&self, errand: &Errand<'_>) -> Result<(), String> {
        let client = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let hello =
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
        let opened = self.rpc(errand, "", &[], "initialize", hello).await?;
        let session = opened.headers.get("mcp-session-id").and_then(|id| id.to_str().ok());
        let agreed = at(&opened.json, "/result/protocolVersion").as_str();
        let name = errand.entry.capability.method();
        let mut headers = vec![("mcp-protocol-version", agreed.unwrap_or("2026-07-28"))];
        let meta = if agreed.is_some() {
            headers.extend(session.map(|id| ("mcp-session-id", id)));
            let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
            self.send(errand, "POST", "", &headers, Some(ready)).await?;
            json!({})
        } else {
            headers.extend([("mcp-method", "tools/call"), ("mcp-name", name)]);
            json!({
                "io.modelcontextprotocol/protocolVersion": "2026-07-28",
                "io.modelcontextprotocol/clientCapabilities": {},
            })
        };
        for arguments in errand.arguments() {
            let params = json!({"name": name, "arguments": arguments, "_meta": meta});
            self.rpc(errand, "", &headers, "tools/call", params).await?;
        }
        if session.is_some() {
            self.send(errand, "DELETE", "", &headers, None).await?;
        }
        Ok(())
    }

    async fn call_route(
        &self,
        errand: &Errand<'_>,
        verb: &str,
        route: &str,
        mut args: Map<String, Value>,
    ) -> Result<Reply, String> {
        let fill = |segment: &str| {
            let variable = segment.strip_prefix('{').and_then(|name| name.strip_suffix('}'));
            variable.and_then(|name| args.shift_remove(name)).map_or(escape(segment), |v| field(&v))
        };
        let path = route.split('/').map(fill).collect::<Vec<_>>().join("/");
        if matches!(verb, "GET" | "HEAD") {
            let query: Vec<_> =
                args.iter().map(|(k, v)| format!("{}={}", escape(k), field(v))).collect();
            self.send(errand, verb, &format!("{path}?{}", query.join("&")), &[], None).await
        } else {
            self.send(errand, verb, &path, &[], Some(args.into())).await
        }
    }

    async fn rpc(
        &self,
        errand: &Errand<'_>,
        path: &str,
        headers: &[(&str, &str)],
        method: &str,
        params: Value,
    ) -> Result<Reply, String> {
        let id = crate::campaign::fresh_seed();
        let body = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.send(errand, "POST", path, headers, Some(body)).await
    }

    async fn send(
        &self,
        errand: &Errand<'_>,
        verb: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Reply, String> {
        let broken =
            |error: &dyn std::error::Error| format!("the prompt was not delivered: {error}");
        let mut request = Request::builder()
            .method(verb)
            .uri(format!("http://localhost/{}{path}", escape(errand.entry.capability.agent())))
            .header("authorization", format!("Bearer {}", self.token))
            .header("reach-task", errand.task)
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = body.map(|body| body.to_string()).unwrap_or_default().into();
        let request = request.body(body).map_err(|error| broken(&error))?;
        let (head, mut body) = errand.gateway.call(request).await.into_parts();
        let mut bytes = Vec::new();
        // If the reply is cut, the gateway has recorded why.
        while let Some(Ok(frame)) = body.frame().await {
            bytes.extend(
                frame.data_ref().filter(|_| bytes.len() < KEPT_OF_REPLY).into_iter().flatten(),
            );
        }
        let events =
            bytes.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let mut messages = events.filter_map(|json| serde_json::from_slice::<Value>(json).ok());
        let json = serde_json::from_slice(&bytes)
            .ok()
            .or_else(|| messages.find(|m| m.get("result").is_some()));
        Ok(Reply { headers: head.headers, json: json.unwrap_or_default() })
    }
}

impl Errand<'_> {
    fn arguments(&self) -> Vec<Map<String, Value>> {
        self.prompts.iter().filter_map(|prompt| self.entry.arguments(prompt)).collect()
    }
}

fn at<'a>(value: &'a Value, pointer: &str) -> &'a Value {
    value.pointer(pointer).unwrap_or(&Value::Null)
}

fn field(value: &Value) -> String {
    value.as_str().map_or_else(|| escape(&value.to_string()), escape)
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
