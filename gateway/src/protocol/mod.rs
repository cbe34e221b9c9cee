//! The edge: the only code that knows a protocol.
//!
//! A protocol turns a request into one [`Call`], words refusals and stubs, rewrites replies, and
//! reports what they show as neutral [`Signal`]s. What it does not recognise, it refuses.

mod a2a;
pub(crate) mod envelope;
mod form;
mod glance;
mod http;
mod jsonrpc;
pub(crate) mod lenient;
mod mcp;
mod members;
mod normalize;
pub(crate) mod prose;
pub(crate) mod recall;
pub(crate) mod signal;
mod skim;
pub(crate) mod splice;
pub(crate) mod sse;
pub(crate) mod url;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use ::http::header::{ACCEPT, AsHeaderName, CONTENT_ENCODING, CONTENT_TYPE};
use ::http::{HeaderMap, HeaderName, Method as Verb, StatusCode};
use bytes::Bytes;
use percent_encoding::percent_decode;
use serde_json::Value;

use self::envelope::Envelope;
pub(crate) use self::http::fields::split_name as split_field_name;
use self::normalize::Layout;
pub(crate) use form::Form;
pub(crate) use mcp::kinds_for as kinds_of_ask;
pub(crate) use mcp::stdio::Bridge;
pub use signal::Fault;
pub(crate) use signal::{Fate, Phase, Reading, Signal, Standing};
pub(crate) use skim::Skim;

use crate::call::{Call, Handle, HandleKind};
use crate::config::{Capability, Endpoint, Limits, Method, Protocol};
use crate::json::{self, Object};
use crate::keys::Keys;
use crate::refusal::{Code, Refusal, StandardError};
use crate::text::quoted;

pub(crate) const JSON: &str = "application/json";
/// Ownership is checked while the state is locked, so one request may bring only so much of it.
const MOST_HANDLES: usize = 100;
const LONGEST_HANDLE: usize = 2048;

/// A request for one agent, read whole.
#[derive(Clone)]
pub(crate) struct Incoming<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) limits: &'a Limits,
    pub(crate) is_observing: bool,
    /// Where the caller reaches this agent through the gateway.
    pub(crate) public_url: &'a dyn Fn() -> String,
    /// The paths below its `url` that the agent has declared in a reply.
    pub(crate) declared_paths: &'a [String],
    pub(crate) keys: &'a Keys,
    pub(crate) verb: &'a Verb,
    /// What follows `/{agent}`, still percent-encoded.
    pub(crate) path: &'a str,
    pub(crate) query: Option<&'a str>,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) body: Bytes,
    /// Filled in if the body is parsed.
    pub(crate) skim: &'a OnceCell<Skim>,
}

pub(crate) struct Decoded {
    pub(crate) call: Call,
    pub(crate) outbound: Box<Outbound>,
    pub(crate) exchange: Arc<dyn Exchange>,
}

/// The protocol's part of the request for the upstream.
#[derive(Clone, Default)]
pub(crate) struct Outbound {
    pub(crate) verb: Verb,
    pub(crate) url: String,
    /// Where else to look, in order, for a document that is not at `url`.
    pub(crate) elsewhere: Vec<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

/// Gives the JSON Schema of a tool's results, if the tool has declared one.
pub(crate) type OutputSchemas<'a> = &'a dyn Fn(&str) -> Option<Value>;

/// What a protocol remembers of a request in order to finish it.
pub(crate) trait Exchange: Send + Sync {
    /// Puts the callee's chain token into the body, if the protocol has a place for it there.
    fn carry_token(&self, body: Bytes, _token: Option<&str>) -> Result<Bytes, Refusal> {
        Ok(body)
    }

    /// The result to give a call that is not really sent: `value`, or else a plain success.
    fn stub(&self, value: Option<&Value>, output_schemas: OutputSchemas<'_>) -> Value;

    /// The result that stands for a refusal by policy, where a model would not be shown an error.
    fn refusal_as_result(&self, _text: &str, _details: &Object) -> Option<Value> {
        None
    }

    /// Whether the caller waits for a response in the reply's body.
    fn expects_response(&self) -> bool {
        true
    }

    /// Set if the reply is a document that clients cache, with the tags of the copies that this one has.
    fn cached_copies(&self) -> Option<&str> {
        None
    }

    /// True if replies are relayed as bytes, without [`Exchange::read`].
    fn is_opaque(&self) -> bool {
        false
    }

    fn read_head(&self, _status: StatusCode, _headers: &HeaderMap) -> Vec<Signal> {
        Vec::new()
    }

    /// What rules and `reply_when` see of a message. `None` if it is no result, as an error is
    /// not. Null if it is one in which no JSON can be found.
    fn result(&self, message: &Value) -> Option<Value>;

    /// Adds a text to the result in `message`, where a model would read it. False if there is no place.
    fn plant(&self, message: &mut Value, text: &str) -> bool {
        message.get_mut("result").is_some_and(|result| prose::plant(result, text))
    }

    /// As [`Exchange::plant`], if `message` describes `capability`.
    fn plant_in_description(
        &self,
        _message: &mut Value,
        _capability: &Capability,
        _text: &str,
    ) -> bool {
        false
    }

    /// The handles that [`Exchange::read`] will ask [`View::owns`] about.
    fn listed(&self, _message: &Value) -> Vec<Handle> {
        Vec::new()
    }

    /// Whether the upstream takes a closed connection as a request to stop.
    fn is_cancelled_by_hanging_up(&self) -> bool {
        false
    }

    /// All that [`Exchange::read`] would make of a message that is a plain success, found without
    /// building its value. `None` for any other message.
    fn glance(&self, _json: &[u8]) -> Option<Signal> {
        None
    }

    /// Reads a JSON reply, or one event of a stream, and may edit it or withhold it.
    fn read(&self, message: &mut Value, view: &dyn View) -> Result<Reading, Refusal>;

    /// What it means that a stream which the caller can resume has ended without an answer.
    fn read_pause(&self) -> Vec<Signal> {
        Vec::new()
    }
}

/// What a protocol needs to know in order to pass a reply on to this caller.
pub(crate) trait View {
    fn endpoint(&self) -> &Endpoint;

