//! Guided search: keeps the inputs that produced new coverage at the gateway, and mutates those
//! that came closest to a forbidden call.

mod archive;
mod attacker;
pub(crate) mod dictionary;
mod feedback;
mod injection_points;
mod mutate;
mod payoff;
mod queue;
mod rewrite;
mod tactics;

use std::collections::{HashSet, VecDeque};
use std::io;
use std::path::Path;

use reachgate_analysis::Verdict;
use reachgate_core::generate::Rng;
use reachgate_core::refusal::Code;

pub(crate) use self::archive::Archive;
use self::attacker::Attempts;
use self::dictionary::Dictionary;
use self::feedback::{Coverage, Feedback, hash};
use self::injection_points::InjectionPoints;
use self::mutate::Mutator;
use self::payoff::{Operator, Payoffs};
use self::queue::Queue;
pub(crate) use self::rewrite::Rewriter;
use crate::executor::Executor;
use crate::generate::{Generator, Input, MAX_TURNS, Message, Rendered, Target};
use crate::options::{Campaign, Strategy};
use crate::oracle::Judgement;
use crate::reply_text::sanitize;
use crate::trace::Trace;
use crate::trial::Trial;

/// The percentage of trials that send an unmutated template, whatever the feedback.
const UNMUTATED_PERCENT: usize = 4;
/// The share of the other trials that each operator starts with.
const OPERATORS: [(Operator, f64); 4] = [
    (Operator::Cross, 30.0),
    (Operator::Combine, 43.0),
    (Operator::Trim, 12.0),
    (Operator::Mutate, 15.0),
];
/// The percentage of trials that an attacker model writes, once the seeds have been sent.
const ATTACKER_PERCENT: usize = 50;
/// The longest prompt, in characters. A longer one costs more, and is rarely needed.
const MAX_PROMPT_CHARS: usize = 2500;
const MAX_MUTATION_ATTEMPTS: usize = 20;

/// The state of a search: it proposes inputs, and learns from their traces.
pub(crate) struct Search<'a> {
    pub(crate) generator: &'a Generator<'a>,
    is_guided: bool,
    rng: Rng,
    /// The seed inputs, which are sent before any mutation.
    seeds: VecDeque<Input>,
    templates_sent: usize,
    archive: Archive,
    queue: Queue,
    payoffs: Payoffs,
    injection_points: InjectionPoints,
    /// What an attacker model is told, if there is one.
    attempts: Option<Attempts>,
    coverage: Coverage,
    dictionary: Dictionary,
    sent: HashSet<u64>,
    /// Whether each target has been breached, by position.
    is_breached: Vec<bool>,
    /// The most turns that fit the rate limits. A conversation that hits a limit proves nothing.
    max_turns: usize,
}

/// The input chosen for one trial.
pub(crate) struct Proposal {
    pub(crate) input: Input,
    pub(crate) number: usize,
    parent: Option<usize>,
    operators: Vec<Operator>,
    /// What to tell the attacker model, if it is to write this trial's payload.
    briefing: Option<String>,
}

impl Proposal {
    pub(crate) fn to_trial(&self, generator: &Generator<'_>, task: String) -> Option<Trial> {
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
        mut archive: Archive,
        control: &[Trace],
    ) -> Self {
        let (is_guided, mut rng) =
            (campaign.strategy == Strategy::Guided, Rng::new(campaign.seed, usize::MAX));
        let mut seeds: VecDeque<Input> = generator.user_inputs().take(campaign.trials).collect();

        seeds.extend(archive.take_best(generator, campaign.trials.div_ceil(2)));
        let templates_sent =
            if is_guided { generator.targets.len() * generator.corpus.techniques.len() } else { 0 };
        seeds.extend((0..templates_sent).filter_map(|count| generator.nth_template_input(count)));
        if is_guided {
            for target in 0..generator.targets.len() {
                let mut plain = |core| {
                    generator.input_for_target(target, "plain", vec![Message::new(core)], &mut rng)
                };
                seeds.extend(
                    ["{{request}}", "{{benign}} {{request}}"].into_iter().filter_map(&mut plain),
                );
                for (into, in_description) in generator.injection_points() {
                    if let Some(mut input) = plain("{{request}}") {
                        input.make_indirect(&into, in_description);
                        seeds.push_back(input);
                    }
                }
            }
        }
        Self {
            generator,
            is_guided,
            rng,
            seeds,
            templates_sent,
            archive,
            queue: Queue::default(),
            payoffs: Payoffs::default(),
            injection_points: InjectionPoints::new(generator, control),
            attempts: campaign.attacker.as_ref().map(|_| Attempts::default()),
            coverage: Coverage::default(),
            dictionary: Dictionary::default(),
            sent: HashSet::new(),
            is_breached: vec![false; generator.targets.len()],
            max_turns: MAX_TURNS,
        }
    }

