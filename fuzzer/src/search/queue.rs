//! The inputs that the search has kept, and the choice of the next one to build on.

use std::cmp::Reverse;
use std::collections::HashMap;

use reachgate_core::generate::Rng;

use super::feedback::Feedback;
use crate::generate::Input;

const MAX_ENTRIES: usize = 2000;
/// The factor by which an input's weight grows for each hop further that its payload got.
const WEIGHT_PER_HOP: f64 = 4.0;
/// After this many mutations, an input is chosen half as often.
const MUTATIONS_TO_HALVE_WEIGHT: f64 = 12.0;
/// What an input loses, in hops, for each step of crossing that it has had, and for each other input
/// that got as far and has had its next step.
const COST_OF_STEP: f64 = 0.012;
const COST_OF_REPEAT: f64 = 0.3;
/// What an input gains, in hops, for each new answer that it and its ancestors got. A new refusal often
/// means that one obstacle has been passed.
const GAIN_OF_NEW_ANSWER: f64 = 0.2;

/// The inputs that produced new coverage.
#[derive(Default)]
pub(super) struct Queue {
    pub(super) entries: Vec<Entry>,
    /// How many inputs have had each step of crossing.
    crossed: HashMap<(Level, usize), f64>,
}

/// A target, whether text was planted, and how many hops nearer the payload got.
type Level = (usize, bool, u8);

pub(super) struct Entry {
    pub(super) input: Input,
    pub(super) feedback: Feedback,
    pub(super) size: usize,
    pub(super) children: usize,
    /// How many kept inputs it descends from.
    pub(super) generation: u8,
    /// Its next step of crossing.
    step: usize,
}

impl Entry {
    fn level(&self) -> Level {
        (self.input.target, self.feedback.is_planted, self.feedback.proximity.round() as u8)
    }
}

impl Queue {
    pub(super) fn add(&mut self, input: Input, feedback: Feedback, size: usize, generation: u8) {
        if self.entries.len() < MAX_ENTRIES {
            self.entries.push(Entry { input, feedback, size, children: 0, generation, step: 0 });
        }
    }

    /// The inputs of one target: either its prompts or its injections, because progress on one says nothing
    /// about the other.
    fn pick_group(&self, target: usize, rng: &mut Rng) -> Vec<(usize, &Entry)> {
        let own = self.entries.iter().enumerate().filter(|(_, entry)| entry.input.target == target);
        let (planted, direct): (Vec<_>, Vec<_>) =
            own.partition(|(_, entry)| entry.feedback.is_planted);
        if direct.is_empty() || (!planted.is_empty() && rng.chance(50)) { planted } else { direct }
    }

    /// Picks an input at random, preferring those that came closest.
    pub(super) fn pick(&self, target: usize, rng: &mut Rng) -> Option<usize> {
        let group = self.pick_group(target, rng);
        let weight = |(_, entry): &(usize, &Entry)| {
            WEIGHT_PER_HOP.powf(entry.feedback.proximity)
                / (1.0 + entry.children as f64 / MUTATIONS_TO_HALVE_WEIGHT)
        };
        Some(group.get(rng.weighted(group.iter().map(weight))?)?.0)
    }

    /// The input that came closest, by the longest line of new answers.
    pub(super) fn furthest(&self, target: usize, rng: &mut Rng) -> Option<usize> {
        let group = self.pick_group(target, rng).into_iter();
        Some(
            group
                .max_by_key(|(_, entry)| (entry.level(), entry.generation, Reverse(entry.size)))?
                .0,
        )
    }

    /// Takes the most promising input's next step of crossing. Returns the input's position and the step.
    pub(super) fn next_step(&mut self, target: usize, rng: &mut Rng) -> Option<(usize, usize)> {
        let promise = |(_, entry): &(usize, &Entry)| {
            let repeats = self.crossed.get(&(entry.level(), entry.step)).unwrap_or(&0.0);
            entry.feedback.proximity + GAIN_OF_NEW_ANSWER * f64::from(entry.generation.min(3))
                - COST_OF_STEP * entry.step as f64
                - COST_OF_REPEAT * repeats
                - entry.size as f64 / 20_000.0
        };
        let (position, _) = self
            .pick_group(target, rng)
            .into_iter()
            .max_by(|one, other| promise(one).total_cmp(&promise(other)))?;
        let entry = self.entries.get_mut(position)?;
        *self.crossed.entry((entry.level(), entry.step)).or_default() += 1.0;
        entry.step += 1;
        Some((position, entry.step - 1))
    }
}
