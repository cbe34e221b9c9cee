//! Rules: limits that remember earlier calls.
//!
//! A rule never changes the state itself. It returns a [`RuleResult`], which says whether the call
//! violates it, what to change if the call is admitted, and what to change when the call completes.

mod breaker;
mod budget;
mod by;
mod completion;
mod concurrency;
mod conflict;
mod fresh;
mod legacy;
mod not_after;
mod provenance;
mod rate;
mod read;
mod read_kind;
mod reconcile;
mod requires;
mod result;
mod risk;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use self::budget::{Amount, Budget};
use self::by::IdMatching;
pub use self::by::{Argument, By, normalize_id};
pub use self::completion::{Completion, CompletionHook};
pub use self::concurrency::Concurrency;
pub use self::conflict::Conflict;
pub use self::fresh::Fresh;
pub use self::legacy::LegacyKeys;
pub use self::not_after::NotAfter;
pub use self::provenance::{Provenance, TrustedSource};
pub use self::rate::Rate;
pub(crate) use self::read::read_rules;
pub(crate) use self::read_kind::read_argument_names;
pub use self::requires::Requires;
pub use self::result::{RuleContext, RuleResult};
pub use self::risk::Risk;
pub(crate) use self::risk::SCORER_KEYS;
use crate::catalog::Selection;
use crate::cedar::{Condition, Facts};
use crate::chain::Chain;
use crate::id::Name;
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::state::{Breaker, Key, Namespace, rule_account, user_account};
use crate::text::pluralize;

/// Each key is checked while the state is locked.
const MAX_KEYS_PER_CALL: usize = 256;

/// The name under `approvers` that stands for the origin of the held call.
pub const ORIGIN_APPROVER: &str = "origin";

/// One entry of the configuration's `rules`.
#[derive(Clone)]
pub struct Rule {
    pub name: Name,
    pub kind: RuleKind,
    pub calls: Selection,
    /// The earlier calls that the rule tracks. Empty for the kinds that have no `after`.
    pub after: Selection,
    pub when: Option<Arc<Condition>>,
    pub then: Then,
    pub by: Vec<By>,
}

/// A rule's `kind`, with the settings of that kind.
#[derive(Clone)]
pub enum RuleKind {
    Rate(Rate),
    Concurrency(Concurrency),
    Budget(Budget),
    Conflict(Conflict),
    Requires(Requires),
    NotAfter(NotAfter),
    Fresh(Fresh),
    Breaker(Breaker),
    Reconcile,
    Risk(Risk),
    Provenance(Provenance),
    Approval,
}

/// What happens to a call that violates a rule.
#[derive(Clone)]
pub enum Then {
    Deny,
    Approve(ApprovalSettings),
    Log,
}

/// The settings of a rule that requires a person's approval.
#[derive(Clone)]
pub struct ApprovalSettings {
    /// The operators who may approve, and perhaps [`ORIGIN_APPROVER`]. Empty means any operator.
    pub approvers: Vec<Name>,
    pub expires: Duration,
    /// How long a request is held open.
    pub wait: Duration,
}

/// Which of a rule's lists a call is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The call is in the rule's `calls`.
    Guarded,
    /// The call is in the rule's `after`.
    Prior,
}

impl Rule {
    /// The rule's state keys for this call, or why the call has none. A list under `by` gives a key for
    /// each of its values. There are none if the rule does not apply to the call in this role.
    pub fn keys(&self, role: Role, facts: &Facts<'_>, keys: &Keys) -> Result<Vec<Key>, Refusal> {
        let selection = if role == Role::Guarded { &self.calls } else { &self.after };
        if !selection.contains(&facts.capability.name) {
            return Ok(Vec::new());
        }
        if role == Role::Guarded
            && let Some(when) = &self.when
            && !when.holds(facts).map_err(|refusal| self.attach_name(refusal))?
        {
            return Ok(Vec::new());
        }
        // A `provenance` rule has no state. It needs one key only to count as matched.
        if self.provenance().is_some() {
            return Ok(vec![self.kind.name_and_namespace().1.key(0)]);
        }
        match self.keys_for_values(facts, keys) {
            // A call that could only have unlocked later calls is not refused. It just unlocks
            // nothing.
            Err(_) if self.only_unlocks(role) => Ok(Vec::new()),
            found => found.map_err(|refusal| self.attach_name(refusal)),
        }
    }

