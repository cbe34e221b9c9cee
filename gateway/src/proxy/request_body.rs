//! Reads a request's body within the limits on size, time and memory.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{StatusCode, request};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use reachgate_core::catalog::Limits;
use reachgate_core::protocol::EnvelopeScanner;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::text;

use crate::body::Body;
use crate::shares::Share;

/// How much of a body over the limit is read and thrown away. A client that is still sending
/// does not see a reply, and its request's id may be at the very end.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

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

/// Reads the body. On failure it returns the refusal, and what was scanned from the body to format
/// it. The body counts against `memory` until its last copy is dropped.
pub(super) async fn read(
    body: Body,
    limits: &Limits,
    memory: Share,
    waited: &mut Duration,
) -> Result<Bytes, (Refusal, EnvelopeScanner)> {
    let buffer = Some((Vec::new(), memory));
    let mut reader = BodyReader { buffer, scanner: EnvelopeScanner::default() };
    let bytes =
        with_lazy_timeout(limits.request_timeout, pin!(reader.collect(body, limits)), waited).await;
    let bytes = bytes.unwrap_or_else(|| {
        let limit = text::format_duration(limits.request_timeout);
        let cause = format!("the request's body did not arrive within {limit}");
        Err(Refusal::new(Code::Timeout, cause).with_status(StatusCode::REQUEST_TIMEOUT))
    });
    bytes.map_err(|refusal| {
        reader.discard_buffer();
        (refusal, reader.scanner)
    })
}

/// Runs `reading` with a time limit. Most bodies arrive with their headers, so the timer starts
/// only if the first poll is not ready.
async fn with_lazy_timeout<F: Future>(
    limit: Duration,
    mut reading: Pin<&mut F>,
    waited: &mut Duration,
) -> Option<F::Output> {
    if let Poll::Ready(read) = poll_fn(|context| Poll::Ready(reading.as_mut().poll(context))).await
    {
        return Some(read);
    }
    let started = Instant::now();
    let read = Box::pin(tokio::time::timeout(limit, reading)).await;
    *waited = started.elapsed();
    read.ok()
}

/// Reads and drops the body of an unidentified caller, for a short time, to learn how to format the
/// refusal.
pub(super) async fn discard(body: Body, limits: &Limits) -> EnvelopeScanner {
    let mut reader = BodyReader { buffer: None, scanner: EnvelopeScanner::default() };
    let _ = tokio::time::timeout(DISCARD_TIMEOUT, reader.collect(body, limits)).await;
    reader.scanner
}

/// Reads a body. Each byte is either kept, or scanned and dropped.
struct BodyReader {
    buffer: Option<(Vec<u8>, Share)>,
    scanner: EnvelopeScanner,
}

impl BodyReader {
    async fn collect(&mut self, mut body: Body, limits: &Limits) -> Result<Bytes, Refusal> {
        let (mut size, limit) = (0_usize, limits.body_size);
        while size <= limit.saturating_add(MAX_DISCARDED_BYTES)
            && !body.is_end_stream()
            && let Some(frame) = body.frame().await
        {
            let frame =
                frame.map_err(|_| Refusal::bad_request("the body was cut off or malformed"))?;
            let Ok(chunk) = frame.into_data() else { continue };
            size = size.saturating_add(chunk.len());
            match &mut self.buffer {
                Some((bytes, memory)) => {
                    bytes.extend_from_slice(&chunk);
                    if size > limit || !memory.grow_to(size, limits.body_memory.max(limit)) {
                        self.discard_buffer();
                    }
                }
                None => self.scanner.feed(&chunk),
            }
        }
        match self.buffer.take() {
            Some((bytes, memory)) => Ok(memory.attach(bytes)),
            None if size > limit => {
                let cause = format!("the request's body is larger than the limit of {limit} bytes");
                Err(Refusal::new(Code::TooLarge, cause))
            }
            None => Err(Refusal::new(
                Code::Unavailable,
                "this caller's share of the memory for request bodies is full: try again later",
            )),
        }
    }

    fn discard_buffer(&mut self) {
        if let Some((bytes, _)) = self.buffer.take() {
            self.scanner.feed(&bytes);
        }
    }
}
