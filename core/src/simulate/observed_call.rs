//! A call as the gateway classified it, with its arguments unredacted.

use std::fmt;
use std::sync::Arc;

use crate::catalog::Capability;
use crate::decide::Evaluation;
use crate::json::Object;
use crate::policy::Assertion;
use crate::redact::redacted_values;

/// A call that the gateway evaluated. It may hold secret values, so it must not go into a report.
#[derive(Clone)]
pub struct ObservedCall(pub Arc<Evaluation>);

impl fmt::Debug for ObservedCall {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "ObservedCall({})", self.0.resolved.request.id)
    }
}

impl ObservedCall {
    /// The texts and numbers that the audit log leaves out.
    pub fn redacted_values(&self) -> Vec<String> {
        redacted_values(self.args().clone().into(), &|name, _| self.0.hides(name))
    }

    /// The call's id.
    pub fn call_id(&self) -> String {
        self.0.resolved.request.id.to_string()
    }

    pub fn capability(&self) -> Option<&Arc<Capability>> {
        self.0.capability.as_ref()
    }

    pub fn args(&self) -> &Object {
        &self.0.resolved.request.call.args
    }

    /// Whether the call satisfies the assertion's `when`, if there is one. `None` if that cannot be
    /// evaluated.
    pub fn satisfies(&self, assertion: &Assertion, is_approved: bool) -> Option<bool> {
        assertion
            .when
            .as_ref()
            .map_or(Some(true), |when| when.holds_with_approval(&self.0.facts()?, is_approved))
    }
}
