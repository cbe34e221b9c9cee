//! The `jsonrpc` protocol: JSON-RPC 2.0 over POST, and the bare `{"method", "params"}` form.

use std::sync::Arc;

use http::Method as Verb;
use serde_json::{Value, json};

use super::content::ReplyContent;
use super::peek::{self, PeekedValue};
use super::{
    CallStatus, CallerView, Decoded, Exchange, Incoming, OutputSchemas, ReplyAnalysis, Signal,
    UpstreamFault, envelope,
};
use crate::call::Call;
use crate::refusal::Refusal;

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if request.verb != Verb::POST || !request.is_for_root() {
        return Err(request.no_such_route());
    }
    let envelope = request.envelope()?;
    if envelope.versioned {
        envelope.require_id()?;
    }
    Ok(Decoded {
        call: Call::invoke(&envelope.method, envelope.params),
        outbound: request.to_outbound(|_| false),
        exchange: Arc::new(JsonRpc),
    })
}

struct JsonRpc;

impl Exchange for JsonRpc {
    fn stub(&self, value: Option<&Value>, _: OutputSchemas<'_>) -> Value {
        value.cloned().unwrap_or_else(|| json!({"success": true}))
    }

    fn extract_result(&self, message: &Value) -> Option<Value> {
        match message.get("result").filter(|result| !result.is_null()) {
            Some(result) => (!reports_failure(result)).then(|| result.clone()),
            None if message.get("method").is_some()
                || envelope::error_signal(message).is_some() =>
            {
                None
            }
            None => Some(Value::Null),
        }
    }

    fn content<'a>(&self, message: &'a Value) -> Option<ReplyContent<'a>> {
        match message.get("error").filter(|_| envelope::error_signal(message).is_some()) {
            Some(error) => Some(ReplyContent::new([error], false)),
            None => message
                .get("result")
                .map(|result| ReplyContent::new([result], !reports_failure(result))),
        }
    }

    fn peek<'a>(&self, json: &'a [u8]) -> Option<(Signal, Option<&'a str>)> {
        let peek::Success { text, .. } = peek::plain_success(json, |key, value| {
            (key, value) != ("success", PeekedValue::Bool(false))
        })?;
        Some((
            Signal::Progress(CallStatus::succeeded("ok")),
            text.starts_with(['{', '[']).then_some(text),
        ))
    }

    fn read(&self, message: &mut Value, _view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal> {
        if let Some(failure) = envelope::error_signal(message) {
            return Ok(failure.into());
        }
        // Progress, not an answer: a stream may hold several results.
        Ok(match message.get("result") {
            Some(result) if reports_failure(result) => {
                let error = result.get("error").or(result.get("message"));
                let text = error.map(|error| error.get("message").unwrap_or(error));
                Signal::Progress(
                    CallStatus::failed("success: false", UpstreamFault::Ambiguous)
                        .with_error_text(text),
                )
                .into()
            }
            None if message.get("method").is_some() => ReplyAnalysis::default(),
            _ => Signal::Progress(CallStatus::succeeded("ok")).into(),
        })
    }
}

fn reports_failure(result: &Value) -> bool {
    result.get("success") == Some(&Value::Bool(false))
}
