//! Notifies operators of holds, opened breakers, failing canaries and near limits, through a webhook.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use reachgate_client::connection::percent_encode;
use reachgate_client::error::ClientError;
use reachgate_core::decide::ResolvedCall;
use reachgate_core::id::Time;
use reachgate_core::record::{Outcome, Record};
use reachgate_core::state::{BreakerState, BreakerTicket};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::engine::{Engine, Observer};
use crate::observers::usage::Limit;
use crate::settings::Webhook;
use crate::upstream::canary::{AUTOMATIC_OPERATOR, Action};

/// Further events within one interval are only counted.
const MAX_EVENTS_PER_POST: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before each try, unless the webhook asks for a longer one.
const RETRY_DELAYS: [Duration; 3] =
    [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

/// The events since the last post. No call ever waits for the webhook.
#[derive(Default)]
pub(crate) struct Notifications {
    pending: Mutex<PendingEvents>,
    added: Notify,
}

#[derive(Default)]
struct PendingEvents {
    /// Each event's fields and its line of text.
    events: Vec<(Value, String)>,
    omitted: usize,
}

impl Observer for Arc<Notifications> {
    fn on_held(&self, engine: &Engine, _call: &ResolvedCall, record: &Record, is_new: bool) {
        if !is_new {
            return;
        }
        let (id, rule) =
            (record.approval.as_deref().unwrap_or(""), record.rule.as_deref().unwrap_or(""));
        tracing::info!("call {} is held by rule {rule}: approval {id}", record.call);
        let text =
            format!("Approval {id} is needed: {} is held by rule {rule}.", call_path(record));
        self.queue(engine, "hold", Some(rule), record, &text);
    }

    fn on_breakers_counted(
        &self,
        engine: &Arc<Engine>,
        breakers: &[BreakerTicket],
        record: &Record,
    ) {
        if breakers.is_empty() || record.outcome == Outcome::Succeeded {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (notifications, engine) = (Arc::clone(self), Arc::clone(engine));
        let (breakers, record) = (breakers.to_vec(), record.clone());
        runtime.spawn(async move {
            for BreakerTicket { rule, key, call, .. } in breakers {
                let opener = engine
                    .store
                    .read(|state, now| state.get::<BreakerState>(key, now)?.opened_by)
                    .await;
                if opener.is_ok_and(|opener| opener == Some(call)) {
                    tracing::warn!("call {call} has opened the breaker {rule}");
                    let text = format!(
                        "Breaker {rule} is open: {} keeps failing in the same way.",
                        call_path(&record)
                    );
                    notifications.queue(&engine, "breaker", Some(&rule), &record, &text);
                }
            }
        });
    }

    fn on_tool_changed(&self, engine: &Engine, record: &Record) {
        let text = format!(
            "The definition of {} has changed, so the tool is withheld. Review it with `reachgate pin`.",
            record.target()
        );
        tracing::warn!("{text}");
        self.queue(engine, "tool_changed", None, record, &text);
    }

    /// Reports what the gateway has done about a canary by itself.
    fn on_action(&self, engine: &Engine, record: &Record) {
        if record.operator.as_deref() != Some(AUTOMATIC_OPERATOR) {
            return;
        }
        let [agent, method, reason] = [&record.agent, &record.method, &record.reason]
            .map(|text| text.as_deref().unwrap_or(""));
        let (event, description) = match method.strip_prefix("canary ").and_then(Action::parse) {
            Some(Action::RollBack) => ("canary_rolled_back", "has been rolled back"),
            Some(Action::Pause) => ("canary_paused", "has been paused"),
            _ => ("canary_alert", "needs attention"),
        };
        tracing::warn!(agent, "the canary {description}: {reason}");
        self.queue(
            engine,
            event,
            None,
            record,
            &format!("The canary of {agent} {description}: {reason}."),
        );
    }
}

impl Notifications {
    /// Reports that a limit is near. `limit` is `None` for the disk.
    pub(crate) fn warn_of_limit(&self, engine: &Engine, limit: Option<&Limit>, text: &str) {
        tracing::warn!("{text}");
        let agent = limit.and_then(|limit| limit.agent.as_deref()).map(str::to_owned);
        let record = Record { time: Time::now().rfc3339(), agent, ..Record::default() };
        let rule = limit.and_then(|limit| limit.rule.as_deref());
        self.queue(engine, "limit", rule, &record, &format!("{text}."));
    }

    /// Queues an event for the webhook. Arguments and callers' stated reasons are left out, and
    /// `text` must hold only names from the configuration.
    fn queue(&self, engine: &Engine, event: &str, rule: Option<&str>, record: &Record, text: &str) {
        let deployment = engine.deployment();
        let Some(admin) = deployment.settings.admin.as_ref().filter(|admin| admin.notify.is_some())
        else {
            return;
        };
        let Record { time, task, call, chain, subject, agent, capability, approval, .. } = record;
        let view =
            task.as_deref().map(|task| format!("#/tasks/{}?call={call}", percent_encode(task)));
        let view = view.or_else(|| (event == "tool_changed").then(|| "#/tools".to_owned()));
        let link = format!("{}/{}", admin.url, view.unwrap_or_default());
        // Slack reads these three as markup.
        let line = format!("{text} {link}")
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let fields = json!({
            "event": event, "time": time, "rule": rule, "approval": approval, "capability": capability,
            "agent": agent, "chain": chain, "subject": subject, "task": task, "call": call, "link": link,
        });
        let mut pending = self.pending.lock();
        if pending.events.len() < MAX_EVENTS_PER_POST {
            pending.events.push((fields, line));
        } else {
            pending.omitted += 1;
        }
        self.added.notify_one();
    }

    /// Posts queued events to the webhook, forever.
    pub(crate) async fn send_forever(&self, engine: &Engine) {
        loop {
            self.added.notified().await;
            let message = std::mem::take(&mut *self.pending.lock()).into_message();
            let webhook =
                engine.deployment().settings.admin.as_ref().and_then(|admin| admin.notify.clone());
            if let Some((message, webhook)) = message.zip(webhook) {
                Self::deliver(engine, &webhook, &message).await;
                tokio::time::sleep(webhook.min_interval).await;
            }
        }
    }

    async fn deliver(engine: &Engine, webhook: &Webhook, message: &Value) {
        let mut retry_after = Duration::ZERO;
        for pause in RETRY_DELAYS {
            tokio::time::sleep(pause.max(retry_after)).await;
            let post =
                engine.services.post(&webhook.url, HeaderMap::new(), message.to_string(), TIMEOUT);
            let Err(error) = post.await else { return };
            tracing::warn!("cannot post to `admin.notify`: {error}");
            retry_after = match error {
                ClientError::Status { retry_after: Some(pause), .. } => pause,
                _ => Duration::ZERO,
            };
        }
        tokio::time::sleep(retry_after).await;
    }
}

impl PendingEvents {
    /// Builds the webhook's body. The first event's fields are repeated at the top level, since
    /// there is usually only one.
    fn into_message(self) -> Option<Value> {
        let (events, mut lines): (Vec<Value>, Vec<String>) = self.events.into_iter().unzip();
        if self.omitted > 0 {
            lines.push(format!("And {} more.", self.omitted));
        }
        let mut message = reachgate_core::json::Object::new();
        message.insert("text".to_owned(), lines.join("\n").into());
        message.extend(events.first()?.as_object()?.clone());
        message.extend([
            ("events".to_owned(), events.into()),
            ("more".to_owned(), self.omitted.into()),
        ]);
        Some(message.into())
    }
}

fn call_path(record: &Record) -> String {
    format!("{} → {}", record.chain.join(" → "), record.target())
}
