//! Step two of a decision: finds the capability, and checks parameters and grants. None of this
//! depends on earlier calls.

use std::sync::Arc;

use super::classify::check_spelling;
use super::narrow::{barrier, earlier_policies_admit};
use super::trace::{Fault, Traced};
use crate::call::Ask;
use crate::config::{Capability, Effect, Name};
use crate::id::Time;
use crate::json::{self, Object};
use crate::policy::{Clause, Facts};
use crate::refusal::{Code, Refusal};
use crate::rules::{FormerKeys, Kind, Risk, Role, Rule};
use crate::state::{Change, Key, State};
use crate::text::quoted;

/// How much of a call's arguments stays with its chain. Ids and amounts fit, but a chain that stays
/// open for an hour holds no documents.
const KEPT_ARGUMENTS: usize = 2048;

/// The result of every check on a call that needs no state.
pub(crate) struct Review {
    pub(crate) traced: Traced,
    pub(crate) capability: Option<Arc<Capability>>,
    /// The grants and policies that admitted the call, or that denied it.
    pub(crate) clauses: Vec<Arc<Clause>>,
    /// The arguments that stay with the chain.
    pub(super) kept_args: Object,
    /// Why the upstream might read the call differently from the gateway, if it might.
    ambiguity: Option<String>,
    /// A refusal that applies in every mode.
    pub(super) bar: Option<Refusal>,
    /// A refusal that applies only in enforce mode.
    pub(super) objection: Option<Refusal>,
    /// True if the caller sent no token and may not start a chain.
    pub(super) lacks_its_token: bool,
    pub(super) stakes: Vec<Stake>,
    /// The reads that a subscription or a completion stands for.
    pub(super) topics: Vec<Review>,
    /// The state key of the call's approval, if the call could need one.
    pub(super) approval_key: Option<Key>,
    /// The score for each `risk` rule, or `None` if its scorer gave none.
    pub(crate) scores: Vec<(Name, Option<f64>)>,
}

/// A rule that applies to the call.
pub(super) struct Stake {
    pub(super) rule: Arc<Rule>,
    pub(super) role: Role,
    /// The rule's state key, or why the call has none.
    pub(super) key: Result<Key, Refusal>,
    /// The keys under which state format 1 may have stored the same cell.
    pub(super) former_keys: FormerKeys,
    /// The index of the implied read that the rule matched, or `None` for the request itself.
    pub(super) topic: Option<usize>,
}

impl Traced {
    /// Runs every check that needs no state.
    pub(crate) fn review(mut self) -> Review {
        let capability = self.case.endpoint.capability_for(&self.case.call).cloned();
        if let Some(capability) = &capability {
            self.case.apply_types(capability);
        }
        let confusion = check_spelling(&self.case, capability.as_deref()).err();
        let ambiguity = capability.as_ref().and_then(|own| self.case.check_readings(own).err());
        let fault = self.fault.take();
        let room = if self.case.endpoint.calls_onward { KEPT_ARGUMENTS } else { 0 };
        let kept_args = json::members_within(&self.case.call.args, room);
        let mut review = Review {
            traced: self,
            capability,
            clauses: Vec::new(),
            kept_args,
            ambiguity,
            bar: confusion.map(Refusal::bad_request),
            objection: None,
            lacks_its_token: matches!(fault, Some(Fault::Missing(_))),
            stakes: Vec::new(),
            topics: Vec::new(),
            approval_key: None,
            scores: Vec::new(),
        };
        let Traced { case, chain, .. } = &review.traced;
        if chain.read_only && (review.may_write() || case.call.changes_a_task) {
            review.bar =
                Some(Refusal::not_allowed("the chain is read-only, and this may be a write"));
        }
        // Without the header, the upstream might act with the gateway's own authority.
        if !case.endpoint.subject_headers.is_empty()
            && chain.user.subject.is_none()
            && case.call.ask != Ask::Discover
        {
            let cause = format!(
                "`{}` requires an end user's identity, and this chain has none",
                case.endpoint.agent
            );
            review.bar = Some(Refusal::not_allowed(cause));
        }
        match fault {
            Some(Fault::Bad(refusal)) => review.bar = Some(refusal),
            Some(Fault::Missing(refusal)) => review.objection = Some(refusal),
            None => review.objection = review.authorize().err(),
        }
        let may_ask = review.stakes.iter().any(|stake| stake.rule.terms().is_some())
            || !review.traced.case.call.answers.is_empty();
        review.approval_key = may_ask.then(|| review.digest_for_approval());
        review
    }
}

