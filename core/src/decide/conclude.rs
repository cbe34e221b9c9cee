//! Step three of a decision: checks blocks, ownership, rules and approvals, and collects the
//! changes to the state.

use std::sync::Arc;

use super::approval::{self, ApprovalState, Held};
use super::pending::{Obligations, PendingChanges};
use super::{CallRequest, Evaluation, Ownership, ResolvedCall};
use crate::call::{Operation, PinCheck};
use crate::chain::{Chain, Hop, token};
use crate::id::{Name, ReplicaId, Time};
use crate::policy::Mode;
use crate::provenance::TaskRecorder;
use crate::refusal::{Code, Refusal};
use crate::rules::Completion;
use crate::state::{Approval, Change, HostedCall, Key, OpenCall, State, user_account};

/// What the core decided about a call.
pub enum CallDecision {
    Admitted(Box<Admitted>),
    Held(Box<Held>),
    Refused(Refusal),
}

/// Permission to forward one call. Only this module can create it, and forwarding consumes it.
pub struct Admitted {
    /// What enforce mode would have answered.
    pub would_deny: Option<Refusal>,
    /// The `then: log` rules that the call broke.
    pub flagged: Vec<Name>,
    /// The approval that the call used up.
    pub approval: Option<Approval>,
    pub ownership: Ownership,
    /// Whether the call names a task, context or session that existed before it.
    pub continues_a_handle: bool,
    /// The open call, if the callee gets a chain token.
    pub open: Option<Arc<OpenCall>>,
    /// Whether `open` is in the state. That of a callee which can make no calls is put there only if it
    /// outlives its reply.
    is_stored: bool,
    quota: usize,
    pub obligations: Obligations,
    /// Set if the values of the reply are to be added to the task.
    pub recorder: Option<TaskRecorder>,
    token: Option<String>,
}

impl Admitted {
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The permission for a hosted call again, when its host ends it.
    pub fn resume(request: &CallRequest, call: &HostedCall, obligations: Obligations) -> Self {
        let chain = call.chain();
        let recorder = || TaskRecorder::new(&request.keys, &chain, &request.policy.limits);
        Self {
            would_deny: None,
            flagged: Vec::new(),
            approval: None,
            ownership: Ownership::new(request, &chain, call.started),
            continues_a_handle: false,
            open: Some(Arc::clone(&call.open)),
            is_stored: true,
            quota: request.policy.limits.state_per_origin,
            obligations,
            recorder: call.traces_values.then(recorder),
            token: None,
        }
    }

    /// The change that puts the open call in the state, unless it is there already.
    pub fn store_open_call(&mut self, replica: ReplicaId) -> Option<Change> {
        let open = self.open.as_ref().filter(|_| !std::mem::replace(&mut self.is_stored, true))?;
        let Chain { origin, user, .. } = &open.chain;
        let account = user_account(origin, user.subject.as_ref(), &self.ownership.keys);
        Some(Change::open_call(Arc::clone(open), replica, &account, self.quota))
    }

    /// The changes to apply when the call completes: those of the rules' completion hooks, and one
    /// that closes the call unless its task is still running.
    pub fn completion_changes(&self, completion: &Completion<'_>) -> Vec<Change> {
        let mut changes = self.obligations.changes(completion, &self.ownership.keys);
        if let Some(open) = &self.open
            && self.is_stored
            && !completion.is_unfinished
        {
            changes.push(Change::close_call(open.id));
        }
        changes
    }
}

impl Evaluation {
    /// Decides the call against the state, and returns the changes to commit. A refused call counts
    /// against no rule, and a held call only adds its request for approval.
    pub fn conclude(&self, state: &State, now: Time) -> (CallDecision, Vec<Change>) {
        let (decision, mut changes) = self
            .decide(state, now)
            .unwrap_or_else(|refusal| (CallDecision::Refused(refusal), Vec::new()));
        changes.extend(self.record_dropped_token(state, now));
        (decision, changes)
    }

    /// The refusal, if the call can be refused without reading the state.
    pub fn stateless_denial(&self) -> Option<&Refusal> {
        let enforces = self.resolved.request.policy.mode == Mode::Enforce;
        if enforces && self.policy_denial.is_some() {
            self.policy_denial.as_ref()
        } else {
            self.hard_denial.as_ref()
        }
    }

    fn decide(&self, state: &State, now: Time) -> Result<(CallDecision, Vec<Change>), Refusal> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        if let Some(refusal) = self.stateless_denial() {
            return Err(refusal.clone());
        }
        self.check_blocks(state, now)?;
        let mut ownership = Ownership::new(request, chain, now);
        let first_round = ownership.first_round_time(&request.call.handles, state, now);
        ownership.since = first_round.unwrap_or(now);
        let is_owned = |handle| state.owner_of(ownership.key(handle), now).is_some();
        let continues_a_handle = request.call.handles.iter().any(is_owned);
        let claims = request.call.handles.iter().map(|handle| ownership.check(handle, state, now));
        let mut changes = claims.collect::<Result<Vec<_>, _>>()?;

