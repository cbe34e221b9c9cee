//! Protocol adapters: the only code that knows A2A, MCP, JSON-RPC or plain HTTP.
//!
//! An adapter turns a request into one [`Call`], formats refusals and stubs, rewrites replies, and
//! reports what they show as protocol-neutral [`Signal`]s. It refuses whatever it does not
//! recognise.

mod a2a;
mod address;
pub mod content;
pub mod envelope;
mod error_format;
pub mod hosted;
mod http;
mod jsonrpc;
pub mod lenient;
pub mod mcp;
mod members;
mod normalize;
mod peek;
pub mod rebuild;
pub mod rpc_code;
mod scanner;
pub mod signal;
pub mod splice;
pub mod sse;
pub mod url;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use ::http::header::{ACCEPT, AsHeaderName, CONTENT_ENCODING, CONTENT_TYPE};
use ::http::{HeaderMap, HeaderName, Method as Verb, StatusCode};
pub use address::Address;
use bytes::Bytes;
pub use error_format::{ErrorFormat, StatusText};
pub use mcp::ask_kinds_for;
use percent_encoding::percent_decode;
pub use scanner::EnvelopeScanner;
use serde_json::Value;
pub use signal::{CallStatus, ReplyAnalysis, Signal, TaskPhase, TaskState, UpstreamFault};

use self::content::ReplyContent;
use self::envelope::Envelope;
pub use self::http::fields::split_field_name;
use self::normalize::Layout;
use crate::call::{Call, Handle, HandleKind};
use crate::catalog::{Endpoint, Limits, Method, Protocol};
use crate::json::{self, Object};
use crate::keys::Keys;
use crate::refusal::{Code, Refusal, StandardError};
use crate::text::quoted;

pub const JSON: &str = "application/json";
/// Ownership of handles is checked while the state is locked, so their number per request is
/// limited.
const MAX_HANDLES: usize = 100;
const MAX_HANDLE_LEN: usize = 2048;

/// A request for one agent, with its whole body and the settings needed to decode it.
#[derive(Clone)]
pub struct Incoming<'a> {
    pub endpoint: &'a Endpoint,
    pub address: &'a Address,
    pub limits: &'a Limits,
    pub is_observing: bool,
    /// Returns the URL at which the caller reaches this agent through the gateway.
    pub public_url: &'a dyn Fn() -> String,
    /// The paths below its `url` that the agent has declared in a reply.
    pub declared_paths: &'a [String],
    pub keys: &'a Keys,
    pub verb: &'a Verb,
    /// The part of the path after `/{agent}`, still percent-encoded.
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
    pub body: Bytes,
    /// Receives the JSON-RPC `id` and `method` if the body is parsed, which saves scanning for
    /// them.
    pub scanner: &'a OnceCell<EnvelopeScanner>,
}

/// A decoded request: the call to decide, the request to send, and the handler for its reply.
pub struct Decoded {
    pub call: Call,
    pub outbound: Box<Outbound>,
    pub exchange: Arc<dyn Exchange>,
}

/// The protocol's part of the request for the upstream.
#[derive(Clone, Default)]
pub struct Outbound {
    pub verb: Verb,
    pub url: String,
    /// The URLs to try next, in order, if the document is not at `url`.
    pub fallback_urls: Vec<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Gives the JSON Schema of a tool's results, if the tool has declared one.
pub type OutputSchemas<'a> = &'a dyn Fn(&str) -> Option<Value>;

/// The protocol's state for one request, which it uses to finish the request and read the reply.
pub trait Exchange: Send + Sync {
    /// Puts the callee's chain token into the body, if the protocol has a place for it there.
    fn attach_token(&self, body: Bytes, _token: Option<&str>) -> Result<Bytes, Refusal> {
        Ok(body)
    }

