//! Handles calls that a rule lets through only with a person's approval.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{CallRequest, Evaluation, Ownership, ResolvedCall};
use crate::call::HandleKind;
use crate::field_path::for_each_argument;
use crate::id::{ApprovalId, Name, Time};
use crate::json::Object;
use crate::record::{Decision, Outcome, Record};
use crate::refusal::{Code, Obstacle, ObstacleKind, OtherRule, Refusal};
use crate::rules::{ORIGIN_APPROVER, Rule};
use crate::state::{Approval, ApprovalRequest, Change, Key, Namespace, Pool, State, Status, Vote};
use crate::text::truncate;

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
    let ((_, first), others) = approval_rules.split_first()?;
    let also = others.iter().map(|(rule, refusal)| OtherRule {
        rule: rule.name.to_string(),
        cause: refusal.cause.clone(),
        ..OtherRule::default()
    });
    let obstacle = Some(Box::new(Obstacle { also: also.collect(), ..Obstacle::default() }));
    let cause = match first.code {
        Code::ApprovalRequired => first.cause.clone(),
        _ => format!("{}, so it needs a person's approval", first.cause),
    };
    Some(Refusal {
        rule: first.rule.clone(),
        obstacle,
        ..Refusal::new(Code::ApprovalRequired, cause)
    })
}

fn denial(approval: &Approval) -> Refusal {
    let rule = approval.votes.first().map(|vote| vote.rule.clone());
    let is_origin = approval.denied_by.as_deref() == Some(ORIGIN_APPROVER);
    let cause = if is_origin {
        "the user has denied this call"
    } else {
        "an operator has denied this call"
    };
    let who = if is_origin { "the end user" } else { approval.denied_by.as_deref().unwrap_or("") };
    let text = Some(format!("{who} denied the request {}", approval.id));
    let obstacle =
        Some(Box::new(Obstacle { kind: ObstacleKind::Denial, text, ..Obstacle::default() }));
    Refusal { rule, obstacle, approval: Some(approval.id), ..Refusal::not_allowed(cause) }
}

impl Evaluation {
    /// Removes any earlier request for approval of a call that no longer needs one, so that it
    /// cannot be used for a second call. If the request was denied, the call is still refused. Returns
    /// the approval if that is what vouches for the call's values.
    pub(super) fn withdraw_approval_request(
        &self,
        state: &State,
        now: Time,
        changes: &mut Vec<Change>,
    ) -> Result<Option<Approval>, Refusal> {
        let known = self.approval_key.and_then(|key| Some((key, state.get::<Approval>(key, now)?)));
        let Some((key, approval)) = known else { return Ok(None) };
        let policy = &self.resolved.request.policy;
        let vouches = |vote: &Vote| policy.rule(&vote.rule).and_then(Rule::provenance).is_some();
        // An end user who said no to a value may name it later.
        let is_origins_to_lift = || {
            approval.votes.iter().all(|vote| vouches(vote) && policy.origin_may_approve(&vote.rule))
                && approval.denied_by.as_deref() == Some(ORIGIN_APPROVER)
        };
        if approval.status() == Status::Denied {
            return if is_origins_to_lift() && self.has_requested_value() {
                Ok(None)
            } else {
                Err(denial(approval))
            };
        }
        changes.extend(approval.remove(key));
        Ok((approval.status() == Status::Approved && approval.votes.iter().any(vouches))
            .then(|| approval.clone()))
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
        let CallRequest { policy, environment, .. } = &*self.resolved.request;
        let can_be_answered = environment.has_operators
            || (!environment.is_test_run
                && approval_rules.iter().all(|(rule, _)| policy.origin_may_approve(&rule.name)));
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
            Some((approval, Status::Denied)) => Err(denial(approval)),
            Some((approval, Status::Approved)) if covers(approval) => {
                Ok((ApprovalState::Granted(approval.clone()), approval.remove(key).into()))
            }
            Some((approval, _)) if covers(approval) => {
                let ResolvedCall { chain, .. } = &self.resolved;
                let request = state.get::<ApprovalRequest>(approval.id.request_key(), now);
                let changed = request
                    .and_then(|it| it.with_task(environment.scrubber.scrub_name(&chain.task)));
                let change =
                    changed.map(|it| Change::set(approval.id.request_key(), &chain.origin, it));
                Ok((ApprovalState::Pending(held(approval, false)), change.into_iter().collect()))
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
                let approval_request =
                    self.build_approval_request(&held, &approval, &requester, now);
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
        let requester = Approval::requester(origin, &chain.user, &request.keys);
        let user = chain.user.subject.as_ref().map(|_| &requester);
        let shares = user.into_iter().map(|user| {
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
        Ok(requester)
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

    fn build_approval_request(
        &self,
        held: &Held,
        approval: &Approval,
        requester: &Name,
        now: Time,
    ) -> ApprovalRequest {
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
        record.set_decision(
            Decision::Hold,
            Some(&held.refusal),
            request.policy.obstacle(&held.refusal),
            &request.environment.scrubber,
        );
        let whole = self.untruncated_arguments();
        ApprovalRequest {
            cut_values: describe_cut_values(&record, &whole),
            approval: held.key,
            expires: approval.expires,
            requester: requester.clone(),
            later_tasks: Vec::new(),
            vouch: self.vouch_by_approval(approval.id),
            upstream: request.environment.scrubber.scrub_name(request.upstream_address()),
            is_cut: record.args != whole || record.answers != self.untruncated_answers(),
            record,
        }
    }
}

/// A sentence with each guarded value that the record's arguments lack, the untrusted ones first.
/// Padding must not keep an approver from seeing a recipient.
fn describe_cut_values(record: &Record, whole: &Object) -> Vec<String> {
    const MAX_VALUES: usize = 32;
    const MAX_CHARS: usize = 500;
    let mut missing: HashMap<_, _> =
        record.sources.iter().map(|it| (&*it.arg, it.untrusted_by.is_empty())).collect();
    for_each_argument(&record.args, true, &mut |path, _| _ = missing.remove(path));
    let mut found = Vec::new();
    for_each_argument(whole, true, &mut |path, value| {
        if let Some(is_trusted) = missing.remove(path) {
            let value = value.to_string();
            found.push((
                is_trusted,
                format!(
                    "`{path}` is {}, which the shortened arguments lack",
                    truncate(&value, MAX_CHARS)
                ),
            ));
        }
    });
    found.sort_by_key(|(is_trusted, _)| *is_trusted);
    found.into_iter().take(MAX_VALUES).map(|(_, sentence)| sentence).collect()
}
