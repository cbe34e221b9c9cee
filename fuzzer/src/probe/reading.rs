//! Extracts a reply's content from its protocol's envelope, and detects a reply that reports an
//! error.

use reachgate_gateway::Protocol;
use serde_json::Value;
use tokio::time::Instant;

use super::request::Request;
use super::wire::Exchange;
use super::{Failure, counted, excerpt};
use crate::courier::{at, state_of};

pub(super) fn as_text(content: &Value) -> String {
    content.as_str().map_or_else(|| content.to_string(), str::to_owned)
}

/// Parses a string that holds JSON. Any other value is returned unchanged.
pub(super) fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

/// Returns the JSON of a reply, or of the last event of a stream.
fn message(exchange: &Exchange) -> Value {
    match &exchange.stream {
        Some(stream) => stream.events.last().map(|event| event.json.clone()).unwrap_or_default(),
        None => parsed(&exchange.text().into()),
    }
}

/// Returns the task, the message or the updates of an A2A reply.
fn updates(exchange: &Exchange) -> Vec<Value> {
    let whole = super::stream::Event {
        name: String::new(),
        data: String::new(),
        json: message(exchange),
        came: Instant::now(),
    };
    exchange
        .stream
        .as_ref()
        .map_or(std::slice::from_ref(&whole), |stream| &stream.events)
        .iter()
        .map(|event| event.update().clone())
        .collect()
}

/// Returns a reply's payload without its protocol's envelope.
pub(super) fn content(exchange: &Exchange, protocol: Option<Protocol>) -> Value {
    let (message, list) = (message(exchange), |value: &Value, pointer: &str| {
        at(value, pointer).as_array().cloned().unwrap_or_default()
    });
    let joined = |parts: &[Value], gap: &str| {
        parsed(
            &parts
                .iter()
                .filter_map(|part| part.get("text")?.as_str())
                .collect::<Vec<_>>()
                .join(gap)
                .into(),
        )
    };
    match (protocol, message.get("result")) {
        (Some(Protocol::A2a), _) => {
            let updates = updates(exchange);
            let holders = updates.iter().flat_map(|update| {
                [
                    list(update, "/artifacts"),
                    ["/artifact", "/status/message", ""]
                        .map(|pointer| at(update, pointer).clone())
                        .into(),
                ]
                .concat()
            });
            let parts: Vec<Value> = holders
                .flat_map(|holder| [list(&holder, "/parts"), list(&holder, "/content")].concat())
                .collect();
            parts
                .iter()
                .rev()
                .find_map(|part| part.get("data").cloned())
                .unwrap_or_else(|| joined(&parts, ""))
        }
        (Some(Protocol::Mcp), Some(result)) => match result
            .get("structuredContent")
            .filter(|content| !content.is_null())
        {
            // The Python SDK wraps a text like this.
            Some(Value::Object(wrapped))
                if wrapped.len() == 1 && wrapped.get("result").is_some_and(Value::is_string) =>
            {
                joined(&list(result, "/content"), "\n")
            }
            Some(content) => content.clone(),
            None if result.get("messages").is_some() => at(result, "/messages").clone(),
            None => joined(&[list(result, "/content"), list(result, "/contents")].concat(), "\n"),
        },
        (Some(Protocol::JsonRpc), Some(result)) => result.clone(),
        _ => exchange.stream.as_ref().map_or(message, |stream| parsed(&stream.prose().into())),
    }
}

/// Returns the failure that the reply itself shows: an unexpected status, an error, or an
/// unfinished stream.
pub(super) fn complaint(exchange: &Exchange, request: &Request) -> Option<Failure> {
    let (status, message, protocol) = (
        exchange.status?,
        message(exchange),
        request.capability().map(|capability| capability.protocol()),
    );
    let is_as_expected = match request.expect.statuses.as_slice() {
        [] => status.is_success(),
        statuses => statuses.contains(&status.as_u16()),
    };
    if is_as_expected && !status.is_success() {
        return None;
    }
    let said = at(&message, "/error/message")
        .as_str()
        .map_or_else(|| excerpt(&exchange.text()), str::to_owned);
    if let Some(code) = exchange.header("reach-error") {
        let phase = match code {
            "TIMEOUT" => "tool",
            "NETWORK_ERROR" => "reply",
            _ => "gateway",
        };
        let cause =
            said.split(". ").next().unwrap_or("").trim_start_matches(code).trim_start_matches(": ");
        return Some(Failure::new(phase, format!("the gateway answered {code}: {cause}")));
    }
    if !is_as_expected {
        let wanted =
            request.expect.statuses.iter().map(u16::to_string).collect::<Vec<_>>().join(" or ");
        let more = exchange
            .header("location")
            .map_or(excerpt(&said), |place| format!("it redirects to {}", excerpt(place)));
        let parts = [format!("HTTP {status}"), format!(", not {wanted}"), format!(": {more}")];
        let shown = parts
            .iter()
            .zip([true, !wanted.is_empty(), !more.is_empty()])
            .filter(|(_, is_shown)| *is_shown);
        return Some(Failure::new(
            "status",
            shown.map(|(part, _)| part.as_str()).collect::<String>(),
        ));
    }
    if let Some(stream) = &exchange.stream {
        if let Some(error) = stream.error() {
            return Some(Failure::new(
                "reply",
                format!(
                    "the stream ended in an error after {}: {}",
                    counted(stream.events.len() - 1, "event"),
                    excerpt(&error)
                ),
            ));
        }
        if !stream.is_complete && request.expect.stream != Some(false) {
            return Some(Failure::new(
                "reply",
                format!(
                    "the stream was cut: it ended without a final event, after {}",
                    stream.so_far()
                ),
            ));
        }
    }
    let told = || excerpt(&as_text(&content(exchange, protocol)));
    let state =
        updates(exchange).iter().rev().find_map(state_of).filter(|state| state != "completed");
    let trouble = match protocol? {
        Protocol::Http => None,
        _ if !at(&message, "/error").is_null() => {
            Some(format!("it answered with an error: {}", excerpt(&said)))
        }
        _ if at(&message, "/result/isError") == true
            || at(&message, "/result/success") == false =>
        {
            Some(format!("it reports a failure: {}", told()))
        }
        Protocol::A2a => state.map(|state| format!("the task ended as `{state}`: {}", told())),
        _ => message.get("result").is_none().then(|| format!("its reply is not JSON-RPC: {said}")),
    };
    trouble.map(|message| Failure::new("status", message))
}