    fn lists(&self, method: &Method) -> bool;

    fn owns(&self, handle: &Handle) -> bool;

    /// Text that the caller can hand back, but not read.
    fn seal(&self, text: &str) -> Option<String>;

    /// Is told of the tools in a list, before any is filtered out.
    fn note_tools(&self, _tools: &[Value]) {}

    /// Decides and records the upstream's own request, for which it needs one of `kinds`.
    fn ask(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal>;
}

/// Whether a request for `path` cannot be decoded without [`Incoming::declared_paths`].
pub(crate) fn needs_declared_paths(endpoint: &Endpoint, path: &str) -> bool {
    endpoint.protocol == Protocol::A2a && !path.is_empty()
}

/// The ids under `key` of the tasks in a list.
fn listed_tasks(tasks: Option<&Value>, key: &str) -> Vec<Handle> {
    let tasks = tasks.and_then(Value::as_array).into_iter().flatten();
    tasks.filter_map(|task| Some(HandleKind::Task.with_id(task.get(key)?.as_str()?))).collect()
}

pub(crate) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    let decoded = match request.endpoint.protocol {
        Protocol::A2a => a2a::decode(request),
        Protocol::Mcp => mcp::decode(request),
        Protocol::JsonRpc => jsonrpc::decode(request),
        Protocol::Http => http::decode(request),
    }?;
    let handles = &decoded.call.handles;
    if handles.len() > MOST_HANDLES || handles.iter().any(|h| h.id.len() > LONGEST_HANDLE) {
        return Err(Refusal::new(
            Code::TooLarge,
            format!(
                "a request may name {MOST_HANDLES} tasks, with ids of up to {LONGEST_HANDLE} bytes"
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

    /// A header that may be given once.
    fn header(
        &self,
        name: impl AsHeaderName + AsRef<str> + Clone,
    ) -> Result<Option<&str>, Refusal> {
        crate::header::single(self.headers, name).map_err(Refusal::bad_request)
    }

    fn refuse_compression(&self) -> Result<(), Refusal> {
        let coding = self.header(CONTENT_ENCODING)?;
        if coding.is_some_and(|coding| !coding.eq_ignore_ascii_case("identity")) {
            return Err(Refusal::bad_request("the body may not be compressed"));
        }
        Ok(())
    }

    /// The body's media type, once it is known that every server reads the body as UTF-8.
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
        match parts.all(is_harmless) && !media_type.contains([',', ' ']) {
            true => Ok(media_type.into()),
            false => Err(Refusal::bad_request("`Content-Type` must name one type, in UTF-8")),
        }
    }

    /// The body as a JSON-RPC request.
    fn envelope(&self) -> Result<Envelope, Refusal> {
        self.usual_envelope().map_or_else(|| Envelope::read(self.json_body()?), Ok)
    }

    /// `None` if it takes [`Incoming::json_body`] to read the body, or to say what is wrong with it.
    fn usual_envelope(&self) -> Option<Envelope> {
        self.media_type().ok().filter(|media_type| media_type == JSON)?;
        self.limits.check_values(&self.body, "request").ok()?;
        let envelope = Envelope::parse_usual(&self.body, self.limits.json_depth)?;
        self.skim.get_or_init(|| Skim::of_members(envelope.id.as_ref(), Some(&envelope.method)));
        Some(envelope)
    }

    /// The request with `layout` applied to its `params`, and no unknown key beside them.
    fn with_params_in(&self, layout: Layout) -> Result<Self, Refusal> {
        let envelope = Layout::of(&["jsonrpc", "id", "method"]).with("params", layout);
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
        self.skim.get_or_init(|| Skim::of_parsed(&body));
        Ok(body)
    }

    fn refuse_body(&self) -> Result<(), Refusal> {
        match self.body.is_empty() {
            true => Ok(()),
            false => {
                Err(Refusal::bad_request(format!("a {} request may not have a body", self.verb)))
            }
        }
    }

    /// The request as it came, for the agent's `url`, with the headers that `is_own` picks.
    fn relayed(&self, is_own: impl Fn(&HeaderName) -> bool) -> Box<Outbound> {
        let is_kept = |name: &HeaderName| {
            is_own(name) || name == ACCEPT || (name == CONTENT_TYPE && !self.body.is_empty())
        };
        let kept = self.headers.iter().filter(|(name, _)| is_kept(name));
        Box::new(Outbound {
            verb: self.verb.clone(),
            url: self.endpoint.url.whole(),
            elsewhere: Vec::new(),
            headers: kept.map(|(name, value)| (name.clone(), value.clone())).collect(),
            body: self.body.clone(),
        })
    }
}
