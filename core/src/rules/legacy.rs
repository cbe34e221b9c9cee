//! Finds a rule's cells under the keys of state format 1, which depended on the order of `by` and
//! on the case of values. Keys are digests, so a cell can be found only when a call supplies its
//! values.

use super::by::IdMatching;
use super::{By, Rule};
use crate::cedar::Facts;
use crate::id::Time;
use crate::keys::Keys;
use crate::state::{Change, Key, State, Window};

/// The keys under which state format 1 may have stored a rule's cell for one call.
#[derive(Default)]
pub struct LegacyKeys {
    /// The keys with `by` in the file's current order.
    as_written: Vec<Key>,
    /// The keys with `by` in the other orders that the file may have had. Such a key may also
    /// belong to another call.
    reordered: Vec<Key>,
}

impl LegacyKeys {
    /// The changes that bring everything stored under the legacy keys into the cell at `key`.
    pub fn migrations(&self, key: Key, state: &State, now: Time) -> Vec<Change> {
        let is_there = |key: &&Key| state.entry(**key).is_some_and(|entry| now < entry.expires);
        let written = self.as_written.iter().filter(|legacy| **legacy != key).filter(is_there);
        let mut changes: Vec<_> = written.map(|legacy| Change::merge(*legacy, key)).collect();
        // Copying is safe: the other call keeps its cell, and an extra count can only restrict.
        if changes.is_empty() && !self.reordered.is_empty() && !is_there(&&key) {
            let counts =
                self.reordered.iter().filter(|it| state.get::<Window>(**it, now).is_some());
            changes.extend(counts.map(|legacy| Change::merge_copy(*legacy, key)));
        }
        changes
    }
}

impl Rule {
    pub(crate) fn legacy_keys(&self, facts: &Facts<'_>, keys: &Keys) -> LegacyKeys {
        let is_argument = |by: &&&By| matches!(by, By::Argument(_));
        let written: Vec<&By> = self.by.iter().collect();
        let has_argument = written.iter().any(|by| is_argument(&by));
        if written.len() < 2 && !has_argument {
            return LegacyKeys::default();
        }
        let mut others = match written[..] {
            [a, b] => vec![vec![b, a]],
            [a, b, c] => {
                [[a, c, b], [b, a, c], [b, c, a], [c, a, b], [c, b, a]].map(Vec::from).into()
            }
            _ => Vec::new(),
        };
        // With two arguments swapped, it would be the key of a transfer the other way.
        others.retain(|order| {
            order.iter().filter(is_argument).eq(written.iter().filter(is_argument))
        });
        let matchings = match self.id_matching() {
            IdMatching::Loose if has_argument => {
                &[IdMatching::Legacy, IdMatching::LegacyUpper, IdMatching::Loose]
            }
            same => &[same][..],
        };
        let keys_in = |orders: &[Vec<&By>]| {
            let each = orders.iter().flat_map(|order| matchings.iter().map(move |it| (order, *it)));
            let parts =
                each.flat_map(|(order, it)| self.key_parts(order.iter().copied(), facts, it));
            let mut parts: Vec<_> = parts.collect();
            parts.sort();
            parts.dedup();
            parts
                .iter()
                .map(|parts| self.kind.name_and_namespace().1.key(keys.digest(parts)))
                .collect()
        };
        LegacyKeys { reordered: keys_in(&others), as_written: keys_in(&[written]) }
    }
}
