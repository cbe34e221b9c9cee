//! Sending an admitted call, relaying its reply, and settling it.

mod flight;
mod headers;
mod late;
mod measure;
mod network;
pub(crate) mod plain;
mod relay;
mod screen;
mod service;
mod stream;
mod tap;
mod upstream;
mod view;

use std::sync::Arc;

use http::{HeaderMap, Response, StatusCode};
use tokio::time::{Instant, timeout_at};

pub(crate) use flight::{Flight, Passage};
pub use network::Network;
pub(crate) use service::{Services, fetch};
pub use tap::{Heard, Tap};
pub(crate) use upstream::whole;
pub use upstream::{Body, Dispatch, Failure, Sending, Upstream};

use self::late::Awaited;
use crate::audit::Outcome;
use crate::config::Endpoint;
use crate::protocol::{Exchange, Outbound};
use crate::refusal::{Code, Refusal};
use crate::text;

/// Sends the call, once. Every way out of here settles it, being dropped included.
pub(crate) async fn forward(
    mut flight: Box<Flight>,
    mut outbound: Box<Outbound>,
    inbound: &HeaderMap,
    exchange: Arc<dyn Exchange>,
) -> Response<Body> {
    let deadline = Instant::now() + flight.passage.endpoint.timeout;
    if let Err(refusal) = complete(&mut outbound, inbound, &flight, &*exchange) {
        return flight.fail(Outcome::NotDispatched, refusal).await;
    }
    flight.depart();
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
        Ok(response) => relay::relay(flight, response, exchange, deadline).await,
        Err(Failure { sent, cause }) => {
            let (outcome, what) = match sent {
                true => (Outcome::Unknown, "broke off"),
                false => (Outcome::NotDispatched, "cannot be reached"),
            };
            let cause = format!("`{}` {what}: {cause}", flight.passage.endpoint.agent);
            flight.fail(outcome, Refusal::new(Code::NetworkError, cause)).await
        }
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

async fn send_or_look_elsewhere(
    passage: Arc<Passage>,
    mut outbound: Box<Outbound>,
    exchange: Arc<dyn Exchange>,
) -> Result<Response<Body>, Failure> {
    for next in std::mem::take(&mut outbound.elsewhere) {
        let response = send(&passage, outbound.clone(), Some(&exchange)).await?;
        if !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) {
            return Ok(response);
        }
        outbound.url = next;
    }
    send(&passage, outbound, Some(&exchange)).await
}

/// The one place from which anything leaves for an agent. A `Passage` exists only for a call that
/// was admitted. Without an `exchange`, the message is the gateway's own word about that call.
fn send<'a>(
    passage: &'a Arc<Passage>,
    outbound: Box<Outbound>,
    exchange: Option<&Arc<dyn Exchange>>,
) -> Sending<'a> {
    let dispatch = Dispatch { outbound, passage: Arc::clone(passage), exchange: exchange.cloned() };
    passage.gateway.upstream.send(dispatch)
}

fn timed_out(endpoint: &Endpoint) -> Refusal {
    let limit = text::duration(endpoint.timeout);
    Refusal::new(Code::Timeout, format!("`{}` did not answer within {limit}", endpoint.agent))
}
