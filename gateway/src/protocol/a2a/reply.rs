//! What A2A replies show about tasks.

use serde_json::{Value, json};

use super::Operation;
use crate::audit::Outcome;
use crate::call::HandleKind;
use crate::protocol::{Exchange, Fault, Phase, Reading, Signal, Standing, View, envelope};
use crate::refusal::Refusal;

pub(super) struct Replies {
    pub(super) operation: Operation,
}

impl Exchange for Replies {
    fn stub(&self, value: Option<&Value>) -> Value {
        let part = match value {
            None => json!({"text": "Done."}),
            Some(Value::String(text)) => json!({"text": text}),
            Some(data) => json!({"data": data}),
        };
        json!({"message": {"messageId": "stub", "role": "ROLE_AGENT", "parts": [part]}})
    }

    fn read(&self, message: &mut Value, _view: &dyn View) -> Result<Reading, Refusal> {
        if let Some(failure) = envelope::failure(message) {
            return Ok(failure.into());
        }
        let signals = message.get("result").and_then(|result| self.signals(result));
        let signals = signals.ok_or_else(|| envelope::unreadable("an A2A response"))?;
        Ok(Reading { edited: false, signals })
    }
}

impl Replies {
    fn signals(&self, result: &Value) -> Option<Vec<Signal>> {
        let (kind, payload) = match self.operation {
            Operation::GetTask | Operation::CancelTask => ("task", result),
            _ => ["task", "statusUpdate", "artifactUpdate", "message"]
                .into_iter()
                .find_map(|kind| Some((kind, result.get(kind).filter(|p| p.is_object())?)))?,
        };
        let handle = |kind: HandleKind, key| {
            payload.get(key)?.as_str().filter(|id| !id.is_empty()).map(|id| kind.with_id(id))
        };
        let task = handle(HandleKind::Task, if kind == "task" { "id" } else { "taskId" });
        let opened = [handle(HandleKind::Context, "contextId"), task.clone()];
        let mut signals: Vec<Signal> = opened.into_iter().flatten().map(Signal::Opened).collect();
        match kind {
            "message" => signals.push(Signal::Progress(Standing::succeeded("message"))),
            "artifactUpdate" => {}
            _ => {
                let (phase, state) = state_of(payload);
                signals.extend([Signal::Task(task?, phase), self.standing(phase, state)]);
            }
        }
        Some(signals)
    }

    fn standing(&self, phase: Phase, state: &str) -> Signal {
        let is_send = matches!(self.operation, Operation::Send | Operation::Stream);
        let summary = format!("task {state}");
        match phase {
            Phase::Final if is_send && state != "completed" => Signal::Answer(Standing::failed(
                summary,
                if state == "rejected" { Fault::Declined } else { Fault::Broken },
            )),
            Phase::Final => Signal::Answer(Standing::succeeded(summary)),
            Phase::Working if self.operation == Operation::Stream => {
                let summary = format!("the stream ended with the {summary}");
                Signal::Progress(Standing::new(Outcome::Unknown, summary))
            }
            Phase::Working | Phase::Waiting => Signal::Progress(Standing::succeeded(summary)),
        }
    }
}

fn state_of(payload: &Value) -> (Phase, &'static str) {
    match payload.pointer("/status/state").and_then(Value::as_str) {
        Some("TASK_STATE_COMPLETED") => (Phase::Final, "completed"),
        Some("TASK_STATE_FAILED") => (Phase::Final, "failed"),
        Some("TASK_STATE_CANCELED") => (Phase::Final, "canceled"),
        Some("TASK_STATE_REJECTED") => (Phase::Final, "rejected"),
        Some("TASK_STATE_INPUT_REQUIRED") => (Phase::Waiting, "waiting for input"),
        Some("TASK_STATE_AUTH_REQUIRED") => (Phase::Waiting, "waiting for authorization"),
        _ => (Phase::Working, "still working"),
    }
}
