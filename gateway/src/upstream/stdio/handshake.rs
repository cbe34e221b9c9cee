//! Records a session's handshake, and replays it to a new process.

use std::time::Duration;

use bytes::Bytes;
use reachgate_core::id::CallId;
use reachgate_core::protocol::mcp::capabilities;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::process::Process;
use super::router::{Delivery, Inbox, Message};
use crate::upstream::SendError;

const MAX_MESSAGE_SIZE: usize = 16 << 10;
/// A server that wants the client's roots asks as soon as the handshake is over.
const ROOTS_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// MCP has no way to learn that a server has taken up an answer.
const ROOTS_APPLY_DELAY: Duration = Duration::from_millis(250);

/// What a session's client has told its server. It is stored as JSON in the session's file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Handshake {
    /// `initialize`, and then `notifications/initialized`.
    messages: Vec<Value>,
    /// The client's latest answer to `roots/list`.
    roots: Option<Value>,
    /// The call that the client was serving when it first used the session.
    #[serde(default)]
    pub(super) parent: Option<CallId>,
}

impl Handshake {
    /// Records `message` if it is part of the handshake, and returns whether it was.
    pub(super) fn record(&mut self, message: &Message) -> bool {
        let next = ["initialize", "notifications/initialized"].get(self.messages.len()).copied();
        let is_candidate = message.method().is_none() || message.method() == next;
        let json =
            Some(message.json()).filter(|json| is_candidate && json.len() <= MAX_MESSAGE_SIZE);
        let Some(value) = json.and_then(|json| serde_json::from_slice::<Value>(json).ok()) else {
            return false;
        };
        match value.pointer("/result/roots") {
            _ if message.method().is_some() => self.messages.push(value),
            Some(roots) => self.roots = Some(roots.clone()),
            None => return false,
        }
        true
    }

    /// Removes what the current policy no longer allows. Returns whether the roots were removed.
    pub(super) fn retain_allowed(&mut self, asks: &[&str]) -> bool {
        if let Some(advertised) =
            self.messages.first_mut().and_then(|it| it.pointer_mut("/params/capabilities"))
        {
            capabilities::retain_allowed(advertised, asks);
        }
        self.roots.take_if(|_| !asks.contains(&"roots")).is_some()
    }

    /// Replays the handshake, and answers the server's request for roots. A server without its
    /// client's roots may use a wider folder, so calls wait until this returns.
    pub(super) async fn replay(&self, process: &Process) -> Result<(), SendError> {
        let died = || SendError::unsent(process.exit_cause());
        for message in self.messages.iter().filter_map(to_message) {
            if let Some(mut inbox) = process.send(&message).await.map_err(|_| died())? {
                while !matches!(inbox.next().await.ok_or_else(died)?, Delivery::Response(_)) {}
            }
        }
        let Some(roots) = &self.roots else { return Ok(()) };
        if let Ok(Some(id)) =
            tokio::time::timeout(ROOTS_REQUEST_TIMEOUT, wait_for_roots_request(process.listen()))
                .await
            && let Some(answer) =
                to_message(&json!({"jsonrpc": "2.0", "id": id, "result": {"roots": roots}}))
        {
            process.send(&answer).await?;
            tokio::time::sleep(ROOTS_APPLY_DELAY).await;
        }
        Ok(())
    }
}

/// Waits for the server's `roots/list` request, and returns its id.
async fn wait_for_roots_request(mut inbox: Inbox) -> Option<Value> {
    loop {
        if let Delivery::Other(json) = inbox.next().await?
            && let Some(request) = Message::read(json.into())
            && request.method() == Some("roots/list")
        {
            return request.id().cloned();
        }
    }
}

fn to_message(value: &Value) -> Option<Message> {
    Message::read(Bytes::from(value.to_string()))
}
