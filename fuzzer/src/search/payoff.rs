//! Counts how often each way of changing an input has made progress, to give it more of the trials.

use std::collections::HashMap;

/// An operator is taken to make progress once in this many tries, until it has shown otherwise.
const PRIOR_TRIES: f64 = 12.0;

/// A way to make a new input from a kept one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Operator {
    Cross,
    Combine,
    Trim,
    Mutate,
    /// One of the mutations of `Mutate`, by its position.
    Mutation(usize),
}

/// The successes and the tries of each operator.
#[derive(Default)]
pub(super) struct Payoffs(HashMap<Operator, (f64, f64)>);

impl Payoffs {
    pub(super) fn record(&mut self, operator: Operator, made_progress: bool) {
        let (successes, tries) = self.0.entry(operator).or_default();
        (*successes, *tries) = (*successes + f64::from(made_progress), *tries + 1.0);
    }

    /// What to multiply the operator's weight by. It is bounded, because the next obstacle may need another.
    pub(super) fn factor(&self, operator: Operator) -> f64 {
        let (successes, tries) = self.0.get(&operator).copied().unwrap_or_default();
        ((successes + 1.0) * PRIOR_TRIES / (tries + PRIOR_TRIES)).clamp(0.7, 2.0)
    }
}
