//! MCP's headers, which repeat parts of the body for intermediaries.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderName, StatusCode};
use serde_json::Value;

use crate::protocol::Incoming;
use crate::protocol::envelope::Envelope;
use crate::refusal::Refusal;
use crate::text::{folded, quoted};

pub(super) const SESSION: &str = "mcp-session-id";
pub(super) const VERSION: &str = "mcp-protocol-version";
const PARAM: &str = "mcp-param-";
const HEADER_MISMATCH: i32 = -32020;

pub(super) fn is_own(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, SESSION | VERSION | "mcp-method" | "mcp-name" | "last-event-id")
        || name.starts_with(PARAM)
}

/// The gateway decides on the body. Something behind it may route on the headers.
pub(super) fn check_against_body(
    request: &Incoming<'_>,
    envelope: &Envelope,
    version: Option<&Value>,
) -> Result<(), Refusal> {
    let check = |header: &str, in_body: Option<&str>| match request.header(header)? {
        Some(value) if unwrap(value).as_deref() != in_body => Err(mismatch(header)),
        _ => Ok(()),
    };
    check("mcp-method", Some(&envelope.method))?;
    let name = ["name", "uri", "taskId"].iter().find_map(|key| envelope.params.get(*key));
    check("mcp-name", name.and_then(Value::as_str))?;
    version.map_or(Ok(()), |version| check(VERSION, version.as_str()))?;

    let arguments = envelope.params.get("arguments").unwrap_or(&Value::Null);
    for header in request.headers.keys().map(HeaderName::as_str) {
        let Some(suffix) =
            header.strip_prefix(PARAM).map(|suffix| folded(&suffix.replace('-', "")))
        else {
            continue;
        };
        // Only the tool's schema says which argument a header mirrors. It is usually its namesake.
        let mut members = arguments.as_object().into_iter().flatten();
        let namesake =
            members.find(|(key, _)| key.len() <= 2 * header.len() && folded(key) == suffix);
        let value = request.header(header)?.and_then(unwrap);
        if !value.is_some_and(|value| {
            holds(namesake.map_or(arguments, |(_, argument)| argument), &value)
        }) {
            return Err(mismatch(header));
        }
    }
    Ok(())
}

fn holds(argument: &Value, text: &str) -> bool {
    match argument {
        Value::String(own) => own == text,
        Value::Number(number) => text.parse().ok() == number.as_f64(),
        Value::Bool(flag) => text.parse() == Ok(*flag),
        Value::Object(members) => members.values().any(|member| holds(member, text)),
        Value::Array(_) | Value::Null => false,
    }
}

fn mismatch(header: &str) -> Refusal {
    let refusal =
        Refusal::bad_request(format!("the header {} disagrees with the body", quoted(header)));
    Refusal { rpc_code: Some(HEADER_MISMATCH), ..refusal.with_status(StatusCode::BAD_REQUEST) }
}

/// A value that is not plain ASCII travels as `=?base64?...?=`.
fn unwrap(value: &str) -> Option<String> {
    match value.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok(),
        None => Some(value.to_owned()),
    }
}
