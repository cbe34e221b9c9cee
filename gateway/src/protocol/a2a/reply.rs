//! Reads A2A replies for the status of calls and tasks, and filters task lists.

use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::card::Card;
use super::member;
use super::operation::{Dialect, Operation};
use crate::audit::Outcome;
use crate::call::{Handle, HandleKind};
use crate::protocol::{
    Exchange, Fate, Fault, OutputSchemas, Phase, Reading, Signal, Standing, View, envelope,
    listed_tasks, prose,
};
use crate::refusal::Refusal;

/// The state needed to read the replies to one A2A request.
pub(super) struct Replies {
    pub(super) operation: Operation,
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

impl Exchange for Replies {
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

    fn result(&self, message: &Value) -> Option<Value> {
        if envelope::failure(message).is_some() {
            return None;
        }
        let result = if self.is_rest { Some(message) } else { message.get("result") };
        let payload = result.and_then(|result| self.payload(result));
        Some(payload.and_then(|(_, payload)| self.only_data(payload)).cloned().unwrap_or_default())
    }

    fn plant(&self, message: &mut Value, text: &str) -> bool {
        let Some(result) = (if self.is_rest { Some(message) } else { message.get_mut("result") })
        else {
            return false;
        };
        let kind = self
            .payload(result)
            .map(|(kind, _)| kind)
            .filter(|_| self.dialect != Dialect::LegacyRpc);
        let Some(payload) =
            result.pointer_mut(&kind.map(|kind| format!("/{kind}")).unwrap_or_default())
        else {
            return false;
        };
        let mut holders = ["/artifacts/0", "/artifact", "", "/status/message"]
            .into_iter()
            .flat_map(|holder| ["parts", "content"].map(|parts| format!("{holder}/{parts}")));
        holders
            .any(|parts| payload.pointer_mut(&parts).is_some_and(|parts| prose::plant(parts, text)))
    }

    fn listed(&self, message: &Value) -> Vec<Handle> {
        let tasks = if self.is_rest { "/tasks" } else { "/result/tasks" };
        let is_list = self.operation == Operation::ListTasks;
        if is_list { listed_tasks(message.pointer(tasks), "id") } else { Vec::new() }
    }

    fn read_head(&self, status: StatusCode, _headers: &HeaderMap) -> Vec<Signal> {
        let may_be_empty = self.is_rest && self.operation == Operation::DeleteWebhook;
        if may_be_empty { vec![Signal::Progress(Standing::of_status(status))] } else { Vec::new() }
    }

    fn read(&self, message: &mut Value, view: &dyn View) -> Result<Reading, Refusal> {
        let unreadable = || envelope::unreadable("an A2A response");
        if let Some(failure) = envelope::failure(message) {
            // A result next to the error would reach the caller unchecked, so it is removed.
            let edited = message.as_object_mut().is_some_and(|message| {
                let before = message.len();
                message.retain(|key, _| matches!(key.as_str(), "jsonrpc" | "id" | "error"));
                message.len() < before
            });
            return Ok(Reading { edited, ..failure.into() });
        }
        let result = if self.is_rest {
            message
        } else {
            message.get_mut("result").ok_or_else(unreadable)?
        };
        match (self.operation, &self.card) {
            (_, Some(card)) => card.read(result, view),
            (Operation::ListTasks, _) => filter_tasks(result, view).ok_or_else(unreadable),
            (Operation::GetTask | Operation::CancelTask, _) => {
                self.follow("task", result).ok_or_else(unreadable)
            }
            (Operation::Send | Operation::Stream | Operation::Subscribe, _) => self
                .payload(result)
                .and_then(|(kind, payload)| self.follow(kind, payload))
                .ok_or_else(unreadable),
            _ => Ok(Signal::Answer(Standing::succeeded("ok")).into()),
        }
    }
}

impl Replies {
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
    fn only_data<'a>(&self, payload: &'a Value) -> Option<&'a Value> {
        let list = |holder: &'a Value, key: &str| {
            holder.get(key).and_then(Value::as_array).into_iter().flatten()
        };
        let holders = list(payload, "artifacts").chain(payload.get("artifact")).chain([payload]);
        let mut parts =
            holders.flat_map(|holder| list(holder, "parts").chain(list(holder, "content")));
        let data = if self.dialect == Dialect::LegacyRest { "/data/data" } else { "/data" };
        parts.next().filter(|_| parts.next().is_none())?.pointer(data)
    }

    /// Returns the signals that a task, a message or an update gives.
    fn follow(&self, kind: &str, payload: &Value) -> Option<Reading> {
        let task = handle(HandleKind::Task, payload, if kind == "task" { "id" } else { "taskId" });
        let opened = [handle(HandleKind::Context, payload, "contextId"), task.clone()];
        let mut signals: Vec<Signal> = opened.into_iter().flatten().map(Signal::Opened).collect();
        match kind {
            "message" => signals.push(Signal::Progress(Standing::succeeded("message"))),
            "artifactUpdate" => {}
            _ => {
                let (phase, state) = state_of(payload);
                let mut ending = ending_of(phase, state);
                if self.operation == Operation::CancelTask
                    && let Some(ending) = &mut ending
                {
                    ending.fault = None;
                }
                signals.extend([Signal::Task(task?, phase, ending), self.standing(phase, state)]);
            }
        }
        Some(Reading { signals, ..Reading::default() })
    }

    /// Returns the call's status, given the state of its task.
    fn standing(&self, phase: Phase, state: &str) -> Signal {
        let is_send = matches!(self.operation, Operation::Send | Operation::Stream);
        let summary = format!("task {state}");
        let fate = match (phase, state) {
            (Phase::Working, _) => None,
            (Phase::Waiting, _) => Some(Fate::NeedsAPerson),
            (Phase::Final, "completed") => Some(Fate::Completed),
            (Phase::Final, "canceled") => Some(Fate::Cancelled),
            (Phase::Final, _) => Some(Fate::Failed),
        };
        if is_send && let Some(fault) = fault_of(phase, state) {
            return Signal::Answer(Standing { fate, ..Standing::failed(summary, fault) });
        }
        match phase {
            Phase::Final => Signal::Answer(Standing { fate, ..Standing::succeeded(summary) }),
            Phase::Working if self.operation == Operation::Stream => {
                let summary = format!("the stream ended with the {summary}");
                Signal::Progress(Standing::new(Outcome::Unknown, summary))
            }
            Phase::Working | Phase::Waiting => {
                Signal::Progress(Standing { fate, ..Standing::partial(summary) })
            }
        }
    }
}

