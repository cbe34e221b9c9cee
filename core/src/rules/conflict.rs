//! `conflict`: refuses a call if a different capability in `calls` was called in the last `within`.

use std::time::Duration;

use super::{RuleContext, RuleResult};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

#[derive(Clone)]
pub struct Conflict {
    pub within: Duration,
}

impl Conflict {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        let capability = &context.facts.capability.name;
        let other =
            context.marks().filter_map(|mark| mark.label.as_ref()).find(|name| *name != capability);
        let denial = other.map(|other| {
            let within = text::format_duration(self.within);
            let cause =
                format!("`{capability}` conflicts with a call of `{other}` in the last {within}");
            Refusal::new(Code::BusinessConflict, cause)
        });
        let mark = Mark::with_duration(self.within, context.now, Some(capability.clone()));
        RuleResult { denial, ..RuleResult::count_call(context, mark) }
    }
}
