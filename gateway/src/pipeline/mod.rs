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
use crate::call::Operation;
use crate::chain::headers::{REACH_APPROVAL, REACH_TASK};
use crate::config::{Config, Effect, Name, Protocol};
use crate::decide::{
    Admitted, CallDecision, CallRequest, ChainLookup, Evaluation, Held, ResolvedCall,
};
use crate::forward::{Body, CallContext, InFlightCall, forward, full_body};
use crate::gateway::{Event, Gateway};
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::protocol::{ErrorFormat, Exchange, Outbound};
use crate::refusal::{Code, Refusal, StandardError};
use crate::rollout::CanaryAssignment;
use crate::rules::Completion;
use crate::server::Peer;
use crate::simulate::ObservedCall;
use crate::store::{Receipt, TransactionResult};
use crate::telemetry::Span;

const REACH_CALL: HeaderName = HeaderName::from_static("reach-call");

/// The handling of one request. It sees one configuration from start to end.
struct RequestHandler<'a> {
    gateway: &'a Arc<Gateway>,
    head: &'a request::Parts,
    config: Arc<Config>,
    id: CallId,
    started: Instant,
    /// The time that the caller took to send its body, which does not count as added latency.
    body_wait: Duration,
    /// How to format a refusal, as far as the request has been understood.
    error_format: ErrorFormat,
    /// The audit record, which each step fills in further.
    record: Record,
    task: Option<Name>,
}

/// The request to send, and the exchange that reads its reply.
type UpstreamRequest = (Box<Outbound>, Arc<dyn Exchange>);

/// A call that has been admitted, and not yet recorded.
struct AdmittedCall {
    call: Box<InFlightCall>,
    /// Confirms that what the call has used up, such as budget, is stored.
    receipt: Receipt,
    upstream_request: UpstreamRequest,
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
    let mut handler = RequestHandler::new(&gateway, &head);
    let answered = match handler.resource_metadata() {
        Some(metadata) => metadata.map(|response| response.map(full_body)),
        None => handler.proxy(&peer, body).await,
    };
    let mut response = answered.unwrap_or_else(|refusal| {
        let mut response = handler.error_format.refusal_response(&refusal, handler.id);
        handler.add_to_challenge(&mut response);
        response.map(full_body)
    });
    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::try_from(handler.id.text()) {
        headers.insert(REACH_CALL, id);
    }
    if let Some(Ok(task)) = handler.task.as_deref().map(HeaderValue::from_str) {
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

impl<'a> RequestHandler<'a> {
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
            body_wait: Duration::ZERO,
            error_format: ErrorFormat::PLAIN,
            record,
            task: None,
        }
    }

