//! Finds requests for approval, and takes the answers of operators and origins.

use std::sync::Arc;

use reachgate_core::id::{ApprovalId, Name};
use reachgate_core::policy::ApprovalError;
use reachgate_core::record::Record;
use reachgate_core::state::{Approval, ApprovalRequest, Change, Key, Status};
use reachgate_core::text::quoted;

use super::{ActionError, Engine};
use crate::settings::Deployment;

impl Engine {
    pub(crate) async fn load_approval(
        &self,
        id: &str,
    ) -> Result<(ApprovalRequest, Approval), ActionError> {
        let key = ApprovalId::parse(id.trim()).map(ApprovalId::request_key);
        self.load_approvals(key.as_slice()).await?.pop().ok_or_else(|| no_such_approval(id))
    }

    /// The requests under these keys that have neither expired nor been used.
    pub(crate) async fn load_approvals(
        &self,
        keys: &[Key],
    ) -> Result<Vec<(ApprovalRequest, Approval)>, ActionError> {
        let found = self.store.read(|state, now| {
            let found = keys.iter().filter_map(|key| state.approval_request(*key, now));
            found.map(|(request, approval)| (request.clone(), approval.clone())).collect()
        });
        Ok(found.await?)
    }

    /// Approves or denies a request, and returns the approval as it then stands. `action` is the audit
    /// record of the answer, and its `operator` is who gives it. It has a `caller` if that is the origin.
    pub(crate) async fn answer_approval(
        &self,
        deployment: &Arc<Deployment>,
        (request, approval): &(ApprovalRequest, Approval),
        approves: bool,
        action: Record,
    ) -> Result<Approval, ActionError> {
        let held = &request.record;
        let approver = Name::from(action.operator.as_deref().unwrap_or(""));
        let is_origin = action.caller.is_some();
        let record = Record {
            task: held.task.clone(),
            parent: Some(held.call.clone()),
            approval: held.approval.clone(),
            about: Some(format!("{} → {}", held.chain.join(" → "), held.target())),
            ..action
        };
        let (id, deployment) = (approval.id, Arc::clone(deployment));
        let answer = self.run_action(record, move |state, now| {
            let found = state.approval_request(id.request_key(), now);
            let (request, approval) = found.ok_or_else(|| no_such_approval(&id.to_string()))?;
            let decided =
                deployment.policy.answer_approval(approval, &approver, is_origin, approves);
            let decided = decided.map_err(|error| match error {
                ApprovalError::NotAnApprover => ActionError::Forbidden(format!(
                    "`{approver}` is not one of the `approvers` for {id}"
                )),
                ApprovalError::AlreadyDecided(_) if approval.status() == Status::Pending => {
                    let awaited = deployment.policy.awaited_approvers(approval).join(", and ");
                    ActionError::Conflict(format!(
                        "{id} needs nothing more from you, and still waits for {awaited}"
                    ))
                }
                ApprovalError::AlreadyDecided(status) => {
                    let verb = if status == Status::Denied { "denied" } else { "approved" };
                    ActionError::Conflict(format!("the request {id} has been {verb} already"))
                }
            })?;
            let mut changes =
                vec![Change::set(request.approval, &Name::default(), decided.clone())];
            match decided.status() {
                Status::Approved => changes.extend(request.vouch.clone()),
                Status::Pending => {}
                Status::Denied => {
                    changes.extend(request.vouch.as_ref().and_then(Change::remove_added_values));
                    // A denied request stops counting against any quota, so denying a flood frees space.
                    changes.push(Change::remove(id.request_key()));
                    changes.push(Change::set(id.request_key(), &Name::default(), request.clone()));
                }
            }
            Ok((decided, changes))
        });
        answer.await
    }
}

pub(crate) fn no_such_approval(id: &str) -> ActionError {
    ActionError::NotFound(format!(
        "there is no approval {}: it may have expired, or been used",
        quoted(id)
    ))
}
