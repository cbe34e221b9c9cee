//! Matches a path to a declared route, and refuses paths that servers could route differently.

use crate::call::{Call, Operation};
use crate::catalog::{Endpoint, Method, Route};
use crate::refusal::Refusal;

/// Builds a call from the method and path alone, with the route's variables as its arguments. If
/// the declared route differs by a trailing slash, `segments` is changed to match it.
pub(super) fn build_call(
    endpoint: &Endpoint,
    verb: &str,
    path: &str,
    segments: &mut Vec<String>,
) -> Result<Call, Refusal> {
    let route = find_route(endpoint, verb, segments);
    check_unambiguous(endpoint, verb, segments, route)?;
    let Some(route) = route else {
        let label = format!("{verb} {}", endpoint.redact_address(path));
        return Ok(Call {
            content_id: path.to_owned(),
            ..Call::new(Operation::Invoke(Method::Wildcard), label)
        });
    };
    if route.bind(verb, segments).is_none() && segments.pop_if(|last| last.is_empty()).is_none() {
        segments.push(String::new());
    }
    // A lenient server would choose this route, so a strict one must too.
    let variables = route
        .bind(verb, segments)
        .ok_or_else(|| Refusal::bad_request(format!("only some servers would take this path for the route `{}`, so write it exactly that way", route.as_str())))?;
    Ok(Call {
        text_args: variables.iter().map(|(name, _)| name.clone()).collect(),
        args: variables.into_iter().map(|(name, text)| (name, text.into())).collect(),
        ..Call::new(Operation::Invoke(Method::Route(route.clone())), route.as_str())
    })
}

fn find_route<'a>(endpoint: &'a Endpoint, verb: &str, path: &[String]) -> Option<&'a Route> {
    let routes = endpoint.capabilities.iter().filter_map(|c| match &c.method {
        Method::Route(route) if route.matches_leniently(verb, path) => Some(route),
        _ => None,
    });
    routes.max_by_key(|route| (route.specificity(), route.bind(verb, path).is_some()))
}

/// Refuses a path that matches another route once it is decoded. Many servers decode a path before
/// they route it, and some proxies pass it on decoded.
fn check_unambiguous(
    endpoint: &Endpoint,
    verb: &str,
    segments: &[String],
    route: Option<&Route>,
) -> Result<(), Refusal> {
    if !segments.iter().any(|segment| segment.contains(['/', '?', '#', ';'])) {
        return Ok(());
    }
    let decoded = segments.join("/");
    let before_query = decoded.split(['?', '#']).next().unwrap_or("");
    for candidate in [&decoded, before_query] {
        for terminators in [&[][..], &[';']] {
            let pieces = candidate.split('/').filter_map(|piece| piece.split(terminators).next());
            let pieces: Vec<String> = pieces.filter(|it| !it.is_empty()).map(Into::into).collect();
            if find_route(endpoint, verb, &pieces).is_some_and(|other| Some(other) != route) {
                return Err(Refusal::bad_request(
                    "a server that decodes this path before routing it would run another route",
                ));
            }
        }
    }
    Ok(())
}
