//! Makes a probe's request, and checks its reply.

use std::cell::RefCell;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http::{HeaderMap, HeaderValue};
use reachgate_gateway::lab::Survey;
use reachgate_gateway::{Capability, Effect, Protocol};
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::reading::{as_text, complaint, content, parsed};
use super::request::{self, Aim, Request};
use super::snapshot::Exchanged;
use super::wire::{Exchange, Wire};
use super::{Attempt, Failure, counted, drift};
use crate::courier::{Binding, Carrier, Line, Session, Turn, at, escape};

const MOST_PAGES: usize = 50;

/// A reply that a probe received.
pub(super) struct Fetched {
    pub(super) exchange: Exchange,
    /// The reply's payload without its protocol's envelope: JSON if it parses, and otherwise text.
    pub(super) content: Value,
}

impl Fetched {
    pub(super) fn text(&self) -> String {
        as_text(&self.content)
    }

    pub(super) fn summary(&self) -> String {
        let size = match &self.exchange.stream {
            Some(stream) => counted(stream.events.len(), "event"),
            None => counted(self.exchange.body.len(), "byte"),
        };
        format!("HTTP {}, {size}", self.exchange.status.unwrap_or_default().as_u16())
    }
}

/// Sends a probe's requests over the network, and keeps the last exchange.
struct Dial<'a> {
    wire: Wire<'a>,
    base: &'a str,
    headers: HeaderMap,
    /// The phase that later requests are attributed to. It is set once the handshakes are over.
    work: RefCell<Option<&'static str>>,
    last: RefCell<Exchange>,
    failure: RefCell<Option<Failure>>,
}

impl Carrier for Dial<'_> {
    fn carry(
        &self,
        mut request: http::Request<Bytes>,
    ) -> LocalBoxFuture<'_, Result<(HeaderMap, Vec<u8>), String>> {
        Box::pin(async move {
            if request.uri().scheme().is_none() {
                *request.uri_mut() = request::parse(&format!("{}{}", self.base, request.uri()))
                    .ok_or("the gateway's address is not valid")?;
            }
            request.headers_mut().extend(self.headers.clone());
            let (mut got, work) = (Exchange::default(), *self.work.borrow());
            let done = self.wire.exchange(request, work, &mut got).await;
            let reply = (got.headers.clone(), got.body.clone());
            self.last.replace(got);
            done.map(|()| reply).map_err(|failure| {
                self.failure
                    .replace(Some(failure))
                    .map_or_else(String::new, |earlier| earlier.message)
            })
        })
    }
}

impl Dial<'_> {
    /// Whether the gateway or the server refused the last request. A refused handshake explains a
    /// failure better than the call after it would.
    fn is_refused(&self) -> bool {
        let last = self.last.borrow();
        last.header("reach-error").is_some()
            || last.status.is_some_and(|status| {
                [401, 403].contains(&status.as_u16()) || status.is_server_error()
            })
    }
}

