//! The proxy: the front end that takes an agent's HTTP request to the engine, sends it on if it is
//! admitted, and relays the reply.

mod address;
mod body_copy;
mod caching;
mod decision_api;
mod forward;
mod in_process;
mod late_reply;
mod links;
mod mcp_endpoint;
mod oauth;
mod origin_approvals;
mod receive;
mod relay;
mod reply_memory;
mod request_body;
mod request_headers;
mod stream;
mod tool_list;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderName, HeaderValue, Response, request};
use hyper::ext::ReasonPhrase;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reachgate_core::call::Caller;
use reachgate_core::catalog::Protocol;
use reachgate_core::chain::headers::REACH_TASK;
use reachgate_core::header::single_value;
use reachgate_core::protocol::{Decoded, ErrorFormat, Exchange, JSON, Outbound, StatusText};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::Refusal;
use serde_json::Value;

pub use self::in_process::{InProcess, fetch_tool_schemas, with_temporary_gateway};
use crate::body::{Body, full_body};
use crate::engine::{InFlightCall, PendingCall, Stop, Submission};
use crate::gateway::Gateway;
use crate::identity::Peer;
use crate::observers::TRACEPARENT;
use crate::settings::UpstreamSettings;
use crate::shares::Share;
use crate::upstream::UpstreamCall;

const REACH_CALL: HeaderName = HeaderName::from_static("reach-call");

/// A response, and the share that must be kept until it has been sent.
type Reply = (Response<Body>, Option<Share>);

/// The handling of one request.
struct RequestHandler<'a> {
    gateway: &'a Arc<Gateway>,
    peer: &'a Arc<Peer>,
    head: &'a request::Parts,
    pending: PendingCall,
    /// The time that the caller took to send its body, which does not count as added latency.
    body_wait: Duration,
    /// How to format a refusal, as far as the request has been understood.
    error_format: ErrorFormat,
    /// The request's place among those of its caller and its upstream.
    share: Option<Share>,
    /// The caller and the body, if the single MCP endpoint has received this request already.
    received: Option<(Caller, Bytes)>,
    /// Whether the whole reply was a plain success, which the single MCP endpoint need not read again.
    is_plain_success: bool,
}

/// An admitted call, and the request to send for it.
struct AdmittedRequest {
    call: Box<InFlightCall>,
    /// The settings of the agent's stable version.
    upstream: Arc<UpstreamSettings>,
    outbound: Box<Outbound>,
    exchange: Arc<dyn Exchange>,
}

/// Handles one request. It leaves an audit record, which its reply names. Only in a flood of requests
/// without a credential does one record stand for many.
///
/// The future is boxed, so that a long stream does not keep its memory, and so that the proxy can call
/// this itself.
pub(crate) fn handle(
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: request::Parts,
    body: Body,
) -> BoxFuture<'static, Reply> {
    if mcp_endpoint::is_for_it(&head) {
        Box::pin(mcp_endpoint::handle(gateway, peer, Arc::new(head), body))
    } else {
        Box::pin(route(gateway, peer, head, body))
    }
}

async fn route(gateway: Arc<Gateway>, peer: Arc<Peer>, head: request::Parts, body: Body) -> Reply {
    let mut handler = RequestHandler::new(&gateway, &peer, &head);
    let answer = if let Some(metadata) = handler.resource_metadata() {
        metadata.map(|response| response.map(full_body))
    } else if let Some(rest) = head.uri.path().strip_prefix(origin_approvals::PATH) {
        Box::pin(handler.serve_approvals(rest, body)).await
    } else if let Some(rest) = head.uri.path().strip_prefix(decision_api::PATH) {
        Box::pin(handler.serve_decision_api(rest, body)).await
    } else {
        handler.proxy(body).await
    };
    handler.finish(answer)
}

impl<'a> RequestHandler<'a> {
    fn new(gateway: &'a Arc<Gateway>, peer: &'a Arc<Peer>, head: &'a request::Parts) -> Self {
        let traceparent = single_value(&head.headers, TRACEPARENT.as_str()).ok().flatten();
        Self {
            gateway,
            peer,
            head,
            pending: gateway.engine.begin(traceparent.map(str::to_owned)),
            body_wait: Duration::ZERO,
            error_format: ErrorFormat::PLAIN,
            share: None,
            received: None,
            is_plain_success: false,
        }
    }

    fn finish(&mut self, answer: Result<Response<Body>, Refusal>) -> Reply {
        let mut response = answer.unwrap_or_else(|refusal| self.refuse(&refusal));
        self.add_ids(response.headers_mut());
        (response, self.share.take())
    }
}