    /// Builds the result of a call that is not really sent: `value`, or else a plain success.
    fn stub(&self, value: Option<&Value>, output_schemas: OutputSchemas<'_>) -> Value;

    /// Formats a policy refusal as a result, for clients that would not show an error to their
    /// model.
    fn refusal_as_result(&self, _text: &str, _details: &Object) -> Option<Value> {
        None
    }

    /// Whether the caller waits for a response in the reply's body.
    fn expects_response(&self) -> bool {
        true
    }

    /// The request's `If-None-Match` value, or `None` if the reply is not a document that clients
    /// cache.
    fn if_none_match(&self) -> Option<&str> {
        None
    }

    /// True if replies are relayed as bytes, without [`Exchange::read`].
    fn is_opaque(&self) -> bool {
        false
    }

    /// Returns the signals that the reply's status and headers give.
    fn read_head(&self, _status: StatusCode, _headers: &HeaderMap) -> Vec<Signal> {
        Vec::new()
    }

    /// Extracts the result that rules and `reply_when` see. Returns `None` if the message is not a
    /// result (an error, for example), and null if it is a result that holds no JSON.
    fn extract_result(&self, message: &Value) -> Option<Value>;

    /// What the message tells the caller, if it is a result, a part of one, or an error.
    fn content<'a>(&self, _message: &'a Value) -> Option<ReplyContent<'a>> {
        None
    }

    /// The handles that [`Exchange::read`] will ask [`CallerView::owns`] about.
    fn listed_handles(&self, _message: &Value) -> Vec<Handle> {
        Vec::new()
    }

    /// Whether the upstream takes a closed connection as a request to stop.
    fn is_cancelled_by_disconnect(&self) -> bool {
        false
    }

    /// A fast path for [`Exchange::read`]: returns the signal of a plain success without building
    /// its JSON value, and the text of its result if all of its content is that one structure. Returns
    /// `None` for any other message.
    fn peek<'a>(&self, _json: &'a [u8]) -> Option<(Signal, Option<&'a str>)> {
        None
    }

    /// Reads a JSON reply, or one event of a stream, and may edit it or withhold it.
    fn read(&self, message: &mut Value, view: &dyn CallerView) -> Result<ReplyAnalysis, Refusal>;

    /// Returns the signals for a resumable stream that has ended without an answer.
    fn signals_on_pause(&self) -> Vec<Signal> {
        Vec::new()
    }
}

/// What a protocol needs to know in order to pass a reply on to this caller.
pub trait CallerView {
    fn endpoint(&self) -> &Endpoint;

    /// Whether the caller may see `method` in a list.
    fn can_list(&self, method: &Method) -> bool;

    /// Whether `handle` belongs to the caller.
    fn owns(&self, handle: &Handle) -> bool;

    /// Encrypts `text`, so that the caller can send it back but cannot read it.
    fn seal(&self, text: &str) -> Option<String>;

    /// Receives the tools of a list before any is filtered out.
    fn record_tools(&self, _tools: &[Value]) {}

    /// Whether a tool is withheld if it differs from its pin.
    fn enforces_pins(&self) -> bool {
        true
    }

    /// Decides and records a request that the upstream makes of its caller. The upstream's
    /// `allow_asks` must include one of `kinds`.
    fn check_server_request(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal>;
}

/// Whether a request for `path` cannot be decoded without [`Incoming::declared_paths`].
pub fn needs_declared_paths(endpoint: &Endpoint, path: &str) -> bool {
    endpoint.protocol == Protocol::A2a && !path.is_empty()
}

/// Returns a handle for each task in a list. `key` names the member that holds a task's id.
fn listed_tasks(tasks: Option<&Value>, key: &str) -> Vec<Handle> {
    let tasks = tasks.and_then(Value::as_array).into_iter().flatten();
    tasks.filter_map(|task| Some(HandleKind::Task.with_id(task.get(key)?.as_str()?))).collect()
}

/// Decodes a request in its endpoint's protocol.
pub fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    let decoded = match request.endpoint.protocol {
        Protocol::A2a => a2a::decode(request),
        Protocol::Mcp => mcp::decode(request),
        Protocol::JsonRpc => jsonrpc::decode(request),
        Protocol::Http => http::decode(request),
        Protocol::Hosted => Err(request.no_such_route()),
    }?;
    let handles = &decoded.call.handles;
    if handles.len() > MAX_HANDLES || handles.iter().any(|h| h.id.len() > MAX_HANDLE_LEN) {
        return Err(Refusal::new(
            Code::TooLarge,
            format!(
                "a request may name at most {MAX_HANDLES} tasks, with ids of up to {MAX_HANDLE_LEN} bytes"
            ),
        ));
    }
    Ok(decoded)
}

