//! A call's way: identify, decode, decide, record, forward, settle.

mod body;
mod entry;

use std::sync::Arc;
use std::time::Instant;

use http::header::HOST;
use http::{HeaderValue, Request, Response, request};
use percent_encoding::percent_decode_str;

use self::entry::Entry;
use crate::audit::Outcome;
use crate::call::Call;
use crate::chain::carrier::{Presented, REACH_TASK};
use crate::config::{Config, Endpoint};
use crate::decide::{Case, Review};
use crate::forward::{Body, Flight, Passage, forward, whole};
use crate::gateway::Gateway;
use crate::id::{CallId, Time};
use crate::protocol::{self, Decoded, Form, Incoming, Skim};
use crate::refusal::{Code, Refusal};
use crate::text::quoted;

/// One request on its way through.
struct Run<'a> {
    gateway: &'a Arc<Gateway>,
    config: &'a Arc<Config>,
    id: CallId,
    started: Instant,
    /// How to word a refusal, as far as the request has been understood.
    form: Form,
    entry: Entry<'a>,
}

/// Every request leaves an audit record, and every reply names it.
pub(crate) async fn handle(
    gateway: Arc<Gateway>,
    request: Request<hyper::body::Incoming>,
) -> Response<Body> {
    let (config, id) = (Arc::clone(&gateway.config), gateway.ids.next());
    let mut run = Run {
        gateway: &gateway,
        config: &config,
        id,
        started: Instant::now(),
        form: Form::PLAIN,
        entry: Entry::new(&config, id),
    };
    let mut response = match run.pass(request).await {
        Ok(response) => response,
        Err(refusal) => {
            // The call is refused whether or not this can be written.
            let _ = gateway.record(run.entry.denied(&refusal, run.started));
            run.form.refusal(&refusal, id).map(whole)
        }
    };
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(id.to_string()).map(|id| (REACH_CALL, id)));
    headers.extend(run.entry.task().and_then(|task| Some((REACH_TASK, task.try_into().ok()?))));
    response
}

const REACH_CALL: http::HeaderName = http::HeaderName::from_static("reach-call");

impl Run<'_> {
    /// An error means that nothing was sent, and nothing recorded yet.
    async fn pass(
        &mut self,
        request: Request<hyper::body::Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let (gateway, config) = (self.gateway, self.config);
        let (head, body) = request.into_parts();
        let (agent, path) = split_path(head.uri.path());
        let endpoint = config.agents.get(agent.as_str()).and_then(|agent| agent.endpoint.as_ref());
        self.entry.addressed(&agent);
        if let Some(endpoint) = endpoint {
            self.form = Form::of(endpoint.protocol, Skim::default());
        }

        let caller = config.credentials.identify(&head.headers)?;
        self.entry.identified(&caller);
        let (bytes, skim) = body::read(body, &config.limits).await;
        let endpoint = endpoint.ok_or_else(|| {
            Refusal::not_allowed(format!("there is no agent {} to call", quoted(&agent)))
        })?;
        self.form = Form::of(endpoint.protocol, skim);

        let presented = Presented::read(&head.headers)?;
        let decoded = bytes.and_then(|body| {
            protocol::decode(&Incoming {
                endpoint,
                limits: &config.limits,
                public_url: &|| public_url(config, &head, endpoint),
                verb: &head.method,
                path,
                query: head.uri.query().filter(|query| !query.is_empty()),
                headers: &head.headers,
                body,
            })
        });
        let (call, rest) = match decoded {
            Ok(Decoded { call, outbound, exchange }) => (call, Ok((outbound, exchange))),
            Err(refusal) => (Call::unreadable(), Err(refusal)),
        };

        let keys = &gateway.keys;
        let case = Case { config, keys, id: self.id, caller, endpoint, presented, call };
        // Even a request that cannot be read is traced, so that it shows in its task.
        let traced = gateway.store.read(|state| case.trace(state, Time::now()));
        self.entry.traced(&traced);
        let (outbound, exchange) = rest?;
        let review = traced.review();
        self.entry.reviewed(&review);
        let admitted = gateway.store.transact(|state, now| review.conclude(state, now))?;

        let may_write = review.may_write();
        let Review { traced, capability, .. } = review;
        let record = self.entry.admitted(&admitted);
        let passage = Passage {
            gateway: Arc::clone(gateway),
            config: Arc::clone(config),
            id: self.id,
            started: self.started,
            caller: traced.case.caller.agent.clone(),
            endpoint: Arc::clone(endpoint),
            capability,
            may_write,
            form: self.form.clone(),
        };
        // The arguments may be large, and the wait for the upstream long.
        drop(traced);
        let flight = Flight::new(passage, admitted);
        let recorded = match gateway.record(record) {
            Ok(line) if may_write => gateway.log.make_durable(line).await,
            other => other.map(drop),
        };
        Ok(match recorded {
            Ok(()) => forward(flight, outbound, &head.headers, exchange.into()).await,
            Err(error) => {
                let cause = format!("the audit log cannot be written: {error}");
                flight.fail(Outcome::NotDispatched, Refusal::new(Code::Unavailable, cause))
            }
        })
    }
}

/// `/{agent}/rest` as the agent's name and `/rest`.
fn split_path(path: &str) -> (String, &str) {
    let path = path.strip_prefix('/').unwrap_or(path);
    let (agent, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    (percent_decode_str(agent).decode_utf8_lossy().into_owned(), rest)
}

/// Without `public_url`, the address that this caller used is the one that works for it.
fn public_url(config: &Config, head: &request::Parts, endpoint: &Endpoint) -> String {
    let base = config.public_url.clone().unwrap_or_else(|| {
        let host = head.headers.get(HOST).and_then(|host| host.to_str().ok()?.parse().ok());
        let host = head.uri.authority().cloned().or(host).map(|host| host.to_string());
        format!("http://{}", host.unwrap_or_else(|| config.listen.to_string()))
    });
    base + &endpoint.public_path()
}
