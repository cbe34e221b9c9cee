//! Step two of a decision: finds the capability, and checks parameters and grants. None of this
//! depends on earlier calls.

use std::sync::Arc;

use super::classify::check_spelling;
use super::narrow::{earlier_policies_admit, find_blocking_hop, grants_of_hop};
use super::provenance::ValueTrace;
use super::resolve::{ChainError, ResolvedCall};
use crate::call::Operation;
use crate::catalog::{Capability, Effect};
use crate::cedar::{Clause, Facts};
use crate::id::{Name, Time};
use crate::json::{self, Object};
use crate::refusal::{Code, ObstacleKind, Refusal};
use crate::rules::{LegacyKeys, Risk, Role, Rule, RuleKind};
use crate::state::{Change, Key, State};
use crate::text::quoted;

/// How much of a call's arguments stays with its chain. Ids and amounts fit, but a chain that stays
/// open for an hour holds no documents.
const MAX_KEPT_ARGUMENT_BYTES: usize = 2048;

/// The result of every check on a call that needs no state.
pub struct Evaluation {
    pub resolved: ResolvedCall,
    pub capability: Option<Arc<Capability>>,
    /// The grants and policies that admitted the call, or that denied it.
    pub clauses: Vec<Arc<Clause>>,
    /// The arguments that stay with the chain.
    pub(super) kept_args: Object,
    /// Why the upstream might read the call differently from the gateway, if it might.
    ambiguity: Option<String>,
    /// A refusal that applies in every mode.
    pub(super) hard_denial: Option<Refusal>,
    /// A refusal that applies only in enforce mode.
    pub(super) policy_denial: Option<Refusal>,
    /// True if the caller sent no token and may not start a chain.
    pub(super) is_token_missing: bool,
    pub(super) matched_rules: Vec<MatchedRule>,
    /// The reads that a subscription or a completion stands for.
    pub(super) implied_reads: Vec<Evaluation>,
    /// The state key of the call's approval, if the call could need one.
    pub(super) approval_key: Option<Key>,
    /// The score for each `risk` rule, or `None` if its scorer gave none.
    pub scores: Vec<(Name, Option<f64>)>,
    pub(super) values: Option<Box<ValueTrace>>,
}

/// A rule that applies to the call.
pub(super) struct MatchedRule {
    pub(super) rule: Arc<Rule>,
    pub(super) role: Role,
    /// The rule's state key, or why the call has none.
    pub(super) key: Result<Key, Refusal>,
    /// The account for a new entry under that key.
    pub(super) account: Name,
    /// The keys under which state format 1 may have stored the same cell.
    pub(super) legacy_keys: LegacyKeys,
    /// The index of the implied read that the rule matched, or `None` for the request itself.
    pub(super) implied_read: Option<usize>,
}

impl ResolvedCall {
    /// Runs every check that needs no state.
    pub fn evaluate(mut self) -> Evaluation {
        let capability = self.request.endpoint.capability_for(&self.request.call).cloned();
        if let Some(capability) = &capability {
            self.request.apply_types(capability);
        }
        let spelling_error = check_spelling(&self.request, capability.as_deref()).err();
        let ambiguity =
            capability.as_ref().and_then(|own| self.request.check_unambiguous(own).err());
        let chain_error = self.chain_error.take();
        let max_bytes =
            if self.request.endpoint.calls_onward { MAX_KEPT_ARGUMENT_BYTES } else { 0 };
        let kept_args = json::members_within_budget(&self.request.call.args, max_bytes);
        let mut evaluation = Evaluation {
            resolved: self,
            capability,
            clauses: Vec::new(),
            kept_args,
            ambiguity,
            hard_denial: spelling_error.map(Refusal::bad_request),
            policy_denial: None,
            is_token_missing: matches!(chain_error, Some(ChainError::Missing(_))),
            matched_rules: Vec::new(),
            implied_reads: Vec::new(),
            approval_key: None,
            scores: Vec::new(),
            values: None,
        };
        let ResolvedCall { request, chain, .. } = &evaluation.resolved;
        if chain.read_only && (evaluation.may_write() || request.call.changes_a_task) {
            evaluation.hard_denial =
                Some(Refusal::not_allowed("the chain is read-only, and this may be a write"));
        }
        // Without the header, the upstream might act with the gateway's own authority.
        if request.endpoint.requires_subject
            && chain.user.subject.is_none()
            && request.call.operation != Operation::Discover
        {
            let cause = format!(
                "`{}` requires an end user's identity, and this chain has none",
                request.endpoint.agent
            );
            evaluation.hard_denial = Some(Refusal::not_allowed(cause));
        }
        if let Some(host) = request
            .endpoint
            .host
            .as_ref()
            .filter(|host| *host != request.caller.credential_holder())
        {
            let cause = format!(
                "`{}` runs in `{host}`, so it cannot be called from anywhere else",
                request.endpoint.agent
            );
            evaluation.hard_denial = Some(Refusal::not_allowed(cause));
        }
        match chain_error {
            Some(ChainError::Invalid(refusal)) => evaluation.hard_denial = Some(refusal),
            Some(ChainError::Missing(refusal)) => evaluation.policy_denial = Some(refusal),
            None => evaluation.policy_denial = evaluation.authorize().err(),
        }
        evaluation.trace_values();
        let may_need_approval = evaluation
            .matched_rules
            .iter()
            .any(|matched| matched.rule.approval_settings().is_some())
            || !evaluation.resolved.request.call.answers.is_empty();
        evaluation.approval_key = may_need_approval.then(|| evaluation.compute_approval_key());
        evaluation
    }
}

