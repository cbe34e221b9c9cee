//! Takes a call through its steps: identify, decode, decide, record, forward and settle.

mod address;
mod body;
mod canary;
mod hold;
mod oauth;
mod receive;
mod score;
mod session;
mod tool_list;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, request};
use percent_encoding::percent_decode_str;

use crate::audit::{Decision, Outcome, Record};
use crate::call::Ask;
use crate::chain::carrier::{REACH_APPROVAL, REACH_TASK};
use crate::config::{Config, Effect, Name, Protocol};
use crate::decide::{Admitted, Case, Held, Lineage, Review, Traced, Verdict};
use crate::forward::{Body, Flight, Passage, forward, whole};
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::lab::Sighting;
use crate::protocol::{Exchange, Form, Outbound};
use crate::refusal::{Code, Refusal, StandardError};
use crate::rollout::Posting;
use crate::rules::Ending;
use crate::server::Peer;
use crate::store::{Receipt, Step};
use crate::telemetry::Span;

const REACH_CALL: HeaderName = HeaderName::from_static("reach-call");

/// The handling of one request. It sees one configuration from start to end.
struct Run<'a> {
    gateway: &'a Arc<Gateway>,
    head: &'a request::Parts,
    config: Arc<Config>,
    id: CallId,
    started: Instant,
    /// The time that the caller took to send its body, which does not count as added latency.
    waited: Duration,
    /// How to format a refusal, as far as the request has been understood.
    form: Form,
    /// The audit record, which each step fills in further.
    record: Record,
    task: Option<Name>,
}

/// The request to send, and the exchange that reads its reply.
type Errand = (Box<Outbound>, Arc<dyn Exchange>);

/// A call that has been admitted, and not yet recorded.
struct Cleared {
    flight: Box<Flight>,
    /// Confirms that what the call has used up, such as budget, is stored.
    receipt: Receipt,
    errand: Errand,
}

/// Why a call goes no further. Nothing was sent, and nothing is recorded yet.
enum Stop {
    Refused(Refusal),
    Held(Box<Held>),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Handles one request. Every request leaves an audit record, and every reply names it.
///
/// A future is copied whole as it is made, so the steps keep what is large, and what few calls
/// need, in boxes.
pub(crate) async fn handle(
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: request::Parts,
    body: Body,
) -> Response<Body> {
    let mut run = Run::new(&gateway, &head);
    let answered = match run.resource_metadata() {
        Some(metadata) => metadata.map(|response| response.map(whole)),
        None => run.proxy(&peer, body).await,
    };
    let mut response = answered.unwrap_or_else(|refusal| {
        let mut response = run.form.refusal(&refusal, run.id);
        run.add_to_challenge(&mut response);
        response.map(whole)
    });
    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::try_from(run.id.text()) {
        headers.insert(REACH_CALL, id);
    }
    if let Some(Ok(task)) = run.task.as_deref().map(HeaderValue::from_str) {
        headers.insert(REACH_TASK, task);
    }
    response
}

fn handle_boxed(
    gateway: &Arc<Gateway>,
    peer: &Arc<Peer>,
    head: request::Parts,
    body: Body,
) -> futures_util::future::BoxFuture<'static, Response<Body>> {
    Box::pin(handle(Arc::clone(gateway), Arc::clone(peer), head, body))
}

impl<'a> Run<'a> {
    fn new(gateway: &'a Arc<Gateway>, head: &'a request::Parts) -> Self {
        let (config, id) = (gateway.config(), gateway.ids.next());
        let record = Record {
            time: Time::now().rfc3339(),
            call: id.text(),
            policy_version: config.version.clone(),
            ..Record::default()
        };
        Self {
            gateway,
            head,
            config,
            id,
            started: Instant::now(),
            waited: Duration::ZERO,
            form: Form::PLAIN,
            record,
            task: None,
        }
    }

    /// Receives, decides and forwards the call. A returned refusal is already recorded.
    async fn proxy(&mut self, peer: &Arc<Peer>, body: Body) -> Result<Response<Body>, Refusal> {
        let received = self.receive(peer, body).await;
        let (caller, body) = received.map_err(|refusal| self.refuse(refusal))?;
        let cleared = self.clear(peer, caller, &body).await?;
        let endpoint = &cleared.flight.passage.endpoint;
        let is_handshake = endpoint.protocol == Protocol::Mcp
            && self.record.method.as_deref().is_some_and(tool_list::ends_handshake);
        let handshake = body.ok().filter(|_| is_handshake).map(|it| (endpoint.agent.clone(), it));
        let response = self.dispatch(cleared).await;
        if let Some((agent, body)) = handshake
            && response.status().is_success()
            && !self.gateway.tool_schemas.lock().has_listed(&agent)
        {
            Box::pin(tool_list::fetch(self.gateway, peer, self.head, &body)).await;
        }
        Ok(response)
    }

