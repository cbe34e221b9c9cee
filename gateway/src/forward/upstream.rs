//! The interface between the gateway and the agents behind it.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use super::{CallContext, Tap};
use crate::protocol::{Exchange, Outbound};

/// The body of a request or a reply.
pub type Body = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// A request on its way to an upstream. It resolves when the reply begins.
pub type ResponseFuture<'a> =
    Pin<Box<dyn Future<Output = Result<Response<Body>, SendError>> + Send + 'a>>;

/// The receiver of admitted calls. [`Network`](super::Network) is the real one.
pub trait Upstream: Send + Sync {
    fn send(&self, dispatch: Dispatch) -> ResponseFuture<'_>;

    /// Stops the programs that it has started, and waits for them.
    fn close(&self) -> BoxFuture<'_, ()>;
}

/// A call that has been admitted and recorded. Nothing outside the gateway can make one.
pub struct Dispatch {
    pub(super) outbound: Box<Outbound>,
    pub(super) context: Arc<CallContext>,
    /// The reader of the reply, or `None` for the gateway's own message about the call.
    pub(super) exchange: Option<Arc<dyn Exchange>>,
}

/// Marks a response that came from a stub, not from an agent.
#[derive(Clone)]
pub(super) struct Stubbed;

impl Dispatch {
    /// True for a `write`, and for a call that fits no capability and so could be one.
    pub fn may_write(&self) -> bool {
        self.context.may_write && self.exchange.is_some()
    }

    /// A way to read the reply and add to it, or `None` for the gateway's own message.
    #[doc(hidden)]
    pub fn tap(&self) -> Option<Tap> {
        Some(Tap { context: Arc::clone(&self.context), exchange: self.exchange.clone()? })
    }

    /// Answers with the capability's `stub`, or a plain success, in place of sending.
    pub fn stub(self) -> ResponseFuture<'static> {
        let value =
            self.context.capability.as_ref().and_then(|capability| capability.stub.as_ref());
        let CallContext { gateway, endpoint, .. } = &*self.context;
        let schemas = |tool: &str| gateway.tool_schemas.lock().output(&endpoint.agent, tool);
        let result = self.exchange.map(|exchange| exchange.stub(value, &schemas));
        let result = result.unwrap_or_default();
        let mut response = self.context.error_format.success_response(result).map(full_body);
        response.extensions_mut().insert(Stubbed);
        Box::pin(std::future::ready(Ok(response)))
    }
}

/// Why a request got no reply.
#[derive(Debug)]
pub struct SendError {
    /// False only if it is certain that the upstream received nothing.
    pub(crate) sent: bool,
    pub(crate) cause: String,
}

impl SendError {
    pub(crate) fn unsent(cause: impl Into<String>) -> Self {
        Self { sent: false, cause: cause.into() }
    }
}

/// Makes a body from bytes that are already in memory.
pub(crate) fn full_body(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}
