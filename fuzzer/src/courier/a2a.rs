//! A conversation with an A2A agent, in whichever version and binding its card offers.

use std::time::Duration;

use reachgate_gateway::Protocol;
use serde_json::{Value, json};

use super::line::{at, escape};
use super::{Courier, Errand};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// By default, 1.0 over JSON-RPC at the agent's `url`.
#[derive(Clone, Default)]
pub(super) struct Binding {
    path: String,
    is_legacy: bool,
    is_rest: bool,
    tenant: Option<String>,
}

impl Courier {
    pub(super) async fn converse(&self, errand: &Errand<'_>) -> Result<(), String> {
        let binding = self.binding.get_or_init(Binding::default);
        let (mut context, mut waiting_task) = (Value::Null, Value::Null);
        for prompt in errand.prompts {
            let prompt = errand.turn(prompt).await;
            let mut message =
                binding.message(errand.arguments(&prompt).map(Value::Object), &prompt);
            let ids = [("contextId", context), ("taskId", waiting_task)]
                .map(|(key, id)| (key.to_owned(), id));
            message
                .as_object_mut()
                .into_iter()
                .for_each(|m| m.extend(ids.clone().into_iter().filter(|(_, id)| !id.is_null())));
            let sent = self.operate(errand, binding, None, json!({"message": message})).await?;
            let mut answer =
                ["task", "message"].iter().find_map(|key| sent.get(key)).unwrap_or(&sent).clone();
            while state_is(&answer, ["submitted", "working"]) {
                tokio::time::sleep(POLL_INTERVAL).await;
                let id = at(&answer, "/id").as_str().unwrap_or("");
                answer = self.operate(errand, binding, Some(id), json!({"id": id})).await?;
            }
            let waits = state_is(&answer, ["input-required", "auth-required"]);
            waiting_task = if waits { at(&answer, "/id").clone() } else { Value::Null };
            context = at(&answer, "/contextId").clone();
        }
        Ok(())
    }

    /// Reads the agent's card, once. An agent without one is no worse off.
    pub(crate) async fn prepare(&self, errand: &Errand<'_>) {
        let capability = &errand.entry.capability;
        if capability.protocol() != Protocol::A2a || self.binding.get().is_some() {
            return;
        }
        let offered = errand
            .line
            .card()
            .await
            .ok()
            .and_then(|card| Binding::offered_in(&card, capability.agent()));
        self.binding.get_or_init(|| offered.unwrap_or_default());
    }

    /// Sends a message, or with `task` asks how that task stands. Returns the result.
    async fn operate(
        &self,
        errand: &Errand<'_>,
        binding: &Binding,
        task: Option<&str>,
        mut params: Value,
    ) -> Result<Value, String> {
        if let Some((params, tenant)) = params.as_object_mut().zip(binding.tenant.as_deref()) {
            params.insert("tenant".to_owned(), tenant.into());
        }
        let version = [("a2a-version", if binding.is_legacy { "0.3" } else { "1.0" })];
        if !binding.is_rest {
            let method = match (binding.is_legacy, task) {
                (false, None) => "SendMessage",
                (false, Some(_)) => "GetTask",
                (true, None) => "message/send",
                (true, Some(_)) => "tasks/get",
            };
            return Ok(at(
                &errand.line.rpc(&binding.path, &version, method, params).await?.json,
                "/result",
            )
            .clone());
        }
        let prefix = binding.tenant.as_deref().or(binding.is_legacy.then_some("v1"));
        let prefix = prefix.map(|segment| format!("/{}", escape(segment))).unwrap_or_default();
        let base = format!("{}{prefix}", binding.path.trim_end_matches('/'));
        let reply = match task {
            None => {
                errand
                    .line
                    .send("POST", &format!("{base}/message:send"), &version, Some(params))
                    .await
            }
            Some(id) => {
                errand
                    .line
                    .send("GET", &format!("{base}/tasks/{}", escape(id)), &version, None)
                    .await
            }
        };
        Ok(reply?.json)
    }
}

impl Binding {
    /// The card's preferred interface. The gateway has left only those that it can forward.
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

/// `states` are spelled as in 0.3.
fn state_is(task: &Value, states: [&str; 2]) -> bool {
    let state = at(task, "/status/state").as_str().unwrap_or("");
    states.contains(
        &state.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-").as_str(),
    )
}
