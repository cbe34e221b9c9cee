//! Traces the values of an HTTP reply that is relayed as bytes, without holding the reply back.

use bytes::Bytes;
use http::Response;
use reachgate_core::catalog::Limits;
use reachgate_core::protocol::sse::{EventParser, is_event_stream};

use crate::body::Body;
use crate::engine::InFlightCall;

/// What has been relayed of a reply, and not yet traced.
pub(super) struct BodyCopy {
    has_succeeded: bool,
    limit: usize,
    buffer: Buffer,
}

enum Buffer {
    /// Each event of an event stream is traced by itself.
    Events(EventParser),
    Whole(Vec<u8>),
    /// The reply has ended, or is too large to trace.
    Closed,
}

impl BodyCopy {
    pub(super) fn new(response: &Response<Body>, limits: &Limits) -> Self {
        let limit = limits.reply_size;
        let buffer = if is_event_stream(response) {
            Buffer::Events(EventParser::new(limit))
        } else {
            Buffer::Whole(Vec::new())
        };
        Self { has_succeeded: response.status().is_success(), limit, buffer }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        match &self.buffer {
            Buffer::Events(parser) => parser.buffered_bytes(),
            Buffer::Whole(bytes) => bytes.len(),
            Buffer::Closed => 0,
        }
    }

    /// Takes the next chunk, before the caller gets it.
    pub(super) fn push(&mut self, mut chunk: Bytes, is_last: bool, call: &mut InFlightCall) {
        match &mut self.buffer {
            Buffer::Events(parser) => loop {
                match parser.next(&mut chunk) {
                    Ok(Some(event)) => {
                        call.trace_body(&event.data.unwrap_or_default(), self.has_succeeded)
                    }
                    Ok(None) => return,
                    Err(_) => break,
                }
            },
            Buffer::Whole(bytes) if bytes.len() + chunk.len() <= self.limit => {
                bytes.extend_from_slice(&chunk);
                if !is_last {
                    return;
                }
                call.trace_body(bytes, self.has_succeeded);
            }
            Buffer::Whole(_) | Buffer::Closed => {}
        }
        self.buffer = Buffer::Closed;
    }
}
