//! Sends an admitted call to its upstream, once.

use std::sync::Arc;

use http::{HeaderValue, Response, StatusCode};
use reachgate_client::redirect::slash_redirect_target;
use reachgate_core::catalog::{Endpoint, Method};
use reachgate_core::chain::headers::REACH_APPROVAL;
use reachgate_core::protocol::{CallStatus, Outbound, UpstreamFault};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::text;
use tokio::time::Instant;

use super::late_reply::AwaitedReply;
use super::request_headers::add_upstream_headers;
use super::{RequestHandler, address, links, relay};
use crate::body::Body;
use crate::engine::InFlightCall;
use crate::gateway::Gateway;
use crate::upstream::{Dispatch, SendError, UpstreamCall};

impl RequestHandler<'_> {
    /// Sends the call and relays its reply. The call is always settled, even if this future is dropped.
    pub(super) async fn forward(
        &mut self,
        call: Box<InFlightCall>,
        upstream: Arc<UpstreamCall>,
        outbound: Box<Outbound>,
    ) -> Response<Body> {
        let added = self.pending.started.elapsed().saturating_sub(self.body_wait);
        self.gateway.metrics.added_latency.observe(added.as_secs_f64());
        let approval = call.admitted.approval.as_ref().map(|approval| approval.id.to_string());

        let relayed = self.send_and_relay(call, upstream, outbound).await;
        let mut response = relayed.unwrap_or_else(|refusal| self.refuse(&refusal));
        if let Some(Ok(id)) = approval.map(HeaderValue::try_from) {
            response.headers_mut().insert(REACH_APPROVAL, id);
        }
        response
    }

    async fn send_and_relay(
        &mut self,
        mut call: Box<InFlightCall>,
        upstream: Arc<UpstreamCall>,
        mut outbound: Box<Outbound>,
    ) -> Result<Response<Body>, Refusal> {
        let deadline = Instant::now() + upstream.settings.timeout;
        if let Err(refusal) = self.complete_request(&mut outbound, &call, &upstream) {
            return Err(call.abort(Outcome::NotDispatched, refusal).await);
        }
        let request_url = outbound.url.clone();
        let sending = Box::pin(send_with_fallbacks(
            Arc::clone(self.gateway),
            Arc::clone(&upstream),
            outbound,
        ));

        let awaited = AwaitedReply {
            gateway: self.gateway,
            call: &mut call,
            upstream: &upstream,
            deadline,
            sending: Some(sending),
        };
        let mut response = match awaited.wait().await {
            Ok(response) => response,
            Err(refusal) => {
                call.flush().await;
                return Err(refusal);
            }
        };
        if let Some(token) =
            upstream.access_token.as_ref().filter(|_| response.status() == StatusCode::UNAUTHORIZED)
        {
            self.gateway.access_tokens.forget(token);
        }
        if let Err(refusal) = check_reply(&response, &call.context.endpoint) {
            tracing::warn!("call {}: {}", call.context.id, refusal.cause);
            let summary = format!("HTTP {}", response.status().as_u16());
            call.settle_and_close_chain(CallStatus::failed(summary, UpstreamFault::Unhealthy));
            return Err(call.abort(Outcome::Failed, refusal).await);
        }
        let public_base = || address::public_base(&self.pending.deployment.settings, self.head);
        links::rewrite(response.headers_mut(), &request_url, &upstream, &public_base);
        relay::relay(self.gateway, call, upstream, response, deadline, &mut self.is_plain_success)
            .await
    }

    /// Adds the chain token, and the headers that are not the protocol's own.
    fn complete_request(
        &self,
        outbound: &mut Outbound,
        call: &InFlightCall,
        upstream: &UpstreamCall,
    ) -> Result<(), Refusal> {
        let token = call.admitted.token();
        upstream.readdress(outbound);
        outbound.body =
            upstream.exchange.attach_token(std::mem::take(&mut outbound.body), token)?;
        add_upstream_headers(
            &mut outbound.headers,
            &self.head.headers,
            upstream,
            &self.gateway.spans,
            token,
        )?;
        if call.reads_results() {
            // A reply of "not modified" would hold nothing to read.
            outbound.headers.remove(http::header::IF_NONE_MATCH);
        }
        Ok(())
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

/// Sends the request, and tries its next fallback address after each 404 or 405.
async fn send_with_fallbacks(
    gateway: Arc<Gateway>,
    call: Arc<UpstreamCall>,
    mut outbound: Box<Outbound>,
) -> Result<Response<Body>, SendError> {
    for next in std::mem::take(&mut outbound.fallback_urls) {
        let response =
            send_following_slash_redirect(&gateway, &call, outbound.clone(), false).await?;
        if !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) {
            return Ok(response);
        }
        outbound.url = next;
    }
    send_following_slash_redirect(&gateway, &call, outbound, false).await
}

/// Sends the request, and sends it again if a redirect only adds or removes a final slash.
pub(super) async fn send_following_slash_redirect(
    gateway: &Gateway,
    call: &Arc<UpstreamCall>,
    mut outbound: Box<Outbound>,
    is_own_message: bool,
) -> Result<Response<Body>, SendError> {
    let send = |mut outbound: Box<Outbound>| {
        if let Some(query) = &call.settings.address.query {
            outbound.url.push(if outbound.url.contains('?') { '&' } else { '?' });
            outbound.url.push_str(&query.text);
        }
        gateway.upstream.send(Dispatch { call: Arc::clone(call), is_own_message, outbound })
    };
    // In such a route the slash would be part of an argument, so the caller must follow the redirect.
    let method = call.context.capability.as_ref().map(|capability| &capability.method);
    if matches!(method, Some(Method::Route(route)) if route.ends_with_wildcard()) {
        return send(outbound).await;
    }
    let response = send(outbound.clone()).await?;
    let Some(url) = slash_redirect_target(&outbound.verb, &outbound.url, &response) else {
        return Ok(response);
    };
    outbound.url = url;
    send(outbound).await
}

pub(super) fn timeout_refusal(upstream: &UpstreamCall) -> Refusal {
    let (agent, limit) =
        (&upstream.context.endpoint.agent, text::format_duration(upstream.settings.timeout));
    Refusal::new(Code::Timeout, format!("`{agent}` did not answer within {limit}"))
}
