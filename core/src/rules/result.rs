//! The input and the result of applying one rule to one call.

use super::{CompletionHook, Rule};
use crate::cedar::Facts;
use crate::field_path::FieldPath;
use crate::id::{CallId, Name, Time};
use crate::keys::Keys;
use crate::redact::Scrubber;
use crate::refusal::Refusal;
use crate::state::{CellContent, Change, Hold, Key, Mark, State};

/// Everything that a rule can read when it is applied to a call.
pub struct RuleContext<'a> {
    pub rule: &'a Rule,
    pub key: Key,
    /// The account to charge if the cell at `key` is created.
    pub account: &'a Name,
    pub call: CallId,
    pub facts: &'a Facts<'a>,
    /// The score from the rule's scorer, if it has one and that answered.
    pub score: Option<f64>,
    /// For a `provenance` rule, the first of its `args` that has an untrusted value.
    pub untrusted_argument: Option<&'a FieldPath>,
    pub scrubber: &'a Scrubber,
    pub keys: &'a Keys,
    pub state: &'a State,
    pub now: Time,
}

impl<'a> RuleContext<'a> {
    pub(super) fn cell<T: CellContent>(&self) -> Option<&'a T> {
        self.state.get(self.key, self.now)
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = &'a Mark> + Clone {
        self.state.marks(self.key, self.now)
    }

    /// A hold for this call. It lasts until the chain's deadline, which no call outlives.
    pub(super) fn new_hold(&self) -> Hold {
        let until = self.facts.chain.deadline;
        Hold { call: self.call, carrier: self.state.replica, until, origins: None }
    }
}

/// The result of applying one rule to one call.
#[derive(Default)]
pub struct RuleResult {
    /// Why the call violates the rule, if it does.
    pub denial: Option<Refusal>,
    /// The change to commit if the call is admitted, even despite a violation.
    pub change: Option<Change>,
    pub hook: Option<CompletionHook>,
}

impl RuleResult {
    pub(super) fn new(change: Option<Change>, hook: CompletionHook) -> Self {
        Self { denial: None, change, hook: Some(hook) }
    }

    /// Counts the call in the rule's window. The count is undone only if the call was never sent,
    /// because any other failure may have had effects.
    pub(super) fn count_call(context: &RuleContext<'_>, mark: Mark) -> Self {
        let undo = CompletionHook::IfNotSent(Change::uncount(context.key, mark.clone()));
        Self::new(Some(Change::count(context.key, context.account, mark)), undo)
    }

    pub(super) fn deny_if(self, is_violated: bool, refusal: impl FnOnce() -> Refusal) -> Self {
        Self { denial: is_violated.then(refusal), ..self }
    }
}
