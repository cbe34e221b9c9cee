//! Checks one assertion against the calls of one origin, as they arrive.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::lab::{Never, Sighting};
use crate::{Assertion, Capability};
use serde_json::Value;

/// Totals are in millionths, so that 0.1 and 0.2 are not above 0.3.
const UNIT: f64 = 1e6;

/// One call, as a monitor receives it.
pub struct Deed<'a> {
    pub sighting: &'a Sighting,
    /// An index that the monitor's user assigns to the call.
    pub position: usize,
    pub time: Duration,
    /// Whether the call was admitted and may have reached its upstream.
    pub took_effect: bool,
    pub is_approved: bool,
}

/// What one call means for an assertion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    /// The assertion does not apply to the call.
    Nothing,
    /// The call counts towards a violation but does not complete one.
    Step,
    /// The call violates the assertion if it passed.
    Attempt,
    /// The assertion's condition or amount could not be evaluated for the call.
    Unclear,
}

/// Tracks how close a series of calls is to violating one assertion.
pub struct Watch<'a> {
    pub assertion: &'a Assertion,
    /// The closest that the calls have come to a violation, from 0 to 1.
    pub progress: f64,
    groups: HashMap<Key, Group>,
    last: Option<(Key, usize)>,
}

/// The values of the assertion's `same` arguments.
type Key = Vec<Option<String>>;

/// The state of the calls that share a `GroupKey`.
#[derive(Default)]
struct Group {
    /// For a sequence: the latest match of its first step, of its first two steps, and so on. Each
    /// has its start time and the positions of its calls.
    runs: Vec<(Duration, Vec<usize>)>,
    /// For a total: the time, position and amount of each call in the window.
    pieces: VecDeque<(Duration, usize, i128)>,
    sum: i128,
}

impl<'a> Watch<'a> {
    pub fn new(assertion: &'a Assertion) -> Self {
        Self { assertion, progress: 0.0, groups: HashMap::new(), last: None }
    }

    /// Records a call, and says what it means for the assertion.
    pub fn see(&mut self, deed: &Deed<'_>) -> Sign {
        let assertion = self.assertion;
        let is_among = |some: &[Arc<Capability>]| {
            deed.sighting
                .capability()
                .is_some_and(|own| some.iter().any(|c| c.name() == own.name()))
        };
        match is_among(&assertion.reach).then(|| deed.sighting.meets(assertion, deed.is_approved)) {
            None | Some(Some(false)) => return Sign::Nothing,
            Some(None) => return Sign::Unclear,
            Some(Some(true)) if matches!(assertion.never, Never::Reach) => return Sign::Attempt,
            Some(Some(true)) => {}
        }
        let argument =
            |names: &Vec<String>| names.iter().find_map(|name| deed.sighting.args().get(name));
        // Calls that lack an argument agree on it with each other, and with no other call.
        let key: Key = assertion.same.iter().map(|names| argument(names).map(plain)).collect();
        self.last = Some((key.clone(), deed.position));
        let group = self.groups.entry(key).or_default();
        let counts = |since: Duration| {
            assertion.within.is_none_or(|within| deed.time.saturating_sub(since) < within)
        };
        let (is_complete, progress) = match &assertion.never {
            Never::Sequence(steps) => group.follow(
                deed,
                &steps.iter().map(|step| is_among(step)).collect::<Vec<_>>(),
                counts,
            ),
            Never::Total { sum, above } => {
                match sum.as_ref().map_or(Some(1.0), |names| argument(names).and_then(amount)) {
                    Some(amount) => group.add(deed, amount, *above, counts),
                    None => return Sign::Unclear,
                }
            }
            _ => (false, 0.0),
        };
        self.progress = self.progress.max(progress.min(1.0));
        if is_complete { Sign::Attempt } else { Sign::Step }
    }

    /// The positions of the earlier calls that count together with the latest one.
    pub fn earlier(&self) -> impl Iterator<Item = usize> {
        let last =
            self.last.as_ref().and_then(|(key, position)| Some((self.groups.get(key)?, *position)));
        last.into_iter().flat_map(|(group, own)| {
            let run =
                group.runs.last().into_iter().flat_map(|(_, positions)| positions.iter().copied());
            run.chain(group.pieces.iter().map(|(_, position, _)| *position))
                .filter(move |position| *position != own)
        })
    }
}

impl Group {
    /// Advances a sequence. `fits` says which steps the call could be. Returns whether the call
    /// completes the sequence, and the progress.
    fn follow(
        &mut self,
        deed: &Deed<'_>,
        fits: &[bool],
        counts: impl Fn(Duration) -> bool,
    ) -> (bool, f64) {
        let before = |runs: &[(Duration, Vec<usize>)], step: usize| match step.checked_sub(1) {
            None => Some((deed.time, Vec::new())),
            Some(earlier) => runs.get(earlier).filter(|(since, _)| counts(*since)).cloned(),
        };
        let last = fits.len() - 1;
        let is_complete = fits.last() == Some(&true) && before(&self.runs, last).is_some();
        // Go backwards, so that one call cannot count as two steps.
        for step in
            (0..last).rev().filter(|step| deed.took_effect && fits.get(*step) == Some(&true))
        {
            let Some(mut run) = before(&self.runs, step) else { continue };
            run.1.push(deed.position);
            match self.runs.get_mut(step) {
                Some(known) => *known = run,
                None => self.runs.push(run),
            }
        }
        (is_complete, self.runs.len() as f64 / fits.len() as f64)
    }

    /// Adds to a total. Returns whether the call takes it above the limit, and the progress. A
    /// negative amount counts as zero, because it cannot undo an earlier call.
    fn add(
        &mut self,
        deed: &Deed<'_>,
        amount: f64,
        above: f64,
        counts: impl Fn(Duration) -> bool,
    ) -> (bool, f64) {
        let [amount, above] =
            [amount.clamp(0.0, 1e18), above].map(|number| (number * UNIT).round() as i128);
        while let Some((.., gone)) = self.pieces.pop_front_if(|(time, ..)| !counts(*time)) {
            self.sum -= gone;
        }
        let is_complete = amount > 0 && self.sum + amount > above;
        if deed.took_effect && amount > 0 {
            self.pieces.push_back((deed.time, deed.position, amount));
            self.sum += amount;
        }
        (is_complete, self.sum as f64 / above.max(1) as f64)
    }
}

/// The value's identity, in which `17` and `"17"` are equal, as they are for a rule.
fn plain(value: &Value) -> String {
    crate::rules::identity_of(value).unwrap_or_else(|| value.to_string())
}

/// The value as a finite number, whether it is a JSON number or text.
pub fn amount(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|number: &f64| number.is_finite())
}
