//! A call's way: identify, decode, decide, record, forward, settle.

mod address;
mod body;
mod entry;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use http::{HeaderName, HeaderValue, Request, Response, request};
use percent_encoding::percent_decode_str;

use self::entry::Entry;
use crate::audit::Outcome;
use crate::call::{Ask, Call};
use crate::chain::carrier::{Presented, REACH_TASK};
use crate::config::{Config, Endpoint};
use crate::decide::{Admitted, Case, Review, Traced};
use crate::forward::{Body, Flight, Passage, forward, whole};
use crate::gateway::Gateway;
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::protocol::{self, Decoded, Form, Incoming};
use crate::refusal::{Code, Refusal};
use crate::server::Peer;
use crate::text::quoted;

const REACH_CALL: HeaderName = HeaderName::from_static("reach-call");

/// One request on its way through. It sees one configuration from start to end.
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
    peer: Arc<Peer>,
    request: Request<Body>,
) -> Response<Body> {
    let (config, id) = (gateway.config(), gateway.ids.next());
    let mut run = Run {
        gateway: &gateway,
        config: &config,
        id,
        started: Instant::now(),
        form: Form::PLAIN,
        entry: Entry::new(&config, id),
    };
    let mut response = match run.pass(&peer, request).await {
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

impl<'a> Run<'a> {
    /// An error means that nothing was sent, and nothing recorded yet.
    async fn pass(
        &mut self,
        peer: &Peer,
        request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        let (agent, path) = split_path(head.uri.path());
        let endpoint = self.config.endpoint(&agent);
        self.entry.addressed(&agent);
        let form = |skim| endpoint.map_or(Form::PLAIN, |e| Form::of(e.protocol, path, skim));

        let caller = match self.identify(peer, &head).await {
            Ok(caller) => caller,
            Err(refusal) => {
                self.form = form(body::discard(body, &self.config.limits).await);
                return Err(refusal);
            }
        };
        let (bytes, skim) = body::read(body, &self.config.limits, &self.gateway.bodies).await;
        self.form = form(skim);
        body::check_header_size(&head, &self.config.limits)?;
        if peer.is_crowded {
            let limit = self.config.limits.connections;
            return Err(Refusal::new(
                Code::Unavailable,
                format!("all {limit} connections are in use"),
            ));
        }
        let endpoint = endpoint.ok_or_else(|| {
            Refusal::not_allowed(format!("there is no agent {} to call", quoted(&agent)))
        })?;

        let (call, rest) = match bytes.and_then(|body| self.decode(endpoint, &head, path, body)) {
            Ok(Decoded { call, outbound, exchange }) => (call, Ok((outbound, exchange))),
            Err(refusal) => (Call::unreadable(), Err(refusal)),
        };
        // Even a request that cannot be read is traced, so that it shows in its task.
        let traced = self.trace(caller, endpoint, &head, call)?;
        let (outbound, exchange) = rest?;
        let (admitted, passage) = self.decide(traced)?;

        let (may_write, record) = (passage.may_write, self.entry.admitted(&admitted));
        let flight = Flight::new(passage, admitted);
        let recorded = match self.gateway.record(record) {
            Ok(line) if may_write => self.gateway.log.make_durable(line).await,
            other => other.map(drop),
        };
        Ok(match recorded {
            Ok(()) => forward(flight, outbound, &head.headers, exchange.into()).await,
            Err(error) => flight.fail(Outcome::NotDispatched, Refusal::unrecorded(&error)),
        })
    }

    async fn identify(&mut self, peer: &Peer, head: &request::Parts) -> Result<Caller, Refusal> {
        address::check(self.config, head)?;
        let credentials = &self.config.credentials;
        let names = peer
            .certificate
            .as_ref()
            .zip(self.config.tls.as_ref())
            .map(|(shown, tls)| shown.names(tls));
        let mut caller = credentials.identify(&head.headers, names.transpose()?).await?;
        self.entry.identified(&caller);
        // Further down a chain, the user is the chain's, whatever the caller says.
        if self.config.agents.get(&caller.agent).is_some_and(|agent| agent.starts_tasks)
            && let Some(user) = credentials.subject(&caller.agent, &head.headers).await?
        {
            caller.user = user;
        }
        Ok(caller)
    }

    fn decode(
        &self,
        endpoint: &Endpoint,
        head: &request::Parts,
        path: &str,
        body: bytes::Bytes,
    ) -> Result<Decoded, Refusal> {
        protocol::decode(&Incoming {
            endpoint,
            limits: &self.config.limits,
            public_url: &|| address::public_url(self.config, head, endpoint),
            declared_paths: &|| self.gateway.store.read(|state| state.declared_paths(endpoint)),
            keys: &self.gateway.keys,
            verb: &head.method,
            path,
            query: head.uri.query().filter(|query| !query.is_empty()),
            headers: &head.headers,
            body,
        })
    }

    fn trace(
        &mut self,
        caller: Caller,
        endpoint: &'a Arc<Endpoint>,
        head: &request::Parts,
        call: Call,
    ) -> Result<Traced<'a>, Refusal> {
        let (config, keys, presented) =
            (self.config, &self.gateway.keys, Presented::read(&head.headers)?);
        let case = Case { config, keys, id: self.id, caller, endpoint, presented, call };
        let traced = self.gateway.store.read(|state| case.trace(state, Time::now()));
        self.entry.traced(&traced);
        Ok(traced)
    }

    /// The arguments end here: they may be large, and the wait for the upstream long.
    fn decide(&mut self, traced: Traced<'a>) -> Result<(Admitted, Passage), Refusal> {
        let starts_a_chain =
            traced.parent.is_none() && matches!(traced.case.call.ask, Ask::Invoke(_));
        let review = traced.review();
        self.entry.reviewed(&review);
        if starts_a_chain && self.gateway.draining.load(Ordering::SeqCst) {
            return Err(Refusal::new(Code::Unavailable, "the gateway is stopping"));
        }
        let admitted = self.gateway.store.transact(|state, now| review.conclude(state, now))?;
        let may_write = review.may_write();
        let Review { traced: Traced { case, chain, .. }, capability, .. } = review;
        let passage = Passage {
            gateway: Arc::clone(self.gateway),
            config: Arc::clone(self.config),
            id: self.id,
            started: self.started,
            caller: case.caller.agent,
            chain,
            endpoint: Arc::clone(case.endpoint),
            capability,
            may_write,
            is_work: case.call.ask != Ask::Discover,
            form: self.form.clone(),
        };
        Ok((admitted, passage))
    }
}

/// `/{agent}/rest` as the agent's name and `/rest`.
fn split_path(path: &str) -> (String, &str) {
    let path = path.strip_prefix('/').unwrap_or(path);
    let (agent, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    (percent_decode_str(agent).decode_utf8_lossy().into_owned(), rest)
}
