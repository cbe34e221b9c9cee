//! Adds what a reply says to the values of its task, before the caller can act on it.

use std::borrow::Cow;

use reachgate_core::call::{Handle, HandleKind};
use reachgate_core::protocol::Signal;
use reachgate_core::protocol::content::{ContentState, ReplyContent, ReplyPart, assemble};
use reachgate_core::provenance::{ReplyValue, TaskRecorder};
use serde_json::Value;

use super::{CallContext, InFlightCall};

/// The parts of a streamed reply that has not finished yet.
#[derive(Default)]
pub(super) struct UnfinishedReply {
    parts: Vec<ReplyPart<'static>>,
    /// The size of the messages that they came in.
    bytes: usize,
}

impl InFlightCall {
    /// Whether the task keeps the values of this call's reply. A session's own stream may carry the
    /// result of a call whose stream broke off.
    pub(crate) fn traces_reply(&self) -> bool {
        let context = &self.context;
        self.admitted.recorder.is_some()
            && (!context.is_discovery
                || context.handles.iter().any(|it| it.kind == HandleKind::Session))
    }

    /// About how much of a streamed reply is kept until it has finished.
    pub(crate) fn untraced_bytes(&self) -> usize {
        let UnfinishedReply { parts, bytes } = &self.unfinished_reply;
        if parts.is_empty() { 0 } else { self.context.deployment.limits().reply_size.min(*bytes) }
    }

    /// Treats the reply as too large to trace.
    pub(crate) fn drop_untraced(&mut self) {
        let bytes = self.context.deployment.limits().reply_size.saturating_add(1);
        self.unfinished_reply = UnfinishedReply { parts: Vec::new(), bytes };
    }

    /// Takes one message of the reply, which was `size` bytes long and gave these `signals`.
    pub(crate) fn trace_reply(
        &mut self,
        content: ReplyContent<'_>,
        size: usize,
        signals: &[Signal],
    ) {
        let limit = self.context.deployment.limits().reply_size;
        let earlier = &mut self.unfinished_reply;
        for part in content.parts.iter().filter(|part| part.starts_artifact) {
            earlier.parts.retain(|known| known.artifact != part.artifact);
        }
        if content.state == ContentState::Unfinished {
            earlier.bytes += if content.parts.is_empty() { 0 } else { size };
            if earlier.bytes <= limit {
                earlier.parts.extend(content.parts.into_iter().map(ReplyPart::into_owned));
            }
            return;
        }
        let UnfinishedReply { parts, bytes } = std::mem::take(earlier);
        let task = signals.iter().find_map(|signal| match signal {
            Signal::Task(task, ..) => Some(task),
            _ => None,
        });
        // The end of a text that was cut could pass for a whole value.
        let has_succeeded = content.state == ContentState::Succeeded && bytes <= limit;
        self.record_parts(parts.into_iter().chain(content.parts).collect(), has_succeeded, task);
    }

    /// Takes a whole reply that the protocol does not read, as text or as the JSON in it.
    pub(crate) fn trace_body(&mut self, body: &[u8], has_succeeded: bool) {
        if self.traces_reply()
            && let Ok(text) = std::str::from_utf8(body)
        {
            self.record_reply(&[ReplyValue::Text(text)], has_succeeded, None);
        }
    }

    /// Takes the result of a hosted call.
    pub(crate) fn trace_result(&mut self, result: &Value, has_succeeded: bool) {
        self.record_reply(&[result.into()], has_succeeded, None);
    }

    /// Keeps what a reply had said when it broke off. That explains a value, and vouches for none.
    pub(super) fn trace_broken_reply(&mut self) {
        let parts = std::mem::take(&mut self.unfinished_reply).parts;
        self.record_parts(parts, false, None);
    }

    /// Notes that replies about `task`, which may be fetched later, are replies to this call.
    pub(super) fn trace_task_start(&mut self, task: &Handle) {
        if let Some((recorder, capability)) =
            self.admitted.recorder.as_ref().zip(self.context.capability.as_ref())
        {
            let source = TaskRecorder::task_source(&capability.agent, task);
            self.submit(vec![recorder.record_task_start(&capability.name, &source)]);
        }
    }

    /// The source of a reply to a call that fits no capability: the agent and the method, which is the
    /// name that `learn` would give its capability.
    fn undeclared_source(&self) -> String {
        let called = self.admitted.open.as_ref().and_then(|open| open.undeclared.as_deref());
        called.unwrap_or(&self.context.endpoint.agent).to_owned()
    }

    fn record_parts(
        &mut self,
        parts: Vec<ReplyPart<'_>>,
        has_succeeded: bool,
        task: Option<&Handle>,
    ) {
        let values = assemble(parts);
        let values: Vec<_> = values.iter().map(|value| ReplyValue::from(&**value)).collect();
        self.record_reply(&values, has_succeeded, task);
    }

    fn record_reply(
        &mut self,
        parts: &[ReplyValue<'_>],
        has_succeeded: bool,
        task: Option<&Handle>,
    ) {
        let Some(recorder) = self.admitted.recorder.as_ref().filter(|_| !parts.is_empty()) else {
            return;
        };
        let CallContext { deployment, endpoint, capability, uses_capability, .. } = &*self.context;
        let source: Cow<'_, str> = match (capability, task) {
            (Some(capability), _) => (*capability.name).into(),
            (None, _) if *uses_capability => self.undeclared_source().into(),
            (None, Some(task)) => TaskRecorder::task_source(&endpoint.agent, task).into(),
            (None, None) => return,
        };
        let changes = deployment.policy.record_reply(
            recorder,
            &endpoint.agent,
            &source,
            parts,
            has_succeeded,
        );
        self.submit(changes);
    }
}
