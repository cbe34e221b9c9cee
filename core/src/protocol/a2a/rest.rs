//! A2A's HTTP+JSON binding.
//!
//! Routes must be spelled exactly, because servers differ in whether they accept `%3A` for `:`,
//! another case or a trailing slash.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::Request;
use super::operation::{A2aOperation, Dialect};
use crate::json::Object;
use crate::protocol::normalize::Layout;
use crate::protocol::{Incoming, JSON, Outbound, url};
use crate::refusal::{Refusal, StandardError};

pub(super) const VERSION: &str = "A2A-Version";
const WEBHOOKS: &str = "pushNotificationConfigs";

/// Returns the query to forward with a JSON-RPC request. Any field but `A2A-Version` is refused,
/// because it could select another agent.
pub(super) fn version_query(incoming: &Incoming<'_>) -> Result<String, Refusal> {
    let fields = url::parse_fields(incoming.query.unwrap_or("").as_bytes())?;
    if fields.iter().any(|(name, _)| name != VERSION) {
        return Err(incoming.no_such_route());
    }
    Ok(url::encode_query(&fields))
}

/// An operation, with the ids of the task and the webhook in its path.
struct Route<'a>(A2aOperation, Option<&'a str>, Option<&'a str>);

/// Reads a request whose route is below one of `bases`, and sets the URL and body of `outbound`.
pub(super) fn read(
    incoming: &Incoming<'_>,
    bases: &[String],
    outbound: &mut Outbound,
) -> Result<Request, Refusal> {
    let tenant = incoming.address.tenant.as_deref();
    let match_base = |base: &String| {
        let path = incoming.path.strip_prefix(base.trim_end_matches('/'))?.strip_prefix('/')?;
        let segments: Vec<&str> = path.split('/').collect();
        let (dialect, segments) = match segments.as_slice() {
            [first, rest @ ..] if Some(*first) == tenant => (Dialect::Current, rest),
            _ if tenant.is_some() => return None,
            ["v1", rest @ ..] => (Dialect::LegacyRest, rest),
            all => (Dialect::Current, all),
        };
        Some((dialect, match_route(incoming.verb.as_str(), segments, dialect)?))
    };
    let (dialect, Route(operation, task, webhook)) =
        bases.iter().find_map(match_base).ok_or_else(|| incoming.no_such_route())?;
    url::parse_segments(incoming.path)?;
    let (task, webhook) = (task.map(decode_id).transpose()?, webhook.map(decode_id).transpose()?);

    let layout = layout(operation, dialect);
    let mut params = read_body(incoming)?;
    if !layout.matches(&params) {
        outbound.body = layout.apply(&incoming.body)?;
        params = Incoming { body: outbound.body.clone(), ..incoming.clone() }.parse_body()?;
    }
    let mut fields = Vec::new();
    for (key, text) in url::parse_fields(incoming.query.unwrap_or("").as_bytes())? {
        if let Some(name) = layout.canonical_name(&key) {
            if params.insert(name.to_owned(), parse_query_value(name, text.clone())).is_some() {
                return Err(Refusal::bad_request(format!("`{name}` is given twice")));
            }
            fields.push((name.to_owned(), text));
        } else if key == VERSION {
            fields.push((key, text));
        }
    }
    outbound.url = incoming.address.url.to_base_url() + incoming.path + &url::encode_query(&fields);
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
fn layout(operation: A2aOperation, dialect: Dialect) -> Layout {
    let layout = super::layout(operation, dialect);
    if dialect != Dialect::LegacyRest
        || matches!(operation, A2aOperation::Send | A2aOperation::Stream)
    {
        return layout;
    }
    let named = layout.with_fields(&["name", "parent", "configId"]);
    match operation {
        A2aOperation::CreateWebhook => named.clone().with_nested("config", named),
        _ => named,
    }
}

fn match_route<'a>(verb: &str, segments: &[&'a str], dialect: Dialect) -> Option<Route<'a>> {
    let without_ids = |operation| Route(operation, None, None);
    let is_current = dialect == Dialect::Current;
    Some(match (verb, segments) {
        ("POST", ["message:send"]) => without_ids(A2aOperation::Send),
        ("POST", ["message:stream"]) => without_ids(A2aOperation::Stream),
        ("GET", ["tasks"]) if is_current => without_ids(A2aOperation::ListTasks),
        ("GET", ["extendedAgentCard"]) if is_current => without_ids(A2aOperation::ExtendedCard),
        ("GET", ["card"]) if !is_current => without_ids(A2aOperation::ExtendedCard),
        (_, ["tasks", last]) => match (verb, last.rsplit_once(':')) {
            ("POST", Some((task, "cancel"))) => Route(A2aOperation::CancelTask, Some(task), None),
            ("GET" | "POST", Some((task, "subscribe"))) => {
                Route(A2aOperation::Subscribe, Some(task), None)
            }
            ("GET", _) => Route(A2aOperation::GetTask, Some(last), None),
            _ => return None,
        },
        ("POST", ["tasks", task, WEBHOOKS]) => Route(A2aOperation::CreateWebhook, Some(task), None),
        ("GET", ["tasks", task, WEBHOOKS]) => Route(A2aOperation::ListWebhooks, Some(task), None),
        ("GET", ["tasks", task, WEBHOOKS, id]) => {
            Route(A2aOperation::GetWebhook, Some(task), Some(id))
        }
        ("DELETE", ["tasks", task, WEBHOOKS, id]) => {
            Route(A2aOperation::DeleteWebhook, Some(task), Some(id))
        }
        _ => return None,
    })
}

fn decode_id(segment: &str) -> Result<String, Refusal> {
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
fn parse_query_value(name: &str, text: String) -> Value {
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
    if let Some(policy) = params.swap_remove("config") {
        let Value::Object(mut policy) = policy else {
            return Err(Refusal::bad_request("`config` must be an object"));
        };
        take_names(&mut policy)?;
        if !params.is_empty() {
            return Err(Refusal::bad_request(
                "a request with `config` may have no other fields except `name`, `parent` and `configId`",
            ));
        }
        *params = policy;
    }
    Ok(())
}

fn conflict(key: &str) -> Refusal {
    Refusal::bad_request(format!("`{key}` disagrees with the path"))
}
