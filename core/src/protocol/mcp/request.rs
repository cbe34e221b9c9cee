//! Converts each MCP request into a call.

use aws_lc_rs::digest;
use http::StatusCode;
use serde_json::{Value, json};

use super::reply::McpExchange;
use super::resource;
use crate::call::{ABOUT, Call, Handle, HandleKind, Operation};
use crate::catalog::{Endpoint, Method};
use crate::json::Object;
use crate::protocol::envelope::Envelope;
use crate::protocol::members::Members;
use crate::protocol::normalize::Layout;
use crate::protocol::rpc_code::METHOD_NOT_FOUND;
use crate::refusal::Refusal;
use crate::text::{fold_key, hex, quoted};

const NOTIFICATIONS: &[&str] =
    &["initialized", "cancelled", "progress", "roots/list_changed", "tasks/status"];
const COMMON_INVOCATION_KEYS: &[&str] = &["_meta", "task", "inputResponses", "requestState"];
/// Each subscription is looked up among the capabilities, so their number is limited.
const MAX_SUBSCRIPTIONS: usize = 1000;

/// What a subscription or a completion is about, with its name for the audit log.
type Topic = (Call, String);

/// Returns the layout that drops the unknown fields of a request that uses a capability. Returns
/// `None` if there are none, or if a server could mistake one for a known field.
pub(super) fn layout_without_extras(envelope: &Envelope) -> Option<Layout> {
    let known = [invocation_keys(&envelope.method)?, COMMON_INVOCATION_KEYS].concat();
    let mut extras = envelope.params.keys().filter(|key| !known.contains(&key.as_str())).peekable();
    extras.peek()?;
    let is_lookalike = |key: &String| known.iter().any(|name| fold_key(name) == fold_key(key));
    (!extras.any(is_lookalike)).then(|| Layout::new(&known))
}

/// The parameters of a method that uses a capability. The first names the tool, prompt or resource.
fn invocation_keys(method: &str) -> Option<&'static [&'static str]> {
    match method {
        "tools/call" | "prompts/get" => Some(&["name", "arguments"]),
        "resources/read" => Some(&["uri"]),
        _ => None,
    }
}

pub(super) fn read(
    envelope: Envelope,
    endpoint: &Endpoint,
    exchange: &mut McpExchange,
) -> Result<Call, Refusal> {
    let method = envelope.method.as_str();
    if method.strip_prefix("notifications/").is_some_and(|name| NOTIFICATIONS.contains(&name)) {
        return match envelope.id {
            None => Ok(Call::new(Operation::Discover, method)),
            Some(_) => Err(Refusal::bad_request("a notification may not have an `id`")),
        };
    }
    let has_id = envelope.require_id().map(drop);
    let members = |keys: &[&str]| {
        let members = Members::checked("`params`", &envelope.params, &[keys, &["_meta"]].concat())?;
        members.object("_meta").map(|_| members)
    };
    let discover = |topics: Vec<Topic>| {
        let (about, labels): (Vec<Call>, Vec<String>) = topics.into_iter().unzip();
        let remainder =
            about.iter().map(|topic| topic.content_id.as_str()).collect::<Vec<_>>().join("\n");
        let args = (!labels.is_empty()).then(|| (ABOUT.to_owned(), labels.into()));
        Call {
            implied_reads: about,
            content_id: remainder,
            args: args.into_iter().collect(),
            ..Call::new(Operation::Discover, method)
        }
    };
    let call = match method {
        // The 2026 revision does not have these methods.
        "resources/subscribe" | "tasks/result" | "tasks/list" if exchange.is_stateless => {
            return Err(unknown_method(method, true));
        }
        "initialize"
        | "server/discover"
        | "ping"
        | "logging/setLevel"
        | "tools/list"
        | "prompts/list"
        | "resources/list"
        | "resources/templates/list"
        | "resources/unsubscribe" => discover(Vec::new()),
        "tools/call" | "prompts/get" | "resources/read" => {
            read_invocation(envelope, endpoint, exchange)?
        }
        "resources/subscribe" => {
            discover(vec![resource_topic(endpoint, members(&["uri"])?.require_text("uri")?)?])
        }
        "subscriptions/listen" => {
            discover(subscription_topics(members(&["notifications"])?, endpoint)?)
        }
        "completion/complete" => {
            discover(vec![completion_topic(members(&["ref", "argument", "context"])?, endpoint)?])
        }
        "tasks/list" => members(&["cursor"]).map(|_| Call::new(Operation::FollowUp, method))?,
        "tasks/get" | "tasks/result" | "tasks/cancel" | "tasks/update" => {
            let params = members(&["taskId", "inputResponses"])?;
            let id = params.require_text("taskId")?;
            let answers = params.object("inputResponses")?.cloned().unwrap_or_default();
            let changes_a_task =
                matches!(method, "tasks/cancel" | "tasks/update") || !answers.is_empty();
            let task = HandleKind::Task.with_id(id);
            exchange.awaited_task = (method == "tasks/result").then(|| task.clone());
            let args = Object::from_iter([("task".to_owned(), id.into())]);
            Call {
                handles: vec![task],
                args,
                answers,
                changes_a_task,
                ..Call::new(Operation::FollowUp, method)
            }
        }
        _ => return Err(unknown_method(method, exchange.is_stateless)),
    };
    has_id.map(|()| call)
}

