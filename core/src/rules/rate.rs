//! `rate`: at most `limit` calls in any window of length `per`.

use std::time::Duration;

use super::{RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

#[derive(Clone)]
pub struct Rate {
    pub limit: u64,
    pub per: Duration,
}

impl Rate {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        let cause = || {
            let per = text::format_duration(self.per);
            format!("the limit of {} calls in {per} is used up", self.limit)
        };
        spend(context, 1, self.limit.into(), self.per, cause)
    }
}

/// Counts `amount`, and reports a violation if that brings the window's total above `limit`.
pub(super) fn spend(
    context: &RuleContext<'_>,
    amount: u128,
    limit: u128,
    per: Duration,
    cause: impl FnOnce() -> String,
) -> RuleResult {
    let mut total = context.state.total(context.key, context.now).saturating_add(amount);
    let result = match amount {
        0 => RuleResult::default(),
        _ => RuleResult::count_call(
            context,
            Mark { amount, ..Mark::with_duration(per, context.now, None) },
        ),
    };
    result.deny_if(total > limit, || {
        let freeing_mark = context.marks().find(|mark| {
            total = total.saturating_sub(mark.amount);
            total <= limit
        });
        let retry_after = freeing_mark.map(|mark| mark.expires.since(context.now).min(per));
        Refusal {
            retryable: retry_after.is_some(),
            retry_after,
            ..Refusal::new(Code::RateLimited, cause())
        }
    })
}
