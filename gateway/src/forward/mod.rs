//! Sends an admitted call, relays its reply and settles it.

mod caching;
mod headers;
mod in_flight;
mod late_reply;
mod links;
mod network;
pub(crate) mod plain;
mod proxy;
mod relay;
mod result_check;
mod service;
mod stream;
mod tap;
mod tasks;
mod telemetry;
mod upstream;
mod view;

use std::sync::Arc;

use http::{HeaderMap, Response, StatusCode};
use tokio::time::{Instant, timeout_at};

pub(crate) use in_flight::{CallContext, InFlightCall};
pub use network::Network;
pub(crate) use result_check::FAILED_REPLY_WHEN;
pub use service::ServiceError;
pub(crate) use service::{ServiceClient, fetch};
pub use tap::{Tap, TappedMessage};
pub(crate) use upstream::full_body;
pub use upstream::{Body, Dispatch, ResponseFuture, SendError, Upstream};

use self::late_reply::PendingReply;
use crate::audit::Outcome;
use crate::config::{Capability, Endpoint, Method};
use crate::protocol::{CallStatus, Exchange, Outbound, UpstreamFault};
use crate::refusal::{Code, Refusal};
use crate::text;

/// Sends the call once and relays its reply. The call is always settled, even if this future is
/// dropped.
pub(crate) async fn forward(
    mut call: Box<InFlightCall>,
    mut outbound: Box<Outbound>,
    inbound: &HeaderMap,
    public_base: &(dyn Fn() -> String + Sync),
    exchange: Arc<dyn Exchange>,
) -> Response<Body> {
    let deadline = Instant::now() + call.context.endpoint.timeout;
    if let Err(refusal) = add_token_and_headers(&mut outbound, inbound, &call, &*exchange) {
        return call.fail(Outcome::NotDispatched, refusal).await;
    }
    call.mark_dispatched();
    let request_url = outbound.url.clone();
    let reply =
        Box::pin(send_with_fallbacks(Arc::clone(&call.context), outbound, Arc::clone(&exchange)));
    let pending_reply = call.pending_reply.get_mut().insert(PendingReply {
        reply,
        exchange: Arc::clone(&exchange),
        deadline,
    });
    let Ok(reply) = timeout_at(deadline, &mut pending_reply.reply).await else {
        let (outcome, refusal) =
            (call.outcome_if_abandoned(), timeout_refusal(&call.context.endpoint));
        return call.fail(outcome, refusal).await;
    };
    *call.pending_reply.get_mut() = None;
    match reply {
        Ok(mut response) => {
            if let Err(refusal) = check_reply(&response, &call.context.endpoint) {
                tracing::warn!("call {}: {}", call.context.id, refusal.cause);
                let status = response.status().as_u16();
                call.settle_and_close_chain(CallStatus::failed(
                    format!("HTTP {status}"),
                    UpstreamFault::Unhealthy,
                ));
                return call.fail(Outcome::Failed, refusal).await;
            }
            links::rewrite(
                response.headers_mut(),
                &request_url,
                &call.context.endpoint,
                public_base,
            );
            relay::relay(call, response, exchange, deadline).await
        }
        Err(SendError { sent, cause }) => {
            let (outcome, what) = if sent {
                (Outcome::Unknown, "broke off the connection")
            } else {
                (Outcome::NotDispatched, "cannot be reached")
            };
            let cause = format!("`{}` {what}: {cause}", call.context.endpoint.agent);
            call.fail(outcome, Refusal::new(Code::NetworkError, cause)).await
        }
    }
}

/// Refuses a reply that is about the gateway's own configuration, and so would mislead the caller.
fn check_reply(response: &Response<Body>, endpoint: &Endpoint) -> Result<(), Refusal> {
    let agent = &endpoint.agent;
    match response.status() {
        StatusCode::UNAUTHORIZED => Err(Refusal::misconfigured(format!(
            "`{agent}` did not accept the credential that the gateway has for it (HTTP 401)"
        ))),
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(Refusal::misconfigured(format!(
            "the proxy on the way to `{agent}` did not accept the gateway's credential (HTTP 407)"
        ))),
        _ => links::check_redirect(response, endpoint),
    }
}

/// Adds the chain token, and the headers that are not the protocol's own.
fn add_token_and_headers(
    outbound: &mut Outbound,
    inbound: &HeaderMap,
    call: &InFlightCall,
    exchange: &dyn Exchange,
) -> Result<(), Refusal> {
    let token = call.admitted.token();
    outbound.body = exchange.attach_token(std::mem::take(&mut outbound.body), token)?;
    headers::add_upstream_headers(&mut outbound.headers, inbound, &call.context, token)?;
    if call.reads_results() {
        // A reply of "not modified" would hold nothing to read.
        outbound.headers.remove(http::header::IF_NONE_MATCH);
    }
    Ok(())
}

/// Sends the request, and tries its next fallback address after each 404 or 405.
async fn send_with_fallbacks(
    context: Arc<CallContext>,
    mut outbound: Box<Outbound>,
    exchange: Arc<dyn Exchange>,
) -> Result<Response<Body>, SendError> {
    for next in std::mem::take(&mut outbound.fallback_urls) {
        let response =
            send_following_slash_redirect(&context, outbound.clone(), Some(&exchange)).await?;
        if !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) {
            return Ok(response);
        }
        outbound.url = next;
    }
    send_following_slash_redirect(&context, outbound, Some(&exchange)).await
}

/// Sends the request, and sends it again if a redirect only adds or removes a final slash.
async fn send_following_slash_redirect(
    context: &Arc<CallContext>,
    mut outbound: Box<Outbound>,
    exchange: Option<&Arc<dyn Exchange>>,
) -> Result<Response<Body>, SendError> {
    // In such a route the slash would be part of an argument, so the caller must follow the
    // redirect.
    let ends_in_argument = |capability: &Arc<Capability>| match &capability.method {
        Method::Route(route) => route.ends_with_wildcard(),
        _ => false,
    };
    if context.capability.as_ref().is_some_and(ends_in_argument) {
        return send(context, outbound, exchange).await;
    }
    let response = send(context, outbound.clone(), exchange).await?;
    let Some(url) = links::slash_redirect_target(&outbound, &response) else { return Ok(response) };
    outbound.url = url;
    send(context, outbound, exchange).await
}

/// Sends a request to an agent. Nothing else does, and a `CallContext` exists only for an admitted
/// call. Without an `exchange`, the request is the gateway's own message about that call.
fn send<'a>(
    context: &'a Arc<CallContext>,
    mut outbound: Box<Outbound>,
    exchange: Option<&Arc<dyn Exchange>>,
) -> ResponseFuture<'a> {
    if let Some(query) = &context.endpoint.query {
        outbound.url.push(if outbound.url.contains('?') { '&' } else { '?' });
        outbound.url.push_str(&query.text);
    }
    let dispatch = Dispatch { outbound, context: Arc::clone(context), exchange: exchange.cloned() };
    context.gateway.upstream.send(dispatch)
}

fn timeout_refusal(endpoint: &Endpoint) -> Refusal {
    let limit = text::format_duration(endpoint.timeout);
    Refusal::new(Code::Timeout, format!("`{}` did not answer within {limit}", endpoint.agent))
}