    /// Decides the call. Once an operator has answered a hold, it is decided again as a new call,
    /// so that every check runs again. A returned refusal is already recorded.
    async fn clear(
        &mut self,
        peer: &Peer,
        mut caller: Caller,
        body: &Result<Bytes, Refusal>,
    ) -> Result<Cleared, Refusal> {
        let arrived = self.started;
        loop {
            caller = match self.admit(caller, body).await {
                Ok(cleared) => return Ok(cleared),
                Err(Stop::Refused(refusal)) => return Err(self.refuse(refusal)),
                Err(Stop::Held(held)) => Box::pin(self.hold(peer, &held, arrived)).await?,
            };
        }
    }

    /// Decodes the request, traces its chain and decides it once.
    async fn admit(
        &mut self,
        caller: Caller,
        body: &Result<Bytes, Refusal>,
    ) -> Result<Cleared, Stop> {
        let endpoint = self.endpoint()?;
        let declared_paths = self.declared_paths(&endpoint).await;
        let (case, errand) = self.open_case(caller, endpoint, body, declared_paths)?;
        // Even a request that cannot be read is traced, so that it shows in its task.
        let lineage = self.gateway.store.read(|state, now| case.lineage(state, now)).await;
        let mut traced = self.trace(case, lineage.map_err(Refusal::from)?);
        let mut errand = errand?;
        if self.gateway.store.is_shared() {
            let fetching = self.gateway.store.fetch_policies(&traced.chain, &self.config.version);
            Box::pin(fetching).await.map_err(Refusal::from)?;
        }
        let Case { call, endpoint, .. } = &mut *traced.case;
        if endpoint.protocol == Protocol::Mcp {
            call.marked_secret =
                self.gateway.tool_schemas.lock().secrets(&endpoint.agent, &call.label);
        }
        let mut review = Arc::new(traced.review());
        review.describe_call(&mut self.record);
        let decided = self.decide(&mut review).await;
        review.hand_over_arguments(&mut self.record);
        let (admitted, receipt, posting) = decided?;
        let mut passage = self.passage(&review, &admitted);
        if let Some(posting) = posting {
            canary::post(posting, &review.traced, &admitted, &mut passage, &mut errand.0);
        }
        Ok(Cleared { flight: Flight::new(passage, admitted), receipt, errand })
    }

    fn trace(&mut self, case: Box<Case>, lineage: Lineage) -> Traced {
        let traced = case.traced(lineage);
        traced.describe(&mut self.record);
        self.task = Some(traced.chain.task.clone());
        traced
    }

    /// Runs the parts of the decision that need I/O: scorers, the canary choice and the state.
    async fn decide(
        &mut self,
        review: &mut Arc<Review>,
    ) -> Result<(Box<Admitted>, Receipt, Option<Box<Posting>>), Stop> {
        let Traced { parent, case, .. } = &review.traced;
        let starts_a_chain = parent.is_none() && matches!(case.call.ask, Ask::Invoke(_));
        if starts_a_chain && self.gateway.draining.load(Ordering::SeqCst) {
            return Err(Refusal::new(Code::Unavailable, "the gateway is stopping").into());
        }
        // The evaluation is not shared yet, so `get_mut` succeeds.
        if let Some(review) = Arc::get_mut(review).filter(|r| r.risks().next().is_some()) {
            review.scores = Box::pin(score::all(self.gateway, review, &self.record)).await;
            review.describe_scores(&mut self.record);
        }
        self.gateway.announce(|| Event::Sighted(Sighting(Arc::clone(review))));
        if let Some(refusal) = review.foregone() {
            return Err(refusal.clone().into());
        }
        let posting = canary::choose(self.gateway, &review.traced).await?;
        let mut concluded = self.conclude(Arc::clone(review)).await;
        if let Err(Stop::Refused(refusal)) = &concluded
            && refusal.standard == Some(StandardError::SessionNotFound)
            && Box::pin(session::restore(self.gateway, &review.traced)).await
        {
            concluded = self.conclude(Arc::clone(review)).await;
        }
        if concluded.is_ok() {
            session::note_use(self.gateway, &review.traced.case);
        }
        if matches!(concluded, Err(Stop::Held(_))) {
            canary::note_hold(self.gateway, &review.traced);
        }
        concluded.map(|(admitted, receipt)| (admitted, receipt, posting))
    }

    /// Makes the final decision and commits its changes in one transaction, after any state
    /// migrations.
    async fn conclude(&self, review: Arc<Review>) -> Result<(Box<Admitted>, Receipt), Stop> {
        let mut is_migrated = false;
        let concluded = loop {
            let review = Arc::clone(&review);
            let concluding = self.gateway.store.transact(move |state, now| {
                let migrations =
                    if is_migrated { Vec::new() } else { review.migrations(state, now) };
                if !migrations.is_empty() {
                    return Step::new(None, migrations);
                }
                let (answer, changes) = review.conclude(state, now);
                let undo = match &answer {
                    Verdict::Admitted(admitted) if state.is_excerpt() => {
                        admitted.settle(&Ending::NOT_DISPATCHED)
                    }
                    _ => Vec::new(),
                };
                Step { answer: Some(answer), changes, undo }
            });
            match concluding.await.map_err(Refusal::from)? {
                (Some(verdict), receipt) => break (verdict, receipt),
                (None, _) => is_migrated = true,
            }
        };
        match concluded {
            (Verdict::Admitted(admitted), receipt) => Ok((admitted, receipt)),
            (Verdict::Held(held), receipt) => Err(receipt
                .kept()
                .await
                .map_or_else(|outage| Stop::Refused(outage.into()), |()| Stop::Held(held))),
            (Verdict::Refused(refusal), _) => Err(refusal.into()),
        }
    }

