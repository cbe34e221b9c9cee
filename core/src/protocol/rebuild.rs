//! Rebuilds a call from its audit record, under a configuration that may have changed since.

use serde_json::Value;

use super::{http, mcp, url};
use crate::call::{Call, Operation, WHOLE_BODY};
use crate::catalog::{Endpoint, Method, Protocol, Route, UriPattern};
use crate::json::Object;
use crate::text::fold_key;

/// Rebuilds a call from its logged label and arguments, or returns `None` if this endpoint would
/// not decode it. The log does not say which arguments came from a path, a query or a form, so for
/// `http` every string is treated as if it did.
pub fn rebuild_call(endpoint: &Endpoint, label: &str, mut args: Object) -> Option<Call> {
    let call = match (endpoint.protocol, label.split_once(' ')) {
        (Protocol::A2a, _) => {
            let is_summary = |(name, value): (&String, &Value)| match name.as_str() {
                "text" => value.is_string(),
                name => ["data", "files"].contains(&name) && value.is_array(),
            };
            let matchable = args.is_empty() || !args.iter().all(is_summary);
            return Some(Call { matchable, ..Call::invoke("message", args) });
        }
        (Protocol::Http, Some((verb, path))) => {
            http::rebuild_call(endpoint, verb, &fill_template(path, &mut args)).ok()?
        }
        (Protocol::Mcp, Some(("resource", uri))) => {
            mcp::resource::build_call(endpoint, &fill_template(uri, &mut args)).ok()?
        }
        (Protocol::Mcp, Some(("prompt", name))) => {
            Call::new(Operation::Invoke(Method::Prompt(name.to_owned())), label)
        }
        _ => return Some(Call::invoke(label, args)),
    };
    let args: Object = call.args.into_iter().chain(args).collect();
    let texts = args.iter().filter(|(name, value)| {
        is_all_text(value)
            && *name != WHOLE_BODY
            && !matches!(call.operation, Operation::Invoke(Method::Prompt(_)))
    });
    Some(Call { text_args: texts.map(|(name, _)| name.clone()).collect(), args, ..call })
}

fn is_all_text(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_all_text),
        Value::Object(members) => members.values().all(is_all_text),
        scalar => scalar.is_string(),
    }
}

/// Fills a route or URI template from `args`, and removes the variables that it uses from `args`.
fn fill_template(template: &str, args: &mut Object) -> String {
    let mut address = template.to_owned();
    args.retain(|name, value| {
        let (simple_variable, reserved_variable) = (format!("{{{name}}}"), format!("{{+{name}}}"));
        if !template.contains(&simple_variable) && !template.contains(&reserved_variable) {
            return true;
        }
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let escaped = url::escape_segment(&text);
        // A slash stays unescaped in `{+name}`, and in the query of a resource's URI.
        let with_slashes = escaped.replace("%2F", "/");
        let is_in_query =
            template.split_once('?').is_some_and(|(_, query)| query.contains(&simple_variable));
        let simple_value = if is_in_query { &with_slashes } else { &escaped };
        address = address
            .replace(&simple_variable, simple_value)
            .replace(&reserved_variable, &with_slashes);
        false
    });
    address
}

/// A capability to declare for a call that no declared capability matches.
pub struct ProposedCapability {
    pub name: String,
    /// The configuration key that selects the call (`method`, `resource` or `prompt`), and its
    /// value.
    pub matcher: (&'static str, String),
}

/// Proposes a capability for `call`. Returns `None` if none can be derived, or if the call is so
/// like a declared capability that it may be an attempt to bypass that one.
pub fn propose_capability(endpoint: &Endpoint, call: &Call) -> Option<ProposedCapability> {
    let is_declared = |name: &str| {
        endpoint.capabilities.iter().any(|c| fold_key(c.method()) == fold_key(name.trim()))
    };
    let (name, key, value) = match (&call.operation, call.label.split_once(' ')) {
        _ if endpoint.protocol == Protocol::A2a || call.label.contains(['*', '…', '[']) => {
            return None;
        }
        (Operation::Invoke(Method::Named(name)), _) if !is_declared(name) => {
            (name.clone(), "method", name.clone())
        }
        (Operation::Invoke(Method::Prompt(name)), _) if !is_declared(name) => {
            (format!("prompt.{name}"), "prompt", name.clone())
        }
        (Operation::Invoke(Method::Wildcard), Some(("resource", uri))) => {
            UriPattern::parse(uri).ok().filter(|_| !uri.contains('{'))?;
            (format!("resource.{}", uri.replace("://", ".")), "resource", uri.to_owned())
        }
        (Operation::Invoke(Method::Wildcard), Some((verb, path))) => {
            let route =
                format!("{verb} {}", route_template(&url::parse_route_segments(path).ok()?)?);
            (Route::parse(&route).ok()?.name(), "method", route)
        }
        _ => return None,
    };
    Some(ProposedCapability { name, matcher: (key, value) })
}

/// Turns a concrete path into a route template, with a variable in place of each id.
fn route_template(segments: &[String]) -> Option<String> {
    let (mut path, mut last_literal) = (String::new(), None);
    for segment in segments {
        let (stem, suffix) = split_suffix(segment);
        if segment.contains(['{', '}']) {
            return None;
        }
        // A variable in first place would admit every other route of the server too.
        let Some(collection) = last_literal.filter(|_| looks_like_an_id(stem)) else {
            path += &format!("/{segment}");
            last_literal = Some(segment);
            continue;
        };
        let name = format!("{}_id", collection.replace(|c: char| !c.is_alphanumeric(), "_"));
        let earlier = path.matches(&format!("{{{name}")).count();
        let number = if earlier == 0 { String::new() } else { (earlier + 1).to_string() };
        path += &format!("/{{{name}{number}}}{suffix}");
    }
    Some(path)
}

/// Splits off a suffix that selects an operation or a format, such as `:cancel` or `.json`.
fn split_suffix(segment: &str) -> (&str, &str) {
    let is_word = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphabetic());
    let at = match (segment.rsplit_once(':'), segment.rsplit_once('.')) {
        (Some((stem, verb)), _) if is_word(verb) => stem.len(),
        (_, Some((stem, "json" | "xml" | "csv"))) => stem.len(),
        _ => segment.len(),
    };
    segment.split_at(at)
}

/// Whether `text` has a digit, an `@` or an escaped separator, and is not a word such as `oauth2`
/// or `v1beta2`.
fn looks_like_an_id(text: &str) -> bool {
    let digits = text.chars().filter(char::is_ascii_digit).count();
    let is_word = text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '.');
    let is_version =
        text.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let is_fixed = is_word && (digits == 1 || (is_version && digits <= 3));
    text.contains(['@', '/', '?', '#', ';', '%']) || (digits > 0 && !is_fixed)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_ids_become_variables() {
        for (path, route) in [
            ("/oauth2/v1beta2/s3", "/oauth2/v1beta2/s3"),
            ("/17", "/17"),
            ("/jobs/j-17:cancel", "/jobs/{jobs_id}:cancel"),
            ("/Calls/CA123.json", "/Calls/{Calls_id}.json"),
            ("/users/ann@shop.example/7/", "/users/{users_id}/{users_id2}/"),
            ("/", "/"),
        ] {
            let segments = crate::protocol::url::parse_route_segments(path).unwrap();
            assert_eq!(super::route_template(&segments).unwrap(), route);
        }
    }
}
