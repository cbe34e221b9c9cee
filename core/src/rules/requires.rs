//! `requires`: refuses the calls in `calls` until one in `after` has succeeded.

use std::time::Duration;

use super::{CompletionHook, RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::{Change, PriorSuccess};
use crate::text;

#[derive(Clone)]
pub struct Requires {
    pub within: Duration,
}

impl Requires {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        // A reload may have shortened `within`.
        let is_met = context
            .cell::<PriorSuccess>()
            .is_some_and(|success| context.now < success.since + self.within);
        RuleResult::default().deny_if(!is_met, || {
            let cause = format!(
                "`{}` needs a successful call of {} first, within {}",
                context.facts.capability.name,
                context.rule.format_after(),
                text::format_duration(self.within)
            );
            Refusal::new(Code::BusinessConflict, cause)
        })
    }

    pub(super) fn record_prior(&self, context: &RuleContext<'_>) -> RuleResult {
        let change = Change::record_success(context.key, context.account, self.within);
        RuleResult::new(None, CompletionHook::OnSuccess(change))
    }
}
