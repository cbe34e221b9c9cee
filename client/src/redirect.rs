//! The one kind of redirect that is safe to follow.

use http::header::LOCATION;
use http::{Method, Response, StatusCode};
use url::Url;

/// The address to send a request to again, if the server only wants a final slash added or removed.
/// No two capabilities differ in that alone, and such a redirect says that nothing was done.
pub fn slash_redirect_target<B>(
    verb: &Method,
    url: &str,
    response: &Response<B>,
) -> Option<String> {
    let keeps_the_request = match response.status() {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND => {
            matches!(*verb, Method::GET | Method::HEAD)
        }
        _ => false,
    };
    if !keeps_the_request {
        return None;
    }
    let location = response.headers().get(LOCATION)?;
    let request_url = Url::parse(url).ok()?;
    let redirect_url = request_url.join(location.to_str().ok()?).ok()?;
    // A server behind a load balancer often gives the wrong scheme or port.
    let differs_in_slash = redirect_url.host() == request_url.host()
        && redirect_url.path() != request_url.path()
        && redirect_url.path().trim_end_matches('/') == request_url.path().trim_end_matches('/');
    let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    differs_in_slash.then(|| match path.strip_suffix('/') {
        Some(path) => format!("{path}{query}"),
        None => format!("{path}/{query}"),
    })
}
