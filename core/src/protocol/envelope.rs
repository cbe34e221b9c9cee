//! The JSON-RPC envelope that `jsonrpc`, A2A and MCP share.

use serde_json::Value;

use super::members::Members;
use super::rpc_code::{INTERNAL_ERROR, INVALID_PARAMS};
use super::{CallStatus, Signal, UpstreamFault};
use crate::json::Object;
use crate::refusal::{Code, Refusal};

/// An id is repeated in every reply, so its length is limited. A UUID needs 36 bytes.
pub(super) const MAX_ID_LEN: usize = 256;

const KEYS: &[&str] = &["jsonrpc", "id", "method", "params"];

pub(super) const PERMISSION_DENIED: i32 = -31403;

/// A JSON-RPC request.
#[derive(Debug, PartialEq)]
pub struct Envelope {
    /// False for the bare form, which has no `jsonrpc` key.
    pub(super) versioned: bool,
    pub(super) id: Option<Value>,
    pub(super) method: String,
    pub(super) params: Object,
}

impl Envelope {
    /// Reads a request from a parsed body, and refuses unknown keys.
    pub fn read(mut body: Object) -> Result<Self, Refusal> {
        let members = Members::checked("the request", &body, KEYS)?;
        let versioned = match members.text("jsonrpc")? {
            None => false,
            Some("2.0") => true,
            Some(_) => return Err(Refusal::bad_request("`jsonrpc` must be \"2.0\"")),
        };
        let id = members.get("id").map(check_id).transpose()?;
        let method = members.require_text("method")?.to_owned();
        let params = match body.swap_remove("params") {
            Some(Value::Object(params)) => params,
            None | Some(Value::Null) => Object::new(),
            Some(Value::Array(items)) if items.is_empty() => Object::new(),
            Some(_) => {
                return Err(Refusal::bad_request("`params` must be an object of named values"));
            }
        };
        Ok(Self { versioned, id, method, params })
    }

    /// Like [`Envelope::read`], but drops unknown keys. Also returns whether there were any.
    pub(super) fn read_ignoring_unknown(mut body: Object) -> Result<(Self, bool), Refusal> {
        let count = body.len();
        body.retain(|key, _| KEYS.contains(&key.as_str()));
        let has_unknown_keys = body.len() < count;
        Ok((Self::read(body)?, has_unknown_keys))
    }

    /// Refuses the bare form, for protocols that do not have one.
    pub(super) fn require_version(self) -> Result<Self, Refusal> {
        if self.versioned {
            Ok(self)
        } else {
            Err(Refusal::bad_request("the request lacks `\"jsonrpc\": \"2.0\"`"))
        }
    }

    /// Refuses a call without an id. Only some servers run such a call, and none reports its
    /// outcome.
    pub(super) fn require_id(&self) -> Result<&Value, Refusal> {
        self.id.as_ref().ok_or_else(|| Refusal::bad_request("a call needs an `id`"))
    }
}

pub(super) fn check_id(id: &Value) -> Result<Value, Refusal> {
    match id {
        Value::String(text) if text.len() <= MAX_ID_LEN => Ok(id.clone()),
        Value::Number(number) if !number.is_f64() => Ok(id.clone()),
        _ => Err(Refusal::bad_request(format!(
            "`id` must be an integer of up to 64 bits, or text of up to {MAX_ID_LEN} bytes"
        ))),
    }
}

/// Returns the signal that ends the call, if `message` is an error response.
pub(super) fn error_signal(message: &Value) -> Option<Signal> {
    let error = message.get("error").filter(|error| !error.is_null())?;
    let status = match error.get("code").and_then(Value::as_i64) {
        Some(code) => CallStatus::failed(format!("error {code}"), fault_for_code(code)),
        None => CallStatus::failed("error", UpstreamFault::Ambiguous),
    };
    Some(Signal::Finished(status.with_error_text(error.get("message").or(Some(error)))))
}

fn fault_for_code(code: i64) -> UpstreamFault {
    match i32::try_from(code) {
        Ok(INVALID_PARAMS | PERMISSION_DENIED) => UpstreamFault::Declined,
        Ok(INTERNAL_ERROR) => UpstreamFault::Unhealthy,
        _ => UpstreamFault::Ambiguous,
    }
}

/// The refusal for an upstream reply that is not the expected kind of message.
pub(super) fn unexpected_reply(what: &str) -> Refusal {
    Refusal::new(Code::NetworkError, format!("the upstream's reply is not {what}"))
}
