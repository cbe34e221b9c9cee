//! Exports spans in batches, as OTLP/HTTP in JSON. No call waits for the receiver.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::span::{Context, Span, attribute};
use crate::audit::Outcome;
use crate::gateway::Gateway;
use crate::id::CallId;
use crate::refusal::Code;

/// Past this, spans are dropped and counted.
const MOST_WAITING: usize = 8192;
const BATCH: usize = 512;
const SENT_EVERY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// The spans that are open, and those that wait to be exported.
#[derive(Default)]
pub(crate) struct Spans {
    /// The span context of each call in flight.
    open: Mutex<HashMap<CallId, Context>>,
    /// The ended spans, each as JSON.
    waiting: Mutex<VecDeque<String>>,
    has_a_batch: Notify,
}

impl Spans {
    pub(crate) fn open(&self, span: &Span) {
        self.open.lock().insert(span.call(), span.context);
    }

    pub(super) fn context_of(&self, call: CallId) -> Option<Context> {
        self.open.lock().get(&call).copied()
    }
}

impl Gateway {
    pub(crate) fn end_span(&self, span: &Span, outcome: Outcome, code: Option<Code>) {
        self.spans.open.lock().remove(&span.call());
        let Some(ended) = span.ended(outcome, code).as_ref().map(Value::to_string) else { return };
        let mut waiting = self.spans.waiting.lock();
        if waiting.len() >= MOST_WAITING {
            return self.metrics.dropped_spans.inc();
        }
        waiting.push_back(ended);
        if waiting.len() == BATCH {
            self.spans.has_a_batch.notify_one();
        }
    }

    /// Exports spans as they end, forever.
    pub(crate) async fn send_spans(&self) {
        let mut last_failure = None;
        loop {
            let _ = tokio::time::timeout(SENT_EVERY, self.spans.has_a_batch.notified()).await;
            while let Some(sent) = self.send_batch().await {
                if let Some(cause) =
                    sent.as_ref().err().filter(|cause| last_failure.as_ref() != Some(*cause))
                {
                    tracing::warn!(
                        "cannot send spans to `telemetry.otlp`, which must take OTLP/HTTP in JSON: {cause}"
                    );
                }
                last_failure = sent.err();
                if self.spans.waiting.lock().len() < BATCH {
                    break;
                }
            }
        }
    }

    pub(crate) async fn send_last_spans(&self) {
        let all = async { while self.send_batch().await.is_some() {} };
        let _ = tokio::time::timeout(LAST_CHANCE, all).await;
    }

    /// Exports one batch. Returns `None` if there was nothing to send.
    async fn send_batch(&self) -> Option<Result<(), String>> {
        let batch: Vec<String> = {
            let mut waiting = self.spans.waiting.lock();
            let count = waiting.len().min(BATCH);
            waiting.drain(..count).collect()
        };
        if batch.is_empty() {
            return None;
        }
        let collector = self.config().collector.clone()?;
        let resource = json!({"attributes": [attribute(("service.name", &collector.service))]});
        let scope = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let body = format!(
            r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{{"scope":{scope},"spans":[{}]}}]}}]}}"#,
            batch.join(",")
        );
        let sent = self.services.post(&collector.url, collector.headers, body, TIMEOUT).await;
        if sent.is_err() {
            self.metrics.dropped_spans.inc_by(batch.len() as u64);
        }
        Some(sent.map(drop).map_err(String::from))
    }
}
