//! Splits a stream of server-sent events as it arrives.
//!
//! Events are encoded again rather than copied, so the caller sees exactly what the gateway read.

use bytes::Bytes;
use http::Response;
use serde_json::Value;

use super::lenient;
use crate::header::media_type;

/// One server-sent event.
#[derive(Debug, Default, PartialEq)]
pub struct Event {
    /// The `event`, `id` and `retry` lines and the comments, without their line ends.
    fields: Vec<u8>,
    pub data: Option<Vec<u8>>,
}

impl Event {
    pub fn with_data(data: Vec<u8>) -> Self {
        Self { fields: Vec::new(), data: Some(data) }
    }

    /// Builds an `error` event, for clients that recognise errors by the event's type.
    pub fn error(data: Vec<u8>) -> Self {
        Self { fields: b"event: error\n".to_vec(), data: Some(data) }
    }

    pub fn id(&self) -> Option<&[u8]> {
        let mut lines = self.fields.split(|byte| *byte == b'\n');
        lines.find_map(|line| line.strip_prefix(b"id:")).map(<[u8]>::trim_ascii)
    }

    /// Replaces the event's id with what `edit` makes of it, or removes it.
    pub fn edit_id(&mut self, edit: impl Fn(&str) -> Option<String>) {
        let fields = std::mem::take(&mut self.fields);
        for line in fields.split_inclusive(|byte| *byte == b'\n') {
            match line.strip_prefix(b"id:").map(|id| edit(String::from_utf8_lossy(id).trim())) {
                Some(Some(id)) => self.fields.extend(format!("id: {id}\n").bytes()),
                Some(None) => {}
                None => self.fields.extend(line),
            }
        }
    }

    /// The event's type. It is empty if the event has none.
    pub fn name(&self) -> &[u8] {
        let lines = self.fields.split(|byte| *byte == b'\n');
        lines
            .filter_map(|line| line.strip_prefix(b"event:"))
            .next_back()
            .unwrap_or_default()
            .trim_ascii()
    }

    /// Whether it has a type, such as `ping`, that no protocol uses for its own messages.
    pub fn has_unknown_type(&self) -> bool {
        !matches!(self.name(), b"" | b"message" | b"error")
    }

    pub fn encode(self) -> Bytes {
        let mut bytes = self.fields;
        for line in self.data.iter().flat_map(|data| data.split(|byte| *byte == b'\n')) {
            bytes.extend_from_slice(b"data: ");
            bytes.extend_from_slice(line);
            bytes.push(b'\n');
        }
        bytes.push(b'\n');
        bytes.into()
    }

    fn size(&self) -> usize {
        self.fields.len() + self.data.as_ref().map_or(0, Vec::len)
    }
}

/// An event exceeded the size limit.
#[derive(Debug, PartialEq)]
pub struct TooLarge;

/// An incremental parser that turns chunks of a stream into events.
pub struct EventParser {
    limit: usize,
    line: Vec<u8>,
    event: Event,
    at_start: bool,
    after_carriage_return: bool,
}

impl EventParser {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            line: Vec::new(),
            event: Event::default(),
            at_start: true,
            after_carriage_return: false,
        }
    }

    /// The size of the event that is not whole yet.
    pub fn buffered_bytes(&self) -> usize {
        self.event.size() + self.line.len()
    }

    /// Takes bytes from `input` until an event is whole or none are left.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Event>, TooLarge> {
        while !input.is_empty() {
            if std::mem::take(&mut self.after_carriage_return) && input.starts_with(b"\n") {
                drop(input.split_to(1));
                continue;
            }
            let end = input.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
            let piece = input.split_to(end.unwrap_or(input.len()));
            if self.buffered_bytes() + piece.len() > self.limit {
                return Err(TooLarge);
            }
            self.line.extend_from_slice(&piece);
            if end.is_some() {
                self.after_carriage_return = input.split_to(1) == "\r";
                if let Some(event) = self.end_line() {
                    return Ok(Some(event));
                }
            }
        }
        Ok(None)
    }

    fn end_line(&mut self) -> Option<Event> {
        let line = std::mem::take(&mut self.line);
        let bom = std::mem::take(&mut self.at_start).then_some("\u{feff}".as_bytes());
        let line = bom.and_then(|bom| line.strip_prefix(bom)).unwrap_or(&line);
        let mut parts = line.splitn(2, |byte| *byte == b':');
        let (name, value) = (parts.next().unwrap_or(b""), parts.next().unwrap_or(b""));
        match name {
            b"data" => {
                let value = value.strip_prefix(b" ").unwrap_or(value);
                match &mut self.event.data {
                    Some(data) => data.extend([b"\n", value].concat()),
                    None => self.event.data = Some(value.to_vec()),
                }
                None
            }
            _ if line.is_empty() => {
                Some(std::mem::take(&mut self.event)).filter(|event| *event != Event::default())
            }
            // A comment between events keeps the connection alive, so it goes out at once.
            b"" if self.event == Event::default() => {
                Some(Event { fields: [line, b"\n"].concat(), data: None })
            }
            b"event" | b"id" | b"retry" => {
                self.event.fields.extend([line, b"\n"].concat());
                None
            }
            _ => None,
        }
    }
}

/// The JSON messages in a complete reply, which is one JSON value or a stream of events.
pub fn json_messages(body: &[u8]) -> Vec<Value> {
    if let Some(whole) = lenient::parse(body) {
        return vec![whole.value];
    }
    // Servers often leave out the blank line after their last event.
    let mut input = Bytes::from([body, b"\n\n"].concat());
    let mut parser = EventParser::new(usize::MAX);
    let events = std::iter::from_fn(|| parser.next(&mut input).ok()?);
    events.filter_map(|event| Some(lenient::parse(&event.data?)?.value)).collect()
}

/// Whether a successful response is a stream of events.
pub fn is_event_stream<B>(response: &Response<B>) -> bool {
    response.status().is_success()
        && media_type(response.headers()).eq_ignore_ascii_case("text/event-stream")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relay(stream: &[u8], chunk: usize, limit: usize) -> Result<String, TooLarge> {
        let (mut parser, mut output) = (EventParser::new(limit), Vec::new());
        for piece in stream.chunks(chunk) {
            let mut input = Bytes::copy_from_slice(piece);
            while let Some(event) = parser.next(&mut input)? {
                output.extend(event.encode());
            }
        }
        Ok(String::from_utf8(output).unwrap())
    }

    #[test]
    fn every_line_end_and_chunking_gives_the_same_events() {
        let stream =
            "\u{feff}: ping\n\nid: 7\ndata:\n\nevent: error\ndata: {\ndata:  1}\nx: y\n\ndata: cut";
        let expected = ": ping\n\nid: 7\ndata: \n\nevent: error\ndata: {\ndata:  1}\n\n";
        for line_end in ["\n", "\r", "\r\n"] {
            let stream = stream.replace('\n', line_end);
            for chunk in 1..stream.len() {
                assert_eq!(relay(stream.as_bytes(), chunk, 100).unwrap(), expected);
            }
        }
    }

    #[test]
    fn the_limit_is_on_one_event_and_not_on_the_stream() {
        assert!(relay("data: 0123456789\n\n".repeat(50).as_bytes(), 7, 16).is_ok());
        assert_eq!(relay(b"data: 0123456789a\n\n", 7, 16), Err(TooLarge));
        assert_eq!(relay("data: 0\n".repeat(50).as_bytes(), 7, 16), Err(TooLarge));
    }
}
