//! Parses paths, URIs, queries and forms, and accepts only those that every server reads alike.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use crate::refusal::Refusal;
use crate::text::quoted;

/// No ordinary call has this many fields, and each field is compared with the others.
const MAX_FIELDS: usize = 1000;

const MAX_URI_LEN: usize = 8192;

/// `+` is escaped too, because some servers read it as a space even in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b':')
    .remove(b'@')
    .remove(b',')
    .remove(b'=')
    .remove(b'$')
    .remove(b'!')
    .remove(b'*')
    .remove(b'(')
    .remove(b')')
    .remove(b'\'');

/// The decoded segments of a path. Only the last may be empty.
pub fn parse_segments(path: &str) -> Result<Vec<String>, Refusal> {
    let refuse =
        |reason: &str| Refusal::bad_request(format!("the path is not canonical: {reason}"));
    if path.contains("//") {
        return Err(refuse("it has an empty segment"));
    }
    let segment = |raw: &str| {
        let text =
            decode(raw.as_bytes()).ok_or_else(|| refuse("it has an invalid percent-escape"))?;
        if escaped_bytes(raw.as_bytes())
            .flatten()
            .any(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
        {
            return Err(refuse("it escapes a character that needs no escape"));
        }
        if matches!(text.trim(), "." | "..") {
            return Err(refuse("it has a `.` or `..` segment"));
        }
        // A server that decodes twice, or splits after decoding, would see another path.
        if text.contains(|c: char| c.is_control() || "/\\;%?#".contains(c)) {
            return Err(refuse("a segment holds a control character or one of / \\ ; % ? #"));
        }
        Ok(text)
    };
    path.strip_prefix('/').unwrap_or(path).split('/').map(segment).collect()
}

/// Like [`parse_segments`], but for an HTTP API, whose ids may hold an escaped `/`, `?`, `#`, `;` or `%`.
/// The upstream gets the segments encoded again by [`path`], so needless escapes do no harm.
pub(super) fn parse_route_segments(path: &str) -> Result<Vec<String>, Refusal> {
    let refuse =
        |reason: &str| Refusal::bad_request(format!("the path is not canonical: {reason}"));
    if path.contains("//") || path.contains(';') {
        return Err(refuse("it has an empty segment, or a `;` that is not written `%3B`"));
    }
    let segment = |raw: &str| {
        let text =
            decode(raw.as_bytes()).ok_or_else(|| refuse("it has an invalid percent-escape"))?;
        if text.split(['/', ';', '?', '#']).any(|piece| matches!(piece.trim(), "." | "..")) {
            return Err(refuse("it has a `.` or `..` segment"));
        }
        if text.contains(|c: char| c.is_control() || c == '\\') {
            return Err(refuse("a segment holds a control character or a backslash"));
        }
        // A server that decodes twice would see another path.
        if escaped_bytes(text.as_bytes()).any(|byte| byte.is_some()) {
            return Err(refuse("a segment is escaped twice"));
        }
        Ok(text)
    };
    path.strip_prefix('/').unwrap_or(path).split('/').map(segment).collect()
}

/// Decodes an MCP resource URI. It must be canonical, because servers differ in how they decode,
/// resolve `..` and fold case.
pub fn parse_resource_uri(uri: &str) -> Result<String, Refusal> {
    let refuse = |reason: &str| Refusal::bad_request(format!("the URI is not canonical: {reason}"));
    let is_scheme = |scheme: &str| {
        scheme.starts_with(|c: char| c.is_ascii_lowercase())
            && scheme
                .bytes()
                .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"+-.".contains(&b))
    };
    let (scheme, rest) = uri
        .split_once(':')
        .filter(|(scheme, _)| is_scheme(scheme))
        .ok_or_else(|| refuse("it needs a scheme in lower case"))?;
    if uri.len() > MAX_URI_LEN
        || uri.contains(|c: char| c.is_control() || c == '\\')
        || uri.trim() != uri
    {
        return Err(refuse(
            "it is too long, or has a backslash, a control character or surrounding white space",
        ));
    }
    let (path, tail) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    let slashes =
        ["///", "//", "/"].into_iter().find(|slashes| path.starts_with(slashes)).unwrap_or("");
    let authority = path.strip_prefix("//").and_then(|rest| rest.split('/').next());
    if !is_canonical_authority(scheme, authority) {
        return Err(refuse(
            "its host, port or user is not in normal form (for example, it spells out a default port)",
        ));
    }
    let segments = parse_segments(&format!("/{}", path.strip_prefix(slashes).unwrap_or(path)))?;
    if escaped_bytes(tail.as_bytes())
        .flatten()
        .any(|byte| b"&=#%".contains(&byte) || byte.is_ascii_control())
    {
        return Err(refuse("its query escapes a separator or a control character"));
    }
    let tail = decode(tail.as_bytes()).ok_or_else(|| refuse("it has an invalid percent-escape"))?;
    Ok(format!("{scheme}:{slashes}{}{tail}", segments.join("/")))
}

