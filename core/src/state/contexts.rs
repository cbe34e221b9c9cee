//! Permanently remembers every A2A context that has had an owner, in a few bytes each.
//!
//! A caller may choose a context's id, so an id whose [`Owner`](super::Owner) has been forgotten
//! would look free, while the agent still has the conversation.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{CellContent, Key, Namespace, State};
use crate::id::{Name, Time};
use crate::keys::Digest;

const SHARDS: u128 = 16_384;
/// How many contexts a shard remembers with their owners. That is about two million in all.
const MAX_OWNERS_PER_SHARD: usize = 128;
/// The size of one shard's Bloom filter, in words of 64 bits.
const FILTER_WORDS: usize = 256;
const FILTER_HASHES: u64 = 7;

/// One shard of the remembered contexts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PastContexts {
    /// Short digests of an id and of its owner, oldest first.
    latest: VecDeque<(u32, u32)>,
    /// A Bloom filter of the ids that no longer fit in `latest`. Nobody can claim those.
    older: Vec<u64>,
    /// How many of `latest` have been added since [`PastContexts::take_delta`].
    #[serde(skip)]
    unwritten: usize,
}

/// Who has owned a context, from the point of view of one owner.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ContextHistory {
    Unseen,
    Own,
    OtherOwner,
    /// The context has probably had an owner, but which one is no longer known.
    Unknown,
}

fn shard_key(context: Digest) -> Key {
    Namespace::Contexts.key((u128::from(context) % SHARDS) as u64)
}

fn short_digest(digest: Digest) -> u32 {
    (u128::from(digest) >> 96) as u32
}

/// The Bloom filter's bits for an id, each as a word index and a mask.
fn filter_bits(id: u32) -> impl Iterator<Item = (usize, u64)> {
    let (start, step) = (u64::from(id & 0xffff), u64::from(id >> 16) | 1);
    (0..FILTER_HASHES).map(move |round| {
        let bit = (start + round * step) as usize;
        (bit / 64 % FILTER_WORDS, 1 << (bit % 64))
    })
}

impl PastContexts {
    fn look_up(&self, id: u32, owner: u32) -> ContextHistory {
        let is_set = |(word, bit)| self.older.get(word).is_some_and(|word: &u64| word & bit != 0);
        match self.latest.iter().find(|(known, _)| *known == id) {
            Some((_, known)) if *known == owner => ContextHistory::Own,
            Some(_) => ContextHistory::OtherOwner,
            None if filter_bits(id).all(is_set) => ContextHistory::Unknown,
            None => ContextHistory::Unseen,
        }
    }

    /// Returns the contexts that are new since this was last called, and whether they are only a part.
    pub(super) fn take_delta(&mut self) -> (Self, bool) {
        match self.latest.len().checked_sub(std::mem::take(&mut self.unwritten)) {
            Some(written) => (
                Self { latest: self.latest.range(written..).copied().collect(), ..Self::default() },
                true,
            ),
            None => (self.clone(), false),
        }
    }

    /// Rebuilds a shard from this delta.
    pub fn prepend_earlier(&mut self, earlier: Self) {
        for (id, owner) in std::mem::replace(self, earlier).latest {
            if !self.latest.contains(&(id, owner)) {
                self.add(id, owner);
            }
        }
        self.unwritten = 0;
    }

    fn add(&mut self, id: u32, owner: u32) {
        self.unwritten += 1;
        self.latest.push_back((id, owner));
        if self.latest.len() > MAX_OWNERS_PER_SHARD
            && let Some((oldest, _)) = self.latest.pop_front()
        {
            self.older.resize(FILTER_WORDS, 0);
            for (word, bit) in filter_bits(oldest) {
                if let Some(word) = self.older.get_mut(word) {
                    *word |= bit;
                }
            }
        }
    }
}

impl State {
    pub(crate) fn context_history(
        &self,
        context: Digest,
        owner: Digest,
        now: Time,
    ) -> ContextHistory {
        let known = self.get::<PastContexts>(shard_key(context), now);
        known.map_or(ContextHistory::Unseen, |known| {
            known.look_up(short_digest(context), short_digest(owner))
        })
    }

    /// Remembers the context's owner, unless it has had one. Returns what was known before.
    pub(super) fn remember_context(
        &mut self,
        context: Digest,
        owner: Digest,
        now: Time,
    ) -> ContextHistory {
        let (history, key) = (self.context_history(context, owner, now), shard_key(context));
        if matches!(history, ContextHistory::Unseen | ContextHistory::Unknown) {
            if self.entry(key).is_none() {
                self.set_cell(key, &Name::default(), PastContexts::default().into_cell(), now);
            }
            self.amend(key, now, |known: &mut PastContexts| {
                known.add(short_digest(context), short_digest(owner))
            });
        }
        history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_id_is_ever_free_again_and_few_new_ones_are_taken_for_old() {
        let id = |number: u32| {
            number.wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b)
        };
        // As full as a shard is after ten million contexts.
        let (mut shard, count) = (PastContexts::default(), 610);
        (0..count).for_each(|number| shard.add(id(number), number));
        assert!(
            (0..count).all(|number| shard.look_up(id(number), count) != ContextHistory::Unseen)
        );
        assert_eq!(shard.look_up(id(count - 1), count - 1), ContextHistory::Own);
        assert_eq!(shard.look_up(id(0), 0), ContextHistory::Unknown);
        let mistaken = (count..count + 100_000)
            .filter(|it| shard.look_up(id(*it), 0) != ContextHistory::Unseen);
        assert!(mistaken.count() < 50);
    }
}
