//! What a rule is given, and what it answers.

use std::sync::Arc;

use serde_json::Value;

use super::Rule;
use crate::audit::Outcome;
use crate::config::{Config, Name};
use crate::id::{CallId, Time};
use crate::keys::Keys;
use crate::policy::Facts;
use crate::refusal::Refusal;
use crate::state::{Change, Content, Hold, Key, Mark, State};

/// One call, put to one rule.
pub(crate) struct Occasion<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) key: Key,
    pub(crate) call: CallId,
    pub(crate) facts: &'a Facts<'a>,
    /// What the rule's scorer said, if it has one that did.
    pub(crate) score: Option<f64>,
    pub(crate) config: &'a Config,
    pub(crate) keys: &'a Arc<Keys>,
    pub(crate) state: &'a State,
    pub(crate) now: Time,
}

impl<'a> Occasion<'a> {
    pub(super) fn cell<T: Content>(&self) -> Option<&'a T> {
        self.state.get(self.key, self.now)
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = &'a Mark> + Clone {
        self.state.marks(self.key, self.now)
    }

    pub(super) fn origin(&self) -> &'a Name {
        &self.facts.chain.origin
    }

    /// No call stays open for longer than its chain.
    pub(super) fn hold(&self) -> Hold {
        let until = self.facts.chain.deadline;
        Hold { call: self.call, carrier: self.state.replica, until, origins: None }
    }
}

/// How a call ended, as far as rules care.
pub(crate) struct Ending<'a> {
    pub(crate) outcome: Outcome,
    /// It succeeded, in full, and the caller was shown the reply.
    pub(crate) is_success: bool,
    /// It may or may not have taken effect.
    pub(crate) is_in_doubt: bool,
    /// The reply has ended, and the callee's task goes on.
    pub(crate) is_unfinished: bool,
    /// Stands for what went wrong at the upstream. It is the same for the same error.
    pub(crate) error: Option<&'a str>,
    pub(crate) result: Option<&'a Value>,
}

impl Ending<'_> {
    pub(crate) const NOT_DISPATCHED: Self = Self {
        outcome: Outcome::NotDispatched,
        is_success: false,
        is_in_doubt: false,
        is_unfinished: false,
        error: None,
        result: None,
    };
}

pub(crate) type Lesson = Arc<dyn Fn(&Ending<'_>) -> Option<Change> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Ruling {
    pub(crate) objection: Option<Refusal>,
    /// Made if the call is admitted, even over the objection.
    pub(crate) change: Option<Change>,
    pub(crate) lesson: Option<Lesson>,
}

impl Ruling {
    pub(super) fn new(
        change: Option<Change>,
        lesson: impl Fn(&Ending<'_>) -> Option<Change> + Send + Sync + 'static,
    ) -> Self {
        Self { objection: None, change, lesson: Some(Arc::new(lesson)) }
    }

    /// Only a call that was never sent is taken back: any other failure may have had effects.
    pub(super) fn counting(at: &Occasion<'_>, mark: Mark) -> Self {
        let key = at.key;
        Self::new(Some(Change::count(key, at.origin(), mark.clone())), move |ending| {
            (ending.outcome == Outcome::NotDispatched).then(|| Change::uncount(key, mark.clone()))
        })
    }

    pub(super) fn objecting(self, objects: bool, refusal: impl FnOnce() -> Refusal) -> Self {
        Self { objection: objects.then(refusal), ..self }
    }
}