/// Whether a URL parser would leave `authority` unchanged. Parsers drop empty parts and default
/// ports, and rewrite the hosts of web schemes.
fn is_canonical_authority(scheme: &str, authority: Option<&str>) -> bool {
    let default_port = match scheme {
        "http" | "ws" => Some("80"),
        "https" | "wss" => Some("443"),
        "ftp" => Some("21"),
        "file" => return authority.is_some_and(|host| !host.eq_ignore_ascii_case("localhost")),
        _ => None,
    };
    let Some(authority) = authority else { return default_port.is_none() };
    let host = crate::url::strip_port(authority);
    let port = authority.strip_prefix(host).and_then(|rest| rest.strip_prefix(':'));
    let is_canonical_port =
        port.is_none_or(|p| Some(p) != default_port && !p.is_empty() && !p.starts_with('0'));
    let is_canonical_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => {
            address.parse::<std::net::Ipv6Addr>().is_ok_and(|a| a.to_string() == address)
        }
        None if default_port.is_none() => !host.starts_with('@') && !host.contains(":@"),
        None if host
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with(|c: char| c.is_ascii_digit())) =>
        {
            host.parse::<std::net::Ipv4Addr>().is_ok()
        }
        None => {
            host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
                && host.ends_with(char::is_alphanumeric)
        }
    };
    is_canonical_port && is_canonical_host
}

/// Encodes `segments` as a canonical path.
pub fn path(segments: &[String]) -> String {
    segments.iter().map(|segment| format!("/{}", escape_segment(segment))).collect()
}

pub(super) fn escape_segment(segment: &str) -> String {
    utf8_percent_encode(segment, ESCAPED).to_string()
}

/// Escapes each `;`, and each `%` that does not begin an escape, so that all servers read the query
/// alike.
pub(super) fn escape_ambiguous(query: &str) -> String {
    let mut pieces = query.split('%');
    let mut escaped = pieces.next().unwrap_or("").to_owned();
    for piece in pieces {
        let is_escape = piece
            .as_bytes()
            .first_chunk::<2>()
            .is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
        escaped.extend([if is_escape { "%" } else { "%25" }, piece]);
    }
    escaped.replace(';', "%3B")
}

/// Encodes `fields` as a query with its leading `?`. Returns an empty string if there are none.
pub(super) fn encode_query(fields: &[(String, String)]) -> String {
    if fields.is_empty() {
        return String::new();
    }
    let mut query = url::form_urlencoded::Serializer::for_suffix("?".to_owned(), 1);
    query.extend_pairs(fields).finish()
}

