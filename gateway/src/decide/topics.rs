//! Decides MCP subscriptions and completions. Each reveals something about a resource or a prompt,
//! so it is treated as a read of it.

use std::sync::Arc;

use super::review::Stake;
use super::{Case, Review, Traced};
use crate::call::Call;
use crate::refusal::Refusal;
use crate::rules::{Kind, Role, Then};

impl Review {
    pub(super) fn authorize_topics(&mut self) -> Result<(), Refusal> {
        for call in std::mem::take(&mut self.traced.case.call.about) {
            let mut topic = self.traced.with_call(call).review();
            if let Some(refusal) = topic.bar.take().or(topic.objection.take()) {
                self.clauses = topic.clauses;
                return Err(refusal);
            }
            if let Some(capability) = &topic.capability
                && topic.screens_replies()
            {
                return Err(Refusal::not_allowed(format!(
                    "`{}` has a `reply_when`, so it can only be read directly, not subscribed to or completed",
                    capability.name
                )));
            }
            for stake in std::mem::take(&mut topic.stakes).into_iter().filter(is_about_access) {
                // A request counts once, even if several of its implied reads share a rule's key.
                let is_same = |other: &Stake| {
                    (other.role, other.key.as_ref().ok()) == (stake.role, stake.key.as_ref().ok())
                        && Arc::ptr_eq(&other.rule, &stake.rule)
                };
                let Some(earlier) = self.stakes.iter().find(|other| is_same(other)) else {
                    self.stakes.push(Stake { topic: Some(self.topics.len()), ..stake });
                    continue;
                };
                let name = |topic: &Review| topic.capability.as_ref().map(|own| own.name.clone());
                let differs =
                    earlier.topic.and_then(|it| self.topics.get(it)).and_then(name) != name(&topic);
                let interact = match stake.rule.kind {
                    Kind::Conflict(_) => differs,
                    Kind::Budget(_) => true,
                    _ => false,
                };
                if interact && !matches!(stake.rule.then, Then::Log) {
                    let cause = "a rule cannot decide these subscriptions together, so send a \
                                 separate request for each";
                    return Err(Refusal {
                        rule: Some(stake.rule.name.clone()),
                        ..Refusal::not_allowed(cause)
                    });
                }
            }
            self.topics.push(topic);
        }
        Ok(())
    }
}

/// Whether the rule applies to an implied read. Rules about how a call runs and ends do not.
/// Nothing is really read, so an implied read never satisfies the `after` of a `requires`.
fn is_about_access(stake: &Stake) -> bool {
    match stake.rule.kind {
        Kind::Concurrency(_) | Kind::Breaker(_) | Kind::Reconcile | Kind::Fresh(_) => false,
        Kind::NotAfter(_) => true,
        _ => stake.role == Role::Guarded,
    }
}

impl Traced {
    fn with_call(&self, call: Call) -> Self {
        let case = &self.case;
        let case = Case {
            config: Arc::clone(&case.config),
            keys: Arc::clone(&case.keys),
            id: case.id,
            caller: case.caller.clone(),
            endpoint: Arc::clone(&case.endpoint),
            presented: Default::default(),
            call,
        };
        Self { case: Box::new(case), parent: self.parent, chain: self.chain.clone(), fault: None }
    }
}
