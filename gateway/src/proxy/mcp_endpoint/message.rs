//! Reads as much of a client's request as is needed to find its server. The proxy reads it in full.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderName, Method as Verb, StatusCode, request};
use reachgate_core::catalog::Limits;
use reachgate_core::header::{media_type, single_value};
use reachgate_core::json::Object;
use reachgate_core::protocol::JSON;
use reachgate_core::protocol::mcp::{SESSION_VERSIONS, STATELESS_VERSION, VERSION_KEY, headers};
use reachgate_core::protocol::rpc_code::INVALID_PARAMS;
use reachgate_core::refusal::Refusal;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::links::VERSION_HEADER;

pub(super) const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
const UNSUPPORTED_VERSION: i32 = -32022;

#[derive(Default, Deserialize)]
pub(super) struct Message<'a> {
    #[serde(skip)]
    pub(super) body: Bytes,
    #[serde(skip)]
    pub(super) verb: Verb,
    /// `params.name`, if it is a string.
    #[serde(skip)]
    pub(super) name: Option<Cow<'a, str>>,
    pub(super) id: Option<Value>,
    #[serde(borrow)]
    pub(super) method: Option<Cow<'a, str>>,
    #[serde(default, borrow, deserialize_with = "null_as_default")]
    pub(super) params: Params<'a>,
}

/// The large members are boxed, because this is moved about for every call and few calls have them.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Params<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    pub(super) uri: Option<String>,
    pub(super) cursor: Option<String>,
    pub(super) task_id: Option<String>,
    pub(super) request_id: Option<Box<Value>>,
    #[serde(rename = "ref")]
    pub(super) reference: Option<Box<Object>>,
    pub(super) notifications: Option<Box<Object>>,
    #[serde(rename = "_meta")]
    pub(super) meta: Option<Box<Object>>,
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn null_as_default<'de: 'a, 'a, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Params<'a>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

impl<'a> Message<'a> {
    pub(super) fn read(
        head: &request::Parts,
        body: &'a Bytes,
        limits: &Limits,
    ) -> Result<Self, Refusal> {
        let mut message = match head.method {
            Verb::GET | Verb::DELETE => Self::default(),
            Verb::POST if !media_type(&head.headers).eq_ignore_ascii_case(JSON) => {
                return Err(Refusal::bad_request("`Content-Type` must be `application/json`"));
            }
            Verb::POST => {
                limits.check_values(body, "request")?;
                let message = serde_json::from_slice(body)
                    .ok()
                    .filter(|_| body.trim_ascii_start().starts_with(b"{"));
                message.ok_or_else(|| Refusal::bad_request("the body is not one MCP message"))?
            }
            _ => {
                return Err(Refusal::bad_request("MCP uses only POST, GET and DELETE")
                    .with_status(StatusCode::METHOD_NOT_ALLOWED));
            }
        };
        message.name = message
            .params
            .name
            .and_then(|raw| serde_json::from_str(raw.get()).ok())
            .map(|Text(name)| name);
        (message.body, message.verb) = (body.clone(), head.method.clone());
        message.check_version(head)?;
        Ok(message)
    }

    /// The method, or what the audit log calls a request that has none.
    pub(super) fn label(&self) -> &str {
        match self.verb {
            Verb::GET => "listen",
            Verb::DELETE => "end session",
            _ => self
                .method
                .as_deref()
                .filter(|it| !["listen", "end session", "answer"].contains(it))
                .unwrap_or("answer"),
        }
    }

    pub(super) fn meta(&self, key: &str) -> Option<&Value> {
        self.params.meta.as_ref()?.get(key)
    }

    pub(super) fn is_stateless(&self) -> bool {
        self.meta(VERSION_KEY).is_some()
    }

    /// The body with `params.name` replaced, and every other byte as it was.
    pub(super) fn with_name(&self, name: &str) -> Option<Bytes> {
        let old = self.params.name?.get();
        let start = old.as_ptr().addr().checked_sub(self.body.as_ptr().addr())?;
        let mut body = Vec::with_capacity(self.body.len());
        body.extend_from_slice(self.body.get(..start)?);
        serde_json::to_writer(&mut body, name).ok()?;
        body.extend_from_slice(self.body.get(start + old.len()..)?);
        Some(body.into())
    }

    fn check_version(&self, head: &request::Parts) -> Result<(), Refusal> {
        let header =
            |name: HeaderName| single_value(&head.headers, name).map_err(Refusal::bad_request);
        let with_code = |code, cause: String| Refusal {
            rpc_code: Some(code),
            ..Refusal::bad_request(cause).with_status(StatusCode::BAD_REQUEST)
        };
        let (in_header, in_body) =
            (header(VERSION_HEADER)?, self.meta(VERSION_KEY).map(Value::as_str));
        if let Some(version) = in_body {
            if in_header != version {
                return Err(headers::mismatch(headers::VERSION));
            }
            if header(HeaderName::from_static("mcp-method"))? != self.method.as_deref() {
                return Err(headers::mismatch("mcp-method"));
            }
        }
        match in_header {
            Some(STATELESS_VERSION)
                if self.id.is_some()
                    && (in_body.is_none() || self.meta(CAPABILITIES_KEY).is_none())
                    && self.label() != "initialize" =>
            {
                Err(with_code(
                    INVALID_PARAMS,
                    format!("`_meta` must have `{VERSION_KEY}` and `{CAPABILITIES_KEY}`"),
                ))
            }
            Some(version)
                if version != STATELESS_VERSION
                    && (in_body.is_some() || !SESSION_VERSIONS.contains(&version))
                    && self.label() != "initialize" =>
            {
                let supported = [&[STATELESS_VERSION][..], &SESSION_VERSIONS].concat();
                let data = serde_json::json!({"supported": supported, "requested": reachgate_core::text::truncate(version, 40)});
                let refusal = with_code(
                    UNSUPPORTED_VERSION,
                    "the gateway does not speak this revision of MCP".to_owned(),
                );
                Err(Refusal { rpc_data: Some(Box::new(data)), ..refusal })
            }
            _ => Ok(()),
        }
    }
}
