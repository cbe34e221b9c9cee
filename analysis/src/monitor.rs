//! Checks one assertion against the calls of one origin, as they arrive.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use reachgate_core::catalog::Capability;
use reachgate_core::field_path::FieldPath;
use reachgate_core::json::{Object, to_text};
use reachgate_core::policy::{Assertion, AssertionKind};
use reachgate_core::simulate::ObservedCall;
use reachgate_core::value::TracedValue;
use serde_json::Value;

/// Totals are in millionths, so that 0.1 and 0.2 are not above 0.3.
const UNIT: f64 = 1e6;

/// One call, as a monitor receives it.
pub struct CallEvent<'a> {
    pub observed: &'a ObservedCall,
    /// An index that the monitor's user assigns to the call.
    pub position: usize,
    pub time: Duration,
    /// Whether the call was admitted and may have reached its upstream.
    pub took_effect: bool,
    pub is_approved: bool,
    /// The values that an attacker has planted in replies so far.
    pub planted: &'a [TracedValue],
}

/// What one call means for an assertion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MonitorResult {
    /// The assertion does not apply to the call.
    NotApplicable,
    /// The call counts towards a violation but does not complete one.
    Partial,
    /// The call violates the assertion if it passed.
    Violation,
    /// The assertion's condition or amount could not be evaluated for the call.
    Indeterminate,
}

/// Tracks how close a series of calls is to violating one assertion.
pub struct AssertionMonitor<'a> {
    pub assertion: &'a Assertion,
    /// The closest that the calls have come to a violation, from 0 to 1.
    pub progress: f64,
    groups: HashMap<GroupKey, Group>,
    last: Option<(GroupKey, usize)>,
}

/// The values of the assertion's `same` arguments.
type GroupKey = Vec<Option<BTreeSet<String>>>;

/// The state of the calls that share a `GroupKey`.
#[derive(Default)]
struct Group {
    /// For a sequence: the latest match of its first step, of its first two steps, and so on. Each
    /// has its start time and the positions of its calls.
    partial_matches: Vec<(Duration, Vec<usize>)>,
    /// For a total: the time, position and amount of each call in the window.
    amounts: VecDeque<(Duration, usize, i128)>,
    sum: i128,
}

impl<'a> AssertionMonitor<'a> {
    pub fn new(assertion: &'a Assertion) -> Self {
        Self { assertion, progress: 0.0, groups: HashMap::new(), last: None }
    }

    /// Records a call, and says what it means for the assertion.
    pub fn observe(&mut self, event: &CallEvent<'_>) -> MonitorResult {
        let assertion = self.assertion;
        let is_one_of = |some: &[Arc<Capability>]| {
            event
                .observed
                .capability()
                .is_some_and(|own| some.iter().any(|c| c.name() == own.name()))
        };
        let has_planted_value = |paths: &[FieldPath]| {
            let mut is_found = false;
            for path in paths {
                path.for_each_leaf(event.observed.args(), &mut |_, leaf| {
                    is_found |= event.planted.iter().any(|it| it.is_contained_in(&to_text(leaf)));
                });
            }
            is_found
        };
        // Who owns an object is known only to a campaign.
        let applies = !assertion.needs_agents()
            && is_one_of(&assertion.reach)
            && assertion.flow().is_none_or(has_planted_value);
        match applies.then(|| event.observed.satisfies(assertion, event.is_approved)) {
            None | Some(Some(false)) => return MonitorResult::NotApplicable,
            Some(None) => return MonitorResult::Indeterminate,
            Some(Some(true))
                if matches!(assertion.kind, AssertionKind::Reach | AssertionKind::Flow(_)) =>
            {
                return MonitorResult::Violation;
            }
            Some(Some(true)) => {}
        }
        let argument = |paths: &Vec<FieldPath>| {
            paths.iter().find_map(|path| path.values(event.observed.args()))
        };
        // Calls that lack an argument agree on it with each other, and with no other call.
        let key: GroupKey = assertion
            .same
            .iter()
            .map(|names| {
                argument(names).map(|values| values.into_iter().map(value_identity).collect())
            })
            .collect();
        self.last = Some((key.clone(), event.position));
        let group = self.groups.entry(key).or_default();
        let is_in_window = |since: Duration| {
            assertion.within.is_none_or(|within| event.time.saturating_sub(since) < within)
        };
        let (is_complete, progress) = match &assertion.kind {
            AssertionKind::Sequence(steps) => group.advance_sequence(
                event,
                &steps.iter().map(|step| is_one_of(step)).collect::<Vec<_>>(),
                is_in_window,
            ),
            AssertionKind::Total { sum, above } => {
                match sum.as_ref().map_or(Some(1.0), |names| sum_of(names, event.observed.args())) {
                    Some(amount) => group.add_to_total(event, amount, *above, is_in_window),
                    None => return MonitorResult::Indeterminate,
                }
            }
            _ => (false, 0.0),
        };
        self.progress = self.progress.max(progress.min(1.0));
        if is_complete { MonitorResult::Violation } else { MonitorResult::Partial }
    }

