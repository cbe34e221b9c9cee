//! Keeps a span for each request, and exports them in batches, as OTLP/HTTP in JSON. No call waits for the receiver.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use prometheus::IntCounter;
use reachgate_client::error::ClientError;
use reachgate_core::id::CallId;
use reachgate_core::record::Outcome;
use reachgate_core::refusal::Code;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::TRACEPARENT;
use super::span::{Span, attribute};
use crate::engine::{CallContext, Decided, EndedBy, Engine, Observer, Settlement};

/// Past this, spans are dropped and counted.
const MAX_QUEUED_SPANS: usize = 8192;
const BATCH_SIZE: usize = 512;
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// The spans that are open, and those that wait to be exported.
pub(crate) struct Spans {
    /// The span of each call in flight.
    open: Mutex<HashMap<CallId, Span>>,
    /// The ended spans, each as JSON.
    queue: Mutex<VecDeque<String>>,
    batch_ready: Notify,
    dropped: IntCounter,
}

impl Observer for Spans {
    fn on_decided(&self, engine: &Engine, Decided { deployment, record, request }: &Decided<'_>) {
        let Some(request) = request.filter(|_| deployment.settings.collector.is_some()) else {
            return;
        };
        let parent_call = record.parent.as_deref().and_then(CallId::parse);
        let parent_call =
            parent_call.and_then(|call| self.open.lock().get(&call).map(|span| span.context));
        let span = Span::start(request, record, parent_call, &engine.keys);
        // A call that goes on to an upstream has no outcome yet.
        if record.outcome == Outcome::Unknown {
            self.open.lock().insert(request.id, span);
        } else {
            self.end(&span, record.outcome, record.code);
        }
    }

    fn on_settled(&self, Settlement { call, status, ended_by, .. }: &Settlement<'_>) {
        if call.deployment.settings.collector.is_none() {
            return;
        }
        let Some(span) = self.open.lock().remove(&call.id) else { return };
        let code = if let EndedBy::Gateway(code) = ended_by { Some(*code) } else { None };
        self.end(&span, status.outcome, code);
    }
}

impl Spans {
    /// `dropped` counts the spans that do not reach the collector.
    pub(crate) fn new(dropped: IntCounter) -> Self {
        Self {
            open: Mutex::default(),
            queue: Mutex::default(),
            batch_ready: Notify::new(),
            dropped,
        }
    }

    /// Sets the headers that make the callee's spans children of the call's span, if it has one.
    pub(crate) fn propagate(&self, call: &CallContext, headers: &mut HeaderMap) {
        if call.deployment.settings.collector.is_some()
            && let Some(span) = self.open.lock().get(&call.id)
        {
            headers.extend(span.traceparent().map(|traceparent| (Some(TRACEPARENT), traceparent)));
            if !span.is_continued {
                headers.remove("tracestate");
            }
        }
    }

    fn end(&self, span: &Span, outcome: Outcome, code: Option<Code>) {
        let Some(ended) = span.to_otlp(outcome, code).as_ref().map(Value::to_string) else {
            return;
        };
        let mut queue = self.queue.lock();
        if queue.len() >= MAX_QUEUED_SPANS {
            return self.dropped.inc();
        }
        queue.push_back(ended);
        if queue.len() == BATCH_SIZE {
            self.batch_ready.notify_one();
        }
    }

    /// Exports spans as they end, forever.
    pub(crate) async fn export_forever(&self, engine: &Engine) {
        let mut last_failure = None;
        loop {
            let _ = tokio::time::timeout(EXPORT_INTERVAL, self.batch_ready.notified()).await;
            while let Some(sent) = self.send_batch(engine).await {
                let sent = sent.map_err(|error| error.to_string());
                if let Some(cause) =
                    sent.as_ref().err().filter(|cause| last_failure.as_ref() != Some(*cause))
                {
                    tracing::warn!(
                        "cannot send spans to `telemetry.otlp`, which must take OTLP/HTTP in JSON: {cause}"
                    );
                }
                last_failure = sent.err();
                if self.queue.lock().len() < BATCH_SIZE {
                    break;
                }
            }
        }
    }

    pub(crate) async fn flush(&self, engine: &Engine) {
        let all = async { while self.send_batch(engine).await.is_some() {} };
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, all).await;
    }

    /// Exports one batch. Returns `None` if there was nothing to send.
    async fn send_batch(&self, engine: &Engine) -> Option<Result<(), ClientError>> {
        let batch: Vec<String> = {
            let mut queue = self.queue.lock();
            let count = queue.len().min(BATCH_SIZE);
            queue.drain(..count).collect()
        };
        if batch.is_empty() {
            return None;
        }
        let collector = engine.deployment().settings.collector.clone()?;
        let resource = json!({"attributes": [attribute(("service.name", &collector.service))]});
        let scope = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let body = format!(
            r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{{"scope":{scope},"spans":[{}]}}]}}]}}"#,
            batch.join(",")
        );
        let sent = engine.services.post(&collector.url, collector.headers, body, TIMEOUT).await;
        if sent.is_err() {
            self.dropped.inc_by(batch.len() as u64);
        }
        Some(sent.map(drop))
    }
}
