//! Rules: limits that remember earlier calls.
//!
//! A rule never changes the state itself. It returns a [`RuleResult`], which says whether the call
//! violates it, what to change if the call is admitted, and what to change when the call completes.

mod breaker;
mod budget;
mod by;
mod concurrency;
mod conflict;
mod former;
mod fresh;
mod not_after;
mod rate;
mod reconcile;
mod requires;
mod risk;
mod ruling;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(crate) use self::breaker::{Breaker, BreakerCount, Streak};
pub(crate) use self::budget::{Amount, Budget};
use self::by::Spelling;
pub(crate) use self::by::{Argument, By, identity_of};
pub(crate) use self::concurrency::Concurrency;
pub(crate) use self::conflict::Conflict;
pub(crate) use self::former::FormerKeys;
pub(crate) use self::fresh::{Fresh, Version};
pub(crate) use self::not_after::NotAfter;
pub(crate) use self::rate::Rate;
pub(crate) use self::requires::{Permit, Requires};
pub(crate) use self::risk::Risk;
pub(crate) use self::ruling::{Ending, Lesson, Occasion, Ruling};
use crate::config::{Name, Selection};
use crate::keys::Keys;
use crate::policy::{Condition, Facts};
use crate::refusal::{Code, Refusal};
use crate::state::{Key, Shelf};

/// One entry of the configuration's `rules`.
pub(crate) struct Rule {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) calls: Selection,
    /// The earlier calls that the rule tracks. Empty for the kinds that have no `after`.
    pub(crate) after: Selection,
    pub(crate) when: Option<Condition>,
    pub(crate) then: Then,
    pub(crate) by: Vec<By>,
}

/// A rule's `kind`, with the settings of that kind.
pub(crate) enum Kind {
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
    Approval,
}

/// What happens to a call that violates a rule.
pub(crate) enum Then {
    Deny,
    Approve(Terms),
    Log,
}

/// The settings of a rule that requires a person's approval.
pub(crate) struct Terms {
    /// The operators who may approve. Empty means any operator.
    pub(crate) approvers: Vec<Name>,
    pub(crate) expires: Duration,
    /// How long a request is held open.
    pub(crate) wait: Duration,
}

/// Which of a rule's lists a call is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The call is in the rule's `calls`.
    Guarded,
    /// The call is in the rule's `after`.
    Precedent,
}