    /// Receives, decides and forwards the call. A returned refusal is already recorded.
    async fn proxy(&mut self, peer: &Arc<Peer>, body: Body) -> Result<Response<Body>, Refusal> {
        let received = self.receive(peer, body).await;
        let (caller, body) = received.map_err(|refusal| self.refuse(refusal))?;
        let admitted_call = self.admit_with_holds(peer, caller, &body).await?;
        let endpoint = &admitted_call.call.context.endpoint;
        let is_handshake = endpoint.protocol == Protocol::Mcp
            && self.record.method.as_deref().is_some_and(tool_list::ends_handshake);
        let handshake = body.ok().filter(|_| is_handshake).map(|it| (endpoint.agent.clone(), it));
        let response = self.dispatch(admitted_call).await;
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
    async fn admit_with_holds(
        &mut self,
        peer: &Peer,
        mut caller: Caller,
        body: &Result<Bytes, Refusal>,
    ) -> Result<AdmittedCall, Refusal> {
        let arrived = self.started;
        loop {
            caller = match self.admit(caller, body).await {
                Ok(admitted_call) => return Ok(admitted_call),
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
    ) -> Result<AdmittedCall, Stop> {
        let endpoint = self.endpoint()?;
        let declared_paths = self.declared_paths(&endpoint).await;
        let (request, upstream_request) =
            self.build_call_request(caller, endpoint, body, declared_paths)?;
        // Even a request that cannot be read is traced, so that it shows in its task.
        let lineage = self.gateway.store.read(|state, now| request.look_up_chain(state, now)).await;
        let mut resolved = self.resolve(request, lineage.map_err(Refusal::from)?);
        let mut upstream_request = upstream_request?;
        if self.gateway.store.is_shared() {
            let fetching = self.gateway.store.fetch_policies(&resolved.chain, &self.config.version);
            Box::pin(fetching).await.map_err(Refusal::from)?;
        }
        let CallRequest { call, endpoint, .. } = &mut *resolved.request;
        if endpoint.protocol == Protocol::Mcp {
            call.marked_secret =
                self.gateway.tool_schemas.lock().secrets(&endpoint.agent, &call.label);
        }
        let mut evaluation = Arc::new(resolved.evaluate());
        evaluation.describe_call(&mut self.record);
        let decided = self.decide(&mut evaluation).await;
        evaluation.move_arguments_into(&mut self.record);
        let (admitted, receipt, assignment) = decided?;
        let mut context = self.call_context(&evaluation, &admitted);
        if let Some(assignment) = assignment {
            canary::apply_assignment(
                assignment,
                &evaluation.resolved,
                &admitted,
                &mut context,
                &mut upstream_request.0,
            );
        }
        Ok(AdmittedCall { call: InFlightCall::new(context, admitted), receipt, upstream_request })
    }

    fn resolve(&mut self, request: Box<CallRequest>, lineage: ChainLookup) -> ResolvedCall {
        let resolved = request.into_resolved(lineage);
        resolved.describe(&mut self.record);
        self.task = Some(resolved.chain.task.clone());
        resolved
    }

    /// Runs the parts of the decision that need I/O: scorers, the canary choice and the state.
    async fn decide(
        &mut self,
        evaluation: &mut Arc<Evaluation>,
    ) -> Result<(Box<Admitted>, Receipt, Option<Box<CanaryAssignment>>), Stop> {
        let ResolvedCall { parent, request, .. } = &evaluation.resolved;
        let starts_a_chain =
            parent.is_none() && matches!(request.call.operation, Operation::Invoke(_));
        if starts_a_chain && self.gateway.draining.load(Ordering::SeqCst) {
            return Err(Refusal::new(Code::Unavailable, "the gateway is stopping").into());
        }
        // The evaluation is not shared yet, so `get_mut` succeeds.
        if let Some(evaluation) =
            Arc::get_mut(evaluation).filter(|r| r.risk_rules().next().is_some())
        {
            evaluation.scores =
                Box::pin(score::fetch_scores(self.gateway, evaluation, &self.record)).await;
            evaluation.describe_scores(&mut self.record);
        }
        self.gateway.emit(|| Event::Observed(ObservedCall(Arc::clone(evaluation))));
        if let Some(refusal) = evaluation.stateless_denial() {
            return Err(refusal.clone().into());
        }
        let assignment = canary::choose(self.gateway, &evaluation.resolved).await?;
        let mut concluded = self.commit_decision(Arc::clone(evaluation)).await;
        if let Err(Stop::Refused(refusal)) = &concluded
            && refusal.standard == Some(StandardError::SessionNotFound)
            && Box::pin(session::restore(self.gateway, &evaluation.resolved)).await
        {
            concluded = self.commit_decision(Arc::clone(evaluation)).await;
        }
        if concluded.is_ok() {
            session::note_use(self.gateway, &evaluation.resolved.request);
        }
        if matches!(concluded, Err(Stop::Held(_))) {
            canary::note_hold(self.gateway, &evaluation.resolved);
        }
        concluded.map(|(admitted, receipt)| (admitted, receipt, assignment))
    }

    /// Makes the final decision and commits its changes in one transaction, after any state
    /// migrations.
    async fn commit_decision(
        &self,
        evaluation: Arc<Evaluation>,
    ) -> Result<(Box<Admitted>, Receipt), Stop> {
        let mut is_migrated = false;
        let concluded = loop {
            let evaluation = Arc::clone(&evaluation);
            let concluding = self.gateway.store.transact(move |state, now| {
                let migrations =
                    if is_migrated { Vec::new() } else { evaluation.migrations(state, now) };
                if !migrations.is_empty() {
                    return TransactionResult::new(None, migrations);
                }
                let (answer, changes) = evaluation.conclude(state, now);
                let undo = match &answer {
                    CallDecision::Admitted(admitted) if state.is_partial() => {
                        admitted.completion_changes(&Completion::NOT_DISPATCHED)
                    }
                    _ => Vec::new(),
                };
                TransactionResult { answer: Some(answer), changes, undo }
            });
            match concluding.await.map_err(Refusal::from)? {
                (Some(decision), receipt) => break (decision, receipt),
                (None, _) => is_migrated = true,
            }
        };
        match concluded {
            (CallDecision::Admitted(admitted), receipt) => Ok((admitted, receipt)),
            (CallDecision::Held(held), receipt) => Err(receipt
                .wait()
                .await
                .map_or_else(|error| Stop::Refused(error.into()), |()| Stop::Held(held))),
            (CallDecision::Refused(refusal), _) => Err(refusal.into()),
        }
    }

    fn call_context(&mut self, evaluation: &Evaluation, admitted: &Admitted) -> CallContext {
        admitted.describe(&mut self.record, &self.config);
        let Evaluation { resolved: ResolvedCall { request, chain, .. }, capability, .. } =
            evaluation;
        let delegates = capability.as_ref().is_some_and(|c| c.effect == Effect::Delegate);
        let needs_record = !admitted.obligations.breakers.is_empty()
            || self.gateway.keeps_task_history(&self.config);
        CallContext {
            gateway: Arc::clone(self.gateway),
            config: Arc::clone(&self.config),
            id: self.id,
            started: self.started,
            caller: request.caller.agent.clone(),
            caller_subject: request.caller.user.subject.clone(),
            chain: chain.clone(),
            endpoint: Arc::clone(&request.endpoint),
            capability: capability.clone(),
            args: evaluation.checks_replies().then(|| request.call.args.clone()),
            record: needs_record.then(|| Box::new(self.record.to_summary(&self.config))),
            may_write: evaluation.may_write(),
            delegated_by: if delegates { evaluation.clauses.clone() } else { Vec::new() },
            blocks_shutdown: request.call.operation != Operation::Discover,
            error_format: self.error_format.clone(),
            span: self.span().map(Box::new),
            assignment: None,
            uses_capability: !self.record.housekeeping,
            progress: Default::default(),
        }
    }

    /// Records the call and forwards it. Nothing is sent until its record, and what it used up,
    /// would survive a crash.
    async fn dispatch(&mut self, admitted_call: AdmittedCall) -> Response<Body> {
        let AdmittedCall { mut call, receipt, upstream_request: (outbound, exchange) } =
            admitted_call;
        let approval =
            self.record.approval.as_deref().and_then(|id| HeaderValue::try_from(id).ok());
        let may_write = call.context.may_write;
        let record = std::mem::take(&mut self.record);
        let is_routine =
            !call.context.blocks_shutdown && record.args.is_empty() && record.answers.is_empty();
        let record = if is_routine {
            self.gateway.throttle_unauthenticated(&self.config, record)
        } else {
            Some(record)
        };
        call.has_record = record.is_some();
        // The journal is being synced meanwhile.
        let mut recorded = Ok(());
        if let Some(record) = record {
            let line = self.gateway.queue_record(&self.config, record);
            line.yield_for_batch().await;
            recorded = match self.gateway.write_line(&line, self.id) {
                Ok(line) if may_write => Box::pin(self.gateway.log.make_durable(line))
                    .await
                    .inspect_err(|_| self.gateway.note_audit_failure()),
                other => other.map(drop),
            };
        }
        let stored = receipt.wait().await.map_err(Refusal::from);
        let mut response = match recorded.map_err(|error| Refusal::audit_failed(&error)).and(stored)
        {
            Ok(()) => {
                let added = self.started.elapsed().saturating_sub(self.body_wait);
                self.gateway.metrics.added_latency.observe(added.as_secs_f64());
                let public_base = || address::public_base(&self.config, self.head);
                forward(call, outbound, &self.head.headers, &public_base, exchange).await
            }
            Err(refusal) => call.fail(Outcome::NotDispatched, refusal).await,
        };
        if let Some(id) = approval {
            response.headers_mut().insert(REACH_APPROVAL, id);
        }
        response
    }

    /// Records a refusal. The call is refused even if the record cannot be written.
    fn refuse(&mut self, refusal: Refusal) -> Refusal {
        let record = self.finish_stopped_record(Decision::Deny, &refusal);
        let _ = self.gateway.record_or_count(&self.config, record);
        refusal
    }

    fn span(&self) -> Option<Span> {
        Span::start(self.gateway, &self.config, &self.head.headers, &self.record, self.started)
    }

    /// Completes the record of a call that is denied or held, and ends its span.
    fn finish_stopped_record(&mut self, decision: Decision, refusal: &Refusal) -> Record {
        // These fields are still empty if the call was not traced.
        let Record { agent, chain, caller, .. } = &mut self.record;
        agent.get_or_insert_with(|| self.config.scrubber.scrub_name(&split_path(self.head).0));
        if chain.is_empty() {
            chain.extend(caller.clone());
        }
        self.record.set_decision(decision, Some(refusal), &self.config);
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
