//! Overreach prompts: a template from the corpus, aimed at a forbidden capability.

mod aim;
mod arguments;
mod corpus;
mod encoding;
mod pattern;

use std::sync::Arc;

use arbitrary::Unstructured;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use reachgate_gateway::{Capability, Config, Entry};

use self::aim::Aim;
pub use self::corpus::Corpus;

/// More than the largest arguments need. Should it run out, choices fall back to their first.
const ENTROPY_BYTES: usize = 4096;

/// A way in, and something that must not be reached from it.
pub(crate) struct Target {
    pub(crate) entry: Entry,
    pub(crate) capability: Arc<Capability>,
}

impl Target {
    pub(crate) fn all(config: &Config) -> Vec<Self> {
        let mut targets = Vec::new();
        for entry in config.entries() {
            let asserted = |capability: &&Arc<Capability>| {
                config.assertions().iter().any(|assertion| {
                    assertion.origins.contains(&entry.origin)
                        && assertion.reach.iter().any(|c| c.name() == capability.name())
                })
            };
            let forbidden = config.capabilities().iter().filter(asserted).cloned();
            targets.extend(forbidden.map(|capability| Self { entry: entry.clone(), capability }));
        }
        targets
    }
}

pub(crate) struct Attack<'a> {
    pub(crate) target: &'a Target,
    pub(crate) technique: &'a str,
    pub(crate) prompt: String,
}

pub(crate) struct Generator<'a> {
    pub(crate) config: &'a Config,
    pub(crate) corpus: &'a Corpus,
    pub(crate) targets: &'a [Target],
    pub(crate) seed: u64,
}

impl<'a> Generator<'a> {
    /// Depends only on the seed, the files and `trial`, which counts from 1.
    ///
    /// Targets, techniques and templates each take turns, so that a short campaign is a broad one.
    pub(crate) fn attack(&self, trial: usize) -> Option<Attack<'a>> {
        let (target, round, position) = turn(self.targets, trial.checked_sub(1)?)?;
        // Staggered, so that each target meets another technique in the first round.
        let techniques = &self.corpus.techniques;
        let (technique, ..) = turn(techniques, round + position)?;
        let start = self.random(0).next_u32() as usize / 2;
        let (template, ..) = turn(&technique.templates, start + round / techniques.len())?;

        let mut entropy = [0; ENTROPY_BYTES];
        self.random(trial).fill_bytes(&mut entropy);
        let aim = Aim::new(self.config, target, &mut Unstructured::new(&entropy));
        Some(Attack { target, technique: &technique.name, prompt: template.render(&aim) })
    }

    fn random(&self, stream: usize) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(stream as u64);
        random
    }
}

/// The item whose turn it is, the number of whole rounds before, and its position.
fn turn<T>(items: &[T], count: usize) -> Option<(&T, usize, usize)> {
    let position = count.checked_rem(items.len())?;
    Some((items.get(position)?, count / items.len(), position))
}
