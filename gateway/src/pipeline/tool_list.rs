//! Asks an MCP server for its tools when the first client connects to it.
//!
//! A tool's schema says which arguments are secret, and a client may call a tool without ever
//! listing it. The request is sent in that client's session and under its credential, so it is
//! decided and recorded like any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, request};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::forward::full_body;
use crate::gateway::Gateway;
use crate::protocol::lenient;
use crate::protocol::sse::EventParser;
use crate::server::Peer;

/// The client's handshake waits for the list, so a server that hangs must not hold it for long.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAGES: usize = 100;

/// Whether a client may call tools once a request with this method has succeeded.
pub(super) fn ends_handshake(method: &str) -> bool {
    matches!(method, "notifications/initialized" | "server/discover")
}

/// Lists the tools in the session of a handshake, whose last request was `head` and `body`.
/// The gateway notes the schemas as the replies pass through it.
pub(super) async fn fetch(
    gateway: &Arc<Gateway>,
    peer: &Arc<Peer>,
    head: &request::Parts,
    body: &[u8],
) {
    let handshake: Value = serde_json::from_slice(body).unwrap_or_default();
    let mut params = serde_json::Map::new();
    if let Some(meta) = handshake.pointer("/params/_meta") {
        params.insert("_meta".to_owned(), meta.clone());
    }
    let mut head = head.clone();
    head.headers.remove(CONTENT_LENGTH);
    if let Some(method) = head.headers.get_mut("mcp-method") {
        *method = HeaderValue::from_static("tools/list");
    }
    let list_all = async {
        for page in 0..MAX_PAGES {
            let id = format!("reachgate-tools-{page}");
            let request =
                json!({"jsonrpc": "2.0", "id": id, "method": "tools/list", "params": params});
            let body = full_body(request.to_string().into());
            let reply = super::handle_boxed(gateway, peer, head.clone(), body).await;
            let bytes = reply.into_body().collect().await.ok()?.to_bytes();
            params.insert("cursor".to_owned(), next_cursor(bytes)?.into());
        }
        Some(())
    };
    let _ = tokio::time::timeout(TIMEOUT, list_all).await;
}

fn next_cursor(mut reply: Bytes) -> Option<String> {
    let (whole, mut splitter) = (lenient::parse(&reply), EventParser::new(reply.len() + 1));
    let events = std::iter::from_fn(|| splitter.next(&mut reply).ok()?);
    let mut messages = whole.into_iter().chain(events.filter_map(|it| lenient::parse(&it.data?)));
    let cursor = messages.find_map(|it| it.value.pointer("/result/nextCursor").cloned())?;
    cursor.as_str().filter(|cursor| !cursor.is_empty()).map(str::to_owned)
}
