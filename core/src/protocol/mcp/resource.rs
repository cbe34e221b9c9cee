//! Matches a resource's URI against the patterns of the declared capabilities.

use crate::call::{Call, Operation};
use crate::catalog::{Endpoint, Method, UriPattern};
use crate::protocol::url;
use crate::refusal::Refusal;

/// Builds the call that reads the resource at `uri`.
pub(in crate::protocol) fn build_call(endpoint: &Endpoint, uri: &str) -> Result<Call, Refusal> {
    let (method, variables) = resolve(endpoint, uri)?;
    // The values of variables are among the arguments, where they can be redacted.
    let shown = match &method {
        Method::Resource(pattern) if !variables.is_empty() => pattern.as_str(),
        _ => endpoint.redact_address(uri),
    };
    let label = format!("resource {shown}");
    Ok(Call {
        text_args: variables.iter().map(|(name, _)| name.clone()).collect(),
        args: variables.into_iter().map(|(name, value)| (name, value.into())).collect(),
        content_id: uri.to_owned(),
        ..Call::new(Operation::Invoke(method), label)
    })
}

/// Returns the pattern that a lenient server would choose, with the values of its variables.
/// Refuses the URI if a strict server would not choose the same one.
pub(crate) fn resolve(
    endpoint: &Endpoint,
    uri: &str,
) -> Result<(Method, Vec<(String, String)>), Refusal> {
    let uri = url::parse_resource_uri(uri)?;
    let candidates = patterns(endpoint).filter(|pattern| pattern.matches_leniently(&uri));
    let best = candidates.max_by_key(|p| (p.specificity(), p.bind(&uri).is_some()));
    // Some servers ignore a file's host, so it counts only where a pattern spells one out.
    let has_file_host =
        |text: &str| text.strip_prefix("file://").is_some_and(|rest| !rest.starts_with(['/', '*']));
    if has_file_host(&uri) && !best.is_some_and(|pattern| has_file_host(pattern.as_str())) {
        return Err(Refusal::bad_request(
            "some servers ignore the host of a file URI, so write it as file:///path",
        ));
    }
    let Some(best) = best else {
        return Ok((Method::Wildcard, Vec::new()));
    };
    let variables = best.bind(&uri).ok_or_else(|| {
        Refusal::bad_request(format!(
            "only some servers would take this URI for `{}`, so write it exactly that way",
            best.as_str()
        ))
    })?;
    Ok((Method::Resource(best.clone()), variables))
}

pub(super) fn patterns(endpoint: &Endpoint) -> impl Iterator<Item = &UriPattern> {
    endpoint.capabilities.iter().filter_map(|capability| match &capability.method {
        Method::Resource(pattern) => Some(pattern),
        _ => None,
    })
}

/// Returns a sample URI that matches a server's template, and that no capability would name
/// literally.
pub fn example_uri(template: &str) -> String {
    let mut pieces = template.split('{');
    let mut uri = pieces.next().unwrap_or("").to_owned();
    for piece in pieces {
        let (expression, literal) = piece.split_once('}').unwrap_or((piece, ""));
        match expression.chars().next() {
            Some('?' | '&' | '#' | ';') => {}
            Some('/') => uri += "/~",
            _ => uri += "~",
        }
        uri += literal;
    }
    uri
}
