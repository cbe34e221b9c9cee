//! Handles calls that a rule lets through only with a person's approval.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Evaluation, Ownership, ResolvedCall};
use crate::call::HandleKind;
use crate::id::{ApprovalId, Name, Time};
use crate::record::{Decision, Outcome, Record};
use crate::refusal::{Code, Refusal};
use crate::rules::Rule;
use crate::state::{Approval, ApprovalRequest, Change, Key, Namespace, Pool, State, Status, Vote};

/// A call that is waiting for approval.
pub struct Held {
    pub refusal: Refusal,
    /// The state key of the approval.
    pub key: Key,
    /// How long to hold the request open.
    pub wait: Duration,
    pub expires_in: Duration,
    /// False if an identical call had already requested this approval.
    pub is_new: bool,
}

/// Whether a call has the approval that it needs.
pub(super) enum ApprovalState {
    Granted(Approval),
    Pending(Held),
}

/// The rules that require approval, each with its reason.
type ApprovalRules = [(Arc<Rule>, Refusal)];

/// The refusal that the caller gets, which names the first rule that requires approval.
pub(super) fn approval_required(approval_rules: &ApprovalRules) -> Option<Refusal> {
    let (_, first) = approval_rules.first()?;
    let cause = match first.code {
        Code::ApprovalRequired => first.cause.clone(),
        _ => format!("{}, so it needs a person's approval", first.cause),
    };
    Some(Refusal { rule: first.rule.clone(), ..Refusal::new(Code::ApprovalRequired, cause) })
}

fn operator_denial(approval: &Approval) -> Refusal {
    let rule = approval.votes.first().map(|vote| vote.rule.clone());
    Refusal {
        rule,
        approval: Some(approval.id),
        ..Refusal::not_allowed("an operator has denied this call")
    }
}

impl Evaluation {
    /// Removes any earlier request for approval of a call that no longer needs one, so that it
    /// cannot be used for a second call. If an operator denied the request, the call is still
    /// refused.
    pub(super) fn withdraw_approval_request(
        &self,
        state: &State,
        now: Time,
    ) -> Result<Vec<Change>, Refusal> {
        let known = self.approval_key.and_then(|key| Some((key, state.get::<Approval>(key, now)?)));
        match known {
            Some((_, approval)) if approval.status() == Status::Denied => {
                Err(operator_denial(approval))
            }
            Some((key, approval)) => Ok(approval.remove(key).into()),
            None => Ok(Vec::new()),
        }
    }

    /// The rules that must approve answers sent to a running task. Those who approved the call that
    /// began the task did not see these answers.
    pub(super) fn approval_rules_for_answers(
        &self,
        ownership: &Ownership,
        state: &State,
        now: Time,
    ) -> Vec<(Arc<Rule>, Refusal)> {
        let request = &self.resolved.request;
        let answered = request.call.handles.iter().filter(|handle| {
            handle.kind == HandleKind::Task
                && request.call.changes_a_task
                && !request.call.answers.is_empty()
        });
        let calls: Vec<_> = answered
            .flat_map(|task| {
                state.attached_calls(ownership.key(task), ownership.identity(task.kind), now)
            })
            .collect();
        if calls.is_empty() {
            return Vec::new();
        }
        let required_approval = |rule: &&Arc<Rule>| {
            rule.approval_settings().is_some()
                && calls.iter().any(|call| call.approved_under.contains(&rule.name))
        };
        let with_refusal = |rule: &Arc<Rule>| {
            let cause =
                "the call that began this task needed a person's approval, and so do these answers";
            let refusal = Refusal::new(Code::ApprovalRequired, cause);
            (Arc::clone(rule), Refusal { rule: Some(rule.name.clone()), ..refusal })
        };
        request.policy.rules.iter().filter(required_approval).map(with_refusal).collect()
    }

