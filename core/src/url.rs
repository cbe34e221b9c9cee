//! Parses the URLs in the file, including the allowlists of those that a caller may name.

use http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::bytes::Regex;

use crate::redact::MIN_SECRET_LEN;
use crate::text::fold_key;
use crate::yaml::{Diagnostic, Node};

/// The characters that are escaped when a URL is nested in the query of another.
const NESTED_URL_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// An `http` or `https` address, without a user, a query or a fragment.
#[derive(Clone)]
pub struct Url {
    /// The scheme, host and port in lower case, without the scheme's default port.
    pub origin: String,
    pub path: String,
}

impl Url {
    pub fn read(node: &Node) -> Result<Self, Diagnostic> {
        Self::read_text(node, node.text()?.trim())
    }

    /// Reads an agent's URL, which may have a query. Values that may be credentials are added to
    /// `secrets`.
    pub fn read_with_query(
        node: &Node,
        secrets: &mut Vec<String>,
    ) -> Result<(Self, Option<FixedQuery>), Diagnostic> {
        let Some((address, query)) = node.text()?.trim().split_once('?') else {
            return Ok((Self::read(node)?, None));
        };
        let url = Self::read_text(node, address).map_err(Diagnostic::without_excerpt)?;
        if !query.bytes().all(|byte| byte.is_ascii_graphic() && !b"#\"<>".contains(&byte)) {
            return Err(node
                .diagnostic("the query of this address has a space, a `#` or another character that needs an escape")
                .help("percent-encode it, as in `%20` for a space")
                .without_excerpt());
        }
        let (mut names, mut patterns) = (Vec::new(), Vec::new());
        for field in query.split('&') {
            let Some((name, value)) = url::form_urlencoded::parse(field.as_bytes()).next() else {
                continue;
            };
            names.push(fold_key(name.split('[').next().unwrap_or("")));
            // `api-version=2024-10-21` is no secret, and the date may stand in any call.
            if value.len() >= MIN_SECRET_LEN && !fold_key(&name).ends_with("version") {
                let written = field.split_once('=').map_or(field, |(_, value)| value);
                let reencoded = utf8_percent_encode(written, NESTED_URL_ENCODE_SET).to_string();
                let encodings = [written, &value, &reencoded].map(regex::escape).join("|");
                patterns.push(format!("{}(?:=|%3[Dd])(?:{encodings})", regex::escape(&name)));
                secrets.extend([written.to_owned(), value.into_owned()]);
            }
        }
        let secret_fields = (!patterns.is_empty()).then(|| Regex::new(&patterns.join("|")));
        let secret_fields = secret_fields
            .transpose()
            .map_err(|_| node.diagnostic("this query is too long").without_excerpt())?;
        Ok((
            url,
            (!names.is_empty()).then(|| FixedQuery {
                text: query.to_owned(),
                names,
                secret_fields,
            }),
        ))
    }

    fn read_text(node: &Node, text: &str) -> Result<Self, Diagnostic> {
        if text.contains(['@', '?', '#']) {
            return Err(node
                .diagnostic("this address has a user name, a query or a fragment")
                .help("leave them out; credentials for an upstream go in `headers`")
                .without_excerpt());
        }
        Self::parse(text).ok_or_else(|| {
            node.diagnostic("this is not an http or https address")
                .help("write the full URL, such as `http://127.0.0.1:9001/mcp`")
        })
    }

    /// Parses a URL and drops its query. It accepts only text in which every URL parser finds the
    /// same host.
    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok().filter(|_| !text.contains('\\'))?;
        let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
        let default_port = match scheme {
            "http" => 80,
            "https" => 443,
            _ => return None,
        };
        let (host, port) = (authority.host(), authority.port_u16());
        let expected_authority =
            port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        let port = port.filter(|port| *port != default_port).map(|port| format!(":{port}"));
        let origin = format!("{scheme}://{}{}", host.to_lowercase(), port.unwrap_or_default());
        (!host.is_empty() && expected_authority == authority.as_str())
            .then(|| Self { origin, path: uri.path().to_owned() })
    }

    pub fn to_full_url(&self) -> String {
        [self.origin.as_str(), &self.path].concat()
    }

    /// The address without a final slash, ready to have a path appended.
    pub fn to_base_url(&self) -> String {
        format!("{}{}", self.origin, self.path.trim_end_matches('/'))
    }

    /// What `path` adds to this address's path, if it is at or below it.
    pub fn strip_base_path<'a>(&self, path: &'a str) -> Option<&'a str> {
        if path == self.path {
            return Some("");
        }
        let rest = path.strip_prefix(self.path.trim_end_matches('/'))?;
        (rest.is_empty() || rest.starts_with('/')).then_some(rest)
    }

    pub fn host(&self) -> &str {
        strip_port(self.origin.split_once("://").map_or("", |(_, authority)| authority))
    }

    pub fn is_loopback(&self) -> bool {
        is_loopback(self.host())
    }
}

pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    address.map_or(host == "localhost", |address| address.is_loopback())
}

/// The query in an agent's `url`, which is added to every request and may hold a credential.
#[derive(Clone)]
pub struct FixedQuery {
    pub text: String,
    /// The field names, in the form in which lenient servers compare them.
    names: Vec<String>,
    /// Matches the fields that may be credentials.
    pub secret_fields: Option<Regex>,
}

impl FixedQuery {
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(&fold_key(name))
    }
}

/// The address of a service that the gateway posts to. Its query may hold a credential.
pub fn read_service_url(node: &Node, secrets: &mut Vec<String>) -> Result<String, Diagnostic> {
    let text = node.text()?.trim();
    if Url::parse(text).is_none() {
        return Err(node
            .diagnostic("this is not an http or https address")
            .help("write the full URL without a user name, such as `http://127.0.0.1:9100/path`")
            .without_excerpt());
    }
    secrets.extend(text.split_once('?').map(|(_, query)| query.to_owned()));
    Ok(text.to_owned())
}

/// `host:port` without the port.
pub fn strip_port(authority: &str) -> &str {
    match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => authority,
    }
}
