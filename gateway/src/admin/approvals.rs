//! `/api/approvals`: lists held calls, and approves or denies them.

use reachgate_core::record::Record;
use reachgate_core::state::{Approval, ApprovalRequest, Namespace, Status};
use serde_json::{Value, json};

use super::{AdminRequest, ReasonBody};
use crate::admin::tasks::account_of;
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
            let requests = self.engine().load_approvals(keys).await?.into_iter();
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
            .describe_approvals(&[self.engine().load_approval(id).await?])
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
        let found = self.engine().load_approval(id).await?;
        let record =
            self.action_record(if approves { "approve" } else { "deny" }, body.reason.as_deref());
        let decided =
            self.engine().answer_approval(&self.deployment, &found, approves, record).await?;
        Ok(self.approval_summary(&found.0, &decided, &[]))
    }

    async fn describe_approvals(
        &self,
        requests: &[(ApprovalRequest, Approval)],
    ) -> Result<Vec<Value>, ActionError> {
        let held: Vec<&Record> = requests.iter().map(|(request, _)| &*request.record).collect();
        let tasks = self.task_histories(&held).await?;
        let described = requests.iter().zip(tasks).map(|((request, approval), calls)| {
            let mut summary = self.approval_summary(request, approval, &calls);
            if let Some(members) = summary.as_object_mut() {
                members.insert("task_so_far".to_owned(), json!(calls));
            }
            summary
        });
        Ok(described.collect())
    }

    /// `calls` are the other calls of the request's task.
    fn approval_summary(
        &self,
        request: &ApprovalRequest,
        approval: &Approval,
        calls: &[Record],
    ) -> Value {
        let policy = &self.deployment.policy;
        let may_answer =
            |approves| policy.answer_approval(approval, &self.operator, false, approves).is_ok();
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
            json!({"rule": vote.rule, "approvers": policy.approvers_of(&vote.rule), "approved_by": vote.by})
        });
        json!({
            "id": approval.id.to_string(), "status": approval.status(), "denied_by": approval.denied_by,
            "time": time, "expires": approval.expires.rfc3339(), "task": task, "call": call,
            "chain": chain, "caller": caller, "subject": subject,
            "capability": capability, "method": method, "upstream": request.upstream,
            "args": args, "answers": (!answers.is_empty()).then_some(answers),
            "args_cut": request.is_cut, "cut_values": request.cut_values,
            "later_tasks": request.later_tasks,
            "sources": request.record.sources,
            "where_from": request.describe_sources(), "reason": reason,
            "rule": rule, "cause": cause, "scores": scores, "rules": rules.collect::<Vec<_>>(),
            "awaited": policy.awaited_approvers(approval),
            "may_approve": may_answer(true),
            "may_deny": may_answer(false),
            "account": account_of(&self.deployment, &request.record, calls.iter()),
        })
    }
}
