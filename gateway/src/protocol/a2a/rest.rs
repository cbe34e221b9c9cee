//! A2A's HTTP+JSON binding.
//!
//! Routes must be spelled exactly, because servers differ in whether they accept `%3A` for `:`,
//! another case or a trailing slash.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::Request;
use super::operation::{Dialect, Operation};
use crate::json::Object;
use crate::protocol::normalize::Layout;
use crate::protocol::{Incoming, JSON, Outbound, url};
use crate::refusal::{Refusal, StandardError};

pub(super) const VERSION: &str = "A2A-Version";
const WEBHOOKS: &str = "pushNotificationConfigs";

/// Returns the query to forward with a JSON-RPC request. Any field but `A2A-Version` is refused,
/// because it could select another agent.
pub(super) fn version_query(incoming: &Incoming<'_>) -> Result<String, Refusal> {
    let fields = url::fields(incoming.query.unwrap_or("").as_bytes())?;
    if fields.iter().any(|(name, _)| name != VERSION) {
        return Err(incoming.no_such_route());
    }
    Ok(url::query(&fields))
}

/// An operation, with the ids of the task and the webhook in its path.
struct Route<'a>(Operation, Option<&'a str>, Option<&'a str>);

/// Reads a request whose route is below one of `bases`, and sets the URL and body of `outbound`.
pub(super) fn read(
    incoming: &Incoming<'_>,
    bases: &[String],
    outbound: &mut Outbound,
) -> Result<Request, Refusal> {
    let tenant = incoming.endpoint.tenant.as_deref();
    let below = |base: &String| {
        let path = incoming.path.strip_prefix(base.trim_end_matches('/'))?.strip_prefix('/')?;
        let segments: Vec<&str> = path.split('/').collect();
        let (dialect, segments) = match segments.as_slice() {
            [first, rest @ ..] if Some(*first) == tenant => (Dialect::Current, rest),
            _ if tenant.is_some() => return None,
            ["v1", rest @ ..] => (Dialect::LegacyRest, rest),
            all => (Dialect::Current, all),
        };
        Some((dialect, route(incoming.verb.as_str(), segments, dialect)?))
    };
    let (dialect, Route(operation, task, webhook)) =
        bases.iter().find_map(below).ok_or_else(|| incoming.no_such_route())?;
    url::segments(incoming.path)?;
    let (task, webhook) = (task.map(id).transpose()?, webhook.map(id).transpose()?);

    let layout = layout(operation, dialect);
    let mut params = read_body(incoming)?;
    if !layout.fits(&params) {
        outbound.body = layout.apply(&incoming.body)?;
        params = Incoming { body: outbound.body.clone(), ..incoming.clone() }.parse_body()?;
    }
    let mut fields = Vec::new();
    for (key, text) in url::fields(incoming.query.unwrap_or("").as_bytes())? {
        if let Some(name) = layout.name_of(&key) {
            if params.insert(name.to_owned(), typed(name, text.clone())).is_some() {
                return Err(Refusal::bad_request(format!("`{name}` is given twice")));
            }
            fields.push((name.to_owned(), text));
        } else if key == VERSION {
            fields.push((key, text));
        }
    }
    outbound.url = incoming.endpoint.url.trimmed() + incoming.path + &url::query(&fields);
    if let Some(task) = &task
        && dialect == Dialect::LegacyRest
    {
        unwrap_resource_names(&mut params, task)?;
    }
    let (task_key, webhook_key) = super::tasks::id_keys(operation, dialect);
    for (key, id) in
        [(task_key, task), (webhook_key, webhook), ("tenant", tenant.map(str::to_owned))]
    {
        let Some(id) = id.map(Value::String) else { continue };
        if params.insert(key.to_owned(), id.clone()).is_some_and(|other| other != id && other != "")
        {
            return Err(conflict(key));
        }
    }
    Ok(Request { operation, dialect, params, is_rest: true })
}

/// The known fields of a request. A 0.3 body also has resource names for its task and webhook.
fn layout(operation: Operation, dialect: Dialect) -> Layout {
    let layout = super::layout(operation, dialect);
    if dialect != Dialect::LegacyRest || matches!(operation, Operation::Send | Operation::Stream) {
        return layout;
    }
    let named = layout.and(&["name", "parent", "configId"]);
    match operation {
        Operation::CreateWebhook => named.clone().with("config", named),
        _ => named,
    }
}

