//! Reads A2A replies for the status of calls and tasks, and filters task lists.

use std::borrow::Cow;

use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::card::Card;
use super::member;
use super::operation::{A2aOperation, Dialect};
use crate::call::{Handle, HandleKind};
use crate::protocol::content::{ContentState, ReplyContent, ReplyPart};
use crate::protocol::{
    CallStatus, CallerView, Exchange, OutputSchemas, ReplyAnalysis, Signal, TaskPhase, TaskState,
    UpstreamFault, envelope, listed_tasks,
};
use crate::record::Outcome;
use crate::refusal::Refusal;

/// The state needed to read the replies to one A2A request.
pub(super) struct A2aExchange {
    pub(super) operation: A2aOperation,
    pub(super) dialect: Dialect,
    /// Whether the binding is HTTP+JSON, whose results have no JSON-RPC envelope.
    pub(super) is_rest: bool,
    pub(super) card: Option<Card>,
}

/// Each kind of result: its wrapper key in 1.0, and its `kind` tag in 0.3.
const KINDS: [(&str, &str); 4] = [
    ("task", "task"),
    ("statusUpdate", "status-update"),
    ("artifactUpdate", "artifact-update"),
    ("message", "message"),
];

impl Exchange for A2aExchange {
    fn stub(&self, value: Option<&Value>, _: OutputSchemas<'_>) -> Value {
        let (kind, content) = match value {
            None => ("text", "Done.".into()),
            Some(text @ Value::String(_)) => ("text", text.clone()),
            Some(data) if self.dialect == Dialect::LegacyRest => ("data", json!({"data": data})),
            Some(data) => ("data", data.clone()),
        };
        let wrapped = |key: &str| json!({"message": {"messageId": "stub", "role": "ROLE_AGENT", key: [{kind: content}]}});
        match self.dialect {
            Dialect::Current => wrapped("parts"),
            Dialect::LegacyRest => wrapped("content"),
            Dialect::LegacyRpc => json!({
                "kind": "message", "messageId": "stub", "role": "agent",
                "parts": [{"kind": kind, kind: content}],
            }),
        }
    }

    fn extract_result(&self, message: &Value) -> Option<Value> {
        if envelope::error_signal(message).is_some() {
            return None;
        }
        let result = if self.is_rest { Some(message) } else { message.get("result") };
        let payload = result.and_then(|result| self.payload(result));
        Some(
            payload
                .and_then(|(_, payload)| self.single_data_part(payload))
                .cloned()
                .unwrap_or_default(),
        )
    }

    fn content<'a>(&self, message: &'a Value) -> Option<ReplyContent<'a>> {
        if envelope::error_signal(message).is_some() {
            return Some(ReplyContent::new(message.get("error"), false));
        }
        let result = if self.is_rest { message } else { message.get("result")? };
        let (kind, payload) = match self.operation {
            A2aOperation::GetTask => ("task", result),
            A2aOperation::Send | A2aOperation::Stream | A2aOperation::Subscribe => {
                self.payload(result)?
            }
            _ => return None,
        };
        let state = match (kind, parse_state(payload)) {
            ("message", _) | (_, (TaskPhase::Waiting, _) | (_, "completed")) => {
                ContentState::Succeeded
            }
            (_, (TaskPhase::Final, _)) => ContentState::Failed,
            (_, (TaskPhase::Working, _)) => ContentState::Unfinished,
        };
        Some(ReplyContent { parts: self.reply_parts(payload), state })
    }

    fn listed_handles(&self, message: &Value) -> Vec<Handle> {
        let tasks = if self.is_rest { "/tasks" } else { "/result/tasks" };
        let is_list = self.operation == A2aOperation::ListTasks;
        if is_list { listed_tasks(message.pointer(tasks), "id") } else { Vec::new() }
    }

    fn read_head(&self, status: StatusCode, _headers: &HeaderMap) -> Vec<Signal> {
        let may_be_empty = self.is_rest && self.operation == A2aOperation::DeleteWebhook;
        if may_be_empty {
            vec![Signal::Progress(CallStatus::from_http_status(status))]
        } else {
            Vec::new()
        }
    }

    fn read(&self, message: &mut Value, view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal> {
        let unreadable = || envelope::unexpected_reply("an A2A response");
        if let Some(failure) = envelope::error_signal(message) {
            // A result next to the error would reach the caller unchecked, so it is removed.
            let edited = message.as_object_mut().is_some_and(|message| {
                let before = message.len();
                message.retain(|key, _| matches!(key.as_str(), "jsonrpc" | "id" | "error"));
                message.len() < before
            });
            return Ok(ReplyAnalysis { edited, ..failure.into() });
        }
        let result = if self.is_rest {
            message
        } else {
            message.get_mut("result").ok_or_else(unreadable)?
        };
        match (self.operation, &self.card) {
            (_, Some(card)) => card.read(result, view),
            (A2aOperation::ListTasks, _) => filter_tasks(result, view).ok_or_else(unreadable),
            (A2aOperation::GetTask | A2aOperation::CancelTask, _) => {
                self.read_payload("task", result).ok_or_else(unreadable)
            }
            (A2aOperation::Send | A2aOperation::Stream | A2aOperation::Subscribe, _) => self
                .payload(result)
                .and_then(|(kind, payload)| self.read_payload(kind, payload))
                .ok_or_else(unreadable),
            _ => Ok(Signal::Finished(CallStatus::succeeded("ok")).into()),
        }
    }
}

