//! Makes a probe's request, and checks its reply.

use std::cell::RefCell;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};
use reachgate_client::a2a::{Binding, Turn};
use reachgate_client::connection::{Connection, Transport, percent_encode};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::Session;
use reachgate_core::catalog::{Capability, Effect, Protocol};
use reachgate_core::json::{to_text, value_at};
use reachgate_core::text::pluralize;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::reply::{extract_content, find_failure, parse_if_json};
use super::snapshot::LastExchange;
use super::{ProbeRun, drift};
use crate::failure::Failure;
use crate::file::request::{self, Destination, Request};
use crate::http_client::{Exchange, HttpClient};

/// A reply that a probe received.
pub(super) struct Fetched {
    pub(super) exchange: Exchange,
    /// The reply's payload without its protocol's envelope: JSON if it parses, and otherwise text.
    pub(super) content: Value,
}

impl Fetched {
    pub(super) fn text(&self) -> String {
        to_text(&self.content)
    }

    pub(super) fn summary(&self) -> String {
        let size = match &self.exchange.stream {
            Some(stream) => pluralize(stream.events.len(), "event"),
            None => pluralize(self.exchange.body.len(), "byte"),
        };
        format!("HTTP {}, {size}", self.exchange.status.unwrap_or_default().as_u16())
    }
}

/// Sends a probe's requests over the network, and keeps the last exchange.
struct NetworkTransport<'a> {
    client: HttpClient<'a>,
    base: &'a str,
    headers: HeaderMap,
    /// The phase that later requests are attributed to. It is set once the handshakes are over.
    work_phase: RefCell<Option<&'static str>>,
    last_exchange: RefCell<Exchange>,
    failure: RefCell<Option<Failure>>,
}

impl Transport for NetworkTransport<'_> {
    async fn send(
        &self,
        mut request: http::Request<Bytes>,
    ) -> Result<Response<Bytes>, ClientError> {
        if request.uri().scheme().is_none() {
            let url = request::parse_url(&format!("{}{}", self.base, request.uri()));
            *request.uri_mut() = url.ok_or_else(|| {
                ClientError::InvalidRequest("the gateway's address is not valid".to_owned())
            })?;
        }
        request.headers_mut().extend(self.headers.clone());
        let (mut exchange, work_phase) = (Exchange::default(), *self.work_phase.borrow());
        let result = self.client.exchange(request, work_phase, &mut exchange).await;
        let mut response = Response::new(Bytes::copy_from_slice(&exchange.body));
        *response.status_mut() = exchange.status.unwrap_or_default();
        *response.headers_mut() = exchange.headers.clone();
        self.last_exchange.replace(exchange);
        result.map(|()| response).map_err(|failure| {
            let error = ClientError::Unreachable(failure.message.clone());
            self.failure.replace(Some(failure));
            error
        })
    }
}

impl NetworkTransport<'_> {
    /// Whether the gateway or the server refused the last request. A refused handshake explains a
    /// failure better than the call after it would.
    fn is_refused(&self) -> bool {
        let last = self.last_exchange.borrow();
        last.header("reach-error").is_some()
            || last.status.is_some_and(|status| {
                [401, 403].contains(&status.as_u16()) || status.is_server_error()
            })
    }
}

