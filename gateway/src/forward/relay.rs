//! Relays a reply to the caller, after the protocol has read it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::network::root_cause;
use super::stream::{Flow, Stream};
use super::upstream::Stubbed;
use super::{Body, Flight, Passage, caching, headers, timed_out, whole};
use crate::audit::Outcome;
use crate::protocol::sse::Splitter;
use crate::protocol::{Exchange, JSON, Outbound, Standing, lenient};
use crate::refusal::{Code, Refusal};

/// Up to this size, a reply that the gateway does not read is still relayed in one piece.
const SMALL_REPLY: u64 = 1 << 20;

/// How much of an error page is compared, to tell one error from another.
const ERROR_COMPARED: usize = 2048;

pub(super) async fn relay(
    mut flight: Box<Flight>,
    mut response: Response<Body>,
    exchange: Arc<dyn Exchange>,
    deadline: Instant,
) -> Response<Body> {
    if let Some(flow) = receive_head(&mut flight, &mut response, &*exchange) {
        flight.catch_up().await;
        // Asks proxies in front of the gateway not to hold events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        return response.map(|body| {
            Stream { flight, body, exchange, flow: *flow, is_resumable: false }.into_body()
        });
    }
    let read = match timeout_at(deadline, collect(response.body_mut(), &flight.passage)).await {
        Ok(Ok(bytes)) => read(&mut flight, &mut response, bytes, &*exchange).await,
        Ok(Err(refusal)) => Err(refusal),
        Err(_) => Err(timed_out(&flight.passage.endpoint)),
    };
    flight.catch_up().await;
    match read {
        Ok(bytes) => response.map(|_| whole(flight.passage.endpoint.without_fixed_query(bytes))),
        Err(refusal) => flight.fail(Outcome::Unknown, refusal).await,
    }
}

/// Prepares the reply's headers for the caller. Returns how to stream the body, or `None` if it
/// must be read whole.
fn receive_head(
    flight: &mut Flight,
    response: &mut Response<Body>,
    exchange: &dyn Exchange,
) -> Option<Box<Flow>> {
    if response.extensions_mut().remove::<Stubbed>().is_some() {
        flight.mark_stubbed();
    }
    response.extensions_mut().clear();
    *response.version_mut() = http::Version::default();
    flight.observe(exchange.read_head(response.status(), response.headers()));
    headers::for_caller(response.headers_mut(), &flight.passage.endpoint);
    if exchange.is_opaque() {
        let is_small = response.body().size_hint().exact().is_some_and(|size| size <= SMALL_REPLY);
        // Such a reply is read whole, so that a secret from the query cannot be split between two
        // chunks.
        let may_echo = flight.passage.endpoint.query.is_some()
            && media_type(response.headers()).ends_with("json");
        let flows = !is_small && !may_echo && !flight.reads_results();
        return flows.then(|| Box::new(Flow::Bytes(Standing::of_status(response.status()))));
    }
    // The gateway reads plain UTF-8, and the caller must not be told to read anything else.
    let headers = response.headers_mut();
    headers.remove(CONTENT_ENCODING);
    if !headers.get_all(CONTENT_TYPE).iter().eq([JSON]) {
        let media_type = HeaderValue::from_str(media_type(headers)).ok();
        headers.remove(CONTENT_TYPE);
        headers.extend(media_type.filter(|it| !it.is_empty()).map(|it| (CONTENT_TYPE, it)));
    }
    let splitter = || Splitter::new(flight.passage.config.limits.reply_size);
    is_event_stream(response).then(|| Box::new(Flow::Events(splitter(), Bytes::new())))
}

pub(super) fn is_event_stream(response: &Response<Body>) -> bool {
    response.status().is_success()
        && media_type(response.headers()).eq_ignore_ascii_case("text/event-stream")
}

fn media_type(headers: &HeaderMap) -> &str {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    content_type.and_then(|text| text.split([';', ',']).next()).unwrap_or("").trim()
}

pub(super) async fn collect(body: &mut Body, passage: &Passage) -> Result<Bytes, Refusal> {
    let limit = passage.config.limits.reply_size;
    let mut collected = BytesMut::new();
    while let Some(chunk) = next_chunk(body, passage).await? {
        if collected.len() + chunk.len() > limit {
            return Err(too_large("reply", limit));
        }
        if collected.is_empty() && body.is_end_stream() {
            return Ok(chunk);
        }
        collected.extend_from_slice(&chunk);
    }
    Ok(collected.freeze())
}

pub(super) async fn next_chunk(
    body: &mut Body,
    passage: &Passage,
) -> Result<Option<Bytes>, Refusal> {
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            let (agent, cause) = (&passage.endpoint.agent, root_cause(&*error));
            Refusal::new(Code::NetworkError, format!("`{agent}` broke off the connection: {cause}"))
        })?;
        if let Ok(chunk) = frame.into_data() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Inspects a complete reply, settles the call, and returns the body that the caller gets.
