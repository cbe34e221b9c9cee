//! The input and the result of applying one rule to one call.

use std::sync::Arc;

use serde_json::Value;

use super::Rule;
use crate::audit::Outcome;
use crate::config::{Config, Name};
use crate::id::{CallId, Time};
use crate::keys::Keys;
use crate::policy::Facts;
use crate::refusal::Refusal;
use crate::state::{CellContent, Change, Hold, Key, Mark, State};

/// Everything that a rule can read when it is applied to a call.
pub(crate) struct RuleContext<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) key: Key,
    pub(crate) call: CallId,
    pub(crate) facts: &'a Facts<'a>,
    /// The score from the rule's scorer, if it has one and that answered.
    pub(crate) score: Option<f64>,
    pub(crate) config: &'a Config,
    pub(crate) keys: &'a Arc<Keys>,
    pub(crate) state: &'a State,
    pub(crate) now: Time,
}

impl<'a> RuleContext<'a> {
    pub(super) fn cell<T: CellContent>(&self) -> Option<&'a T> {
        self.state.get(self.key, self.now)
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = &'a Mark> + Clone {
        self.state.marks(self.key, self.now)
    }

    pub(super) fn origin(&self) -> &'a Name {
        &self.facts.chain.origin
    }

    /// A hold for this call. It lasts until the chain's deadline, which no call outlives.
    pub(super) fn new_hold(&self) -> Hold {
        let until = self.facts.chain.deadline;
        Hold { call: self.call, carrier: self.state.replica, until, origins: None }
    }
}

/// How a call completed, as far as rules need to know.
pub(crate) struct Completion<'a> {
    pub(crate) outcome: Outcome,
    /// The call succeeded in full, and the caller got the reply.
    pub(crate) is_success: bool,
    /// The call may or may not have taken effect.
    pub(crate) is_in_doubt: bool,
    /// The reply has ended, but the callee's task is still running.
    pub(crate) is_unfinished: bool,
    /// Identifies the upstream's error. Equal errors have equal values.
    pub(crate) error: Option<&'a str>,
    pub(crate) result: Option<&'a Value>,
}

impl Completion<'_> {
    pub(crate) const NOT_DISPATCHED: Self = Self {
        outcome: Outcome::NotDispatched,
        is_success: false,
        is_in_doubt: false,
        is_unfinished: false,
        error: None,
        result: None,
    };
}

/// Runs when a call completes, and returns any change that the rule makes to the state.
pub(crate) type CompletionHook = Arc<dyn Fn(&Completion<'_>) -> Option<Change> + Send + Sync>;

/// The result of applying one rule to one call.
#[derive(Default)]
pub(crate) struct RuleResult {
    /// Why the call violates the rule, if it does.
    pub(crate) denial: Option<Refusal>,
    /// The change to commit if the call is admitted, even despite a violation.
    pub(crate) change: Option<Change>,
    pub(crate) hook: Option<CompletionHook>,
}

impl RuleResult {
    pub(super) fn new(
        change: Option<Change>,
        hook: impl Fn(&Completion<'_>) -> Option<Change> + Send + Sync + 'static,
    ) -> Self {
        Self { denial: None, change, hook: Some(Arc::new(hook)) }
    }

    /// Counts the call in the rule's window. The count is undone only if the call was never sent,
    /// because any other failure may have had effects.
    pub(super) fn count_call(context: &RuleContext<'_>, mark: Mark) -> Self {
        let key = context.key;
        Self::new(Some(Change::count(key, context.origin(), mark.clone())), move |completion| {
            (completion.outcome == Outcome::NotDispatched)
                .then(|| Change::uncount(key, mark.clone()))
        })
    }

    pub(super) fn deny_if(self, is_violated: bool, refusal: impl FnOnce() -> Refusal) -> Self {
        Self { denial: is_violated.then(refusal), ..self }
    }
}
