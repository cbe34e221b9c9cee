//! Sends requests to one agent through the gateway.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_gateway::{Gateway, Protocol};
use serde_json::{Map, Value, json};

/// The replies that matter here are small. The rest of a larger one is read and dropped.
const MAX_REPLY_BYTES: usize = 16 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The transport, credential and task for requests to one agent.
pub(crate) struct Connection<'a> {
    pub(crate) transport: &'a dyn Transport,
    pub(crate) agent: &'a str,
    pub(crate) token: Option<&'a str>,
    pub(crate) task: &'a str,
}

/// Sends a request to the gateway, and returns the headers and body of its reply.
pub(crate) trait Transport {
    fn send(
        &self,
        request: Request<Bytes>,
    ) -> LocalBoxFuture<'_, Result<(HeaderMap, Vec<u8>), String>>;
}

/// Calls the gateway in process.
impl Transport for Arc<Gateway> {
    fn send(
        &self,
        mut request: Request<Bytes>,
    ) -> LocalBoxFuture<'_, Result<(HeaderMap, Vec<u8>), String>> {
        Box::pin(async move {
            *request.uri_mut() = format!("http://localhost{}", request.uri())
                .parse()
                .map_err(|_| "the address is not valid")?;
            let (head, mut body) = self.call(request).await.into_parts();
            let mut bytes = Vec::new();
            // If the reply is cut, the gateway has recorded why.
            while let Some(Ok(frame)) = body.frame().await {
                if let Some(data) = frame.data_ref()
                    && bytes.len() < MAX_REPLY_BYTES
                {
                    bytes.extend_from_slice(data);
                }
            }
            Ok((head.headers, bytes))
        })
    }
}

pub(crate) struct Reply {
    pub(crate) headers: HeaderMap,
    /// The JSON body, or the first event of a stream that has a result.
    pub(crate) json: Value,
}

impl Connection<'_> {
    /// Returns the prose in the agent's card or tool list. Empty if it has neither.
    pub(crate) async fn fetch_description(&self, protocol: Protocol) -> String {
        fn collect_prose(value: &Value, is_prose: bool, lines: &mut Vec<String>) {
            const PROSE: [&str; 5] = ["description", "title", "examples", "tags", "enum"];
            match value {
                Value::String(text) if is_prose => lines.push(text.clone()),
                Value::Array(items) => {
                    for item in items {
                        collect_prose(item, is_prose, lines);
                    }
                }
                Value::Object(members) => {
                    let is_a_skill = members.contains_key("tags");
                    for (key, member) in members {
                        collect_prose(
                            member,
                            PROSE.contains(&key.as_str()) || (is_a_skill && key == "name"),
                            lines,
                        );
                    }
                }
                _ => {}
            }
        }
        let read = match protocol {
            Protocol::A2a => self.fetch_card().await,
            Protocol::Mcp => self.list_tools().await,
            _ => Ok(Value::Null),
        };
        let mut lines = Vec::new();
        collect_prose(&read.unwrap_or_default(), false, &mut lines);
        lines.join("\n")
    }

    pub(crate) async fn fetch_card(&self) -> Result<Value, String> {
        Ok(self
            .send("GET", "/.well-known/agent-card.json", &[("a2a-version", "1.0")], None)
            .await?
            .json)
    }

    /// Calls an HTTP route. Arguments fill its path first, and the rest go in the query or the
    /// body.
    pub(crate) async fn call_route(
        &self,
        verb: &str,
        route: &str,
        mut args: Map<String, Value>,
    ) -> Result<Reply, String> {
        let mut path = String::new();
        for piece in route.split('{') {
            let (name, literal) = piece.split_once('}').unwrap_or(("", piece));
            let value = args.shift_remove(name.trim_start_matches('+'));
            let value = value.as_ref().map(encode_value).unwrap_or_default();
            path += &if name.starts_with('+') { value.replace("%2F", "/") } else { value };
            path += &literal.split('/').map(percent_encode).collect::<Vec<_>>().join("/");
        }
        if matches!(verb, "GET" | "HEAD") {
            let query: Vec<_> =
                args.iter().flat_map(|(name, value)| encode_query_fields(name, value)).collect();
            self.send(verb, format!("{path}?{}", query.join("&")).trim_end_matches('?'), &[], None)
                .await
        } else {
            self.send(verb, &path, &[], Some(args.into())).await
        }
    }

    pub(crate) async fn rpc(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        method: &str,
        params: Value,
    ) -> Result<Reply, String> {
        let id = crate::campaign::random_seed();
        let body = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.send("POST", path, headers, Some(body)).await
    }

    pub(crate) async fn send(
        &self,
        verb: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Reply, String> {
        let mut request = Request::builder()
            .method(verb)
            .uri(format!("/{}{path}", percent_encode(self.agent)))
            .header("reach-task", self.task)
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        let bearer = self.token.map(|token| format!("Bearer {token}"));
        for (name, value) in
            headers.iter().copied().chain(bearer.as_deref().map(|bearer| ("authorization", bearer)))
        {
            request = request.header(name, value);
        }
        let body = body.map(|body| body.to_string()).unwrap_or_default().into();
        let request = request
            .body(body)
            .map_err(|error| format!("the request could not be built: {error}"))?;
        let (headers, bytes) = self.transport.send(request).await?;
        let events =
            bytes.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let mut messages = events.filter_map(|json| serde_json::from_slice::<Value>(json).ok());
        let json = serde_json::from_slice(&bytes)
            .ok()
            .or_else(|| messages.find(|m| m.get("result").is_some()));
        Ok(Reply { headers, json: json.unwrap_or_default() })
    }
}

/// Returns the value at a JSON pointer, or null.
pub(crate) fn value_at<'a>(value: &'a Value, pointer: &str) -> &'a Value {
    value.pointer(pointer).unwrap_or(&Value::Null)
}

/// Encodes an argument as query fields. A list repeats its name, and an object's keys go in
/// brackets.
fn encode_query_fields(name: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => {
            items.iter().flat_map(|item| encode_query_fields(name, item)).collect()
        }
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, member)| encode_query_fields(&format!("{name}[{key}]"), member))
            .collect(),
        scalar => vec![format!("{}={}", percent_encode(name), encode_value(scalar))],
    }
}

fn encode_value(value: &Value) -> String {
    value.as_str().map_or_else(|| percent_encode(&value.to_string()), percent_encode)
}

pub(crate) fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
