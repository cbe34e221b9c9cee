//! Who may answer a request for approval.

use super::Policy;
use crate::id::Name;
use crate::rules::{ORIGIN_APPROVER, Rule};
use crate::state::{Approval, Status, Vote};

/// Why an operator's decision on an approval was rejected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApprovalError {
    NotAnApprover,
    AlreadyDecided(Status),
}

impl Policy {
    /// The operators who may approve for `rule`. The list is empty if any operator may.
    pub fn approvers_of(&self, rule: &str) -> &[Name] {
        let settings = self.rule(rule).and_then(Rule::approval_settings);
        settings.map_or(&[], |settings| &settings.approvers)
    }

    /// Whether the origin of a call that `rule` holds may answer for it.
    pub fn origin_may_approve(&self, rule: &str) -> bool {
        self.approvers_of(rule).iter().any(|approver| &**approver == ORIGIN_APPROVER)
    }

    /// Who still has to approve, as a phrase for each rule that waits.
    pub fn awaited_approvers(&self, approval: &Approval) -> Vec<String> {
        let open =
            approval.votes.iter().filter(|vote| vote.by.is_none() && approval.denied_by.is_none());
        let describe = |vote: &Vote| {
            let names = self.approvers_of(&vote.rule).iter();
            let names: Vec<&str> = names
                .map(|it| if &**it == ORIGIN_APPROVER { "the end user" } else { it })
                .collect();
            let who = if names.is_empty() { "any operator".to_owned() } else { names.join(" or ") };
            format!("{who} (rule {})", vote.rule)
        };
        open.map(describe).collect()
    }

    /// The approval after `operator` has said yes or no, or why they may not. With `is_origin`, the
    /// answer comes from the origin of the held call.
    pub fn answer_approval(
        &self,
        approval: &Approval,
        operator: &Name,
        is_origin: bool,
        approves: bool,
    ) -> Result<Approval, ApprovalError> {
        let may_decide = |vote: &Vote| {
            let approvers = self.approvers_of(&vote.rule);
            if is_origin {
                return self.origin_may_approve(&vote.rule);
            }
            approvers.is_empty() || (approvers.contains(operator) && &**operator != ORIGIN_APPROVER)
        };
        if !approval.votes.iter().any(may_decide) {
            return Err(ApprovalError::NotAnApprover);
        }
        let mut decided = approval.clone();
        let mut open = decided
            .votes
            .iter_mut()
            .filter(|vote| vote.by.is_none() && may_decide(vote))
            .peekable();
        match approval.status() {
            Status::Denied => return Err(ApprovalError::AlreadyDecided(Status::Denied)),
            // An approval that has not been used can be taken back.
            _ if !approves => decided.denied_by = Some(operator.clone()),
            _ if open.peek().is_none() => {
                return Err(ApprovalError::AlreadyDecided(Status::Approved));
            }
            _ => open.for_each(|vote| vote.by = Some(operator.clone())),
        }
        Ok(decided)
    }
}
