//! The `mcp` protocol over streamable HTTP: the 2025 revisions, which have sessions, and the
//! stateless 2026-07-28 revision.

mod capabilities;
mod content;
mod headers;
mod lists;
mod reply;
mod request;
pub(super) mod resource;
pub(super) mod stdio;
mod stub;

use std::sync::Arc;

use http::Method as Verb;
use serde_json::Value;

use self::reply::Replies;
pub(crate) use self::reply::kinds_for;
use super::envelope::{self, Envelope};
use super::members::Members;
use super::{Decoded, Incoming, Outbound, splice};
use crate::call::{Ask, Call, Handle, HandleKind};
use crate::chain::carrier::tokens_in_baggage;
use crate::json::{self, Object};
use crate::refusal::Refusal;

const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    let mut outbound = request.relayed(headers::is_own);
    let session = request.header(headers::SESSION)?.map(|id| HandleKind::Session.with_id(id));
    let mut replies = Replies::new(session.clone(), &outbound, request.endpoint.calls_onward);
    let mut call = match *request.verb {
        _ if !request.is_for_root() => return Err(request.no_such_route()),
        Verb::POST => match request.usual_envelope() {
            Some(envelope) => read_message(request, envelope, &mut replies, &mut outbound)?,
            None => match request.json_body()? {
                body if body.contains_key("method") => {
                    read_message(request, Envelope::read(body)?, &mut replies, &mut outbound)?
                }
                body => read_answer(&body, session.as_ref())?,
            },
        },
        Verb::GET | Verb::DELETE => {
            request.refuse_body()?;
            check_resumption(request)?;
            replies.ends_session = request.verb == Verb::DELETE;
            Call::new(Ask::Discover, if replies.ends_session { "end session" } else { "listen" })
        }
        _ => return Err(request.no_such_route()),
    };
    call.handles.extend(session);
    Ok(Decoded { call, outbound, exchange: Arc::new(replies) })
}

/// Refuses to resume a stream if the server has a `reply_when`. A resumed stream replays results
/// apart from their calls, so the condition could not be checked.
fn check_resumption(request: &Incoming<'_>) -> Result<(), Refusal> {
    let guards_replies = request.endpoint.capabilities.iter().any(|c| c.reply_when.is_some());
    if guards_replies && request.headers.contains_key("last-event-id") {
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
    replies: &mut Replies,
    outbound: &mut Outbound,
) -> Result<Call, Refusal> {
    let mut envelope = envelope.versioned()?;
    if let Some(layout) = request::layout_without_extras(&envelope) {
        let normalized = request.with_params_in(layout)?;
        (envelope, outbound.body) = (normalized.envelope()?, normalized.body);
    }
    let meta = |key| json::member(&envelope.params, "_meta").and_then(|meta| meta.get(key));
    headers::check_against_body(request, &envelope, meta(VERSION_KEY))?;
    replies.id.clone_from(&envelope.id);
    replies.is_stateless = meta(VERSION_KEY).is_some();
    replies.baggage = meta("baggage").and_then(Value::as_str).map(str::to_owned);
    if !request.is_observing
        && let Some(body) =
            capabilities::without_refused(&outbound.body, &envelope, &request.endpoint.asks)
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
    let mut call = request::read(envelope, request.endpoint, replies)?;
    call.tokens = tokens_in_baggage(replies.baggage.as_deref().unwrap_or(""));
    Ok(call)
}

/// Reads a POST without a method, which in the 2025 revisions answers a request from the server.
fn read_answer(body: &Object, session: Option<&Handle>) -> Result<Call, Refusal> {
    let answer =
        Members::of("a message without `method`", body, &["jsonrpc", "id", "result", "error"])?;
    let id = envelope::check_id(answer.get("id").ok_or_else(|| answer.missing("id"))?)?;
    if answer.object("result")?.is_some() == answer.object("error")?.is_some() {
        return Err(Refusal::bad_request(
            "a message needs `method`, or one of `result` and `error`",
        ));
    }
    let mut call = Call::new(Ask::Discover, "answer");
    call.answers = answer.object("result")?.cloned().unwrap_or_default();
    call.handles.push(in_session(HandleKind::Question, session, &id));
    Ok(call)
}

/// Builds a handle from a JSON-RPC id and its session, since ids are unique only within a session.
fn in_session(kind: HandleKind, session: Option<&Handle>, id: &Value) -> Handle {
    kind.with_id(&format!("{}\n{id}", session.map_or("", |session| &session.id)))
}
