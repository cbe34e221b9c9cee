//! Sliding windows, for the rules that count calls or amounts over a period.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CellContent, Change, Key, State, StateOperation};
use crate::id::{Name, Time};

/// A window is cut into this many slots, which bounds its size at any rate of calls.
const SLOTS: u64 = 1000;

type Stored = (Time, u128, Option<Name>);

/// An amount that counts in a window until it expires. Calls with the same slot and label share one
/// mark.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Mark {
    pub expires: Time,
    pub amount: u128,
    pub label: Option<Name>,
}

impl From<Stored> for Mark {
    fn from((expires, amount, label): Stored) -> Self {
        Self { expires, amount, label }
    }
}

impl From<Mark> for Stored {
    fn from(mark: Mark) -> Self {
        (mark.expires, mark.amount, mark.label)
    }
}

impl Mark {
    /// A mark for one call that lasts for `length`. It expires at the end of a slot: never early,
    /// and at most a thousandth of `length` late.
    pub fn with_duration(length: Duration, now: Time, label: Option<Name>) -> Self {
        let slot = ((Time(0) + length).0 / SLOTS).max(1);
        Self { expires: Time(((now + length).0 / slot + 1).saturating_mul(slot)), amount: 1, label }
    }
}

/// The marks of one rule under one key.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "VecDeque<Mark>")]
pub struct Window {
    /// The marks, in order of expiry.
    marks: VecDeque<Mark>,
    /// Marks that expire before this have not changed since [`Window::take_delta`].
    changed_from: Time,
    /// The sum of all the marks, cached so that no call has to add up a thousand of them.
    total: u128,
}

impl From<VecDeque<Mark>> for Window {
    fn from(marks: VecDeque<Mark>) -> Self {
        Self { total: sum(marks.iter()), marks, changed_from: Time(0) }
    }
}

impl Serialize for Window {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.marks.serialize(serializer)
    }
}

fn sum<'a>(marks: impl Iterator<Item = &'a Mark>) -> u128 {
    marks.fold(0, |total, mark| total.saturating_add(mark.amount))
}

impl Window {
    pub(super) fn len(&self) -> usize {
        self.marks.len()
    }

    pub(super) fn last_expiry(&self) -> Time {
        self.marks.back().map_or(Time(0), |mark| mark.expires)
    }

    /// Returns the marks from the earliest changed one onward, and that mark's expiry. A busy
    /// window is long and changes only at its end, so the journal need not rewrite all of it.
    pub(super) fn take_delta(&mut self) -> (Self, Time) {
        let from = std::mem::replace(&mut self.changed_from, Time::NEVER);
        let delta = self.marks.iter().filter(|mark| mark.expires >= from).cloned();
        (delta.collect::<VecDeque<_>>().into(), from)
    }

    /// Rebuilds a window from this delta, by prepending the marks of `earlier` that expire between
    /// `now` and `from`.
    pub fn prepend_earlier(&mut self, earlier: Self, from: Time, now: Time) {
        let delta = std::mem::replace(&mut self.marks, earlier.marks);
        self.marks.retain(|mark| now < mark.expires && mark.expires < from);
        self.marks.extend(delta);
        self.total = sum(self.marks.iter());
    }

    pub(super) fn merge(&mut self, other: Self) {
        for mark in &other.marks {
            self.add(mark, Time(0));
        }
    }

    pub(super) fn mark_all_changed(&mut self) {
        self.changed_from = Time(0);
    }

    fn add(&mut self, mark: &Mark, now: Time) {
        while let Some(expired) = self.marks.pop_front_if(|mark| mark.expires <= now) {
            self.total = self.total.saturating_sub(expired.amount);
        }
        self.total = self.total.saturating_add(mark.amount);
        match self.find(mark) {
            Ok(position) => {
                if let Some(slot) = self.marks.get_mut(position) {
                    slot.amount = slot.amount.saturating_add(mark.amount);
                }
            }
            Err(position) => self.marks.insert(position, mark.clone()),
        }
    }

    pub(super) fn subtract(&mut self, mark: &Mark) {
        let Ok(position) = self.find(mark) else { return };
        let Some(slot) = self.marks.get_mut(position) else { return };
        self.total = self.total.saturating_sub(mark.amount.min(slot.amount));
        slot.amount = slot.amount.saturating_sub(mark.amount);
        if slot.amount == 0 {
            self.marks.remove(position);
        }
    }

    /// Where the slot of `mark` is, or else where it would go.
    fn find(&mut self, mark: &Mark) -> Result<usize, usize> {
        self.changed_from = self.changed_from.min(mark.expires);
        self.marks
            .binary_search_by(|slot| (slot.expires, &slot.label).cmp(&(mark.expires, &mark.label)))
    }
}

impl State {
    /// The marks under `key` that have not expired, the earliest to expire first.
    pub fn marks(&self, key: Key, now: Time) -> impl Iterator<Item = &Mark> + Clone {
        let marks = self.get::<Window>(key, now).into_iter().flat_map(|window| &window.marks);
        marks.skip_while(move |mark| mark.expires <= now)
    }

    pub(super) fn count(&mut self, key: Key, account: &Name, mark: &Mark, now: Time) {
        if self.get::<Window>(key, now).is_some() {
            self.amend(key, now, |window: &mut Window| window.add(mark, now));
        } else {
            self.set_cell(
                key,
                account,
                Window::from(VecDeque::from([mark.clone()])).into_cell(),
                now,
            );
        }
    }

    /// The sum of [`State::marks`].
    pub fn total(&self, key: Key, now: Time) -> u128 {
        self.get::<Window>(key, now).map_or(0, |window| {
            let expired = window.marks.iter().take_while(|mark| mark.expires <= now);
            window.total.saturating_sub(sum(expired))
        })
    }
}

impl Change {
    /// Adds a mark to a window.
    pub fn count(key: Key, account: &Name, mark: Mark) -> Self {
        Self::charged(key, account, StateOperation::Count(mark))
    }

    /// Takes back a mark that [`Change::count`] added.
    pub fn uncount(key: Key, mark: Mark) -> Self {
        Self::new(key, StateOperation::Uncount(mark))
    }
}
