//! Asks an MCP server for its tools when the first client connects to it.
//!
//! A tool's schema says which arguments are secret, and a client may call a tool without ever
//! listing it. The request is sent in that client's session and under its credential, so it is
//! decided and recorded like any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response, request};
use reachgate_client::connection::{Connection, Transport};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::Session;
use reachgate_core::json::Object;
use reachgate_core::refusal::Refusal;
use serde_json::Value;

use super::in_process::call_proxy;
use crate::engine::CallContext;
use crate::gateway::Gateway;
use crate::identity::Peer;

/// The client's handshake waits for the list, so a server that hangs must not hold it for long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The body of the call, if it ends a handshake with a server whose tools the gateway has not seen.
pub(super) fn handshake_to_follow(
    call: &CallContext,
    body: Result<Bytes, Refusal>,
) -> Option<Bytes> {
    let is_needed =
        call.ends_handshake && !call.engine.tool_schemas.lock().has_listed(&call.endpoint.agent);
    body.ok().filter(|_| is_needed)
}

/// Lists the tools in the session of a handshake, whose last request was `head` and `body`. The
/// gateway notes the schemas as the replies pass through it.
pub(super) async fn fetch(
    gateway: &Arc<Gateway>,
    peer: &Arc<Peer>,
    head: &request::Parts,
    body: &[u8],
) {
    let handshake: Value = serde_json::from_slice(body).unwrap_or_default();
    let mut params = Object::new();
    if let Some(meta) = handshake.pointer("/params/_meta") {
        params.insert("_meta".to_owned(), meta.clone());
    }
    let mut head = head.clone();
    head.headers.remove(CONTENT_LENGTH);
    if let Some(method) = head.headers.get_mut("mcp-method") {
        *method = HeaderValue::from_static("tools/list");
    }
    let transport = AsClient { gateway: Arc::clone(gateway), peer: Arc::clone(peer), head };
    let connection =
        Connection { transport: &transport, base: "/".to_owned(), token: None, task: None };
    let session = Session::join(&connection);
    let _ = tokio::time::timeout(TIMEOUT, session.list("tools/list", "tools", params)).await;
}

/// Sends each request's body to the proxy with the address and headers of a client's own request.
struct AsClient {
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: request::Parts,
}

impl Transport for AsClient {
    fn send(
        &self,
        request: Request<Bytes>,
    ) -> impl Future<Output = Result<Response<Bytes>, ClientError>> {
        let Self { gateway, peer, head } = self;
        call_proxy(Arc::clone(gateway), Arc::clone(peer), head.clone(), request.into_body())
    }
}
