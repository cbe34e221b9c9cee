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
use super::stream::{ReplyStream, StreamMode};
use super::upstream::Stubbed;
use super::{Body, CallContext, InFlightCall, caching, full_body, headers, timeout_refusal};
use crate::audit::Outcome;
use crate::protocol::sse::EventParser;
use crate::protocol::{CallStatus, Exchange, JSON, Outbound, lenient};
use crate::refusal::{Code, Refusal};

/// Up to this size, a reply that the gateway does not read is still relayed in one piece.
const MAX_BUFFERED_REPLY_BYTES: u64 = 1 << 20;

/// How much of an error page is compared, to tell one error from another.
const ERROR_PREFIX_BYTES: usize = 2048;

pub(super) async fn relay(
    mut call: Box<InFlightCall>,
    mut response: Response<Body>,
    exchange: Arc<dyn Exchange>,
    deadline: Instant,
) -> Response<Body> {
    if let Some(mode) = receive_head(&mut call, &mut response, &*exchange) {
        call.flush().await;
        // Asks proxies in front of the gateway not to hold events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        return response.map(|body| {
            ReplyStream { call, body, exchange, mode: *mode, is_resumable: false }.into_body()
        });
    }
    let read = match timeout_at(deadline, collect_body(response.body_mut(), &call.context)).await {
        Ok(Ok(bytes)) => process_full_reply(&mut call, &mut response, bytes, &*exchange).await,
        Ok(Err(refusal)) => Err(refusal),
        Err(_) => Err(timeout_refusal(&call.context.endpoint)),
    };
    call.flush().await;
    match read {
        Ok(bytes) => response.map(|_| full_body(call.context.endpoint.redact_fixed_query(bytes))),
        Err(refusal) => call.fail(Outcome::Unknown, refusal).await,
    }
}

/// Prepares the reply's headers for the caller. Returns how to stream the body, or `None` if it
/// must be read whole.
fn receive_head(
    call: &mut InFlightCall,
    response: &mut Response<Body>,
    exchange: &dyn Exchange,
) -> Option<Box<StreamMode>> {
    if response.extensions_mut().remove::<Stubbed>().is_some() {
        call.mark_stubbed();
    }
    response.extensions_mut().clear();
    *response.version_mut() = http::Version::default();
    call.apply_signals(exchange.read_head(response.status(), response.headers()));
    headers::filter_reply_headers(response.headers_mut(), &call.context.endpoint);
    if exchange.is_opaque() {
        let is_small = response
            .body()
            .size_hint()
            .exact()
            .is_some_and(|size| size <= MAX_BUFFERED_REPLY_BYTES);
        // Such a reply is read whole, so that a secret from the query cannot be split between two
        // chunks.
        let may_echo = call.context.endpoint.query.is_some()
            && media_type(response.headers()).ends_with("json");
        let is_streamed = !is_small && !may_echo && !call.reads_results();
        return is_streamed
            .then(|| Box::new(StreamMode::Bytes(CallStatus::from_http_status(response.status()))));
    }
    // The gateway reads plain UTF-8, and the caller must not be told to read anything else.
    let headers = response.headers_mut();
    headers.remove(CONTENT_ENCODING);
    if !headers.get_all(CONTENT_TYPE).iter().eq([JSON]) {
        let media_type = HeaderValue::from_str(media_type(headers)).ok();
        headers.remove(CONTENT_TYPE);
        headers.extend(media_type.filter(|it| !it.is_empty()).map(|it| (CONTENT_TYPE, it)));
    }
    let splitter = || EventParser::new(call.context.config.limits.reply_size);
    is_event_stream(response).then(|| Box::new(StreamMode::Events(splitter(), Bytes::new())))
}

pub(super) fn is_event_stream(response: &Response<Body>) -> bool {
    response.status().is_success()
        && media_type(response.headers()).eq_ignore_ascii_case("text/event-stream")
}

fn media_type(headers: &HeaderMap) -> &str {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    content_type.and_then(|text| text.split([';', ',']).next()).unwrap_or("").trim()
}

pub(super) async fn collect_body(body: &mut Body, context: &CallContext) -> Result<Bytes, Refusal> {
    let limit = context.config.limits.reply_size;
    let mut collected = BytesMut::new();
    while let Some(chunk) = next_chunk(body, context).await? {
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
    context: &CallContext,
) -> Result<Option<Bytes>, Refusal> {
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            let (agent, cause) = (&context.endpoint.agent, root_cause(&*error));
            Refusal::new(Code::NetworkError, format!("`{agent}` broke off the connection: {cause}"))
        })?;
        if let Ok(chunk) = frame.into_data() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Inspects a complete reply, settles the call, and returns the body that the caller gets.
