//! `reconcile`: no write while an earlier one is in flight or of unknown outcome.
//!
//! A write takes a hold when it is admitted, and only a success or a refusal releases it. So if the
//! gateway dies, the write's outcome stays unknown without any further step.

use super::by::IdMatching;
use super::{CompletionHook, RuleContext, RuleResult};
use crate::keys::Digest;
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Hold, HoldSource};

pub(super) fn check(context: &RuleContext<'_>) -> RuleResult {
    let (key, call) = (context.key, context.call);
    let source = HoldSource {
        rule: context.rule.name.clone(),
        capability: context.facts.capability.name.clone(),
        task: context.scrubber.scrub_name(&context.facts.chain.task),
        time: context.now,
        exactly: exact_values_digest(context),
    };
    let hold = Change::hold(
        key,
        context.account,
        Hold { origins: Some(Box::new(source)), ..context.new_hold() },
    );
    let result = RuleResult::new(Some(hold), CompletionHook::EndTrackedWrite { key, call });
    let denial = context.state.holds(key, context.now).first().map(|earlier| {
        let cause =
            match (context.state.is_in_flight(earlier, context.now), context.rule.after.is_empty())
            {
                (true, _) => "is still in flight".to_owned(),
                (false, true) => {
                    "may or may not have taken effect, and an operator has to clear it".to_owned()
                }
                (false, false) => format!(
                    "may or may not have taken effect, and {} has not succeeded since",
                    context.rule.format_after()
                ),
            };
        Refusal::new(Code::OutcomeUnknown, format!("the earlier call {} {cause}", earlier.call))
    });
    RuleResult { denial, ..result }
}

/// Lets a successful read clear the writes that had already ended when it began.
pub(super) fn record_prior(context: &RuleContext<'_>) -> RuleResult {
    let has_same_values = |hold: &&Hold| {
        let written = hold.origins.as_ref().and_then(|source| source.exactly);
        written.is_none() || written == exact_values_digest(context)
    };
    let holds = context.state.holds(context.key, context.now).iter().filter(has_same_values);
    let ended: Vec<_> = holds
        .filter(|hold| !context.state.is_in_flight(hold, context.now))
        .map(|h| h.call)
        .collect();
    if ended.is_empty() {
        return RuleResult::default();
    }
    RuleResult::new(None, CompletionHook::OnSuccess(Change::release(context.key, ended)))
}

fn exact_values_digest(context: &RuleContext<'_>) -> Option<Digest> {
    let parts =
        context.rule.key_parts(context.rule.sorted_by_entries(), context.facts, IdMatching::Exact);
    parts.ok().map(|parts| context.keys.digest(parts))
}
