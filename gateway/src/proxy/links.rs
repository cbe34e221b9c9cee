//! Rewrites a reply's `Location` and `Link` headers, so that neither leads around the gateway.

use http::header::{LINK, LOCATION};
use http::{HeaderMap, HeaderValue, Response};
use reachgate_core::catalog::{Endpoint, Protocol};
use reachgate_core::protocol::Address;
use reachgate_core::refusal::Refusal;
use reachgate_core::text::quoted;
use url::Url;

use crate::body::Body;
use crate::settings::UpstreamSettings;
use crate::upstream::UpstreamCall;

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
    upstream: &UpstreamCall,
    public_base: &dyn Fn() -> String,
) {
    if !headers.contains_key(LOCATION) && !headers.contains_key(LINK) {
        return;
    }
    let (endpoint, settings) = (&*upstream.context.endpoint, &*upstream.settings);
    let (base, text) = (public_base() + &endpoint.public_path(), |value: &HeaderValue| {
        value.to_str().ok().map(str::to_owned)
    });
    let relocate = |target: &str| to_gateway_url(target, request_url, &settings.address, &base);
    // A path is right even where a load balancer has hidden the gateway's scheme and host.
    if let Some(location) = headers.remove(LOCATION).as_ref().and_then(text) {
        let own = relocate(&location).map(|url| url[url::Position::BeforePath..].to_owned());
        match own.or_else(|| is_allowed(&location, settings).then_some(location)) {
            Some(kept) => headers.extend(
                HeaderValue::from_maybe_shared(settings.address.redact_fixed_query(kept.into()))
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
    if let Ok(value) =
        HeaderValue::from_maybe_shared(settings.address.redact_fixed_query(kept.join(", ").into()))
        && !kept.is_empty()
    {
        headers.insert(LINK, value);
    }
}

fn is_allowed(location: &str, settings: &UpstreamSettings) -> bool {
    reachgate_core::url::Url::parse(location).is_some_and(|given| {
        settings
            .redirects
            .iter()
            .any(|url| url.origin == given.origin && url.strip_base_path(&given.path).is_some())
    })
}

/// Translates `target` to its address at the gateway, or returns `None` if it is not the agent's.
fn to_gateway_url(target: &str, request_url: &str, address: &Address, base: &str) -> Option<Url> {
    let request_url = Url::parse(request_url).ok()?;
    let target = request_url.join(target).ok()?;
    let is_at_agent = target.host() == request_url.host() && target.port() == request_url.port();
    if !is_at_agent {
        return None;
    }
    let rest = address.url.strip_base_path(target.path())?;
    let mut url = Url::parse(&format!("{base}{rest}")).ok()?;
    // Servers repeat the request's query, and the gateway's own part of it is secret.
    let is_fixed = |field: &str| {
        let mut names = url::form_urlencoded::parse(field.as_bytes());
        names.any(|(name, _)| address.query.as_ref().is_some_and(|fixed| fixed.has(&name)))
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
