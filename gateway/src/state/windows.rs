//! The marks that admitted calls leave for rules.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::Usage;
use crate::config::Name;
use crate::id::Time;
use crate::keys::Digest;

/// A window is cut into this many slots, which bounds its size at any rate of calls.
const SLOTS: u64 = 1000;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mark {
    pub(crate) expires: Time,
    pub(crate) amount: u64,
    pub(crate) label: Option<Name>,
}

impl Mark {
    /// Expires at the end of a slot: never early, and late by a thousandth of `length` at most.
    pub(crate) fn lasting(length: Duration, now: Time, label: Option<Name>) -> Self {
        let slot = ((Time(0) + length).0 / SLOTS).max(1);
        Self { expires: Time(((now + length).0 / slot + 1).saturating_mul(slot)), amount: 1, label }
    }

    fn shares_slot(&self, other: &Self) -> bool {
        self.expires == other.expires && self.label == other.label
    }
}

#[derive(Default)]
pub(crate) struct Windows {
    by_key: HashMap<Digest, Marks>,
    usage: Usage,
}

/// In order of expiry, each with the origin that it is charged to.
#[derive(Default)]
struct Marks {
    entries: VecDeque<(Mark, Name)>,
    total: u64,
}

/// The marks under one key that have not expired.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    marks: Option<&'a Marks>,
    now: Time,
}

impl<'a> Window<'a> {
    /// The earliest to expire comes first.
    pub(crate) fn marks(self) -> impl Iterator<Item = &'a Mark> {
        self.all().skip_while(move |mark| mark.expires <= self.now)
    }

    pub(crate) fn total(self) -> u64 {
        let expired = self.all().take_while(|mark| mark.expires <= self.now);
        let total = self.marks.map_or(0, |marks| marks.total);
        total.saturating_sub(expired.map(|mark| mark.amount).sum())
    }

    fn all(self) -> impl Iterator<Item = &'a Mark> {
        self.marks.into_iter().flat_map(|marks| &marks.entries).map(|(mark, _)| mark)
    }
}

impl Windows {
    pub(crate) fn window(&self, key: Digest, now: Time) -> Window<'_> {
        Window { marks: self.by_key.get(&key), now }
    }

    pub(crate) fn used_by(&self, origin: &str) -> usize {
        self.usage.of(origin)
    }

    pub(super) fn count(&mut self, key: Digest, mark: Mark, origin: Name) {
        let marks = self.by_key.entry(key).or_default();
        marks.total = marks.total.saturating_add(mark.amount);
        let after = marks.entries.partition_point(|(earlier, _)| earlier.expires <= mark.expires);
        match after.checked_sub(1).and_then(|last| marks.entries.get_mut(last)) {
            Some((last, _)) if last.shares_slot(&mark) => {
                last.amount = last.amount.saturating_add(mark.amount);
            }
            _ => {
                self.usage.add(&origin);
                marks.entries.insert(after, (mark, origin));
            }
        }
    }

    pub(super) fn uncount(&mut self, key: Digest, mark: &Mark) {
        let Some(marks) = self.by_key.get_mut(&key) else { return };
        let mut newest_first = marks.entries.iter_mut().enumerate().rev();
        let Some((position, (slot, origin))) = newest_first.find(|(_, e)| e.0.shares_slot(mark))
        else {
            return;
        };
        slot.amount = slot.amount.saturating_sub(mark.amount);
        marks.total = marks.total.saturating_sub(mark.amount);
        if slot.amount == 0 {
            self.usage.release(origin);
            marks.entries.remove(position);
        }
    }

    pub(super) fn sweep(&mut self, now: Time) {
        self.by_key.retain(|_, marks| {
            while let Some((mark, origin)) = marks.entries.pop_front_if(|e| e.0.expires <= now) {
                marks.total = marks.total.saturating_sub(mark.amount);
                self.usage.release(&origin);
            }
            !marks.entries.is_empty()
        });
    }
}
