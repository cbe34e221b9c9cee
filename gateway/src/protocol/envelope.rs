//! The JSON-RPC envelope that `jsonrpc`, A2A and MCP share.

use serde_json::Value;

use super::members::Members;
use super::{Fault, Signal, Standing};
use crate::json::{self, Object};
use crate::refusal::{Code, Refusal};

/// In bytes. An id is repeated in every reply, and a UUID needs 36.
pub(super) const LONGEST_ID: usize = 256;

pub(super) const PERMISSION_DENIED: i32 = -31403;

pub(super) struct Envelope {
    /// False for the bare form, which has no `jsonrpc` key.
    pub(super) versioned: bool,
    pub(super) id: Option<Value>,
    pub(super) method: String,
    pub(super) params: Object,
}

impl Envelope {
    pub(super) fn read(mut body: Object) -> Result<Self, Refusal> {
        let members = Members::of("the request", &body, &["jsonrpc", "id", "method", "params"])?;
        let versioned = match members.text("jsonrpc")? {
            None => false,
            Some("2.0") => true,
            Some(_) => return Err(Refusal::bad_request("`jsonrpc` must be \"2.0\"")),
        };
        let id = members.get("id").map(check_id).transpose()?;
        let method = members.need_text("method")?.to_owned();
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

    /// As [`Envelope::read`], for protocols that have no bare form.
    pub(super) fn read_versioned(body: Object) -> Result<Self, Refusal> {
        let envelope = Self::read(body)?;
        match envelope.versioned {
            true => Ok(envelope),
            false => Err(Refusal::bad_request("the request lacks `\"jsonrpc\": \"2.0\"`")),
        }
    }

    /// Some servers run a call that has no id and some do not, and none says how it went.
    pub(super) fn need_id(&self) -> Result<&Value, Refusal> {
        self.id.as_ref().ok_or_else(|| Refusal::bad_request("a call needs an `id`"))
    }
}

pub(super) fn check_id(id: &Value) -> Result<Value, Refusal> {
    match id {
        Value::String(text) if text.len() <= LONGEST_ID => Ok(id.clone()),
        Value::Number(number) if !number.is_f64() && json::is_exact(id) => Ok(id.clone()),
        _ => Err(Refusal::bad_request(format!(
            "`id` must be an integer up to 2^53, or text of up to {LONGEST_ID} bytes"
        ))),
    }
}

/// The end of the call, if `message` is an error response.
pub(super) fn failure(message: &Value) -> Option<Signal> {
    let error = message.get("error").filter(|error| !error.is_null())?;
    let standing = match error.get("code").and_then(Value::as_i64) {
        Some(code) => Standing::failed(format!("error {code}"), fault_of(code)),
        None => Standing::failed("error", Fault::Unclear),
    };
    Some(Signal::Answer(standing.saying(error.get("message").or(Some(error)))))
}

fn fault_of(code: i64) -> Fault {
    match code {
        // Invalid parameters.
        -32602 => Fault::Declined,
        code if code == i64::from(PERMISSION_DENIED) => Fault::Declined,
        // Internal error.
        -32603 => Fault::Broken,
        _ => Fault::Unclear,
    }
}

pub(super) fn unreadable(what: &str) -> Refusal {
    Refusal::new(Code::NetworkError, format!("the upstream's reply is not {what}"))
}
