//! A call's way: identify, decode, decide, record, forward, settle.

mod address;
mod body;
mod canary;
mod hold;
mod receive;
mod score;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, request};
use percent_encoding::percent_decode_str;

use crate::audit::{Decision, Outcome, Record};
use crate::call::{Ask, Call};
use crate::chain::carrier::{Presented, REACH_APPROVAL, REACH_TASK};
use crate::config::{Config, Effect, Endpoint, Name};
use crate::decide::{Admitted, Case, Held, Review, Traced, Verdict};
use crate::forward::{Body, Flight, Passage, forward, whole};
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::lab::Sighting;
use crate::protocol::{Decoded, Exchange, Form, Outbound};
use crate::refusal::{Code, Refusal};
use crate::rules::Ending;
use crate::server::Peer;
use crate::store::{Receipt, Step};
use crate::telemetry::Span;
use crate::text::quoted;

const REACH_CALL: HeaderName = HeaderName::from_static("reach-call");

/// One request on its way through. It sees one configuration from start to end.
struct Run<'a> {
    gateway: &'a Arc<Gateway>,
    config: Arc<Config>,
    id: CallId,
    headers: &'a HeaderMap,
    started: Instant,
    /// For the caller to send its body, which is no time that the gateway adds.
    waited: Duration,
    /// How to word a refusal, as far as the request has been understood.
    form: Form,
    /// Filled in as each step learns more.
    record: Record,
    task: Option<Name>,
}

/// A call that has been admitted, and not yet recorded.
struct Cleared {
    flight: Box<Flight>,
    /// For what it has used up.
    receipt: Receipt,
    outbound: Outbound,
    exchange: Box<dyn Exchange>,
}

/// Why a call goes no further. Nothing was sent, and nothing is recorded yet.
enum Stop {
    Refused(Refusal),
    Held(Held),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Every request leaves an audit record, and every reply names it.
///
/// This future is copied for each request, so the steps that few calls take are boxed.
pub(crate) async fn handle(
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    request: Request<Body>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let mut run = Run::new(&gateway, &head);
    let cleared = match run.receive(&peer, &head, body).await {
        Ok((caller, body)) => run.clear(&peer, &head, caller, body).await,
        Err(refusal) => Err(run.refuse(refusal)),
    };
    let mut response = match cleared {
        Ok(cleared) => run.dispatch(cleared, &head).await,
        Err(refusal) => run.form.refusal(&refusal, run.id).map(whole),
    };
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(run.id.text()).map(|id| (REACH_CALL, id)));
    headers.extend(run.task.and_then(|task| Some((REACH_TASK, (*task).try_into().ok()?))));
    response
}

impl<'a> Run<'a> {
    fn new(gateway: &'a Arc<Gateway>, head: &'a request::Parts) -> Self {
        let (config, id) = (gateway.config(), gateway.ids.next());
        let record = Record {
            time: Time::now().rfc3339(),
            call: id.text(),
            agent: Some(config.scrubber.name(&split_path(head).0)),
            policy_version: config.version.clone(),
            ..Record::default()
        };
        Self {
            gateway,
            config,
            id,
            headers: &head.headers,
            started: Instant::now(),
            waited: Duration::ZERO,
            form: Form::PLAIN,
            record,
            task: None,
        }
    }

    /// Decides the call. Once an operator has answered a hold, it is decided afresh as a new call,
    /// so that every check runs again. A refusal has been recorded.
    async fn clear(
        &mut self,
        peer: &Peer,
        head: &'a request::Parts,
        mut caller: Caller,
        body: Result<Bytes, Refusal>,
    ) -> Result<Cleared, Refusal> {
        let arrived = self.started;
        loop {
            let held = match self.admit(head, caller, body.clone()).await {
                Ok(cleared) => return Ok(cleared),
                Err(Stop::Refused(refusal)) => return Err(self.refuse(refusal)),
                Err(Stop::Held(held)) => held,
            };
            let refusal = self.hold(&held)?;
            let deadline = (arrived + held.wait).min(self.started + held.expires_in);
            if !Box::pin(hold::is_answered(self.gateway, held.key, deadline)).await {
                return Err(refusal);
            }
            *self = Self {
                form: self.form.clone(),
                task: self.task.take(),
                ..Self::new(self.gateway, head)
            };
            caller = match self.identify(peer, head).await {
                Ok(caller) => caller,
                Err(refusal) => return Err(self.refuse(refusal)),
            };
        }
    }

