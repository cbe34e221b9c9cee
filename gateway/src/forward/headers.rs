//! Decides which headers cross the gateway. In both directions, only listed headers do.

use http::header::{ACCEPT_ENCODING, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::CallContext;
use crate::chain::headers::{BAGGAGE, REACH_CHAIN, replace_baggage_token};
use crate::config::{Endpoint, SUBJECT_PLACEHOLDER};
use crate::refusal::Refusal;
use crate::telemetry::TRACEPARENT;

/// These characters are escaped so that a subject can neither end the header nor add an item to it.
const ESCAPED_IN_SUBJECT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b',').add(b';').add(b'\\');

/// The default `User-Agent`. GitHub and common firewalls refuse a request without one.
pub(super) const DEFAULT_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("reachgate/", env!("CARGO_PKG_VERSION")));

const ALWAYS_PASSED_HEADERS: &[&str] = &["traceparent", "tracestate", "idempotency-key"];

/// The reply headers that a caller gets. `Set-Cookie` and `WWW-Authenticate` are left out, because
/// they concern the gateway's credential, not the caller's.
const RETURNED_HEADERS: &[&str] = &[
    "content-type",
    "content-language",
    "content-disposition",
    "content-encoding",
    "cache-control",
    "etag",
    "last-modified",
    "retry-after",
    "allow",
    "link",
    "mcp-session-id",
    "mcp-protocol-version",
    "a2a-version",
    "a2a-extensions",
    "x-a2a-extensions",
];

/// Adds the passed, tracing, chain and configured headers to those that the protocol has set.
pub(super) fn add_upstream_headers(
    headers: &mut HeaderMap,
    inbound: &HeaderMap,
    context: &CallContext,
    token: Option<&str>,
) -> Result<(), Refusal> {
    let endpoint = &context.endpoint;
    let is_passed = |name: &HeaderName| {
        ALWAYS_PASSED_HEADERS.contains(&name.as_str()) || endpoint.pass_headers.contains(name)
    };
    let mut baggage = String::new();
    for name in inbound.keys() {
        let values = || inbound.get_all(name).into_iter();
        if name == BAGGAGE {
            baggage.extend(values().filter_map(|v| v.to_str().ok()).flat_map(|text| [text, ","]));
        } else if is_passed(name) && !headers.contains_key(name) {
            for value in values() {
                headers.append(name, value.clone());
            }
        }
    }
    if let Some(span) = &context.span {
        headers.extend(span.traceparent().map(|traceparent| (Some(TRACEPARENT), traceparent)));
        if !span.is_continued {
            headers.remove("tracestate");
        }
    }
    let value = |text: &str| {
        HeaderValue::from_str(text).map_err(|_| Refusal::bad_request("a header is not valid text"))
    };
    let baggage = replace_baggage_token(&baggage, token);
    if !baggage.is_empty() {
        headers.insert(BAGGAGE, value(&baggage)?);
    }
    if let Some(token) = token {
        headers.insert(REACH_CHAIN, value(token)?);
    }
    // The gateway reads replies, so they must not be compressed.
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
    for (name, value) in &endpoint.headers {
        headers.insert(name, value.clone());
    }
    for (name, template) in &endpoint.subject_headers {
        headers.remove(name);
        if let Some(subject) = &context.chain.user.subject {
            let subject = utf8_percent_encode(subject, ESCAPED_IN_SUBJECT).to_string();
            headers.insert(name, value(&template.replace(SUBJECT_PLACEHOLDER, &subject))?);
        }
    }
    Ok(())
}

pub(super) fn is_returned(name: &HeaderName, endpoint: &Endpoint) -> bool {
    RETURNED_HEADERS.contains(&name.as_str())
        || name == LOCATION
        || endpoint.pass_headers.contains(name)
}

/// Removes the reply headers that the caller may not see.
pub(super) fn filter_reply_headers(headers: &mut HeaderMap, endpoint: &Endpoint) {
    if !headers.keys().all(|name| is_returned(name, endpoint)) {
        let returned = headers.iter().filter(|(name, _)| is_returned(name, endpoint));
        *headers = returned.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}
