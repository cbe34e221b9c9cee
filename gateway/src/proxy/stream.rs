//! Relays a reply piece by piece as it arrives.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use reachgate_core::protocol::sse::{Event, EventParser};
use reachgate_core::protocol::{CallStatus, Outbound, lenient};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::text;
use tokio::time::timeout;

use super::body_copy::BodyCopy;
use super::forward::send_following_slash_redirect;
use super::relay::{MessageAction, inspect, next_chunk, too_large};
use super::request_headers::add_upstream_headers;
use crate::body::Body;
use crate::engine::InFlightCall;
use crate::gateway::Gateway;
use crate::proxy::reply_memory::ReplyMemory;
use crate::upstream::UpstreamCall;

/// A reply that is being streamed. Dropping it closes the connection to the upstream.
pub(super) struct ReplyStream {
    pub(super) call: Box<InFlightCall>,
    pub(super) body: Body,
    pub(super) gateway: Arc<Gateway>,
    pub(super) upstream: Arc<UpstreamCall>,
    pub(super) mode: StreamMode,
    /// Counts the event that is being read, and whatever is kept to trace the reply.
    pub(super) memory: ReplyMemory,
    /// Whether an event has had an id, by which the caller could ask for the rest.
    pub(super) is_resumable: bool,
}

/// How a streamed body is relayed.
pub(super) enum StreamMode {
    /// The bytes are relayed unread. The call's status is the one that the HTTP status showed.
    Bytes(CallStatus, Option<BodyCopy>),
    /// The body is split into server-sent events. The bytes are the input that is not split yet.
    Events(EventParser, Bytes),
}

