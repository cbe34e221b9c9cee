//! Writes a request to one socket and reads its reply.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderName;
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;

use super::Pool;
use super::wire::{Framing, Head, HeadReader};

const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 64 << 10;

pub(super) struct Connection {
    stream: TcpStream,
    /// What is left of the request's head and body. A server may answer before it has read them.
    unsent: [Bytes; 2],
    has_write_failed: bool,
    received: BytesMut,
    /// The size of the next read. It grows while reads fill the buffer.
    next_read: usize,
}

impl Connection {
    pub(super) fn new(stream: TcpStream) -> Box<Self> {
        Box::new(Self {
            stream,
            unsent: Default::default(),
            has_write_failed: false,
            received: BytesMut::new(),
            next_read: MIN_READ_BYTES,
        })
    }

    /// False if the server has closed the connection, or has sent bytes that no request asked for.
    pub(super) fn is_open_and_idle(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
    }

    /// Writes the start of `request` and takes the rest. After an error, `request` is as it was.
    pub(super) async fn start_request(&mut self, request: &mut [Bytes; 2]) -> io::Result<()> {
        poll_fn(|context| write_some(&mut self.stream, request, context)).await?;
        // Empty parts are released, so that a sent body no longer counts against `body_memory`.
        self.unsent = std::mem::take(request).map(|r| if r.is_empty() { Bytes::new() } else { r });
        Ok(())
    }

    pub(super) async fn read_reply_head(
        &mut self,
        is_head: bool,
        keep_header: impl Fn(&HeaderName) -> bool,
    ) -> io::Result<Head> {
        let mut reader = HeadReader::new(is_head);
        loop {
            if poll_fn(|context| self.poll_receive(context)).await? == 0 {
                return Err(closed_early_error());
            }
            if let Some(head) =
                reader.read(&mut self.received, &keep_header).map_err(io::Error::other)?
            {
                return Ok(head);
            }
        }
    }

    /// Ready once the rest of the request has been written, or cannot be.
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while !self.is_sent() {
            let written = ready!(write_some(&mut self.stream, &mut self.unsent, context));
            // A server that has stopped reading may still have sent a reply that says why.
            self.has_write_failed = written.is_err();
            if self.has_write_failed || self.is_sent() {
                self.unsent = Default::default();
            }
        }
        Poll::Ready(())
    }

    /// Returns how many bytes came, which is 0 at the end. It writes the rest of the request meanwhile.
    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let _ = self.poll_send(context);
        self.received.reserve(self.next_read);
        let count = ready!(pin!(self.stream.read_buf(&mut self.received)).poll(context))?;
        if count >= self.next_read {
            self.next_read = MAX_READ_BYTES.min(4 * self.next_read);
        }
        Poll::Ready(Ok(count))
    }

    fn is_sent(&self) -> bool {
        self.unsent.iter().all(Bytes::is_empty)
    }
}

fn write_some(
    stream: &mut TcpStream,
    [head, body]: &mut [Bytes; 2],
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    let part = if head.is_empty() { body } else { head };
    let written = ready!(Pin::new(stream).poll_write(context, part))?;
    part.advance(written);
    Poll::Ready(if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) })
}

fn closed_early_error() -> io::Error {
    io::Error::other("the connection closed before the reply was complete")
}

/// A reply's body. Dropping it before its end closes the connection.
pub(super) struct ReplyBody {
    /// The connection, until the body ends.
    connection: Option<Box<Connection>>,
    framing: Framing,
    /// Set if the reply's head lets the connection be used again.
    pool: Option<Arc<Pool>>,
    /// A server that reports success before it has read the request still expects all of it, so the
    /// body's last piece waits until the request is sent.
    awaits_request: bool,
    last_piece: Option<Bytes>,
}

impl ReplyBody {
    pub(super) fn new(connection: Box<Connection>, head: &Head, pool: Arc<Pool>) -> Self {
        Self {
            awaits_request: head.response.status().is_success() && !connection.is_sent(),
            connection: Some(connection),
            framing: head.framing,
            pool: head.is_reusable.then_some(pool),
            last_piece: None,
        }
    }

    /// The whole body, if it came with the head.
    pub(super) fn take_if_complete(&mut self) -> Option<Bytes> {
        if self.awaits_request {
            return None;
        }
        let connection = self.connection.as_mut()?;
        let (received, length) = (&mut connection.received, self.framing.remaining()?);
        let length = usize::try_from(length).ok().filter(|length| *length <= received.len())?;
        let body = received.split_to(length).freeze();
        self.end();
        Some(body)
    }

    /// INVARIANT: a connection is used again only if both messages ended where their framing said.
    /// Otherwise one caller could get what was meant for another.
    fn end(&mut self) {
        let Some((mut connection, pool)) = self.connection.take().zip(self.pool.take()) else {
            return;
        };
        if connection.is_sent() && !connection.has_write_failed && connection.received.is_empty() {
            if connection.next_read > MIN_READ_BYTES {
                (connection.received, connection.next_read) = (BytesMut::new(), MIN_READ_BYTES);
            }
            pool.release(connection);
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let reply = self.get_mut();
        while let Some(connection) = &mut reply.connection {
            if reply.framing.remaining() == Some(0) {
                if reply.awaits_request {
                    ready!(connection.poll_send(context));
                }
                reply.end();
                return Poll::Ready(reply.last_piece.take().map(|piece| Ok(Frame::data(piece))));
            }
            match reply.framing.next(&mut connection.received)? {
                piece if reply.framing.remaining() == Some(0) => reply.last_piece = piece,
                Some(piece) => return Poll::Ready(Some(Ok(Frame::data(piece)))),
                None if ready!(connection.poll_receive(context))? > 0 => {}
                None if reply.framing == Framing::UntilClosed => reply.framing = Framing::Length(0),
                None => {
                    reply.connection = None;
                    return Poll::Ready(Some(Err(closed_early_error().into())));
                }
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let held = self.last_piece.as_ref().map_or(0, |piece| piece.len() as u64);
        self.framing
            .remaining()
            .map_or_else(SizeHint::new, |left| SizeHint::with_exact(left + held))
    }
}
