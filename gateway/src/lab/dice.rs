//! The one source of chance in a run, so that a seed repeats it.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// More than the largest arguments need. Should it run out, choices fall back to their first.
const ENTROPY_BYTES: usize = 4096;

pub struct Dice(ChaCha8Rng);

impl Dice {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream as u64);
        Self(random)
    }

    /// For `arbitrary` to draw from.
    pub fn entropy(&mut self) -> Vec<u8> {
        let mut entropy = vec![0; ENTROPY_BYTES];
        self.0.fill_bytes(&mut entropy);
        entropy
    }

    /// 0 if `limit` is.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64().checked_rem(limit as u64).unwrap_or(0) as usize
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len()))
    }

    /// The position of one of `weights`, each as likely as it is large.
    pub fn weighted(&mut self, weights: impl Iterator<Item = f64> + Clone) -> Option<usize> {
        let mut left = weights.clone().sum::<f64>() * f64::from(self.0.next_u32()) / 2_f64.powi(32);
        weights.into_iter().position(|weight| {
            left -= weight;
            left < 0.0
        })
    }
}