impl ReplyStream {
    pub(super) fn into_body(self) -> Body {
        let frames = stream::unfold(Some(self), |stream| async {
            let mut stream = stream?;
            let next = stream.next().await;
            stream.call.flush().await;
            match next {
                Ok(bytes) => {
                    let bytes = stream.upstream.redact_credentials(bytes?);
                    Some((Ok(Frame::data(bytes)), Some(stream)))
                }
                Err(refusal) => {
                    Some((stream.abort_with_final_frame(refusal).await?.map(Frame::data), None))
                }
            }
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            if let StreamMode::Events(parser, input) = &mut self.mode {
                let limit = self.call.context.deployment.limits().reply_size;
                if let Some(event) = parser.next(input).map_err(|_| too_large("event", limit))? {
                    match self.process_event(event).await? {
                        Some(bytes) => {
                            self.memory.grow_to(bytes.len(), &self.call.context)?;
                            return Ok(Some(self.memory.attach(bytes)));
                        }
                        None => continue,
                    }
                }
            }
            self.count_buffers()?;
            match (self.receive().await?, &mut self.mode) {
                (Some(bytes), StreamMode::Events(_, input)) => *input = bytes,
                (Some(bytes), StreamMode::Bytes(_, copy)) => {
                    if let Some(copy) = copy {
                        copy.push(bytes.clone(), self.body.is_end_stream(), &mut self.call);
                    }
                    return Ok(Some(bytes));
                }
                (None, mode) => {
                    if let StreamMode::Bytes(_, Some(copy)) = mode {
                        copy.push(Bytes::new(), true, &mut self.call);
                    }
                    if self.is_resumable && !self.call.is_settled() {
                        self.call.apply_signals(self.upstream.exchange.signals_on_pause());
                    }
                    self.call.settle_at_end_of_reply(match mode {
                        StreamMode::Bytes(status, _) => status.clone(),
                        StreamMode::Events(..) => {
                            CallStatus::new(Outcome::Unknown, "the stream ended early")
                        }
                    });
                    return Ok(None);
                }
            }
        }
    }

    /// Counts what is in memory. A copy for tracing is given up if it has no room, since the reply can
    /// do without it.
    fn count_buffers(&mut self) -> Result<(), Refusal> {
        let (needed, copied) = match &self.mode {
            StreamMode::Events(parser, _) => (parser.buffered_bytes(), self.call.untraced_bytes()),
            StreamMode::Bytes(_, copy) => (0, copy.as_ref().map_or(0, BodyCopy::buffered_bytes)),
        };
        if self.memory.grow_to(needed + copied, &self.call.context).is_ok() {
            return Ok(());
        }
        match &mut self.mode {
            StreamMode::Events(..) => self.call.drop_untraced(),
            StreamMode::Bytes(_, copy) => *copy = None,
        }
        self.memory = ReplyMemory::new(&self.gateway.reply_memory);
        self.memory.grow_to(needed, &self.call.context)
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Refusal> {
        let idle = self.call.context.deployment.limits().stream_idle;
        let mut closing = self.gateway.closing.subscribe();
        let received = tokio::select! {
            received = timeout(idle, next_chunk(&mut self.body, &self.call.context)) => received,
            _ = closing.wait_for(|closing| *closing), if self.call.context.is_discovery => return Ok(None),
        };
        received.unwrap_or_else(|_| {
            let (agent, idle) = (&self.call.context.endpoint.agent, text::format_duration(idle));
            Err(Refusal::new(
                Code::Timeout,
                format!("`{agent}` sent nothing on its stream for {idle}"),
            ))
        })
    }

    /// Inspects an event and returns the bytes to relay, or `None` if it is not for the caller.
    async fn process_event(&mut self, mut event: Event) -> Result<Option<Bytes>, Refusal> {
        self.is_resumable |= event.id().is_some();
        if let Some(data) = event.data.as_ref().filter(|data| !data.trim_ascii().is_empty()) {
            // Text such as `ping` or `[DONE]` is not a message, so a `reply_when` cannot check it.
            if !lenient::may_hold_an_object(data) {
                return Ok((!self.call.checks_replies()).then(|| event.encode()));
            }
            match inspect(&mut self.call, data, &*self.upstream.exchange).await {
                Ok(MessageAction::Pass | MessageAction::PassSuccess) => {}
                Ok(MessageAction::Replace(edited)) => event.data = Some(edited),
                Ok(MessageAction::Reject(refusal, answer)) => {
                    return self.reject(refusal, answer).await.map(|()| None);
                }
                Err(refusal) if refusal.code == Code::NetworkError && event.has_unknown_type() => {
                    return Ok(None);
                }
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(Some(event.encode()))
    }

    /// Sends the upstream the refusal of its request. It waits for an answer, so if that cannot be
    /// delivered, the call ends.
    async fn reject(&mut self, refusal: Refusal, mut answer: Box<Outbound>) -> Result<(), Refusal> {
        if self.call.has_too_many_server_requests() {
            return Err(refusal);
        }
        let (gateway, upstream) = (&self.gateway, &self.upstream);
        upstream.readdress(&mut answer);
        add_upstream_headers(
            &mut answer.headers,
            &HeaderMap::new(),
            upstream,
            &gateway.spans,
            None,
        )?;
        let sending = send_following_slash_redirect(gateway, upstream, answer, true);
        match timeout(upstream.settings.timeout, sending).await {
            Ok(Ok(response)) if response.status().is_success() => Ok(()),
            _ => Err(refusal),
        }
    }

    /// Aborts the call and returns the stream's last frame. An event stream ends with an error
    /// event. Plain bytes can only be cut off, which the caller notices.
    async fn abort_with_final_frame(
        mut self,
        refusal: Refusal,
    ) -> Option<Result<Bytes, Box<dyn Error + Send + Sync>>> {
        // A stream that owes no answer just ends, and its client opens another.
        let is_unsettled = !self.call.is_settled();
        let refusal = self.call.abort(Outcome::Unknown, refusal).await;
        let UpstreamCall { context, error_format, .. } = &*self.upstream;
        match self.mode {
            StreamMode::Bytes(..) => Some(Err(refusal.cause.into())),
            StreamMode::Events(..) => {
                is_unsettled.then(|| Ok(error_format.error_event(&refusal, context.id)))
            }
        }
    }
}
