//! Parses a streamed reply, as server-sent events or JSON Lines, and recognises its final event.

use bytes::Bytes;
use reachgate_client::a2a::task_state;
use reachgate_core::json::value_at;
use reachgate_core::protocol::sse::EventParser;
use reachgate_core::text::pluralize;
use regex::Regex;
use serde_json::Value;
use tokio::time::Instant;

use crate::failure::excerpt;

const FINAL_EVENT_NAMES: &[&str] = &[
    "done",
    "end",
    "complete",
    "completed",
    "finish",
    "finished",
    "stop",
    "message_stop",
    "message_end",
    "response.completed",
    "run_finished",
];
/// Past this many events, a stream is still read to its end, but only its latest event is added.
const MAX_EVENTS: usize = 100_000;

/// An incremental parser of a streamed reply, with the events that it has read so far.
pub(super) struct StreamParser {
    /// The parser for server-sent events, or `None` if the stream is JSON Lines.
    sse: Option<EventParser>,
    /// The start of a line of JSON.
    line: Vec<u8>,
    pub(super) events: Vec<Event>,
    pub(super) is_complete: bool,
}

/// One server-sent event, or one line of JSON.
pub(super) struct Event {
    pub(super) name: String,
    pub(super) data: String,
    /// The data parsed as JSON, or null if it is not JSON.
    pub(super) json: Value,
    pub(super) received_at: Instant,
}

impl StreamParser {
    /// Returns a parser if the content type is that of a stream.
    pub(super) fn for_content_type(content_type: &str) -> Option<Self> {
        let kind = content_type.to_lowercase();
        let is_sse = kind.contains("text/event-stream");
        (is_sse || kind.contains("ndjson") || kind.contains("jsonl")).then(|| Self {
            sse: is_sse.then(|| EventParser::new(usize::MAX)),
            line: Vec::new(),
            events: Vec::new(),
            is_complete: false,
        })
    }

    /// Parses more bytes. Returns whether the stream has ended, with its final event or an error.
    pub(super) fn feed(&mut self, bytes: &[u8], final_event: Option<&Regex>) -> bool {
        let mut input = Bytes::copy_from_slice(bytes);
        while !self.has_ended()
            && let Some((name, data)) = self.next_event(&mut input)
        {
            if !name.is_empty() || !data.is_empty() {
                self.add_event(name, data, final_event);
            }
        }
        self.has_ended()
    }

    /// Handles the end of the body. Servers often leave out the blank line after their last event.
    pub(super) fn finish(&mut self, final_event: Option<&Regex>) {
        self.feed(b"\n\n", final_event);
        let has_stopped = |event: &Event| {
            ["stop", "length"]
                .iter()
                .any(|reason| value_at(&event.json, "/choices/0/finish_reason") == reason)
        };
        self.is_complete |=
            final_event.is_none() && self.events.iter().rev().take(2).any(has_stopped);
    }

    fn has_ended(&self) -> bool {
        self.is_complete || self.error().is_some()
    }

    /// Takes the next event's name and data from `input`.
    fn next_event(&mut self, input: &mut Bytes) -> Option<(String, String)> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if let Some(parser) = &mut self.sse {
            let event = parser.next(input).ok()??;
            return Some((text(event.name()), text(event.data.as_deref().unwrap_or_default())));
        }
        let end = input.iter().position(|byte| *byte == b'\n');
        self.line.extend_from_slice(&input.split_to(end.map_or(input.len(), |end| end + 1)));
        let line = end.map(|_| text(&std::mem::take(&mut self.line)))?;
        Some((String::new(), line.trim_start_matches('\u{feff}').trim().to_owned()))
    }

    fn add_event(&mut self, name: String, data: String, final_event: Option<&Regex>) {
        let json = serde_json::from_str(&data).unwrap_or_default();
        let event = Event { name, data, json, received_at: Instant::now() };
        self.is_complete = match final_event {
            Some(pattern) => pattern.is_match(&event.name) || pattern.is_match(&event.data),
            None => event.is_final(),
        };
        self.events.truncate(MAX_EVENTS - 1);
        self.events.push(event);
    }

    /// Returns the error's message, if the last event is an error.
    pub(super) fn error(&self) -> Option<String> {
        let last = self.events.last()?;
        let error = last.json.get("error").filter(|error| !error.is_null() && **error != false);
        let is_error = error.is_some()
            || ["error", "run_error", "response.failed"].contains(&last.kind().as_str());
        is_error.then(|| {
            error
                .map_or(&last.json, |error| error)
                .get("message")
                .and_then(Value::as_str)
                .unwrap_or(&last.data)
                .to_owned()
        })
    }

    /// Describes the events received so far, for a failure message.
    pub(super) fn describe_progress(&self) -> String {
        let last = self.events.last().map(|event| {
            format!(", the last of them `{}`", excerpt(&format!("{} {}", event.name, event.data)))
        });
        pluralize(self.events.len(), "event") + &last.unwrap_or_default()
    }

    /// Joins the text pieces of all the events.
    pub(super) fn joined_text(&self) -> String {
        fn collect_text(value: &Value, is_text: bool, joined: &mut String) {
            match value {
                Value::String(text) if is_text => joined.push_str(text),
                Value::Array(items) => {
                    for item in items {
                        collect_text(item, false, joined);
                    }
                }
                Value::Object(members) => {
                    let keys = ["content", "text", "delta", "token", "answer", "response", "chunk"];
                    for (key, member) in members {
                        collect_text(member, keys.contains(&key.as_str()), joined);
                    }
                }
                _ => {}
            }
        }
        let mut joined = String::new();
        for event in self.events.iter().filter(|event| !event.is_sentinel()) {
            match event.json {
                Value::String(_) | Value::Array(_) | Value::Object(_) => {
                    collect_text(&event.json, true, &mut joined)
                }
                // A piece of plain text, though it may look like a number.
                _ => joined += &event.data,
            }
        }
        joined
    }
}

