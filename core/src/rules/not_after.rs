//! `not_after`: refuses the calls in `calls` once one in `after` has been admitted.

use std::time::Duration;

use super::{RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

#[derive(Clone)]
pub struct NotAfter {
    pub within: Duration,
}

impl NotAfter {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        let denial = context.marks().find_map(|mark| mark.label.as_ref()).map(|earlier| {
            let (capability, within) =
                (&context.facts.capability.name, text::format_duration(self.within));
            let cause =
                format!("`{capability}` may not follow a call of `{earlier}` within {within}");
            Refusal::new(Code::BusinessConflict, cause)
        });
        RuleResult { denial, ..RuleResult::default() }
    }

    /// Records a call in `after` as soon as it is admitted, because a reply that breaks off may
    /// still have been read.
    pub(super) fn record_prior(&self, context: &RuleContext<'_>) -> RuleResult {
        RuleResult::count_call(
            context,
            Mark::with_duration(
                self.within,
                context.now,
                Some(context.facts.capability.name.clone()),
            ),
        )
    }
}
