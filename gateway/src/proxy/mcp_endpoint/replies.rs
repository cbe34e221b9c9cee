//! Adapts one server's messages for a client that hears many servers as one.
//!
//! Every id that the client may send back gets the server's name, so that any replica can route it. A
//! server can therefore neither answer nor ask in another's name.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use reachgate_core::id::Name;
use reachgate_core::protocol::rpc_code::INTERNAL_ERROR;
use reachgate_core::protocol::sse::{Event, EventParser, is_event_stream};
use reachgate_core::protocol::{JSON, splice};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::links::SESSION_HEADER;
use crate::body::{Body, full_body, read_up_to};

const SUBSCRIPTION_KEY: &str = "io.modelcontextprotocol/subscriptionId";

pub(super) struct ReplyFilter {
    agent: Name,
    /// The id of the request that the server may answer on this stream.
    request: Option<Value>,
    /// For a stateless client: its own id for that request, and whether it may keep the result.
    client_request: Option<Box<(Value, bool)>>,
    /// For a stateless client's feed: its id, and the notifications that it wants.
    subscription: Option<Box<(Value, Vec<&'static str>)>>,
}

#[derive(Deserialize)]
struct Head {
    id: Option<Value>,
    method: Option<String>,
    result: Option<IgnoredAny>,
}

enum Edit {
    Keep,
    Replace(Vec<u8>),
}

/// The server and its own id, from the id that a client was given for a server's request.
pub(super) fn split_request_id(id: &Value) -> Option<(String, Value)> {
    serde_json::from_str(id.as_str()?).ok()
}

/// The server, the client's request and the server's own event id, from a `Last-Event-ID`.
pub(super) fn split_event_id(id: &[u8]) -> Option<(String, Value, String)> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(id).ok()?).ok()
}

/// Answers a request with a JSON-RPC error, under HTTP 200 and the other headers of the server's reply.
pub(super) fn error_answer(mut head: Parts, id: Option<&Value>, error: &Value) -> Response<Body> {
    head.status = StatusCode::OK;
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    let body = json!({"jsonrpc": "2.0", "id": id, "error": error});
    Response::from_parts(head, full_body(body.to_string().into()))
}

impl ReplyFilter {
    pub(super) fn for_request(agent: &Name, request: Option<Value>) -> Self {
        Self { agent: agent.clone(), request, client_request: None, subscription: None }
    }

    pub(super) fn for_stateless_client(self, sent_id: Value, is_cacheable: bool) -> Self {
        Self {
            client_request: self.request.map(|id| Box::new((id, is_cacheable))),
            request: Some(sent_id),
            ..self
        }
    }

    pub(super) fn for_feed(agent: &Name, subscription: Option<(Value, Vec<&'static str>)>) -> Self {
        Self { subscription: subscription.map(Box::new), ..Self::for_request(agent, None) }
    }

    /// With `is_plain_success`, the proxy has found the body to be the result of the request that it sent.
    pub(super) async fn apply(
        self,
        mut response: Response<Body>,
        is_plain_success: bool,
    ) -> Response<Body> {
        response.headers_mut().remove(SESSION_HEADER);
        if is_plain_success && self.request.is_some() && self.client_request.is_none() {
            return response;
        }
        if is_event_stream(&response) {
            return response.map(|body| {
                body.map_frame(move |frame| frame.map_data(|bytes| self.edit_events(bytes)))
                    .boxed_unsync()
            });
        }
        // The proxy has read such a reply whole.
        let (head, body) = response.into_parts();
        let bytes = read_up_to(body, usize::MAX).await;
        let bytes = match self.edit(&bytes) {
            Some(Edit::Keep) => bytes,
            Some(Edit::Replace(edited)) => edited.into(),
            None if head.status.is_success() => return self.replace_bad_answer(head),
            None => bytes,
        };
        Response::from_parts(head, full_body(bytes))
    }

    /// What the client gets in place of a body that does not answer its request.
    fn replace_bad_answer(&self, head: Parts) -> Response<Body> {
        let own_id = self.client_request.as_deref().map(|(id, _)| id);
        let Some(id) = own_id.or(self.request.as_ref()) else {
            return Response::from_parts(head, full_body(Bytes::new()));
        };
        let message = format!("the reply of `{}` is not an answer to this request", self.agent);
        error_answer(head, Some(id), &json!({"code": INTERNAL_ERROR, "message": message}))
    }

    /// Edits a frame of the proxy's, which always holds whole events.
    pub(super) fn edit_events(&self, frame: Bytes) -> Bytes {
        let (mut parser, mut input) = (EventParser::new(usize::MAX), frame.clone());
        let (mut events, mut is_edited) = (Vec::<Event>::new(), false);
        while let Ok(Some(mut event)) = parser.next(&mut input) {
            is_edited |= event.id().is_some();
            let request = self.request.as_ref().filter(|_| self.client_request.is_none());
            event.edit_id(|id| {
                Some(URL_SAFE_NO_PAD.encode(json!([self.agent, request?, id]).to_string()))
            });
            match event
                .data
                .as_deref()
                .filter(|data| !data.trim_ascii().is_empty())
                .map(|data| self.edit(data))
            {
                None | Some(Some(Edit::Keep)) => {}
                Some(Some(Edit::Replace(edited))) => (event.data, is_edited) = (Some(edited), true),
                Some(None) => (event.data, is_edited) = (None, true),
            }
            events.push(event);
        }
        if is_edited {
            events.into_iter().map(Event::encode).collect::<Vec<_>>().concat().into()
        } else {
            frame
        }
    }

    /// `None` if the message is not for the client.
    fn edit(&self, json: &[u8]) -> Option<Edit> {
        let Head { id, method, result } = serde_json::from_slice(json)
            .ok()
            .filter(|_| json.trim_ascii_start().starts_with(b"{"))?;
        let qualified = |id: &Value| Value::from(json!([self.agent, id]).to_string());
        let edited = match (method.as_deref(), id, self.subscription.as_deref()) {
            (Some(method), None, Some((id, wanted))) if wanted.contains(&method) => {
                splice::set(json, &["params", "_meta", SUBSCRIPTION_KEY], id)
            }
            (_, _, Some(_)) => None,
            (Some(_), Some(id), _) if self.client_request.is_none() => {
                splice::set(json, &["id"], &qualified(&id))
            }
            (Some(_), Some(_), _) => None,
            (Some("notifications/cancelled"), None, _) => {
                let message: Value = serde_json::from_slice(json).ok()?;
                splice::set(
                    json,
                    &["params", "requestId"],
                    &qualified(message.pointer("/params/requestId")?),
                )
            }
            (Some("notifications/subscriptions/acknowledged"), ..) => None,
            (Some(_), None, _) => return Some(Edit::Keep),
            (None, id, _) if self.request.is_none() || (id.is_some() && id != self.request) => None,
            (None, ..) => match self.client_request.as_deref() {
                None => return Some(Edit::Keep),
                Some((id, is_cacheable)) => {
                    let members = [
                        ("resultType", "complete".into()),
                        ("ttlMs", 0.into()),
                        ("cacheScope", "private".into()),
                    ];
                    let count = if result.is_none() {
                        0
                    } else if *is_cacheable {
                        3
                    } else {
                        1
                    };
                    let add = |json: Vec<u8>, (key, value): &(&str, Value)| {
                        splice::set(&json, &["result", key], value)
                    };
                    members.iter().take(count).try_fold(splice::set(json, &["id"], id)?, add)
                }
            },
        };
        edited.map(Edit::Replace)
    }
}