impl ProbeRun<'_> {
    pub(super) async fn fetch_and_check(&mut self, request: &Request) -> Result<Fetched, Failure> {
        let fetched = self.fetch(request).await?;
        self.check(request, &fetched).await.map(|()| fetched)
    }

    pub(super) async fn check(
        &mut self,
        request: &Request,
        fetched: &Fetched,
    ) -> Result<(), Failure> {
        request.expect.check(fetched, &mut self.warnings)?;
        match &request.expect.tool {
            Some(tool) => self.check_tool_call(tool, fetched).await,
            None => Ok(()),
        }
    }

    /// Sends the request. It fails if no reply arrives, or if the reply reports an error.
    pub(super) async fn fetch(&mut self, request: &Request) -> Result<Fetched, Failure> {
        let (task, settings) = (self.next_task(), &self.probe.settings);
        let client = HttpClient {
            timeouts: settings.timeouts,
            deadline: Instant::now() + settings.timeouts.total,
            tls: &settings.tls,
            final_event: settings.final_event.as_ref(),
        };
        let base = if let Destination::Target { gateway, .. } = &request.destination {
            gateway.as_str()
        } else {
            ""
        };
        let transport = NetworkTransport {
            client,
            base,
            headers: self.headers(request, &task),
            work_phase: None.into(),
            last_exchange: Default::default(),
            failure: None.into(),
        };
        let (input, result) = match &request.destination {
            Destination::Endpoint { url, method, body } => {
                let (url, body) = (
                    url.replace("{{session}}", self.session),
                    body.as_ref().map(|body| self.substitute_session(body)),
                );
                let result = send(&transport, method, &url, body.as_ref()).await;
                (
                    json!({"method": method.as_str(), "url": url, "body": body.map(|body| parse_if_json(&body))}),
                    result.map(|()| None),
                )
            }
            Destination::Target { capability, input, streams, .. } => {
                let (connection, input) = (
                    Connection::through_gateway(&transport, capability.agent(), None, Some(&task)),
                    self.substitute_session(input),
                );
                let result =
                    call(&transport, &connection, capability, &input, *streams, &mut self.warnings)
                        .await;
                (json!({"target": capability.name(), "input": input}), result)
            }
        };
        let mut exchange = transport.last_exchange.take();
        if *transport.work_phase.borrow() == Some("tool") {
            exchange.timings.tool = exchange.timings.reply.or(exchange.timings.first_byte);
        }
        self.timings.get_or_insert(exchange.timings);
        let content = extract_content(
            &exchange,
            request.capability().map(|capability| capability.protocol()),
        );
        self.last_exchange =
            LastExchange::new(input, &exchange, &content, request, task, &self.last_exchange);
        let failure = match result {
            Ok(schema_failure) => find_failure(&exchange, request)
                .map(|failure| Failure {
                    message: failure.message
                        + &schema_failure
                            .as_ref()
                            .map(|found| format!(". {}", found.message))
                            .unwrap_or_default(),
                    ..failure
                })
                .or(schema_failure),
            Err(cause) => Some(
                transport.failure.take().unwrap_or_else(|| Failure::unexpected(cause.to_string())),
            ),
        };
        match failure {
            None => Ok(Fetched { exchange, content }),
            Some(failure) => Err(self.explain_failure(failure, request, &exchange).await),
        }
    }

    fn headers(&self, request: &Request, task: &str) -> HeaderMap {
        let probe_headers = [
            ("user-agent", Some(concat!("reachgate-probe/", env!("CARGO_PKG_VERSION")).to_owned())),
            ("reach-probe", Some(percent_encode(&self.probe.name))),
            ("reach-task", Some(task.to_owned())),
            (
                "reach-read-only",
                (!self.env.options.dangerous_live_writes).then(|| "true".to_owned()),
            ),
            ("authorization", request.token.as_ref().map(|token| format!("Bearer {token}"))),
        ];
        let mut headers = HeaderMap::new();
        for (name, value) in &request.headers {
            headers.extend(
                String::from_utf8_lossy(value.as_bytes())
                    .replace("{{session}}", self.session)
                    .parse()
                    .ok()
                    .map(|value| (name.clone(), value)),
            );
        }
        for (name, value) in probe_headers
            .into_iter()
            .filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?)))
        {
            if name.starts_with("reach-") || !headers.contains_key(name) {
                headers.insert(name, value);
            }
        }
        headers
    }
}