impl Rule {
    /// The rule's state key for this call, or why the call has none. `None` if the rule does not
    /// apply to the call in this role.
    pub(crate) fn key(
        &self,
        role: Role,
        facts: &Facts<'_>,
        keys: &Keys,
    ) -> Option<Result<Key, Refusal>> {
        let selection = if role == Role::Guarded { &self.calls } else { &self.after };
        if !selection.contains(&facts.capability.name) {
            return None;
        }
        if role == Role::Guarded
            && let Some(when) = &self.when
        {
            match when.holds(facts) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(refusal) => return Some(Err(self.blame(refusal))),
            }
        }
        match self.key_parts(self.by_in_order(), facts, self.spelling()) {
            Ok(mut parts) => {
                // The marker keeps this key distinct from legacy keys, whose values may be in
                // another order.
                if self.by.len() > 1 {
                    parts.insert(0, "sorted".to_owned());
                }
                Some(Ok(self.kind.name_and_shelf().1.key(keys.digest(parts))))
            }
            // A call that could only have unlocked later calls is not refused. It just unlocks
            // nothing.
            Err(_) if role == Role::Precedent && !matches!(self.kind, Kind::NotAfter(_)) => None,
            Err(refusal) => Some(Err(self.blame(refusal))),
        }
    }

    /// Whether losing state (earlier calls, or the use of an approval) would make the rule let more
    /// through.
    pub(crate) fn needs_its_memory(&self) -> bool {
        let forgets_safely = matches!(self.kind, Kind::Concurrency(_) | Kind::Risk(_));
        match self.then {
            Then::Deny => !forgets_safely,
            Then::Approve(_) => true,
            Then::Log => false,
        }
    }

    /// Applies the rule to a call. An error means that the rule cannot be applied, and no approval
    /// can override that.
    pub(crate) fn rule(&self, role: Role, at: &Occasion<'_>) -> Result<Ruling, Refusal> {
        let ruling = match (&self.kind, role) {
            (Kind::Requires(requires), Role::Precedent) => Ok(requires.learn(at)),
            (Kind::NotAfter(not_after), Role::Precedent) => Ok(not_after.learn(at)),
            (Kind::Fresh(fresh), Role::Precedent) => Ok(fresh.learn(at)),
            (Kind::Reconcile, Role::Precedent) => Ok(reconcile::learn(at)),
            (Kind::Rate(rate), _) => Ok(rate.check(at)),
            (Kind::Concurrency(concurrency), _) => Ok(concurrency.check(at)),
            (Kind::Budget(budget), _) => budget.check(at),
            (Kind::Conflict(conflict), _) => Ok(conflict.check(at)),
            (Kind::Requires(requires), _) => Ok(requires.check(at)),
            (Kind::NotAfter(not_after), _) => Ok(not_after.check(at)),
            (Kind::Fresh(fresh), _) => fresh.check(at),
            (Kind::Breaker(breaker), _) => Ok(breaker.check(at)),
            (Kind::Reconcile, _) => Ok(reconcile::check(at)),
            (Kind::Risk(risk), _) => Ok(risk.check(at)),
            (Kind::Approval, _) => Ok(Ruling::default().objecting(true, || {
                let cause = format!(
                    "this call of `{}` needs a person's approval",
                    at.facts.capability.name
                );
                Refusal::new(Code::ApprovalRequired, cause)
            })),
        };
        let ruling = ruling.map_err(|refusal| self.blame(refusal))?;
        Ok(Ruling { objection: ruling.objection.map(|refusal| self.blame(refusal)), ..ruling })
    }

    /// How long after a call's first round its later rounds are not counted again.
    pub(crate) fn covers_rounds_for(&self) -> Duration {
        match (&self.kind, &self.then) {
            (Kind::Rate(Rate { per, .. }) | Kind::Budget(Budget { per, .. }), _) => *per,
            (Kind::Conflict(Conflict { within }) | Kind::Fresh(Fresh { within, .. }), _) => *within,
            (Kind::Approval | Kind::Risk(_), Then::Approve(terms)) => terms.expires,
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn terms(&self) -> Option<&Terms> {
        match &self.then {
            Then::Approve(terms) => Some(terms),
            Then::Deny | Then::Log => None,
        }
    }

    fn spelling(&self) -> Spelling {
        if matches!(self.kind, Kind::Requires(_)) { Spelling::Exact } else { Spelling::Any }
    }

    fn by_in_order(&self) -> Vec<&By> {
        let mut by: Vec<_> = self.by.iter().collect();
        by.sort_by_key(|by| by.rank());
        by
    }

    /// The parts of a state key: the rule's kind and name, and the call's value for each of `by`.
    fn key_parts<'a>(
        &self,
        by: impl IntoIterator<Item = &'a By>,
        facts: &Facts<'_>,
        spelling: Spelling,
    ) -> Result<Vec<String>, Refusal> {
        let mut parts = vec![self.kind.name_and_shelf().0.to_owned(), String::from(&*self.name)];
        for by in by {
            by.append_to(&mut parts, facts, spelling)?;
        }
        Ok(parts)
    }

    /// The capabilities in `after`, formatted for a refusal message.
    fn after_in_words(&self) -> String {
        const NAMED: usize = 3;
        let mut names: Vec<_> = self.after.iter().map(|name| format!("`{name}`")).collect();
        names.sort();
        let others =
            if names.len() > NAMED { " or another capability in the rule's `after`" } else { "" };
        names.truncate(NAMED);
        names.join(" or ") + others
    }

    fn blame(&self, refusal: Refusal) -> Refusal {
        Refusal { rule: Some(self.name.clone()), ..refusal }
    }
}

impl Kind {
    /// The kind's name and namespace. The name is part of each key, so a rule that changes its kind
    /// starts with empty state.
    fn name_and_shelf(&self) -> (&'static str, Shelf) {
        match self {
            Self::Rate(_) => ("rate", Shelf::Rate),
            Self::Concurrency(_) => ("concurrency", Shelf::Slots),
            Self::Budget(_) => ("budget", Shelf::Rule),
            Self::Conflict(_) => ("conflict", Shelf::Rule),
            Self::Requires(_) => ("requires", Shelf::Rule),
            Self::NotAfter(_) => ("not_after", Shelf::Rule),
            Self::Fresh(_) => ("fresh", Shelf::Rule),
            Self::Breaker(_) => ("breaker", Shelf::Rule),
            Self::Reconcile => ("reconcile", Shelf::Doubts),
            Self::Risk(_) => ("risk", Shelf::Rule),
            Self::Approval => ("approval", Shelf::Rule),
        }
    }
}
