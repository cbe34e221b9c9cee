//! The cache headers of a reply that the gateway has edited.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, ETAG, LAST_MODIFIED};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use reachgate_core::keys::sha256;
use reachgate_core::text::hex;

use crate::body::Body;

/// Stops caches from reusing a reply whose content now depends on the caller.
pub(super) fn forbid_reuse(headers: &mut HeaderMap) {
    headers.remove(ETAG);
    headers.remove(LAST_MODIFIED);
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("private, no-cache"));
}

/// Gives `document` an `ETag` and returns the body to send, which is empty if `if_none_match` shows
/// that the caller has this version already.
pub(super) fn revalidate(
    response: &mut Response<Body>,
    document: Bytes,
    if_none_match: &str,
) -> Bytes {
    let tag = format!("\"{}\"", hex(sha256(&document).get(..16).unwrap_or_default()));
    let headers = response.headers_mut();
    let upstream_control =
        headers.get(CACHE_CONTROL).and_then(|value| value.to_str().ok()).unwrap_or("");
    let max_age =
        upstream_control.split(',').map(str::trim).find(|part| part.starts_with("max-age="));
    // Only some callers may have it, so no shared cache may keep it.
    let control = format!("private, {}", max_age.unwrap_or("max-age=0"));
    for (name, value) in [(CACHE_CONTROL, &control), (ETAG, &tag)] {
        headers.extend(HeaderValue::try_from(value).map(|value| (Some(name), value)));
    }
    let mut if_none_match =
        if_none_match.split(',').map(|cached_tag| cached_tag.trim().trim_start_matches("W/"));
    if if_none_match.any(|cached_tag| cached_tag == tag || cached_tag == "*") {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        return Bytes::new();
    }
    document
}
