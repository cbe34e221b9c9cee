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

use self::connection::Reply;
pub(super) use self::pool::Pool;
use super::network::root_cause;
use super::{Body, Failure, whole};
use crate::protocol::Outbound;

impl Pool {
    /// Sends a request. `on_sent` is called once its first byte is written. The reply has only the
    /// headers that `keeps` accepts.
    pub(super) async fn send(
        self: Arc<Self>,
        outbound: Box<Outbound>,
        on_sent: impl FnOnce(),
        keeps: impl Fn(&HeaderName) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut request = wire::request(&outbound, &self.origin)
            .ok_or_else(|| Failure::unsent("the path is not valid"))?;
        let is_head = outbound.verb == Method::HEAD;
        // The request's headers would keep the caller's buffer from being reused.
        drop(outbound);
        let mut connection = loop {
            let (mut connection, is_new) = match self.take() {
                Some(idle) => (idle, false),
                None => (Box::pin(self.connect()).await.map_err(Failure::unsent)?, true),
            };
            match connection.begin(&mut request).await {
                Ok(()) => break connection,
                Err(error) if is_new => return Err(Failure::unsent(root_cause(&error))),
                // Not a byte was written, so this sends nothing twice.
                Err(_) => {}
            }
        };
        on_sent();
        let head = connection.reply_head(is_head, keeps).await;
        let head = head.map_err(|error| Failure { sent: true, cause: root_cause(&error) })?;
        let mut reply = Reply::new(connection, &head, self);
        Ok(head.response.map(|()| reply.if_complete().map_or_else(|| reply.boxed_unsync(), whole)))
    }
}
