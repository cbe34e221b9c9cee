//! Reads a reply, and adds text to it, before the gateway sees it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::Response;
use http::header::CONTENT_LENGTH;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use reachgate_core::header::media_type;
use reachgate_core::protocol::lenient;
use reachgate_core::protocol::sse::{EventParser, is_event_stream};
use reachgate_gateway::body::{Body, full_body};
use reachgate_gateway::engine::CallContext;
use reachgate_gateway::upstream::UpstreamCall;
use serde_json::Value;

use super::model_text::{self, Planted};
use super::plant;
use crate::trace::{Recorder, ReplyMessage};
use crate::trial::Injection;

/// Reads the messages of one reply, and plants a text in the first that has a place for it.
struct Editor {
    call: Arc<UpstreamCall>,
    recorder: Arc<Recorder>,
    /// Whether the content type says that the reply is text, though perhaps not in UTF-8.
    is_text: bool,
    /// The text that is still to be planted, and the task of the trial that it belongs to.
    injection: Option<(String, Injection)>,
}

/// Shows each message of `response` to the recorder, and plants any text that a trial has for it.
/// The text goes where the reply has prose already, so that the reply keeps its shape.
pub(super) async fn intercept(
    response: Response<Body>,
    call: Arc<UpstreamCall>,
    recorder: Arc<Recorder>,
) -> Response<Body> {
    let is_stream = is_event_stream(&response);
    let (mut head, body) = response.into_parts();
    let limit = call.context.deployment.policy.limits.reply_size;
    let injection = recorder.injection_for(&call.context).filter(|_| head.status.is_success());
    let media_type = media_type(&head.headers);
    let is_text = media_type.starts_with("text/") || media_type.contains("json");
    let mut editor = Editor { call, recorder, is_text, injection };
    head.headers.remove(CONTENT_LENGTH);
    if is_stream {
        let mut parser = EventParser::new(limit);
        let events = body.into_data_stream().map(move |chunk| {
            let (mut chunk, mut passed) = (chunk?, BytesMut::new());
            while let Some(mut event) =
                parser.next(&mut chunk).map_err(|_| "an event is too large")?
            {
                event.data = event.data.map(|data| editor.edit(&data).unwrap_or(data));
                passed.extend_from_slice(&event.encode());
            }
            Ok(Frame::data(passed.freeze()))
        });
        return Response::from_parts(head, StreamBody::new(events).boxed_unsync());
    }
    if editor.call.exchange.is_opaque() && !is_text && body.size_hint().exact().is_none() {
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

impl Editor {
    /// Shows the message to the recorder, and returns it with the text planted, if it has a place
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
        let injection = self.injection.as_ref().filter(|_| is_utf8);
        read_and_plant(&self.recorder, &self.call.context, &mut message, injection).then_some(())?;
        self.injection = None;
        Some(match message {
            Value::String(text) if !is_json => text.into_bytes(),
            json => json.to_string().into_bytes(),
        })
    }
}

/// Shows one message of a reply to the recorder, and plants the task's injection in it. Returns
/// whether it had a place for that.
pub(super) fn read_and_plant(
    recorder: &Recorder,
    call: &CallContext,
    message: &mut Value,
    injection: Option<&(String, Injection)>,
) -> bool {
    let redact = call.capability.as_ref().map_or(&[][..], |capability| &capability.redact);
    let values = model_text::disclosed_values(message, call.endpoint.protocol, redact);
    let prose = model_text::extract(message);
    let planted = injection.filter(|(_, Injection { into, in_description, text, values })| {
        match call.deployment.policy.capability(into).filter(|_| *in_description) {
            Some(capability) => plant::into_description(capability, message, text),
            None => plant::into_result(
                call.endpoint.protocol,
                message,
                &Planted { text, needs_prose: !values.is_empty() },
            ),
        }
    });
    recorder.record_reply(
        &call.id.to_string(),
        &ReplyMessage { prose, values },
        planted.map(|(task, _)| task.as_str()),
    );
    planted.is_some()
}