    fn passage(&mut self, review: &Review, admitted: &Admitted) -> Passage {
        admitted.describe(&mut self.record, &self.config);
        let Review { traced: Traced { case, chain, .. }, capability, .. } = review;
        let delegates = capability.as_ref().is_some_and(|c| c.effect == Effect::Delegate);
        let is_told_on =
            !admitted.duties.breakers.is_empty() || self.gateway.keeps_trails(&self.config);
        Passage {
            gateway: Arc::clone(self.gateway),
            config: Arc::clone(&self.config),
            id: self.id,
            started: self.started,
            caller: case.caller.agent.clone(),
            callers_user: case.caller.user.subject.clone(),
            chain: chain.clone(),
            endpoint: Arc::clone(&case.endpoint),
            capability: capability.clone(),
            args: review.screens_replies().then(|| case.call.args.clone()),
            record: is_told_on.then(|| Box::new(self.record.brief(&self.config))),
            may_write: review.may_write(),
            delegated_by: if delegates { review.clauses.clone() } else { Vec::new() },
            is_work: case.call.ask != Ask::Discover,
            form: self.form.clone(),
            span: self.span().map(Box::new),
            posting: None,
            invokes: !self.record.housekeeping,
            progress: Default::default(),
        }
    }

    /// Records the call and forwards it. Nothing is sent until its record, and what it used up,
    /// would survive a crash.
    async fn dispatch(&mut self, cleared: Cleared) -> Response<Body> {
        let Cleared { mut flight, receipt, errand: (outbound, exchange) } = cleared;
        let approval =
            self.record.approval.as_deref().and_then(|id| HeaderValue::try_from(id).ok());
        let may_write = flight.passage.may_write;
        let record = std::mem::take(&mut self.record);
        let is_routine =
            !flight.passage.is_work && record.args.is_empty() && record.answers.is_empty();
        let record = if is_routine {
            self.gateway.count_if_a_strangers(&self.config, record)
        } else {
            Some(record)
        };
        flight.has_record = record.is_some();
        // The journal is being synced meanwhile.
        let mut recorded = Ok(());
        if let Some(record) = record {
            let line = self.gateway.queue_record(&self.config, record);
            line.gather().await;
            recorded = match self.gateway.write_line(&line, self.id) {
                Ok(line) if may_write => Box::pin(self.gateway.log.make_durable(line))
                    .await
                    .inspect_err(|_| self.gateway.note_unrecorded()),
                other => other.map(drop),
            };
        }
        let kept = receipt.kept().await.map_err(Refusal::from);
        let mut response = match recorded.map_err(|error| Refusal::unrecorded(&error)).and(kept) {
            Ok(()) => {
                let added = self.started.elapsed().saturating_sub(self.waited);
                self.gateway.metrics.added_latency.observe(added.as_secs_f64());
                let public_base = || address::public_base(&self.config, self.head);
                forward(flight, outbound, &self.head.headers, &public_base, exchange).await
            }
            Err(refusal) => flight.fail(Outcome::NotDispatched, refusal).await,
        };
        if let Some(id) = approval {
            response.headers_mut().insert(REACH_APPROVAL, id);
        }
        response
    }

    /// Records a refusal. The call is refused even if the record cannot be written.
    fn refuse(&mut self, refusal: Refusal) -> Refusal {
        let record = self.stopped(Decision::Deny, &refusal);
        let _ = self.gateway.record_or_count(&self.config, record);
        refusal
    }

    fn span(&self) -> Option<Span> {
        Span::of(self.gateway, &self.config, &self.head.headers, &self.record, self.started)
    }

    /// Completes the record of a call that is denied or held, and ends its span.
    fn stopped(&mut self, decision: Decision, refusal: &Refusal) -> Record {
        // These fields are still empty if the call was not traced.
        let Record { agent, chain, caller, .. } = &mut self.record;
        agent.get_or_insert_with(|| self.config.scrubber.name(&split_path(self.head).0));
        if chain.is_empty() {
            chain.extend(caller.clone());
        }
        self.record.decide(decision, Some(refusal), &self.config);
        if let Some(span) = self.span() {
            self.gateway.end_span(&span, Outcome::NotDispatched, Some(refusal.code));
        }
        let duration_ms = u64::try_from(self.started.elapsed().as_millis()).ok();
        Record { outcome: Outcome::NotDispatched, duration_ms, ..std::mem::take(&mut self.record) }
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
