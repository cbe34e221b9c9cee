//! Notices a caller that holds a connection without using it, or stops reading a reply.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::body::Body;
use crate::shares::Share;

const MAX_FRAME_BYTES: usize = 64 << 10;

/// Tracks the open requests of one connection.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<Requests>>);

struct Requests {
    /// Each open request's number and, if a piece of its reply is waiting for the caller, since
    /// when.
    open: Vec<(u64, Option<Instant>)>,
    begun: u64,
    last_ended: Instant,
    is_closing: bool,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Requests {
            open: Vec::new(),
            begun: 0,
            last_ended: Instant::now(),
            is_closing: false,
        })))
    }

    /// Returns `None` if the connection is being closed, so that the request must not be handled.
    pub(super) fn begin(&self) -> Option<RequestGuard> {
        let mut requests = self.0.lock();
        if requests.is_closing {
            return None;
        }
        requests.begun += 1;
        let number = requests.begun;
        requests.open.push((number, None));
        Some(RequestGuard { activity: self.clone(), number })
    }

    pub(super) fn idle_since(&self) -> Option<Instant> {
        let requests = self.0.lock();
        requests.open.is_empty().then_some(requests.last_ended)
    }

    /// Lets no more requests begin, if exactly `count` are open.
    pub(super) fn close_if_open(&self, count: usize) -> bool {
        let mut requests = self.0.lock();
        requests.is_closing = requests.open.len() == count;
        requests.is_closing
    }

    /// Completes if no request has begun within `timeout`.
    pub(super) async fn wait_until_unused(&self, timeout: Duration) {
        tokio::time::sleep(timeout).await;
        if self.0.lock().begun > 0 {
            std::future::pending().await
        }
    }

    /// Completes once no request has been open for `timeout`.
    pub(super) async fn wait_until_idle(&self, timeout: Duration) {
        self.wait_until_elapsed(timeout, |requests| {
            requests.open.is_empty().then_some(requests.last_ended)
        })
        .await;
    }

    /// Completes once the caller has read nothing of some reply for `timeout`.
    pub(super) async fn wait_until_stalled(&self, timeout: Duration) {
        self.wait_until_elapsed(timeout, |requests| {
            requests.open.iter().filter_map(|(_, since)| *since).min()
        })
        .await;
    }

    async fn wait_until_elapsed(&self, timeout: Duration, since: fn(&Requests) -> Option<Instant>) {
        loop {
            let deadline = since(&self.0.lock()).unwrap_or_else(Instant::now) + timeout;
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

/// Marks one request as open until it is dropped.
pub(super) struct RequestGuard {
    activity: Activity,
    number: u64,
}

impl RequestGuard {
    pub(super) fn watch(self, body: Body, share: Option<Share>) -> WatchedBody {
        self.note_waiting(true);
        WatchedBody { body, rest: Bytes::new(), guard: self, _share: share }
    }

    fn note_waiting(&self, is_waiting: bool) {
        let open = &mut self.activity.0.lock().open;
        if let Some((_, since)) = open.iter_mut().find(|(number, _)| *number == self.number) {
            *since = is_waiting.then(Instant::now);
        }
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let mut requests = self.activity.0.lock();
        requests.open.retain(|(number, _)| *number != self.number);
        requests.last_ended = Instant::now();
    }
}

/// A reply's body. hyper asks it for more only when the caller has taken what came before.
pub(super) struct WatchedBody {
    body: Body,
    /// What is left of a large piece. Handing it over in parts shows whether the caller reads.
    rest: Bytes,
    guard: RequestGuard,
    _share: Option<Share>,
}

impl HttpBody for WatchedBody {
    type Data = <Body as HttpBody>::Data;
    type Error = <Body as HttpBody>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        if self.rest.is_empty() {
            let frame = Pin::new(&mut self.body).poll_frame(context);
            self.guard.note_waiting(frame.is_ready());
            match std::task::ready!(frame).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(bytes))) => self.rest = bytes,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        } else {
            self.guard.note_waiting(true);
        }
        let length = self.rest.len().min(MAX_FRAME_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |size| SizeHint::with_exact(size + self.rest.len() as u64))
    }
}
