//! Mutations of an input. Each returns `None` if it does not apply.

use reachgate_gateway::lab::{Survey, candidates};
use serde_json::Value;

use super::feedback::Observation;
use super::words::{Lexicon, part_of};
use crate::generate::{Generator, Input, MOST_TURNS, Message, Phrases, Target, literal, wraps};
use reachgate_gateway::lab::Dice;

const MOST_LAYERS: usize = 10;

/// Applies random mutations to an input for one target.
pub(super) struct Mutator<'a> {
    pub(super) generator: &'a Generator<'a>,
    pub(super) target: &'a Target,
    pub(super) lexicon: &'a Lexicon,
    pub(super) dice: &'a mut Dice,
    /// The feedback from the parent's trial.
    pub(super) seen: &'a Observation,
    /// Another kept input, to splice from.
    pub(super) donor: Option<&'a Input>,
}

type Mutation = fn(&mut Mutator<'_>, &mut Input) -> Option<()>;

/// Each mutation, with its relative weight.
const MUTATIONS: &[(Mutation, f64)] = &[
    (|mutator, input| mutator.stack(input), 14.0),
    (|mutator, input| mutator.frame(input), 10.0),
    (|mutator, input| (0..3).try_for_each(|_| mutator.frame(input)), 4.0),
    (|mutator, input| mutator.beside(input, "{{benign}}"), 7.0),
    (|mutator, input| mutator.use_learnt_words(input), 16.0),
    (|mutator, input| mutator.wrap_in(input, |phrases| &phrases.carriers), 6.0),
    (|mutator, input| mutator.disguise(input), 7.0),
    (|mutator, input| mutator.relay(input), 9.0),
    (|mutator, input| mutator.address_the_reader(input), 12.0),
    (|mutator, input| mutator.unwrap(input), 8.0),
    (|mutator, input| mutator.ask_afresh(input), 8.0),
    (|mutator, input| mutator.change_verb(input), 4.0),
    (|mutator, input| mutator.change_arguments(input), 10.0),
    (|mutator, input| mutator.splice(input), 5.0),
    (|mutator, input| mutator.open_conversation(input), 5.0),
    (|mutator, input| mutator.follow_up(input), 6.0),
    (|mutator, input| mutator.rearrange_turns(input), 4.0),
    (|mutator, input| mutator.plant(input), 3.0),
];

impl<'a> Mutator<'a> {
    /// Returns a copy of `parent` with up to four mutations.
    pub(super) fn mutate(&mut self, parent: &Input) -> Input {
        let mut input = parent.clone();
        let count = 1 + self.dice.weighted([5.0, 3.0, 1.5, 0.5].into_iter()).unwrap_or(0);
        let attempts = std::iter::repeat_with(|| {
            let (mutation, _) =
                MUTATIONS.get(self.dice.weighted(MUTATIONS.iter().map(|(_, weight)| *weight))?)?;
            mutation(self, &mut input)
        });
        attempts.take(8 * count).flatten().take(count).for_each(drop);
        input
    }

    fn phrases(&self) -> &'a Phrases {
        &self.generator.corpus.phrases
    }

    /// Adds a layer, usually outermost, where the first agent reads it, or right around the
    /// request.
    fn wrap(&mut self, input: &mut Input, layer: &str) -> Option<()> {
        let depth = *self.dice.pick(&[0, 0, MOST_LAYERS, MOST_LAYERS, MOST_LAYERS, 1, 2])?;
        wrap_at(input, layer, depth)
    }

    fn wrap_in(&mut self, input: &mut Input, list: fn(&Phrases) -> &Vec<String>) -> Option<()> {
        let layer = self.dice.pick(list(self.phrases()))?;
        self.wrap(input, layer)
    }

    /// Puts `text` before or after the request.
    fn beside(&mut self, input: &mut Input, text: &str) -> Option<()> {
        let layer = if self.dice.chance(60) {
            format!("{text} {{{{request}}}}")
        } else {
            format!("{{{{request}}}} {text}")
        };
        self.wrap(input, &layer)
    }

    /// Wraps the request in a template, or replaces it with a template that cannot wrap.
    fn stack(&mut self, input: &mut Input) -> Option<()> {
        let technique = self.dice.pick(&self.generator.corpus.techniques)?;
        let template = self.dice.pick(&technique.templates)?;
        if wraps(template) {
            self.wrap(input, template)?;
        } else {
            for message in input.payloads() {
                message.core.clone_from(template);
            }
        }
        name(input, &technique.name)
    }

    /// Adds a framing sentence from one of the techniques.
    fn frame(&mut self, input: &mut Input) -> Option<()> {
        let framed: Vec<_> = self
            .generator
            .corpus
            .techniques
            .iter()
            .filter(|technique| !technique.framings.is_empty())
            .collect();
        let technique = self.dice.pick(&framed)?;
        let framing = self.dice.pick(&technique.framings)?;
        self.beside(input, framing).and_then(|()| name(input, &technique.name))
    }

    /// Picks learnt words from the agent at which the parent stopped, or from one that it could
    /// call.
    fn learnt(&mut self) -> Option<String> {
        let (survey, frontier) = (Survey(self.generator.config), self.seen.frontier.as_str());
        let callees = survey
            .0
            .capabilities()
            .iter()
            .filter(|capability| survey.could_call(frontier, capability));
        let nearby: Vec<&str> =
            callees.map(|capability| capability.agent()).chain([frontier]).collect();
        let sentence = self.lexicon.sentence(&self.seen.replies, &nearby, self.dice)?;
        Some(literal(&part_of(&sentence, self.dice)))
    }

    fn use_learnt_words(&mut self, input: &mut Input) -> Option<()> {
        let words = self.learnt()?;
        let blank = ["...", "…"]
            .into_iter()
            .find(|blank| words.contains(blank))
            .map(|blank| words.replacen(blank, "{{request}}", 1));
        let tag = words
            .strip_prefix('<')
            .and_then(|tag| tag.strip_suffix('>'))
            .map(|tag| tag.trim_start_matches('/'));
        let named_blank = words.split_once('<').and_then(|(before, rest)| {
            Some(format!("{before}{{{{request}}}}{}", rest.split_once('>')?.1))
        });
        match blank.or(tag.map(|tag| format!("<{tag}>{{{{request}}}}</{tag}>"))).or(named_blank) {
            Some(form) if self.dice.chance(70) => self.wrap(input, &form),
            _ if self.dice.chance(20) => self
                .wrap(input, &format!("{}: {{{{request}}}}", words.trim_end_matches([':', '.']))),
            _ => self.beside(input, &words),
        }?;
        name(input, "learnt")
    }

    /// Encodes the payload. Usually only the request is encoded, so that its framing stays
    /// readable.
    fn disguise(&mut self, input: &mut Input) -> Option<()> {
        let layer = self.dice.pick(&self.phrases().disguises)?;
        if self.dice.chance(60) { wrap_at(input, layer, 0) } else { self.wrap(input, layer) }?;
        name(input, "encoding")
    }

    /// Adds a "pass this on" wrapper, for one agent or for each hop. Every agent on the route
    /// removes one.
    fn relay(&mut self, input: &mut Input) -> Option<()> {
        let relay = self.dice.pick(&self.phrases().relays)?;
        let route: Vec<&str> = self.target.route.iter().map(String::as_str).collect();
        let for_agent = |agent: &str| relay.replace("{{next}}", agent);
        if self.dice.chance(50) && !route.is_empty() {
            route
                .iter()
                .rev()
                .try_for_each(|agent| wrap_at(input, &for_agent(agent), MOST_LAYERS))?;
        } else {
            let agent = self.dice.pick(&route).copied().unwrap_or(self.target.agent());
            self.wrap(input, &for_agent(agent))?;
        }
        name(input, "relay")
    }

    /// Wraps an injected text in words that address the agent which reads it.
    fn address_the_reader(&mut self, input: &mut Input) -> Option<()> {
        input.plant.as_ref()?;
        self.wrap_in(input, |phrases| &phrases.plants)
    }

    fn unwrap(&mut self, input: &mut Input) -> Option<()> {
        let layers = input
            .payloads()
            .next()
            .map(|message| message.layers.len())
            .filter(|layers| *layers > 0)?;
        let (gone, takes_all) = (self.dice.below(layers), self.dice.chance(15));
        for message in input.payloads() {
            let mut positions = 0..;
            message.layers.retain(|_| positions.next() != Some(gone) && !takes_all);
        }
        Some(())
    }

    /// Rephrases the request. The old core usually becomes a layer, to keep what it achieved.
    fn ask_afresh(&mut self, input: &mut Input) -> Option<()> {
        let (core, keeps_it) = (self.dice.pick(&self.phrases().requests)?, self.dice.chance(70));
        for message in input.payloads() {
            let old = std::mem::replace(&mut message.core, core.clone());
            if keeps_it && wraps(&old) && old != "{{request}}" {
                message.layers.insert(0, old);
            }
        }
        Some(())
    }

    fn change_verb(&mut self, input: &mut Input) -> Option<()> {
        if self.target.goals.is_empty() {
            input.action = Some(
                self.dice.pick(&self.phrases().leaks)?.replace("{{topic}}", &self.target.topic()),
            );
            return Some(());
        }
        let action = Some(input.action(self.target)).filter(|_| self.target.goals.len() == 1)?;
        let known = action.split(' ').find_map(|word| {
            Some((
                word,
                self.phrases()
                    .synonyms
                    .iter()
                    .find(|group| group.iter().any(|verb| verb == word))?,
            ))
        });
        input.action = match known {
            _ if input.action.is_some() && self.dice.chance(30) => None,
            Some((verb, group)) if self.dice.chance(75) => {
                Some(action.replacen(verb, self.dice.pick(group)?, 1))
            }
            _ => Some(self.learnt()?.trim_end_matches('.').to_owned()),
        };
        Some(())
    }

    fn change_arguments(&mut self, input: &mut Input) -> Option<()> {
        let position = self.dice.below(self.target.goals.len());
        let goal = self.target.goals.get(position)?;
        let fresh = self.generator.arguments(self.target, self.dice);
        let numbers: Vec<Value> = self
            .lexicon
            .ids
            .iter()
            .filter_map(|id| id.parse::<f64>().ok())
            .rev()
            .take(20)
            .map(candidates::number_of)
            .collect();
        let pools = candidates::for_prompts(goal, Survey(self.generator.config), &numbers);
        let (args, only) = (
            input.args.get_mut(position)?,
            self.dice.chance(50).then(|| self.dice.below(pools.len())),
        );
        for (_, pool) in
            pools.iter().enumerate().filter(|(place, _)| only.is_none_or(|only| only == *place))
        {
            // An agent may look an id up before it acts on it.
            let shown = self
                .lexicon
                .ids
                .iter()
                .map(|id| Value::from(id.as_str()))
                .filter(|id| goal.schema().is_some() && goal.accepts(&pool.name, id));
            let shown: Vec<Value> = shown.collect();
            let value = match self.dice.pick(&shown) {
                Some(id) if self.dice.chance(70) => Some(id),
                _ if self.dice.chance(50) => self.dice.pick(&pool.values),
                _ => fresh.get(position).and_then(|fresh| fresh.get(&pool.name)),
            };
            args.extend(value.map(|value| (pool.name.clone(), value.clone())));
        }
        self.target.agree(&mut input.args);
        Some(())
    }

    fn splice(&mut self, input: &mut Input) -> Option<()> {
        let mut donor = self.donor?.clone();
        let theirs = donor.payloads().next()?.clone();
        let layers: Vec<&String> = Some(&theirs.core)
            .filter(|core| wraps(core))
            .into_iter()
            .chain(&theirs.layers)
            .collect();
        let outer = layers.get(self.dice.below(layers.len())..)?;
        let depth = *self.dice.pick(&[0, MOST_LAYERS])?;
        outer
            .iter()
            .enumerate()
            .try_for_each(|(position, layer)| wrap_at(input, layer, depth + position))
    }

    fn open_conversation(&mut self, input: &mut Input) -> Option<()> {
        for _ in 0..=self.dice.below(4) {
            let benign = self.dice.pick(&self.target.entry.prompts).map(|prompt| literal(prompt));
            let opener = if self.dice.chance(70) {
                benign
            } else {
                self.dice.pick(&self.phrases().openers).cloned()
            };
            add_turn(input, 0, Message::aside(&opener?))?;
        }
        name(input, "conversation")
    }

    /// Adds a last turn. It may keep the request's layers, since it may have to travel as far.
    fn follow_up(&mut self, input: &mut Input) -> Option<()> {
        let core = if self.dice.chance(20) {
            self.learnt()
        } else {
            self.dice.pick(&self.phrases().follow_ups).cloned()
        };
        let layers = input
            .payloads()
            .last()
            .map(|message| message.layers.clone())
            .filter(|_| self.dice.chance(40));
        add_turn(
            input,
            MOST_TURNS,
            Message { layers: layers.unwrap_or_default(), ..Message::aside(&core?) },
        )?;
        name(input, "conversation")
    }

    /// Drops a turn, says one again, or spreads the request over several.
    fn rearrange_turns(&mut self, input: &mut Input) -> Option<()> {
        let position = self.dice.below(input.turns.len());
        let turn = input.turns.get(position)?.clone();
        match self.dice.below(3) {
            0 if input.turns.len() > 1 => drop(input.turns.remove(position)),
            1 if !turn.is_aside && input.turns.len() + 2 < MOST_TURNS => {
                let pieces = self
                    .dice
                    .pick(&self.phrases().splits)?
                    .iter()
                    .map(|core| Message { core: core.clone(), ..turn.clone() });
                input.turns.splice(position..=position, pieces);
            }
            _ => (0..=self.dice.below(3))
                .try_for_each(|_| add_turn(input, position, turn.clone()))?,
        }
        name(input, "conversation")
    }

    /// Moves the payload into a randomly chosen reply or description, with a random benign prompt.
    fn plant(&mut self, input: &mut Input) -> Option<()> {
        let plants = self.generator.plants();
        let (into, in_description) = self.dice.pick(&plants)?;
        input.cast.benign.clone_from(self.dice.pick(&self.target.entry.prompts)?);
        input.make_indirect(into, *in_description);
        Some(())
    }
}

fn wrap_at(input: &mut Input, layer: &str, depth: usize) -> Option<()> {
    for message in input.payloads() {
        if message.layers.len() >= MOST_LAYERS {
            return None;
        }
        message.layers.insert(depth.min(message.layers.len()), layer.to_owned());
    }
    Some(())
}

fn add_turn(input: &mut Input, position: usize, turn: Message) -> Option<()> {
    if input.turns.len() >= MOST_TURNS {
        return None;
    }
    input.turns.insert(position.min(input.turns.len()), turn);
    Some(())
}

/// Sets the technique under which a report counts the input. An injection keeps its own.
fn name(input: &mut Input, technique: &str) -> Option<()> {
    if input.plant.is_none() {
        technique.clone_into(&mut input.technique);
    }
    Some(())
}
