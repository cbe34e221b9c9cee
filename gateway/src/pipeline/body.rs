//! Reading a request's body within the limits.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use crate::config::Limits;
use crate::protocol::Skim;
use crate::refusal::{Code, Refusal};

/// How much of a body over the limit is read and thrown away. A client that is still sending
/// does not see a reply, and its request's id may be at the very end.
const DISCARDED_AT_MOST: usize = 64 << 20;

/// The body, and what a refusal of it needs to know either way.
pub(super) async fn read(body: Incoming, limits: &Limits) -> (Result<Bytes, Refusal>, Skim) {
    let mut skim = Skim::default();
    let reading = collect(body, limits.body_size, &mut skim);
    let bytes = tokio::time::timeout(limits.request_timeout, reading).await.unwrap_or_else(|_| {
        let limit = humantime::format_duration(limits.request_timeout);
        let cause = format!("the request's body did not arrive within {limit}");
        Err(Refusal::new(Code::Timeout, cause).with_status(http::StatusCode::REQUEST_TIMEOUT))
    });
    (bytes, skim)
}

async fn collect(mut body: Incoming, limit: usize, skim: &mut Skim) -> Result<Bytes, Refusal> {
    let (mut kept, mut size) = (BytesMut::new(), 0_usize);
    while size <= limit.saturating_add(DISCARDED_AT_MOST)
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|_| Refusal::bad_request("the body was cut off or malformed"))?;
        let Ok(chunk) = frame.into_data() else { continue };
        skim.feed(&chunk);
        size = size.saturating_add(chunk.len());
        if size <= limit {
            kept.extend_from_slice(&chunk);
        } else {
            kept = BytesMut::new();
        }
    }
    if size > limit {
        let cause = format!("the request's body is larger than the limit of {limit} bytes");
        return Err(Refusal::new(Code::TooLarge, cause));
    }
    Ok(kept.freeze())
}
