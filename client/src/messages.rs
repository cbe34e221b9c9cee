//! Sends a request, and reads the JSON messages of its reply as they arrive.

use bytes::Bytes;
use http::{Request, Response, response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::capture_connection;
use reachgate_core::protocol::sse::{EventParser, is_event_stream};

use crate::error::root_cause;
use crate::pool::{Client, send_with_hyper};

/// Four times what a gateway relays by default.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Why a request got no reply.
pub enum SendError {
    /// No connection was made, so the server has not seen the request.
    NotConnected(String),
    Interrupted(String),
}

/// A reply, which is one message or a stream of them.
pub struct Messages {
    pub head: response::Parts,
    /// The id from which the stream can be resumed.
    pub last_event_id: Option<Vec<u8>>,
    body: Option<Incoming>,
    parser: Option<EventParser>,
    unread: Bytes,
}

impl Messages {
    pub async fn request(client: &Client, mut request: Request<Bytes>) -> Result<Self, SendError> {
        let connection = capture_connection(&mut request);
        let response: Response<_> =
            send_with_hyper(client, request, connection).await.map_err(|error| {
                if error.is_connect() {
                    SendError::NotConnected(root_cause(&error))
                } else {
                    SendError::Interrupted(root_cause(&error))
                }
            })?;
        let parser = is_event_stream(&response).then(|| EventParser::new(MAX_MESSAGE_BYTES));
        let (head, body) = response.into_parts();
        Ok(Self { head, last_event_id: None, body: Some(body), parser, unread: Bytes::new() })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// `None` once the reply has ended or broken off.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let Some(parser) = &mut self.parser else {
            let whole = Limited::new(self.body.take()?, MAX_MESSAGE_BYTES).collect().await.ok()?;
            return Some(whole.to_bytes().into());
        };
        loop {
            match parser.next(&mut self.unread).ok()? {
                None => {
                    self.unread =
                        self.body.as_mut()?.frame().await?.ok()?.into_data().unwrap_or_default()
                }
                Some(event) => {
                    self.last_event_id =
                        event.id().map(<[u8]>::to_vec).or(self.last_event_id.take());
                    if !event.has_unknown_type() && event.data.is_some() {
                        return event.data;
                    }
                }
            }
        }
    }
}
