//! The body type of every request and reply.

use bytes::{Bytes, BytesMut};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Body as _;

/// The body of a request or a reply.
pub type Body = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// Makes a body from bytes that are already in memory.
pub fn full_body(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

/// Reads a body until it ends or fails. Frames that start past `limit` bytes are dropped.
pub(crate) async fn read_up_to(mut body: Body, limit: usize) -> Bytes {
    let mut bytes = BytesMut::new();
    while let Some(Ok(frame)) = body.frame().await {
        match frame.into_data() {
            // The only frame needs no copy, and keeps its share of the memory for replies.
            Ok(data) if bytes.is_empty() && body.is_end_stream() => return data,
            Ok(data) if bytes.len() < limit => bytes.extend_from_slice(&data),
            _ => {}
        }
    }
    bytes.freeze()
}
