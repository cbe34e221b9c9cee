//! Applies every matched rule to a call and combines the results.

use std::sync::Arc;

use super::Review;
use super::review::Stake;
use crate::config::Name;
use crate::id::Time;
use crate::refusal::Refusal;
use crate::rules::{BreakerCount, Kind, Lesson, Occasion, Role, Rule, Then};
use crate::state::{Change, Key, State};

/// The combined results of the rules. The changes are committed only if the call is admitted.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) refusal: Option<Refusal>,
    /// The `then: approve` rules that the call violates, each with its reason.
    pub(super) asks: Vec<(Arc<Rule>, Refusal)>,
    /// The `then: log` rules that the call violates.
    pub(super) flagged: Vec<Name>,
    pub(super) changes: Vec<Change>,
    pub(super) duties: Duties,
    /// The keys of the cells in which the call has a hold.
    pub(super) holds: Vec<Key>,
    /// How much more of its origin's quota the call may use.
    pub(super) growth: usize,
}

/// What the gateway must do for the rules when the call completes.
#[derive(Default)]
pub(crate) struct Duties {
    pub(crate) lessons: Vec<Lesson>,
    /// Whether a completion hook needs the content of the reply.
    pub(crate) need_result: bool,
    /// The breakers that an error could open.
    pub(crate) breakers: Vec<BreakerCount>,
}

impl Review {
    /// Applies the matched rules. If the call is a later round of an earlier call, `first_round` is
    /// when the first round was admitted.
    pub(super) fn tally(&self, state: &State, now: Time, first_round: Option<Time>) -> Tally {
        let mut tally = Tally::default();
        let case = &self.traced.case;
        // A later round is free only while the first still counts, or rounds could be saved up.
        let has_counted = |stake: &&Stake| {
            // An approval and a score cover only the answers that were shown.
            let is_judged = matches!(stake.rule.kind, Kind::Approval | Kind::Risk(_));
            stake.role == Role::Guarded
                && (!is_judged || case.call.answers.is_empty())
                && first_round.is_some_and(|first| now < first + stake.rule.covers_rounds_for())
        };
        for Stake { rule, role, key, topic, .. } in self.stakes.iter().filter(|it| !has_counted(it))
        {
            let about = topic.and_then(|topic| self.topics.get(topic)).unwrap_or(self);
            let Some(facts) = about.facts() else { continue };
            if *role == Role::Guarded
                && rule.needs_its_memory()
                && let Err(refusal) = state.check_not_lost(now)
            {
                tally.object(rule, Refusal { rule: Some(rule.name.clone()), ..refusal }, false);
                continue;
            }
            let score =
                self.scores.iter().find(|(name, _)| *name == rule.name).and_then(|(_, s)| *s);
            let (call, config, keys) = (case.id, &*case.config, &case.keys);
            let ruled = key.clone().and_then(|key| {
                let at =
                    Occasion { rule, key, call, facts: &facts, score, config, keys, state, now };
                if let Kind::Breaker(breaker) = &rule.kind {
                    tally.duties.breakers.push(breaker.count_for(&at));
                }
                Ok((key, rule.rule(*role, &at)?))
            });
            let (key, ruling) = match ruled {
                Ok(ruled) => ruled,
                Err(refusal) => {
                    tally.object(rule, refusal, false);
                    continue;
                }
            };
            if let Some(objection) = ruling.objection {
                tally.object(rule, objection, true);
            }
            tally.changes.extend(ruling.change);
            let Some(lesson) = ruling.lesson else { continue };
            tally.duties.lessons.push(lesson);
            match (&rule.kind, role) {
                // This call can only free quota, so a full quota must not refuse it.
                (Kind::Reconcile, Role::Precedent) => continue,
                (Kind::Reconcile | Kind::Concurrency(_), _) => tally.holds.push(key),
                (Kind::Fresh(_), Role::Precedent) => tally.duties.need_result = true,
                _ => {}
            }
            tally.growth += usize::from(state.may_grow(key));
        }
        tally
    }
}

impl Tally {
    fn object(&mut self, rule: &Arc<Rule>, refusal: Refusal, is_approvable: bool) {
        // Keeps the refusal that lasts longest, so that nobody is told to retry in vain.
        let lasts = |refusal: &Refusal| (!refusal.retryable, refusal.retry_after);
        match rule.then {
            Then::Log if self.flagged.contains(&rule.name) => {}
            Then::Log => self.flagged.push(rule.name.clone()),
            Then::Approve(_) if is_approvable => self.asks.push((Arc::clone(rule), refusal)),
            _ if self.refusal.as_ref().is_some_and(|kept| lasts(&refusal) <= lasts(kept)) => {}
            _ => self.refusal = Some(refusal),
        }
    }
}