fn unknown_method(method: &str, is_stateless: bool) -> Refusal {
    let cause = format!("{} is not an MCP method that the gateway forwards", quoted(method));
    let refusal = Refusal { rpc_code: Some(METHOD_NOT_FOUND), ..Refusal::not_allowed(cause) };
    // 2026 prescribes this status. In 2025 it would mean that the session has ended.
    if is_stateless { refusal.with_status(StatusCode::NOT_FOUND) } else { refusal }
}

/// Reads a request that uses a capability: a tool, a prompt or a resource.
fn read_invocation(
    mut envelope: Envelope,
    endpoint: &Endpoint,
    exchange: &mut McpExchange,
) -> Result<Call, Refusal> {
    let method_keys = invocation_keys(&envelope.method).unwrap_or_default();
    let keys = [method_keys, COMMON_INVOCATION_KEYS].concat();
    let params = Members::checked("`params`", &envelope.params, &keys)?;
    params.object("arguments")?;
    exchange.expects_tool_result =
        params.object("task")?.is_none() && envelope.method == "tools/call";
    let related =
        params.object("_meta")?.and_then(|meta| meta.get("io.modelcontextprotocol/related-task"));
    let related = related.map(|task| task.get("taskId").and_then(Value::as_str).unwrap_or(""));
    let mut handles: Vec<Handle> =
        related.map(|id| HandleKind::Task.with_id(id)).into_iter().collect();
    let name = params.require_text(method_keys.first().unwrap_or(&""))?.to_owned();

    // Only the 2026 revision has rounds, so other requests skip hashing the arguments.
    if exchange.is_stateless {
        let call_identity = json!([envelope.method, name, params.get("arguments")]).to_string();
        exchange.fingerprint =
            hex(digest::digest(&digest::SHA256, call_identity.as_bytes()).as_ref());
    }
    let state = params.text("requestState")?;
    let answers = params.object("inputResponses")?.cloned();
    // Without a fingerprint, a round of one call could pass for a round of any other.
    if (state.is_some() || answers.is_some()) && exchange.is_stateless {
        handles.push(round_handle(&exchange.fingerprint, state));
    }
    let arguments = match envelope.params.swap_remove("arguments") {
        Some(Value::Object(arguments)) => arguments,
        _ => Object::new(),
    };
    let call = match envelope.method.as_str() {
        "tools/call" => Call::invoke(&name, arguments),
        "prompts/get" => {
            let label = format!("prompt {name}");
            Call {
                args: arguments,
                ..Call::new(Operation::Invoke(Method::Prompt(name.clone())), label)
            }
        }
        _ => resource::build_call(endpoint, &name)?,
    };
    exchange.invoked = Some((envelope.method, name));
    Ok(Call { handles, answers: answers.unwrap_or_default(), ..call })
}

/// Returns the handle for a call's next round, which repeats the request with the server's `state`.
pub(super) fn round_handle(fingerprint: &str, state: Option<&str>) -> Handle {
    let state = digest::digest(&digest::SHA256, state.unwrap_or("").as_bytes());
    HandleKind::Round.with_id(&format!("{fingerprint}{}", hex(state.as_ref())))
}

fn resource_topic(endpoint: &Endpoint, uri: &str) -> Result<Topic, Refusal> {
    Ok((resource::build_call(endpoint, uri)?, format!("resource {}", endpoint.redact_address(uri))))
}

fn subscription_topics(params: Members<'_>, endpoint: &Endpoint) -> Result<Vec<Topic>, Refusal> {
    const KEYS: &[&str] = &[
        "toolsListChanged",
        "promptsListChanged",
        "resourcesListChanged",
        "resourceSubscriptions",
    ];
    let Some(wanted) = params.object("notifications")? else { return Ok(Vec::new()) };
    let uris = Members::checked("`notifications`", wanted, KEYS)?.texts("resourceSubscriptions")?;
    if uris.len() > MAX_SUBSCRIPTIONS {
        return Err(Refusal::bad_request(format!(
            "one request may subscribe to at most {MAX_SUBSCRIPTIONS} resources"
        )));
    }
    uris.into_iter().map(|uri| resource_topic(endpoint, uri)).collect()
}

/// Returns the prompt or resource that a completion is for. Suggested values reveal its contents,
/// so they go only to callers that may use it.
fn completion_topic(params: Members<'_>, endpoint: &Endpoint) -> Result<Topic, Refusal> {
    let reference = params.object("ref")?.ok_or_else(|| params.missing_error("ref"))?;
    let (topic, label) = match reference.get("type").and_then(Value::as_str) {
        Some("ref/prompt") => {
            let name = Members::checked("`ref`", reference, &["type", "name", "title"])?
                .require_text("name")?;
            let label = format!("prompt {name}");
            (Call::new(Operation::Invoke(Method::Prompt(name.to_owned())), &label), label)
        }
        Some("ref/resource") => {
            let template =
                Members::checked("`ref`", reference, &["type", "uri"])?.require_text("uri")?;
            resource_topic(endpoint, &resource::example_uri(template))?
        }
        _ => {
            return Err(Refusal::bad_request(
                "`ref` must be of type `ref/prompt` or `ref/resource`",
            ));
        }
    };
    Ok((Call { lacks_arguments: true, ..Call::new(topic.operation, topic.label) }, label))
}