    async fn admit(
        &mut self,
        head: &request::Parts,
        caller: Caller,
        body: Result<Bytes, Refusal>,
    ) -> Result<Cleared, Stop> {
        let (agent, _) = split_path(head);
        let endpoint = self.config.endpoint(&agent).cloned().ok_or_else(|| {
            Refusal::not_allowed(format!("there is no agent {} to call", quoted(&agent)))
        })?;
        let (call, rest) = match self.decode(&endpoint, head, body).await {
            Ok(Decoded { call, outbound, exchange }) => (call, Ok((outbound, exchange))),
            Err(refusal) => (Call::unreadable(), Err(refusal)),
        };
        // Even a request that cannot be read is traced, so that it shows in its task.
        let traced = self.trace(caller, endpoint, head, call).await?;
        let (mut outbound, exchange) = rest?;
        let review = self.review(traced).await?;
        let posting = match review.traced.case.endpoint.canary {
            Some(_) => Box::pin(canary::choose(self.gateway, &review.traced)).await?,
            None => None,
        };
        let concluded = self.conclude(Arc::clone(&review)).await;
        if matches!(concluded, Err(Stop::Held(_))) {
            canary::note_hold(self.gateway, &review.traced);
        }
        let (admitted, receipt) = concluded?;
        let mut passage = self.passage(&review, &admitted);
        if let Some(posting) = posting {
            canary::post(posting, &review.traced, &admitted, &mut passage, &mut outbound);
        }
        Ok(Cleared { flight: Flight::new(passage, admitted), receipt, outbound, exchange })
    }

    async fn trace(
        &mut self,
        caller: Caller,
        endpoint: Arc<Endpoint>,
        head: &request::Parts,
        call: Call,
    ) -> Result<Traced, Refusal> {
        let mut presented = Presented::read(&head.headers)?;
        // A call that was held goes on in the same task.
        presented.task = presented.task.or(self.task.as_deref().map(str::to_owned));
        let (config, keys) = (Arc::clone(&self.config), Arc::clone(&self.gateway.keys));
        let case = Case { config, keys, id: self.id, caller, endpoint, presented, call };
        let lineage = self.gateway.store.read(|state, now| case.lineage(state, now)).await?;
        let traced = case.traced(lineage);
        traced.describe(&mut self.record);
        self.task = Some(traced.chain.task.clone());
        Ok(traced)
    }

    async fn review(&mut self, traced: Traced) -> Result<Arc<Review>, Refusal> {
        let starts_a_chain =
            traced.parent.is_none() && matches!(traced.case.call.ask, Ask::Invoke(_));
        let mut review = traced.review();
        review.describe(&mut self.record);
        if starts_a_chain && self.gateway.draining.load(Ordering::SeqCst) {
            return Err(Refusal::new(Code::Unavailable, "the gateway is stopping"));
        }
        if review.risks().next().is_some() {
            review.scores = Box::pin(score::all(self.gateway, &review, &self.record)).await;
            review.describe_scores(&mut self.record);
        }
        let review = Arc::new(review);
        self.gateway.announce(|| Event::Sighted(Sighting(Arc::clone(&review))));
        review.foregone().cloned().map_or(Ok(review), Err)
    }

