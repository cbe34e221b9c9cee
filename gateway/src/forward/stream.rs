//! A reply that is passed on as it arrives.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::time::timeout;

use super::relay::{inspect, next_chunk, too_large};
use super::{Body, Flight};
use crate::audit::Outcome;
use crate::protocol::sse::{Event, Splitter};
use crate::protocol::{Exchange, Standing};
use crate::refusal::{Code, Refusal};

/// Dropping it hangs up on the upstream.
pub(super) struct Stream {
    pub(super) flight: Flight,
    pub(super) body: Body,
    pub(super) exchange: Arc<dyn Exchange>,
    pub(super) flow: Flow,
}

pub(super) enum Flow {
    /// With the outcome that the status showed.
    Bytes(Standing),
    /// With the input that has not been split yet.
    Events(Splitter, Bytes),
}

impl Stream {
    pub(super) fn into_body(self) -> Body {
        let frames = stream::unfold(Some(self), |stream| async {
            let mut stream = stream?;
            match stream.next().await {
                Ok(bytes) => Some((Ok(Frame::data(bytes?)), Some(stream))),
                Err(refusal) => Some((stream.last_word(refusal).map(Frame::data), None)),
            }
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            if let Flow::Events(splitter, input) = &mut self.flow {
                let limit = self.flight.passage.config.limits.reply_size;
                if let Some(event) = splitter.next(input).map_err(|_| too_large("event", limit))? {
                    return self.pass(event).map(Some);
                }
            }
            match (self.receive().await?, &mut self.flow) {
                (Some(bytes), Flow::Events(_, input)) => *input = bytes,
                (Some(bytes), Flow::Bytes(_)) => return Ok(Some(bytes)),
                (None, flow) => {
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
        timeout(idle, next_chunk(&mut self.body, &self.flight)).await.unwrap_or_else(|_| {
            let (agent, idle) =
                (&self.flight.passage.endpoint.agent, humantime::format_duration(idle));
            Err(Refusal::new(Code::Timeout, format!("`{agent}` was silent for {idle}")))
        })
    }

    fn pass(&mut self, mut event: Event) -> Result<Bytes, Refusal> {
        if let Some(data) = event.data.as_ref().filter(|data| !data.trim_ascii().is_empty())
            && let Some(edited) = inspect(&mut self.flight, data, &*self.exchange)?
        {
            event.data = Some(edited);
        }
        Ok(event.encode())
    }

    /// Events can end with an error. Plain bytes can only be cut, which the caller notices.
    fn last_word(mut self, refusal: Refusal) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
        let refusal = self.flight.abort(Outcome::Unknown, refusal);
        let passage = &self.flight.passage;
        match self.flow {
            Flow::Bytes(_) => Err(refusal.cause.into()),
            Flow::Events(..) => {
                let error = passage.form.error(&refusal, passage.id);
                Ok(Event::with_data(error.to_string().into_bytes()).encode())
            }
        }
    }
}
