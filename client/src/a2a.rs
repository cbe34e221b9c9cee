//! A conversation with an A2A agent, in whichever version and binding its card offers.

use std::time::Duration;

use reachgate_core::id::random_seed;
use reachgate_core::json::value_at;
use serde_json::{Value, json};

use crate::connection::{Connection, Transport, percent_encode};
use crate::error::ClientError;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How to reach an A2A agent. The default is version 1.0 over JSON-RPC at the agent's `url`.
#[derive(Clone, Default)]
pub struct Binding {
    path: String,
    is_legacy: bool,
    is_rest: bool,
    tenant: Option<String>,
}

/// One message to send.
#[derive(Default)]
pub struct Turn<'a> {
    pub text: &'a str,
    /// A data part to send in place of the text.
    pub data: Option<Value>,
    pub context: Value,
    /// The id of the task that is waiting for this message, or null.
    pub task: Value,
    pub streams: bool,
}

#[derive(Clone, Copy)]
enum A2aOperation<'a> {
    Send,
    Stream,
    Get(&'a str),
}

impl Binding {
    pub async fn discover(
        connection: &Connection<'_, impl Transport>,
    ) -> Result<Self, ClientError> {
        Ok(Self::from_card(&connection.fetch_card().await?, &connection.base).unwrap_or_default())
    }

    /// Sends a message and returns the answer. Unless it streams, it polls until the agent stops
    /// working.
    pub async fn send_message(
        &self,
        connection: &Connection<'_, impl Transport>,
        turn: Turn<'_>,
    ) -> Result<Value, ClientError> {
        let mut message = self.build_message(turn.data, turn.text);
        let ids = [("contextId", turn.context), ("taskId", turn.task)]
            .map(|(key, id)| (key.to_owned(), id));
        if let Some(message) = message.as_object_mut() {
            message.extend(ids.into_iter().filter(|(_, id)| !id.is_null()));
        }
        let operation = if turn.streams { A2aOperation::Stream } else { A2aOperation::Send };
        let sent = self.send_operation(connection, operation, json!({"message": message})).await?;
        let mut answer =
            ["task", "message"].iter().find_map(|key| sent.get(key)).unwrap_or(&sent).clone();
        while !turn.streams && is_in_state(&answer, ["submitted", "working"]) {
            tokio::time::sleep(POLL_INTERVAL).await;
            let id = value_at(&answer, "/id").as_str().unwrap_or("");
            answer =
                self.send_operation(connection, A2aOperation::Get(id), json!({"id": id})).await?;
        }
        Ok(answer)
    }

    /// Sends one operation in this binding, and returns its result.
    async fn send_operation(
        &self,
        connection: &Connection<'_, impl Transport>,
        operation: A2aOperation<'_>,
        mut params: Value,
    ) -> Result<Value, ClientError> {
        if let Some((params, tenant)) = params.as_object_mut().zip(self.tenant.as_deref()) {
            params.insert("tenant".to_owned(), tenant.into());
        }
        let version = [("a2a-version", if self.is_legacy { "0.3" } else { "1.0" })];
        if !self.is_rest {
            let (current, legacy) = match operation {
                A2aOperation::Send => ("SendMessage", "message/send"),
                A2aOperation::Stream => ("SendStreamingMessage", "message/stream"),
                A2aOperation::Get(_) => ("GetTask", "tasks/get"),
            };
            let method = if self.is_legacy { legacy } else { current };
            return Ok(value_at(
                &connection.rpc(&self.path, &version, method, params).await?.json,
                "/result",
            )
            .clone());
        }
        let prefix = self.tenant.as_deref().or(self.is_legacy.then_some("v1"));
        let prefix =
            prefix.map(|segment| format!("/{}", percent_encode(segment))).unwrap_or_default();
        let base = format!("{}{prefix}", self.path.trim_end_matches('/'));
        let (verb, route, body) = match operation {
            A2aOperation::Send => ("POST", "message:send".to_owned(), Some(params)),
            A2aOperation::Stream => ("POST", "message:stream".to_owned(), Some(params)),
            A2aOperation::Get(id) => ("GET", format!("tasks/{}", percent_encode(id)), None),
        };
        Ok(connection.send(verb, &format!("{base}/{route}"), &version, body).await?.json)
    }

    /// Returns the card's preferred interface. The gateway has removed those that it cannot
    /// forward.
    fn from_card(card: &Value, agent_path: &str) -> Option<Self> {
        let text = |pointer| value_at(card, pointer).as_str();
        let (url, binding, is_legacy) = match text("/supportedInterfaces/0/url") {
            Some(url) => {
                let version = text("/supportedInterfaces/0/protocolVersion").unwrap_or("");
                (url, text("/supportedInterfaces/0/protocolBinding"), version.starts_with("0."))
            }
            None => (text("/url")?, text("/preferredTransport"), true),
        };
        let mut segments = url
            .split('/')
            .skip(3)
            .skip_while(|segment| *segment != agent_path.trim_start_matches('/'));
        segments.next()?;
        let path = segments.map(|segment| format!("/{segment}")).collect();
        let tenant = text("/supportedInterfaces/0/tenant").map(str::to_owned);
        Some(Self { path, is_legacy, is_rest: binding == Some("HTTP+JSON"), tenant })
    }

    fn build_message(&self, data: Option<Value>, text: &str) -> Value {
        // Servers may drop a message whose id they have seen, in an earlier run too.
        let id = format!("{:x}-{:x}", random_seed(), random_seed());
        let (kind, content) = match data {
            Some(data) if self.is_legacy && self.is_rest => ("data", json!({"data": data})),
            Some(data) => ("data", data),
            None => ("text", text.into()),
        };
        match (self.is_legacy, self.is_rest) {
            (false, _) => json!({"messageId": id, "role": "ROLE_USER", "parts": [{kind: content}]}),
            (true, true) => {
                json!({"messageId": id, "role": "ROLE_USER", "content": [{kind: content}]})
            }
            (true, false) => {
                json!({"kind": "message", "messageId": id, "role": "user", "parts": [{"kind": kind, kind: content}]})
            }
        }
    }
}

/// Returns a task's state, spelled as in A2A 0.3.
pub fn task_state(task: &Value) -> Option<String> {
    let state = value_at(task, "/status/state").as_str()?;
    Some(state.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-"))
}

/// Whether the task waits for another message from its caller.
pub fn needs_input(task: &Value) -> bool {
    is_in_state(task, ["input-required", "auth-required"])
}

fn is_in_state(task: &Value, states: [&str; 2]) -> bool {
    task_state(task).is_some_and(|state| states.contains(&state.as_str()))
}
