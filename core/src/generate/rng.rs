//! The only source of randomness in a run, so that a seed reproduces the run.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng as _, SeedableRng};

/// More than the largest arguments need. If it runs out, `arbitrary` picks the first of each
/// choice.
const ENTROPY_BYTES: usize = 4096;

/// A seeded random number generator.
pub struct Rng(ChaCha8Rng);

impl Rng {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream as u64);
        Self(random)
    }

    /// Random bytes for `arbitrary` to draw from.
    pub fn entropy(&mut self) -> Vec<u8> {
        let mut entropy = vec![0; ENTROPY_BYTES];
        self.0.fill_bytes(&mut entropy);
        entropy
    }

    /// A number in `0..limit`, or 0 if `limit` is 0.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64().checked_rem(limit as u64).unwrap_or(0) as usize
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len()))
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// A random index into `weights`, with probability proportional to its weight.
    pub fn weighted(&mut self, weights: impl Iterator<Item = f64> + Clone) -> Option<usize> {
        let mut left = weights.clone().sum::<f64>() * f64::from(self.0.next_u32()) / 2_f64.powi(32);
        weights.into_iter().position(|weight| {
            left -= weight;
            left < 0.0
        })
    }
}