    async fn conclude(&self, review: Arc<Review>) -> Result<(Box<Admitted>, Receipt), Stop> {
        let concluded = self.gateway.store.transact(move |state, now| {
            let (answer, changes) = review.conclude(state, now);
            let undo = match &answer {
                Verdict::Admitted(admitted) if state.is_excerpt() => {
                    admitted.settle(&Ending::NOT_DISPATCHED)
                }
                _ => Vec::new(),
            };
            Step { answer, changes, undo }
        });
        match concluded.await.map_err(Refusal::from)? {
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
        let screens_replies =
            capability.as_ref().is_some_and(|capability| capability.reply_when.is_some());
        let delegates = capability.as_ref().is_some_and(|c| c.effect == Effect::Delegate);
        let is_told_on =
            !admitted.duties.breakers.is_empty() || self.gateway.keeps_trails(&self.config);
        Passage {
            gateway: Arc::clone(self.gateway),
            config: Arc::clone(&self.config),
            id: self.id,
            started: self.started,
            caller: case.caller.agent.clone(),
            chain: chain.clone(),
            endpoint: Arc::clone(&case.endpoint),
            capability: capability.clone(),
            args: screens_replies.then(|| case.call.args.clone()),
            record: is_told_on.then(|| Box::new(self.record.brief(&self.config))),
            may_write: review.may_write(),
            delegated_by: if delegates { review.clauses.clone() } else { Vec::new() },
            is_work: case.call.ask != Ask::Discover,
            form: self.form.clone(),
            span: self.span(),
            posting: None,
            invokes: !self.record.housekeeping,
            connection: Default::default(),
        }
    }

    /// Nothing is sent until its record, and what it used up, would survive a crash.
    async fn dispatch(&mut self, cleared: Cleared, head: &request::Parts) -> Response<Body> {
        let Cleared { flight, receipt, outbound, exchange } = cleared;
        let approval =
            self.record.approval.as_deref().and_then(|id| HeaderValue::try_from(id).ok());
        let may_write = flight.passage.may_write;
        // The journal is being synced meanwhile.
        let line = self.gateway.queue_record(&self.config, std::mem::take(&mut self.record));
        if let Ok(line) = &line {
            line.gather().await;
        }
        let recorded = match self.gateway.write_line(line) {
            Ok(line) if may_write => Box::pin(self.gateway.log.make_durable(line))
                .await
                .inspect_err(|_| self.gateway.note_unrecorded()),
            other => other.map(drop),
        };
        let kept = receipt.kept().await.map_err(Refusal::from);
        let mut response = match recorded.map_err(|error| Refusal::unrecorded(&error)).and(kept) {
            Ok(()) => {
                let added = self.started.elapsed().saturating_sub(self.waited);
                self.gateway.metrics.added_latency.observe(added.as_secs_f64());
                forward(flight, outbound, &head.headers, exchange.into()).await
            }
            Err(refusal) => flight.fail(Outcome::NotDispatched, refusal).await,
        };
        response.headers_mut().extend(approval.map(|id| (REACH_APPROVAL, id)));
        response
    }

    /// Records a hold, and returns what its caller hears. A hold that is not on record is an error.
    fn hold(&mut self, held: &Held) -> Result<Refusal, Refusal> {
        let record = self.stopped(Decision::Hold, &held.refusal);
        if held.is_new {
            self.gateway.tell_of_hold(&record);
        }
        self.gateway.record(&self.config, record).map_err(|error| Refusal::unrecorded(&error))?;
        Ok(held.refusal.clone())
    }

    /// The call is refused whether or not this can be written.
    fn refuse(&mut self, refusal: Refusal) -> Refusal {
        let record = self.stopped(Decision::Deny, &refusal);
        let _ = self.gateway.record(&self.config, record);
        refusal
    }

    fn span(&self) -> Option<Span> {
        Span::of(self.gateway, &self.config, self.headers, &self.record, self.started)
    }

    fn stopped(&mut self, decision: Decision, refusal: &Refusal) -> Record {
        self.record.decide(decision, Some(refusal), &self.config);
        if let Some(span) = self.span() {
            self.gateway.end_span(&span, Outcome::NotDispatched, Some(refusal.code));
        }
        let duration_ms = u64::try_from(self.started.elapsed().as_millis()).ok();
        Record { outcome: Outcome::NotDispatched, duration_ms, ..std::mem::take(&mut self.record) }
    }
}

/// `/{agent}/rest` as the agent's name and `/rest`.
fn split_path(head: &request::Parts) -> (Cow<'_, str>, &str) {
    let path = head.uri.path();
    let path = path.strip_prefix('/').unwrap_or(path);
    let (agent, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    match agent.contains('%') {
        true => (percent_decode_str(agent).decode_utf8_lossy(), rest),
        false => (agent.into(), rest),
    }
}