impl Event {
    /// Returns the event's name, or else the `type` or `event` in its JSON, in lower case.
    pub(super) fn kind(&self) -> String {
        let own = Some(self.name.as_str()).filter(|name| !["", "message"].contains(name));
        own.or_else(|| ["type", "event"].iter().find_map(|key| self.json.get(key)?.as_str()))
            .unwrap_or("")
            .to_lowercase()
    }

    /// Returns the payload of an A2A event, in any dialect.
    pub(super) fn a2a_payload(&self) -> &Value {
        let result = self.json.get("result").unwrap_or(&self.json);
        ["task", "statusUpdate", "artifactUpdate", "message"]
            .iter()
            .find_map(|key| result.get(key).filter(|inner| inner.is_object()))
            .unwrap_or(result)
    }

    fn is_sentinel(&self) -> bool {
        ["[DONE]", "DONE"].contains(&self.data.trim())
    }

    fn is_final(&self) -> bool {
        let update = self.a2a_payload();
        let ends_rpc = self.json.get("jsonrpc").and(self.json.get("result")).is_some()
            && update.get("artifact").is_none();
        match task_state(update) {
            Some(state) => !["submitted", "working"].contains(&state.as_str()),
            None => {
                ends_rpc
                    || update.get("messageId").and(update.get("role")).is_some()
                    || self.is_sentinel()
                    || FINAL_EVENT_NAMES.contains(&self.kind().as_str())
                    || ["done", "final"]
                        .iter()
                        .any(|key| self.json.get(key) == Some(&Value::Bool(true)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::StreamParser;

    #[test]
    fn pieces_are_put_together_without_the_end_mark() {
        for (pieces, whole) in [
            (&["Order-", "17", " is ", "true", "[DONE]"][..], "Order-17 is true"),
            (&[r#"{"delta":"{\"a\":"}"#, r#"{"delta":"1}"}"#, "[DONE]"], r#"{"a":1}"#),
        ] {
            let mut stream = StreamParser::for_content_type("text/event-stream").unwrap();
            for piece in pieces {
                stream.feed(format!("data: {piece}\n\n").as_bytes(), None);
            }
            assert_eq!(stream.joined_text(), whole);
        }
    }

    #[test]
    fn a_stream_is_complete_at_its_final_event_wherever_it_is_split() {
        let working = r#"data: {"jsonrpc":"2.0","result":{"statusUpdate":{"status":{"state":"TASK_STATE_WORKING"}}}}"#;
        for (kind, start, end) in [
            (
                "text/event-stream",
                "data: {\"delta\":\"订\"}\r\n\r\n: ping\n\n",
                // A carriage return ends a line by itself.
                "data: [DONE]\r\n\r",
            ),
            (
                "text/event-stream; charset=utf-8",
                "event: token\ndata: done\n\n",
                "event: message_stop\ndata: {}\n\n",
            ),
            (
                "text/event-stream",
                &format!("{working}\n\n"),
                &format!("{}\n\n", working.replace("WORKING", "COMPLETED")),
            ),
            ("application/x-ndjson", "{\"done\":false}\n", "{\"done\":true}\n"),
        ] {
            let mut stream = StreamParser::for_content_type(kind).unwrap();
            let ends: Vec<bool> =
                [start, end].concat().bytes().map(|byte| stream.feed(&[byte], None)).collect();
            assert_eq!(
                (ends.iter().position(|is_over| *is_over), stream.events.len()),
                (Some(ends.len() - 1), 2),
                "{end}"
            );
        }
    }
}
