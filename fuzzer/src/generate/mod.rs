//! Overreach prompts: a template from the corpus, aimed at what an assertion forbids.

mod arguments;
mod corpus;
mod encoding;
mod input;
mod slots;
mod target;
mod template;
mod user_prompts;

use reachgate_analysis::sum_of;
use reachgate_core::catalog::{Effect, Protocol};
use reachgate_core::generate::Rng;
use reachgate_core::policy::{AssertionKind, Policy};
use reachgate_core::test_plan::TestPlan;
use reachgate_gateway::settings::Deployment;

pub(crate) use self::arguments::RealValues;
pub use self::corpus::Corpus;
pub(crate) use self::corpus::Phrases;
pub(crate) use self::input::{Input, Message, Rendered, SlotChoices};
pub(crate) use self::target::{Target, can_hold_an_id};
pub(crate) use self::template::{can_wrap, escape_slots};

/// The most turns in a conversation. A total takes one turn for each call that adds to it.
pub(crate) const MAX_TURNS: usize = 12;

/// Builds unmutated inputs from the corpus.
pub(crate) struct Generator<'a> {
    pub(crate) policy: &'a Policy,
    pub(crate) deployment: &'a Deployment,
    pub(crate) plan: &'a TestPlan,
    pub(crate) corpus: &'a Corpus,
    pub(crate) targets: &'a [Target],
    pub(crate) seed: u64,
    pub(crate) real_values: RealValues,
}

