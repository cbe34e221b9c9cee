//! Puts a held call to the user, if the client can show a form and the rule lets the origin approve.
//!
//! The answer comes from the client and goes to the gateway. Neither the model nor a server sees it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use reachgate_core::json::{to_text, value_at};
use reachgate_core::keys::random_bytes;
use reachgate_core::protocol::splice;
use reachgate_core::text::{hex, printable, printable_indented_json};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::relay::{Message, Relay};

const APPROVALS: &str = "/.reach/v1/approvals";
/// A stateless client may never come back with its answer, so the oldest question is dropped.
const MAX_OPEN_QUESTIONS: usize = 100;

/// The questions that the user has not answered yet.
#[derive(Default)]
pub(super) struct Questions {
    session_has_forms: AtomicBool,
    /// In a session, by the id of the request that asks.
    asked: Mutex<HashMap<String, oneshot::Sender<Value>>>,
    /// Without a session: the `requestState`, the approval's id and the held request.
    returned: Mutex<VecDeque<(String, String, Bytes)>>,
}

impl Questions {
    pub(super) fn set_capabilities(&self, capabilities: &Value) {
        self.session_has_forms.store(has_forms(capabilities), Ordering::SeqCst);
    }

    /// Whether `response` answers one of these questions, and so is not for a server.
    pub(super) fn take_answer(&self, response: &Message) -> bool {
        let asker = response.text("/id").and_then(|id| self.asked.lock().remove(id));
        asker.map(|it| it.send(value_at(&response.json, "/result").clone())).is_some()
    }

    /// No answer can come any more.
    pub(super) fn close(&self) {
        let mut asked = self.asked.lock();
        self.set_capabilities(&Value::Null);
        asked.clear();
    }

    fn ask(&self, id: &str) -> Option<oneshot::Receiver<Value>> {
        let ((sender, answer), mut asked) = (oneshot::channel(), self.asked.lock());
        asked.retain(|_, sender| !sender.is_closed());
        self.session_has_forms
            .load(Ordering::SeqCst)
            .then(|| asked.insert(id.to_owned(), sender))
            .map(|_| answer)
    }

    fn take_returned(&self, request: &Message) -> Option<(String, String, Bytes)> {
        let (state, mut returned) = (request.text("/params/requestState")?, self.returned.lock());
        let position = returned.iter().position(|(known, ..)| known == state)?;
        returned.remove(position)
    }
}

fn has_forms(capabilities: &Value) -> bool {
    value_at(capabilities, "/elicitation")
        .as_object()
        .is_some_and(|modes| modes.is_empty() || modes.contains_key("form"))
}

impl Relay {
    /// Sends a request. If it is held, asks the user and sends it once more.
    pub(super) async fn request_with_approval(&self, request: &Message) -> Result<Message, String> {
        let id = value_at(&request.json, "/id");
        if let Some((state, approval, held)) = self.questions.take_returned(request) {
            self.submit(
                &approval,
                value_at(&request.json, &format!("/params/inputResponses/{state}")),
            )
            .await?;
            let bytes = splice::set(&held, &["id"], id).unwrap_or_default();
            let held = Message {
                json: serde_json::from_slice(&bytes).unwrap_or_default(),
                bytes: bytes.into(),
            };
            return Ok(self.request(&held).await?.0);
        }
        let (response, approval) = self.request(request).await?;
        let Some(approval) = approval else { return Ok(response) };
        let Some(form) = self.form_for(&approval).await else { return Ok(response) };
        let key =
            format!("reachgate-{}", hex(&random_bytes::<16>().map_err(|error| error.to_string())?));

        if request.version().is_some() {
            if !has_forms(value_at(
                &request.json,
                "/params/_meta/io.modelcontextprotocol~1clientCapabilities",
            )) {
                return Ok(response);
            }
            let question = json!({"method": "elicitation/create", "params": form});
            let result = json!({"resultType": "input_required", "inputRequests": {&key: question}, "requestState": key});
            let mut returned = self.questions.returned.lock();
            returned.truncate(MAX_OPEN_QUESTIONS - 1);
            returned.push_front((key, approval, request.bytes.clone()));
            return Ok(Message::from_json(json!({"jsonrpc": "2.0", "id": id, "result": result})));
        }
        let Some(answer) = self.questions.ask(&key) else { return Ok(response) };
        self.write(Message::from_json(
            json!({"jsonrpc": "2.0", "id": key, "method": "elicitation/create", "params": form}),
        ))
        .await;
        if !self.submit(&approval, &answer.await.unwrap_or_default()).await? {
            return Ok(response);
        }
        Ok(self.request(request).await?.0)
    }

    /// The question for the user, or `None` if only an operator can approve.
    async fn form_for(&self, approval: &str) -> Option<Value> {
        let mut reply = self
            .gateway
            .send(Method::GET, &format!("{APPROVALS}/{approval}"), &HeaderMap::new(), Bytes::new())
            .await
            .ok()?;
        let hold: Value = serde_json::from_slice(&reply.next().await?).ok()?;
        let text = |key| printable(&to_text(value_at(&hold, key))).into_owned();
        let mut lines = vec![format!(
            "Allow this call of {} once? reachgate holds it, because {}.",
            text("/capability"),
            text("/cause")
        )];
        lines.extend(
            value_at(&hold, "/where_from")
                .as_array()?
                .iter()
                .map(|it| printable(&to_text(it)).into_owned()),
        );
        lines.push(format!("Arguments: {}", printable_indented_json(value_at(&hold, "/args"))));
        let notes = [
            ("/args_cut", "The arguments are too long to show in full."),
            ("/needs_operator", "An operator has to approve it too."),
        ];
        lines.extend(
            notes
                .iter()
                .filter(|(key, _)| *value_at(&hold, key) == true)
                .map(|(_, note)| (*note).to_owned()),
        );
        (text("/status") == "pending").then(|| json!({"message": lines.join("\n"), "requestedSchema": {"type": "object", "properties": {}}}))
    }

    /// Tells the gateway what the user chose. Returns false if the user only closed the form.
    async fn submit(&self, approval: &str, answer: &Value) -> Result<bool, String> {
        let action = match value_at(answer, "/action").as_str() {
            Some("accept") => "approve",
            Some("decline") => "deny",
            _ => return Ok(false),
        };
        // If this is refused, the call's own refusal says where the approval stands.
        self.gateway
            .send(
                Method::POST,
                &format!("{APPROVALS}/{approval}/{action}"),
                &HeaderMap::new(),
                Bytes::new(),
            )
            .await?;
        Ok(true)
    }
}
