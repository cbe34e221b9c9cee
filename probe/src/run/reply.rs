//! Extracts a reply's content from its protocol's envelope, and detects a reply that reports an
//! error.

use reachgate_client::a2a::task_state;
use reachgate_core::catalog::Protocol;
use reachgate_core::json::{to_text, value_at};
use reachgate_core::text::pluralize;
use serde_json::Value;
use tokio::time::Instant;

use crate::failure::{Failure, excerpt};
use crate::file::request::Request;
use crate::http_client::Exchange;

/// Parses a string that holds JSON. Any other value is returned unchanged.
pub(super) fn parse_if_json(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

/// Returns the JSON of a reply, or of the last event of a stream.
fn last_message(exchange: &Exchange) -> Value {
    match &exchange.stream {
        Some(stream) => stream.events.last().map(|event| event.json.clone()).unwrap_or_default(),
        None => parse_if_json(&exchange.text().into()),
    }
}

/// Returns the task, the message or the updates of an A2A reply.
fn a2a_updates(exchange: &Exchange) -> Vec<Value> {
    let single_event = crate::stream::Event {
        name: String::new(),
        data: String::new(),
        json: last_message(exchange),
        received_at: Instant::now(),
    };
    exchange
        .stream
        .as_ref()
        .map_or(std::slice::from_ref(&single_event), |stream| &stream.events)
        .iter()
        .map(|event| event.a2a_payload().clone())
        .collect()
}

/// Returns a reply's payload without its protocol's envelope.
pub(super) fn extract_content(exchange: &Exchange, protocol: Option<Protocol>) -> Value {
    let (message, list) = (last_message(exchange), |value: &Value, pointer: &str| {
        value_at(value, pointer).as_array().cloned().unwrap_or_default()
    });
    let join_texts = |parts: &[Value], separator: &str| {
        parse_if_json(
            &parts
                .iter()
                .filter_map(|part| part.get("text")?.as_str())
                .collect::<Vec<_>>()
                .join(separator)
                .into(),
        )
    };
    match (protocol, message.get("result")) {
        (Some(Protocol::A2a), _) => {
            let updates = a2a_updates(exchange);
            let containers = updates.iter().flat_map(|update| {
                [
                    list(update, "/artifacts"),
                    ["/artifact", "/status/message", ""]
                        .map(|pointer| value_at(update, pointer).clone())
                        .into(),
                ]
                .concat()
            });
            let parts: Vec<Value> = containers
                .flat_map(|container| {
                    [list(&container, "/parts"), list(&container, "/content")].concat()
                })
                .collect();
            parts
                .iter()
                .rev()
                .find_map(|part| part.get("data").cloned())
                .unwrap_or_else(|| join_texts(&parts, ""))
        }
        (Some(Protocol::Mcp), Some(result)) => match result
            .get("structuredContent")
            .filter(|content| !content.is_null())
        {
            // The Python SDK wraps a text like this.
            Some(Value::Object(wrapped))
                if wrapped.len() == 1 && wrapped.get("result").is_some_and(Value::is_string) =>
            {
                join_texts(&list(result, "/content"), "\n")
            }
            Some(content) => content.clone(),
            None if result.get("messages").is_some() => value_at(result, "/messages").clone(),
            None => {
                join_texts(&[list(result, "/content"), list(result, "/contents")].concat(), "\n")
            }
        },
        (Some(Protocol::JsonRpc), Some(result)) => result.clone(),
        _ => exchange
            .stream
            .as_ref()
            .map_or(message, |stream| parse_if_json(&stream.joined_text().into())),
    }
}

/// Returns the failure that the reply itself shows: an unexpected status, an error, or an
/// unfinished stream.
pub(super) fn find_failure(exchange: &Exchange, request: &Request) -> Option<Failure> {
    let (status, message, protocol) = (
        exchange.status?,
        last_message(exchange),
        request.capability().map(|capability| capability.protocol()),
    );
    let is_as_expected = match request.expect.statuses.as_slice() {
        [] => status.is_success(),
        statuses => statuses.contains(&status.as_u16()),
    };
    if is_as_expected && !status.is_success() {
        return None;
    }
    let error_message = value_at(&message, "/error/message")
        .as_str()
        .map_or_else(|| excerpt(&exchange.text()), str::to_owned);
    if let Some(code) = exchange.header("reach-error") {
        let phase = match code {
            "TIMEOUT" => "tool",
            "NETWORK_ERROR" => "reply",
            _ => "gateway",
        };
        let cause = error_message
            .split(". ")
            .next()
            .unwrap_or("")
            .trim_start_matches(code)
            .trim_start_matches(": ");
        return Some(Failure::new(phase, format!("the gateway answered {code}: {cause}")));
    }
    if !is_as_expected {
        let expected =
            request.expect.statuses.iter().map(u16::to_string).collect::<Vec<_>>().join(" or ");
        let detail = exchange.header("location").map_or(excerpt(&error_message), |location| {
            format!("it redirects to {}", excerpt(location))
        });
        let parts = [format!("HTTP {status}"), format!(", not {expected}"), format!(": {detail}")];
        let shown = parts
            .iter()
            .zip([true, !expected.is_empty(), !detail.is_empty()])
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
                    pluralize(stream.events.len() - 1, "event"),
                    excerpt(&error)
                ),
            ));
        }
        if !stream.is_complete && request.expect.stream != Some(false) {
            return Some(Failure::new(
                "reply",
                format!(
                    "the stream was cut: it ended without a final event, after {}",
                    stream.describe_progress()
                ),
            ));
        }
    }
    let content_excerpt = || excerpt(&to_text(&extract_content(exchange, protocol)));
    let state = a2a_updates(exchange)
        .iter()
        .rev()
        .find_map(task_state)
        .filter(|state| state != "completed");
    let reported_error = match protocol? {
        Protocol::Http => None,
        _ if !value_at(&message, "/error").is_null() => {
            Some(format!("it answered with an error: {}", excerpt(&error_message)))
        }
        _ if value_at(&message, "/result/isError") == true
            || value_at(&message, "/result/success") == false =>
        {
            Some(format!("it reports a failure: {}", content_excerpt()))
        }
        Protocol::A2a => {
            state.map(|state| format!("the task ended as `{state}`: {}", content_excerpt()))
        }
        _ => message
            .get("result")
            .is_none()
            .then(|| format!("its reply is not JSON-RPC: {error_message}")),
    };
    reported_error.map(|message| Failure::new("status", message))
}
