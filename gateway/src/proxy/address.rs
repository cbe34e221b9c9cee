//! The address by which a caller reached the gateway.
//!
//! A web page can make a browser call a private port, under a host name of the page's choosing (DNS
//! rebinding). The `Host` and `Origin` headers reveal such a request.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{StatusCode, request};
use reachgate_core::catalog::Endpoint;
use reachgate_core::refusal::Refusal;
use reachgate_core::text::quoted;
use reachgate_core::url::{Url, strip_port};

use crate::settings::Settings;

/// Refuses a request whose `Host` or `Origin` the configuration does not allow.
pub(super) fn check(settings: &Settings, head: &request::Parts) -> Result<(), Refusal> {
    let refuse =
        |cause: String| Err(Refusal::not_allowed(cause).with_status(StatusCode::FORBIDDEN));
    let Some(authority) = authority(head) else {
        return Err(Refusal::bad_request(
            "the request must name exactly one valid host in its `Host` header and URL",
        ));
    };
    let host = strip_port(authority.as_str());
    let is_allowed_host = || {
        let host = host.to_lowercase();
        host == "localhost"
            || settings.allowed_hosts.contains(&host)
            || settings.public_url.as_ref().is_some_and(|url| url.host() == host)
            // The client has checked the name against the gateway's certificate.
            || (settings.tls.is_some() && settings.allowed_hosts.is_empty())
    };
    let is_ip_address = || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if settings.checks_host_header() && !is_ip_address() && !is_allowed_host() {
        return refuse(format!(
            "the host {} is not in `public_url` or `allowed_hosts`",
            quoted(&host.to_lowercase())
        ));
    }
    for origin in head.headers.get_all(ORIGIN) {
        let origin = String::from_utf8_lossy(origin.as_bytes());
        let is_allowed = Url::parse(&origin).is_some_and(|page| {
            settings
                .allowed_origins
                .iter()
                .chain(&settings.public_url)
                .any(|url| url.origin == page.origin)
                || (page.is_loopback() && settings.listen.ip().is_loopback())
        });
        if !is_allowed {
            return refuse(format!("the origin {} is not in `allowed_origins`", quoted(&origin)));
        }
    }
    Ok(())
}

impl Settings {
    /// Whether the `Host` header is checked. If not, the gateway is a network service for which
    /// every caller needs a credential, and it may be reached under names that it cannot know, such
    /// as a container's.
    fn checks_host_header(&self) -> bool {
        self.listen.ip().is_loopback()
            || self.public_url.is_some()
            || !self.allowed_hosts.is_empty()
            || self.credentials.anonymous.is_some()
    }
}

pub(super) fn public_url(
    settings: &Settings,
    head: &request::Parts,
    endpoint: &Endpoint,
) -> String {
    public_base(settings, head) + &endpoint.public_path()
}

/// The gateway's base address: `public_url`, or else the address that this caller used.
pub(super) fn public_base(settings: &Settings, head: &request::Parts) -> String {
    let used = || {
        let host =
            authority(head).map_or_else(|| settings.listen.to_string(), |host| host.to_string());
        format!("{}://{host}", settings.scheme())
    };
    settings.public_url.as_ref().map_or_else(used, Url::to_base_url)
}

/// The request's host and port, or `None` unless the request line and every `Host` header agree.
fn authority(head: &request::Parts) -> Option<Authority> {
    let headers =
        head.headers.get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let mut all = head.uri.authority().cloned().map(Some).into_iter().chain(headers);
    let first = all.next()?.filter(|authority| !authority.as_str().contains('@'))?;
    all.all(|other| other.as_ref() == Some(&first)).then_some(first)
}
