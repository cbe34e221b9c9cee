//! The `http` protocol: declared routes, whose arguments come from the path, the query and the
//! body.

mod body;
pub(super) mod fields;
mod route;

use std::sync::Arc;

use http::Method as Verb;
use serde_json::{Value, json};

use super::{Address, CallerView, Decoded, Exchange, Incoming, OutputSchemas, ReplyAnalysis, url};
use crate::call::{Call, IN_BODY};
use crate::catalog::Endpoint;
use crate::refusal::Refusal;
use crate::text::quoted;

const PROTOCOL_HEADERS: &[&str] =
    &["accept-language", "if-match", "if-none-match", "last-event-id"];

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if matches!(*request.verb, Verb::CONNECT | Verb::TRACE) {
        return Err(request.no_such_route());
    }
    let (endpoint, mut segments) = (request.endpoint, url::parse_route_segments(request.path)?);
    let mut call = route::build_call(endpoint, request.verb.as_str(), request.path, &mut segments)?;
    let variables = call.text_args.clone();
    let query = request.query.map(url::escape_ambiguous);
    let in_query =
        fields::to_arguments(url::parse_fields(query.as_deref().unwrap_or("").as_bytes())?)?;
    add_arguments(&mut call, in_query, true, request.address)?;

    let body = body::read(request)?;
    let is_redacted =
        |name: &str| endpoint.capabilities.iter().any(|capability| capability.redacts(name));
    // A rename has the old name in the path and the new one in the body, under the same key.
    let in_body = body.args.into_iter().map(|(name, value)| {
        let differs = variables.contains(&name) && !is_same_value(call.args.get(&name), &value);
        (if differs && !is_redacted(&name) { format!("{IN_BODY}{name}") } else { name }, value)
    });
    let in_body: Vec<_> = in_body.collect();
    add_arguments(&mut call, in_body, body.is_form, request.address)?;
    call.content_id += &body.digest;
    if !body.digest.is_empty() {
        call.unread_body = request.body.clone();
    }

    let mut outbound = request.to_outbound(|name| PROTOCOL_HEADERS.contains(&name.as_str()));
    if !request.path.is_empty() {
        outbound.url = format!("{}{}", request.address.url.to_base_url(), url::path(&segments));
    }
    outbound.url.extend(query.iter().flat_map(|query| ["?", query]));
    Ok(Decoded { call, outbound, exchange: Arc::new(Http) })
}

/// Builds a call from the method and path alone, as an audit record has them.
pub(super) fn rebuild_call(endpoint: &Endpoint, verb: &str, path: &str) -> Result<Call, Refusal> {
    route::build_call(endpoint, verb, path, &mut url::parse_route_segments(path)?)
}

fn add_arguments(
    call: &mut Call,
    arguments: impl IntoIterator<Item = (String, Value)>,
    are_text: bool,
    address: &Address,
) -> Result<(), Refusal> {
    for (name, value) in arguments {
        // Many frameworks would run the route of the verb that this names. PHP reads `.` as `_`.
        if name.replace('.', "_").eq_ignore_ascii_case("_method") {
            return Err(method_override_error());
        }
        if are_text && address.query.as_ref().is_some_and(|fixed| fixed.has(&name)) {
            return Err(Refusal::bad_request(format!(
                "the gateway sets {} itself, so the request may not include it",
                quoted(&name)
            )));
        }
        match call.args.get(&name) {
            None => {
                if are_text {
                    call.text_args.push(name.clone());
                }
                call.args.insert(name, value);
            }
            known if is_same_value(known, &value) => {}
            Some(_) => {
                let name = quoted(&name);
                return Err(Refusal::bad_request(format!(
                    "{name} is given twice, with different values"
                )));
            }
        }
    }
    Ok(())
}

/// Whether two values of one argument agree. `known` comes from a path or a query, so the string
/// `"17"` equals the number `17`.
fn is_same_value(known: Option<&Value>, other: &Value) -> bool {
    match (known, other) {
        (Some(Value::String(text)), Value::Number(_) | Value::Bool(_)) => {
            let written = other.to_string();
            *text == written
        }
        _ => known == Some(other),
    }
}

fn method_override_error() -> Refusal {
    Refusal::bad_request("`_method` may not override the request's method")
}

struct Http;

impl Exchange for Http {
    fn stub(&self, value: Option<&Value>, _: OutputSchemas<'_>) -> Value {
        value.cloned().unwrap_or_else(|| json!({"success": true}))
    }

    fn extract_result(&self, message: &Value) -> Option<Value> {
        Some(message.clone())
    }

    fn is_opaque(&self) -> bool {
        true
    }

    fn read(&self, _message: &mut Value, _view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal> {
        Ok(ReplyAnalysis::default())
    }
}
