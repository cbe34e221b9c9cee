//! The operations other than sending: reading, listing and cancelling tasks, and their webhooks.

use serde_json::Value;

use super::operation::{A2aOperation, Dialect};
use super::{Request, check_allowed_url, check_tenant};
use crate::call::{Call, HandleKind, Operation};
use crate::json::Object;
use crate::protocol::members::Members;
use crate::protocol::normalize::Layout;
use crate::protocol::{Address, Incoming, Outbound, splice};
use crate::refusal::{Refusal, StandardError};
use crate::url::Url;

/// The keys that hold the task's id and the webhook's id in this operation.
pub(super) fn id_keys(operation: A2aOperation, dialect: Dialect) -> (&'static str, &'static str) {
    match (operation, dialect) {
        (A2aOperation::GetTask | A2aOperation::CancelTask | A2aOperation::Subscribe, _) => {
            ("id", "id")
        }
        (A2aOperation::CreateWebhook, _) | (_, Dialect::Current) => ("taskId", "id"),
        _ => ("id", "pushNotificationConfigId"),
    }
}

/// The known fields of a request other than a send.
pub(super) fn layout(operation: A2aOperation, dialect: Dialect) -> Layout {
    let (task_key, webhook_key) = id_keys(operation, dialect);
    let operation_keys: &[&str] = match operation {
        A2aOperation::ExtendedCard => &[],
        A2aOperation::ListTasks => &[
            "contextId",
            "status",
            "pageSize",
            "pageToken",
            "historyLength",
            "statusTimestampAfter",
            "includeArtifacts",
        ],
        A2aOperation::CreateWebhook if dialect == Dialect::Current => WEBHOOK_KEYS,
        A2aOperation::CreateWebhook => &[task_key],
        A2aOperation::ListWebhooks => &[task_key, "pageSize", "pageToken"],
        A2aOperation::GetWebhook | A2aOperation::DeleteWebhook => &[task_key, webhook_key],
        _ => &[task_key, "historyLength"],
    };
    let layout = Layout::new(&[operation_keys, &["tenant", "metadata"]].concat());
    if operation != A2aOperation::CreateWebhook || dialect == Dialect::Current {
        return layout;
    }
    layout.with_nested("pushNotificationConfig", webhook_layout())
}

pub(super) fn webhook_layout() -> Layout {
    Layout::new(WEBHOOK_KEYS)
}

/// Checks a request other than a send, and builds its call.
pub(super) fn read(request: &Request, upstream: &Address) -> Result<Call, Refusal> {
    let Request { operation, dialect, .. } = *request;
    let (task_key, webhook_key) = id_keys(operation, dialect);
    let params = Members::unchecked("the request", &request.params);
    check_tenant(params, upstream)?;
    params.object("metadata")?;
    params.flag("includeArtifacts")?;
    for key in ["historyLength", "pageSize"] {
        params.count(key)?;
    }
    for key in ["contextId", "pageToken", "statusTimestampAfter", webhook_key] {
        params.text(key)?;
    }
    if operation == A2aOperation::ExtendedCard {
        return Ok(Call::new(Operation::Discover, ""));
    }
    let mut call = Call::new(Operation::FollowUp, "");
    call.changes_a_task = matches!(
        operation,
        A2aOperation::CancelTask | A2aOperation::CreateWebhook | A2aOperation::DeleteWebhook
    );
    if operation != A2aOperation::ListTasks {
        let task = params.require_text(task_key)?;
        call.handles.push(HandleKind::Task.with_id(task));
        call.args.insert("task".to_owned(), task.into());
    }
    if operation == A2aOperation::CreateWebhook {
        let webhook = params.object("pushNotificationConfig")?.unwrap_or(&request.params);
        let (url, _) = read_webhook(webhook, upstream)?;
        // Only the origin is kept, since the rest of the URL may hold a credential.
        call.args.insert("webhook".to_owned(), url.origin.into());
    }
    Ok(call)
}

const WEBHOOK_KEYS: &[&str] = &["id", "taskId", "url", "token", "authentication", "tenant"];

/// Refuses webhooks for an agent without `allow_webhooks`. The card that the gateway serves for
/// such an agent says that it sends no push notifications.
fn check_webhooks_allowed(upstream: &Address) -> Result<(), Refusal> {
    if upstream.webhooks.is_empty() {
        let cause = format!(
            "`{}` has no `allow_webhooks` setting, so it does not accept webhooks",
            upstream.agent
        );
        return Err(Refusal::not_allowed(cause).with_standard(StandardError::PushNotSupported));
    }
    Ok(())
}

/// Checks a webhook. Returns its URL and the task id that it names, if any.
pub(super) fn read_webhook<'a>(
    webhook: &'a Object,
    upstream: &Address,
) -> Result<(Url, Option<&'a str>), Refusal> {
    check_webhooks_allowed(upstream)?;
    let webhook = Members::unchecked("the webhook", webhook);
    check_tenant(webhook, upstream)?;
    webhook.text("id")?;
    webhook.text("token")?;
    webhook.object("authentication")?;
    Ok((
        check_allowed_url(webhook.require_text("url")?, &upstream.webhooks, "allow_webhooks")?,
        webhook.non_empty_text("taskId")?,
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
