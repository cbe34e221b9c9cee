//! A client for HTTP/1.1 without TLS, which is how most agents are reached.
//!
//! The call's own task writes and reads the socket. hyper's client gives each connection a task and
//! two channels, which costs as much as deciding the call.

mod connection;
mod pool;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use std::sync::Arc;

use http::{HeaderName, Method, Response};
use http_body_util::BodyExt;
use reachgate_client::error::root_cause;
use reachgate_core::protocol::Outbound;

use self::connection::ReplyBody;
pub(super) use self::pool::Pool;
use super::SendError;
use crate::body::{Body, full_body};

impl Pool {
    /// Sends a request. `on_sent` is called once its first byte is written. The reply has only the
    /// headers that `keeps` accepts.
    pub(super) async fn send(
        self: Arc<Self>,
        outbound: Box<Outbound>,
        on_sent: impl FnOnce(),
        keep_header: impl Fn(&HeaderName) -> bool,
    ) -> Result<Response<Body>, SendError> {
        let mut request = wire::encode_request(&outbound, &self.origin)
            .ok_or_else(|| SendError::unsent("the path is not valid"))?;
        let is_head = outbound.verb == Method::HEAD;
        // The request's headers would keep the caller's buffer from being reused.
        drop(outbound);
        let mut connection = loop {
            let (mut connection, is_new) = match self.take() {
                Some(idle) => (idle, false),
                None => (Box::pin(self.connect()).await.map_err(SendError::unsent)?, true),
            };
            match connection.start_request(&mut request).await {
                Ok(()) => break connection,
                Err(error) if is_new => return Err(SendError::unsent(root_cause(&error))),
                // Not a byte was written, so this sends nothing twice.
                Err(_) => {}
            }
        };
        on_sent();
        let head = connection.read_reply_head(is_head, keep_header).await;
        let head = head.map_err(|error| SendError { sent: true, cause: root_cause(&error) })?;
        let mut reply = ReplyBody::new(connection, &head, self);
        Ok(head
            .response
            .map(|()| reply.take_if_complete().map_or_else(|| reply.boxed_unsync(), full_body)))
    }
}