impl RequestHandler<'_> {
    /// Takes a call through each of its steps.
    ///
    /// A future is copied whole as it is made, so the steps keep what is large, and what few calls
    /// need, in boxes.
    async fn proxy(&mut self, body: Body) -> Result<Response<Body>, Refusal> {
        // 1. Find out who is calling, and read what they sent.
        let (caller, body) = self.receive(body).await?;
        // 2. Decode the call, and have the engine decide and record it.
        let AdmittedRequest { mut call, upstream, outbound, exchange } =
            self.decode_and_admit(caller, &body).await?;
        let handshake = tool_list::handshake_to_follow(self.gateway, &call.context, body);
        let agent = call.context.endpoint.agent.clone();
        // 3. Choose between the agent and its canary, and get the end user's token for it.
        let upstream = self.choose_upstream(&mut call, &upstream, exchange).await?;
        // 4. Send the request and relay the reply. The call is settled when the reply ends.
        let response = self.forward(call, upstream, outbound).await;
        // 5. After an MCP handshake, learn which arguments of the server's tools are secret.
        if let Some(handshake) = handshake.filter(|_| response.status().is_success()) {
            Box::pin(tool_list::fetch(
                self.gateway,
                self.peer,
                self.head,
                &agent,
                None,
                &handshake,
            ))
            .await;
        }
        Ok(response)
    }

    /// Submits the call to the engine, and again if a hold is answered in time.
    async fn decode_and_admit(
        &mut self,
        mut caller: Caller,
        body: &Result<Bytes, Refusal>,
    ) -> Result<AdmittedRequest, Refusal> {
        let (engine, arrived) = (&self.gateway.engine, self.pending.started);
        loop {
            let (endpoint, upstream) = self.find_agent()?;
            let (mut call, request) = match self.decode(&endpoint, &upstream.address, body).await {
                Ok(Decoded { call, outbound, exchange }) => (Ok(call), Ok((outbound, exchange))),
                Err(refusal) => (Err(refusal.clone()), Err(refusal)),
            };
            if let (Protocol::Mcp, Ok(call), Ok(body)) = (endpoint.protocol, &mut call, body) {
                if endpoint.capability_for(call).is_some_and(|it| it.pin.is_some()) {
                    Box::pin(self.check_pin(&caller, &endpoint, call, body)).await;
                }
                self.describe_tool(&caller, &endpoint, call, body).await;
            }
            let submission =
                Submission { caller, endpoint, chain_headers: self.chain_headers()?, call };
            match engine.admit(&mut self.pending, submission).await {
                Ok(call) => {
                    return request.map(|(outbound, exchange)| AdmittedRequest {
                        call,
                        upstream,
                        outbound,
                        exchange,
                    });
                }
                Err(stop) => caller = Box::pin(self.start_over_if_answered(stop, arrived)).await?,
            }
        }
    }

    /// Waits for the answer to a hold, if its rule says so. The request then becomes a new call in the
    /// same task, and its caller is identified again.
    async fn start_over_if_answered(
        &mut self,
        stop: Stop,
        arrived: Instant,
    ) -> Result<Caller, Refusal> {
        let held = match stop {
            Stop::Refused(refusal) => return Err(refusal),
            Stop::Held(held) => held,
        };
        let engine = &self.gateway.engine;
        let deadline = (arrived + held.wait).min(self.pending.started + held.expires_in);
        if !engine.wait_for_approval(&held, deadline).await {
            return Err(held.refusal);
        }
        let task = self.pending.task.take();
        (self.pending, self.body_wait) =
            (engine.begin(self.pending.traceparent.take()), Duration::ZERO);
        self.pending.task = task;
        self.identify().await
    }

    async fn choose_upstream(
        &self,
        call: &mut InFlightCall,
        stable: &Arc<UpstreamSettings>,
        exchange: Arc<dyn Exchange>,
    ) -> Result<Arc<UpstreamCall>, Refusal> {
        let gateway = self.gateway;
        let chosen = async {
            let settings =
                gateway.canaries.choose_upstream(stable, &call.context, &call.admitted).await?;
            let exchange =
                stable.token_exchange.as_ref().filter(|_| !gateway.upstream.stubs(&call.context));
            Ok(match exchange {
                Some(exchange) => (
                    settings,
                    Some(Box::pin(gateway.access_tokens.get(exchange, &call.context)).await?),
                ),
                None => (settings, None),
            })
        };
        match chosen.await {
            Ok((settings, access_token)) => Ok(Arc::new(UpstreamCall {
                context: Arc::clone(&call.context),
                exchange,
                error_format: self.error_format.clone(),
                settings,
                access_token,
                progress: Mutex::default(),
                own_request: self.head.extensions.get().copied(),
            })),
            Err(refusal) => Err(Box::pin(call.abort(Outcome::NotDispatched, refusal)).await),
        }
    }

    /// Builds the response for a refusal, and records the refusal if the engine has not.
    fn refuse(&mut self, refusal: &Refusal) -> Response<Body> {
        let PendingCall { record, deployment, .. } = &mut self.pending;
        record
            .agent
            .get_or_insert_with(|| deployment.scrubber().scrub_name(&split_path(self.head).0));
        self.gateway.engine.refuse(&mut self.pending, refusal);

        let mut response = self.error_format.refusal_response(refusal, self.pending.id);
        self.add_to_challenge(&mut response);
        if let Some(StatusText(text)) = response.extensions_mut().remove()
            && let Ok(phrase) = ReasonPhrase::try_from(text)
        {
            response.extensions_mut().insert(phrase);
        }
        response.map(full_body)
    }

    /// Adds `Reach-Call` and `Reach-Task`.
    fn add_ids(&self, headers: &mut HeaderMap) {
        if let Ok(id) = HeaderValue::try_from(self.pending.id.text()) {
            headers.insert(REACH_CALL, id);
        }
        if let Some(Ok(task)) = self.pending.task.as_deref().map(HeaderValue::from_str) {
            headers.insert(REACH_TASK, task);
        }
    }
}

/// Splits `/{agent}/rest` into the agent's name and `/rest`.
fn split_path(head: &request::Parts) -> (Cow<'_, str>, &str) {
    let path = head.uri.path();
    let path = path.strip_prefix('/').unwrap_or(path);
    let (agent, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    if agent.contains('%') {
        (percent_decode_str(agent).decode_utf8_lossy(), rest)
    } else {
        (agent.into(), rest)
    }
}

/// The gateway's own answer on one of its routes.
fn json_response(answer: &Value) -> Response<Body> {
    let mut response = Response::new(full_body(format!("{answer}\n").into()));
    let headers =
        [(CONTENT_TYPE, JSON), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