fn fault_of(phase: Phase, state: &str) -> Option<Fault> {
    let fault = if state == "rejected" { Fault::Declined } else { Fault::Broken };
    (phase == Phase::Final && state != "completed").then_some(fault)
}

/// Returns a task's final status, or `None` if it has not ended.
fn ending_of(phase: Phase, state: &str) -> Option<Standing> {
    let summary = format!("task {state}");
    match fault_of(phase, state) {
        Some(fault) => Some(Standing::failed(summary, fault)),
        None => (phase == Phase::Final).then(|| Standing::succeeded(summary)),
    }
}

/// Keeps only the caller's tasks, since stock servers list everyone's. The total and the page token
/// would reveal the others too, so they are replaced.
fn filter_tasks(result: &mut Value, view: &dyn View) -> Option<Reading> {
    let page = std::mem::take(result.as_object_mut()?);
    let listed = page.get("tasks").and_then(Value::as_array).into_iter().flatten();
    let (handles, tasks): (Vec<Handle>, Vec<&Value>) = listed
        .filter_map(|task| {
            Some((handle(HandleKind::Task, task, "id").filter(|h| view.owns(h))?, task))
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
        let (phase, state) = state_of(task);
        Signal::Task(handle, phase, ending_of(phase, state))
    });
    let signals = phases.chain([Signal::Answer(Standing::succeeded("ok"))]).collect();
    Some(Reading { edited: true, signals, ..Reading::default() })
}

fn handle(kind: HandleKind, payload: &Value, key: &str) -> Option<Handle> {
    member(payload.as_object()?, key)?
        .as_str()
        .filter(|id| !id.is_empty())
        .map(|id| kind.with_id(id))
}

fn state_of(payload: &Value) -> (Phase, &'static str) {
    match payload
        .get("status")
        .and_then(|status| status.get("state"))
        .and_then(Value::as_str)
        .unwrap_or("")
    {
        "TASK_STATE_COMPLETED" | "completed" => (Phase::Final, "completed"),
        "TASK_STATE_FAILED" | "failed" => (Phase::Final, "failed"),
        "TASK_STATE_CANCELED" | "TASK_STATE_CANCELLED" | "canceled" => (Phase::Final, "canceled"),
        "TASK_STATE_REJECTED" | "rejected" => (Phase::Final, "rejected"),
        "TASK_STATE_INPUT_REQUIRED" | "input-required" => (Phase::Waiting, "waiting for input"),
        "TASK_STATE_AUTH_REQUIRED" | "auth-required" => {
            (Phase::Waiting, "waiting for authorization")
        }
        _ => (Phase::Working, "still working"),
    }
}
