//! MCP's headers, which repeat parts of the body for intermediaries.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderName;
use serde_json::Value;

use crate::protocol::Incoming;
use crate::protocol::envelope::Envelope;
use crate::refusal::Refusal;

pub(super) const SESSION: &str = "mcp-session-id";

pub(super) fn is_own(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, SESSION | "mcp-protocol-version" | "mcp-method" | "mcp-name" | "last-event-id")
        || name.starts_with("mcp-param-")
}

/// The gateway decides on the body. Something behind it may route on the headers.
pub(super) fn check_against_body(
    request: &Incoming<'_>,
    envelope: &Envelope,
    version: Option<&Value>,
) -> Result<(), Refusal> {
    let check = |header: &str, in_body: Option<&str>| match request.header(header)? {
        Some(value) if unwrap(value).as_deref() != in_body => {
            Err(Refusal::bad_request(format!("the header `{header}` disagrees with the body")))
        }
        _ => Ok(()),
    };
    check("mcp-method", Some(&envelope.method))?;
    check("mcp-name", envelope.params.get("name").and_then(Value::as_str))?;
    version.map_or(Ok(()), |version| check("mcp-protocol-version", version.as_str()))
}

/// A value that is not plain ASCII travels as `=?base64?...?=`.
fn unwrap(value: &str) -> Option<String> {
    match value.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok(),
        None => Some(value.to_owned()),
    }
}
