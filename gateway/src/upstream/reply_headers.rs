//! Decides which headers of a reply the caller gets. Only listed headers pass.

use http::header::LOCATION;
use http::{HeaderMap, HeaderName};

use crate::settings::UpstreamSettings;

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

pub(super) fn is_returned(name: &HeaderName, settings: &UpstreamSettings) -> bool {
    RETURNED_HEADERS.contains(&name.as_str())
        || name == LOCATION
        || settings.pass_headers.contains(name)
}

/// Removes the reply headers that the caller may not see.
pub(crate) fn filter_reply_headers(headers: &mut HeaderMap, settings: &UpstreamSettings) {
    if !headers.keys().all(|name| is_returned(name, settings)) {
        let returned = headers.iter().filter(|(name, _)| is_returned(name, settings));
        *headers = returned.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}