impl A2aExchange {
    /// Returns the kind of a send's result, and the object inside its wrapper.
    fn payload<'a>(&self, result: &'a Value) -> Option<(&'static str, &'a Value)> {
        KINDS.into_iter().find_map(|(key, tag)| match self.dialect {
            Dialect::LegacyRpc => (result.get("kind")? == tag).then_some((key, result)),
            _ => {
                Some((key, member(result.as_object()?, key).filter(|payload| payload.is_object())?))
            }
        })
    }

    /// The data of a message, or of a task's artifacts, if that is their one and only part.
    fn single_data_part<'a>(&self, payload: &'a Value) -> Option<&'a Value> {
        let list = |container: &'a Value, key: &str| {
            container.get(key).and_then(Value::as_array).into_iter().flatten()
        };
        let containers = list(payload, "artifacts").chain(payload.get("artifact")).chain([payload]);
        let mut parts = containers
            .flat_map(|container| list(container, "parts").chain(list(container, "content")));
        let data = if self.dialect == Dialect::LegacyRest { "/data/data" } else { "/data" };
        parts.next().filter(|_| parts.next().is_none())?.pointer(data)
    }

    /// The texts and data of a message, an update or a task. A task's history is left out, because it
    /// repeats what the caller sent.
    fn reply_parts<'a>(&self, payload: &'a Value) -> Vec<ReplyPart<'a>> {
        let list = |container: &'a Value, key: &str| {
            container.get(key).and_then(Value::as_array).into_iter().flatten()
        };
        let data = if self.dialect == Dialect::LegacyRest { "/data/data" } else { "/data" };
        let appends = payload.get("append") == Some(&Value::Bool(true));
        let containers = list(payload, "artifacts")
            .chain(payload.get("artifact"))
            .chain([payload])
            .chain(payload.pointer("/status/message"));
        let mut parts = Vec::new();
        for container in containers {
            let id =
                container.as_object().and_then(|members| member(members, "artifactId")?.as_str());
            let own = list(container, "parts").chain(list(container, "content"));
            for (position, value) in
                own.filter_map(|part| part.get("text").or(part.pointer(data))).enumerate()
            {
                let starts_artifact = id.is_some() && position == 0 && !appends;
                parts.push(ReplyPart {
                    value: Cow::Borrowed(value),
                    artifact: id.map(str::to_owned),
                    starts_artifact,
                });
            }
        }
        parts
    }

    /// Returns the signals that a task, a message or an update gives.
    fn read_payload(&self, kind: &str, payload: &Value) -> Option<ReplyAnalysis> {
        let task =
            read_handle(HandleKind::Task, payload, if kind == "task" { "id" } else { "taskId" });
        let issued = [read_handle(HandleKind::Context, payload, "contextId"), task.clone()];
        let mut signals: Vec<Signal> =
            issued.into_iter().flatten().map(Signal::HandleIssued).collect();
        match kind {
            "message" => signals.push(Signal::Progress(CallStatus::succeeded("message"))),
            "artifactUpdate" => {}
            _ => {
                let (phase, state) = parse_state(payload);
                let mut end_status = final_status(phase, state);
                if self.operation == A2aOperation::CancelTask
                    && let Some(end_status) = &mut end_status
                {
                    end_status.fault = None;
                }
                signals.extend([
                    Signal::Task(task?, phase, end_status),
                    self.status_signal(phase, state),
                ]);
            }
        }
        Some(ReplyAnalysis { signals, ..ReplyAnalysis::default() })
    }

    /// Returns the call's status, given the state of its task.
    fn status_signal(&self, phase: TaskPhase, state: &str) -> Signal {
        let is_send = matches!(self.operation, A2aOperation::Send | A2aOperation::Stream);
        let summary = format!("task {state}");
        let task_state = match (phase, state) {
            (TaskPhase::Working, _) => None,
            (TaskPhase::Waiting, _) => Some(TaskState::NeedsInput),
            (TaskPhase::Final, "completed") => Some(TaskState::Completed),
            (TaskPhase::Final, "canceled") => Some(TaskState::Cancelled),
            (TaskPhase::Final, _) => Some(TaskState::Failed),
        };
        if is_send && let Some(fault) = task_fault(phase, state) {
            return Signal::Finished(CallStatus {
                task_state,
                ..CallStatus::failed(summary, fault)
            });
        }
        match phase {
            TaskPhase::Final => {
                Signal::Finished(CallStatus { task_state, ..CallStatus::succeeded(summary) })
            }
            TaskPhase::Working if self.operation == A2aOperation::Stream => {
                let summary = format!("the stream ended with the {summary}");
                Signal::Progress(CallStatus::new(Outcome::Unknown, summary))
            }
            TaskPhase::Working | TaskPhase::Waiting => {
                Signal::Progress(CallStatus { task_state, ..CallStatus::partial(summary) })
            }
        }
    }
}

