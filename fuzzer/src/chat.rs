//! The history of a conversation with an OpenAI-style chat endpoint, which keeps none itself.

use reachgate_core::json::{Object, value_at};
use reachgate_core::protocol::sse::json_messages;
use reachgate_core::test_plan::{EntryPoint, PROMPT};
use serde_json::{Value, json};

/// The user's and the assistant's messages so far.
#[derive(Default)]
pub(crate) struct ChatHistory(Vec<Value>);

impl ChatHistory {
    /// If the entry has its prompt in a list of `messages`, puts the earlier turns before that message.
    pub(crate) fn insert_into(&mut self, args: &mut Object, entry: &EntryPoint) -> Option<()> {
        let written = entry.args.as_ref()?.get("messages")?.as_array()?;
        let position = written
            .iter()
            .position(|it| it.get("role").is_some() && it.to_string().contains(PROMPT))?;
        let messages = args.get_mut("messages")?.as_array_mut()?;
        self.0.push(messages.get(position)?.clone());
        messages.splice(position..=position, self.0.iter().cloned());
        Some(())
    }

    /// Adds the assistant's text from a completion, whole or streamed.
    pub(crate) fn add_answer(&mut self, body: &[u8]) {
        let chunks = json_messages(body);
        let texts = chunks.iter().flat_map(|chunk| {
            [
                "/choices/0/message/content",
                "/choices/0/delta/content",
                "/message/content",
                "/content/0/text",
            ]
            .map(|at| value_at(chunk, at).as_str())
        });
        let text: String = texts.flatten().collect();
        if !self.0.is_empty() && !text.is_empty() {
            self.0.push(json!({"role": "assistant", "content": text}));
        }
    }
}
