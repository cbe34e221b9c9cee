//! A2A 1.0 over JSON-RPC.

mod card;
mod message;
mod reply;

use http::{HeaderName, Method as Verb};

use super::envelope::Envelope;
use super::members::Members;
use super::{Decoded, Incoming};
use crate::call::{Ask, Call, HandleKind};
use crate::json::Object;
use crate::refusal::Refusal;
use crate::text::quoted;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operation {
    Send,
    Stream,
    GetTask,
    CancelTask,
    Subscribe,
}

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if request.verb == Verb::GET && request.path == card::PATH && request.query.is_none() {
        return card::decode(request);
    }
    if request.verb != Verb::POST || !request.is_for_root() {
        return Err(request.no_such_route());
    }
    let envelope = Envelope::read_versioned(request.json_body()?)?;
    envelope.need_id()?;
    let operation = match envelope.method.as_str() {
        "SendMessage" => Operation::Send,
        "SendStreamingMessage" => Operation::Stream,
        "GetTask" => Operation::GetTask,
        "CancelTask" => Operation::CancelTask,
        "SubscribeToTask" => Operation::Subscribe,
        other => {
            let cause = format!("{} is not an A2A method that the gateway forwards", quoted(other));
            return Err(Refusal::not_allowed(cause));
        }
    };
    if request.header("a2a-version")?.is_some_and(|version| !version.starts_with("1.")) {
        return Err(Refusal::bad_request(
            "`A2A-Version` disagrees with the method, which is of 1.0",
        ));
    }
    let call = match operation {
        Operation::Send | Operation::Stream => message::read_send(&envelope.params)?,
        _ => follow_up(&envelope.params)?,
    };
    Ok(Decoded {
        call: Call { label: envelope.method, ..call },
        outbound: request.relayed(is_own_header),
        exchange: Box::new(reply::Replies { operation }),
    })
}

fn follow_up(params: &Object) -> Result<Call, Refusal> {
    let params = Members::of("`params`", params, &["id", "tenant", "historyLength", "metadata"])?;
    refuse_tenant(params)?;
    params.count("historyLength")?;
    params.object("metadata")?;
    let id = params.need_text("id")?;
    let mut call = Call::new(Ask::FollowUp, "");
    call.handles.push(HandleKind::Task.with_id(id));
    call.args.insert("id".to_owned(), id.into());
    Ok(call)
}

/// A tenant can select another agent behind the same address, which no grant names.
fn refuse_tenant(params: Members<'_>) -> Result<(), Refusal> {
    match params.id("tenant")? {
        None => Ok(()),
        Some(_) => Err(Refusal::not_allowed("a request may not name a tenant")),
    }
}

fn is_own_header(name: &HeaderName) -> bool {
    matches!(name.as_str(), "a2a-version" | "a2a-extensions")
}