impl Attempt<'_> {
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
        let wire = Wire {
            timeouts: settings.timeouts,
            deadline: Instant::now() + settings.timeouts.whole,
            tls: &settings.tls,
            final_event: settings.final_event.as_ref(),
        };
        let base =
            if let Aim::Target { gateway, .. } = &request.aim { gateway.as_str() } else { "" };
        let dial = Dial {
            wire,
            base,
            headers: self.headers(request, &task),
            work: None.into(),
            last: Default::default(),
            failure: None.into(),
        };
        let (input, done) = match &request.aim {
            Aim::Endpoint { url, verb, body } => {
                let (url, body) = (
                    url.replace("{{session}}", self.session),
                    body.as_ref().map(|body| self.filled(body)),
                );
                let done = send(&dial, verb, &url, body.as_ref()).await;
                (
                    json!({"method": verb.as_str(), "url": url, "body": body.map(|body| parsed(&body))}),
                    done.map(|()| None),
                )
            }
            Aim::Target { capability, input, streams, .. } => {
                let (line, input) = (
                    Line { carrier: &dial, agent: capability.agent(), token: None, task: &task },
                    self.filled(input),
                );
                let done =
                    call(&dial, &line, capability, &input, *streams, &mut self.warnings).await;
                (json!({"target": capability.name(), "input": input}), done)
            }
        };
        let mut exchange = dial.last.take();
        if *dial.work.borrow() == Some("tool") {
            exchange.timings.tool = exchange.timings.reply.or(exchange.timings.first_byte);
        }
        self.timings.get_or_insert(exchange.timings);
        let content =
            content(&exchange, request.capability().map(|capability| capability.protocol()));
        self.last = Exchanged::of(input, &exchange, &content, request, task, &self.last);
        let failure = match done {
            Ok(finding) => complaint(&exchange, request)
                .map(|failure| Failure {
                    message: failure.message
                        + &finding
                            .as_ref()
                            .map(|found| format!(". {}", found.message))
                            .unwrap_or_default(),
                    ..failure
                })
                .or(finding),
            Err(cause) => Some(dial.failure.take().unwrap_or_else(|| Failure::unexpected(cause))),
        };
        match failure {
            None => Ok(Fetched { exchange, content }),
            Some(failure) => Err(self.trace(failure, request, &exchange).await),
        }
    }

    fn headers(&self, request: &Request, task: &str) -> HeaderMap {
        let own = [
            ("user-agent", Some(concat!("reachgate-probe/", env!("CARGO_PKG_VERSION")).to_owned())),
            ("reach-probe", Some(escape(&self.probe.name))),
            ("reach-task", Some(task.to_owned())),
            (
                "reach-read-only",
                (!self.stage.options.dangerous_live_writes).then(|| "true".to_owned()),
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
        for (name, value) in own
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
    dial: &Dial<'_>,
    verb: &http::Method,
    url: &str,
    body: Option<&Value>,
) -> Result<(), String> {
    let text = body.map(as_text);
    let mut request = http::Request::builder()
        .method(verb)
        .uri(request::parse(url).ok_or("the address is not valid")?)
        .header("accept", "*/*");
    if text.as_deref().is_some_and(|text| serde_json::from_str::<Value>(text).is_ok()) {
        request = request.header("content-type", "application/json");
    }
    dial.carry(request.body(text.unwrap_or_default().into()).map_err(|error| error.to_string())?)
        .await
        .map(drop)
}

/// Calls a capability in its own protocol. Returns any schema mismatch that it found on the way.
async fn call(
    dial: &Dial<'_>,
    line: &Line<'_>,
    capability: &Capability,
    input: &Value,
    streams: bool,
    warnings: &mut Vec<String>,
) -> Result<Option<Failure>, String> {
    let args = input.as_object().cloned().unwrap_or_default();
    let begin_work = || {
        dial.work.replace(Some(if capability.effect() == Effect::Delegate {
            "reply"
        } else {
            "tool"
        }))
    };
    match (capability.protocol(), capability.method().split_once(' ')) {
        (Protocol::Mcp, _) => return call_mcp(dial, line, capability, args, warnings).await,
        (Protocol::A2a, _) => {
            let binding = Binding::of(line).await?;
            begin_work();
            let data = Some(input.clone()).filter(Value::is_object);
            binding
                .say(
                    line,
                    Turn {
                        text: input.as_str().unwrap_or(""),
                        data,
                        context: line.task.into(),
                        streams,
                        ..Turn::default()
                    },
                )
                .await?;
        }
        (Protocol::Http, Some((verb, route))) => {
            begin_work();
            line.call_route(verb, route, args).await?;
        }
        _ => {
            begin_work();
            line.rpc("", &[], capability.method(), args.into()).await?;
        }
    }
    Ok(None)
}

/// Calls an MCP capability. For a tool, it first compares the listed schema with the declared one.
async fn call_mcp(
    dial: &Dial<'_>,
    line: &Line<'_>,
    capability: &Capability,
    args: Map<String, Value>,
    warnings: &mut Vec<String>,
) -> Result<Option<Failure>, String> {
    let (session, method, name) =
        (Session::open(line).await?, Survey::mcp_method(capability), capability.method());
    // A `BAD_REQUEST` may only mean that the server speaks the 2026 protocol, which has no
    // handshake.
    if dial.is_refused() && dial.last.borrow().header("reach-error") != Some("BAD_REQUEST") {
        return Ok(None);
    }
    let (mut tools, mut params) = (Vec::new(), json!({}));
    if method == "tools/call" {
        for _ in 0..MOST_PAGES {
            let page = session.ask("tools/list", params).await?;
            tools.extend(
                at(&page, "/result/tools")
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|tool| at(tool, "/name") == name)
                    .cloned(),
            );
            let Some(cursor) =
                at(&page, "/result/nextCursor").as_str().filter(|_| tools.is_empty())
            else {
                break;
            };
            params = json!({"cursor": cursor});
        }
    }
    let drift = tools
        .first()
        .and_then(|tool| drift::compare(capability, &args, at(tool, "/inputSchema"), warnings));
    if drift.is_none() {
        let params = match method {
            "resources/read" => {
                json!({"uri": args.iter().fold(name.to_owned(), |uri, (name, value)| {
                    let text = as_text(value);
                    uri.replace(&format!("{{{name}}}"), &escape(&text)).replace(&format!("{{+{name}}}"), &text)
                })})
            }
            _ => json!({"name": name, "arguments": args}),
        };
        dial.work.replace(Some("tool"));
        session.ask(method, params).await?;
    }
    let last = dial.last.take();
    let is_unlisted =
        method == "tools/call" && tools.is_empty() && last.header("reach-error").is_none();
    let _ = session.close().await;
    dial.last.replace(last);
    Ok(drift
        .or(is_unlisted.then(|| format!("The server does not list a tool `{name}`")))
        .map(|message| Failure::new("schema", message)))
}
