//! The seam between the gateway and the agents behind it.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::config::Capability;
use crate::protocol::{Exchange, Form};

pub type Body = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

pub type Sending<'a> = Pin<Box<dyn Future<Output = Result<Response<Body>, Failure>> + Send + 'a>>;

/// Whatever takes admitted calls. [`Network`](super::Network) is the real one.
pub trait Upstream: Send + Sync {
    fn send(&self, dispatch: Dispatch) -> Sending<'_>;
}

/// A call that has been admitted and recorded. Nothing outside the gateway can make one.
pub struct Dispatch {
    pub(super) request: Request<Full<Bytes>>,
    pub(super) may_write: bool,
    pub(super) capability: Option<Arc<Capability>>,
    pub(super) exchange: Arc<dyn Exchange>,
    pub(super) form: Form,
}

/// Marks a response that no agent gave.
#[derive(Clone)]
pub(super) struct Stubbed;

impl Dispatch {
    /// True for a `write`, and for a call that fits no capability and so could be one.
    pub fn may_write(&self) -> bool {
        self.may_write
    }

    /// Answers with the capability's `stub`, or a plain success, in place of sending.
    pub fn stub(self) -> Sending<'static> {
        let value = self.capability.as_ref().and_then(|capability| capability.stub.as_ref());
        let mut response = self.form.success(self.exchange.stub(value)).map(whole);
        response.extensions_mut().insert(Stubbed);
        Box::pin(std::future::ready(Ok(response)))
    }
}

/// Why no reply began.
#[derive(Debug)]
pub struct Failure {
    /// False only if it is certain that the upstream received nothing.
    pub(super) sent: bool,
    pub(super) cause: String,
}

pub(crate) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}
