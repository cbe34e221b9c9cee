//! Divides a limited resource among callers and upstreams, so that none of them can take all of it.
//!
//! Each may hold only a multiple of what is still free. A lone user of the resource gets most of it,
//! and however many are greedy, something is left for the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;

/// Until this fraction is in use, nothing is counted by holder, and so no lock is taken.
const UNCOUNTED_FRACTION: usize = 8;
/// How many times what is free one caller may hold for one upstream.
const PAIR_FACTOR: usize = 2;
/// The same for all the calls of one caller, and for all the calls to one upstream. It is larger, so
/// that a caller that waits for a hung upstream can still call the others.
const AGENT_FACTOR: usize = 7;

/// A caller and an upstream. `None` stands for all of them.
type Holder = (Option<Name>, Option<Name>);

/// One resource, such as the memory for request bodies.
#[derive(Default)]
pub(crate) struct Shares {
    total: AtomicUsize,
    peak: AtomicUsize,
    by_holder: Mutex<FastMap<Holder, usize>>,
}

/// The part of a resource that one request holds, until it is dropped.
pub(crate) struct Share {
    shares: Arc<Shares>,
    caller: Name,
    upstream: Name,
    amount: usize,
    /// How much of `amount` is in `by_holder`.
    counted: usize,
}

impl Shares {
    /// A share that holds nothing yet.
    pub(crate) fn share(self: &Arc<Self>, caller: &Name, upstream: &Name) -> Share {
        let (caller, upstream) = (caller.clone(), upstream.clone());
        Share { shares: Arc::clone(self), caller, upstream, amount: 0, counted: 0 }
    }

    pub(crate) fn in_use(&self) -> usize {
        self.total.load(Ordering::Relaxed)
    }

    /// The most that was in use since this was last called.
    pub(crate) fn take_peak(&self) -> usize {
        self.peak.swap(0, Ordering::Relaxed).max(self.in_use())
    }
}

impl Share {
    /// Grows the share to `amount`, unless that would leave others too little of `capacity`.
    pub(crate) fn grow_to(&mut self, amount: usize, capacity: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        if more == 0 {
            return true;
        }
        let total = self.shares.total.fetch_add(more, Ordering::Relaxed).saturating_add(more);
        let fits = total <= capacity / UNCOUNTED_FRACTION
            || capacity.checked_sub(total).is_some_and(|free| self.count(more, free));
        if fits {
            self.amount = amount;
        } else {
            self.shares.total.fetch_sub(more, Ordering::Relaxed);
        }
        // A refusal counts as full, since that is what an operator needs to hear of.
        let level = if fits { total } else { capacity };
        if level > self.shares.peak.load(Ordering::Relaxed) {
            self.shares.peak.fetch_max(level, Ordering::Relaxed);
        }
        fits
    }

    /// Ties the share to `bytes`, so that it ends when their last copy has been sent or dropped.
    pub(crate) fn attach(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Held<B> {
            bytes: B,
            _share: Share,
        }
        impl<B: AsRef<[u8]>> AsRef<[u8]> for Held<B> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Held { bytes, _share: self })
    }

    fn count(&mut self, more: usize, free: usize) -> bool {
        let (holders, mut all) = (self.holders(), self.shares.by_holder.lock());
        let held = |holder: &Holder| all.get(holder).copied().unwrap_or(0);
        let [pair, caller, upstream] = &holders;
        let fits = |holder, factor| held(holder) + more <= free.saturating_mul(factor);
        let is_callers_only_share = held(caller) == self.counted;
        let all_fit =
            fits(pair, PAIR_FACTOR) && fits(caller, AGENT_FACTOR) && fits(upstream, AGENT_FACTOR);
        if !is_callers_only_share && !all_fit {
            return false;
        }
        for holder in holders {
            *all.entry(holder).or_default() += more;
        }
        self.counted += more;
        true
    }

    fn holders(&self) -> [Holder; 3] {
        let (caller, upstream) = (Some(self.caller.clone()), Some(self.upstream.clone()));
        [(caller.clone(), upstream.clone()), (caller, None), (None, upstream)]
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shares.total.fetch_sub(self.amount, Ordering::Relaxed);
        if self.counted > 0 {
            let mut all = self.shares.by_holder.lock();
            for holder in self.holders() {
                match all.get_mut(&holder) {
                    Some(held) if *held > self.counted => *held -= self.counted,
                    _ => drop(all.remove(&holder)),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 4096;

    fn take(shares: &Arc<Shares>, caller: &str, upstream: &str) -> Option<Share> {
        let mut share = shares.share(&caller.into(), &upstream.into());
        share.grow_to(1, CAPACITY).then_some(share)
    }

    fn take_all(shares: &Arc<Shares>, caller: &str, upstream: &str) -> Vec<Share> {
        std::iter::from_fn(|| take(shares, caller, upstream)).collect()
    }

    #[test]
    fn a_caller_that_waits_for_one_upstream_can_call_another() {
        let shares = Arc::default();
        let hung = take_all(&shares, "web", "hung");
        assert_eq!(hung.len(), 2901);
        assert!(take_all(&shares, "web", "other").len() > 500);
        drop(hung);
        assert_eq!((shares.in_use(), shares.by_holder.lock().len()), (0, 0));
    }

    #[test]
    fn neither_a_caller_nor_an_upstream_gets_everything_through_many_others() {
        for is_one_caller in [true, false] {
            let shares = Arc::default();
            let greedy = (0..50).map(|n| n.to_string()).map(|other| {
                let (caller, upstream) =
                    if is_one_caller { ("x", &*other) } else { (&*other, "x") };
                take_all(&shares, caller, upstream)
            });
            let _held: Vec<_> = greedy.collect();
            assert!(take_all(&shares, "quiet", "healthy").len() > 200);
        }
    }
}
