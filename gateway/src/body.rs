//! The body type of every request and reply.

use bytes::{Bytes, BytesMut};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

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
        if let Some(data) = frame.data_ref().filter(|_| bytes.len() < limit) {
            bytes.extend_from_slice(data);
        }
    }
    bytes.freeze()
}
