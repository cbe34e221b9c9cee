//! Serves the console's static files, which are embedded in the binary.

use bytes::Bytes;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderName, HeaderValue, Method, Response, request};

use crate::body::{Body, full_body};

/// Only these files may run, they may connect only to this address, and no text can become markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "console.css",
    "narrow.css",
    "icon.svg",
    "account.js",
    "action.js",
    "answer.js",
    "api.js",
    "approvals.js",
    "arguments.js",
    "blocks.js",
    "call.js",
    "calls.js",
    "diagram.js",
    "dom.js",
    "filters.js",
    "format.js",
    "graph.js",
    "layout.js",
    "live.js",
    "main.js",
    "notices.js",
    "patch.js",
    "plot.js",
    "probes.js",
    "replicas.js",
    "rollouts.js",
    "routes.js",
    "sign-in.js",
    "task-data.js",
    "task.js",
    "tools.js",
    "tree.js",
    "visits.js",
    "writes.js",
];

/// Serves the file that the request names, if any. The files hold no data, so they need no token.
pub(in crate::admin) fn serve_file(head: &request::Parts) -> Option<Response<Body>> {
    if head.method != Method::GET && head.method != Method::HEAD {
        return None;
    }
    let (name, text) = match head.uri.path() {
        "/" => ("index.html", include_str!("page/index.html")),
        path => *FILES.iter().find(|(name, _)| path.strip_prefix("/console/") == Some(name))?,
    };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    let mut response = Response::new(full_body(Bytes::from_static(text.as_bytes())));
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Some(response)
}
