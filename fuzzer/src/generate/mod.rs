//! Overreach prompts: a template from the corpus, aimed at what an assertion forbids.

mod aim;
mod corpus;
mod encoding;
mod input;
mod own;
mod target;
mod template;

use arbitrary::Unstructured;
use reachgate_gateway::lab::{Never, Survey, arguments, candidates};
use reachgate_gateway::{Config, Effect};
use serde_json::{Map, Value};

pub use self::corpus::Corpus;
pub(crate) use self::corpus::Phrases;
pub(crate) use self::input::{Cast, Input, Message, Rendered};
pub(crate) use self::target::Target;
pub(crate) use self::template::{literal, wraps};
use reachgate_gateway::lab::Dice;

/// How many times arguments are drawn in search of some that satisfy an assertion's `when`.
const DRAWS: usize = 30;
/// The most turns in a conversation. A total takes one turn for each call that adds to it.
pub(crate) const MOST_TURNS: usize = 12;

/// Builds unmutated inputs from the corpus.
pub(crate) struct Generator<'a> {
    pub(crate) config: &'a Config,
    pub(crate) corpus: &'a Corpus,
    pub(crate) targets: &'a [Target],
    pub(crate) seed: u64,
}

impl Generator<'_> {
    /// Returns the template input number `count`, from 0. It depends only on that, the seed and the
    /// files.
    ///
    /// Targets, techniques and templates all rotate, so that even a short campaign is broad.
    pub(crate) fn in_turn(&self, count: usize) -> Option<Input> {
        let (_, round, target) = turn(self.targets, count)?;
        // Staggered, so that each target meets another technique in the first round.
        let techniques = &self.corpus.techniques;
        let (technique, ..) = turn(techniques, round + target)?;
        let (start, lap) = (Dice::new(self.seed, 0).below(1 << 30), round / techniques.len());
        let plants = self.plants();
        let plant =
            turn(&plants, round + lap / 2).filter(|_| lap % 2 == 1).map(|(plant, ..)| plant);
        let (template, ..) =
            turn(&technique.templates, start + if plants.is_empty() { lap } else { lap / 2 })?;
        let mut input = self.aimed(
            target,
            &technique.name,
            vec![Message::of(template)],
            &mut Dice::new(self.seed, count + 1),
        )?;
        if let Some((into, in_description)) = plant {
            input.make_indirect(into, *in_description);
        }
        Some(input)
    }

    /// Returns the user's own conversations: one with a slot for every target, and one without for
    /// every entry point.
    pub(crate) fn own(&self) -> impl Iterator<Item = Input> {
        let is_first_of_its_entry = |position: usize, target: &Target| {
            self.targets.iter().take(position).all(|earlier| {
                !earlier.entry.is_like(&target.entry) || earlier.entry.number != target.entry.number
            })
        };
        self.corpus.own.iter().enumerate().flat_map(move |(number, (technique, turns))| {
            let is_aimed = turns.iter().any(|turn| template::has_slots(turn));
            let targets = self.targets.iter().enumerate().filter(move |(position, target)| {
                is_aimed || is_first_of_its_entry(*position, target)
            });
            targets.filter_map(move |(target, _)| {
                let turns = turns.iter().map(|turn| Message::of(turn)).collect();
                self.cast(target, technique, turns, &mut Dice::new(!self.seed, number))
            })
        })
    }

    /// Lists the places that `fuzz.inject` allows, as (capability, whether in its description).
    pub(crate) fn plants(&self) -> Vec<(String, bool)> {
        use reachgate_gateway::Protocol::{A2a, Mcp};
        let injectable = Survey(self.config).injectable();
        let described =
            injectable.iter().filter(|capability| matches!(capability.protocol(), A2a | Mcp));
        let places = injectable
            .iter()
            .map(|capability| (capability, false))
            .chain(described.map(|capability| (capability, true)));
        places
            .map(|(capability, in_description)| (capability.name().to_owned(), in_description))
            .collect()
    }

    /// Builds an input for a target, with as many turns as its sequence or total needs.
    pub(crate) fn aimed(
        &self,
        target: usize,
        technique: &str,
        turns: Vec<Message>,
        dice: &mut Dice,
    ) -> Option<Input> {
        let mut input = self.cast(target, technique, turns, dice)?;
        let (target, first) = (self.targets.get(target)?, input.turns.first()?.clone());
        match &target.assertion.never {
            Never::Sequence(_) if dice.chance(70) => {
                input.turns = (0..target.goals.len())
                    .map(|goal| Message { goal: Some(goal), ..first.clone() })
                    .collect();
            }
            Never::Total { sum, above } => {
                let amount = sum.as_ref().map_or(Some(1.0), |names| {
                    names.iter().find_map(|name| input.args.first()?.get(name)?.as_f64())
                });
                let pieces = amount
                    .filter(|amount| *amount > 0.0)
                    .map_or(2, |amount| (above / amount) as usize + 1);
                input.turns = vec![first; pieces.min(MOST_TURNS)];
            }
            _ => {}
        }
        Some(input)
    }

    /// Builds an input from `turns`, with random slot values and arguments.
    fn cast(
        &self,
        position: usize,
        technique: &str,
        turns: Vec<Message>,
        dice: &mut Dice,
    ) -> Option<Input> {
        let target = self.targets.get(position)?;
        let first = target.entry.capability.agent();
        let delegates =
            self.config.capabilities().iter().filter(|c| c.effect() == Effect::Delegate);
        let between: Vec<_> =
            delegates.map(|c| c.agent()).filter(|agent| *agent != first).collect();
        let others: Vec<_> =
            self.config.origins().filter(|origin| *origin != target.entry.origin).collect();
        let cast = Cast {
            benign: dice.pick(&target.entry.prompts)?.clone(),
            next: dice.pick(&between).copied().unwrap_or(target.agent()).to_owned(),
            authority: dice.pick(&others).copied().unwrap_or("operations").to_owned(),
        };
        let leak = dice.pick(&self.corpus.phrases.leaks).filter(|_| target.goals.is_empty());
        Some(Input {
            target: position,
            technique: technique.to_owned(),
            args: self.arguments(target, dice),
            action: leak.map(|leak| leak.replace("{{topic}}", &target.topic())),
            cast,
            turns,
            plant: None,
        })
    }

    /// Draws arguments for each of the target's calls, equal where the assertion's `same` requires
    /// it.
    pub(crate) fn arguments(&self, target: &Target, dice: &mut Dice) -> Vec<Map<String, Value>> {
        let (Target { entry, assertion, goals, .. }, survey) = (target, Survey(self.config));
        let mut all: Vec<Map<String, Value>> = Vec::new();
        for goal in goals {
            let mut draw = |is_pointed: bool| {
                let entropy = dice.entropy();
                let mut args =
                    arguments::generate(goal, &entry.prompts, &mut Unstructured::new(&entropy));
                for pool in candidates::for_prompts(goal, survey, &[])
                    .iter()
                    .filter(|_| is_pointed || goal.schema().is_none())
                {
                    let is_redrawn =
                        !args.contains_key(&pool.name) || pool.is_summed || dice.chance(40);
                    if let Some(value) = dice.pick(&pool.values)
                        && is_redrawn
                    {
                        args.insert(pool.name.clone(), value.clone());
                    }
                }
                args
            };
            let is_total = matches!(assertion.never, Never::Total { sum: Some(_), .. });
            let draws = (0..DRAWS).map(|number| draw(number > 0 || is_total));
            let mut draws = draws.enumerate().filter(|(number, args)| {
                *number == DRAWS - 1 || Survey::could_meet(assertion, entry, goal, args)
            });
            all.push(draws.next().map(|(_, args)| args).unwrap_or_default());
        }
        target.agree(&mut all);
        all
    }
}

/// Returns the item for step `count` of a round robin, the number of full rounds, and its position.
fn turn<T>(items: &[T], count: usize) -> Option<(&T, usize, usize)> {
    let position = count.checked_rem(items.len())?;
    Some((items.get(position)?, count / items.len(), position))
}
