//! Checks a result against `reply_when` before the caller sees it, and keeps it for rules that need
//! it.

use reachgate_core::cedar::Facts;
use reachgate_core::record::FAILED_REPLY_WHEN;
use reachgate_core::refusal::Refusal;
use serde_json::Value;

use super::{CallContext, InFlightCall};

/// What the checks of a call's results have found so far.
#[derive(Default)]
pub(super) struct ResultChecks {
    /// The last result, if a rule needs it.
    pub(super) result: Option<Value>,
    pub(super) has_withheld: bool,
    /// What enforce mode would have answered.
    pub(super) would_withhold: Option<Refusal>,
}

impl InFlightCall {
    /// Whether the capability has a `reply_when`.
    pub(crate) fn checks_replies(&self) -> bool {
        self.context.args.is_some()
    }

    /// Whether a `reply_when` or a rule needs the content of the reply.
    pub(crate) fn reads_results(&self) -> bool {
        self.admitted.obligations.needs_result || self.checks_replies()
    }

    /// Checks `result` against the capability's `reply_when`. An error means that the reply is
    /// withheld.
    pub(crate) fn check_result(&mut self, result: Value) -> Result<(), Refusal> {
        let CallContext { deployment, caller, chain, capability, args, .. } = &*self.context;
        if let Some((capability, args)) = capability.as_ref().zip(args.as_ref())
            && !deployment
                .policy
                .authorizer
                .admits_reply(&Facts { caller, capability, args, chain }, &result)
        {
            let cause = format!("the reply of `{}` {FAILED_REPLY_WHEN}", capability.name);
            if !deployment.policy.is_observing() {
                self.result_checks.has_withheld = true;
                return Err(Refusal::not_allowed(format!("{cause}, and is withheld")));
            }
            self.result_checks.would_withhold = Some(Refusal::not_allowed(cause));
        }
        if self.admitted.obligations.needs_result && !result.is_null() {
            self.result_checks.result = Some(result);
        }
        Ok(())
    }
}