        let mut pending = self.apply_rules(state, now, first_round);
        pending.approval_rules.extend(self.approval_rules_for_answers(&ownership, state, now));
        let (mut would_deny, mut approval) = (None, None);
        let denial =
            self.policy_denial.clone().or_else(|| self.pin_refusal()).or(pending.refusal.take());
        match (denial, approval::approval_required(&pending.approval_rules), request.policy.mode) {
            (None, None, Mode::Observe) => {}
            (None, None, _) => {
                approval = self.withdraw_approval_request(state, now, &mut changes)?
            }
            (denial, approval_refusal, Mode::Observe) => {
                would_deny = denial.or(approval_refusal);
                // A call that enforce mode would refuse counts against no rule, so that observe
                // mode predicts what enforce mode will do.
                pending = PendingChanges { flagged: pending.flagged, ..PendingChanges::default() };
            }
            (Some(refusal), ..) => return Err(refusal),
            (None, Some(approval_refusal), _) => {
                match self.check_approval(&pending.approval_rules, approval_refusal, state, now)? {
                    (ApprovalState::Pending(held), hold_changes) => {
                        return Ok((CallDecision::Held(Box::new(held)), hold_changes));
                    }
                    (ApprovalState::Granted(granted), consume_changes) => {
                        changes.extend(self.vouch_by_approval(granted.id));
                        approval = Some(granted);
                        changes.extend(consume_changes);
                    }
                }
            }
        }
        if request.policy.mode == Mode::Observe {
            self.enforce_read_only(state, now, &mut pending)?;
        }
        let open = matches!(request.call.operation, Operation::Invoke(_))
            .then(|| self.open_call(pending.holds, &pending.obligations, approval.as_ref()));

        changes.extend(pending.changes);
        // The origin's own call comes first, because it may be what begins the task.
        if let Some(trace) = &self.values {
            changes.splice(..0, trace.changes.iter().cloned());
        }
        let token = open.as_ref().map(|open| token::mint(&request.keys.chain, open.id));
        let PendingChanges { flagged, obligations, .. } = pending;
        let mut admitted = Admitted {
            is_stored: false,
            quota: request.policy.limits.state_per_origin,
            would_deny,
            flagged,
            approval,
            ownership,
            continues_a_handle,
            open,
            obligations,
            recorder: self.resolved.tracer.as_ref().map(|tracer| tracer.recorder.clone()),
            token,
        };
        // In observe mode, a call with a token and no credential should still show in its task.
        if request.endpoint.calls_onward
            || request.policy.is_observing()
            || request.environment.is_test_run
        {
            changes.extend(admitted.store_open_call(state.replica));
        }
        Ok((CallDecision::Admitted(Box::new(admitted)), changes))
    }

    fn pin_refusal(&self) -> Option<Refusal> {
        let (request, name) = (&self.resolved.request, &self.capability.as_ref()?.name);
        match request.call.pin_check {
            PinCheck::Passed => None,
            PinCheck::Changed => Some(Refusal::not_allowed(format!(
                "the definition of `{name}` has changed since it was reviewed, and an operator has to accept it with `reachgate pin`"
            ))),
            PinCheck::NotListed => Some(Refusal {
                retryable: true,
                ..Refusal::new(
                    Code::NetworkError,
                    format!(
                        "`{}` did not list its tools, so the pin of `{name}` cannot be checked",
                        request.endpoint.agent
                    ),
                )
            }),
        }
    }

    fn check_blocks(&self, state: &State, now: Time) -> Result<(), Refusal> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        // A block on `agent/*` also covers calls that match no capability.
        let is_undeclared =
            self.capability.is_none() && matches!(request.call.operation, Operation::Invoke(_));
        let undeclared = is_undeclared.then(|| format!("{}/", request.endpoint.agent));
        let capability = self.capability.as_ref().map(|c| &*c.name).or(undeclared.as_deref());
        state.check_blocks(
            chain,
            [&request.caller.agent, &request.endpoint.agent],
            capability,
            now,
        )?;
        self.implied_reads.iter().try_for_each(|topic| topic.check_blocks(state, now))
    }

    /// INVARIANT (authority only narrows): the callee gets the caller's chain and one more hop.
    fn open_call(
        &self,
        holds: Vec<Key>,
        obligations: &Obligations,
        approval: Option<&Approval>,
    ) -> Arc<OpenCall> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        let permits = if self.policy_denial.is_none() { self.clauses.as_slice() } else { &[] };
        let onward = permits.iter().map(|clause| Arc::clone(&clause.onward)).collect();
        let hop = Hop {
            caller: request.caller.agent.clone(),
            onward,
            version: request.policy.version.clone(),

            capability: self.capability.as_ref().map(|c| c.name.clone()).unwrap_or_default(),
            args: self.kept_args.clone(),
            args_are_whole: self.kept_args.len() == request.call.args.len(),
        };
        Arc::new(OpenCall {
            id: request.id,
            callee: request.endpoint.agent.clone(),
            host: request.endpoint.host.clone(),
            undeclared: self.capability.is_none().then(|| self.target_name().into()),
            chain: chain.extended(hop),
            linger: self.capability.as_ref().map(|c| c.linger).unwrap_or_default(),
            holds,
            breakers: obligations.breakers.clone(),
            approved_under: approval
                .iter()
                .flat_map(|it| &it.votes)
                .map(|it| it.rule.clone())
                .collect(),
        })
    }
}
