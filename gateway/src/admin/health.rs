//! `/healthz`, `/readyz` and `/metrics`, which monitoring reads without a token.

use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Response, StatusCode, request};

use crate::body::{Body, full_body};
use crate::gateway::Gateway;
use crate::shares::Shares;

pub(super) async fn handle(gateway: &Gateway, head: &request::Parts) -> Option<Response<Body>> {
    let (plain, ok) = ("text/plain; charset=utf-8", || "ok\n".to_owned());
    let (content_type, text) = match head.uri.path() {
        _ if !matches!(head.method, Method::GET | Method::HEAD) => return None,
        "/healthz" => (plain, Ok(ok())),
        "/readyz" => (plain, gateway.engine.check_ready().await.map(|()| ok())),
        "/metrics" => (
            "text/plain; version=0.0.4; charset=utf-8",
            gateway
                .metrics
                .scrape(&gateway.engine, &crate::capacity::measure(gateway, Shares::in_use).await)
                .await
                .map_err(|error| error.to_string()),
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
