//! `/api/approvals`: lists held calls, and approves or denies them.

use std::sync::Arc;

use reachgate_core::id::{ApprovalId, Name};
use reachgate_core::policy::ApprovalError;
use reachgate_core::record::Record;
use reachgate_core::state::{Approval, ApprovalRequest, Change, Key, Namespace, Status};
use reachgate_core::text::quoted;
use serde_json::{Value, json};

use super::{AdminRequest, ReasonBody};
use crate::engine::ActionError;

const MAX_LISTED: usize = 5000;
/// A request can be large, and calls wait while the store is being read.
const READ_BATCH_SIZE: usize = 50;

impl AdminRequest {
    pub(super) async fn list_approvals(&self, query: Option<&str>) -> Result<Value, ActionError> {
        let (include_decided, mut found) = (query == Some("all"), Vec::new());
        for keys in
            self.engine().store.keys(Namespace::Request, MAX_LISTED).await?.chunks(READ_BATCH_SIZE)
        {
            let requests = self.load_approvals(keys).await?.into_iter();
            found.extend(
                requests.filter(|(_, approval)| {
                    include_decided || approval.status() == Status::Pending
                }),
            );
        }
        found.sort_by(|(one, _), (other, _)| one.record.time.cmp(&other.record.time));
        if query == Some("brief") {
            let ids = found.iter().map(|(_, approval)| json!({"id": approval.id.to_string()}));
            return Ok(json!({"approvals": ids.collect::<Vec<_>>()}));
        }
        Ok(json!({"approvals": self.describe_approvals(&found).await?}))
    }

    pub(super) async fn show_approval(&self, id: &str) -> Result<Value, ActionError> {
        Ok(self
            .describe_approvals(&[self.load_approval(id).await?])
            .await?
            .pop()
            .unwrap_or_default())
    }

    pub(super) async fn decide_approval(
        &self,
        id: &str,
        approves: bool,
        body: ReasonBody,
    ) -> Result<Value, ActionError> {
        let (request, approval) = self.load_approval(id).await?;
        let held = &request.record;
        let record = Record {
            task: held.task.clone(),
            parent: Some(held.call.clone()),
            approval: held.approval.clone(),
            ..self.action_record(if approves { "approve" } else { "deny" }, body.reason.as_deref())
        };
        let (id, deployment, operator) =
            (approval.id, Arc::clone(&self.deployment), self.operator.clone());
        let decided = self.engine().run_action(record, move |state, now| {
            let (request, approval) = state
                .approval_request(id.request_key(), now)
                .ok_or_else(|| not_found(&id.to_string()))?;
            let decided = deployment
                .policy
                .answer_approval(approval, &operator, approves)
                .map_err(|error| match error {
                    ApprovalError::NotAnApprover => ActionError::Forbidden(format!(
                        "`{operator}` is not one of the `approvers` for {id}"
                    )),
                    ApprovalError::AlreadyDecided(status) => {
                        let verb = if status == Status::Denied { "denied" } else { "approved" };
                        ActionError::Conflict(format!("{id} has been {verb} already"))
                    }
                })?;
            let mut changes =
                vec![Change::set(request.approval, &Name::default(), decided.clone())];
            if !approves {
                // A denied request stops counting against any quota, so denying a flood frees space.
                changes.push(Change::remove(id.request_key()));
                changes.push(Change::set(id.request_key(), &Name::default(), request.clone()));
            }
            Ok((decided, changes))
        });
        Ok(self.approval_summary(&request, &decided.await?))
    }

    async fn load_approval(&self, id: &str) -> Result<(ApprovalRequest, Approval), ActionError> {
        let key = ApprovalId::parse(id.trim()).map(ApprovalId::request_key);
        self.load_approvals(key.as_slice()).await?.pop().ok_or_else(|| not_found(id))
    }

    async fn load_approvals(
        &self,
        keys: &[Key],
    ) -> Result<Vec<(ApprovalRequest, Approval)>, ActionError> {
        let found = self.engine().store.read(|state, now| {
            let found = keys.iter().filter_map(|key| state.approval_request(*key, now));
            found.map(|(request, approval)| (request.clone(), approval.clone())).collect()
        });
        Ok(found.await?)
    }

    async fn describe_approvals(
        &self,
        requests: &[(ApprovalRequest, Approval)],
    ) -> Result<Vec<Value>, ActionError> {
        let held: Vec<&Record> = requests.iter().map(|(request, _)| &*request.record).collect();
        let tasks = self.task_histories(&held).await?;
        let described = requests.iter().zip(tasks).map(|((request, approval), calls)| {
            let mut summary = self.approval_summary(request, approval);
            if let Some(members) = summary.as_object_mut() {
                members.insert("task_so_far".to_owned(), json!(calls));
            }
            summary
        });
        Ok(described.collect())
    }

    fn approval_summary(&self, request: &ApprovalRequest, approval: &Approval) -> Value {
        let Record {
            time,
            task,
            call,
            chain,
            caller,
            subject,
            capability,
            method,
            args,
            answers,
            reason,
            rule,
            cause,
            scores,
            ..
        } = &*request.record;
        let rules = approval.votes.iter().map(|vote| {
            json!({"rule": vote.rule, "approvers": self.deployment.policy.approvers_of(&vote.rule), "approved_by": vote.by})
        });
        json!({
            "id": approval.id.to_string(), "status": approval.status(), "denied_by": approval.denied_by,
            "time": time, "expires": approval.expires.rfc3339(), "task": task, "call": call,
            "chain": chain, "caller": caller, "subject": subject,
            "capability": capability, "method": method, "upstream": request.upstream,
            "args": args, "answers": (!answers.is_empty()).then_some(answers),
            "args_cut": request.is_cut, "reason": reason,
            "rule": rule, "cause": cause, "scores": scores, "rules": rules.collect::<Vec<_>>(),
        })
    }
}

fn not_found(id: &str) -> ActionError {
    ActionError::NotFound(format!(
        "there is no approval {}: it may have expired, or been used",
        quoted(id)
    ))
}
