//! Decides MCP subscriptions and completions. Each reveals something about a resource or a prompt,
//! so it is treated as a read of it.

use std::sync::Arc;

use super::evaluate::MatchedRule;
use super::{CallRequest, Evaluation, ResolvedCall};
use crate::call::Call;
use crate::refusal::Refusal;
use crate::rules::{Role, RuleKind, Then};

impl Evaluation {
    pub(super) fn authorize_implied_reads(&mut self) -> Result<(), Refusal> {
        for call in std::mem::take(&mut self.resolved.request.call.implied_reads) {
            let mut implied_read = self.resolved.with_call(call).evaluate();
            if let Some(refusal) =
                implied_read.hard_denial.take().or(implied_read.policy_denial.take())
            {
                self.clauses = implied_read.clauses;
                return Err(refusal);
            }
            if let Some(capability) = &implied_read.capability
                && implied_read.checks_replies()
            {
                return Err(Refusal::not_allowed(format!(
                    "`{}` has a `reply_when`, so it can only be read directly, not subscribed to or completed",
                    capability.name
                )));
            }
            for matched in std::mem::take(&mut implied_read.matched_rules)
                .into_iter()
                .filter(applies_to_implied_read)
            {
                // A request counts once, even if several of its implied reads share a rule's key.
                let is_same = |other: &MatchedRule| {
                    (other.role, other.key.as_ref().ok())
                        == (matched.role, matched.key.as_ref().ok())
                        && Arc::ptr_eq(&other.rule, &matched.rule)
                        && matched.rule.provenance().is_none()
                };
                let Some(earlier) = self.matched_rules.iter().find(|other| is_same(other)) else {
                    self.matched_rules.push(MatchedRule {
                        implied_read: Some(self.implied_reads.len()),
                        ..matched
                    });
                    continue;
                };
                let name = |implied_read: &Evaluation| {
                    implied_read.capability.as_ref().map(|own| own.name.clone())
                };
                let differs =
                    earlier.implied_read.and_then(|it| self.implied_reads.get(it)).and_then(name)
                        != name(&implied_read);
                let interact = match matched.rule.kind {
                    RuleKind::Conflict(_) => differs,
                    RuleKind::Budget(_) => true,
                    _ => false,
                };
                if interact && !matches!(matched.rule.then, Then::Log) {
                    let cause = "a rule cannot decide these subscriptions together, so send a \
                                 separate request for each";
                    return Err(Refusal {
                        rule: Some(matched.rule.name.clone()),
                        ..Refusal::not_allowed(cause)
                    });
                }
            }
            self.implied_reads.push(implied_read);
        }
        Ok(())
    }
}

/// Whether the rule applies to an implied read. Rules about how a call runs and ends do not.
/// Nothing is really read, so an implied read never satisfies the `after` of a `requires`.
fn applies_to_implied_read(matched: &MatchedRule) -> bool {
    match matched.rule.kind {
        RuleKind::Concurrency(_)
        | RuleKind::Breaker(_)
        | RuleKind::Reconcile
        | RuleKind::Fresh(_) => false,
        RuleKind::NotAfter(_) => true,
        _ => matched.role == Role::Guarded,
    }
}

impl ResolvedCall {
    fn with_call(&self, call: Call) -> Self {
        let request = &self.request;
        let request = CallRequest {
            policy: Arc::clone(&request.policy),
            environment: Arc::clone(&request.environment),
            keys: Arc::clone(&request.keys),
            id: request.id,
            caller: request.caller.clone(),
            endpoint: Arc::clone(&request.endpoint),
            chain_headers: Default::default(),
            call,
        };
        Self {
            request: Box::new(request),
            parent: self.parent,
            chain: self.chain.clone(),
            chain_error: None,
            earlier_policies: self.earlier_policies.clone(),
            tracer: self.tracer.clone(),
        }
    }
}
