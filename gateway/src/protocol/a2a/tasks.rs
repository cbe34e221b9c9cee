//! The operations other than sending: reading, listing and cancelling tasks, and their webhooks.

use serde_json::Value;

use super::operation::{Dialect, Operation};
use super::{Request, check_listed, check_tenant};
use crate::call::{Ask, Call, HandleKind};
use crate::config::{Endpoint, Url};
use crate::json::Object;
use crate::protocol::members::Members;
use crate::protocol::normalize::Layout;
use crate::protocol::{Incoming, Outbound, splice};
use crate::refusal::{Refusal, StandardError};

/// The keys that hold the task's id and the webhook's id in this operation.
pub(super) fn id_keys(operation: Operation, dialect: Dialect) -> (&'static str, &'static str) {
    match (operation, dialect) {
        (Operation::GetTask | Operation::CancelTask | Operation::Subscribe, _) => ("id", "id"),
        (Operation::CreateWebhook, _) | (_, Dialect::Current) => ("taskId", "id"),
        _ => ("id", "pushNotificationConfigId"),
    }
}

/// The known fields of a request other than a send.
pub(super) fn layout(operation: Operation, dialect: Dialect) -> Layout {
    let (task_key, webhook_key) = id_keys(operation, dialect);
    let own_keys: &[&str] = match operation {
        Operation::ExtendedCard => &[],
        Operation::ListTasks => &[
            "contextId",
            "status",
            "pageSize",
            "pageToken",
            "historyLength",
            "statusTimestampAfter",
            "includeArtifacts",
        ],
        Operation::CreateWebhook if dialect == Dialect::Current => WEBHOOK_KEYS,
        Operation::CreateWebhook => &[task_key],
        Operation::ListWebhooks => &[task_key, "pageSize", "pageToken"],
        Operation::GetWebhook | Operation::DeleteWebhook => &[task_key, webhook_key],
        _ => &[task_key, "historyLength"],
    };
    let layout = Layout::of(&[own_keys, &["tenant", "metadata"]].concat());
    if operation != Operation::CreateWebhook || dialect == Dialect::Current {
        return layout;
    }
    layout.with("pushNotificationConfig", webhook_layout())
}

pub(super) fn webhook_layout() -> Layout {
    Layout::of(WEBHOOK_KEYS)
}

/// Checks a request other than a send, and builds its call.
pub(super) fn read(request: &Request, endpoint: &Endpoint) -> Result<Call, Refusal> {
    let Request { operation, dialect, .. } = *request;
    let (task_key, webhook_key) = id_keys(operation, dialect);
    let params = Members::normalized("the request", &request.params);
    check_tenant(params, endpoint)?;
    params.object("metadata")?;
    params.flag("includeArtifacts")?;
    for key in ["historyLength", "pageSize"] {
        params.count(key)?;
    }
    for key in ["contextId", "pageToken", "statusTimestampAfter", webhook_key] {
        params.text(key)?;
    }
    if operation == Operation::ExtendedCard {
        return Ok(Call::new(Ask::Discover, ""));
    }
    let mut call = Call::new(Ask::FollowUp, "");
    call.changes_a_task = matches!(
        operation,
        Operation::CancelTask | Operation::CreateWebhook | Operation::DeleteWebhook
    );
    if operation != Operation::ListTasks {
        let task = params.need_text(task_key)?;
        call.handles.push(HandleKind::Task.with_id(task));
        call.args.insert("task".to_owned(), task.into());
    }
    if operation == Operation::CreateWebhook {
        let webhook = params.object("pushNotificationConfig")?.unwrap_or(&request.params);
        let (url, _) = read_webhook(webhook, endpoint)?;
        // Only the origin is kept, since the rest of the URL may hold a credential.
        call.args.insert("webhook".to_owned(), url.origin.into());
    }
    Ok(call)
}

const WEBHOOK_KEYS: &[&str] = &["id", "taskId", "url", "token", "authentication", "tenant"];

/// Refuses webhooks for an agent without `allow_webhooks`. The card that the gateway serves for
/// such an agent says that it sends no push notifications.
fn check_push(endpoint: &Endpoint) -> Result<(), Refusal> {
    if endpoint.webhooks.is_empty() {
        let cause = format!(
            "`{}` has no `allow_webhooks` setting, so it does not accept webhooks",
            endpoint.agent
        );
        return Err(Refusal::not_allowed(cause).with_standard(StandardError::PushNotSupported));
    }
    Ok(())
}

/// Checks a webhook. Returns its URL and the task id that it names, if any.
pub(super) fn read_webhook<'a>(
    webhook: &'a Object,
    endpoint: &Endpoint,
) -> Result<(Url, Option<&'a str>), Refusal> {
    check_push(endpoint)?;
    let webhook = Members::normalized("the webhook", webhook);
    check_tenant(webhook, endpoint)?;
    webhook.text("id")?;
    webhook.text("token")?;
    webhook.object("authentication")?;
    Ok((
        check_listed(webhook.need_text("url")?, &endpoint.webhooks, "allow_webhooks")?,
        webhook.id("taskId")?,
    ))
}

/// Decrypts the page token for the upstream. The agent's tokens name other callers' tasks, so
/// callers only ever get them encrypted.
pub(super) fn unseal_page_token(
    request: &Request,
    incoming: &Incoming<'_>,
    outbound: &mut Outbound,
) -> Result<(), Refusal> {
    let sealed = request.params.get("pageToken").and_then(Value::as_str);
    let Some(sealed) = sealed.filter(|token| !token.is_empty()) else { return Ok(()) };
    let unknown = || Refusal::bad_request("`pageToken` did not come from this gateway");
    let token = incoming.keys.unseal(&incoming.endpoint.agent, sealed).ok_or_else(unknown)?;
    if request.is_rest {
        // A sealed token needs no escapes.
        let (before, after) =
            outbound.url.split_once(&format!("pageToken={sealed}")).ok_or_else(unknown)?;
        let token =
            percent_encoding::utf8_percent_encode(&token, percent_encoding::NON_ALPHANUMERIC);
        outbound.url = format!("{before}pageToken={token}{after}");
    } else {
        outbound.body = splice::set(&outbound.body, &["params", "pageToken"], &token.into())
            .ok_or_else(unknown)?
            .into();
    }
    Ok(())
}
