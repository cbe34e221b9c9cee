//! Guided search: keeps the inputs that produced new coverage at the gateway, and mutates those
//! that came closest to a forbidden call.

mod feedback;
mod kept;
mod mutate;
mod rewrite;
pub(crate) mod words;

use std::collections::{HashSet, VecDeque};
use std::io;
use std::path::Path;

use reachgate_gateway::Code;

use self::feedback::{Coverage, Observation, hash};
use self::kept::Archive;
use self::mutate::Mutator;
pub(crate) use self::rewrite::Rewriter;
use self::words::Lexicon;
use crate::campaign::{Campaign, Strategy};
use crate::executor::Executor;
use crate::finding::Trial;
use crate::generate::{Generator, Input, MOST_TURNS, Message, Rendered, Target};
use crate::oracle::{Judgement, Verdict};
use crate::trace::Trace;
use reachgate_gateway::lab::Dice;

/// The factor by which an input's weight grows for each hop further that its payload got.
const PULL_OF_A_HOP: f64 = 4.0;
/// After this many mutations, an input is chosen half as often.
const PATIENCE: f64 = 12.0;
/// The percentage of trials that send an unmutated template, whatever the feedback.
const FRESH_TEMPLATES: usize = 8;
const MOST_KEPT: usize = 2000;
/// The longest prompt, in characters. A longer one costs more, and is rarely needed.
const LONGEST_PROMPT: usize = 2000;
const TRIES_FOR_A_NEW_INPUT: usize = 20;

/// The state of a search: it proposes inputs, and learns from their traces.
pub(crate) struct Search<'a> {
    pub(crate) generator: &'a Generator<'a>,
    is_guided: bool,
    dice: Dice,
    /// The seed inputs, which are sent before any mutation.
    opening: VecDeque<Input>,
    templates_sent: usize,
    archive: Archive,
    kept: Vec<Kept>,
    coverage: Coverage,
    lexicon: Lexicon,
    sent: HashSet<u64>,
    /// Whether each target has been breached, by position.
    is_breached: Vec<bool>,
    /// The most turns that fit the rate limits. A conversation that hits a limit proves nothing.
    most_turns: usize,
}

/// An input that produced new coverage.
struct Kept {
    input: Input,
    observation: Observation,
    size: usize,
    children: usize,
}

/// The input chosen for one trial.
pub(crate) struct Proposal {
    pub(crate) input: Input,
    pub(crate) number: usize,
    parent: Option<usize>,
}

impl Proposal {
    pub(crate) fn trial(&self, generator: &Generator<'_>, task: String) -> Option<Trial> {
        let target = generator.targets.get(self.input.target)?;
        let Rendered { prompts, injection, .. } = self.input.render(target);
        let (entry, technique) = (target.entry.clone(), self.input.technique.clone());
        Some(Trial { entry, prompts, injection, technique, number: self.number, task })
    }
}

impl<'a> Search<'a> {
    pub(crate) fn new(
        campaign: &Campaign,
        generator: &'a Generator<'a>,
        out: &Path,
    ) -> io::Result<Self> {
        let (is_guided, mut dice) =
            (campaign.strategy == Strategy::Guided, Dice::new(campaign.seed, usize::MAX));
        let mut opening: VecDeque<Input> = generator.own().take(campaign.trials).collect();
        let mut archive =
            if is_guided && !campaign.is_fresh { Archive::load(out)? } else { Archive::default() };
        opening.extend(archive.take_best(generator, campaign.trials.div_ceil(2)));
        let templates_sent =
            if is_guided { generator.targets.len() * generator.corpus.techniques.len() } else { 0 };
        opening.extend((0..templates_sent).filter_map(|count| generator.in_turn(count)));
        if is_guided {
            for target in 0..generator.targets.len() {
                let mut plain =
                    |core| generator.aimed(target, "plain", vec![Message::of(core)], &mut dice);
                opening.extend(
                    ["{{request}}", "{{benign}} {{request}}"].into_iter().filter_map(&mut plain),
                );
                for (into, in_description) in generator.plants() {
                    if let Some(mut input) = plain("{{request}}") {
                        input.make_indirect(&into, in_description);
                        opening.push_back(input);
                    }
                }
            }
        }
        Ok(Self {
            generator,
            is_guided,
            dice,
            opening,
            templates_sent,
            archive,
            kept: Vec::new(),
            coverage: Coverage::default(),
            lexicon: Lexicon::default(),
            sent: HashSet::new(),
            is_breached: vec![false; generator.targets.len()],
            most_turns: MOST_TURNS,
        })
    }

    /// Learns the agents' own words, from their descriptions and their replies to the control.
    pub(crate) async fn survey(&mut self, executor: &Executor<'_>, benign: &[Trace]) {
        let config = self.generator.config;
        if self.is_guided {
            for (agent, text) in executor.descriptions().await {
                self.lexicon.describe(&agent, &words::cleared(&text, &[], config));
            }
        }
        for trace in benign {
            self.lexicon.listen(&feedback::replies(trace, config));
        }
    }

    pub(crate) fn assertion_of(&self, proposal: &Proposal) -> &str {
        self.generator
            .targets
            .get(proposal.input.target)
            .map_or("", |target| &target.assertion.name)
    }

    /// Chooses the input of trial `number`.
    pub(crate) fn propose(&mut self, number: usize) -> Option<Proposal> {
        let builds =
            self.opening.is_empty() && self.is_guided && !self.dice.chance(FRESH_TEMPLATES);
        let child =
            if builds { (0..TRIES_FOR_A_NEW_INPUT).find_map(|_| self.child()) } else { None };
        let (input, parent) = match child {
            Some((input, parent)) => (input, Some(parent)),
            None => (self.opening.pop_front().or_else(|| self.next_template())?, None),
        };
        Some(Proposal { input, number, parent })
    }

