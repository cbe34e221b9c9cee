//! The agents behind the gateway, and the ways in which a request reaches them.

mod access_tokens;
pub(crate) mod canary;
mod network;
pub(crate) mod plain;
mod reply_headers;
pub(crate) mod stdio;

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use hyper_util::client::legacy::connect::CaptureConnection;
use parking_lot::Mutex;
use reachgate_core::id::Name;
use reachgate_core::protocol::{ErrorFormat, Exchange, Outbound};
use serde_json::Value;

pub(crate) use self::access_tokens::{AccessToken, AccessTokens};
pub use self::network::Network;
pub(crate) use self::reply_headers::filter_reply_headers;
use crate::body::Body;
use crate::engine::CallContext;
use crate::settings::UpstreamSettings;

/// A request on its way to an upstream. It resolves when the reply begins.
pub type ResponseFuture<'a> =
    Pin<Box<dyn Future<Output = Result<Response<Body>, SendError>> + Send + 'a>>;

/// The receiver of admitted calls. [`Network`] is the real one.
pub trait Upstream: Send + Sync {
    fn send(&self, dispatch: Dispatch) -> ResponseFuture<'_>;

    /// Whether the call will be answered with a stub, and so needs no credential.
    fn stubs(&self, _call: &CallContext) -> bool {
        false
    }

    /// The answer to give a host in place of running this call, if it must not be run.
    fn stub_for_hosted(&self, _call: &CallContext) -> Option<Value> {
        None
    }

    /// Sees the result of a hosted call, and returns the one that its caller gets instead, if any.
    fn replace_hosted_result(&self, _call: &CallContext, _result: &Value) -> Option<Value> {
        None
    }

    /// How many processes it runs for each stdio server.
    fn process_counts(&self) -> Vec<(Name, usize)> {
        Vec::new()
    }

    /// Stops the programs that it has started, and waits for them.
    fn close(&self) -> BoxFuture<'_, ()>;
}

/// An admitted call, with the upstream that was chosen for it.
pub struct UpstreamCall {
    pub context: Arc<CallContext>,
    /// The protocol's handler for the reply.
    pub exchange: Arc<dyn Exchange>,
    pub error_format: ErrorFormat,
    /// The agent's own settings, or those of its canary.
    pub(crate) settings: Arc<UpstreamSettings>,
    /// The end user's token for this agent, if it has `token_exchange`.
    pub(crate) access_token: Option<AccessToken>,
    pub(crate) progress: Mutex<SendProgress>,
    /// Set if the gateway asks for its own purposes, in a client's session.
    pub(crate) own_request: Option<OwnRequest>,
}

impl UpstreamCall {
    /// Removes the gateway's credentials from a reply that echoes them.
    pub(crate) fn redact_credentials(&self, reply: Bytes) -> Bytes {
        let reply = self.settings.address.redact_fixed_query(reply);
        self.access_token.iter().fold(reply, |reply, token| token.redact(reply))
    }
}

/// An extension that marks a request whose reply no client will see.
#[derive(Clone, Copy)]
pub(crate) struct OwnRequest;

/// One request to send. It needs an admitted call, so nothing outside the gateway can make one.
pub struct Dispatch {
    pub call: Arc<UpstreamCall>,
    /// True if this is not the call itself but the gateway's own message about it.
    pub is_own_message: bool,
    pub(crate) outbound: Box<Outbound>,
}

/// An extension that marks a response which came from a stub, not from an agent.
#[derive(Clone)]
pub struct Stubbed;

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

/// How far a call's first request has got.
#[derive(Default)]
pub(crate) enum SendProgress {
    /// The transport does not report progress, so the request counts as sent.
    #[default]
    Untracked,
    Unsent,
    Sent,
    /// The request counts as sent once it has a connection.
    Watched(CaptureConnection),
}

impl SendProgress {
    pub(crate) fn is_unsent(&self) -> bool {
        match self {
            Self::Unsent => true,
            Self::Watched(connection) => connection.connection_metadata().is_none(),
            Self::Untracked | Self::Sent => false,
        }
    }

    fn track(&mut self, first: impl FnOnce() -> Self) {
        if matches!(self, Self::Untracked) {
            *self = first();
        }
    }
}
