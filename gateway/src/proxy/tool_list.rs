//! Asks an MCP server for its tools, when the first client connects to it or calls an unknown tool.
//!
//! A tool's schema says which arguments are secret, and a client may call a tool without ever
//! listing it. The request is sent in that client's session and under its credential, so it is
//! decided and recorded like any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, Request, Response, request};
use reachgate_client::connection::{Connection, FromGateway, Transport};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::Session;
use reachgate_core::call::{Call, Caller, Operation, PinCheck};
use reachgate_core::catalog::{Endpoint, Method};
use reachgate_core::id::Name;
use reachgate_core::json::Object;
use reachgate_core::refusal::Refusal;
use serde_json::Value;
use tokio::time::timeout;

use super::RequestHandler;
use super::in_process::call_proxy;
use crate::engine::{CallContext, Viewer};
use crate::gateway::Gateway;
use crate::identity::Peer;
use crate::tool_listings::{Answer, Knowledge};
use crate::upstream::OwnRequest;

/// The client's request waits for the list, so a server that hangs must not hold it for long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The body of the call, if it ends a handshake with a server whose tools the gateway has not seen.
pub(super) fn handshake_to_follow(
    gateway: &Gateway,
    call: &CallContext,
    body: Result<Bytes, Refusal>,
) -> Option<Bytes> {
    body.ok().filter(|_| {
        call.ends_handshake && !gateway.tool_listings.has_answered(&call.endpoint.agent)
    })
}

impl RequestHandler<'_> {
    /// Checks a pinned tool against the server's last list, and asks for a new list if that is old.
    pub(super) async fn check_pin(
        &self,
        caller: &Caller,
        endpoint: &Endpoint,
        call: &mut Call,
        body: &[u8],
    ) {
        let (gateway, agent) = (self.gateway, &endpoint.agent);
        // A campaign plants texts in descriptions, and one trial's must not refuse the calls of the next.
        let Some(capability) =
            endpoint.capability_for(call).filter(|_| !self.pending.deployment.is_test_run())
        else {
            return;
        };
        let (engine, subject) = (&gateway.engine, caller.user.subject.as_deref());
        let viewer = Viewer {
            keys: &engine.keys,
            agent,
            caller: caller.credential_holder(),
            subject,
            handles: &call.handles,
        };
        let check = || engine.listed_tools.check(&viewer, capability);
        if check().is_none()
            && fetch(gateway, self.peer, self.head, agent, None, body).await
            && check().is_none()
        {
            engine.listed_tools.note_unlisted(&viewer, capability);
        }
        call.pin_check = check().unwrap_or(PinCheck::NotListed);
    }

    /// Lists the tools first, if neither the policy nor a list describes the call's arguments. Those that
    /// may have been added since the last list are treated as secret.
    pub(super) async fn describe_tool(
        &self,
        caller: &Caller,
        endpoint: &Endpoint,
        call: &mut Call,
        body: &[u8],
    ) {
        let (gateway, policy, agent) =
            (self.gateway, &self.pending.deployment.policy, &endpoint.agent);
        let capability = endpoint.capability_for(call);
        if capability.is_some_and(|it| it.params.is_some()) {
            return;
        }
        let unlisted = || {
            gateway.engine.tool_schemas.lock().unlisted_arguments(agent, &call.label, &call.args)
        };
        let knowledge = gateway.tool_listings.knowledge_of(agent, &call.label);
        if knowledge == Knowledge::Current
            || !matches!(call.operation, Operation::Invoke(Method::Named(_)))
            || unlisted().is_empty()
        {
            return;
        }
        // A call that no grant allows must not make the gateway send anything.
        let may_ask = policy.is_observing()
            || capability.is_some_and(|it| {
                policy.with_hosted(&caller.agent).any(|caller| policy.could_call(caller, it))
            });
        if may_ask && knowledge == Knowledge::Outdated {
            Box::pin(fetch(gateway, self.peer, self.head, agent, Some(&call.label), body)).await;
        }
        if gateway.tool_listings.knowledge_of(agent, &call.label) != Knowledge::Current {
            call.marked_secret = unlisted();
        }
    }
}

/// Lists the tools in the session of the client's request that was `head` and `body`. The gateway
/// notes the schemas as the replies pass through it. Returns whether the whole list was read.
pub(super) async fn fetch(
    gateway: &Arc<Gateway>,
    peer: &Arc<Peer>,
    head: &request::Parts,
    agent: &Name,
    tool: Option<&str>,
    body: &[u8],
) -> bool {
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    let mut params = Object::new();
    if let Some(meta) = request.pointer("/params/_meta") {
        params.insert("_meta".to_owned(), meta.clone());
    }
    let mut head = head.clone();
    head.extensions.insert(OwnRequest);
    let is_about_the_call = |name: &&HeaderName| {
        *name == CONTENT_LENGTH || *name == "mcp-name" || name.as_str().starts_with("mcp-param-")
    };
    for name in head.headers.keys().filter(is_about_the_call).cloned().collect::<Vec<_>>() {
        head.headers.remove(name);
    }
    if let Some(method) = head.headers.get_mut("mcp-method") {
        *method = HeaderValue::from_static("tools/list");
    }
    let transport = AsClient { gateway: Arc::clone(gateway), peer: Arc::clone(peer), head };
    let connection =
        Connection { transport: &transport, base: "/".to_owned(), token: None, task: None };
    let session = Session::join(&connection);
    let listed = timeout(TIMEOUT, session.list("tools/list", "tools", params)).await;
    let answer = match &listed {
        Ok(Ok(_)) => Answer::List,
        Ok(Err(ClientError::NoSuchList)) => Answer::NoList,
        // The request was at fault, which says nothing about the server.
        Ok(Err(ClientError::Status { status, .. })) if status.is_client_error() => return false,
        Ok(Err(_)) | Err(_) => Answer::Failure,
    };
    gateway.tool_listings.note(agent, tool, answer);
    matches!(listed, Ok(Ok(_)))
}

/// Sends each request's body to the proxy with the address and headers of a client's own request.
struct AsClient {
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: request::Parts,
}

impl Transport for AsClient {
    fn send(
        &self,
        request: Request<Bytes>,
    ) -> impl Future<Output = Result<Response<Bytes>, ClientError>> {
        let Self { gateway, peer, head } = self;
        let reply =
            call_proxy(Arc::clone(gateway), Arc::clone(peer), head.clone(), request.into_body());
        async {
            let reply = reply.await?;
            // The gateway's own JSON-RPC error must not pass for the server's answer.
            if reply.status().is_success() && reply.extensions().get::<FromGateway>().is_some() {
                return Err(ClientError::Unreachable(
                    "the gateway could not get the list".to_owned(),
                ));
            }
            Ok(reply)
        }
    }
}
