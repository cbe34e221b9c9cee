//! Formats the gateway's own replies (refusals and stubs) as the caller's protocol expects.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};

use super::envelope::PERMISSION_DENIED;
use super::rpc_code::{INTERNAL_ERROR, INVALID_REQUEST};
use super::sse::Event;
use super::{EnvelopeScanner, Exchange, JSON, a2a};
use crate::catalog::Protocol;
use crate::chain::headers::REACH_APPROVAL;
use crate::id::CallId;
use crate::json::Object;
use crate::refusal::{Code, Refusal};

/// How to format a refusal or a stub for one request.
#[derive(Clone)]
pub struct ErrorFormat {
    style: BodyStyle,
    /// The request id that a JSON-RPC client expects in the response. It is null for the bare form.
    id: Option<Value>,
    /// The client expects a result as an event stream.
    streams_results: bool,
    /// The client expects even an error as an event stream.
    streams_errors: bool,
    /// Set once the request has been decoded.
    exchange: Option<Arc<dyn Exchange>>,
}

/// The shape of the response body.
#[derive(Clone, Copy, PartialEq)]
enum BodyStyle {
    Plain,
    Rpc,
    A2aRpc,
    A2aRest,
}

impl ErrorFormat {
    /// The format for a request that names no agent.
    pub const PLAIN: Self = Self {
        style: BodyStyle::Plain,
        id: None,
        streams_results: false,
        streams_errors: false,
        exchange: None,
    };

    /// Chooses the format for a request. `path` is the part after `/{agent}`.
    pub fn for_request(
        protocol: Protocol,
        path: &str,
        scanner: impl FnOnce() -> EnvelopeScanner,
    ) -> Self {
        let scanner =
            if protocol == Protocol::Http { EnvelopeScanner::default() } else { scanner() };
        let method = scanner.method.as_deref();
        let style = match protocol {
            Protocol::Http | Protocol::Hosted => BodyStyle::Plain,
            Protocol::Mcp | Protocol::JsonRpc => BodyStyle::Rpc,
            Protocol::A2a if method.is_some() || matches!(path, "" | "/") => BodyStyle::A2aRpc,
            Protocol::A2a => BodyStyle::A2aRest,
        };
        let id = match protocol {
            Protocol::JsonRpc if method.is_some() => Some(scanner.id.unwrap_or_default()),
            // A message without a method answers the server, so its id is not the client's.
            Protocol::Mcp if method.is_none() => None,
            _ if matches!(style, BodyStyle::Rpc | BodyStyle::A2aRpc) => scanner.id,
            _ => None,
        };
        let is_a2a = protocol == Protocol::A2a;
        let streams_results = is_a2a && a2a::is_stream(method.unwrap_or(path));
        Self {
            style,
            id,
            streams_results,
            streams_errors: is_a2a && method.is_some_and(a2a::is_legacy_stream),
            exchange: None,
        }
    }

    pub fn set_exchange(&mut self, exchange: &Arc<dyn Exchange>) {
        self.exchange = Some(Arc::clone(exchange));
    }

