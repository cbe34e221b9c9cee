//! MCP over streamable HTTP: the 2025 revisions with their sessions, and 2026-07-28 without.

mod headers;
mod reply;

use http::Method as Verb;
use serde_json::Value;

use super::envelope::Envelope;
use super::members::Members;
use super::{Decoded, Incoming};
use crate::call::{Ask, Call, HandleKind};
use crate::json::Object;
use crate::refusal::Refusal;
use crate::text::quoted;

const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    let session = request.header(headers::SESSION)?.map(|id| HandleKind::Session.with_id(id));
    let mut replies = reply::Replies { session: session.clone(), ..Default::default() };
    let mut call = match *request.verb {
        _ if !request.is_for_root() => return Err(request.no_such_route()),
        Verb::POST => {
            let envelope = Envelope::read_versioned(request.json_body()?)?;
            let version = envelope.params.get("_meta").and_then(|meta| meta.get(VERSION_KEY));
            headers::check_against_body(request, &envelope, version)?;
            replies.id = envelope.id.clone();
            replies.is_stateless = version.is_some();
            read_message(envelope)?
        }
        Verb::GET | Verb::DELETE => {
            request.refuse_body()?;
            replies.ends_session = request.verb == Verb::DELETE;
            Call::new(Ask::Discover, if replies.ends_session { "end session" } else { "listen" })
        }
        _ => return Err(request.no_such_route()),
    };
    call.handles.extend(session);
    Ok(Decoded { call, outbound: request.relayed(headers::is_own), exchange: Box::new(replies) })
}

fn read_message(mut envelope: Envelope) -> Result<Call, Refusal> {
    let method = envelope.method.as_str();
    match method {
        "notifications/initialized" | "notifications/cancelled" => {}
        "initialize" | "server/discover" | "ping" | "tools/list" => drop(envelope.need_id()?),
        "tools/call" => {
            envelope.need_id()?;
            return read_tool_call(&mut envelope.params);
        }
        _ => {
            let cause =
                format!("{} is not an MCP method that the gateway forwards", quoted(method));
            return Err(Refusal::not_allowed(cause));
        }
    }
    Ok(Call::new(Ask::Discover, method))
}

fn read_tool_call(params: &mut Object) -> Result<Call, Refusal> {
    let members = Members::of("`params`", params, &["name", "arguments", "_meta"])?;
    members.object("_meta")?;
    members.object("arguments")?;
    let name = members.need_text("name")?.to_owned();
    let arguments = match params.swap_remove("arguments") {
        Some(Value::Object(arguments)) => arguments,
        _ => Object::new(),
    };
    Ok(Call::invoke(&name, arguments))
}
