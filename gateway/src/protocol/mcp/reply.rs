//! MCP replies: sessions, outcomes and filtered lists.

use http::{StatusCode, response};
use serde_json::{Value, json};

use super::headers::SESSION;
use crate::call::{Handle, HandleKind};
use crate::config::Method;
use crate::json::Object;
use crate::protocol::{Exchange, Fault, Reading, Signal, Standing, View, envelope};
use crate::refusal::Refusal;
use crate::text::quoted;

/// How long a client may keep a filtered list, since the policy behind it can change.
const LONGEST_TTL_MS: u64 = 60_000;

#[derive(Default)]
pub(super) struct Replies {
    /// The id of the request, if it expects a response.
    pub(super) id: Option<Value>,
    pub(super) session: Option<Handle>,
    pub(super) ends_session: bool,
    /// Whether the request is of the 2026 revision.
    pub(super) is_stateless: bool,
}

impl Exchange for Replies {
    fn stub(&self, value: Option<&Value>) -> Value {
        // Clients check `structuredContent` against the tool's output schema. The official
        // servers describe a value that is not an object as `{"result": value}`.
        let value = value.cloned().unwrap_or_else(|| "Done.".into());
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let structured = if value.is_object() { value } else { json!({"result": value}) };
        let mut result = Object::new();
        result.insert("content".to_owned(), json!([{"type": "text", "text": text}]));
        result.insert("structuredContent".to_owned(), structured);
        result.extend(self.is_stateless.then(|| ("resultType".to_owned(), "complete".into())));
        result.into()
    }

    fn read_head(&self, head: &response::Parts) -> Vec<Signal> {
        let mut signals = Vec::new();
        let gone =
            head.status == StatusCode::NOT_FOUND || (self.ends_session && head.status.is_success());
        match (&self.session, head.headers.get(SESSION).and_then(|id| id.to_str().ok())) {
            (Some(session), _) if gone => signals.push(Signal::Released(session.clone())),
            (_, Some(id)) => signals.push(Signal::Opened(HandleKind::Session.with_id(id))),
            _ => {}
        }
        if self.id.is_none() {
            signals.push(Signal::Answer(Standing::of_status(head.status)));
        }
        signals
    }

    fn read(&self, message: &mut Value, view: &dyn View) -> Result<Reading, Refusal> {
        let object =
            message.as_object_mut().ok_or_else(|| envelope::unreadable("an MCP message"))?;
        if let Some(method) = object.get("method") {
            return match object.contains_key("id") {
                true => Err(asks_the_caller(method.as_str().unwrap_or(""))),
                false => Ok(Reading::default()),
            };
        }
        let is_ours =
            object.get("id").is_none_or(|id| id.is_null() || Some(id) == self.id.as_ref());
        let mut reading = Reading::default();
        let answer = match object.get_mut("result").and_then(Value::as_object_mut) {
            Some(result) if result.get("resultType").is_some_and(|kind| kind != "complete") => {
                return Err(asks_the_caller("input"));
            }
            Some(result) => {
                // Whichever request it answers: a resumed stream replays earlier responses.
                reading.edited = filter_tools(result, view);
                Some(match result.get("isError").and_then(Value::as_bool) {
                    Some(true) => Signal::Answer(Standing::failed("tool error", Fault::Unclear)),
                    _ => Signal::Answer(Standing::succeeded("ok")),
                })
            }
            None => envelope::failure(message),
        };
        reading.signals.extend(answer.filter(|_| is_ours));
        Ok(reading)
    }
}

fn asks_the_caller(what: &str) -> Refusal {
    Refusal::not_allowed(format!("the server asked its caller for {}", quoted(what)))
}

/// Returns whether the result was a list of tools.
fn filter_tools(result: &mut Object, view: &dyn View) -> bool {
    let Some(tools) = result.get_mut("tools").and_then(Value::as_array_mut) else { return false };
    tools.retain(|tool| {
        let name = tool.get("name").and_then(Value::as_str);
        name.is_some_and(|name| view.lists(&Method::Named(name.to_owned())))
    });
    if let Some(scope) = result.get_mut("cacheScope") {
        *scope = "private".into();
    }
    if let Some(ttl) = result.get_mut("ttlMs") {
        *ttl = ttl.as_u64().unwrap_or(0).min(LONGEST_TTL_MS).into();
    }
    true
}