impl Incoming<'_> {
    /// Whether the request is for `/{agent}` itself.
    fn is_for_root(&self) -> bool {
        matches!(self.path, "" | "/") && self.query.is_none()
    }

    fn no_such_route(&self) -> Refusal {
        let query = if self.query.is_some() { "?…" } else { "" };
        let agent = &self.endpoint.agent;
        let route = quoted(&format!("{} /{agent}{}{query}", self.verb, self.path));
        Refusal::not_allowed(format!("{route} is not a route that the gateway forwards"))
    }

    /// Returns a header's value, and refuses a request that repeats the header.
    fn header(
        &self,
        name: impl AsHeaderName + AsRef<str> + Clone,
    ) -> Result<Option<&str>, Refusal> {
        crate::header::single_value(self.headers, name).map_err(Refusal::bad_request)
    }

    fn refuse_compression(&self) -> Result<(), Refusal> {
        let coding = self.header(CONTENT_ENCODING)?;
        if coding.is_some_and(|coding| !coding.eq_ignore_ascii_case("identity")) {
            return Err(Refusal::bad_request("the body may not be compressed"));
        }
        Ok(())
    }

    /// Returns the body's media type. Refuses a body that some server might not read as UTF-8.
    fn media_type(&self) -> Result<Cow<'static, str>, Refusal> {
        self.refuse_compression()?;
        let content_type = match self.header(CONTENT_TYPE)? {
            Some(JSON) => return Ok(JSON.into()),
            other => other.unwrap_or("").to_ascii_lowercase(),
        };
        let mut parts = content_type.split(';').map(str::trim);
        let media_type = parts.next().unwrap_or("").to_owned();
        let is_harmless =
            |part: &str| match part.strip_prefix("charset=").map(|it| it.trim_matches('"')) {
                Some("utf-8" | "utf8") => true,
                Some("us-ascii" | "iso-8859-1") => percent_decode(&self.body).all(|b| b.is_ascii()),
                _ => !["charset", ",", "urlencoded", "multipart"]
                    .iter()
                    .any(|word| part.contains(word)),
            };
        if parts.all(is_harmless) && !media_type.contains([',', ' ']) {
            Ok(media_type.into())
        } else {
            Err(Refusal::bad_request(
                "`Content-Type` must name one media type, and its charset must be UTF-8",
            ))
        }
    }

    /// Parses the body as a JSON-RPC request.
    fn envelope(&self) -> Result<Envelope, Refusal> {
        Envelope::read(self.json_body()?)
    }

    /// Returns a copy with `layout` applied to its `params`, and unknown top-level keys removed.
    fn normalize_params(&self, layout: Layout) -> Result<Self, Refusal> {
        let envelope = Layout::new(&["jsonrpc", "id", "method"]).with_nested("params", layout);
        Ok(Self { body: envelope.apply(&self.body)?, ..self.clone() })
    }

    fn json_body(&self) -> Result<Object, Refusal> {
        if self.media_type()? != JSON {
            return Err(Refusal::bad_request("`Content-Type` must be `application/json`")
                .with_standard(StandardError::ContentTypeNotSupported));
        }
        self.parse_body()
    }

    fn parse_body(&self) -> Result<Object, Refusal> {
        self.limits.check_values(&self.body, "request")?;
        let body = json::parse_object(&self.body, self.limits.json_depth);
        let body = body.map_err(|cause| {
            let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(&self.body).is_ok();
            let standard = (!is_json).then_some(StandardError::Parse);
            Refusal { standard, ..Refusal::bad_request(cause) }
        })?;
        self.scanner.get_or_init(|| EnvelopeScanner::from_parsed(&body));
        Ok(body)
    }

    fn refuse_body(&self) -> Result<(), Refusal> {
        if self.body.is_empty() {
            Ok(())
        } else {
            Err(Refusal::bad_request(format!("a {} request may not have a body", self.verb)))
        }
    }

    /// Builds the upstream request for the agent's `url`, with the same method and body. It keeps
    /// `Accept`, `Content-Type` and the headers that `is_protocol_header` selects.
    fn to_outbound(&self, is_protocol_header: impl Fn(&HeaderName) -> bool) -> Box<Outbound> {
        let should_forward = |name: &HeaderName| {
            is_protocol_header(name)
                || name == ACCEPT
                || (name == CONTENT_TYPE && !self.body.is_empty())
        };
        let forwarded = self.headers.iter().filter(|(name, _)| should_forward(name));
        Box::new(Outbound {
            verb: self.verb.clone(),
            url: self.address.url.to_full_url(),
            fallback_urls: Vec::new(),
            headers: forwarded.map(|(name, value)| (name.clone(), value.clone())).collect(),
            body: self.body.clone(),
        })
    }
}
