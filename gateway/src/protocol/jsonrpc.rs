//! `jsonrpc`: JSON-RPC 2.0 over POST, and the bare `{"method", "params"}` form.

use http::Method as Verb;
use serde_json::{Value, json};

use super::envelope::{self, Envelope};
use super::{Decoded, Exchange, Fault, Incoming, Reading, Signal, Standing, View};
use crate::call::Call;
use crate::refusal::Refusal;

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if request.verb != Verb::POST || !request.is_for_root() {
        return Err(request.no_such_route());
    }
    let envelope = Envelope::read(request.json_body()?)?;
    if envelope.versioned {
        envelope.need_id()?;
    }
    Ok(Decoded {
        call: Call::invoke(&envelope.method, envelope.params),
        outbound: request.relayed(|_| false),
        exchange: Box::new(JsonRpc),
    })
}

struct JsonRpc;

impl Exchange for JsonRpc {
    fn stub(&self, value: Option<&Value>) -> Value {
        value.cloned().unwrap_or_else(|| json!({"success": true}))
    }

    fn read(&self, message: &mut Value, _view: &dyn View) -> Result<Reading, Refusal> {
        if let Some(failure) = envelope::failure(message) {
            return Ok(failure.into());
        }
        // Progress, not an answer: a stream may hold several results.
        Ok(match message.get("result") {
            Some(result) if result.get("success") == Some(&Value::Bool(false)) => {
                Signal::Progress(Standing::failed("success: false", Fault::Unclear)).into()
            }
            None if message.get("method").is_some() => Reading::default(),
            _ => Signal::Progress(Standing::succeeded("ok")).into(),
        })
    }
}
