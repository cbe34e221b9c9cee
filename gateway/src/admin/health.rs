//! `/healthz`, `/readyz` and `/metrics`, which monitoring reads without a token.

use std::sync::atomic::Ordering;
use std::time::Duration;

use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Response, StatusCode, request};

use crate::forward::{Body, full_body};
use crate::gateway::Gateway;
use crate::id::Time;
use crate::refusal::Refusal;

/// Unreadiness has to expire: a gateway that is out of rotation gets no call that could show that
/// its disk has recovered.
const UNREADY_AFTER_AUDIT_FAILURE: Duration = Duration::from_secs(10);

pub(super) async fn handle(gateway: &Gateway, head: &request::Parts) -> Option<Response<Body>> {
    let (plain, ok) = ("text/plain; charset=utf-8", || "ok\n".to_owned());
    let (content_type, text) = match head.uri.path() {
        _ if !matches!(head.method, Method::GET | Method::HEAD) => return None,
        "/healthz" => (plain, Ok(ok())),
        "/readyz" => (plain, gateway.check_ready().await.map(|()| ok())),
        "/metrics" => (
            "text/plain; version=0.0.4; charset=utf-8",
            gateway.scrape().await.map_err(|error| error.to_string()),
        ),
        _ => return None,
    };
    let status = if text.is_ok() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let mut response = Response::new(full_body(text.unwrap_or_else(|cause| cause + "\n").into()));
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Some(response)
}

impl Gateway {
    /// Checks that the gateway is ready. The error says why a new task would be refused.
    pub(crate) async fn check_ready(&self) -> Result<(), String> {
        if self.draining.load(Ordering::SeqCst) {
            return Err("the gateway is stopping".to_owned());
        }
        if self
            .last_audit_failure
            .lock()
            .is_some_and(|time| Time::now().since(time) < UNREADY_AFTER_AUDIT_FAILURE)
        {
            return Err("the audit log cannot be written".to_owned());
        }
        let read = self.store.read(|state, now| state.blocks(now).len()).await;
        read.map(drop).map_err(|error| Refusal::from(error).cause)
    }
}
