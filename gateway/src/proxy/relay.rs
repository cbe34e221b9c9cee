//! Relays a reply to the caller, after the protocol has read it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use reachgate_client::error::root_cause;
use reachgate_core::header::media_type;
use reachgate_core::protocol::sse::{EventParser, is_event_stream};
use reachgate_core::protocol::{CallStatus, Exchange, JSON, Outbound, lenient};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::{Code, Refusal};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::body_copy::BodyCopy;
use super::caching;
use super::forward::timeout_refusal;
use super::stream::{ReplyStream, StreamMode};
use crate::body::{Body, full_body};
use crate::engine::{CallContext, InFlightCall};
use crate::gateway::Gateway;
use crate::proxy::reply_memory::ReplyMemory;
use crate::settings::UpstreamTransport;
use crate::upstream::{Stubbed, UpstreamCall, filter_reply_headers};

/// Up to this size, a reply that the gateway does not read is still relayed in one piece.
const MAX_BUFFERED_REPLY_BYTES: u64 = 1 << 20;

/// How much of an error page is compared, to tell one error from another.
const ERROR_PREFIX_BYTES: usize = 2048;

/// Relays the reply, whole or as a stream, and settles the call when the reply ends. It sets
/// `is_plain_success` if the whole reply is what [`Exchange::peek`] takes for a success.
pub(super) async fn relay(
    gateway: &Arc<Gateway>,
    mut call: Box<InFlightCall>,
    upstream: Arc<UpstreamCall>,
    mut response: Response<Body>,
    deadline: Instant,
    is_plain_success: &mut bool,
) -> Result<Response<Body>, Refusal> {
    let mut memory = ReplyMemory::new(&gateway.reply_memory);
    if let Some(mode) = receive_head(&mut call, &mut response, &upstream) {
        call.flush().await;
        // Asks proxies in front of the gateway not to hold events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        let gateway = Arc::clone(gateway);
        return Ok(response.map(|body| {
            ReplyStream { gateway, call, upstream, body, mode: *mode, memory, is_resumable: false }
                .into_body()
        }));
    }
    let read = match timeout_at(
        deadline,
        collect_body(response.body_mut(), &upstream, &mut memory, deadline),
    )
    .await
    {
        Ok(Ok(bytes)) => {
            let exchange = &*upstream.exchange;
            process_full_reply(&mut call, &mut response, bytes, exchange, is_plain_success).await
        }
        Ok(Err(refusal)) => Err(refusal),
        Err(_) => Err(timeout_refusal(&upstream)),
    };
    call.flush().await;
    match read {
        Ok(bytes) => {
            Ok(response.map(|_| full_body(memory.attach(upstream.redact_credentials(bytes)))))
        }
        Err(refusal) => Err(call.abort(Outcome::Unknown, refusal).await),
    }
}

/// Prepares the reply's headers for the caller. Returns how to stream the body, or `None` if it
/// must be read whole.
fn receive_head(
    call: &mut InFlightCall,
    response: &mut Response<Body>,
    UpstreamCall { exchange, settings, access_token, .. }: &UpstreamCall,
) -> Option<Box<StreamMode>> {
    call.is_stubbed = response.extensions().get::<Stubbed>().is_some();
    response.extensions_mut().clear();
    *response.version_mut() = http::Version::default();
    call.apply_signals(exchange.read_head(response.status(), response.headers()));
    filter_reply_headers(response.headers_mut(), settings);
    if exchange.is_opaque() {
        let is_small = response
            .body()
            .size_hint()
            .exact()
            .is_some_and(|size| size <= MAX_BUFFERED_REPLY_BYTES);
        // Such a reply is read whole, so that a secret from the query cannot be split between two
        // chunks.
        let may_echo = (settings.address.query.is_some() || access_token.is_some())
            && media_type(response.headers()).ends_with("json");
        let is_streamed = !is_small && !may_echo && !call.reads_results();
        return is_streamed.then(|| {
            let copy = call
                .traces_reply()
                .then(|| BodyCopy::new(response, call.context.deployment.limits()));
            Box::new(StreamMode::Bytes(CallStatus::from_http_status(response.status()), copy))
        });
    }
    // The gateway reads plain UTF-8, and the caller must not be told to read anything else.
    let headers = response.headers_mut();
    headers.remove(CONTENT_ENCODING);
    if !headers.get_all(CONTENT_TYPE).iter().eq([JSON]) {
        let media_type = HeaderValue::from_str(media_type(headers)).ok();
        headers.remove(CONTENT_TYPE);
        headers.extend(media_type.filter(|it| !it.is_empty()).map(|it| (CONTENT_TYPE, it)));
    }
    let parser = || EventParser::new(call.context.deployment.limits().reply_size);
    is_event_stream(response).then(|| Box::new(StreamMode::Events(parser(), Bytes::new())))
}

