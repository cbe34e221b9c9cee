//! The `jsonrpc` protocol: JSON-RPC 2.0 over POST, and the bare `{"method", "params"}` form.

use std::sync::Arc;

use http::Method as Verb;
use serde_json::{Value, json};

use super::envelope;
use super::glance::{self, Glimpse};
use super::{Decoded, Exchange, Fault, Incoming, OutputSchemas, Reading, Signal, Standing, View};
use crate::call::Call;
use crate::refusal::Refusal;

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if request.verb != Verb::POST || !request.is_for_root() {
        return Err(request.no_such_route());
    }
    let envelope = request.envelope()?;
    if envelope.versioned {
        envelope.need_id()?;
    }
    Ok(Decoded {
        call: Call::invoke(&envelope.method, envelope.params),
        outbound: request.relayed(|_| false),
        exchange: Arc::new(JsonRpc),
    })
}

struct JsonRpc;

impl Exchange for JsonRpc {
    fn stub(&self, value: Option<&Value>, _: OutputSchemas<'_>) -> Value {
        value.cloned().unwrap_or_else(|| json!({"success": true}))
    }

    fn result(&self, message: &Value) -> Option<Value> {
        match message.get("result").filter(|result| !result.is_null()) {
            Some(result) => (!says_no(result)).then(|| result.clone()),
            None if message.get("method").is_some() || envelope::failure(message).is_some() => None,
            None => Some(Value::Null),
        }
    }

    fn glance(&self, json: &[u8]) -> Option<Signal> {
        glance::success(json, |key, value| (key, value) != ("success", Glimpse::Flag(false)))?;
        Some(Signal::Progress(Standing::succeeded("ok")))
    }

    fn read(&self, message: &mut Value, _view: &dyn View) -> Result<Reading, Refusal> {
        if let Some(failure) = envelope::failure(message) {
            return Ok(failure.into());
        }
        // Progress, not an answer: a stream may hold several results.
        Ok(match message.get("result") {
            Some(result) if says_no(result) => {
                let error = result.get("error").or(result.get("message"));
                let text = error.map(|error| error.get("message").unwrap_or(error));
                Signal::Progress(Standing::failed("success: false", Fault::Unclear).saying(text))
                    .into()
            }
            None if message.get("method").is_some() => Reading::default(),
            _ => Signal::Progress(Standing::succeeded("ok")).into(),
        })
    }
}

fn says_no(result: &Value) -> bool {
    result.get("success") == Some(&Value::Bool(false))
}