    /// Looks up the call's approval. The changes consume it if it was granted, and create a request
    /// if there is none.
    pub(super) fn check_approval(
        &self,
        approval_rules: &ApprovalRules,
        refusal: Refusal,
        state: &State,
        now: Time,
    ) -> Result<(ApprovalState, Vec<Change>), Refusal> {
        let key = self.approval_key.ok_or_else(|| refusal.clone())?;
        let settings = || approval_rules.iter().filter_map(|(rule, _)| rule.approval_settings());
        let can_be_answered = self.resolved.request.environment.has_operators;
        let wait = if can_be_answered {
            settings().map(|settings| settings.wait).max().unwrap_or_default()
        } else {
            Duration::ZERO
        };
        let held = |approval: &Approval, is_new| Held {
            refusal: Refusal { approval: Some(approval.id), ..refusal.clone() },
            key,
            wait,
            expires_in: approval.expires.since(now),
            is_new,
        };
        let known = state.get::<Approval>(key, now);
        // An approval does not cover a rule that the call violated only after it was requested.
        let covers = |approval: &Approval| {
            approval_rules
                .iter()
                .all(|(rule, _)| approval.votes.iter().any(|vote| vote.rule == rule.name))
        };
        match known.map(|approval| (approval, approval.status())) {
            Some((approval, Status::Denied)) => Err(operator_denial(approval)),
            Some((approval, Status::Approved)) if covers(approval) => {
                Ok((ApprovalState::Granted(approval.clone()), approval.remove(key).into()))
            }
            Some((approval, _)) if covers(approval) => {
                Ok((ApprovalState::Pending(held(approval, false)), Vec::new()))
            }
            _ => {
                let ResolvedCall { request, chain, .. } = &self.resolved;
                let requester = self.check_approval_quota(state)?;
                let approval = Approval {
                    id: ApprovalId(request.id.0),
                    expires: now
                        + settings().map(|settings| settings.expires).min().unwrap_or_default(),
                    votes: approval_rules
                        .iter()
                        .map(|(rule, _)| Vote { rule: rule.name.clone(), by: None })
                        .collect(),
                    denied_by: None,
                };
                let held = held(&approval, true);
                let approval_request = self.build_approval_request(&held, approval.expires, now);
                let mut changes: Vec<_> =
                    known.into_iter().flat_map(|old| old.remove(key)).collect();
                changes.extend([
                    Change::set(approval.id.request_key(), &chain.origin, approval_request),
                    Change::set(key, &requester, approval),
                ]);
                Ok((ApprovalState::Pending(held), changes))
            }
        }
    }

    /// Checks the quota of requests for approval, and returns the account to charge. The users of
    /// an origin share its quota, so each may take a tenth.
    fn check_approval_quota(&self, state: &State) -> Result<Name, Refusal> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        let (origin, quota) = (&chain.origin, request.policy.limits.approvals_per_origin);
        let user = chain
            .user
            .subject
            .as_ref()
            .map(|subject| Name::from(String::from(request.keys.digest([origin, subject]))));
        let shares = user.iter().map(|user| {
            (Pool::ApprovalsPerUser, user, quota.div_ceil(10), "this end user".to_owned())
        });
        for (pool, account, quota, who) in
            shares.chain([(Pool::Approvals, origin, quota, format!("`{origin}`"))])
        {
            if state.used_by(pool, account) >= quota {
                let cause = format!("{who} has reached the limit of {quota} requests for approval");
                return Err(Refusal::new(Code::Unavailable, cause));
            }
        }
        Ok(user.unwrap_or_else(|| origin.clone()))
    }

    /// The approval's state key: a digest of everything that the approval covers. The task is left
    /// out, because a retry may belong to another task.
    pub(super) fn compute_approval_key(&self) -> Key {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        // Clients do not keep the order of an object's members.
        let mut args = Value::Object(request.call.args.clone());
        args.sort_all_objects();
        let (args, upstream) = (args.to_string(), request.upstream_address());
        let call = [
            self.capability.as_ref().map_or("", |capability| &capability.name),
            &request.call.label,
            &args,
            &request.call.content_id,
            upstream,
            chain.user.subject.as_deref().unwrap_or(""),
        ];
        let callers = chain.callers().chain([&request.caller.agent]).map(|name| &**name);
        let mut answers = Value::Object(request.call.answers.clone());
        answers.sort_all_objects();
        let answers = (!request.call.answers.is_empty()).then(|| answers.to_string());
        let parts = call.into_iter().chain(callers).chain(answers.as_deref());
        Namespace::Approval.key(request.keys.digest(parts))
    }

    fn build_approval_request(&self, held: &Held, expires: Time, now: Time) -> ApprovalRequest {
        let request = &self.resolved.request;
        let mut record = Box::new(Record {
            time: now.rfc3339(),
            call: request.id.to_string(),
            outcome: Outcome::NotDispatched,
            policy_version: request.policy.version.clone(),
            ..Record::default()
        });
        self.resolved.describe(&mut record);
        self.describe(&mut record);
        record.set_decision(Decision::Hold, Some(&held.refusal), &request.environment.scrubber);
        ApprovalRequest {
            approval: held.key,
            expires,
            upstream: request.environment.scrubber.scrub_name(request.upstream_address()),
            is_cut: record.args != self.untruncated_arguments()
                || record.answers != self.untruncated_answers(),
            record,
        }
    }
}
