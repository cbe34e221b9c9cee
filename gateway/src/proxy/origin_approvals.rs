//! `/.reach/v1/approvals`: lets an origin list and answer the holds of its own end user.

use bytes::Bytes;
use http::{Response, StatusCode};
use reachgate_core::call::Caller;
use reachgate_core::id::Name;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::rules::ORIGIN_APPROVER;
use reachgate_core::state::{Approval, ApprovalRequest, Pool, Status};
use serde_json::{Value, json};

use super::{RequestHandler, json_response};
use crate::body::Body;
use crate::engine::{ActionError, no_such_approval};

pub(super) const PATH: &str = "/.reach/v1/approvals";

type Found = (ApprovalRequest, Approval);

impl RequestHandler<'_> {
    /// Serves a request whose path is `PATH` followed by `rest`.
    pub(super) async fn serve_approvals(
        &mut self,
        rest: &str,
        body: Body,
    ) -> Result<Response<Body>, Refusal> {
        let record = &mut self.pending.record;
        (record.method, record.housekeeping) = (Some("approvals".to_owned()), true);
        let (caller, body) = self.receive(body).await?;
        let requester = self.check_origin(&caller)?;
        let segments: Vec<&str> = rest.split('/').filter(|segment| !segment.is_empty()).collect();
        let answer = match (self.head.method.as_str(), segments.as_slice()) {
            ("GET", []) => json!({"approvals": self.list(&requester).await?}),
            ("GET", [id]) => self.describe(&self.find(id, &requester).await?),
            ("POST", [id, action @ ("approve" | "deny")]) => {
                let mut found = self.find(id, &requester).await?;
                found.1 = self.answer(&found, action, &caller, &body?).await?;
                self.describe(&found)
            }
            _ => {
                return Err(
                    ActionError::NotFound("the gateway has no such route".to_owned()).into()
                );
            }
        };
        let record = &mut self.pending.record;
        (record.decision, record.outcome) = (Decision::Allow, Outcome::Succeeded);
        self.gateway
            .engine
            .record_request(&mut self.pending)
            .map_err(|it| Refusal::audit_failed(&it))?;
        Ok(json_response(&answer))
    }

    /// Checks that the caller speaks for an end user, and returns the name under which that user's
    /// requests for approval are kept.
    fn check_origin(&mut self, Caller { agent, user, .. }: &Caller) -> Result<Name, Refusal> {
        let (deployment, record) = (&self.pending.deployment, &mut self.pending.record);
        record.chain = vec![agent.to_string()];
        record.subject = user.subject.as_deref().map(|it| deployment.scrubber().scrub_name(it));
        let cause = if !deployment.policy.is_origin(agent) {
            format!("`{agent}` does not start tasks, and only a task's origin may answer its holds")
        } else if !self.chain_headers()?.tokens.is_empty() {
            "a request with a chain token comes from an agent that is serving a call, and only a task's \
             origin may answer its holds".to_owned()
        } else if deployment.policy.is_anonymous(agent) && user.subject.is_none() {
            format!("`{agent}` has no credential, so any agent could answer in its name")
        } else {
            return Ok(Approval::requester(agent, user, &self.gateway.engine.keys));
        };
        Err(Refusal::not_allowed(cause))
    }

    /// The requests that wait for the origin's answer, oldest first.
    async fn list(&self, requester: &Name) -> Result<Vec<Value>, Refusal> {
        let mut task = self.chain_headers()?.task;
        for (name, value) in
            url::form_urlencoded::parse(self.head.uri.query().unwrap_or("").as_bytes())
        {
            if name != "task" {
                return Err(Refusal::bad_request("the only query parameter here is `task`"));
            }
            task = Some(value.into_owned());
        }
        let engine = &self.gateway.engine;
        let keys = engine.store.keys_of((Pool::ApprovalsPerUser, requester.clone())).await?;
        let request_keys = engine.store.read(|state, now| {
            let approvals = keys.iter().filter_map(|key| state.get::<Approval>(*key, now));
            let waiting = approvals.filter(|approval| approval.status() == Status::Pending);
            waiting.map(|approval| approval.id.request_key()).collect::<Vec<_>>()
        });
        let mut found = engine.load_approvals(&request_keys.await?).await?;
        found.retain(|it| {
            self.is_for(it, requester) && task.as_ref().is_none_or(|task| it.0.is_held_in(task))
        });
        found.sort_by(|(one, _), (other, _)| one.record.time.cmp(&other.record.time));
        Ok(found.iter().map(|it| self.describe(it)).collect())
    }

    /// Someone else's request gets the same answer as one that does not exist.
    async fn find(&self, id: &str, requester: &Name) -> Result<Found, ActionError> {
        let found = self.gateway.engine.load_approval(id).await?;
        if self.is_for(&found, requester) { Ok(found) } else { Err(no_such_approval(id)) }
    }

    fn is_for(&self, (request, approval): &Found, requester: &Name) -> bool {
        let policy = &self.pending.deployment.policy;
        request.requester == *requester
            && approval.votes.iter().any(|vote| policy.origin_may_approve(&vote.rule))
    }

    async fn answer(
        &self,
        found: &Found,
        action: &str,
        caller: &Caller,
        body: &Bytes,
    ) -> Result<Approval, Refusal> {
        let members =
            reachgate_core::json::parse_object(if body.is_empty() { b"{}" } else { body }, 2);
        let members = members.map_err(Refusal::bad_request)?;
        if members
            .iter()
            .any(|(key, value)| key != "reason" || !(value.is_string() || value.is_null()))
        {
            return Err(Refusal::bad_request("the body may only have a `reason`, which is text"));
        }
        let (engine, deployment) = (&self.gateway.engine, &self.pending.deployment);
        let reason = members.get("reason").and_then(Value::as_str);
        let record = Record {
            caller: Some(caller.agent.to_string()),
            subject: self.pending.record.subject.clone(),
            ..engine.action_record(deployment, ORIGIN_APPROVER, action, reason)
        };
        // The answer runs in its own task, so that a disconnect cannot leave it unrecorded.
        let (engine, deployment, found, approves) =
            (engine.clone(), deployment.clone(), found.clone(), action == "approve");
        let answering = tokio::spawn(async move {
            engine.answer_approval(&deployment, &found, approves, record).await
        });
        let stopping = |_| Refusal::new(Code::Unavailable, "the gateway is stopping");
        Ok(answering.await.map_err(stopping)??)
    }

    /// What the end user is shown. It leaves out the operators' names and the upstream's address.
    fn describe(&self, (request, approval): &Found) -> Value {
        let Record {
            time, task, call, chain, capability, args, answers, sources, rule, cause, ..
        } = &*request.record;
        let policy = &self.pending.deployment.policy;
        let mut open = approval.votes.iter().filter(|vote| vote.by.is_none());
        json!({
            "id": approval.id.to_string(),
            "status": approval.status(),
            "needs_operator": open.any(|vote| !policy.origin_may_approve(&vote.rule)),
            "time": time,
            "expires": approval.expires.rfc3339(),
            "task": task,
            "call": call,
            "chain": chain,
            "capability": capability,
            "args": args,
            "answers": (!answers.is_empty()).then_some(answers),
            "args_cut": request.is_cut,
            "rule": rule,
            "cause": cause,
            "sources": sources,
            "where_from": request.describe_sources(),
        })
    }
}

impl From<ActionError> for Refusal {
    fn from(error: ActionError) -> Self {
        match error {
            ActionError::BadRequest(cause) => Self::bad_request(cause),
            ActionError::Unauthorized(cause) => Self::new(Code::Unauthenticated, cause),
            ActionError::Forbidden(cause) => Self::not_allowed(cause),
            ActionError::NotFound(cause) => {
                Self::not_allowed(cause).with_status(StatusCode::NOT_FOUND)
            }
            ActionError::Conflict(cause) => Self::new(Code::BusinessConflict, cause),
            ActionError::Unavailable(cause) => Self::new(Code::Unavailable, cause),
        }
    }
}
