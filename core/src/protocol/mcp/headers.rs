//! MCP's headers, which repeat parts of the body for intermediaries.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderName, StatusCode};
use serde_json::Value;

use crate::json;
use crate::protocol::Incoming;
use crate::protocol::envelope::Envelope;
use crate::refusal::Refusal;
use crate::text::quoted;

pub const SESSION: &str = "mcp-session-id";
pub const VERSION: &str = "mcp-protocol-version";
const PARAM: &str = "mcp-param-";
const HEADER_MISMATCH: i32 = -32020;

pub(super) fn is_protocol_header(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, SESSION | VERSION | "mcp-method" | "mcp-name" | "last-event-id")
        || name.starts_with(PARAM)
}

/// Refuses headers that differ from the body. The gateway decides on the body, but a proxy behind
/// it may route on the headers.
pub(super) fn check_against_body(
    request: &Incoming<'_>,
    envelope: &Envelope,
    version: Option<&Value>,
) -> Result<(), Refusal> {
    let check = |header: &str, in_body: Option<&str>| match request.header(header)? {
        Some(value) if decode_value(value).as_deref() != in_body => Err(mismatch(header)),
        _ => Ok(()),
    };
    check("mcp-method", Some(&envelope.method))?;
    let name = ["name", "uri", "taskId"].iter().find_map(|key| envelope.params.get(*key));
    check("mcp-name", name.and_then(Value::as_str))?;
    version.map_or(Ok(()), |version| check(VERSION, version.as_str()))?;

    let arguments = envelope.params.get("arguments").unwrap_or(&Value::Null);
    for header in
        request.headers.keys().map(HeaderName::as_str).filter(|name| name.starts_with(PARAM))
    {
        // Only the tool's schema says which argument a header mirrors, so it may be any of them.
        let text = request.header(header)?.and_then(decode_value);
        if !text.is_some_and(|text| contains_value(arguments, &text, text.parse().ok())) {
            return Err(mismatch(header));
        }
    }
    Ok(())
}

/// Whether `argument`, or a member nested in it, equals a header's value.
fn contains_value(argument: &Value, text: &str, number: Option<f64>) -> bool {
    match argument {
        Value::String(actual) => actual == text,
        Value::Number(actual) => {
            actual.to_string() == text || (json::is_exact(argument) && actual.as_f64() == number)
        }
        Value::Bool(flag) => text.parse() == Ok(*flag),
        Value::Object(members) => {
            members.values().any(|member| contains_value(member, text, number))
        }
        Value::Array(_) | Value::Null => false,
    }
}

pub fn mismatch(header: &str) -> Refusal {
    let refusal =
        Refusal::bad_request(format!("the header {} disagrees with the body", quoted(header)));
    Refusal { rpc_code: Some(HEADER_MISMATCH), ..refusal.with_status(StatusCode::BAD_REQUEST) }
}

/// Decodes a header value. One that is not plain ASCII is sent as `=?base64?...?=`.
pub fn decode_value(value: &str) -> Option<String> {
    match value.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok(),
        None => Some(value.to_owned()),
    }
}

pub fn encode_value(value: &str) -> String {
    if value.bytes().all(|byte| byte.is_ascii_graphic()) && !value.starts_with("=?") {
        value.to_owned()
    } else {
        format!("=?base64?{}?=", STANDARD.encode(value))
    }
}

/// The `Mcp-Param-` headers that a tool's `schema` asks for with these `arguments`.
pub fn mirror_arguments(schema: &Value, arguments: &Value) -> Vec<(HeaderName, String)> {
    let mut headers = Vec::new();
    for (name, schema) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        let header = schema.get("x-mcp-header").and_then(Value::as_str);
        match (header.and_then(|it| format!("{PARAM}{it}").parse().ok()), arguments.get(name)) {
            (_, None | Some(Value::Null | Value::Array(_))) => {}
            (_, Some(members @ Value::Object(_))) => {
                headers.extend(mirror_arguments(schema, members))
            }
            (header, Some(value)) => {
                headers.extend(header.map(|it| (it, encode_value(&json::to_text(value)))))
            }
        }
    }
    headers
}
