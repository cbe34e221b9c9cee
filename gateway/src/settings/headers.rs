//! Reads the headers that the file tells the gateway to send or to pass on.

use http::{HeaderMap, HeaderName, HeaderValue};
use reachgate_core::catalog::SUBJECT_PLACEHOLDER;
use reachgate_core::yaml::{Diagnostic, Key, Node};

/// Reads `headers` for a service that is not an agent.
pub(super) fn read_fixed_headers(
    node: &Node,
    secrets: &mut Vec<String>,
) -> Result<HeaderMap, Diagnostic> {
    let read = |(key, node): &(Key, Node)| {
        read_header(key, node, secrets).map(|(name, value, _)| (name, value))
    };
    let headers = node.entries().and_then(|entries| entries.iter().map(read).collect());
    headers.map_err(Diagnostic::without_excerpt)
}

pub(super) fn read_header(
    key: &Key,
    node: &Node,
    secrets: &mut Vec<String>,
) -> Result<(HeaderName, HeaderValue, String), Diagnostic> {
    let name = parse_header_name(&key.name).map_err(|message| key.location.diagnostic(message))?;
    let text = node.scalar_text()?.trim().replace("{{ subject }}", SUBJECT_PLACEHOLDER);
    let mut value = HeaderValue::from_str(&text)
        .map_err(|_| node.diagnostic(format!("the value of `{name}` is not one line of text")))?;
    value.set_sensitive(true);
    // In `Bearer abc`, the secret is the last word.
    secrets.extend(
        text.split(SUBJECT_PLACEHOLDER)
            .filter_map(|part| Some(part.rsplit(' ').next()?.to_owned())),
    );
    Ok((name, value, text))
}

pub(super) fn read_passed_header(node: &Node) -> Result<HeaderName, Diagnostic> {
    match parse_header_name(node.text()?).map_err(|message| node.diagnostic(message))? {
        http::header::AUTHORIZATION => Err(node
            .diagnostic("a caller's credential is never passed on")
            .help("give the upstream a credential of its own in `headers`")),
        name => Ok(name),
    }
}

fn parse_header_name(text: &str) -> Result<HeaderName, String> {
    const FRAMING: &[&str] = &[
        "connection",
        "content-encoding",
        "content-length",
        "content-type",
        "accept-encoding",
        "expect",
        "host",
        "keep-alive",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    let name = HeaderName::try_from(text).map_err(|_| "this is not the name of a header")?;
    if name.as_str().starts_with("reach-") || FRAMING.contains(&name.as_str()) {
        return Err(format!("the gateway sets or removes `{text}` itself"));
    }
    Ok(name)
}