/// Reads a whole reply. If its size is known, it stays with the upstream until there is room for it.
pub(super) async fn collect_body(
    body: &mut Body,
    UpstreamCall { context, settings, .. }: &UpstreamCall,
    memory: &mut ReplyMemory,
    deadline: Instant,
) -> Result<Bytes, Refusal> {
    let limit = context.deployment.limits().reply_size;
    let expected = body.size_hint().exact().and_then(|size| usize::try_from(size).ok());
    let expected = expected.filter(|size| *size <= limit).unwrap_or(0);
    // A program's reply is in memory already.
    if !matches!(settings.transport, UpstreamTransport::Program(_)) {
        memory.reserve(expected, context, deadline).await?;
    }
    let mut collected = BytesMut::new();
    while let Some(chunk) = next_chunk(body, context).await? {
        if collected.len() + chunk.len() > limit {
            return Err(too_large("reply", limit));
        }
        memory.grow_to(collected.len() + chunk.len(), context)?;
        if collected.is_empty() && body.is_end_stream() {
            return Ok(chunk);
        }
        collected.reserve(expected.saturating_sub(collected.len()));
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
    is_plain_success: &mut bool,
) -> Result<Bytes, Refusal> {
    let status = response.status();
    if exchange.is_opaque() {
        if call.reads_results() && status.is_success() {
            call.context.deployment.limits().check_values(&bytes, "reply")?;
            let result =
                lenient::parse(&bytes).and_then(|json| exchange.extract_result(&json.value));
            call.check_result(result.unwrap_or_default())?;
        }
        call.trace_body(&bytes, status.is_success());
        call.settle_at_end_of_reply(status_from_http(status, &bytes));
        return Ok(bytes);
    }
    if !status.is_success() {
        call.trace_body(&bytes, false);
        call.settle_and_close_chain(status_from_http(status, &bytes));
        // An error page may be anything, and is passed on, unless a client could act on it.
        call.context.deployment.limits().check_values(&bytes, "reply")?;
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
    *is_plain_success = matches!(action, MessageAction::PassSuccess);
    let edited = match action {
        MessageAction::Pass | MessageAction::PassSuccess => None,
        MessageAction::Replace(edited) => Some(edited),
        MessageAction::Reject(refusal, _) => return Err(refusal),
    };
    call.settle_at_end_of_reply(CallStatus::new(Outcome::Unknown, "the reply held no answer"));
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
    /// The message is a plain success, and passes as it is.
    PassSuccess,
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
    let check_size =
        |call: &InFlightCall| call.context.deployment.limits().check_values(json, "reply");
    // A reply that is too large to parse is still relayed, unless a rule must see its result.
    if !call.reads_results()
        && let Some((signal, content)) = exchange.peek(json)
        && (!call.traces_reply() || content.is_some() || check_size(call).is_err())
    {
        call.trace_body(content.map_or(json, str::as_bytes), content.is_some());
        call.apply_signals([signal]);
        return Ok(MessageAction::PassSuccess);
    }
    check_size(call)?;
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
    let listed = exchange.listed_handles(&message);
    if !listed.is_empty() {
        Box::pin(call.look_up_owned_tasks(listed)).await?;
    }
    let inspection = exchange.read(&mut message, call)?;
    if call.traces_reply()
        && let Some(content) = exchange.content(&message)
    {
        call.trace_reply(content, json.len(), &inspection.signals);
    }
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