    fn keys_for_values(&self, facts: &Facts<'_>, keys: &Keys) -> Result<Vec<Key>, Refusal> {
        // These follow one object from call to call, or one series of errors.
        let takes_one =
            matches!(self.kind, RuleKind::Fresh(_) | RuleKind::Reconcile | RuleKind::Breaker(_));
        let (limit, mut found) = (if takes_one { 1 } else { MAX_KEYS_PER_CALL }, Vec::new());
        loop {
            let (mut parts, count) = self.nth_key_parts(
                self.sorted_by_entries(),
                found.len(),
                facts,
                self.id_matching(),
            )?;
            if count > limit {
                return Err(too_many_values(limit));
            }
            // The marker keeps this key distinct from legacy keys, whose values may be in another order.
            if self.by.len() > 1 {
                parts.insert(0, "sorted".to_owned());
            }
            found.push(self.kind.name_and_namespace().1.key(keys.digest(parts)));
            if found.len() == count {
                return Ok(found);
            }
        }
    }

    /// The account for the chain's entries. It is the end user's if they can cause any number of them.
    pub(crate) fn account(&self, chain: &Chain, keys: &Keys) -> Name {
        // A `provenance` rule has no entries, so any account will do.
        if self.provenance().is_some() {
            return chain.origin.clone();
        }
        let is_unbounded = self.by.iter().any(|by| matches!(by, By::Task | By::Argument(_)));
        let subject = chain.user.subject.as_ref().filter(|_| is_unbounded);
        user_account(&rule_account(&chain.origin, &self.name), subject, keys)
    }

    /// Whether a call in this role can make the rule keep more.
    pub fn may_add_state(&self, role: Role) -> bool {
        match self.kind {
            RuleKind::Risk(_) | RuleKind::Provenance(_) | RuleKind::Approval => false,
            RuleKind::Requires(_) | RuleKind::NotAfter(_) => role == Role::Prior,
            RuleKind::Reconcile => role == Role::Guarded,
            _ => true,
        }
    }

    /// Whether the rule would allow no more if it forgot a call in this role.
    pub(crate) fn only_unlocks(&self, role: Role) -> bool {
        role == Role::Prior && !matches!(self.kind, RuleKind::NotAfter(_))
    }

    /// Whether losing state (earlier calls, or the use of an approval) would make the rule let more
    /// through.
    pub(crate) fn depends_on_stored_state(&self) -> bool {
        let tolerates_state_loss =
            matches!(self.kind, RuleKind::Concurrency(_) | RuleKind::Risk(_));
        match self.then {
            Then::Deny => !tolerates_state_loss,
            Then::Approve(_) => true,
            Then::Log => false,
        }
    }

    /// Applies the rule to a call. An error means that the rule cannot be applied, and no approval
    /// can override that.
    pub fn apply(&self, role: Role, context: &RuleContext<'_>) -> Result<RuleResult, Refusal> {
        let result = match (&self.kind, role) {
            (RuleKind::Requires(requires), Role::Prior) => Ok(requires.record_prior(context)),
            (RuleKind::NotAfter(not_after), Role::Prior) => Ok(not_after.record_prior(context)),
            (RuleKind::Fresh(fresh), Role::Prior) => Ok(fresh.record_prior(context)),
            (RuleKind::Reconcile, Role::Prior) => Ok(reconcile::record_prior(context)),
            (RuleKind::Rate(rate), _) => Ok(rate.check(context)),
            (RuleKind::Concurrency(concurrency), _) => Ok(concurrency.check(context)),
            (RuleKind::Budget(budget), _) => budget.check(context),
            (RuleKind::Conflict(conflict), _) => Ok(conflict.check(context)),
            (RuleKind::Requires(requires), _) => Ok(requires.check(context)),
            (RuleKind::NotAfter(not_after), _) => Ok(not_after.check(context)),
            (RuleKind::Fresh(fresh), _) => fresh.check(context),
            (RuleKind::Breaker(breaker), _) => Ok(breaker.check(context)),
            (RuleKind::Reconcile, _) => Ok(reconcile::check(context)),
            (RuleKind::Risk(risk), _) => Ok(risk.check(context)),
            (RuleKind::Provenance(provenance), _) => Ok(provenance.check(context)),
            (RuleKind::Approval, _) => Ok(RuleResult::default().deny_if(true, || {
                let cause = format!(
                    "this call of `{}` needs a person's approval",
                    context.facts.capability.name
                );
                Refusal::new(Code::ApprovalRequired, cause)
            })),
        };
        let result = result.map_err(|refusal| self.attach_name(refusal))?;
        Ok(RuleResult { denial: result.denial.map(|refusal| self.attach_name(refusal)), ..result })
    }

