//! `breaker`: refuses calls for `cooldown` after the same error occurs `failures` times in a row.

use super::{CompletionHook, RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::{Breaker, BreakerState, BreakerTicket, Change};

impl Breaker {
    pub(crate) fn ticket_for(self, context: &RuleContext<'_>) -> BreakerTicket {
        let is_trial =
            context.cell::<BreakerState>().is_some_and(|state| state.rests_until.is_some());
        let rule = context.rule.name.clone();
        BreakerTicket { rule, key: context.key, breaker: self, call: context.call, is_trial }
    }

    pub(super) fn check(self, context: &RuleContext<'_>) -> RuleResult {
        let open_until = context.cell::<BreakerState>().and_then(|state| state.rests_until);
        let remaining =
            open_until.filter(|until| context.now < *until).map(|until| until.since(context.now));
        let ticket = self.ticket_for(context);
        let starts_test_call = ticket.is_trial && remaining.is_none();
        let start_trial =
            starts_test_call.then(|| Change::open_breaker(context.key, self.cooldown));
        let hook = CompletionHook::CountInBreaker {
            ticket,
            account: context.account.clone(),
            starts_test_call,
        };
        let result = RuleResult::new(start_trial, hook);
        let denial = remaining.map(|remaining| {
            let cause = format!(
                "`{}` failed in the same way {} times in a row, so calls to it are refused for another {} s",
                context.facts.capability.name,
                self.failures,
                remaining.as_millis().div_ceil(1000),
            );
            Refusal::new(Code::CircuitOpen, cause)
        });
        RuleResult { denial, ..result }
    }
}