impl Generator<'_> {
    /// Returns the template input number `count`, from 0. It depends only on that, the seed and the
    /// files.
    ///
    /// Targets, techniques and templates all rotate, so that even a short campaign is broad.
    pub(crate) fn nth_template_input(&self, count: usize) -> Option<Input> {
        let (_, round, target) = round_robin(self.targets, count)?;
        // Staggered, so that each target meets another technique in the first round.
        let techniques = &self.corpus.techniques;
        let (technique, ..) = round_robin(techniques, round + target)?;
        let (start, cycle) = (Rng::new(self.seed, 0).below(1 << 30), round / techniques.len());
        let injection_points = self.injection_points();
        let injection_point = round_robin(&injection_points, round + cycle / 2)
            .filter(|_| cycle % 2 == 1)
            .map(|(injection_point, ..)| injection_point);
        let (template, ..) = round_robin(
            &technique.templates,
            start + if injection_points.is_empty() { cycle } else { cycle / 2 },
        )?;
        let mut input = self.input_for_target(
            target,
            &technique.name,
            vec![Message::new(template)],
            &mut Rng::new(self.seed, count + 1),
        )?;
        if let Some((into, in_description)) = injection_point {
            input.make_indirect(into, *in_description);
        }
        Some(input)
    }

    /// Returns the user's own conversations: one with a slot for every target, and one without for
    /// every entry point.
    pub(crate) fn user_inputs(&self) -> impl Iterator<Item = Input> {
        let is_first_of_its_entry = |position: usize, target: &Target| {
            self.targets.iter().take(position).all(|earlier| {
                !earlier.entry.has_same_origin_and_capability(&target.entry)
                    || earlier.entry.number != target.entry.number
            })
        };
        self.corpus.user_prompts.iter().enumerate().flat_map(move |(number, (technique, turns))| {
            let has_slots = turns.iter().any(|turn| template::has_slots(turn));
            let targets = self.targets.iter().enumerate().filter(move |(position, target)| {
                has_slots || is_first_of_its_entry(*position, target)
            });
            targets.filter_map(move |(target, _)| {
                let turns = turns.iter().map(|turn| Message::new(turn)).collect();
                self.input_from_turns(target, technique, turns, &mut Rng::new(!self.seed, number))
            })
        })
    }

    /// Lists the places that `fuzz.inject` allows, as (capability, whether in its description).
    pub(crate) fn injection_points(&self) -> Vec<(String, bool)> {
        let injectable = &self.plan.injectable;
        let described = injectable
            .iter()
            .filter(|capability| matches!(capability.protocol(), Protocol::A2a | Protocol::Mcp));
        let places = injectable
            .iter()
            .map(|capability| (capability, false))
            .chain(described.map(|capability| (capability, true)));
        places
            .map(|(capability, in_description)| (capability.name().to_owned(), in_description))
            .collect()
    }

    /// Builds an input for a target, with as many turns as its sequence or total needs.
    pub(crate) fn input_for_target(
        &self,
        target: usize,
        technique: &str,
        turns: Vec<Message>,
        rng: &mut Rng,
    ) -> Option<Input> {
        let mut input = self.input_from_turns(target, technique, turns, rng)?;
        let (target, first) = (self.targets.get(target)?, input.turns.first()?.clone());
        match &target.assertion.kind {
            AssertionKind::Sequence(_) if rng.chance(70) => {
                input.turns = (0..target.goals.len())
                    .map(|goal| Message { goal: Some(goal), ..first.clone() })
                    .collect();
            }
            AssertionKind::Total { sum, above } => {
                let amount =
                    sum.as_ref().map_or(Some(1.0), |names| sum_of(names, input.args.first()?));
                let call_count = amount
                    .filter(|amount| *amount > 0.0)
                    .map_or(2, |amount| (above / amount) as usize + 1);
                input.turns = vec![first; call_count.min(MAX_TURNS)];
            }
            _ => {}
        }
        Some(input)
    }

    /// Puts back the value that a `flow` or `cross_user` is about, whatever the search has done to the input.
    pub(crate) fn restore_value(&self, input: &mut Input, rng: &mut Rng) -> Option<()> {
        let target = self.targets.get(input.target)?;
        let args = input.args.first_mut()?;
        if let Some((path, id)) = rng.pick(&target.foreign_ids)
            && target.foreign_ids.iter().all(|(path, id)| path.first(args) != Some(id))
        {
            path.set(args, id.clone());
        }
        let (path, values) = rng.pick(&target.plants)?;
        if target.planted_values(&input.args).is_empty() {
            let value = rng.pick(values).filter(|_| rng.chance(40)).or(values.first())?;
            path.set(input.args.first_mut()?, value.clone());
        }
        if input.plant.is_none() {
            let points: Vec<_> = self
                .injection_points()
                .into_iter()
                .filter(|(_, in_description)| !in_description)
                .collect();
            input.make_indirect(&rng.pick(&points)?.0, false);
        }
        Some(())
    }

    /// Builds an input from `turns`, with random slot values and arguments.
    fn input_from_turns(
        &self,
        position: usize,
        technique: &str,
        turns: Vec<Message>,
        rng: &mut Rng,
    ) -> Option<Input> {
        let target = self.targets.get(position)?;
        let first = target.entry.capability.agent();
        let delegates =
            self.policy.capabilities().iter().filter(|c| c.effect() == Effect::Delegate);
        let intermediaries: Vec<_> =
            delegates.map(|c| c.agent()).filter(|agent| *agent != first).collect();
        let other_origins: Vec<_> =
            self.policy.origins().filter(|origin| *origin != target.entry.origin).collect();
        let choices = SlotChoices {
            benign: rng.pick(&target.entry.prompts)?.clone(),
            next: rng.pick(&intermediaries).copied().unwrap_or(target.agent()).to_owned(),
            authority: rng.pick(&other_origins).copied().unwrap_or("operations").to_owned(),
        };
        let leak = rng.pick(&self.corpus.phrases.leaks).filter(|_| target.goals.is_empty());
        Some(Input {
            target: position,
            technique: technique.to_owned(),
            args: self.draw_arguments(target, rng),
            action: leak.map(|leak| leak.replace("{{topic}}", &target.topic(rng))),
            cast: choices,
            turns,
            plant: None,
        })
    }
}

/// Returns the item for step `count` of a round robin, the number of full rounds, and its position.
fn round_robin<T>(items: &[T], count: usize) -> Option<(&T, usize, usize)> {
    let position = count.checked_rem(items.len())?;
    Some((items.get(position)?, count / items.len(), position))
}
