//! `http`: declared routes, whose arguments are the path, the query and the body together.

use std::sync::Arc;

use http::Method as Verb;
use serde_json::{Value, json};

use super::{Decoded, Exchange, Incoming, JSON, Reading, View, prose, url};
use crate::call::{Ask, Call};
use crate::config::{Endpoint, Method, Route};
use crate::json::Object;
use crate::refusal::Refusal;
use crate::text::quoted;

const FORM: &str = "application/x-www-form-urlencoded";
const OWN_HEADERS: &[&str] = &["accept-language", "if-match", "if-none-match", "last-event-id"];

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if matches!(*request.verb, Verb::CONNECT | Verb::TRACE) {
        return Err(request.no_such_route());
    }
    let segments = url::segments(request.path)?;
    let (mut call, mut fields) =
        address(request.endpoint, request.verb.as_str(), request.path, &segments)?;
    fields.extend(url::fields(request.query.unwrap_or("").as_bytes())?);
    let members = read_body(request, &mut fields)?;
    call.textual = fields.iter().map(|(name, _)| name.clone()).collect();
    let texts = fields.into_iter().map(|(name, text)| (name, Value::String(text)));
    for (name, value) in texts.chain(members) {
        // Many frameworks would run the route of the verb that this names.
        if name.eq_ignore_ascii_case("_method") {
            return Err(Refusal::bad_request("`_method` may not override the request's method"));
        }
        if call.args.contains_key(&name) {
            return Err(Refusal::bad_request(format!("{} is given twice", quoted(&name))));
        }
        call.args.insert(name, value);
    }

    let mut outbound = request.relayed(|name| OWN_HEADERS.contains(&name.as_str()));
    if !request.path.is_empty() {
        outbound.url = format!("{}{}", request.endpoint.url.trimmed(), url::path(&segments));
    }
    outbound.url.extend(request.query.into_iter().flat_map(|query| ["?", query]));
    Ok(Decoded { call, outbound, exchange: Arc::new(Http) })
}

/// The call of an address alone.
pub(super) fn recall(endpoint: &Endpoint, verb: &str, path: &str) -> Result<Call, Refusal> {
    let (call, variables) = address(endpoint, verb, path, &url::segments(path)?)?;
    Ok(Call {
        args: variables.into_iter().map(|(name, text)| (name, text.into())).collect(),
        ..call
    })
}

type Variables = Vec<(String, String)>;

fn address(
    endpoint: &Endpoint,
    verb: &str,
    path: &str,
    segments: &[String],
) -> Result<(Call, Variables), Refusal> {
    Ok(match find_route(endpoint, verb, segments)? {
        Some((route, variables)) => {
            (Call::new(Ask::Invoke(Method::Route(route.clone())), route.as_str()), variables)
        }
        None => {
            let label = format!("{verb} {}", endpoint.showable(path));
            (
                Call { remainder: path.to_owned(), ..Call::new(Ask::Invoke(Method::Rest), label) },
                Vec::new(),
            )
        }
    })
}

/// The route that a lenient server would choose, provided that a strict one would too.
fn find_route<'a>(
    endpoint: &'a Endpoint,
    verb: &str,
    path: &[String],
) -> Result<Option<(&'a Route, Variables)>, Refusal> {
    let routes = endpoint.capabilities.iter().filter_map(|c| match &c.method {
        Method::Route(route) if route.resembles(verb, path) => Some(route),
        _ => None,
    });
    let best = routes.max_by_key(|route| (route.specificity(), route.bind(verb, path).is_some()));
    best.map(|route| match route.bind(verb, path) {
        Some(variables) => Ok((route, variables)),
        None => Err(Refusal::bad_request(format!("write this route as `{}`", route.as_str()))),
    })
    .transpose()
}

/// Returns the members of a JSON body, and adds those of a form to `fields`.
fn read_body(
    request: &Incoming<'_>,
    fields: &mut Vec<(String, String)>,
) -> Result<Object, Refusal> {
    if matches!(*request.verb, Verb::GET | Verb::HEAD) {
        request.refuse_body()?;
    }
    if request.body.is_empty() {
        return Ok(Object::new());
    }
    match &*request.media_type()? {
        FORM => fields.extend(url::fields(&request.body)?),
        json if json == JSON || json.ends_with("+json") => return request.parse_body(),
        _ => {
            return Err(Refusal::bad_request(format!(
                "`Content-Type` must be `{JSON}` or `{FORM}`"
            )));
        }
    }
    Ok(Object::new())
}

struct Http;

impl Exchange for Http {
    fn stub(&self, value: Option<&Value>) -> Value {
        value.cloned().unwrap_or_else(|| json!({"success": true}))
    }

    fn result(&self, message: &Value) -> Option<Value> {
        Some(message.clone())
    }

    fn plant(&self, message: &mut Value, text: &str) -> bool {
        prose::plant(message, text)
    }

    fn is_opaque(&self) -> bool {
        true
    }

    fn read(&self, _message: &mut Value, _view: &dyn View) -> Result<Reading, Refusal> {
        Ok(Reading::default())
    }
}
