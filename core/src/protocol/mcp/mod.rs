//! The `mcp` protocol over streamable HTTP: the 2025 revisions, which have sessions, and the
//! stateless 2026-07-28 revision.

pub mod capabilities;
mod content;
pub mod headers;
mod lists;
mod reply;
mod request;
pub mod resource;
mod stub;

use std::sync::Arc;

use http::Method as Verb;
use serde_json::Value;

use self::reply::McpExchange;
pub use self::reply::ask_kinds_for;
use super::envelope::{self, Envelope};
use super::members::Members;
use super::{Decoded, Incoming, Outbound, splice};
use crate::call::{Call, Handle, HandleKind, Operation};
use crate::chain::headers::tokens_in_baggage;
use crate::json::{self, Object};
use crate::refusal::Refusal;

/// The path at which the gateway serves all of its MCP servers as one.
pub const ENDPOINT_PATH: &str = "/.reach/mcp";
pub const STATELESS_VERSION: &str = "2026-07-28";
/// The revisions with a handshake, newest first.
pub const SESSION_VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];
pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    let mut outbound = request.to_outbound(headers::is_protocol_header);
    let session = request.header(headers::SESSION)?.map(|id| HandleKind::Session.with_id(id));
    let mut exchange = McpExchange::new(session.clone(), &outbound, request.endpoint.calls_onward);
    let mut call = match *request.verb {
        _ if !request.is_for_root() => return Err(request.no_such_route()),
        Verb::POST => match request.json_body()? {
            body if body.contains_key("method") => {
                read_message(request, Envelope::read(body)?, &mut exchange, &mut outbound)?
            }
            body => read_client_response(&body, session.as_ref())?,
        },
        Verb::GET | Verb::DELETE => {
            request.refuse_body()?;
            check_resumption(request)?;
            exchange.ends_session = request.verb == Verb::DELETE;
            Call::new(
                Operation::Discover,
                if exchange.ends_session { "end session" } else { "listen" },
            )
        }
        _ => return Err(request.no_such_route()),
    };
    call.handles.extend(session);
    Ok(Decoded { call, outbound, exchange: Arc::new(exchange) })
}

/// Refuses to resume a stream if the server has a `reply_when`. A resumed stream replays results
/// apart from their calls, so the condition could not be checked.
fn check_resumption(request: &Incoming<'_>) -> Result<(), Refusal> {
    let has_reply_condition = request.endpoint.capabilities.iter().any(|c| c.reply_when.is_some());
    if has_reply_condition && request.headers.contains_key("last-event-id") {
        let agent = &request.endpoint.agent;
        return Err(Refusal::not_allowed(format!(
            "`{agent}` has a capability with `reply_when`, so its streams cannot be resumed"
        )));
    }
    Ok(())
}

fn read_message(
    request: &Incoming<'_>,
    envelope: Envelope,
    exchange: &mut McpExchange,
    outbound: &mut Outbound,
) -> Result<Call, Refusal> {
    let mut envelope = envelope.require_version()?;
    if let Some(layout) = request::layout_without_extras(&envelope) {
        let normalized = request.normalize_params(layout)?;
        (envelope, outbound.body) = (normalized.envelope()?, normalized.body);
    }
    let meta = |key| json::member(&envelope.params, "_meta").and_then(|meta| meta.get(key));
    headers::check_against_body(request, &envelope, meta(VERSION_KEY))?;
    exchange.id.clone_from(&envelope.id);
    exchange.is_stateless = meta(VERSION_KEY).is_some();
    exchange.baggage = meta("baggage").and_then(Value::as_str).map(str::to_owned);
    if !request.is_observing
        && let Some(body) = capabilities::strip_disallowed(
            &outbound.body,
            &envelope,
            &request.endpoint.allowed_server_requests,
        )
    {
        outbound.body = body;
    }
    if envelope.method == "tasks/list"
        && let Some(cursor) = envelope.params.get("cursor").and_then(Value::as_str)
    {
        let cursor = request.keys.unseal(&request.endpoint.agent, cursor);
        let body = cursor
            .and_then(|cursor| splice::set(&outbound.body, &["params", "cursor"], &cursor.into()));
        outbound.body = body
            .ok_or_else(|| Refusal::bad_request("`cursor` did not come from this gateway"))?
            .into();
    }
    let mut call = request::read(envelope, request.endpoint, exchange)?;
    call.tokens = tokens_in_baggage(exchange.baggage.as_deref().unwrap_or(""));
    Ok(call)
}

/// Reads a POST without a method, which in the 2025 revisions answers a request from the server.
fn read_client_response(body: &Object, session: Option<&Handle>) -> Result<Call, Refusal> {
    let response = Members::checked(
        "a message without `method`",
        body,
        &["jsonrpc", "id", "result", "error"],
    )?;
    let id = envelope::check_id(response.get("id").ok_or_else(|| response.missing_error("id"))?)?;
    if response.object("result")?.is_some() == response.object("error")?.is_some() {
        return Err(Refusal::bad_request(
            "a message needs `method`, or one of `result` and `error`",
        ));
    }
    let mut call = Call::new(Operation::Discover, "answer");
    call.answers = response.object("result")?.cloned().unwrap_or_default();
    call.handles.push(session_scoped_handle(HandleKind::Question, session, &id));
    Ok(call)
}

/// Builds a handle from a JSON-RPC id and its session, since ids are unique only within a session.
fn session_scoped_handle(kind: HandleKind, session: Option<&Handle>, id: &Value) -> Handle {
    kind.with_id(&format!("{}\n{id}", session.map_or("", |session| &session.id)))
}

/// Whether a client may call tools once a request with this method has succeeded.
pub fn ends_handshake(method: &str) -> bool {
    matches!(method, "notifications/initialized" | "server/discover")
}
