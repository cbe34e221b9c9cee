//! The bytes of HTTP/1.1, as a client writes and reads them (RFC 9112). httparse reads the lines.

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use httparse::{EMPTY_HEADER, Header, Status};
use reachgate_client::pool::{MAX_REPLY_HEAD_BYTES, may_close_after};
use reachgate_core::protocol::Outbound;

/// Up to this size, copying a body behind its head costs less than writing it separately.
const MAX_INLINE_BODY_BYTES: usize = 4 << 10;
const TYPICAL_HEAD_BYTES: usize = 448;
const MAX_HEADERS: usize = 100;
/// Nearly every reply has fewer headers, and a larger array takes time to initialize.
const TYPICAL_HEADERS: usize = 16;
/// The limit for a chunk's size line with its extensions, and for all the trailers together.
const MAX_CHUNK_METADATA_BYTES: usize = 16 << 10;

const MALFORMED_HEAD: &str = "the reply is not HTTP/1.1";
const MALFORMED_CHUNK: &str = "the reply has a malformed chunk";

/// Encodes a request in two parts, of which the second may be empty. Returns `None` unless the
/// request is for a path at `origin` that needs no escaping.
pub(super) fn encode_request(request: &Outbound, origin: &str) -> Option<[Bytes; 2]> {
    let (host, target) = (origin.strip_prefix("http://")?, request.url.strip_prefix(origin)?);
    let target = match target.as_bytes() {
        [] => "/",
        [b'/', rest @ ..] if rest.iter().all(|b| *b > b' ' && !matches!(b, b'#' | 0x7f)) => target,
        _ => return None,
    };
    let (inline_body, separate_body) = match request.body.len() {
        ..=MAX_INLINE_BODY_BYTES => (&*request.body, Bytes::new()),
        _ => (&[][..], request.body.clone()),
    };
    let mut head = Vec::with_capacity(TYPICAL_HEAD_BYTES + inline_body.len());
    let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| head.extend_from_slice(part));
    put(&[request.verb.as_str().as_bytes(), b" ", target.as_bytes(), b" HTTP/1.1\r\n"]);
    put(&[b"host: ", host.as_bytes(), b"\r\n"]);
    // The configuration keeps the headers that frame a message out of these.
    for (name, value) in &request.headers {
        put(&[name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    }
    if !request.body.is_empty()
        || matches!(request.verb, Method::POST | Method::PUT | Method::PATCH)
    {
        put(&[b"content-length: ", request.body.len().to_string().as_bytes(), b"\r\n"]);
    }
    put(&[b"\r\n", inline_body]);
    Some([head.into(), separate_body])
}

/// A reply's status and headers, and how its body is framed.
pub(crate) struct Head {
    pub(crate) response: Response<()>,
    pub(crate) framing: Framing,
    /// Whether another request may follow on the connection.
    pub(crate) is_reusable: bool,
}

/// Parses a reply's head as its bytes arrive.
pub(crate) struct HeadReader {
    /// Whether the request's method was HEAD.
    is_bodiless: bool,
    /// How many bytes are known not to hold a whole head.
    searched: usize,
}

impl HeadReader {
    pub(crate) fn new(is_bodiless: bool) -> Self {
        Self { is_bodiless, searched: 0 }
    }

    /// Takes the final head off `received`, once it is all there. Interim ones are dropped.
    pub(crate) fn read(
        &mut self,
        received: &mut BytesMut,
        keep_header: impl Fn(&HeaderName) -> bool,
    ) -> Result<Option<Head>, &'static str> {
        loop {
            let start = received.get(..MAX_REPLY_HEAD_BYTES).unwrap_or(received);
            // Parsing again for each byte of a slow reply would take quadratic time.
            let new_bytes = start.get(self.searched.saturating_sub(2)..).unwrap_or_default();
            let may_be_complete = self.searched == 0
                || new_bytes
                    .split(|byte| *byte == b'\n')
                    .skip(1)
                    .any(|l| matches!(l, [] | [b'\r']));
            let parsed = if may_be_complete {
                match self.parse(start, &mut [EMPTY_HEADER; TYPICAL_HEADERS], &keep_header) {
                    Err(_) => self.parse(start, &mut [EMPTY_HEADER; MAX_HEADERS], &keep_header)?,
                    Ok(parsed) => parsed,
                }
            } else {
                None
            };
            let Some((length, head)) = parsed else {
                self.searched = start.len();
                let is_within_limit = start.len() < MAX_REPLY_HEAD_BYTES;
                return if is_within_limit {
                    Ok(None)
                } else {
                    Err("the reply's headers are too large")
                };
            };
            received.advance(length);
            self.searched = 0;
            match head.response.status() {
                StatusCode::SWITCHING_PROTOCOLS => {
                    return Err("the server switched to another protocol (HTTP 101)");
                }
                interim if interim.is_informational() => {}
                _ => return Ok(Some(head)),
            }
        }
    }

    fn parse<'a>(
        &self,
        bytes: &'a [u8],
        header_slots: &mut [Header<'a>],
        keep_header: &impl Fn(&HeaderName) -> bool,
    ) -> Result<Option<(usize, Head)>, &'static str> {
        let mut parsed = httparse::Response::new(header_slots);
        let length = match parsed.parse(bytes) {
            Ok(Status::Complete(length)) => length,
            Ok(Status::Partial) => return Ok(None),
            Err(httparse::Error::TooManyHeaders) => return Err("the reply has too many headers"),
            Err(_) => return Err(MALFORMED_HEAD),
        };
        let mut response = Response::new(());
        let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
        *response.status_mut() = status.ok_or(MALFORMED_HEAD)?;
        let is_http_11 = parsed.version == Some(1);
        let (mut is_reusable, mut stated_length, mut is_chunked) = (is_http_11, None, None);
        for Header { name, value } in parsed.headers.iter() {
            let mut items = value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii);
            let name = HeaderName::try_from(*name).map_err(|_| MALFORMED_HEAD)?;
            if name == CONNECTION {
                is_reusable &= !items.any(|item| item.eq_ignore_ascii_case(b"close"));
            } else if name == TRANSFER_ENCODING {
                is_chunked = items.next_back().map(|last| last.eq_ignore_ascii_case(b"chunked"));
            } else if name == CONTENT_LENGTH {
                for item in items {
                    let length =
                        parse_decimal(item).filter(|n| stated_length.is_none_or(|m| m == *n));
                    stated_length = Some(length.ok_or("the reply's length is ambiguous")?);
                }
            } else if keep_header(&name) {
                let value = HeaderValue::from_bytes(value).map_err(|_| MALFORMED_HEAD)?;
                response.headers_mut().append(name, value);
            }
        }
        let is_empty = matches!(response.status().as_u16(), 100..200 | 204 | 304);
        let framing = match (is_chunked, stated_length) {
            _ if self.is_bodiless || is_empty => Framing::Length(0),
            (Some(_), _) if !is_http_11 => return Err(MALFORMED_HEAD),
            (Some(true), _) => Framing::ChunkSize,
            (None, Some(length)) => Framing::Length(length),
            (Some(false), _) | (None, None) => Framing::UntilClosed,
        };
        // With two framings, or framing on a reply without a body, it is unclear where the reply
        // ends.
        let is_ambiguous = if is_empty {
            is_chunked.is_some() || stated_length.is_some_and(|length| length > 0)
        } else {
            is_chunked.is_some() && stated_length.is_some()
        };
        is_reusable &=
            !is_ambiguous && framing != Framing::UntilClosed && !may_close_after(response.status());
        Ok(Some((length, Head { response, framing, is_reusable })))
    }
}