/// The names and values of a query or a form.
pub fn parse_fields(encoded: &[u8]) -> Result<Vec<(String, String)>, Refusal> {
    if encoded.contains(&b';') {
        return Err(Refusal::bad_request("write `;` as `%3B`: some servers split fields at it"));
    }
    let text = |raw: &[u8]| {
        let spaced: Vec<u8> = raw.iter().map(|b| if *b == b'+' { b' ' } else { *b }).collect();
        decode(&spaced).ok_or_else(|| Refusal::bad_request("a field is not percent-encoded UTF-8"))
    };
    let mut fields = Vec::new();
    for field in encoded.split(|byte| *byte == b'&').filter(|field| !field.is_empty()) {
        let mut parts = field.splitn(2, |byte| *byte == b'=');
        let name = text(parts.next().unwrap_or(b""))?;
        // PHP drops a leading space.
        if name.starts_with(' ') || name.contains(char::is_control) {
            return Err(Refusal::bad_request(format!(
                "the field name {} starts with a space or has a control character",
                quoted(&name)
            )));
        }
        if fields.len() == MAX_FIELDS {
            return Err(Refusal::bad_request(format!(
                "the query or form has more than {MAX_FIELDS} fields"
            )));
        }
        fields.push((name, text(parts.next().unwrap_or(b""))?));
    }
    Ok(fields)
}

fn decode(raw: &[u8]) -> Option<String> {
    if escaped_bytes(raw).any(|byte| byte.is_none()) {
        return None;
    }
    percent_decode(raw).decode_utf8().ok().map(Into::into)
}

/// Yields the byte that each `%` escape encodes, or `None` for an invalid escape.
fn escaped_bytes(raw: &[u8]) -> impl Iterator<Item = Option<u8>> {
    raw.split(|byte| *byte == b'%').skip(1).map(|rest| {
        let [high, low] = rest.first_chunk()?.map(|digit| char::from(digit).to_digit(16));
        u8::try_from(high? * 16 + low?).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_canonical_paths_are_read() {
        let hostile = [
            "/a/../b",
            "/a/./b",
            "/a//b",
            "/a/%2e%2e/b",
            "/a%2Fb",
            "/a%5Cb",
            "/%61",
            "/a;x=1",
            "/a%00",
            "/a%252F",
            "/a%zz",
            "/a%ff",
            "/a%3Fb",
            "/..%20/b",
        ];
        for path in hostile {
            assert!(parse_segments(path).is_err(), "{path}");
        }
        let read = parse_segments("/users/a%40b.example/%E5%BA%93+1/").unwrap();
        assert_eq!(read, ["users", "a@b.example", "库+1", ""]);
        assert_eq!(path(&read), "/users/a@b.example/%E5%BA%93%2B1/");
    }

    #[test]
    fn only_canonical_resource_uris_are_read() {
        let hostile = [
            "FILE:///a",
            "file:///a/../b",
            "file:///%61",
            "file:///a%2Fb",
            "file:////a",
            "file:/a",
            "file://localhost/a",
            "db://a//b",
            "db://a\\b",
            " db://a",
            "db://a\t",
            "https:a",
            "db://@a/b",
            "db://a:/b",
            "https://a:443/",
            "https://ａ/",
            "http://0x7f.1/",
            "https://u@a/",
            "/a",
        ];
        for uri in hostile {
            assert!(parse_resource_uri(uri).is_err(), "{uri}");
        }
        assert_eq!(
            parse_resource_uri("file:///my%20docs/a?x=%20").unwrap(),
            "file:///my docs/a?x= "
        );
        assert!(
            parse_resource_uri("https://a.example:8443/b").is_ok()
                && parse_resource_uri("file://documents/a").is_ok()
        );
        assert_eq!(parse_resource_uri("urn:isbn:1").unwrap(), "urn:isbn:1");
    }

    #[test]
    fn only_plain_fields_are_read() {
        for query in ["a=1;b=2", "+a=1", "a=%ff", "a=%u0041"] {
            assert!(parse_fields(query.as_bytes()).is_err(), "{query}");
        }
        let pairs = [("a", "x y+z=1"), ("b", "")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        assert_eq!(parse_fields(b"a=x+y%2Bz=1&&b").unwrap(), pairs);
    }
}
