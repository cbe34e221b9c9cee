//! `requires`: refuses the calls in `calls` until one in `after` has succeeded.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{RuleContext, RuleResult};
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::state::Change;
use crate::text;

pub(crate) struct Requires {
    pub(crate) within: Duration,
}

/// Records that a call in `after` succeeded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PriorSuccess {
    since: Time,
    pub(crate) until: Time,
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
        let within = self.within;
        let record_success = Change::edit(context.key, context.origin(), move |success, now| {
            *success = Some(PriorSuccess { since: now, until: now + within });
        });
        RuleResult::new(None, move |completion| {
            completion.is_success.then(|| record_success.clone())
        })
    }
}