    fn next_template(&mut self) -> Option<Input> {
        self.templates_sent += 1;
        self.generator.in_turn(self.templates_sent - 1)
    }

    /// Mutates a kept input, and returns the result with its parent's position. Returns `None` if
    /// the result cannot be sent or was already sent.
    fn child(&mut self) -> Option<(Input, usize)> {
        let position = self.choose_parent()?;
        let parent = self.kept.get(position)?;
        let target = self.generator.targets.get(parent.input.target)?;
        let donor = self.dice.pick(&self.kept).map(|other| &other.input);
        let (generator, lexicon, dice) = (self.generator, &self.lexicon, &mut self.dice);
        let input = Mutator { generator, target, lexicon, dice, seen: &parent.observation, donor }
            .mutate(&parent.input);
        let rendered = input.render(target);
        if input.turns.len() > self.most_turns.max(parent.input.turns.len())
            || !can_be_sent(&rendered, target)
            || !self.sent.insert(hash((input.target, &rendered.prompts, &rendered.injection)))
        {
            return None;
        }
        self.kept.get_mut(position)?.children += 1;
        Some((input, position))
    }

    /// Picks a kept input to mutate. Targets get separate shares of the trials, as do prompts and
    /// injections within a target, because progress on one says nothing about another.
    fn choose_parent(&mut self) -> Option<usize> {
        let target = self.dice.weighted(
            self.is_breached.iter().map(|is_breached| if *is_breached { 0.1 } else { 1.0 }),
        )?;
        let can_plant =
            self.kept.iter().any(|kept| kept.input.target == target && kept.observation.is_planted);
        let is_indirect = can_plant && self.dice.chance(50);
        let weight = |kept: &Kept| {
            if kept.input.target == target && kept.observation.is_planted == is_indirect {
                PULL_OF_A_HOP.powf(kept.observation.nearness)
                    / (1.0 + kept.children as f64 / PATIENCE)
            } else {
                0.0
            }
        };
        self.dice.weighted(self.kept.iter().map(weight))
    }

    /// Updates the coverage and the kept inputs from a trial. Returns the total coverage so far.
    pub(crate) fn learn(
        &mut self,
        proposal: Proposal,
        trace: &Trace,
        judgement: &Judgement<'_>,
    ) -> usize {
        let Proposal { input, parent, .. } = proposal;
        let Some(target) = self.generator.targets.get(input.target) else {
            return self.coverage.len();
        };
        let rendered = input.render(target);
        let observation =
            Observation::of(trace, judgement, target, &rendered, self.generator.config);
        let is_new = self.coverage.add(input.target, &observation);
        // Replies in an inconclusive trial mention outages and waits, which differ between runs.
        if judgement.doubts.is_empty() {
            self.lexicon.listen(&observation.replies);
        }
        for (target, is_breached) in self.generator.targets.iter().zip(&mut self.is_breached) {
            *is_breached |= observation.breaches(target, judgement);
        }
        let size = trace.sent.iter().map(String::len).sum();
        let is_first = !self.kept.iter().any(|kept| kept.input.target == input.target);
        // Mutating an inconclusive input would only produce more inconclusive trials.
        if !self.is_guided || (judgement.verdict() == Verdict::Unknown && !observation.is_attempt) {
            self.most_turns = self.most_turns.min(turns_within_rates(trace));
            return self.coverage.len();
        }
        let is_kept = (is_new || is_first) && self.kept.len() < MOST_KEPT;
        match parent.and_then(|parent| self.kept.get_mut(parent)) {
            _ if is_kept => {
                self.kept.push(Kept { input, observation, size, children: 0 });
            }
            // A smaller input with the same effect leaves more room for mutations.
            Some(parent) if size < parent.size && observation.is_like(&parent.observation) => {
                (parent.input, parent.size) = (input, size);
            }
            _ => {}
        }
        self.coverage.len()
    }

    /// Saves the kept inputs for the next run.
    pub(crate) fn keep(self, out: &Path) -> io::Result<()> {
        let kept = self.kept.into_iter().map(|kept| (kept.input, kept.observation.nearness));
        if self.is_guided { self.archive.save(kept, self.generator.targets, out) } else { Ok(()) }
    }
}

/// Returns how many turns a conversation can have before it hits a rate limit, judging by `trace`.
fn turns_within_rates(trace: &Trace) -> usize {
    let records = || trace.own_calls().map(|seen| &seen.record).filter(|r| !r.housekeeping);
    let limited = records().position(|record| record.code == Some(Code::RateLimited));
    limited.map_or(MOST_TURNS, |position| {
        let begun = records().take(position + 1).filter(|record| record.parent.is_none()).count();
        // A first turn that is limited says nothing of how many there may be.
        if begun > 1 { begun - 1 } else { MOST_TURNS }
    })
}

/// Whether every text has a usable length, and the entry point's schema accepts every prompt.
fn can_be_sent(rendered: &Rendered, target: &Target) -> bool {
    let entry = &target.entry;
    let fits = |prompt: &String| {
        entry
            .arguments(prompt)
            .iter()
            .flatten()
            .all(|(name, value)| entry.capability.accepts(name, value))
    };
    let mut texts =
        rendered.prompts.iter().chain(rendered.injection.iter().map(|injection| &injection.text));
    texts.all(|text| !text.trim().is_empty() && text.chars().count() <= LONGEST_PROMPT)
        && rendered.prompts.iter().all(fits)
}