async fn send(
    transport: &NetworkTransport<'_>,
    method: &http::Method,
    url: &str,
    body: Option<&Value>,
) -> Result<(), ClientError> {
    let text = body.map(to_text);
    let mut request =
        http::Request::builder()
            .method(method)
            .uri(request::parse_url(url).ok_or_else(|| {
                ClientError::InvalidRequest("the address is not valid".to_owned())
            })?)
            .header("accept", "*/*");
    if text.as_deref().is_some_and(|text| serde_json::from_str::<Value>(text).is_ok()) {
        request = request.header("content-type", "application/json");
    }
    transport
        .send(
            request
                .body(text.unwrap_or_default().into())
                .map_err(|error| ClientError::InvalidRequest(error.to_string()))?,
        )
        .await
        .map(drop)
}

/// Calls a capability in its own protocol. Returns any schema mismatch that it found on the way.
async fn call(
    transport: &NetworkTransport<'_>,
    connection: &Connection<'_, NetworkTransport<'_>>,
    capability: &Capability,
    input: &Value,
    streams: bool,
    warnings: &mut Vec<String>,
) -> Result<Option<Failure>, ClientError> {
    let args = input.as_object().cloned().unwrap_or_default();
    let begin_work = || {
        transport.work_phase.replace(Some(if capability.effect() == Effect::Delegate {
            "reply"
        } else {
            "tool"
        }))
    };
    match (capability.protocol(), capability.method().split_once(' ')) {
        (Protocol::Mcp, _) => {
            return call_mcp(transport, connection, capability, args, warnings).await;
        }
        (Protocol::A2a, _) => {
            let binding = Binding::discover(connection).await?;
            begin_work();
            let data = Some(input.clone()).filter(Value::is_object);
            binding
                .send_message(
                    connection,
                    Turn {
                        text: input.as_str().unwrap_or(""),
                        data,
                        context: connection.task.into(),
                        streams,
                        ..Turn::default()
                    },
                )
                .await?;
        }
        (Protocol::Http, Some((method, route))) => {
            begin_work();
            connection.call_route(method, route, args).await?;
        }
        _ => {
            begin_work();
            connection.rpc("", &[], capability.method(), args.into()).await?;
        }
    }
    Ok(None)
}

/// Calls an MCP capability. For a tool, it first compares the listed schema with the declared one.
async fn call_mcp(
    transport: &NetworkTransport<'_>,
    connection: &Connection<'_, NetworkTransport<'_>>,
    capability: &Capability,
    args: Map<String, Value>,
    warnings: &mut Vec<String>,
) -> Result<Option<Failure>, ClientError> {
    let (session, method, name) =
        (Session::open(connection).await?, capability.mcp_method(), capability.method());
    // A `BAD_REQUEST` may only mean that the server speaks the 2026 protocol, which has no
    // handshake.
    if transport.is_refused()
        && transport.last_exchange.borrow().header("reach-error") != Some("BAD_REQUEST")
    {
        return Ok(None);
    }
    let mut tools = Vec::new();
    if method == "tools/call" {
        match session.list("tools/list", "tools", Map::new()).await {
            Ok(listed) => {
                tools.extend(listed.into_iter().filter(|tool| value_at(tool, "/name") == name))
            }
            Err(error @ ClientError::Unreachable(_)) => return Err(error),
            // The call that follows explains the failure better.
            Err(_) => {}
        }
    }
    let drift = tools.first().and_then(|tool| {
        drift::compare(capability, &args, value_at(tool, "/inputSchema"), warnings)
    });
    if drift.is_none() {
        let params = match method {
            "resources/read" => {
                json!({"uri": args.iter().fold(name.to_owned(), |uri, (name, value)| {
                    let text = to_text(value);
                    uri.replace(&format!("{{{name}}}"), &percent_encode(&text)).replace(&format!("{{+{name}}}"), &text)
                })})
            }
            _ => json!({"name": name, "arguments": args}),
        };
        transport.work_phase.replace(Some("tool"));
        session.request(method, params).await?;
    }
    let last = transport.last_exchange.take();
    let is_unlisted =
        method == "tools/call" && tools.is_empty() && last.header("reach-error").is_none();
    let _ = session.close().await;
    transport.last_exchange.replace(last);
    Ok(drift
        .or(is_unlisted.then(|| format!("The server does not list a tool `{name}`")))
        .map(|message| Failure::new("schema", message)))
}
