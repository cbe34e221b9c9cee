//! Sends JSON requests to one agent.

use bytes::Bytes;
use http::{Request, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reachgate_core::id::random_seed;
use reachgate_core::json::{to_text, value_at};
use reachgate_core::protocol::sse::json_messages;
use serde_json::{Map, Value, json};

use crate::error::ClientError;
use crate::service::{bearer_headers, body_if_success};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Carries a request to a server, and returns the whole reply.
pub trait Transport {
    fn send(
        &self,
        request: Request<Bytes>,
    ) -> impl Future<Output = Result<Response<Bytes>, ClientError>>;
}

/// The transport, address, credential and task for requests to one agent.
pub struct Connection<'a, T> {
    pub transport: &'a T,
    /// The agent's URL, or its path if the transport knows the host.
    pub base: String,
    pub token: Option<&'a str>,
    pub task: Option<&'a str>,
}

/// An extension that marks a refusal by a gateway in this process.
#[derive(Clone)]
pub struct FromGateway;

/// A reply, with its JSON parsed.
pub struct Reply {
    pub response: Response<Bytes>,
    /// The JSON body, or the event of a stream that answers the request. It is null if there is
    /// neither.
    pub json: Value,
}

impl Reply {
    /// The `result` of a successful JSON-RPC reply.
    pub fn into_result(mut self) -> Result<Value, ClientError> {
        let is_from_gateway = self.response.extensions().get::<FromGateway>().is_some();
        body_if_success(self.response)?;
        if let Some(result) = self.json.get_mut("result") {
            return Ok(result.take());
        }
        Err(ClientError::InvalidReply(match self.json.get("error") {
            // The gateway's own words are safe to show.
            Some(error) if is_from_gateway => {
                value_at(error, "/message").as_str().unwrap_or("").to_owned()
            }
            Some(error) => format!(
                "it answered with the error {}",
                value_at(error, "/code").as_i64().unwrap_or(0)
            ),
            None => "its answer is not JSON-RPC".to_owned(),
        }))
    }
}

impl<'a, T: Transport> Connection<'a, T> {
    /// A connection to `agent` over a transport that leads to a gateway.
    pub fn through_gateway(
        transport: &'a T,
        agent: &str,
        token: Option<&'a str>,
        task: Option<&'a str>,
    ) -> Self {
        Self { transport, base: format!("/{}", percent_encode(agent)), token, task }
    }

    pub async fn fetch_card(&self) -> Result<Value, ClientError> {
        Ok(self
            .send("GET", "/.well-known/agent-card.json", &[("a2a-version", "1.0")], None)
            .await?
            .json)
    }

    /// Calls an HTTP route. Arguments fill its path first, and the rest go in the query or the
    /// body.
    pub async fn call_route(
        &self,
        verb: &str,
        route: &str,
        mut args: Map<String, Value>,
    ) -> Result<Reply, ClientError> {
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

    pub async fn rpc(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        method: &str,
        params: Value,
    ) -> Result<Reply, ClientError> {
        let id = random_seed();
        let body = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.send("POST", path, headers, Some(body)).await
    }

    pub async fn send(
        &self,
        verb: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Reply, ClientError> {
        let mut request = Request::builder()
            .method(verb)
            .uri(format!("{}{path}", self.base))
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        for (name, value) in
            headers.iter().copied().chain(self.task.map(|task| ("reach-task", task)))
        {
            request = request.header(name, value);
        }
        let body = body.map(|body| body.to_string()).unwrap_or_default().into();
        let mut request = request.body(body).map_err(|error| {
            ClientError::InvalidRequest(format!("the request could not be built: {error}"))
        })?;
        request.headers_mut().extend(bearer_headers(self.token)?);

        let response = self.transport.send(request).await?;
        let mut messages = json_messages(response.body());
        if messages.len() > 1 {
            messages.retain(|message| message.get("result").or(message.get("error")).is_some());
        }
        Ok(Reply { json: messages.into_iter().next().unwrap_or_default(), response })
    }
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
    percent_encode(&to_text(value))
}

/// Encodes text for use as one segment of a path, or one value in a query.
pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
