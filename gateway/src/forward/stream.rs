//! Relays a reply piece by piece as it arrives.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::time::timeout;

use super::relay::{Fate, inspect, next_chunk, too_large};
use super::view::MOST_ASKS;
use super::{Body, Flight, headers, send_following_slash};
use crate::audit::Outcome;
use crate::protocol::sse::{Event, Splitter};
use crate::protocol::{Exchange, Outbound, Standing, lenient};
use crate::refusal::{Code, Refusal};
use crate::text;

/// A reply that is being streamed. Dropping it closes the connection to the upstream.
pub(super) struct Stream {
    pub(super) flight: Box<Flight>,
    pub(super) body: Body,
    pub(super) exchange: Arc<dyn Exchange>,
    pub(super) flow: Flow,
    /// Whether an event has had an id, by which the caller could ask for the rest.
    pub(super) is_resumable: bool,
}

/// How a streamed body is relayed.
pub(super) enum Flow {
    /// The bytes are relayed unread. The call's status is the one that the HTTP status showed.
    Bytes(Standing),
    /// The body is split into server-sent events. The bytes are the input that is not split yet.
    Events(Splitter, Bytes),
}

impl Stream {
    pub(super) fn into_body(self) -> Body {
        let frames = stream::unfold(Some(self), |stream| async {
            let mut stream = stream?;
            let next = stream.next().await;
            stream.flight.catch_up().await;
            match next {
                Ok(bytes) => {
                    let bytes = stream.flight.passage.endpoint.without_fixed_query(bytes?);
                    Some((Ok(Frame::data(bytes)), Some(stream)))
                }
                Err(refusal) => Some((stream.last_word(refusal).await?.map(Frame::data), None)),
            }
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            if let Flow::Events(splitter, input) = &mut self.flow {
                let limit = self.flight.passage.config.limits.reply_size;
                if let Some(event) = splitter.next(input).map_err(|_| too_large("event", limit))? {
                    match self.pass(event).await? {
                        Some(bytes) => return Ok(Some(bytes)),
                        None => continue,
                    }
                }
            }
            match (self.receive().await?, &mut self.flow) {
                (Some(bytes), Flow::Events(_, input)) => *input = bytes,
                (Some(bytes), Flow::Bytes(_)) => return Ok(Some(bytes)),
                (None, flow) => {
                    if self.is_resumable && !self.flight.settled {
                        self.flight.observe(self.exchange.read_pause());
                    }
                    self.flight.finish(match flow {
                        Flow::Bytes(by_status) => by_status.clone(),
                        Flow::Events(..) => {
                            Standing::new(Outcome::Unknown, "the stream ended early")
                        }
                    });
                    return Ok(None);
                }
            }
        }
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Refusal> {
        let idle = self.flight.passage.config.limits.stream_idle;
        let mut closing = self.flight.passage.gateway.closing.subscribe();
        let received = tokio::select! {
            received = timeout(idle, next_chunk(&mut self.body, &self.flight.passage)) => received,
            _ = closing.wait_for(|closing| *closing), if !self.flight.passage.is_work => return Ok(None),
        };
        received.unwrap_or_else(|_| {
            let (agent, idle) = (&self.flight.passage.endpoint.agent, text::duration(idle));
            Err(Refusal::new(
                Code::Timeout,
                format!("`{agent}` sent nothing on its stream for {idle}"),
            ))
        })
    }

    /// Inspects an event and returns the bytes to relay, or `None` if it is not for the caller.
    async fn pass(&mut self, mut event: Event) -> Result<Option<Bytes>, Refusal> {
        self.is_resumable |= event.has_id();
        if let Some(data) = event.data.as_ref().filter(|data| !data.trim_ascii().is_empty()) {
            // Text such as `ping` or `[DONE]` is not a message, so a `reply_when` cannot check it.
            if !lenient::may_hold_an_object(data) {
                return Ok(self.flight.passage.args.is_none().then(|| event.encode()));
            }
            match inspect(&mut self.flight, data, &*self.exchange).await {
                Ok(Fate::Passed) => {}
                Ok(Fate::Edited(edited)) => event.data = Some(edited),
                Ok(Fate::Rebuffed(refusal, answer)) => {
                    return self.rebuff(refusal, answer).await.map(|()| None);
                }
                Err(refusal) if refusal.code == Code::NetworkError && event.is_foreign() => {
                    return Ok(None);
                }
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(Some(event.encode()))
    }

    /// Sends the upstream the refusal of its request. It waits for an answer, so if that cannot be
    /// delivered, the call ends.
    async fn rebuff(&mut self, refusal: Refusal, mut answer: Box<Outbound>) -> Result<(), Refusal> {
        if *self.flight.asks.get_mut() > MOST_ASKS {
            return Err(refusal);
        }
        let passage = &self.flight.passage;
        if let Some(posting) = &passage.posting
            && let Some(stable) = passage.config.endpoint(&passage.endpoint.agent)
        {
            posting.divert(stable, &mut answer);
        }
        headers::for_upstream(&mut answer.headers, &HeaderMap::new(), passage, None)?;
        match timeout(passage.endpoint.timeout, send_following_slash(passage, answer, None)).await {
            Ok(Ok(response)) if response.status().is_success() => Ok(()),
            _ => Err(refusal),
        }
    }

    /// Aborts the call and returns the stream's last frame. An event stream ends with an error
    /// event. Plain bytes can only be cut off, which the caller notices.
    async fn last_word(
        mut self,
        refusal: Refusal,
    ) -> Option<Result<Bytes, Box<dyn Error + Send + Sync>>> {
        // A stream that owes no answer just ends, and its client opens another.
        let owes_an_answer = !self.flight.settled;
        let refusal = self.flight.abort(Outcome::Unknown, refusal).await;
        let passage = &self.flight.passage;
        match self.flow {
            Flow::Bytes(_) => Some(Err(refusal.cause.into())),
            Flow::Events(..) => {
                owes_an_answer.then(|| Ok(passage.form.last_event(&refusal, passage.id)))
            }
        }
    }
}
