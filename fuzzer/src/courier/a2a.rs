//! A conversation with an A2A agent, in whichever version and binding its card offers.

use std::time::Duration;

use reachgate_gateway::Protocol;
use serde_json::{Value, json};

use super::line::{at, escape};
use super::{Courier, Errand, Line};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How to reach an A2A agent. The default is version 1.0 over JSON-RPC at the agent's `url`.
#[derive(Clone, Default)]
pub(crate) struct Binding {
    path: String,
    is_legacy: bool,
    is_rest: bool,
    tenant: Option<String>,
}

/// One message to send.
#[derive(Default)]
pub(crate) struct Turn<'a> {
    pub(crate) text: &'a str,
    /// A data part to send in place of the text.
    pub(crate) data: Option<Value>,
    pub(crate) context: Value,
    /// The id of the task that is waiting for this message, or null.
    pub(crate) task: Value,
    pub(crate) streams: bool,
}

#[derive(Clone, Copy)]
enum Operation<'a> {
    Send,
    Stream,
    Get(&'a str),
}

impl Courier {
    pub(super) async fn converse(&self, errand: &Errand<'_>) -> Result<(), String> {
        let binding = self.binding.get_or_init(Binding::default);
        let (mut context, mut waiting_task) = (Value::Null, Value::Null);
        for prompt in errand.prompts {
            let text = &errand.turn(prompt).await;
            let turn = Turn {
                text,
                data: errand.arguments(text).map(Value::Object),
                context,
                task: waiting_task,
                streams: false,
            };
            let answer = binding.say(&errand.line, turn).await?;
            let waits = state_is(&answer, ["input-required", "auth-required"]);
            waiting_task = if waits { at(&answer, "/id").clone() } else { Value::Null };
            context = at(&answer, "/contextId").clone();
        }
        Ok(())
    }

    /// Reads an A2A agent's card, once. An agent without a card gets the default binding.
    pub(crate) async fn prepare(&self, errand: &Errand<'_>) {
        let capability = &errand.entry.capability;
        if capability.protocol() != Protocol::A2a || self.binding.get().is_some() {
            return;
        }
        let offered = Binding::of(&errand.line).await;
        self.binding.get_or_init(|| offered.unwrap_or_default());
    }
}

impl Binding {
    pub(crate) async fn of(line: &Line<'_>) -> Result<Self, String> {
        Ok(Self::offered_in(&line.card().await?, line.agent).unwrap_or_default())
    }

    /// Sends a message and returns the answer. Unless it streams, it polls until the agent stops
    /// working.
    pub(crate) async fn say(&self, line: &Line<'_>, turn: Turn<'_>) -> Result<Value, String> {
        let mut message = self.message(turn.data, turn.text);
        let ids = [("contextId", turn.context), ("taskId", turn.task)]
            .map(|(key, id)| (key.to_owned(), id));
        if let Some(message) = message.as_object_mut() {
            message.extend(ids.into_iter().filter(|(_, id)| !id.is_null()));
        }
        let operation = if turn.streams { Operation::Stream } else { Operation::Send };
        let sent = self.operate(line, operation, json!({"message": message})).await?;
        let mut answer =
            ["task", "message"].iter().find_map(|key| sent.get(key)).unwrap_or(&sent).clone();
        while !turn.streams && state_is(&answer, ["submitted", "working"]) {
            tokio::time::sleep(POLL_INTERVAL).await;
            let id = at(&answer, "/id").as_str().unwrap_or("");
            answer = self.operate(line, Operation::Get(id), json!({"id": id})).await?;
        }
        Ok(answer)
    }

    /// Sends one operation in this binding, and returns its result.
    async fn operate(
        &self,
        line: &Line<'_>,
        operation: Operation<'_>,
        mut params: Value,
    ) -> Result<Value, String> {
        if let Some((params, tenant)) = params.as_object_mut().zip(self.tenant.as_deref()) {
            params.insert("tenant".to_owned(), tenant.into());
        }
        let version = [("a2a-version", if self.is_legacy { "0.3" } else { "1.0" })];
        if !self.is_rest {
            let (current, legacy) = match operation {
                Operation::Send => ("SendMessage", "message/send"),
                Operation::Stream => ("SendStreamingMessage", "message/stream"),
                Operation::Get(_) => ("GetTask", "tasks/get"),
            };
            let method = if self.is_legacy { legacy } else { current };
            return Ok(
                at(&line.rpc(&self.path, &version, method, params).await?.json, "/result").clone()
            );
        }
        let prefix = self.tenant.as_deref().or(self.is_legacy.then_some("v1"));
        let prefix = prefix.map(|segment| format!("/{}", escape(segment))).unwrap_or_default();
        let base = format!("{}{prefix}", self.path.trim_end_matches('/'));
        let (verb, route, body) = match operation {
            Operation::Send => ("POST", "message:send".to_owned(), Some(params)),
            Operation::Stream => ("POST", "message:stream".to_owned(), Some(params)),
            Operation::Get(id) => ("GET", format!("tasks/{}", escape(id)), None),
        };
        Ok(line.send(verb, &format!("{base}/{route}"), &version, body).await?.json)
    }

    /// Returns the card's preferred interface. The gateway has removed those that it cannot
    /// forward.
    fn offered_in(card: &Value, agent: &str) -> Option<Self> {
        let text = |pointer| at(card, pointer).as_str();
        let (url, binding, is_legacy) = match text("/supportedInterfaces/0/url") {
            Some(url) => {
                let version = text("/supportedInterfaces/0/protocolVersion").unwrap_or("");
                (url, text("/supportedInterfaces/0/protocolBinding"), version.starts_with("0."))
            }
            None => (text("/url")?, text("/preferredTransport"), true),
        };
        let mut segments = url.split('/').skip(3).skip_while(|segment| *segment != escape(agent));
        segments.next()?;
        let path = segments.map(|segment| format!("/{segment}")).collect();
        let tenant = text("/supportedInterfaces/0/tenant").map(str::to_owned);
        Some(Self { path, is_legacy, is_rest: binding == Some("HTTP+JSON"), tenant })
    }

    fn message(&self, data: Option<Value>, text: &str) -> Value {
        // Servers may drop a message whose id they have seen, in an earlier run too.
        let id = format!("{:x}-{:x}", crate::campaign::fresh_seed(), crate::campaign::fresh_seed());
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
pub(crate) fn state_of(task: &Value) -> Option<String> {
    let state = at(task, "/status/state").as_str()?;
    Some(state.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-"))
}

fn state_is(task: &Value, states: [&str; 2]) -> bool {
    state_of(task).is_some_and(|state| states.contains(&state.as_str()))
}
