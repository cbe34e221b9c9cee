//! Sending an admitted call, relaying its reply, and settling it.

mod flight;
mod headers;
mod network;
mod relay;
mod stream;
mod upstream;

use std::sync::Arc;

use http::{Request, Response};
use http_body_util::Full;
use tokio::time::{Instant, timeout_at};

pub(crate) use flight::{Flight, Passage};
pub use network::Network;
pub(crate) use upstream::whole;
pub use upstream::{Body, Dispatch, Failure, Sending, Upstream};

use crate::audit::Outcome;
use crate::protocol::{Exchange, Outbound};
use crate::refusal::{Code, Refusal};

/// Sends the call, once. Every way out of here settles it, being dropped included.
pub(crate) async fn forward(
    mut flight: Flight,
    outbound: Outbound,
    inbound: &http::HeaderMap,
    exchange: Arc<dyn Exchange>,
) -> Response<Body> {
    let dispatch = match prepare(&flight, outbound, inbound, &exchange) {
        Ok(dispatch) => dispatch,
        Err(refusal) => return flight.fail(Outcome::NotDispatched, refusal),
    };
    let upstream = Arc::clone(&flight.passage.gateway.upstream);
    let endpoint = Arc::clone(&flight.passage.endpoint);
    let deadline = Instant::now() + endpoint.timeout;
    flight.depart();
    match timeout_at(deadline, upstream.send(dispatch)).await {
        Ok(Ok(response)) => relay::relay(flight, response, exchange, deadline).await,
        Ok(Err(Failure { sent, cause })) => {
            let (outcome, what) = match sent {
                true => (Outcome::Unknown, "broke off"),
                false => (Outcome::NotDispatched, "cannot be reached"),
            };
            let cause = format!("`{}` {what}: {cause}", endpoint.agent);
            flight.fail(outcome, Refusal::new(Code::NetworkError, cause))
        }
        Err(_) => flight.fail(Outcome::Unknown, timed_out(&endpoint)),
    }
}

fn prepare(
    flight: &Flight,
    outbound: Outbound,
    inbound: &http::HeaderMap,
    exchange: &Arc<dyn Exchange>,
) -> Result<Dispatch, Refusal> {
    let (passage, token) = (&flight.passage, flight.admitted.token());
    let mut request = Request::new(Full::new(exchange.carry_token(outbound.body, token)?));
    *request.method_mut() = outbound.verb;
    *request.uri_mut() =
        outbound.url.parse().map_err(|_| Refusal::bad_request("the path is not valid"))?;
    *request.headers_mut() =
        headers::for_upstream(outbound.headers, inbound, &passage.endpoint, token)?;
    Ok(Dispatch {
        request,
        may_write: passage.may_write,
        capability: passage.capability.clone(),
        exchange: Arc::clone(exchange),
        form: passage.form.clone(),
    })
}

fn timed_out(endpoint: &crate::config::Endpoint) -> Refusal {
    let limit = humantime::format_duration(endpoint.timeout);
    Refusal::new(Code::Timeout, format!("`{}` did not answer within {limit}", endpoint.agent))
}
