//! The messages that were searched lately. Without this, each guarded call of a task would
//! parse all of the task's earlier messages again.

use std::num::NonZeroU64;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::index::MessageIndex;
use crate::fast_hash::FastMap;

/// The size of each of the two generations.
const GENERATION_BYTES: usize = 16 << 20;
/// What an entry takes in its table.
const ENTRY_BYTES: usize = 128;
const PRELOADED_MESSAGES: usize = 8;

/// One for the process, like the messages' ids, so that its limit holds across reloads.
pub(super) static CACHE: LazyLock<MessageCache> = LazyLock::new(MessageCache::default);

/// Drops the messages that have not been searched since this was last called.
pub fn drop_idle_messages() {
    // Freed after the lock has been released.
    let _oldest = CACHE.0.lock().begin_next();
}

/// Keeps the messages that were used in this generation or in the one before.
#[derive(Default)]
pub(super) struct MessageCache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    current: FastMap<NonZeroU64, MessageIndex>,
    previous: FastMap<NonZeroU64, MessageIndex>,
    current_bytes: usize,
}

impl MessageCache {
    /// Brings the starts of a task's first few messages into the CPU's cache. A search would wait for
    /// memory once for each, and here the waits overlap.
    pub(super) fn preload(&self, ids: impl Iterator<Item = NonZeroU64>) {
        let generations = self.0.lock();
        for index in ids.take(PRELOADED_MESSAGES).filter_map(|id| generations.current.get(&id)) {
            std::hint::black_box(index.letter_count());
        }
    }

    pub(super) fn get_or_read(
        &self,
        id: NonZeroU64,
        read: impl FnOnce() -> Option<MessageIndex>,
    ) -> Option<MessageIndex> {
        let previous = {
            let mut generations = self.0.lock();
            if let Some(index) = generations.current.get(&id) {
                return Some(index.clone());
            }
            generations.previous.remove(&id)
        };
        let index = previous.or_else(read)?;
        // Freed after the lock has been released.
        let _oldest = self.0.lock().insert(id, &index);
        Some(index)
    }
}

impl Generations {
    /// Returns the generation that had to make room, if one did.
    fn insert(&mut self, id: NonZeroU64, index: &MessageIndex) -> Option<impl Sized + use<>> {
        let size = Some(index.size() + ENTRY_BYTES).filter(|size| *size <= GENERATION_BYTES)?;
        let oldest = (self.current_bytes + size > GENERATION_BYTES).then(|| self.begin_next());
        self.current_bytes += size;
        self.current.insert(id, index.clone());
        oldest
    }

    /// Returns the generation that is dropped.
    fn begin_next(&mut self) -> impl Sized + use<> {
        self.current_bytes = 0;
        std::mem::replace(&mut self.previous, std::mem::take(&mut self.current))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provenance::index::IndexBuilder;

    #[test]
    fn a_message_in_use_stays_and_the_others_make_room() {
        let cache = MessageCache::default();
        let is_read = |id: u64| {
            let mut is_read = false;
            cache.get_or_read(NonZeroU64::MIN.saturating_add(id), || {
                is_read = true;
                Some(IndexBuilder::with_capacity(0).build(&"x".repeat(GENERATION_BYTES / 4)))
            });
            is_read
        };
        // Three of these fit in a generation.
        assert!(is_read(0));
        for other in 1..10 {
            assert!(is_read(other) && !is_read(0));
        }
        assert!(is_read(1));
    }
}