    /// Builds the HTTP response for a refusal.
    pub fn refusal_response(&self, refusal: &Refusal, call: CallId) -> Response<Bytes> {
        // JSON-RPC clients lose the reason, or their whole connection, on any other status.
        let default_status = if self.id.is_some() { StatusCode::OK } else { self.status(refusal) };
        let status = refusal.status.unwrap_or(default_status);
        let mut response = build_response(
            &self.error_body(refusal, call),
            self.streams_errors && status.is_success(),
        );
        *response.status_mut() = status;
        if !status.is_success() {
            // Some clients show nothing of an error but its status line.
            let sanitize = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
            let phrase: String = format!("{}: {}", refusal.code, refusal.cause)
                .chars()
                .take(200)
                .map(sanitize)
                .collect();
            response.extensions_mut().insert(StatusText(phrase));
        }
        let headers = response.headers_mut();
        headers.insert("reach-error", HeaderValue::from_static(refusal.code.as_str()));
        if let Some(seconds) = refusal.retry_after_seconds() {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        let approval = refusal.approval.and_then(|id| HeaderValue::try_from(id.to_string()).ok());
        if let Some(id) = approval {
            headers.insert(REACH_APPROVAL, id);
        }
        if refusal.code == Code::Unauthenticated {
            headers
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"reachgate\""));
        }
        response
    }

    /// Builds the error event that ends a stream which the gateway cuts short.
    pub fn error_event(&self, refusal: &Refusal, call: CallId) -> Bytes {
        let data = self.error_body(refusal, call).to_string().into_bytes();
        if self.style == BodyStyle::A2aRest { Event::error(data) } else { Event::with_data(data) }
            .encode()
    }

    /// Builds a successful response that carries `result`.
    pub fn success_response(&self, result: Value) -> Response<Bytes> {
        let body = match self.style {
            BodyStyle::Plain | BodyStyle::A2aRest => result,
            BodyStyle::Rpc | BodyStyle::A2aRpc => {
                json!({"jsonrpc": "2.0", "id": self.id, "result": result})
            }
        };
        build_response(&body, self.streams_results)
    }

    fn a2a_error(&self, refusal: &Refusal) -> Option<a2a::SpecError> {
        let is_a2a = matches!(self.style, BodyStyle::A2aRpc | BodyStyle::A2aRest);
        if is_a2a { a2a::SpecError::from_standard(refusal.standard?) } else { None }
    }

    fn status(&self, refusal: &Refusal) -> StatusCode {
        self.a2a_error(refusal).map_or(refusal.code.status(), |error| error.status)
    }

    fn error_body(&self, refusal: &Refusal, call: CallId) -> Value {
        let (code, message) = (refusal.code, refusal.message(call));
        let mut details = Object::new();
        details.insert("code".to_owned(), code.as_str().into());
        details.insert("retryable".to_owned(), refusal.retryable.into());
        details.insert("call".to_owned(), call.to_string().into());
        if let Some(rule) = refusal.rule.as_deref() {
            details.insert("rule".to_owned(), rule.into());
        }
        if let Some(id) = refusal.approval {
            details.insert("approval".to_owned(), id.to_string().into());
        }
        if let Some(seconds) = refusal.retry_after_seconds() {
            details.insert("retry_after".to_owned(), seconds.into());
        }
        details.extend(
            refusal
                .rpc_data
                .as_ref()
                .and_then(|data| data.as_object().cloned())
                .unwrap_or_default(),
        );
        let a2a_error = self.a2a_error(refusal);
        let error_infos = |details| -> Value {
            let spec_info = a2a_error.and_then(a2a::SpecError::error_info);
            spec_info.into_iter().chain([error_info(code, details)]).collect()
        };
        let explicit_code = refusal.rpc_code.or(a2a_error.map(|error| error.rpc_code));
        let rpc_code = explicit_code.unwrap_or(rpc_code(code));
        if rpc_code == PERMISSION_DENIED
            && let Some(exchange) = &self.exchange
            && let Some(result) = exchange.refusal_as_result(&message, &details)
        {
            return json!({"jsonrpc": "2.0", "id": self.id, "result": result});
        }
        let data = match self.style {
            BodyStyle::Plain => {
                details.insert("message".to_owned(), message.into());
                return json!({"error": details});
            }
            BodyStyle::A2aRest => {
                return json!({"error": {
                    "code": refusal.status.unwrap_or(self.status(refusal)).as_u16(),
                    "status": a2a_error.map_or(status_name(code), |error| error.status_name),
                    "message": message,
                    "details": error_infos(details),
                }});
            }
            BodyStyle::A2aRpc => error_infos(details),
            BodyStyle::Rpc => details.into(),
        };
        let error = json!({"code": rpc_code, "message": message, "data": data});
        json!({"jsonrpc": "2.0", "id": self.id, "error": error})
    }
}

/// The name of `code` in `google.rpc.Status`.
fn status_name(code: Code) -> &'static str {
    match code {
        Code::Unauthenticated => "UNAUTHENTICATED",
        Code::NotAllowed | Code::BadChain | Code::ApprovalRequired | Code::UntrustedValue => {
            "PERMISSION_DENIED"
        }
        Code::InvalidParam | Code::BadRequest | Code::TooLarge => "INVALID_ARGUMENT",
        Code::RateLimited => "RESOURCE_EXHAUSTED",
        Code::BusinessConflict | Code::StaleState => "ABORTED",
        Code::CircuitOpen | Code::OutcomeUnknown => "FAILED_PRECONDITION",
        Code::Timeout => "DEADLINE_EXCEEDED",
        Code::NetworkError | Code::Unavailable => "UNAVAILABLE",
    }
}

/// The JSON-RPC error code for `code`. The two outside JSON-RPC's reserved range are the ones that
/// the Go A2A SDK knows.
fn rpc_code(code: Code) -> i32 {
    match code {
        Code::Unauthenticated => -31401,
        Code::NotAllowed
        | Code::BadChain
        | Code::InvalidParam
        | Code::RateLimited
        | Code::BusinessConflict
        | Code::StaleState
        | Code::CircuitOpen
        | Code::OutcomeUnknown
        | Code::UntrustedValue
        | Code::ApprovalRequired => PERMISSION_DENIED,
        Code::BadRequest | Code::TooLarge => INVALID_REQUEST,
        Code::Timeout | Code::NetworkError | Code::Unavailable => INTERNAL_ERROR,
    }
}

/// A2A carries details as a `google.rpc.ErrorInfo`, whose values are all text.
fn error_info(code: Code, details: Object) -> Value {
    let as_text = |(key, value): (String, Value)| match value {
        Value::String(_) => (key, value),
        other => (key, other.to_string().into()),
    };
    json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": code.as_str(),
        "domain": "reachgate",
        "metadata": details.into_iter().map(as_text).collect::<Object>(),
    })
}

fn build_response(body: &Value, as_event: bool) -> Response<Bytes> {
    let json = body.to_string().into_bytes();
    let (bytes, content_type) = if as_event {
        (Event::with_data(json).encode(), "text/event-stream")
    } else {
        (json.into(), JSON)
    };
    let mut response = Response::new(bytes);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// An extension of a response: the text for its HTTP/1 status line, in visible ASCII.
#[derive(Clone)]
pub struct StatusText(pub String);
