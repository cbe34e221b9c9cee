//! Rewrites a reply's `Location` and `Link` headers, so that neither leads around the gateway.

use http::header::{LINK, LOCATION};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use url::Url;

use super::Body;
use crate::config::{Endpoint, Protocol};
use crate::protocol::Outbound;
use crate::refusal::Refusal;
use crate::text::quoted;

/// The address to send `request` to again, if the server only wants a final slash added or removed.
/// No two capabilities differ in that alone, and such a redirect says that nothing was done.
pub(super) fn slash_redirect_target(
    request: &Outbound,
    response: &Response<Body>,
) -> Option<String> {
    let keeps_the_request = match response.status() {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND => {
            matches!(request.verb, Method::GET | Method::HEAD)
        }
        _ => false,
    };
    if !keeps_the_request {
        return None;
    }
    let location = response.headers().get(LOCATION)?;
    let request_url = Url::parse(&request.url).ok()?;
    let redirect_url = request_url.join(location.to_str().ok()?).ok()?;
    // A server behind a load balancer often gives the wrong scheme or port.
    let differs_in_slash = redirect_url.host() == request_url.host()
        && redirect_url.path() != request_url.path()
        && redirect_url.path().trim_end_matches('/') == request_url.path().trim_end_matches('/');
    let (path, query) = request.url.split_at(request.url.find('?').unwrap_or(request.url.len()));
    differs_in_slash.then(|| match path.strip_suffix('/') {
        Some(path) => format!("{path}{query}"),
        None => format!("{path}/{query}"),
    })
}

/// Refuses a redirect from an MCP or A2A agent. A caller can only follow that of an `http` agent.
pub(super) fn check_redirect(
    response: &Response<Body>,
    endpoint: &Endpoint,
) -> Result<(), Refusal> {
    if !response.status().is_redirection() || endpoint.protocol == Protocol::Http {
        return Ok(());
    }
    let Some(location) = response.headers().get(LOCATION) else {
        return Ok(());
    };
    let location = String::from_utf8_lossy(location.as_bytes());
    let (agent, target) = (&endpoint.agent, location.split('?').next().unwrap_or(""));
    tracing::warn!("`{agent}` redirects to {}: if it has moved, change its `url`", quoted(target));
    let cause = format!(
        "`{agent}` answered with a redirect: its `url` in the gateway's configuration may be wrong"
    );
    Err(Refusal::misconfigured(cause))
}

/// Rewrites the agent's own addresses to point at the gateway, and drops the others, except a
/// `Location` in `allow_redirects`. `request_url` is the request's address at the agent, and
/// `public_base` gives the gateway's own.
pub(super) fn rewrite(
    headers: &mut HeaderMap,
    request_url: &str,
    endpoint: &Endpoint,
    public_base: &dyn Fn() -> String,
) {
    if !headers.contains_key(LOCATION) && !headers.contains_key(LINK) {
        return;
    }
    let (base, text) =
        (public_base(), |value: &HeaderValue| value.to_str().ok().map(str::to_owned));
    let relocate = |target: &str| to_gateway_url(target, request_url, endpoint, &base);
    // A path is right even where a load balancer has hidden the gateway's scheme and host.
    if let Some(location) = headers.remove(LOCATION).as_ref().and_then(text) {
        let own = relocate(&location).map(|url| url[url::Position::BeforePath..].to_owned());
        match own.or_else(|| is_allowed(&location, endpoint).then_some(location)) {
            Some(kept) => headers.extend(
                HeaderValue::from_maybe_shared(mask_fixed_query(kept, endpoint))
                    .map(|it| (Some(LOCATION), it)),
            ),
            None => tracing::warn!(
                "`{}` sent a `Location` that is not below its `url` or in its `allow_redirects`, so it was dropped",
                endpoint.agent
            ),
        }
    }

    let mut kept = Vec::new();
    for value in headers.get_all(LINK).iter().filter_map(text) {
        for (target, parameters) in parse_links(&value) {
            kept.extend(relocate(target).map(|url| format!("<{url}>{parameters}")));
        }
    }
    headers.remove(LINK);
    if let Ok(value) = HeaderValue::from_maybe_shared(mask_fixed_query(kept.join(", "), endpoint))
        && !kept.is_empty()
    {
        headers.insert(LINK, value);
    }
}

fn is_allowed(location: &str, endpoint: &Endpoint) -> bool {
    crate::config::Url::parse(location).is_some_and(|given| {
        endpoint
            .redirects
            .iter()
            .any(|url| url.origin == given.origin && url.strip_base_path(&given.path).is_some())
    })
}

fn mask_fixed_query(text: String, endpoint: &Endpoint) -> bytes::Bytes {
    endpoint.redact_fixed_query(text.into())
}

/// Translates `target` to its address at the gateway, or returns `None` if it is not the agent's.
fn to_gateway_url(target: &str, request_url: &str, endpoint: &Endpoint, base: &str) -> Option<Url> {
    let request_url = Url::parse(request_url).ok()?;
    let target = request_url.join(target).ok()?;
    let is_at_agent = target.host() == request_url.host() && target.port() == request_url.port();
    if !is_at_agent {
        return None;
    }
    let rest = endpoint.url.strip_base_path(target.path())?;
    let mut url = Url::parse(&format!("{base}{}{rest}", endpoint.public_path())).ok()?;
    // Servers repeat the request's query, and the gateway's own part of it is secret.
    let is_fixed = |field: &str| {
        let mut names = url::form_urlencoded::parse(field.as_bytes());
        names.any(|(name, _)| endpoint.query.as_ref().is_some_and(|fixed| fixed.has(&name)))
    };
    let fields: Vec<&str> =
        target.query().unwrap_or("").split('&').filter(|f| !is_fixed(f)).collect();
    url.set_query(Some(&*fields.join("&")).filter(|query| !query.is_empty()));
    url.set_fragment(target.fragment());
    Some(url)
}

/// The target and the parameters of each link. Clients split at any `<`, quoted or not, so this does too.
fn parse_links(header: &str) -> impl Iterator<Item = (&str, &str)> {
    let links = header.split('<').skip(1).filter_map(|link| link.split_once('>'));
    links.map(|(target, parameters)| (target.trim(), parameters.trim_end_matches([',', ' ', '\t'])))
}