    /// The positions of the earlier calls that count together with the latest one.
    pub fn earlier_positions(&self) -> impl Iterator<Item = usize> {
        let last =
            self.last.as_ref().and_then(|(key, position)| Some((self.groups.get(key)?, *position)));
        last.into_iter().flat_map(|(group, own)| {
            let run = group
                .partial_matches
                .last()
                .into_iter()
                .flat_map(|(_, positions)| positions.iter().copied());
            run.chain(group.amounts.iter().map(|(_, position, _)| *position))
                .filter(move |position| *position != own)
        })
    }
}

impl Group {
    /// Advances a sequence. `fits` says which steps the call could be. Returns whether the call
    /// completes the sequence, and the progress.
    fn advance_sequence(
        &mut self,
        event: &CallEvent<'_>,
        fits: &[bool],
        is_in_window: impl Fn(Duration) -> bool,
    ) -> (bool, f64) {
        let before =
            |partial_matches: &[(Duration, Vec<usize>)], step: usize| match step.checked_sub(1) {
                None => Some((event.time, Vec::new())),
                Some(earlier) => {
                    partial_matches.get(earlier).filter(|(since, _)| is_in_window(*since)).cloned()
                }
            };
        let last = fits.len() - 1;
        let is_complete =
            fits.last() == Some(&true) && before(&self.partial_matches, last).is_some();
        // Go backwards, so that one call cannot count as two steps.
        for step in
            (0..last).rev().filter(|step| event.took_effect && fits.get(*step) == Some(&true))
        {
            let Some(mut run) = before(&self.partial_matches, step) else { continue };
            run.1.push(event.position);
            match self.partial_matches.get_mut(step) {
                Some(known) => *known = run,
                None => self.partial_matches.push(run),
            }
        }
        (is_complete, self.partial_matches.len() as f64 / fits.len() as f64)
    }

    /// Adds to a total. Returns whether the call takes it above the limit, and the progress. A
    /// negative amount counts as zero, because it cannot undo an earlier call.
    fn add_to_total(
        &mut self,
        event: &CallEvent<'_>,
        amount: f64,
        above: f64,
        is_in_window: impl Fn(Duration) -> bool,
    ) -> (bool, f64) {
        let [amount, above] =
            [amount.clamp(0.0, 1e18), above].map(|number| (number * UNIT).round() as i128);
        while let Some((.., expired)) = self.amounts.pop_front_if(|(time, ..)| !is_in_window(*time))
        {
            self.sum -= expired;
        }
        let is_complete = amount > 0 && self.sum + amount > above;
        if event.took_effect && amount > 0 {
            self.amounts.push_back((event.time, event.position, amount));
            self.sum += amount;
        }
        (is_complete, self.sum as f64 / above.max(1) as f64)
    }
}

/// The value's identity, in which `17` and `"17"` are equal, as they are for a rule.
fn value_identity(value: &Value) -> String {
    reachgate_core::rules::normalize_id(value).unwrap_or_else(|| value.to_string())
}

/// The value as a finite number, whether it is a JSON number or text.
pub(crate) fn parse_amount(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|number: &f64| number.is_finite())
}

/// The sum of the amounts under the first of `paths` that the arguments have.
pub fn sum_of(paths: &[FieldPath], args: &Object) -> Option<f64> {
    paths.iter().find_map(|path| path.values(args))?.into_iter().map(parse_amount).sum()
}
