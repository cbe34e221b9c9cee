//! Decides which headers of a request the upstream gets. Only listed headers pass.

use http::header::{ACCEPT_ENCODING, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reachgate_client::pool::DEFAULT_USER_AGENT;
use reachgate_core::catalog::SUBJECT_PLACEHOLDER;
use reachgate_core::chain::headers::{BAGGAGE, REACH_CHAIN, replace_baggage_token};
use reachgate_core::refusal::Refusal;

use crate::observers::Spans;
use crate::upstream::UpstreamCall;

/// These characters are escaped so that a subject can neither end the header nor add an item to it.
const ESCAPED_IN_SUBJECT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b',').add(b';').add(b'\\');

const ALWAYS_PASSED_HEADERS: &[&str] = &["traceparent", "tracestate", "idempotency-key"];

/// Adds the passed, tracing, chain and configured headers to those that the protocol has set.
pub(super) fn add_upstream_headers(
    headers: &mut HeaderMap,
    inbound: &HeaderMap,
    upstream: &UpstreamCall,
    spans: &Spans,
    token: Option<&str>,
) -> Result<(), Refusal> {
    let UpstreamCall { context, settings, .. } = upstream;
    let is_passed = |name: &HeaderName| {
        ALWAYS_PASSED_HEADERS.contains(&name.as_str()) || settings.pass_headers.contains(name)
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
    spans.propagate(context, headers);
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
    for (name, value) in &settings.headers {
        headers.insert(name, value.clone());
    }
    if let Some(token) = &upstream.access_token {
        headers.insert(http::header::AUTHORIZATION, token.header.clone());
    }
    for (name, template) in &settings.subject_headers {
        headers.remove(name);
        if let Some(subject) = &context.chain.user.subject {
            let subject = utf8_percent_encode(subject, ESCAPED_IN_SUBJECT).to_string();
            headers.insert(name, value(&template.replace(SUBJECT_PLACEHOLDER, &subject))?);
        }
    }
    Ok(())
}
