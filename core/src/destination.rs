//! Strict readers of mail addresses and URLs. Each accepts only text that every server reads as the
//! same destination.

/// The domain of `text`, if that is exactly one mail address.
pub fn mail_domain(text: &str) -> Option<&str> {
    let (local, domain) = text.split_once('@')?;
    // Mail servers may route by a `%` or a `!`, and decode `=?`.
    let is_plain = |c: char| c.is_alphanumeric() || ".+_-'=&#$".contains(c);
    (!local.is_empty() && local.chars().all(is_plain) && is_host_name(domain)).then_some(domain)
}

/// Whether `text` is made of labels with dots between them.
pub fn is_host_name(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_'))
    };
    text.split('.').all(is_label)
}

/// `text` without a leading `http://` or `https://` in any case, if it has one.
pub fn strip_scheme(text: &str) -> Option<&str> {
    ["https://", "http://"].iter().find_map(|scheme| strip_prefix_in_any_case(text, scheme))
}

pub(crate) fn strip_prefix_in_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Splits a URL that has no scheme into its host with any port, and the rest.
pub fn split_authority(text: &str) -> (&str, &str) {
    text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()))
}

/// The host in ASCII and lower case, and the port, of an http or https URL. `None` if parsers could
/// disagree about the host, as with user information, a backslash or an odd form of IP address.
pub fn url_host(text: &str) -> Option<(String, u16)> {
    let (authority, _) = split_authority(strip_scheme(text)?);
    if text.contains(|c: char| c == '\\' || c.is_control() || c.is_whitespace())
        || authority.contains('@')
    {
        return None;
    }
    let parsed = url::Url::parse(text).ok()?;
    let (host, written) = (parsed.host_str()?, crate::url::strip_port(authority).to_lowercase());
    // The two versions of IDNA turn these characters into different hosts.
    let is_portable = !written.contains(['ß', 'ς', '\u{200c}', '\u{200d}']);
    let is_as_written =
        written == host || (is_portable && written == url::quirks::domain_to_unicode(host));
    let is_well_formed = is_host_name(host) || host.starts_with('[');
    (is_as_written && is_well_formed)
        .then(|| Some((host.to_owned(), parsed.port_or_known_default()?)))?
}

/// Whether `host` is `pattern`, or is below it if that starts with `*.`. Both are in lower case.
pub(crate) fn host_matches(pattern: &str, host: &str) -> bool {
    match pattern.strip_prefix('*') {
        Some(suffix) => host.len() > suffix.len() && host.ends_with(suffix),
        None => host == pattern,
    }
}
