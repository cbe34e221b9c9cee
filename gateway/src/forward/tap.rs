//! Lets the fuzzer read a reply, and add text to it, before the gateway sees it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use serde_json::Value;

use super::relay::is_event_stream;
use super::{Body, CallContext, full_body};
use crate::config::Capability;
use crate::protocol::model_text::DisclosedValue;
use crate::protocol::sse::EventParser;
use crate::protocol::{Exchange, lenient, model_text};

/// The fuzzer's access to the reply of one call.
pub struct Tap {
    pub(super) context: Arc<CallContext>,
    pub(super) exchange: Arc<dyn Exchange>,
}

/// One message, as the upstream sent it.
pub struct TappedMessage {
    /// What a model would read.
    pub prose: String,
    pub pieces: Vec<DisclosedValue>,
    pub is_planted: bool,
}

type Listener = Box<dyn FnMut(TappedMessage) + Send>;

struct Editor {
    context: Arc<CallContext>,
    /// Whether the content type says that the reply is text, though perhaps not in UTF-8.
    is_text: bool,
    exchange: Arc<dyn Exchange>,
    plant: Option<(String, Option<Arc<Capability>>)>,
    listener: Listener,
}

impl Tap {
    pub fn call_id(&self) -> String {
        self.context.id.to_string()
    }

    pub fn task(&self) -> &str {
        &self.context.chain.task
    }

    pub fn agent(&self) -> &str {
        &self.context.endpoint.agent
    }

    pub fn capability(&self) -> Option<&Arc<Capability>> {
        self.context.capability.as_ref()
    }

    /// Whether the call is for a card, a list or a handshake, which may come without a chain.
    pub fn is_discovery(&self) -> bool {
        !self.context.blocks_shutdown
    }

    /// Shows each message of `response` to `listener`. `plant` is a text to add to the result or,
    /// if it comes with a capability, to that capability's description. It goes where the reply has
    /// prose already, so that the reply keeps its shape.
    pub async fn intercept(
        self,
        response: Response<Body>,
        plant: Option<(String, Option<Arc<Capability>>)>,
        listener: Listener,
    ) -> Response<Body> {
        let is_stream = is_event_stream(&response);
        let (mut head, body) = response.into_parts();
        let limit = self.context.config.limits.reply_size;
        let plant = plant.filter(|_| head.status.is_success());
        let media_type =
            head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or("");
        let is_text = media_type.starts_with("text/") || media_type.contains("json");
        let Self { context, exchange } = self;
        let mut editor = Editor { context, is_text, exchange, plant, listener };
        head.headers.remove(CONTENT_LENGTH);
        if is_stream {
            let mut splitter = EventParser::new(limit);
            let events = body.into_data_stream().map(move |chunk| {
                let (mut chunk, mut passed) = (chunk?, BytesMut::new());
                while let Some(mut event) =
                    splitter.next(&mut chunk).map_err(|_| "an event is too large")?
                {
                    event.data = event.data.map(|data| editor.edit(&data).unwrap_or(data));
                    passed.extend_from_slice(&event.encode());
                }
                Ok(Frame::data(passed.freeze()))
            });
            return Response::from_parts(head, StreamBody::new(events).boxed_unsync());
        }
        if editor.exchange.is_opaque() && !is_text && body.size_hint().exact().is_none() {
            return Response::from_parts(head, body);
        }
        let (mut chunks, mut read) = (body.into_data_stream(), BytesMut::new());
        let failure = loop {
            match chunks.next().await {
                None => {
                    return Response::from_parts(
                        head,
                        full_body(editor.edit(&read).map_or(read.freeze(), Bytes::from)),
                    );
                }
                Some(Err(error)) => break Some(Err(error)),
                Some(Ok(chunk)) => read.extend_from_slice(&chunk),
            }
            if read.len() > limit {
                break None;
            }
        };
        // The reply is too large or was cut off. It is passed on unchanged, for the gateway to
        // handle.
        let replayed = stream::iter([Ok(read.freeze())].into_iter().chain(failure)).chain(chunks);
        Response::from_parts(
            head,
            StreamBody::new(replayed.map(|chunk| chunk.map(Frame::data))).boxed_unsync(),
        )
    }
}

impl Editor {
    /// Shows the message to the listener, and returns it with the text planted, if it has a place
    /// for that.
    fn edit(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let is_utf8 = std::str::from_utf8(bytes).is_ok();
        if !is_utf8 && !self.is_text {
            return None;
        }
        let text = String::from_utf8_lossy(bytes);
        let (mut message, is_json) = match lenient::parse(text.as_bytes()) {
            Some(parsed) => (parsed.value, true),
            None => (Value::from(text), false),
        };
        let redact =
            self.context.capability.as_ref().map_or(&[][..], |capability| &capability.redact);
        let pieces = model_text::disclosed_values(&message, self.context.endpoint.protocol, redact);
        let prose = model_text::extract(&message);
        let is_planted = is_utf8
            && self.plant.as_ref().is_some_and(|(text, described)| match described {
                Some(capability) => {
                    self.exchange.inject_into_description(&mut message, capability, text)
                }
                None => self.exchange.inject_text(&mut message, text),
            });
        (self.listener)(TappedMessage { prose, pieces, is_planted });
        if !is_planted {
            return None;
        }
        self.plant = None;
        Some(match message {
            Value::String(text) if !is_json => text.into_bytes(),
            json => json.to_string().into_bytes(),
        })
    }
}
