//! `risk`: refuses a call that a classifier scores higher than `above`. The gateway fetches the
//! score.

use super::{RuleContext, RuleResult};
use crate::refusal::Refusal;

/// The keys that say how to reach the scorer. The gateway reads their values.
pub(crate) const SCORER_KEYS: &[&str] = &["scorer", "timeout", "headers"];

#[derive(Clone)]
pub struct Risk {
    pub above: f64,
}

impl Risk {
    /// The refusal omits the score, which the caller could use to tune its next attempt.
    pub(super) fn check(&self, context: &RuleContext<'_>) -> RuleResult {
        RuleResult::default().deny_if(context.score.is_none_or(|score| score > self.above), || {
            Refusal::not_allowed(match context.score {
                Some(_) => "this call was scored as too risky",
                None => "the risk of this call could not be scored",
            })
        })
    }
}