fn parse_decimal(digits: &[u8]) -> Option<u64> {
    let add = |number: u64, digit: &u8| {
        number.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// What the reader of a body expects next.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Framing {
    /// The body ends after this many more bytes.
    Length(u64),
    UntilClosed,
    ChunkSize,
    /// The chunk has this many more bytes, and then a line break.
    Chunk(u64),
    /// The trailers may take up to this many more bytes. They are not passed on.
    Trailers(usize),
}

impl Framing {
    /// How many bytes are still to come, if that is known.
    pub(crate) fn remaining(self) -> Option<u64> {
        if let Self::Length(left) = self { Some(left) } else { None }
    }

    /// Takes the next piece of the body off `received`. `None` at its end, or if more must come first.
    pub(crate) fn next(&mut self, received: &mut BytesMut) -> Result<Option<Bytes>, &'static str> {
        loop {
            *self = match *self {
                Self::UntilClosed => return Ok(take(received, &mut { u64::MAX })),
                Self::Length(ref mut left) | Self::Chunk(ref mut left @ 1..) => {
                    return Ok(take(received, left));
                }
                Self::Chunk(0) => match take_line(received, 2)? {
                    Some(_) => Self::ChunkSize,
                    None => return Ok(None),
                },
                Self::ChunkSize => {
                    let Some(line) = take_line(received, MAX_CHUNK_METADATA_BYTES)? else {
                        return Ok(None);
                    };
                    // httparse would take an empty line for the last chunk.
                    let has_size = line.first().is_some_and(u8::is_ascii_hexdigit);
                    match httparse::parse_chunk_size(&line).ok().filter(|_| has_size) {
                        Some(Status::Complete((_, 0))) => Self::Trailers(MAX_CHUNK_METADATA_BYTES),
                        Some(Status::Complete((_, size))) => Self::Chunk(size),
                        _ => return Err(MALFORMED_CHUNK),
                    }
                }
                Self::Trailers(remaining) => match take_line(received, remaining)? {
                    Some(line) if line.len() == 2 => Self::Length(0),
                    Some(line) => Self::Trailers(remaining - line.len()),
                    None => return Ok(None),
                },
            };
        }
    }
}

fn take(received: &mut BytesMut, left: &mut u64) -> Option<Bytes> {
    let length = usize::try_from(*left).unwrap_or(usize::MAX).min(received.len());
    *left -= length as u64;
    (length > 0).then(|| received.split_to(length).freeze())
}

/// Takes one line off `received`, including its CRLF, which must come within `max_length` bytes.
fn take_line(received: &mut BytesMut, max_length: usize) -> Result<Option<BytesMut>, &'static str> {
    match received.iter().take(max_length).position(|byte| *byte == b'\n') {
        Some(end) => {
            let line = received.split_to(end + 1);
            if line.ends_with(b"\r\n") { Ok(Some(line)) } else { Err(MALFORMED_CHUNK) }
        }
        None if received.len() < max_length => Ok(None),
        None => Err(MALFORMED_CHUNK),
    }
}