async fn read(
    flight: &mut Flight,
    response: &mut Response<Body>,
    bytes: Bytes,
    exchange: &dyn Exchange,
) -> Result<Bytes, Refusal> {
    let status = response.status();
    if exchange.is_opaque() {
        if flight.reads_results() && status.is_success() {
            flight.passage.config.limits.check_values(&bytes, "reply")?;
            let result = lenient::parse(&bytes).and_then(|json| exchange.result(&json.value));
            flight.screen(result.unwrap_or_default())?;
        }
        flight.finish(by_status(status, &bytes));
        return Ok(bytes);
    }
    if !status.is_success() {
        flight.conclude(by_status(status, &bytes));
        // An error page may be anything, and is passed on, unless a client could act on it.
        flight.passage.config.limits.check_values(&bytes, "reply")?;
        let is_message = |body: &Value| body.get("result").or(body.get("jsonrpc")).is_some();
        if !lenient::parse(&bytes).is_some_and(|body| is_message(&body.value)) {
            return Ok(bytes);
        }
    }
    let fate = if bytes.is_empty() {
        Fate::Passed
    } else if exchange.expects_response() {
        inspect(flight, &bytes, exchange).await?
    } else if lenient::may_hold_an_object(&bytes) {
        inspect(flight, &bytes, exchange).await.unwrap_or(Fate::Edited(Vec::new()))
    } else {
        Fate::Passed
    };
    let edited = match fate {
        Fate::Passed => None,
        Fate::Edited(edited) => Some(edited),
        Fate::Rebuffed(refusal, _) => return Err(refusal),
    };
    flight.finish(Standing::new(Outcome::Unknown, "the reply held no answer"));
    Ok(match (edited, exchange.cached_copies().filter(|_| status.is_success())) {
        (None, _) => bytes,
        (Some(edited), Some(copies)) => caching::revalidate(response, edited.into(), copies),
        (Some(edited), None) => {
            caching::forbid(response.headers_mut());
            edited.into()
        }
    })
}

fn by_status(status: StatusCode, body: &[u8]) -> Standing {
    if status.is_success() {
        return Standing::of_status(status);
    }
    let start = String::from_utf8_lossy(body.get(..ERROR_COMPARED).unwrap_or(body));
    let mut standing = Standing::of_status(status);
    // Some servers give every JSON-RPC error the status 400, a crash too.
    if !status.is_server_error() && start.contains("-32603") {
        standing.summary += ", error -32603";
    }
    standing.saying(Some(&start.replace(['"', ':', ',', '<', '>'], " ").into()))
}

/// What becomes of one message of a reply.
pub(super) enum Fate {
    Passed,
    Edited(Vec<u8>),
    /// The message is a request that the upstream may not make. The `Outbound` tells it so.
    Rebuffed(Refusal, Box<Outbound>),
}

/// Lets the protocol read one message, and acts on what it shows.
pub(super) async fn inspect(
    flight: &mut Flight,
    json: &[u8],
    exchange: &dyn Exchange,
) -> Result<Fate, Refusal> {
    if !flight.reads_results()
        && let Some(signal) = exchange.glance(json)
    {
        flight.observe([signal]);
        return Ok(Fate::Passed);
    }
    flight.passage.config.limits.check_values(json, "reply")?;
    Box::pin(inspect_closely(flight, json, exchange)).await
}

async fn inspect_closely(
    flight: &mut Flight,
    json: &[u8],
    exchange: &dyn Exchange,
) -> Result<Fate, Refusal> {
    let lenient::Parsed { value: mut message, mended } = lenient::parse(json).ok_or_else(|| {
        let agent = &flight.passage.endpoint.agent;
        Refusal::new(Code::NetworkError, format!("the reply of `{agent}` is not JSON"))
    })?;
    if flight.reads_results()
        && let Some(result) = exchange.result(&message)
    {
        flight.screen(result)?;
    }
    flight.look_up(exchange.listed(&message)).await?;
    let reading = exchange.read(&mut message, flight)?;
    flight.record_ended_tasks(&reading.signals).await;
    flight.observe(reading.signals);
    Ok(match reading.rebuff {
        Some((refusal, answer)) => Fate::Rebuffed(refusal, Box::new(answer)),
        None if reading.edited => Fate::Edited(message.to_string().into_bytes()),
        None => mended.map_or(Fate::Passed, Fate::Edited),
    })
}

pub(super) fn too_large(what: &str, limit: usize) -> Refusal {
    Refusal::new(Code::TooLarge, format!("the {what} is larger than the limit of {limit} bytes"))
}
