//! Applies every matched rule to a call and combines the results.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Evaluation;
use super::evaluate::MatchedRule;
use crate::decide::ResolvedCall;
use crate::id::{Name, Time};
use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
use crate::rules::{Completion, CompletionHook, Role, Rule, RuleContext, RuleKind, Then};
use crate::state::{BreakerTicket, Change, Full, Key, Pool, State};

/// The combined results of the rules. The changes are committed only if the call is admitted.
#[derive(Default)]
pub(super) struct PendingChanges {
    pub(super) refusal: Option<Refusal>,
    /// The `then: approve` rules that the call violates, each with its reason.
    pub(super) approval_rules: Vec<(Arc<Rule>, Refusal)>,
    /// The `then: log` rules that the call violates.
    pub(super) flagged: Vec<Name>,
    pub(super) changes: Vec<Change>,
    pub(super) obligations: Obligations,
    /// The keys of the cells in which the call has a hold.
    pub(super) holds: Vec<Key>,
    /// The name of a rule for each unit of state that the call may add.
    pub(super) growth: Vec<Name>,
}

/// What the gateway must do for the rules when the call completes.
#[derive(Default, Serialize, Deserialize)]
pub struct Obligations {
    pub hooks: Vec<CompletionHook>,
    /// Whether a completion hook needs the content of the reply.
    pub needs_result: bool,
    /// The breakers that an error could open.
    pub breakers: Vec<BreakerTicket>,
}

impl Obligations {
    /// The changes to make for a call that completed in this way.
    pub fn changes(&self, completion: &Completion<'_>, keys: &Keys) -> Vec<Change> {
        self.hooks.iter().filter_map(|hook| hook.run(completion, keys)).collect()
    }
}

impl Evaluation {
    /// Applies the matched rules. If the call is a later round of an earlier call, `first_round` is
    /// when the first round was admitted.
    pub(super) fn apply_rules(
        &self,
        state: &State,
        now: Time,
        first_round: Option<Time>,
    ) -> PendingChanges {
        let mut pending = PendingChanges::default();
        let request = &self.resolved.request;
        // A later round is free only while the first still counts, or rounds could be saved up.
        let has_counted = |matched: &&MatchedRule| {
            // An approval and a score cover only the answers that were shown.
            let depends_on_answers =
                matches!(matched.rule.kind, RuleKind::Approval | RuleKind::Risk(_));
            matched.role == Role::Guarded
                && (!depends_on_answers || request.call.answers.is_empty())
                && first_round
                    .is_some_and(|first| now < first + matched.rule.round_exemption_period())
        };
        for MatchedRule { rule, role, key, account, implied_read, .. } in
            self.matched_rules.iter().filter(|it| !has_counted(it))
        {
            let evaluation = implied_read
                .and_then(|implied_read| self.implied_reads.get(implied_read))
                .unwrap_or(self);
            let Some(facts) = evaluation.facts() else { continue };
            if *role == Role::Guarded
                && rule.depends_on_stored_state()
                && let Err(refusal) = state.check_not_lost(now)
            {
                pending.add_violation(
                    rule,
                    Refusal { rule: Some(rule.name.clone()), ..refusal },
                    false,
                );
                continue;
            }
            let score =
                self.scores.iter().find(|(name, _)| *name == rule.name).and_then(|(_, s)| *s);
            let (call, scrubber, keys) = (request.id, &request.environment.scrubber, &request.keys);
            let limit = request.policy.limits.state_per_rule;
            let may_grow =
                rule.may_add_state(*role) && key.as_ref().is_ok_and(|key| state.may_grow(*key));
            let account = &if may_grow {
                state.account_to_charge(Pool::Rules, account, limit)
            } else {
                account.clone()
            };
            let applied = key.clone().and_then(|key| {
                let context = RuleContext {
                    rule,
                    key,
                    account,
                    call,
                    facts: &facts,
                    score,
                    untrusted_argument: evaluation.untrusted_argument(&rule.name),
                    scrubber,
                    keys,
                    state,
                    now,
                };
                if let RuleKind::Breaker(breaker) = &rule.kind {
                    pending.obligations.breakers.push(breaker.ticket_for(&context));
                }
                Ok((key, rule.apply(*role, &context)?))
            });
            let (key, result) = match applied {
                Ok(applied) => applied,
                Err(refusal) => {
                    pending.add_violation(rule, refusal, false);
                    continue;
                }
            };
            if let Some(denial) = result.denial {
                pending.add_violation(rule, denial, true);
            }
            if may_grow && result.hook.is_some() {
                pending.growth.push(rule.name.clone());
                let needed = pending.growth.iter().filter(|name| **name == rule.name).count();
                if let Err(full) = state.check_room(Pool::Rules, account, limit, needed) {
                    // A rule that only logs, or a call that only unlocks others, can go uncounted.
                    if !matches!(rule.then, Then::Log) && !rule.only_unlocks(*role) {
                        pending.add_violation(rule, self.no_room(rule, full), false);
                    }
                    continue;
                }
            }
            pending.changes.extend(result.change);
            let Some(hook) = result.hook else { continue };
            pending.obligations.hooks.push(hook);
            match (&rule.kind, role) {
                (RuleKind::Reconcile, Role::Prior) => {}
                (RuleKind::Reconcile | RuleKind::Concurrency(_), _) => pending.holds.push(key),
                (RuleKind::Fresh(_), Role::Prior) => pending.obligations.needs_result = true,
                _ => {}
            }
        }
        pending
    }

    fn no_room(&self, rule: &Rule, full: Full) -> Refusal {
        let ResolvedCall { chain, request, .. } = &self.resolved;
        let (origin, limit) = (&chain.origin, request.policy.limits.state_per_rule);
        let cause = match full {
            Full::Account => {
                format!("the rule's state for `{origin}` has reached its limit of {limit}")
            }
            Full::UserShare => {
                format!("this end user has used up their share of the rule's state for `{origin}`")
            }
        };
        Refusal { rule: Some(rule.name.clone()), ..Refusal::new(Code::Unavailable, cause) }
    }
}

impl PendingChanges {
    fn add_violation(&mut self, rule: &Arc<Rule>, refusal: Refusal, is_approvable: bool) {
        // Keeps the refusal that lasts longest, so that nobody is told to retry in vain.
        let lasts = |refusal: &Refusal| (!refusal.retryable, refusal.retry_after);
        match rule.then {
            Then::Log if self.flagged.contains(&rule.name) => {}
            Then::Log => self.flagged.push(rule.name.clone()),
            Then::Approve(_)
                if is_approvable
                    && self.approval_rules.iter().any(|(known, _)| Arc::ptr_eq(known, rule)) => {}
            Then::Approve(_) if is_approvable => {
                self.approval_rules.push((Arc::clone(rule), refusal))
            }
            _ if self.refusal.as_ref().is_some_and(|kept| lasts(&refusal) <= lasts(kept)) => {}
            _ => self.refusal = Some(refusal),
        }
    }
}
