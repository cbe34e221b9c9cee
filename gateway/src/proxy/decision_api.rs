//! `/.reach/v1/calls`: the front end for agents and functions that run in their caller's process.
//!
//! The host asks before it runs a call, and says afterwards how it ended. Nothing is forwarded.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode, request};
use reachgate_core::call::Caller;
use reachgate_core::catalog::{Effect, Endpoint, is_agent_name};
use reachgate_core::id::{CallId, Name};
use reachgate_core::protocol::CallStatus;
use reachgate_core::protocol::hosted::{Beginning, Ending};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::Refusal;
use reachgate_core::text::quoted;
use serde_json::{Map, Value, json};

use super::{RequestHandler, json_response};
use crate::body::Body;
use crate::engine::{EndedBy, InFlightCall, Resumed, Submission};

pub(super) const PATH: &str = "/.reach/v1/calls";
/// How long a host has to end a function's call. An agent has as long as its chain lasts.
const FUNCTION_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_NAME_LEN: usize = 100;

/// Whether the request ends a call, so that its body counts as a reply.
pub(super) fn carries_a_result(head: &request::Parts) -> bool {
    head.uri.path().strip_prefix(PATH).is_some_and(|rest| rest.len() > 1)
}

impl RequestHandler<'_> {
    /// Serves a request whose path is `PATH` followed by `rest`.
    pub(super) async fn serve_decision_api(
        &mut self,
        rest: &str,
        body: Body,
    ) -> Result<Response<Body>, Refusal> {
        let record = &mut self.pending.record;
        (record.method, record.housekeeping) = (Some("calls".to_owned()), true);
        let (caller, body) = self.receive(body).await?;
        let answer = match (&self.head.method, rest) {
            (&Method::POST, "" | "/") => self.begin_call(caller, &body?).await?,
            (&Method::POST, rest) if let Some(id) = rest.strip_prefix('/') => {
                self.end_call(&caller.agent, id, &body?).await?
            }
            _ => {
                return Err(Refusal::not_allowed("the gateway has no such route")
                    .with_status(StatusCode::NOT_FOUND));
            }
        };
        Ok(json_response(&answer.into()))
    }

    async fn begin_call(
        &mut self,
        mut caller: Caller,
        body: &Bytes,
    ) -> Result<Map<String, Value>, Refusal> {
        let (engine, arrived) = (&self.gateway.engine, self.pending.started);
        let mut call = loop {
            let beginning = Beginning::parse(body, self.pending.deployment.limits())?;
            self.pending.record.housekeeping = false;
            let endpoint = self.find_hosted_agent(&beginning, &caller.agent)?;
            self.keep_schema(&beginning, &caller.agent);
            let call = beginning.into_call(&endpoint);
            let submission =
                Submission { caller, endpoint, chain_headers: self.chain_headers()?, call };
            match engine.admit(&mut self.pending, submission).await {
                Ok(call) => break call,
                Err(stop) => caller = self.start_over_if_answered(stop, arrived).await?,
            }
        };
        let added = self.pending.started.elapsed().saturating_sub(self.body_wait);
        self.gateway.metrics.added_latency.observe(added.as_secs_f64());

        let context = Arc::clone(&call.context);
        let mut answer = Map::from_iter([
            ("call".to_owned(), context.id.text().into()),
            ("task".to_owned(), json!(context.chain.task)),
            ("chain".to_owned(), call.admitted.token().into()),
        ]);
        if let Some(stub) = self.gateway.upstream.stub_for_hosted(&context) {
            call.is_stubbed = true;
            let replaced = self.settle(&mut call, CallStatus::succeeded("ok"), &stub).await?;
            answer.insert("stub".to_owned(), replaced.unwrap_or(stub));
        }
        let delegates = context.capability.as_ref().is_some_and(|it| it.effect == Effect::Delegate);
        let default = if delegates {
            context.deployment.policy.longest_chain_ttl()
        } else {
            FUNCTION_TIMEOUT
        };
        let timeout = context.deployment.settings.hosted_timeouts.get(&context.endpoint.agent);
        call.hand_to_host(timeout.copied().unwrap_or(default)).await?;
        Ok(answer)
    }

    /// The agent that the request names. In observe mode, it need not be in the file.
    fn find_hosted_agent(
        &mut self,
        Beginning { agent, name, .. }: &Beginning,
        host: &Name,
    ) -> Result<Arc<Endpoint>, Refusal> {
        let deployment = &self.pending.deployment;
        let (record, scrubber) = (&mut self.pending.record, deployment.scrubber());
        let cause = match deployment.policy.agent(agent).map(|known| known.endpoint.as_ref()) {
            Some(Some(endpoint)) if endpoint.host.is_some() => return Ok(Arc::clone(endpoint)),
            Some(_) => {
                format!("`{agent}` has no `runs_in`, so it is not an agent in the caller's process")
            }
            None if !is_agent_name(agent) || agent.len() > MAX_NAME_LEN => {
                format!(
                    "{} cannot be the name of an agent: use only letters, digits, `-`, `_` and `.`",
                    quoted(agent)
                )
            }
            None if deployment.policy.is_observing() => {
                return Ok(Arc::new(Endpoint::undeclared(agent, host)));
            }
            None => format!("there is no agent `{agent}` with `runs_in: {host}`"),
        };
        (record.agent, record.method) =
            (Some(scrubber.scrub_name(agent)), Some(scrubber.scrub_name(name)));
        Err(Refusal::not_allowed(cause))
    }

    /// Saves a function's schema for `learn`.
    fn keep_schema(&self, Beginning { agent, name, schema, .. }: &Beginning, host: &Name) {
        let deployment = &self.pending.deployment;
        if let Some(schema) = schema.as_ref().filter(|_| deployment.policy.is_observing()) {
            let tool = json!({"name": format!("{agent}/{name}"), "inputSchema": schema});
            self.gateway.engine.record_tools(deployment, host, &[tool]);
        }
    }

    async fn end_call(
        &mut self,
        host: &Name,
        id: &str,
        body: &Bytes,
    ) -> Result<Map<String, Value>, Refusal> {
        let Ending { status, result } = Ending::parse(body, self.pending.deployment.limits())?;
        let not_found = || {
            let cause = format!(
                "`{host}` has no running call {}: it has been ended already, or has timed out",
                quoted(id)
            );
            Refusal::not_allowed(cause).with_status(StatusCode::NOT_FOUND)
        };
        let id = CallId::parse(id).ok_or_else(not_found)?;
        let replaced = match self.gateway.engine.resume_hosted(id, host).await? {
            Resumed::NotFound => return Err(not_found()),
            Resumed::Stubbed => {
                self.pending.belongs_to(id, None);
                None
            }
            Resumed::Running(mut call) => {
                self.pending.belongs_to(id, Some(call.context.chain.task.clone()));
                self.settle(&mut call, status, &result).await?
            }
        };
        Ok(replaced.map(|result| ("result".to_owned(), result)).into_iter().collect())
    }

    /// Checks the result and settles the call. Returns the result that replaces it, if any.
    async fn settle(
        &self,
        call: &mut InFlightCall,
        status: CallStatus,
        result: &Value,
    ) -> Result<Option<Value>, Refusal> {
        let has_succeeded = status.outcome == Outcome::Succeeded;
        let replaced = has_succeeded
            .then(|| self.gateway.upstream.replace_hosted_result(&call.context, result))
            .flatten();
        let result = replaced.as_ref().unwrap_or(result);
        if has_succeeded
            && call.reads_results()
            && let Err(refusal) =
                call.check_result(Ending::structure_of(result, call.context.deployment.limits()))
        {
            return Err(call.abort(Outcome::Failed, refusal).await);
        }
        call.trace_result(result, has_succeeded);
        call.settle(status, EndedBy::Upstream);
        call.flush().await;
        Ok(replaced)
    }
}
