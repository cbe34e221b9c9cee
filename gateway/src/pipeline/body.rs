//! Reading a request within the limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::{StatusCode, request};
use http_body_util::BodyExt;

use crate::config::Limits;
use crate::forward::Body;
use crate::protocol::Skim;
use crate::refusal::{Code, Refusal};
use crate::text;

/// How much of a body over the limit is read and thrown away. A client that is still sending
/// does not see a reply, and its request's id may be at the very end.
const DISCARDED_AT_MOST: usize = 64 << 20;
const TIME_TO_DISCARD: std::time::Duration = std::time::Duration::from_secs(1);

pub(super) fn check_header_size(head: &request::Parts, limits: &Limits) -> Result<(), Refusal> {
    let line = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
    if line + fields.sum::<usize>() > limits.header_size {
        let cause = format!(
            "the request's headers are larger than the limit of {} bytes",
            limits.header_size
        );
        return Err(Refusal::new(Code::TooLarge, cause));
    }
    Ok(())
}

/// The body, and what a refusal of it needs to know either way. `held` counts the bytes of all
/// the bodies that are in memory.
pub(super) async fn read(
    body: Body,
    limits: &Limits,
    held: &Arc<AtomicUsize>,
) -> (Result<Bytes, Refusal>, Skim) {
    let mut skim = Skim::default();
    let reading =
        collect(body, limits, Some(Held { bytes: Vec::new(), all: Arc::clone(held) }), &mut skim);
    let bytes = tokio::time::timeout(limits.request_timeout, reading).await.unwrap_or_else(|_| {
        let limit = text::duration(limits.request_timeout);
        let cause = format!("the request's body did not arrive within {limit}");
        Err(Refusal::new(Code::Timeout, cause).with_status(StatusCode::REQUEST_TIMEOUT))
    });
    (bytes, skim)
}

/// Reads the body of a caller that is not known, briefly and keeping nothing of it.
pub(super) async fn discard(body: Body, limits: &Limits) -> Skim {
    let mut skim = Skim::default();
    let _ = tokio::time::timeout(TIME_TO_DISCARD, collect(body, limits, None, &mut skim)).await;
    skim
}

async fn collect(
    mut body: Body,
    limits: &Limits,
    mut kept: Option<Held>,
    skim: &mut Skim,
) -> Result<Bytes, Refusal> {
    let (mut size, limit) = (0_usize, limits.body_size);
    while size <= limit.saturating_add(DISCARDED_AT_MOST)
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|_| Refusal::bad_request("the body was cut off or malformed"))?;
        let Ok(chunk) = frame.into_data() else { continue };
        skim.feed(&chunk);
        size = size.saturating_add(chunk.len());
        kept = kept
            .filter(|_| size <= limit)
            .and_then(|held| held.extended(&chunk, limits.body_memory.max(limit)));
    }
    match kept {
        Some(held) => Ok(Bytes::from_owner(held)),
        None if size > limit => {
            let cause = format!("the request's body is larger than the limit of {limit} bytes");
            Err(Refusal::new(Code::TooLarge, cause))
        }
        None => Err(Refusal::new(
            Code::Unavailable,
            "the gateway holds all the request bodies it has room for",
        )),
    }
}

/// A body that counts against `body_memory` until its last copy has been sent or dropped.
struct Held {
    bytes: Vec<u8>,
    all: Arc<AtomicUsize>,
}

impl Held {
    fn extended(mut self, chunk: &[u8], room: usize) -> Option<Self> {
        self.bytes.extend_from_slice(chunk);
        (self.all.fetch_add(chunk.len(), Ordering::Relaxed) + chunk.len() <= room).then_some(self)
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.all.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}
