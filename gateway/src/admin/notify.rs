//! Notifies operators of holds, opened breakers and failing canaries, through a webhook.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use percent_encoding::utf8_percent_encode;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::client::ESCAPED;
use crate::audit::{Outcome, Record};
use crate::config::Webhook;
use crate::gateway::Gateway;
use crate::id::CallId;
use crate::rollout::Action;
use crate::rules::{BreakerCount, Streak};

/// Further events within one interval are only counted.
const TOLD_AT_ONCE: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before each try, unless the webhook asks for a longer one.
const TRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

/// The events since the last post. No call ever waits for the webhook.
#[derive(Default)]
pub(crate) struct Notices {
    waiting: Mutex<Waiting>,
    added: Notify,
}

#[derive(Default)]
struct Waiting {
    /// Each event's fields and its line of text.
    events: Vec<(Value, String)>,
    more: usize,
}

impl Gateway {
    pub(crate) fn tell_of_hold(&self, record: &Record) {
        let (id, rule) =
            (record.approval.as_deref().unwrap_or(""), record.rule.as_deref().unwrap_or(""));
        tracing::info!("call {} is held by rule {rule}: approval {id}", record.call);
        let text = format!("Approval {id} is needed: {} is held by rule {rule}.", path_of(record));
        self.tell("hold", Some(rule), record, &text);
    }

    /// Notifies operators of each of `breakers` that this call opened, once the store has the
    /// call's outcome.
    pub(crate) fn tell_of_breakers(
        self: &Arc<Self>,
        breakers: &[BreakerCount],
        record: &Record,
        call: CallId,
    ) {
        if breakers.is_empty() || record.outcome == Outcome::Succeeded {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (gateway, breakers, record) = (Arc::clone(self), breakers.to_vec(), record.clone());
        runtime.spawn(async move {
            for BreakerCount { rule, key, .. } in breakers {
                let opener =
                    gateway.store.read(|state, now| state.get::<Streak>(key, now)?.opened_by).await;
                if opener.is_ok_and(|opener| opener == Some(call)) {
                    tracing::warn!("call {call} has opened the breaker {rule}");
                    let text = format!(
                        "Breaker {rule} is open: {} keeps failing in the same way.",
                        path_of(&record)
                    );
                    gateway.tell("breaker", Some(&rule), &record, &text);
                }
            }
        });
    }

    pub(super) fn tell_of_canary(&self, action: Action, order: &Record) {
        let [agent, reason] =
            [&order.agent, &order.reason].map(|text| text.as_deref().unwrap_or(""));
        let (event, words) = match action {
            Action::RollBack => ("canary_rolled_back", "has been rolled back"),
            Action::Pause => ("canary_paused", "has been paused"),
            Action::Alert | Action::Resume => ("canary_alert", "needs attention"),
        };
        tracing::warn!(agent, "the canary {words}: {reason}");
        self.tell(event, None, order, &format!("The canary of {agent} {words}: {reason}."));
    }

    /// Queues an event for the webhook. Arguments and callers' stated reasons are left out, and
    /// `text` must hold only names from the configuration.
    fn tell(&self, event: &str, rule: Option<&str>, record: &Record, text: &str) {
        let config = self.config();
        let Some(admin) = config.admin.as_ref().filter(|admin| admin.notify.is_some()) else {
            return;
        };
        let Record { time, task, call, chain, subject, agent, capability, approval, .. } = record;
        let view =
            task.as_deref().map(|task| format!("#/tasks/{}", utf8_percent_encode(task, ESCAPED)));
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
        let mut waiting = self.notices.waiting.lock();
        if waiting.events.len() < TOLD_AT_ONCE {
            waiting.events.push((fields, line));
        } else {
            waiting.more += 1;
        }
        self.notices.added.notify_one();
    }

    /// Posts queued events to the webhook, forever.
    pub(crate) async fn send_notices(&self) {
        loop {
            self.notices.added.notified().await;
            let message = std::mem::take(&mut *self.notices.waiting.lock()).into_message();
            let webhook = self.config().admin.as_ref().and_then(|admin| admin.notify.clone());
            if let Some((message, webhook)) = message.zip(webhook) {
                self.deliver(&webhook, &message).await;
                tokio::time::sleep(webhook.min_interval).await;
            }
        }
    }

    async fn deliver(&self, webhook: &Webhook, message: &Value) {
        let mut asked_for = Duration::ZERO;
        for pause in TRIES {
            tokio::time::sleep(pause.max(asked_for)).await;
            let post =
                self.services.post(&webhook.url, HeaderMap::new(), message.to_string(), TIMEOUT);
            let Err(error) = post.await else { return };
            tracing::warn!("cannot post to `admin.notify`: {error}");
            asked_for = error.retry_after.unwrap_or_default();
        }
        tokio::time::sleep(asked_for).await;
    }
}

impl Waiting {
    /// Builds the webhook's body. The first event's fields are repeated at the top level, since
    /// there is usually only one.
    fn into_message(self) -> Option<Value> {
        let (events, mut lines): (Vec<Value>, Vec<String>) = self.events.into_iter().unzip();
        if self.more > 0 {
            lines.push(format!("And {} more.", self.more));
        }
        let mut message = crate::json::Object::new();
        message.insert("text".to_owned(), lines.join("\n").into());
        message.extend(events.first()?.as_object()?.clone());
        message
            .extend([("events".to_owned(), events.into()), ("more".to_owned(), self.more.into())]);
        Some(message.into())
    }
}

fn path_of(record: &Record) -> String {
    format!("{} → {}", record.chain.join(" → "), record.target())
}
