//! The gateway's own replies, in the form that the caller's protocol expects.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};

use super::{JSON, Skim};
use crate::config::Protocol;
use crate::id::CallId;
use crate::refusal::{Code, Refusal};

#[derive(Clone)]
pub(crate) struct Form {
    protocol: Protocol,
    /// The id that a JSON-RPC client is waiting to hear. Null for the bare form.
    id: Option<Value>,
}

impl Form {
    /// For a request that names no agent.
    pub(crate) const PLAIN: Self = Self { protocol: Protocol::Http, id: None };

    pub(crate) fn of(protocol: Protocol, skim: Skim) -> Self {
        let is_bare = protocol == Protocol::JsonRpc && skim.method.is_some();
        Self { protocol, id: skim.id.or(is_bare.then_some(Value::Null)) }
    }

    pub(crate) fn refusal(&self, refusal: &Refusal, call: CallId) -> Response<Bytes> {
        // JSON-RPC clients lose the reason, or their whole connection, on any other status.
        let in_band = self.protocol != Protocol::Http && self.id.is_some();
        let usual = if in_band { StatusCode::OK } else { refusal.code.status() };
        let mut response = json_response(&self.error(refusal, call));
        *response.status_mut() = refusal.status.unwrap_or(usual);
        let headers = response.headers_mut();
        headers.insert("reach-error", HeaderValue::from_static(refusal.code.as_str()));
        if let Some(seconds) = refusal.retry_after_seconds() {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if refusal.code == Code::Unauthenticated {
            headers
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"reachgate\""));
        }
        response
    }

    /// A refusal's body, which can also end a stream as its last event.
    pub(crate) fn error(&self, refusal: &Refusal, call: CallId) -> Value {
        let message = refusal.message(call);
        let mut details = crate::json::Object::new();
        details.insert("code".to_owned(), refusal.code.as_str().into());
        details.insert("retryable".to_owned(), refusal.retryable.into());
        details.insert("call".to_owned(), call.to_string().into());
        details.extend(refusal.rule.as_deref().map(|rule| ("rule".to_owned(), rule.into())));
        details.extend(refusal.retry_after_seconds().map(|s| ("retry_after".to_owned(), s.into())));
        let data = match self.protocol {
            Protocol::Http => {
                details.insert("message".to_owned(), message.into());
                return json!({"error": details});
            }
            Protocol::A2a => json!([error_info(refusal.code, details)]),
            Protocol::Mcp | Protocol::JsonRpc => details.into(),
        };
        let error = json!({"code": rpc_code(refusal.code), "message": message, "data": data});
        json!({"jsonrpc": "2.0", "id": self.id, "error": error})
    }

    pub(crate) fn success(&self, result: Value) -> Response<Bytes> {
        json_response(&match self.protocol {
            Protocol::Http => result,
            _ => json!({"jsonrpc": "2.0", "id": self.id, "result": result}),
        })
    }
}

/// The two codes outside JSON-RPC's reserved range are the ones that the Go A2A SDK knows.
fn rpc_code(code: Code) -> i32 {
    match code {
        Code::Unauthenticated => -31401,
        Code::NotAllowed
        | Code::BadChain
        | Code::InvalidParam
        | Code::RateLimited
        | Code::BusinessConflict => -31403,
        Code::BadRequest | Code::TooLarge => -32600,
        Code::Timeout | Code::NetworkError | Code::Unavailable => -32603,
    }
}

/// A2A carries details as a `google.rpc.ErrorInfo`, whose values are all text.
fn error_info(code: Code, details: crate::json::Object) -> Value {
    let as_text = |(key, value): (String, Value)| match value {
        Value::String(_) => (key, value),
        other => (key, other.to_string().into()),
    };
    json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": code.as_str(),
        "domain": "reachgate",
        "metadata": details.into_iter().map(as_text).collect::<crate::json::Object>(),
    })
}

fn json_response(body: &Value) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from(body.to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    response
}
