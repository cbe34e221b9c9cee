//! Relaying a reply, after the protocol has read it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, ETAG, LAST_MODIFIED};
use http::{HeaderValue, Response, response};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::network::root_cause;
use super::stream::{Flow, Stream};
use super::upstream::Stubbed;
use super::{Body, Flight, Passage, headers, timed_out, whole};
use crate::audit::Outcome;
use crate::protocol::sse::Splitter;
use crate::protocol::{Exchange, Outbound, Standing};
use crate::refusal::{Code, Refusal};

/// Up to this size, a reply that the gateway does not read is still relayed in one piece.
const SMALL_REPLY: u64 = 1 << 20;

/// How much of an error page tells it from another.
const ERROR_COMPARED: usize = 2048;

pub(super) async fn relay(
    mut flight: Box<Flight>,
    response: Response<Body>,
    exchange: Arc<dyn Exchange>,
    deadline: Instant,
) -> Response<Body> {
    let (mut head, body) = response.into_parts();
    if head.extensions.remove::<Stubbed>().is_some() {
        flight.mark_stubbed();
    }
    flight.observe(exchange.read_head(&head));
    head.headers = headers::for_caller(&head.headers, &flight.passage.endpoint);
    if !exchange.is_opaque() {
        // The gateway reads plain UTF-8, and the caller must not be told to read anything else.
        let media_type =
            HeaderValue::from_str(media_type(&head)).ok().filter(|text| !text.is_empty());
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_TYPE);
        head.headers.extend(media_type.map(|media_type| (CONTENT_TYPE, media_type)));
    }
    head.version = http::Version::default();
    head.extensions.clear();

    let is_small = body.size_hint().exact().is_some_and(|size| size <= SMALL_REPLY);
    let flow = if exchange.is_opaque() {
        (!is_small && !flight.reads_results())
            .then(|| Flow::Bytes(Standing::of_status(head.status)))
    } else {
        let splitter = Splitter::new(flight.passage.config.limits.reply_size);
        is_event_stream(&head).then(|| Flow::Events(splitter, Bytes::new()))
    };
    if let Some(flow) = flow {
        flight.catch_up().await;
        // Asks proxies in front of the gateway not to hold events back.
        head.headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        let stream = Stream { flight, body, exchange, flow, is_resumable: false };
        return Response::from_parts(head, stream.into_body());
    }
    let read = match timeout_at(deadline, collect(body, &flight.passage)).await {
        Ok(Ok(bytes)) => read(&mut flight, &mut head, bytes, &*exchange).await,
        Ok(Err(refusal)) => Err(refusal),
        Err(_) => Err(timed_out(&flight.passage.endpoint)),
    };
    flight.catch_up().await;
    match read {
        Ok(bytes) => Response::from_parts(head, whole(bytes)),
        Err(refusal) => flight.fail(Outcome::Unknown, refusal).await,
    }
}

pub(super) fn is_event_stream(head: &response::Parts) -> bool {
    head.status.is_success() && media_type(head).eq_ignore_ascii_case("text/event-stream")
}

fn media_type(head: &response::Parts) -> &str {
    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    content_type.and_then(|text| text.split([';', ',']).next()).unwrap_or("").trim()
}

pub(super) async fn collect(mut body: Body, passage: &Passage) -> Result<Bytes, Refusal> {
    let limit = passage.config.limits.reply_size;
    let mut collected = BytesMut::new();
    while let Some(chunk) = next_chunk(&mut body, passage).await? {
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
            Refusal::new(Code::NetworkError, format!("`{agent}` broke off: {cause}"))
        })?;
        if let Ok(chunk) = frame.into_data() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

async fn read(
    flight: &mut Flight,
    head: &mut response::Parts,
    bytes: Bytes,
    exchange: &dyn Exchange,
) -> Result<Bytes, Refusal> {
    let mut by_status = Standing::of_status(head.status);
    if !head.status.is_success() {
        let start = String::from_utf8_lossy(bytes.get(..ERROR_COMPARED).unwrap_or(&bytes));
        by_status = by_status.saying(Some(&start.replace(['"', ':', ',', '<', '>'], " ").into()));
    }
    if exchange.is_opaque() {
        if flight.reads_results() && by_status.outcome == Outcome::Succeeded {
            flight.passage.config.limits.check_values(&bytes, "reply")?;
            let json = serde_json::from_slice(&bytes).ok();
            flight.screen(json.and_then(|json| exchange.result(&json)).unwrap_or_default())?;
        }
        flight.finish(by_status);
        return Ok(bytes);
    }
    if !head.status.is_success() {
        flight.conclude(by_status);
        // An error page may be anything, and is passed on, unless a client could act on it.
        flight.passage.config.limits.check_values(&bytes, "reply")?;
        let is_message = |body: &Value| body.get("result").or(body.get("jsonrpc")).is_some();
        if !serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .is_ok_and(|body| is_message(&body))
        {
            return Ok(bytes);
        }
    }
    let fate =
        if bytes.is_empty() { Fate::Passed } else { inspect(flight, &bytes, exchange).await? };
    let edited = match fate {
        Fate::Passed => None,
        Fate::Edited(edited) => Some(edited),
        Fate::Rebuffed(refusal, _) => return Err(refusal),
    };
    flight.finish(Standing::new(Outcome::Unknown, "the reply held no answer"));
    Ok(edited.map_or(bytes, |edited| {
        // What the caller gets now depends on who it is.
        head.headers.remove(ETAG);
        head.headers.remove(LAST_MODIFIED);
        head.headers.insert(CACHE_CONTROL, HeaderValue::from_static("private, no-cache"));
        edited.into()
    }))
}

/// What becomes of one message of a reply.
pub(super) enum Fate {
    Passed,
    Edited(Vec<u8>),
    /// It was a request that may not be made, and the upstream should be told so.
    Rebuffed(Refusal, Box<Outbound>),
}

/// Lets the protocol read one message, and acts on what it shows.
pub(super) async fn inspect(
    flight: &mut Flight,
    json: &[u8],
    exchange: &dyn Exchange,
) -> Result<Fate, Refusal> {
    flight.passage.config.limits.check_values(json, "reply")?;
    let mut message: Value = serde_json::from_slice(json).map_err(|_| {
        let agent = &flight.passage.endpoint.agent;
        Refusal::new(Code::NetworkError, format!("the reply of `{agent}` is not JSON"))
    })?;
    if let Some(result) = flight.reads_results().then(|| exchange.result(&message)).flatten() {
        flight.screen(result)?;
    }
    flight.look_up(exchange.listed(&message)).await?;
    let reading = exchange.read(&mut message, flight)?;
    flight.observe(reading.signals);
    Ok(match reading.rebuff {
        Some((refusal, answer)) => Fate::Rebuffed(refusal, Box::new(answer)),
        None if reading.edited => Fate::Edited(message.to_string().into_bytes()),
        None => Fate::Passed,
    })
}

pub(super) fn too_large(what: &str, limit: usize) -> Refusal {
    Refusal::new(Code::TooLarge, format!("the {what} is larger than the limit of {limit} bytes"))
}
