//! `concurrency`: at most `limit` calls open at once.

use std::time::Duration;

use super::{CompletionHook, RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Holds};

/// The smallest value of `Retry-After`, because the gateway cannot know when an open call will end.
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Concurrency {
    pub limit: usize,
}

impl Concurrency {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        let (key, hold) = (context.key, context.new_hold());
        let holds = context.state.holds(key, context.now).iter();
        let mut open: Vec<_> =
            holds.filter(|hold| context.state.is_in_flight(hold, context.now)).cloned().collect();
        let is_full = open.len() >= self.limit;
        open.push(hold);
        let take_slot = Change::set(key, context.account, Holds(open));
        RuleResult::new(Some(take_slot), CompletionHook::ReleaseSlot { key, call: context.call })
            .deny_if(is_full, || {
                let cause = format!("the limit of {} open calls is reached", self.limit);
                Refusal { retry_after: Some(RETRY_AFTER), ..Refusal::new(Code::RateLimited, cause) }
            })
    }
}