fn route<'a>(verb: &str, segments: &[&'a str], dialect: Dialect) -> Option<Route<'a>> {
    let plain = |operation| Route(operation, None, None);
    let is_current = dialect == Dialect::Current;
    Some(match (verb, segments) {
        ("POST", ["message:send"]) => plain(Operation::Send),
        ("POST", ["message:stream"]) => plain(Operation::Stream),
        ("GET", ["tasks"]) if is_current => plain(Operation::ListTasks),
        ("GET", ["extendedAgentCard"]) if is_current => plain(Operation::ExtendedCard),
        ("GET", ["card"]) if !is_current => plain(Operation::ExtendedCard),
        (_, ["tasks", last]) => match (verb, last.rsplit_once(':')) {
            ("POST", Some((task, "cancel"))) => Route(Operation::CancelTask, Some(task), None),
            ("GET" | "POST", Some((task, "subscribe"))) => {
                Route(Operation::Subscribe, Some(task), None)
            }
            ("GET", _) => Route(Operation::GetTask, Some(last), None),
            _ => return None,
        },
        ("POST", ["tasks", task, WEBHOOKS]) => Route(Operation::CreateWebhook, Some(task), None),
        ("GET", ["tasks", task, WEBHOOKS]) => Route(Operation::ListWebhooks, Some(task), None),
        ("GET", ["tasks", task, WEBHOOKS, id]) => {
            Route(Operation::GetWebhook, Some(task), Some(id))
        }
        ("DELETE", ["tasks", task, WEBHOOKS, id]) => {
            Route(Operation::DeleteWebhook, Some(task), Some(id))
        }
        _ => return None,
    })
}

fn id(segment: &str) -> Result<String, Refusal> {
    let id = percent_decode_str(segment).decode_utf8_lossy();
    let lowered = id.to_lowercase();
    if id.is_empty() || lowered.ends_with(":cancel") || lowered.ends_with(":subscribe") {
        return Err(Refusal::bad_request(
            "an id in the path is empty, or ends in `:cancel` or `:subscribe`",
        ));
    }
    Ok(id.into_owned())
}

fn read_body(incoming: &Incoming<'_>) -> Result<Object, Refusal> {
    if incoming.verb != http::Method::POST {
        incoming.refuse_body()?;
    }
    if incoming.body.is_empty() {
        Ok(Object::new())
    } else if matches!(&*incoming.media_type()?, JSON | "application/a2a+json") {
        incoming.parse_body()
    } else {
        Err(Refusal::bad_request(
            "`Content-Type` must be `application/a2a+json` or `application/json`",
        )
        .with_standard(StandardError::ContentTypeNotSupported))
    }
}

/// Converts a query field to the JSON type that it has in a body.
fn typed(name: &str, text: String) -> Value {
    let value = match name {
        "historyLength" | "pageSize" => text.parse::<u64>().ok().map(Value::from),
        "includeArtifacts" => text.to_lowercase().parse::<bool>().ok().map(Value::from),
        _ => None,
    };
    value.unwrap_or(Value::String(text))
}

/// Converts a 0.3 body to the shape that it has over JSON-RPC. Servers act on the task in `name` or
/// `parent`, so these must name the same task as the path.
fn unwrap_resource_names(params: &mut Object, task: &str) -> Result<(), Refusal> {
    let take_names = |object: &mut Object| {
        for key in ["name", "parent"] {
            let Some(name) = object.swap_remove(key) else { continue };
            let rest =
                name.as_str().and_then(|name| name.strip_prefix("tasks/")?.strip_prefix(task));
            if !rest
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(&format!("/{WEBHOOKS}/")))
            {
                return Err(conflict(key));
            }
        }
        Ok(())
    };
    take_names(params)?;
    params.swap_remove("configId");
    if let Some(config) = params.swap_remove("config") {
        let Value::Object(mut config) = config else {
            return Err(Refusal::bad_request("`config` must be an object"));
        };
        take_names(&mut config)?;
        if !params.is_empty() {
            return Err(Refusal::bad_request(
                "a request with `config` may have no other fields except `name`, `parent` and `configId`",
            ));
        }
        *params = config;
    }
    Ok(())
}

fn conflict(key: &str) -> Refusal {
    Refusal::bad_request(format!("`{key}` disagrees with the path"))
}
