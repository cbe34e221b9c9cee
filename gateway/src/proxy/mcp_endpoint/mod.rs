//! `/.reach/mcp`: one MCP server with the tools, prompts and resources of all the others.
//!
//! It decides nothing itself. Each request that it makes of a server goes through the proxy as if the
//! client had sent it to `/AGENT`, and is decided and recorded there.

mod feed;
mod links;
mod lists;
mod message;
mod replies;
mod routing;
mod session;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Method as Verb, Response, StatusCode, request};
use reachgate_core::protocol::EnvelopeScanner;
use reachgate_core::protocol::mcp::headers::SESSION;
use reachgate_core::protocol::mcp::{ENDPOINT_PATH, SESSION_VERSIONS, STATELESS_VERSION};
use reachgate_core::protocol::rpc_code::METHOD_NOT_FOUND;
use reachgate_core::record::{Decision, Outcome};
use reachgate_core::refusal::Refusal;
use serde_json::{Value, json};

use self::links::Outgoing;
use self::message::Message;
use self::session::Session;
use super::{Reply, RequestHandler, json_response};
use crate::body::{Body, full_body};
use crate::gateway::Gateway;
use crate::identity::Peer;

enum Served {
    /// One server's reply, whose request has its own record.
    ByServer(Reply),
    ByGateway(Response<Body>),
}

pub(super) fn is_for_it(head: &request::Parts) -> bool {
    matches!(head.uri.path().strip_prefix(ENDPOINT_PATH), Some("" | "/"))
}

/// The head is shared, since a session's handshakes and streams outlive the request.
pub(super) async fn handle(
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: Arc<request::Parts>,
    body: Body,
) -> Reply {
    let mut server_head = None;
    let mut handler = RequestHandler::new(&gateway, &peer, &head);
    let answer = match handler.serve_mcp(&head, &mut server_head, body).await {
        Ok(Served::ByServer(reply)) => return reply,
        Ok(Served::ByGateway(response)) => Ok(response),
        Err(refusal) => Err(refusal),
    };
    let (engine, pending) = (&gateway.engine, &mut handler.pending);
    (pending.record.agent, pending.record.housekeeping) =
        (Some(ENDPOINT_PATH.trim_start_matches('/').to_owned()), true);
    let answer = answer.and_then(|response| {
        (pending.record.decision, pending.record.outcome, pending.is_discovery) =
            (Decision::Allow, Outcome::Succeeded, true);
        engine.record_request(pending).map(|()| response).map_err(|it| Refusal::audit_failed(&it))
    });
    handler.finish(answer)
}

impl<'a> RequestHandler<'a> {
    /// `server_head` is room for the request's head as its server is to get it.
    async fn serve_mcp(
        &mut self,
        head: &Arc<request::Parts>,
        server_head: &'a mut Option<request::Parts>,
        body: Body,
    ) -> Result<Served, Refusal> {
        let (caller, body) = self.receive(body).await?;
        let (body, subject) = (body?, caller.user.subject.clone());
        let served = async {
            let message = Message::read(self.head, &body, self.pending.deployment.limits())?;
            let session = Session::find(self, head, caller, &message).await?;
            let served = match session.route(&message).await {
                Ok(Some(route)) => {
                    // The request now counts against its server's share.
                    self.share = None;
                    match session.forward(self, server_head, route, &message).await {
                        Ok(reply) => return Ok(Served::ByServer(reply)),
                        Err(refusal) => Err(refusal),
                    }
                }
                Ok(None) => Box::pin(session.answer(&message)).await,
                Err(refusal) => Err(refusal),
            };
            self.pending.task = Some(session.task());
            self.pending.record.method =
                Some(self.pending.deployment.scrubber().scrub_name(message.label()));
            served.map(Served::ByGateway)
        };
        let served =
            served.await.inspect_err(|_| self.detect_error_format(|| EnvelopeScanner::scan(&body)));
        if !matches!(served, Ok(Served::ByServer(_))) {
            let (scrubber, record) = (self.pending.deployment.scrubber(), &mut self.pending.record);
            record.chain = record.caller.iter().cloned().collect();
            record.task = self.pending.task.as_deref().map(|task| scrubber.scrub_name(task));
            record.subject = subject.as_deref().map(|subject| scrubber.scrub_name(subject));
        }
        served
    }
}

