//! Checks a result against `reply_when` before the caller sees it, and keeps it for rules that need
//! it.

use serde_json::Value;

use super::{Flight, Passage};
use crate::policy::Facts;
use crate::refusal::Refusal;

/// The end of the recorded cause when a reply fails its `reply_when`.
pub(crate) const FAILED_REPLY_WHEN: &str = "does not meet its `reply_when`";

/// What the checks of a call's results have found so far.
#[derive(Default)]
pub(super) struct Screen {
    /// The last result, if a rule needs it.
    pub(super) result: Option<Value>,
    pub(super) has_withheld: bool,
    /// What enforce mode would have answered.
    pub(super) would_withhold: Option<Refusal>,
}

impl Flight {
    pub(super) fn reads_results(&self) -> bool {
        self.admitted.duties.need_result || self.passage.args.is_some()
    }

    /// Checks `result` against the capability's `reply_when`. An error means that the reply is
    /// withheld.
    pub(super) fn screen(&mut self, result: Value) -> Result<(), Refusal> {
        let Passage { config, caller, chain, capability, args, .. } = &*self.passage;
        if let Some((capability, args)) = capability.as_ref().zip(args.as_ref())
            && !config.policy.admits_reply(&Facts { caller, capability, args, chain }, &result)
        {
            let cause = format!("the reply of `{}` {FAILED_REPLY_WHEN}", capability.name);
            if !config.is_observing() {
                self.screen.has_withheld = true;
                return Err(Refusal::not_allowed(format!("{cause}, and is withheld")));
            }
            self.screen.would_withhold = Some(Refusal::not_allowed(cause));
        }
        if self.admitted.duties.need_result && !result.is_null() {
            self.screen.result = Some(result);
        }
        Ok(())
    }
}
