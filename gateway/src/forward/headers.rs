//! Which headers cross the gateway. Both directions start from nothing and add.

use http::header::{ACCEPT_ENCODING, LOCATION};
use http::{HeaderMap, HeaderValue};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Passage;
use crate::chain::carrier::{BAGGAGE, REACH_CHAIN, baggage_with};
use crate::config::{Endpoint, SUBJECT};
use crate::refusal::Refusal;
use crate::telemetry::TRACEPARENT;

/// So that a subject can neither end the header nor add an item to it.
const ESCAPED_IN_SUBJECT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b',').add(b';').add(b'\\');

const ALWAYS_PASSED: &[&str] = &["traceparent", "tracestate", "idempotency-key"];

/// Not `Set-Cookie` or `WWW-Authenticate`: they concern the gateway's credential, not the caller's.
const RETURNED: &[&str] = &[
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

/// Adds to the protocol's own headers.
pub(super) fn for_upstream(
    mut headers: HeaderMap,
    inbound: &HeaderMap,
    passage: &Passage,
    token: Option<&str>,
) -> Result<HeaderMap, Refusal> {
    let endpoint = &passage.endpoint;
    let own: Vec<_> = headers.keys().cloned().collect();
    for (name, value) in inbound {
        let passed = ALWAYS_PASSED.contains(&name.as_str()) || endpoint.pass_headers.contains(name);
        if passed && !own.contains(name) && name != BAGGAGE {
            headers.append(name, value.clone());
        }
    }
    if let Some(span) = &passage.span {
        headers.extend(span.traceparent().map(|own| (Some(TRACEPARENT), own)));
        if !span.is_continued {
            headers.remove("tracestate");
        }
    }
    let value = |text: &str| {
        HeaderValue::from_str(text).map_err(|_| Refusal::bad_request("a header is not valid text"))
    };
    let baggage = inbound.get_all(BAGGAGE).iter().filter_map(|value| value.to_str().ok());
    let baggage = baggage_with(&baggage.collect::<Vec<_>>().join(","), token);
    if !baggage.is_empty() {
        headers.insert(BAGGAGE, value(&baggage)?);
    }
    if let Some(token) = token {
        headers.insert(REACH_CHAIN, value(token)?);
    }
    // Replies are read on the way back.
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    for (name, value) in &endpoint.headers {
        headers.insert(name, value.clone());
    }
    for (name, template) in &endpoint.subject_headers {
        headers.remove(name);
        if let Some(subject) = &passage.chain.user.subject {
            let subject = utf8_percent_encode(subject, ESCAPED_IN_SUBJECT).to_string();
            headers.insert(name, value(&template.replace(SUBJECT, &subject))?);
        }
    }
    Ok(headers)
}

pub(super) fn for_caller(upstream: &HeaderMap, endpoint: &Endpoint) -> HeaderMap {
    let is_returned = |name: &http::HeaderName| {
        RETURNED.contains(&name.as_str()) || endpoint.pass_headers.contains(name)
    };
    let returned = upstream.iter().filter(|(name, _)| is_returned(name) && *name != LOCATION);
    let mut headers: HeaderMap = returned.map(|(n, v)| (n.clone(), v.clone())).collect();
    if let Some(location) = upstream.get(LOCATION).and_then(|value| relocate(value, endpoint)) {
        headers.insert(LOCATION, location);
    }
    headers
}

/// The gateway's path for an address at the agent. Any other address would lead around it.
fn relocate(location: &HeaderValue, endpoint: &Endpoint) -> Option<HeaderValue> {
    let location = location.to_str().ok()?;
    let path = location.strip_prefix(&endpoint.url.origin).unwrap_or(location);
    let rest = endpoint.url.rest_of(path)?;
    let is_below = rest.starts_with('/') && !rest.starts_with("//");
    is_below.then(|| format!("{}{rest}", endpoint.public_path()).try_into().ok())?
}