impl Session {
    /// Answers a message that is for no one server.
    async fn answer(self: &Arc<Self>, message: &Message<'_>) -> Result<Response<Body>, Refusal> {
        let result = match (message.label(), self.is_stateless) {
            ("initialize", false) | ("server/discover", true) => self.describe().await,
            ("ping", false) => json!({}),
            ("logging/setLevel", false) => {
                self.tell_all(Verb::POST, message.body.clone()).await;
                json!({})
            }
            ("listen", _) | ("subscriptions/listen", true) => return self.open_feed(message).await,
            ("end session", _) => {
                self.end().await?;
                self.tell_all(Verb::DELETE, Bytes::new()).await;
                return Ok(empty_response(StatusCode::OK));
            }
            (method, _) if message.id.is_none() => {
                self.pass_on_notification(method, message).await;
                return Ok(empty_response(StatusCode::ACCEPTED));
            }
            (method, _) => self.list(method, message).await.ok_or_else(|| {
                let refusal =
                    Refusal::not_allowed("this MCP method is not one that the gateway offers");
                let status = self.is_stateless.then_some(StatusCode::NOT_FOUND);
                Refusal { rpc_code: Some(METHOD_NOT_FOUND), status, ..refusal }
            })??,
        };
        let mut response =
            json_response(&json!({"jsonrpc": "2.0", "id": message.id, "result": result}));
        if let Some(Ok(id)) = self.new_id.as_deref().map(HeaderValue::from_str) {
            response.headers_mut().insert(SESSION, id);
        }
        Ok(response)
    }

    /// The result of the handshake: what all the servers can do, and their instructions.
    async fn describe(self: &Arc<Self>) -> Value {
        let changes = json!({"listChanged": true});
        let mut capabilities = json!({"tools": changes, "prompts": changes, "resources": changes});
        let mut instructions = Vec::new();
        for (agent, link) in self.link_all().await {
            match link {
                Ok(link) => {
                    merge(&mut capabilities, &link.capabilities);
                    instructions.extend(
                        link.instructions.as_ref().map(|text| format!("## {agent}\n{text}")),
                    );
                }
                Err(_) => instructions
                    .push(format!("## {agent}\nThis server is not available at the moment.")),
            }
        }
        let server = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let mut result = if self.is_stateless {
            let versions = [&[STATELESS_VERSION][..], &SESSION_VERSIONS].concat();
            let meta = json!({"io.modelcontextprotocol/serverInfo": server});
            self.complete(
                json!({"supportedVersions": versions, "capabilities": capabilities, "_meta": meta}),
            )
        } else {
            json!({"protocolVersion": self.stored.hello.get("protocolVersion"), "capabilities": capabilities, "serverInfo": server})
        };
        if !instructions.is_empty() {
            merge(&mut result, &json!({"instructions": instructions.join("\n\n")}));
        }
        result
    }

    /// Adds what the 2026 revision requires of a result that a client may keep.
    fn complete(&self, mut result: Value) -> Value {
        if self.is_stateless {
            merge(
                &mut result,
                &json!({"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}),
            );
        }
        result
    }

    async fn pass_on_notification(self: &Arc<Self>, method: &str, message: &Message<'_>) {
        // Only the server that has the request knows its id. The others need not hear the reason.
        let params = match method {
            "notifications/cancelled" => json!({"requestId": message.params.request_id}),
            "notifications/roots/list_changed" => json!({}),
            _ => return,
        };
        if !self.is_stateless {
            self.tell_all(
                Verb::POST,
                json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string().into(),
            )
            .await;
        }
    }

    /// Sends the same request to each server that has a handshake in this session, and drops the replies.
    async fn tell_all(self: &Arc<Self>, verb: Verb, body: Bytes) {
        let links = self.stored.links.iter().filter(|(_, link)| !link.is_stateless);
        let sending = join_all(links.map(|(agent, link)| {
            self.exchange(agent, link, Outgoing::own(verb.clone(), body.clone()))
        }));
        let _ = tokio::time::timeout(self.deployment.limits().list_timeout, sending).await;
    }
}

/// Adds what `into` lacks of `other`, at any depth. Of two flags, a true one wins.
fn merge(into: &mut Value, other: &Value) {
    match (into, other) {
        (Value::Object(into), Value::Object(other)) => {
            for (key, value) in other {
                merge(into.entry(key).or_insert_with(|| value.clone()), value);
            }
        }
        (Value::Bool(into), Value::Bool(other)) => *into |= other,
        _ => {}
    }
}

fn empty_response(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(full_body(Bytes::new()));
    *response.status_mut() = status;
    response
}
