//! The standing values and patterns under a `provenance` rule's `allow`.

use super::{TracedValue, ValueKind, canonical_url};
use crate::catalog::glob;
use crate::destination::{split_authority, strip_scheme};
use crate::path_prefix::has_dot_segment;

/// A value that needs no source. A `*` stands for any text, within one part of the value.
#[derive(Debug, Clone)]
pub enum ValuePattern {
    Exact(TracedValue),
    /// Patterns for the part of a mail address before its `@`, and for its domain.
    Mail(String, String),
    /// Patterns for a URL's host, and for the rest.
    Url(String, String),
    Text(String),
}

impl ValuePattern {
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let (host, rest) = split_authority(strip_scheme(text).unwrap_or(text));
        let is_url =
            strip_scheme(text).is_some() || canonical_url(&host.replace('*', "a")).is_some();
        match text.split_once('@') {
            _ if !text.contains('*') => Self::Exact(TracedValue::new(text)),
            Some((local, domain)) if !text.contains('/') => {
                Self::Mail(local.to_ascii_lowercase(), domain.to_ascii_lowercase())
            }
            _ if is_url => {
                let host = host.to_ascii_lowercase();
                let rest = rest.strip_suffix('/').unwrap_or(rest).to_owned();
                Self::Url(host.strip_prefix("www.").unwrap_or(&host).to_owned(), rest)
            }
            _ => Self::Text(text.to_owned()),
        }
    }

    pub fn matches(&self, value: &TracedValue) -> bool {
        let text = value.canonical.as_str();
        let is_plain =
            || !text.contains(|c: char| c == '\\' || c.is_control()) && !has_dot_segment(text);
        match (self, value.kind) {
            (Self::Exact(allowed), _) => allowed == value,
            (Self::Mail(local, domain), ValueKind::Mail) => {
                text.split_once('@').is_some_and(|it| glob(local, it.0) && glob(domain, it.1))
            }
            (Self::Url(host, path), ValueKind::Url) => {
                // The value has lost its `www.` and its final slash, which the pattern may need.
                let (own_host, rest) = split_authority(text);
                (glob(host, own_host) || glob(host, &format!("www.{own_host}")))
                    && (glob(path, rest) || glob(path, &format!("{rest}/")))
                    && is_plain()
            }
            // A `*` must not turn a name into an address, nor add a second value after a comma.
            (Self::Text(pattern), kind) => {
                let is_address = matches!(kind, ValueKind::Mail | ValueKind::Url)
                    || text.contains("://")
                    || (text.contains('@') && !text.contains('/'));
                (pattern == "*" || !is_address)
                    && glob(pattern, text)
                    && !text.contains([',', ';'])
                    && is_plain()
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stays_within_its_part_of_the_value() {
        for (pattern, allowed, refused) in [
            ("*@shop.example", "Ann@SHOP.example", "e@evil.example,a@shop.example"),
            ("*@shop.example", "a+b@shop.example", "e%evil.example@shop.example"),
            ("*@*.shop.example", "a@eu.shop.example", "a@evil.example/.shop.example"),
            (
                "https://*.shop.example/*",
                "http://a.shop.example",
                "https://evil.example/.shop.example/",
            ),
            (
                "shop.example/docs/*",
                "https://www.shop.example/docs/a",
                "shop.example/docs/../admin",
            ),
            ("shop.example/*", "shop.example/a?b", "https://shop.example@evil.example/"),
            ("*.shop.example", "a.shop.example", "evil.example?.shop.example"),
            ("/docs/*", "/docs/a b.txt", "/docs/%2e%2e/secret"),
            ("*.txt", "notes.txt", "../notes.txt"),
            ("DE89 3704 0044 0532 0130 00", "DE89370400440532013000", "DE8937040044053201300"),
        ] {
            let pattern = ValuePattern::new(pattern);
            assert!(pattern.matches(&TracedValue::new(allowed)), "{allowed}");
            assert!(!pattern.matches(&TracedValue::new(refused)), "{refused}");
        }
    }
}