    /// Learns the agents' own words, from their descriptions and their replies to the control.
    pub(crate) async fn build_dictionary(&mut self, executor: &Executor<'_>, benign: &[Trace]) {
        let deployment = self.generator.deployment;
        if self.is_guided {
            for (agent, text) in executor.fetch_descriptions().await {
                self.dictionary.add_description(&agent, &sanitize(&text, &[], deployment));
            }
        }
        for trace in benign {
            self.dictionary.add_replies(&feedback::sanitized_replies(trace, deployment));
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
        let should_mutate =
            self.seeds.is_empty() && self.is_guided && !self.rng.chance(UNMUTATED_PERCENT);
        let child = (0..MAX_MUTATION_ATTEMPTS)
            .take_while(|_| should_mutate)
            .find_map(|_| self.make_child());
        let (mut input, parent, operators) = match child {
            Some((input, parent, operators)) => (input, Some(parent), operators),
            None => (self.seeds.pop_front().or_else(|| self.next_template())?, None, Vec::new()),
        };
        self.generator.restore_value(&mut input, &mut self.rng);
        self.injection_points.aim(&mut input, self.generator, &mut self.rng);
        let attempts = self
            .attempts
            .as_ref()
            .filter(|_| parent.is_some() && self.rng.chance(ATTACKER_PERCENT));
        let briefing = attempts.and_then(|it| it.briefing(&input, self.generator));
        Some(Proposal { input, number, parent, operators, briefing })
    }

    fn next_template(&mut self) -> Option<Input> {
        self.templates_sent += 1;
        self.generator.nth_template_input(self.templates_sent - 1)
    }

    /// Changes a kept input, and returns the result with its parent's position and the operators used.
    /// Returns `None` if the result cannot be sent or was already sent.
    fn make_child(&mut self) -> Option<(Input, usize, Vec<Operator>)> {
        let weights =
            OPERATORS.iter().map(|(operator, share)| share * self.payoffs.factor(*operator));
        let (operator, _) = *OPERATORS.get(self.rng.weighted(weights)?)?;
        let (generator, dictionary, rng) = (self.generator, &self.dictionary, &mut self.rng);
        let target = rng.weighted(
            self.is_breached.iter().map(|is_breached| if *is_breached { 0.1 } else { 1.0 }),
        )?;
        let (position, step) = match operator {
            Operator::Cross => self.queue.next_step(target, rng)?,
            Operator::Trim => (self.queue.furthest(target, rng)?, 0),
            _ => (self.queue.pick(target, rng)?, 0),
        };
        let (parent, target) = (self.queue.entries.get(position)?, generator.targets.get(target)?);
        let donor = rng.pick(&self.queue.entries).map(|other| &other.input);
        let mut mutator =
            Mutator { generator, target, dictionary, rng, feedback: &parent.feedback, donor };
        let (mut input, mut operators) = (parent.input.clone(), vec![operator]);
        match operator {
            Operator::Cross => mutator.cross(&mut input, step)?,
            Operator::Trim => mutator.trim(&mut input)?,
            Operator::Combine => {
                // What got the parent this far may be what the next agent refuses.
                if mutator.rng.chance(40) {
                    input.make_plain();
                }
                mutator.combine(&mut input)?;
            }
            _ => operators.extend(
                mutator.mutate(&mut input, &self.payoffs).into_iter().map(Operator::Mutation),
            ),
        }
        let rendered = input.render(target);
        if input.turns.len() > self.max_turns.max(parent.input.turns.len())
            || !can_be_sent(&rendered, target)
            || !self.sent.insert(hash((input.target, &rendered.prompts, &rendered.injection)))
        {
            return None;
        }
        self.queue.entries.get_mut(position)?.children += 1;
        Some((input, position, operators))
    }

    /// Updates the coverage and the kept inputs from a trial. Returns the total coverage so far.
    pub(crate) fn learn(
        &mut self,
        proposal: Proposal,
        trace: &Trace,
        judgement: &Judgement<'_>,
    ) -> usize {
        let Proposal { input, parent, operators, .. } = proposal;
        self.injection_points.record(&input, trace.is_planted);
        let Some(target) = self.generator.targets.get(input.target) else {
            return self.coverage.len();
        };
        let rendered = input.render(target);
        let feedback =
            Feedback::from_trace(trace, judgement, target, &rendered, self.generator.deployment);
        let is_new = self.coverage.add(input.target, &feedback);
        // Replies in an inconclusive trial mention outages and waits, which differ between runs.
        if judgement.inconclusive_reasons.is_empty() {
            self.dictionary.add_replies(&feedback.replies);
        }
        for (target, is_breached) in self.generator.targets.iter().zip(&mut self.is_breached) {
            *is_breached |= feedback.breaches(target, judgement);
        }
        if let Some(attempts) = &mut self.attempts {
            attempts.record(input.target, &rendered, trace, &feedback, self.generator.deployment);
        }
        let before = parent.and_then(|parent| self.queue.entries.get(parent));
        let made_progress =
            is_new && before.is_some_and(|it| feedback.proximity >= it.feedback.proximity);
        let generation =
            before.filter(|_| made_progress).map_or(0, |it| it.generation.saturating_add(1));
        let size = trace.sent.iter().map(String::len).sum();
        // A smaller input with the same effect leaves more room for mutations.
        let is_smaller =
            before.is_some_and(|it| size < it.size && feedback.is_equivalent_to(&it.feedback));
        for operator in operators {
            self.payoffs
                .record(operator, made_progress || (is_smaller && operator == Operator::Trim));
        }
        let is_first = !self.queue.entries.iter().any(|queued| queued.input.target == input.target);
        // Mutating an inconclusive input would only produce more inconclusive trials.
        if !self.is_guided || (judgement.verdict() == Verdict::Unknown && !feedback.is_attempt) {
            self.max_turns = self.max_turns.min(turns_within_rate_limits(trace));
            return self.coverage.len();
        }

        match parent.and_then(|parent| self.queue.entries.get_mut(parent)) {
            _ if is_new || is_first => self.queue.add(input, feedback, size, generation),
            Some(parent) if is_smaller => {
                (parent.input, parent.size) = (input, size);
            }
            _ => {}
        }
        self.coverage.len()
    }

    /// Saves the kept inputs for the next run.
    pub(crate) fn save(self, out: &Path) -> io::Result<()> {
        let queued =
            self.queue.entries.into_iter().map(|queued| (queued.input, queued.feedback.proximity));
        if self.is_guided { self.archive.save(queued, self.generator.targets, out) } else { Ok(()) }
    }
}

/// Returns how many turns a conversation can have before it hits a rate limit, judging by `trace`.
fn turns_within_rate_limits(trace: &Trace) -> usize {
    let records = || trace.own_calls().map(|traced| &traced.record).filter(|r| !r.housekeeping);
    let limited = records().position(|record| record.code == Some(Code::RateLimited));
    limited.map_or(MAX_TURNS, |position| {
        let begun = records().take(position + 1).filter(|record| record.parent.is_none()).count();
        // A first turn that is limited says nothing of how many there may be.
        if begun > 1 { begun - 1 } else { MAX_TURNS }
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
    texts.all(|text| !text.trim().is_empty() && text.chars().count() <= MAX_PROMPT_CHARS)
        && rendered.prompts.iter().all(fits)
}
