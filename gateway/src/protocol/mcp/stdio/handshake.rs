//! What a session's client has told its server, which a new process has to hear again.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::process::Process;
use super::routes::{Delivery, Inbox, Message};
use crate::forward::Failure;
use crate::protocol::mcp::capabilities;

const LARGEST_MESSAGE: usize = 16 << 10;
/// A server that wants the client's roots asks as soon as the handshake is over.
const TIME_TO_ASK: Duration = Duration::from_secs(2);
/// MCP has no way to learn that a server has taken up an answer.
const TIME_TO_APPLY_ROOTS: Duration = Duration::from_millis(250);

/// The JSON form is the content of the session's file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Handshake {
    /// `initialize`, and then `notifications/initialized`.
    messages: Vec<Value>,
    /// The client's latest answer to `roots/list`.
    roots: Option<Value>,
}

impl Handshake {
    /// Returns whether `message` was one to keep.
    pub(super) fn note(&mut self, message: &Message) -> bool {
        let next = ["initialize", "notifications/initialized"].get(self.messages.len()).copied();
        let may_count = message.method().is_none() || message.method() == next;
        let json = Some(message.json()).filter(|json| may_count && json.len() <= LARGEST_MESSAGE);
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

    /// Takes out what a policy that has changed no longer allows. Returns whether that included the roots.
    pub(super) fn keep_allowed(&mut self, asks: &[&str]) -> bool {
        if let Some(stated) =
            self.messages.first_mut().and_then(|it| it.pointer_mut("/params/capabilities"))
        {
            capabilities::keep_allowed(stated, asks);
        }
        self.roots.take_if(|_| !asks.contains(&"roots")).is_some()
    }

    /// A server without its client's roots may use a wider folder, so no call is sent until it has them.
    pub(super) async fn replay(&self, process: &Process) -> Result<(), Failure> {
        let died = || Failure::unsent(process.cause_of_end());
        for message in self.messages.iter().filter_map(message_of) {
            if let Some(mut inbox) = process.send(&message).await.map_err(|_| died())? {
                while !matches!(inbox.next().await.ok_or_else(died)?, Delivery::Response(_)) {}
            }
        }
        let Some(roots) = &self.roots else { return Ok(()) };
        if let Ok(Some(id)) =
            tokio::time::timeout(TIME_TO_ASK, asked_for_roots(process.listen())).await
            && let Some(answer) =
                message_of(&json!({"jsonrpc": "2.0", "id": id, "result": {"roots": roots}}))
        {
            process.send(&answer).await?;
            tokio::time::sleep(TIME_TO_APPLY_ROOTS).await;
        }
        Ok(())
    }
}

/// The id of the server's request.
async fn asked_for_roots(mut inbox: Inbox) -> Option<Value> {
    loop {
        if let Delivery::Other(json) = inbox.next().await?
            && let Some(request) = Message::read(json.into())
            && request.method() == Some("roots/list")
        {
            return request.id().cloned();
        }
    }
}

fn message_of(value: &Value) -> Option<Message> {
    Message::read(Bytes::from(value.to_string()))
}
