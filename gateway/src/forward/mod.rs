//! Sends an admitted call, relays its reply and settles it.

mod caching;
mod flight;
mod headers;
mod late;
mod links;
mod measure;
mod network;
pub(crate) mod plain;
mod proxy;
mod relay;
mod screen;
mod service;
mod stream;
mod tap;
mod tasks;
mod upstream;
mod view;

use std::sync::Arc;

use http::{HeaderMap, Response, StatusCode};
use tokio::time::{Instant, timeout_at};

pub(crate) use flight::{Flight, Passage};
pub use network::Network;
pub(crate) use screen::FAILED_REPLY_WHEN;
pub use service::ServiceError;
pub(crate) use service::{Services, fetch};
pub use tap::{Heard, Tap};
pub(crate) use upstream::whole;
pub use upstream::{Body, Dispatch, Failure, Sending, Upstream};

use self::late::Awaited;
use crate::audit::Outcome;
use crate::config::{Capability, Endpoint, Method};
use crate::protocol::{Exchange, Fault, Outbound, Standing};
use crate::refusal::{Code, Refusal};
use crate::text;

/// Sends the call once and relays its reply. The call is always settled, even if this future is
/// dropped.
pub(crate) async fn forward(
    mut flight: Box<Flight>,
    mut outbound: Box<Outbound>,
    inbound: &HeaderMap,
    public_base: &(dyn Fn() -> String + Sync),
    exchange: Arc<dyn Exchange>,
) -> Response<Body> {
    let deadline = Instant::now() + flight.passage.endpoint.timeout;
    if let Err(refusal) = complete(&mut outbound, inbound, &flight, &*exchange) {
        return flight.fail(Outcome::NotDispatched, refusal).await;
    }
    flight.depart();
    let asked = outbound.url.clone();
    let reply = Box::pin(send_or_look_elsewhere(
        Arc::clone(&flight.passage),
        outbound,
        Arc::clone(&exchange),
    ));
    let awaited = flight.awaited.get_mut().insert(Awaited {
        reply,
        exchange: Arc::clone(&exchange),
        deadline,
    });
    let Ok(reply) = timeout_at(deadline, &mut awaited.reply).await else {
        let (outcome, refusal) = (flight.outcome_unanswered(), timed_out(&flight.passage.endpoint));
        return flight.fail(outcome, refusal).await;
    };
    *flight.awaited.get_mut() = None;
    match reply {
        Ok(mut response) => {
            if let Err(refusal) = check_reply(&response, &flight.passage.endpoint) {
                tracing::warn!("call {}: {}", flight.passage.id, refusal.cause);
                let status = response.status().as_u16();
                flight.conclude(Standing::failed(format!("HTTP {status}"), Fault::Broken));
                return flight.fail(Outcome::Failed, refusal).await;
            }
            links::rewrite(response.headers_mut(), &asked, &flight.passage.endpoint, public_base);
            relay::relay(flight, response, exchange, deadline).await
        }
        Err(Failure { sent, cause }) => {
            let (outcome, what) = if sent {
                (Outcome::Unknown, "broke off the connection")
            } else {
                (Outcome::NotDispatched, "cannot be reached")
            };
            let cause = format!("`{}` {what}: {cause}", flight.passage.endpoint.agent);
            flight.fail(outcome, Refusal::new(Code::NetworkError, cause)).await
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
fn complete(
    outbound: &mut Outbound,
    inbound: &HeaderMap,
    flight: &Flight,
    exchange: &dyn Exchange,
) -> Result<(), Refusal> {
    let token = flight.admitted.token();
    outbound.body = exchange.carry_token(std::mem::take(&mut outbound.body), token)?;
    headers::for_upstream(&mut outbound.headers, inbound, &flight.passage, token)?;
    if flight.reads_results() {
        // A reply of "not modified" would hold nothing to read.
        outbound.headers.remove(http::header::IF_NONE_MATCH);
    }
    Ok(())
}

/// Sends the request, and tries its next fallback address after each 404 or 405.
async fn send_or_look_elsewhere(
    passage: Arc<Passage>,
    mut outbound: Box<Outbound>,
    exchange: Arc<dyn Exchange>,
) -> Result<Response<Body>, Failure> {
    for next in std::mem::take(&mut outbound.elsewhere) {
        let response = send_following_slash(&passage, outbound.clone(), Some(&exchange)).await?;
        if !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) {
            return Ok(response);
        }
        outbound.url = next;
    }
    send_following_slash(&passage, outbound, Some(&exchange)).await
}

/// Sends the request, and sends it again if a redirect only adds or removes a final slash.
async fn send_following_slash(
    passage: &Arc<Passage>,
    mut outbound: Box<Outbound>,
    exchange: Option<&Arc<dyn Exchange>>,
) -> Result<Response<Body>, Failure> {
    // In such a route the slash would be part of an argument, so the caller must follow the
    // redirect.
    let ends_in_argument = |capability: &Arc<Capability>| match &capability.method {
        Method::Route(route) => route.ends_in_a_span(),
        _ => false,
    };
    if passage.capability.as_ref().is_some_and(ends_in_argument) {
        return send(passage, outbound, exchange).await;
    }
    let response = send(passage, outbound.clone(), exchange).await?;
    let Some(url) = links::with_other_slash(&outbound, &response) else { return Ok(response) };
    outbound.url = url;
    send(passage, outbound, exchange).await
}

/// Sends a request to an agent. Nothing else does, and a `CallContext` exists only for an admitted
/// call. Without an `exchange`, the request is the gateway's own message about that call.
fn send<'a>(
    passage: &'a Arc<Passage>,
    mut outbound: Box<Outbound>,
    exchange: Option<&Arc<dyn Exchange>>,
) -> Sending<'a> {
    if let Some(query) = &passage.endpoint.query {
        outbound.url.push(if outbound.url.contains('?') { '&' } else { '?' });
        outbound.url.push_str(&query.text);
    }
    let dispatch = Dispatch { outbound, passage: Arc::clone(passage), exchange: exchange.cloned() };
    passage.gateway.upstream.send(dispatch)
}

fn timed_out(endpoint: &Endpoint) -> Refusal {
    let limit = text::duration(endpoint.timeout);
    Refusal::new(Code::Timeout, format!("`{}` did not answer within {limit}", endpoint.agent))
}