impl Evaluation {
    /// True for a `write`, and for a call that could be one: it fits no capability, or is ambiguous.
    pub fn may_write(&self) -> bool {
        matches!(self.resolved.request.call.operation, Operation::Invoke(_))
            && (self.ambiguity.is_some()
                || self.capability.as_ref().is_none_or(|own| own.effect == Effect::Write))
    }

    pub fn checks_replies(&self) -> bool {
        self.capability.as_ref().is_some_and(|capability| capability.reply_when.is_some())
    }

    /// The `risk` rules whose scores [`Evaluation::conclude`] will need.
    pub fn risk_rules(&self) -> impl Iterator<Item = (&Name, &Risk)> {
        let applied = self
            .matched_rules
            .iter()
            .filter(|matched| matched.key.is_ok() && self.hard_denial.is_none());
        let mut last = None;
        let distinct = applied
            .filter(move |matched| last.replace(&matched.rule.name) != Some(&matched.rule.name));
        distinct.filter_map(|matched| match &matched.rule.kind {
            RuleKind::Risk(risk) => Some((&matched.rule.name, risk)),
            _ => None,
        })
    }

    /// What conditions and rules can read about the call, or `None` if it matches no capability.
    pub fn facts(&self) -> Option<Facts<'_>> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        let capability = self.capability.as_ref()?;
        Some(Facts { caller: &request.caller.agent, capability, args: &request.call.args, chain })
    }

    /// The changes that move cells from their legacy keys. They must be committed before
    /// [`Evaluation::conclude`], so that it sees everything that was stored.
    pub fn migrations(&self, state: &State, now: Time) -> Vec<Change> {
        let mut keys: Vec<_> = self
            .matched_rules
            .iter()
            .filter_map(|it| Some((*it.key.as_ref().ok()?, &it.legacy_keys)))
            .collect();
        // A call may be in both the `calls` and the `after` of a rule.
        keys.dedup_by_key(|(key, _)| *key);
        keys.into_iter().flat_map(|(key, legacy)| legacy.migrations(key, state, now)).collect()
    }

    fn authorize(&mut self) -> Result<(), Refusal> {
        let ResolvedCall { request, chain, .. } = &self.resolved;
        let (policy, caller) = (&request.policy, &request.caller.agent);
        let capability = match (&request.call.operation, &self.capability) {
            (Operation::Invoke(_), Some(capability)) => capability,
            (Operation::Invoke(_), None) => {
                let (label, agent) = (quoted(&request.call.label), &request.endpoint.agent);
                let cause = format!("this call of {label} fits no capability of `{agent}`");
                return Err(Refusal::not_allowed(cause));
            }
            (Operation::Discover | Operation::FollowUp, _) => {
                policy.check_access(caller, &request.endpoint, &[])?;
                return self.authorize_implied_reads();
            }
        };
        let name = &capability.name;
        // Grants are checked before parameters, because a parameter error would describe a
        // capability that the caller may not use.
        if !policy.authorizer.could_admit(caller, name) {
            return Err(Refusal::not_allowed(format!("no grant allows `{name}` to `{caller}`")));
        }
        if let Some(hop) = find_blocking_hop(policy, chain, name) {
            let cause = format!("a request from `{}` may not lead to `{name}`", hop.caller);
            let grants =
                grants_of_hop(policy, chain, hop).iter().map(|it| it.place.clone()).collect();
            return Err(Refusal::not_allowed(cause).with_obstacle(
                ObstacleKind::Onward,
                grants,
                None,
            ));
        }
        if let Some(cause) = &self.ambiguity {
            return Err(Refusal::bad_request(cause));
        }
        if request.call.lacks_arguments && policy.authorizer.reads(caller, name, "args") {
            return Err(Refusal::not_allowed(format!(
                "a condition reads the arguments of `{name}`, so completions for it are refused: \
                 they could suggest values that the condition forbids"
            )));
        }
        if let Some(params) = &capability.params
            && !request.call.lacks_arguments
        {
            let checked = params.check(&request.call.args, capability);
            checked.map_err(|cause| Refusal::new(Code::InvalidParam, cause))?;
        }
        let facts = Facts { caller, capability, args: &request.call.args, chain };
        match policy.authorizer.authorize(&facts) {
            Ok(permits) => self.clauses = permits,
            Err(denial) => {
                self.clauses = denial.clauses;
                let Some(first) = self.clauses.first() else { return Err(denial.refusal) };
                let kind =
                    if first.is_permit { ObstacleKind::Condition } else { ObstacleKind::Forbid };
                let at = self.clauses.iter().map(|it| it.place.clone()).collect();
                return Err(denial.refusal.with_obstacle(kind, at, None));
            }
        }
        if !earlier_policies_admit(&self.resolved, &facts) {
            let cause = "the policy changed after this chain began, and the chain may do only what \
                         both the old and the new policy allow";
            return Err(Refusal::not_allowed(cause));
        }
        for (rule, role) in policy.rules.iter().flat_map(|r| [(r, Role::Guarded), (r, Role::Prior)])
        {
            let keys = rule.keys(role, &facts, &request.keys).map_or_else(
                |refusal| vec![Err(refusal)],
                |keys| keys.into_iter().map(Ok).collect(),
            );
            let is_single = keys.len() == 1;
            for key in keys {
                let legacy_keys = if is_single {
                    rule.legacy_keys(&facts, &request.keys)
                } else {
                    LegacyKeys::default()
                };
                self.matched_rules.push(MatchedRule {
                    account: rule.account(&self.resolved.chain, &self.resolved.request.keys),
                    rule: Arc::clone(rule),
                    role,
                    key,
                    legacy_keys,
                    implied_read: None,
                });
            }
        }
        Ok(())
    }
}
