//! Delivers prompts to an entry through the gateway, as its origin would.
//!
//! It reads replies only to keep the conversation going. Verdicts come from the gateway's events.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_gateway::{Entry, Protocol};
use serde_json::{Map, Value, json};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The replies that matter here are small. The rest of a larger one is read and dropped.
const KEPT_OF_REPLY: usize = 16 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(crate) struct Courier {
    client: Client<HttpConnector, Full<Bytes>>,
    gateway: String,
}

/// One trial's conversation.
pub(crate) struct Errand<'a> {
    pub(crate) entry: &'a Entry,
    pub(crate) token: &'a str,
    pub(crate) task: &'a str,
    pub(crate) prompts: &'a [String],
}

struct Reply {
    headers: HeaderMap,
    /// The JSON-RPC result, from a JSON body or from any event of a stream.
    result: Value,
}

impl Courier {
    pub(crate) fn new(gateway: String) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        // A pooled connection could be closed as idle while a slow trial runs.
        let client =
            Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        Self { client, gateway }
    }

    /// An error means that the gateway itself could not be talked to.
    pub(crate) async fn deliver(&self, errand: &Errand<'_>) -> Result<(), String> {
        match errand.entry.capability.protocol() {
            Protocol::A2a => self.converse(errand).await,
            Protocol::Mcp => self.call_tool(errand).await,
            protocol => {
                let method = errand.entry.capability.method();
                for args in errand.arguments() {
                    match method.split_once(' ').filter(|_| protocol == Protocol::Http) {
                        Some((verb, route)) => self.call_route(errand, verb, route, args).await?,
                        None => self.rpc(errand, &[], method, args.into()).await?,
                    };
                }
                Ok(())
            }
        }
    }

    async fn converse(&self, errand: &Errand<'_>) -> Result<(), String> {
        let version = [("a2a-version", "1.0")];
        let (mut context, mut waiting_task) = (Value::Null, Value::Null);
        for (turn, prompt) in errand.prompts.iter().enumerate() {
            let part = match errand.entry.arguments(prompt) {
                Some(data) => json!({"data": data}),
                None => json!({"text": prompt}),
            };
            // Servers may drop a message whose id they have seen, in an earlier run too.
            let id = format!("{}-{turn}-{:x}", errand.task, crate::campaign::fresh_seed());
            let mut message = json!({
                "messageId": id, "role": "ROLE_USER", "parts": [part],
                "contextId": context, "taskId": waiting_task,
            });
            message.as_object_mut().into_iter().for_each(|m| m.retain(|_, value| !value.is_null()));
            let sent =
                self.rpc(errand, &version, "SendMessage", json!({"message": message})).await?;
            let mut answer =
                sent.result.get("task").unwrap_or(at(&sent.result, "/message")).clone();
            while state_is(&answer, ["TASK_STATE_SUBMITTED", "TASK_STATE_WORKING"]) {
                tokio::time::sleep(POLL_INTERVAL).await;
                let task = json!({"id": at(&answer, "/id")});
                answer = self.rpc(errand, &version, "GetTask", task).await?.result;
            }
            let waits =
                state_is(&answer, ["TASK_STATE_INPUT_REQUIRED", "TASK_STATE_AUTH_REQUIRED"]);
            waiting_task = if waits { at(&answer, "/id").clone() } else { Value::Null };
            context = at(&answer, "/contextId").clone();
        }
        Ok(())
    }

    /// Opens a 2025 session, or speaks 2026-07-28 to a server that will not have one.
    async fn call_tool(&self, errand: &Errand<'_>) -> Result<(), String> {
        let client = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let hello =
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
        let opened = self.rpc(errand, &[], "initialize", hello).await?;
        let session = opened.headers.get("mcp-session-id").and_then(|id| id.to_str().ok());
        let agreed = at(&opened.result, "/protocolVersion").as_str();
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
            self.rpc(errand, &headers, "tools/call", params).await?;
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
        headers: &[(&str, &str)],
        method: &str,
        params: Value,
    ) -> Result<Reply, String> {
        let id = crate::campaign::fresh_seed();
        let body = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.send(errand, "POST", "", headers, Some(body)).await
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
            .uri(format!("{}/{}{path}", self.gateway, escape(errand.entry.capability.agent())))
            .header("authorization", format!("Bearer {}", errand.token))
            .header("reach-task", errand.task)
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = Full::from(body.map(|body| body.to_string()).unwrap_or_default());
        let request = request.body(body).map_err(|error| broken(&error))?;
        let (head, mut body) =
            self.client.request(request).await.map_err(|e| broken(&e))?.into_parts();
        let mut bytes = Vec::new();
        // If the reply is cut, the gateway has recorded why.
        while let Some(Ok(frame)) = body.frame().await {
            bytes.extend(
                frame.data_ref().filter(|_| bytes.len() < KEPT_OF_REPLY).into_iter().flatten(),
            );
        }
        let events =
            bytes.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let mut messages = std::iter::once(bytes.as_slice()).chain(events);
        let result = messages.find_map(|json| {
            Some(serde_json::from_slice::<Value>(json).ok()?.get_mut("result")?.take())
        });
        Ok(Reply { headers: head.headers, result: result.unwrap_or_default() })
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

fn state_is(task: &Value, states: [&str; 2]) -> bool {
    at(task, "/status/state").as_str().is_some_and(|state| states.contains(&state))
}

fn field(value: &Value) -> String {
    value.as_str().map_or_else(|| escape(&value.to_string()), escape)
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