fn task_fault(phase: TaskPhase, state: &str) -> Option<UpstreamFault> {
    let fault =
        if state == "rejected" { UpstreamFault::Declined } else { UpstreamFault::Unhealthy };
    (phase == TaskPhase::Final && state != "completed").then_some(fault)
}

/// Returns a task's final status, or `None` if it has not ended.
fn final_status(phase: TaskPhase, state: &str) -> Option<CallStatus> {
    let summary = format!("task {state}");
    match task_fault(phase, state) {
        Some(fault) => Some(CallStatus::failed(summary, fault)),
        None => (phase == TaskPhase::Final).then(|| CallStatus::succeeded(summary)),
    }
}

/// Keeps only the caller's tasks, since stock servers list everyone's. The total and the page token
/// would reveal the others too, so they are replaced.
fn filter_tasks(result: &mut Value, view: &dyn CallerView) -> Option<ReplyAnalysis> {
    let page = std::mem::take(result.as_object_mut()?);
    let listed = page.get("tasks").and_then(Value::as_array).into_iter().flatten();
    let (handles, tasks): (Vec<Handle>, Vec<&Value>) = listed
        .filter_map(|task| {
            Some((read_handle(HandleKind::Task, task, "id").filter(|h| view.owns(h))?, task))
        })
        .unzip();
    let next =
        member(&page, "nextPageToken").and_then(Value::as_str).filter(|token| !token.is_empty());
    *result = json!({
        "tasks": tasks,
        "nextPageToken": next.map_or(Some(String::new()), |token| view.seal(token))?,
        "pageSize": tasks.len(),
        "totalSize": tasks.len(),
    });
    let phases = handles.into_iter().zip(tasks).map(|(handle, task)| {
        let (phase, state) = parse_state(task);
        Signal::Task(handle, phase, final_status(phase, state))
    });
    let signals = phases.chain([Signal::Finished(CallStatus::succeeded("ok"))]).collect();
    Some(ReplyAnalysis { edited: true, signals, ..ReplyAnalysis::default() })
}

fn read_handle(kind: HandleKind, payload: &Value, key: &str) -> Option<Handle> {
    member(payload.as_object()?, key)?
        .as_str()
        .filter(|id| !id.is_empty())
        .map(|id| kind.with_id(id))
}

fn parse_state(payload: &Value) -> (TaskPhase, &'static str) {
    match payload
        .get("status")
        .and_then(|status| status.get("state"))
        .and_then(Value::as_str)
        .unwrap_or("")
    {
        "TASK_STATE_COMPLETED" | "completed" => (TaskPhase::Final, "completed"),
        "TASK_STATE_FAILED" | "failed" => (TaskPhase::Final, "failed"),
        "TASK_STATE_CANCELED" | "TASK_STATE_CANCELLED" | "canceled" => {
            (TaskPhase::Final, "canceled")
        }
        "TASK_STATE_REJECTED" | "rejected" => (TaskPhase::Final, "rejected"),
        "TASK_STATE_INPUT_REQUIRED" | "input-required" => (TaskPhase::Waiting, "waiting for input"),
        "TASK_STATE_AUTH_REQUIRED" | "auth-required" => {
            (TaskPhase::Waiting, "waiting for authorization")
        }
        _ => (TaskPhase::Working, "still working"),
    }
}