async fn process_full_reply(
    call: &mut InFlightCall,
    response: &mut Response<Body>,
    bytes: Bytes,
    exchange: &dyn Exchange,
) -> Result<Bytes, Refusal> {
    let status = response.status();
    if exchange.is_opaque() {
        if call.reads_results() && status.is_success() {
            call.context.config.limits.check_values(&bytes, "reply")?;
            let result =
                lenient::parse(&bytes).and_then(|json| exchange.extract_result(&json.value));
            call.check_result(result.unwrap_or_default())?;
        }
        call.finish(status_from_http(status, &bytes));
        return Ok(bytes);
    }
    if !status.is_success() {
        call.settle_and_close_chain(status_from_http(status, &bytes));
        // An error page may be anything, and is passed on, unless a client could act on it.
        call.context.config.limits.check_values(&bytes, "reply")?;
        let is_message = |body: &Value| body.get("result").or(body.get("jsonrpc")).is_some();
        if !lenient::parse(&bytes).is_some_and(|body| is_message(&body.value)) {
            return Ok(bytes);
        }
    }
    let action = if bytes.is_empty() {
        MessageAction::Pass
    } else if exchange.expects_response() {
        inspect(call, &bytes, exchange).await?
    } else if lenient::may_hold_an_object(&bytes) {
        inspect(call, &bytes, exchange).await.unwrap_or(MessageAction::Replace(Vec::new()))
    } else {
        MessageAction::Pass
    };
    let edited = match action {
        MessageAction::Pass => None,
        MessageAction::Replace(edited) => Some(edited),
        MessageAction::Reject(refusal, _) => return Err(refusal),
    };
    call.finish(CallStatus::new(Outcome::Unknown, "the reply held no answer"));
    Ok(match (edited, exchange.if_none_match().filter(|_| status.is_success())) {
        (None, _) => bytes,
        (Some(edited), Some(if_none_match)) => {
            caching::revalidate(response, edited.into(), if_none_match)
        }
        (Some(edited), None) => {
            caching::forbid_reuse(response.headers_mut());
            edited.into()
        }
    })
}

fn status_from_http(status: StatusCode, body: &[u8]) -> CallStatus {
    if status.is_success() {
        return CallStatus::from_http_status(status);
    }
    let start = String::from_utf8_lossy(body.get(..ERROR_PREFIX_BYTES).unwrap_or(body));
    let mut call_status = CallStatus::from_http_status(status);
    // Some servers give every JSON-RPC error the status 400, a crash too.
    if !status.is_server_error() && start.contains("-32603") {
        call_status.summary += ", error -32603";
    }
    call_status.with_error_text(Some(&start.replace(['"', ':', ',', '<', '>'], " ").into()))
}

/// What becomes of one message of a reply.
pub(super) enum MessageAction {
    Pass,
    Replace(Vec<u8>),
    /// The message is a request that the upstream may not make. The `Outbound` tells it so.
    Reject(Refusal, Box<Outbound>),
}

/// Lets the protocol read one message, and acts on what it shows.
pub(super) async fn inspect(
    call: &mut InFlightCall,
    json: &[u8],
    exchange: &dyn Exchange,
) -> Result<MessageAction, Refusal> {
    if !call.reads_results()
        && let Some(signal) = exchange.peek(json)
    {
        call.apply_signals([signal]);
        return Ok(MessageAction::Pass);
    }
    call.context.config.limits.check_values(json, "reply")?;
    Box::pin(parse_and_inspect(call, json, exchange)).await
}

async fn parse_and_inspect(
    call: &mut InFlightCall,
    json: &[u8],
    exchange: &dyn Exchange,
) -> Result<MessageAction, Refusal> {
    let lenient::Parsed { value: mut message, repaired } =
        lenient::parse(json).ok_or_else(|| {
            let agent = &call.context.endpoint.agent;
            Refusal::new(Code::NetworkError, format!("the reply of `{agent}` is not JSON"))
        })?;
    if call.reads_results()
        && let Some(result) = exchange.extract_result(&message)
    {
        call.check_result(result)?;
    }
    call.look_up_owned_tasks(exchange.listed_handles(&message)).await?;
    let inspection = exchange.read(&mut message, call)?;
    call.record_ended_tasks(&inspection.signals).await;
    call.apply_signals(inspection.signals);
    Ok(match inspection.rejection {
        Some((refusal, answer)) => MessageAction::Reject(refusal, Box::new(answer)),
        None if inspection.edited => MessageAction::Replace(message.to_string().into_bytes()),
        None => repaired.map_or(MessageAction::Pass, MessageAction::Replace),
    })
}

pub(super) fn too_large(what: &str, limit: usize) -> Refusal {
    Refusal::new(Code::TooLarge, format!("the {what} is larger than the limit of {limit} bytes"))
}
