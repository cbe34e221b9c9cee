//! Exports spans in batches, as OTLP/HTTP in JSON. No call waits for the receiver.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::span::{Span, SpanContext, attribute};
use crate::audit::Outcome;
use crate::gateway::Gateway;
use crate::id::CallId;
use crate::refusal::Code;

/// Past this, spans are dropped and counted.
const MAX_QUEUED_SPANS: usize = 8192;
const BATCH_SIZE: usize = 512;
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// The spans that are open, and those that wait to be exported.
#[derive(Default)]
pub(crate) struct Spans {
    /// The span context of each call in flight.
    open: Mutex<HashMap<CallId, SpanContext>>,
    /// The ended spans, each as JSON.
    queue: Mutex<VecDeque<String>>,
    batch_ready: Notify,
}

impl Spans {
    pub(crate) fn open(&self, span: &Span) {
        self.open.lock().insert(span.call(), span.context);
    }

    pub(super) fn context_of(&self, call: CallId) -> Option<SpanContext> {
        self.open.lock().get(&call).copied()
    }
}

impl Gateway {
    pub(crate) fn end_span(&self, span: &Span, outcome: Outcome, code: Option<Code>) {
        self.spans.open.lock().remove(&span.call());
        let Some(ended) = span.to_otlp(outcome, code).as_ref().map(Value::to_string) else {
            return;
        };
        let mut queue = self.spans.queue.lock();
        if queue.len() >= MAX_QUEUED_SPANS {
            return self.metrics.dropped_spans.inc();
        }
        queue.push_back(ended);
        if queue.len() == BATCH_SIZE {
            self.spans.batch_ready.notify_one();
        }
    }

    /// Exports spans as they end, forever.
    pub(crate) async fn send_spans(&self) {
        let mut last_failure = None;
        loop {
            let _ = tokio::time::timeout(EXPORT_INTERVAL, self.spans.batch_ready.notified()).await;
            while let Some(sent) = self.send_batch().await {
                if let Some(cause) =
                    sent.as_ref().err().filter(|cause| last_failure.as_ref() != Some(*cause))
                {
                    tracing::warn!(
                        "cannot send spans to `telemetry.otlp`, which must take OTLP/HTTP in JSON: {cause}"
                    );
                }
                last_failure = sent.err();
                if self.spans.queue.lock().len() < BATCH_SIZE {
                    break;
                }
            }
        }
    }

    pub(crate) async fn flush_spans(&self) {
        let all = async { while self.send_batch().await.is_some() {} };
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, all).await;
    }

    /// Exports one batch. Returns `None` if there was nothing to send.
    async fn send_batch(&self) -> Option<Result<(), String>> {
        let batch: Vec<String> = {
            let mut queue = self.spans.queue.lock();
            let count = queue.len().min(BATCH_SIZE);
            queue.drain(..count).collect()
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