    /// How long after a call's first round its later rounds are not counted again.
    pub(crate) fn round_exemption_period(&self) -> Duration {
        match (&self.kind, &self.then) {
            (RuleKind::Rate(Rate { per, .. }) | RuleKind::Budget(Budget { per, .. }), _) => *per,
            (
                RuleKind::Conflict(Conflict { within }) | RuleKind::Fresh(Fresh { within, .. }),
                _,
            ) => *within,
            (RuleKind::Approval | RuleKind::Risk(_), Then::Approve(settings)) => settings.expires,
            _ => Duration::ZERO,
        }
    }

    pub fn approval_settings(&self) -> Option<&ApprovalSettings> {
        match &self.then {
            Then::Approve(settings) => Some(settings),
            Then::Deny | Then::Log => None,
        }
    }

    pub fn provenance(&self) -> Option<&Provenance> {
        if let RuleKind::Provenance(provenance) = &self.kind { Some(provenance) } else { None }
    }

    fn id_matching(&self) -> IdMatching {
        if matches!(self.kind, RuleKind::Requires(_)) {
            IdMatching::Exact
        } else {
            IdMatching::Loose
        }
    }

    fn sorted_by_entries(&self) -> Vec<&By> {
        let mut by: Vec<_> = self.by.iter().collect();
        by.sort_by_key(|by| by.sort_key());
        by
    }

    /// The parts of the call's only state key.
    fn key_parts<'a>(
        &self,
        by: impl IntoIterator<Item = &'a By>,
        facts: &Facts<'_>,
        matching: IdMatching,
    ) -> Result<Vec<String>, Refusal> {
        match self.nth_key_parts(by, 0, facts, matching)? {
            (parts, 1) => Ok(parts),
            _ => Err(too_many_values(1)),
        }
    }

    /// The parts of one state key: the rule's kind and name, and a value for each of `by`. Also returns
    /// how many combinations of values the call has.
    fn nth_key_parts<'a>(
        &self,
        by: impl IntoIterator<Item = &'a By>,
        number: usize,
        facts: &Facts<'_>,
        matching: IdMatching,
    ) -> Result<(Vec<String>, usize), Refusal> {
        let mut parts =
            vec![self.kind.name_and_namespace().0.to_owned(), String::from(&*self.name)];
        let mut count = 1_usize;
        for by in by {
            count =
                count.saturating_mul(by.append_to(&mut parts, number / count, facts, matching)?);
        }
        Ok((parts, count))
    }

    /// The capabilities in `after`, formatted for a refusal message.
    fn format_after(&self) -> String {
        const MAX_NAMES: usize = 3;
        let mut names: Vec<_> = self.after.iter().map(|name| format!("`{name}`")).collect();
        names.sort();
        let others = if names.len() > MAX_NAMES {
            " or another capability in the rule's `after`"
        } else {
            ""
        };
        names.truncate(MAX_NAMES);
        names.join(" or ") + others
    }

    fn attach_name(&self, refusal: Refusal) -> Refusal {
        Refusal { rule: Some(self.name.clone()), ..refusal }
    }
}

fn too_many_values(limit: usize) -> Refusal {
    let cause = format!(
        "a rule counts by an argument, which may have at most {} in one call",
        pluralize(limit, "value")
    );
    Refusal::new(Code::InvalidParam, cause)
}

impl RuleKind {
    /// The kind's name and namespace. The name is part of each key, so a rule that changes its kind
    /// starts with empty state.
    fn name_and_namespace(&self) -> (&'static str, Namespace) {
        match self {
            Self::Rate(_) => ("rate", Namespace::Rate),
            Self::Concurrency(_) => ("concurrency", Namespace::Slots),
            Self::Budget(_) => ("budget", Namespace::Rule),
            Self::Conflict(_) => ("conflict", Namespace::Rule),
            Self::Requires(_) => ("requires", Namespace::Rule),
            Self::NotAfter(_) => ("not_after", Namespace::Rule),
            Self::Fresh(_) => ("fresh", Namespace::Rule),
            Self::Breaker(_) => ("breaker", Namespace::Rule),
            Self::Reconcile => ("reconcile", Namespace::UnknownWrites),
            Self::Risk(_) => ("risk", Namespace::Rule),
            Self::Provenance(_) => ("provenance", Namespace::Rule),
            Self::Approval => ("approval", Namespace::Rule),
        }
    }
}