impl Review {
    /// True for a `write`, and for a call that could be one: it fits no capability, or is ambiguous.
    pub(crate) fn may_write(&self) -> bool {
        matches!(self.traced.case.call.ask, Ask::Invoke(_))
            && (self.ambiguity.is_some()
                || self.capability.as_ref().is_none_or(|own| own.effect == Effect::Write))
    }

    pub(crate) fn screens_replies(&self) -> bool {
        self.capability.as_ref().is_some_and(|capability| capability.reply_when.is_some())
    }

    /// The `risk` rules whose scores [`Review::conclude`] will need.
    pub(crate) fn risks(&self) -> impl Iterator<Item = (&Name, &Risk)> {
        let applied = self.stakes.iter().filter(|stake| stake.key.is_ok() && self.bar.is_none());
        applied.filter_map(|stake| match &stake.rule.kind {
            Kind::Risk(risk) => Some((&stake.rule.name, risk)),
            _ => None,
        })
    }

    /// What conditions and rules can read about the call, or `None` if it matches no capability.
    pub(crate) fn facts(&self) -> Option<Facts<'_>> {
        let Traced { case, chain, .. } = &self.traced;
        let capability = self.capability.as_ref()?;
        Some(Facts { caller: &case.caller.agent, capability, args: &case.call.args, chain })
    }

    /// The changes that move cells from their legacy keys. They must be committed before
    /// [`Evaluation::conclude`], so that it sees everything that was stored.
    pub(crate) fn migrations(&self, state: &State, now: Time) -> Vec<Change> {
        let mut stakes: Vec<_> = self
            .stakes
            .iter()
            .filter_map(|it| Some((*it.key.as_ref().ok()?, &it.former_keys)))
            .collect();
        // A call may be in both the `calls` and the `after` of a rule.
        stakes.dedup_by_key(|(key, _)| *key);
        stakes.into_iter().flat_map(|(key, former)| former.migrations(key, state, now)).collect()
    }

    fn authorize(&mut self) -> Result<(), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        let (config, caller) = (&case.config, &case.caller.agent);
        let capability = match (&case.call.ask, &self.capability) {
            (Ask::Invoke(_), Some(capability)) => capability,
            (Ask::Invoke(_), None) => {
                let (label, agent) = (quoted(&case.call.label), &case.endpoint.agent);
                let cause = format!("this call of {label} fits no capability of `{agent}`");
                return Err(Refusal::not_allowed(cause));
            }
            (Ask::Discover | Ask::FollowUp, _) => {
                config.check_access(caller, &case.endpoint, &[])?;
                return self.authorize_topics();
            }
        };
        let name = &capability.name;
        // Grants are checked before parameters, because a parameter error would describe a
        // capability that the caller may not use.
        if !config.policy.could_admit(caller, name) {
            return Err(Refusal::not_allowed(format!("no grant allows `{name}` to `{caller}`")));
        }
        if let Some(hop) = barrier(config, chain, name) {
            let cause = format!("a request from `{}` may not lead to `{name}`", hop.caller);
            return Err(Refusal::not_allowed(cause));
        }
        if let Some(cause) = &self.ambiguity {
            return Err(Refusal::bad_request(cause));
        }
        if case.call.lacks_arguments && config.policy.reads(caller, name, "args") {
            return Err(Refusal::not_allowed(format!(
                "a condition reads the arguments of `{name}`, so completions for it are refused: \
                 they could suggest values that the condition forbids"
            )));
        }
        if let Some(params) = &capability.params
            && !case.call.lacks_arguments
        {
            let checked = params.check(&case.call.args, capability);
            checked.map_err(|cause| Refusal::new(Code::InvalidParam, cause))?;
        }
        let facts = Facts { caller, capability, args: &case.call.args, chain };
        match config.policy.authorize(&facts) {
            Ok(permits) => self.clauses = permits,
            Err(denial) => {
                self.clauses = denial.clauses;
                return Err(denial.refusal);
            }
        }
        if !earlier_policies_admit(config, &facts, &case.call) {
            let cause = "the policy changed after this chain began, and the chain may do only what \
                         both the old and the new policy allow";
            return Err(Refusal::not_allowed(cause));
        }
        for (rule, role) in
            config.rules.iter().flat_map(|r| [(r, Role::Guarded), (r, Role::Precedent)])
        {
            let Some(key) = rule.key(role, &facts, &case.keys) else { continue };
            let former_keys = rule.former_keys(&facts, &case.keys);
            self.stakes.push(Stake { rule: Arc::clone(rule), role, key, former_keys, topic: None });
        }
        Ok(())
    }
}
