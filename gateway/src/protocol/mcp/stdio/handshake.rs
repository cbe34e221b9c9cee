//! Records a session's handshake, and replays it to a new process.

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

/// What a session's client has told its server. It is stored as JSON in the session's file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Handshake {
    /// `initialize`, and then `notifications/initialized`.
    messages: Vec<Value>,
    /// The client's latest answer to `roots/list`.
    roots: Option<Value>,
}

impl Handshake {
    /// Records `message` if it is part of the handshake, and returns whether it was.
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

    /// Removes what the current policy no longer allows. Returns whether the roots were removed.
    pub(super) fn keep_allowed(&mut self, asks: &[&str]) -> bool {
        if let Some(stated) =
            self.messages.first_mut().and_then(|it| it.pointer_mut("/params/capabilities"))
        {
            capabilities::keep_allowed(stated, asks);
        }
        self.roots.take_if(|_| !asks.contains(&"roots")).is_some()
    }

    /// Replays the handshake, and answers the server's request for roots. A server without its
    /// client's roots may use a wider folder, so calls wait until this returns.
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

/// Waits for the server's `roots/list` request, and returns its id.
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
