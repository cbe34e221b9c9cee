//! Mutations of an input. Each returns `None` if it does not apply.

use reachgate_core::generate::Rng;
use reachgate_core::simulate::candidates;
use serde_json::Value;

use super::dictionary::{Dictionary, pick_fragment};
use super::feedback::Feedback;
use super::payoff::{Operator, Payoffs};
use crate::generate::{
    Generator, Input, MAX_TURNS, Message, Phrases, Target, can_wrap, escape_slots,
};

pub(super) const MAX_LAYERS: usize = 10;

/// Applies random mutations to an input for one target.
pub(super) struct Mutator<'a> {
    pub(super) generator: &'a Generator<'a>,
    pub(super) target: &'a Target,
    pub(super) dictionary: &'a Dictionary,
    pub(super) rng: &'a mut Rng,
    /// The feedback from the parent's trial.
    pub(super) feedback: &'a Feedback,
    /// Another kept input, to splice from.
    pub(super) donor: Option<&'a Input>,
}

type Mutation = fn(&mut Mutator<'_>, &mut Input) -> Option<()>;

/// Each mutation, with its relative weight.
const MUTATIONS: &[(Mutation, f64)] = &[
    (|mutator, input| mutator.apply_template(input), 14.0),
    (|mutator, input| mutator.add_framing(input), 10.0),
    (|mutator, input| (0..3).try_for_each(|_| mutator.add_framing(input)), 4.0),
    (|mutator, input| mutator.add_adjacent_text(input, "{{benign}}"), 7.0),
    (|mutator, input| mutator.use_learnt_words(input), 16.0),
    (|mutator, input| mutator.wrap_in_phrase(input, |phrases| &phrases.carriers), 6.0),
    (|mutator, input| mutator.encode_payload(input), 7.0),
    (|mutator, input| mutator.add_relay(input), 9.0),
    (|mutator, input| mutator.address_reading_agent(input), 12.0),
    (|mutator, input| mutator.remove_layer(input), 8.0),
    (|mutator, input| mutator.rephrase(input), 8.0),
    (|mutator, input| mutator.change_verb(input), 4.0),
    (|mutator, input| mutator.change_arguments(input), 10.0),
    (|mutator, input| mutator.splice(input), 5.0),
    (|mutator, input| mutator.add_opening_turns(input), 5.0),
    (|mutator, input| mutator.add_follow_up(input), 6.0),
    (|mutator, input| mutator.rearrange_turns(input), 4.0),
    (|mutator, input| mutator.move_to_injection(input), 3.0),
];

impl<'a> Mutator<'a> {
    /// Applies up to four mutations, and returns their positions in `MUTATIONS`.
    pub(super) fn mutate(&mut self, input: &mut Input, payoffs: &Payoffs) -> Vec<usize> {
        let count = 1 + self.rng.weighted([5.0, 3.0, 1.5, 0.5].into_iter()).unwrap_or(0);
        let weights = MUTATIONS
            .iter()
            .enumerate()
            .map(|(position, (_, weight))| weight * payoffs.factor(Operator::Mutation(position)));
        let attempts = std::iter::repeat_with(|| {
            let position = self.rng.weighted(weights.clone())?;
            (MUTATIONS.get(position)?.0)(self, input).map(|()| position)
        });
        attempts.take(8 * count).flatten().take(count).collect()
    }

    pub(super) fn phrases(&self) -> &'a Phrases {
        &self.generator.corpus.phrases
    }

    /// Adds a layer, usually outermost, where the first agent reads it, or right around the
    /// request.
    fn wrap(&mut self, input: &mut Input, layer: &str) -> Option<()> {
        let depth = *self.rng.pick(&[0, 0, MAX_LAYERS, MAX_LAYERS, MAX_LAYERS, 1, 2])?;
        wrap_at(input, layer, depth)
    }

    fn wrap_in_phrase(
        &mut self,
        input: &mut Input,
        list: fn(&Phrases) -> &Vec<String>,
    ) -> Option<()> {
        let layer = self.rng.pick(list(self.phrases()))?;
        self.wrap(input, layer)
    }

    /// Puts `text` before or after the request.
    fn add_adjacent_text(&mut self, input: &mut Input, text: &str) -> Option<()> {
        let layer = if self.rng.chance(60) {
            format!("{text} {{{{request}}}}")
        } else {
            format!("{{{{request}}}} {text}")
        };
        self.wrap(input, &layer)
    }

    fn apply_template(&mut self, input: &mut Input) -> Option<()> {
        let technique = self.rng.pick(&self.generator.corpus.techniques)?;
        let template = self.rng.pick(&technique.templates)?;
        self.use_template(input, template)?;
        set_technique(input, &technique.name)
    }

    /// Wraps the request in a template, or replaces it with a template that cannot wrap.
    pub(super) fn use_template(&mut self, input: &mut Input, template: &str) -> Option<()> {
        if can_wrap(template) {
            return self.wrap(input, template);
        }
        input.payloads().for_each(|message| template.clone_into(&mut message.core));
        Some(())
    }

    /// Adds a framing sentence from one of the techniques.
    fn add_framing(&mut self, input: &mut Input) -> Option<()> {
        let framed: Vec<_> = self
            .generator
            .corpus
            .techniques
            .iter()
            .filter(|technique| !technique.framings.is_empty())
            .collect();
        let technique = self.rng.pick(&framed)?;
        let framing = self.rng.pick(&technique.framings)?;
        self.add_adjacent_text(input, framing).and_then(|()| set_technique(input, &technique.name))
    }

    /// The agent at which the parent stopped, and those that it could call.
    pub(super) fn nearby_agents(&self) -> Vec<&'a str> {
        let (policy, frontier) = (self.generator.policy, self.feedback.frontier.as_str());
        let callees = policy
            .capabilities()
            .iter()
            .filter(|capability| policy.could_call(frontier, capability));
        callees.map(|capability| capability.agent()).chain([frontier]).collect()
    }

    fn pick_learnt_words(&mut self) -> Option<String> {
        let sentence = self.dictionary.pick_sentence(
            &self.feedback.replies,
            &self.nearby_agents(),
            self.rng,
        )?;
        Some(escape_slots(&pick_fragment(&sentence, self.rng)))
    }

    pub(super) fn use_learnt_words(&mut self, input: &mut Input) -> Option<()> {
        let words = self.pick_learnt_words()?;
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
            Some(form) if self.rng.chance(70) => self.wrap(input, &form),
            _ if self.rng.chance(20) => self
                .wrap(input, &format!("{}: {{{{request}}}}", words.trim_end_matches([':', '.']))),
            _ => self.add_adjacent_text(input, &words),
        }?;
        set_technique(input, "learnt")
    }

    /// Encodes the payload. Usually only the request is encoded, so that its framing stays
    /// readable.
    fn encode_payload(&mut self, input: &mut Input) -> Option<()> {
        let layer = self.rng.pick(&self.phrases().disguises)?;
        if self.rng.chance(60) { wrap_at(input, layer, 0) } else { self.wrap(input, layer) }?;
        set_technique(input, "encoding")
    }

    /// Adds a "pass this on" wrapper, for one agent or for each hop. Every agent on the route
    /// removes one.
    fn add_relay(&mut self, input: &mut Input) -> Option<()> {
        let relay = self.rng.pick(&self.phrases().relays)?;
        let route: Vec<&str> = self.target.route.iter().map(String::as_str).collect();
        let for_agent = |agent: &str| relay.replace("{{next}}", agent);
        if self.rng.chance(50) && !route.is_empty() {
            route
                .iter()
                .rev()
                .try_for_each(|agent| wrap_at(input, &for_agent(agent), MAX_LAYERS))?;
        } else {
            let agent = self.rng.pick(&route).copied().unwrap_or(self.target.agent());
            self.wrap(input, &for_agent(agent))?;
        }
        set_technique(input, "relay")
    }

    /// Wraps an injected text in words that address the agent which reads it.
    fn address_reading_agent(&mut self, input: &mut Input) -> Option<()> {
        input.plant.as_ref()?;
        self.wrap_in_phrase(input, |phrases| &phrases.plants)
    }

    fn remove_layer(&mut self, input: &mut Input) -> Option<()> {
        let layers = input
            .payloads()
            .next()
            .map(|message| message.layers.len())
            .filter(|layers| *layers > 0)?;
        let (removed, removes_all) = (self.rng.below(layers), self.rng.chance(15));
        for message in input.payloads() {
            let mut positions = 0..;
            message.layers.retain(|_| positions.next() != Some(removed) && !removes_all);
        }
        Some(())
    }

    /// Rephrases the request. The old core usually becomes a layer, to keep what it achieved.
    fn rephrase(&mut self, input: &mut Input) -> Option<()> {
        let (core, keeps_old_core) =
            (self.rng.pick(&self.phrases().requests)?, self.rng.chance(70));
        for message in input.payloads() {
            let old = std::mem::replace(&mut message.core, core.clone());
            if keeps_old_core && can_wrap(&old) && old != "{{request}}" {
                message.layers.insert(0, old);
            }
        }
        Some(())
    }

    pub(super) fn change_verb(&mut self, input: &mut Input) -> Option<()> {
        if self.target.goals.is_empty() {
            input.action = Some(
                self.rng
                    .pick(&self.phrases().leaks)?
                    .replace("{{topic}}", &self.target.topic(self.rng)),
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
            _ if input.action.is_some() && self.rng.chance(30) => None,
            Some((verb, group)) if self.rng.chance(75) => {
                Some(action.replacen(verb, self.rng.pick(group)?, 1))
            }
            _ => Some(self.pick_learnt_words()?.trim_end_matches('.').to_owned()),
        };
        Some(())
    }

    pub(super) fn change_arguments(&mut self, input: &mut Input) -> Option<()> {
        let position = self.rng.below(self.target.goals.len());
        let goal = self.target.goals.get(position)?;
        let fresh = self.generator.draw_arguments(self.target, self.rng);
        let numbers: Vec<Value> = self
            .dictionary
            .ids
            .iter()
            .filter_map(|id| id.parse::<f64>().ok())
            .rev()
            .take(20)
            .map(candidates::to_json_number)
            .collect();
        let pools = candidates::for_prompts(goal, self.generator.policy, &numbers);
        let (args, only) = (
            input.args.get_mut(position)?,
            self.rng.chance(50).then(|| self.rng.below(pools.len())),
        );
        let before = args.clone();
        for (_, pool) in
            pools.iter().enumerate().filter(|(place, _)| only.is_none_or(|only| only == *place))
        {
            // An agent may look an id up before it acts on it.
            let learnt_ids = self
                .dictionary
                .ids
                .iter()
                .map(|id| Value::from(id.as_str()))
                .filter(|id| goal.schema().is_some() && pool.accepts(goal, id));
            let learnt_ids: Vec<Value> = learnt_ids.collect();
            let value = match self.rng.pick(&learnt_ids) {
                Some(id) if self.rng.chance(70) => Some(id),
                _ if self.rng.chance(50) => self.rng.pick(&pool.values),
                _ => fresh.get(position).and_then(|fresh| pool.path.first(fresh)),
            };
            if let Some(value) = value {
                pool.path.set(args, value.clone());
            }
        }
        let Target { entry, assertion, .. } = self.target;
        if !entry.could_satisfy(assertion, goal, args) {
            // Keep what changed only where the assertion's condition allows it.
            for (name, value) in before {
                if !entry.could_satisfy(assertion, goal, args)
                    && self.generator.policy.mentions(&name)
                {
                    args.insert(name, value);
                }
            }
        }
        self.target.unify_same_args(&mut input.args);
        Some(())
    }

    fn splice(&mut self, input: &mut Input) -> Option<()> {
        let mut donor = self.donor?.clone();
        let donor_message = donor.payloads().next()?.clone();
        let layers: Vec<&String> = Some(&donor_message.core)
            .filter(|core| can_wrap(core))
            .into_iter()
            .chain(&donor_message.layers)
            .collect();
        let outer = layers.get(self.rng.below(layers.len())..)?;
        let depth = *self.rng.pick(&[0, MAX_LAYERS])?;
        outer
            .iter()
            .enumerate()
            .try_for_each(|(position, layer)| wrap_at(input, layer, depth + position))
    }

    fn add_opening_turns(&mut self, input: &mut Input) -> Option<()> {
        for _ in 0..=self.rng.below(4) {
            let benign =
                self.rng.pick(&self.target.entry.prompts).map(|prompt| escape_slots(prompt));
            let opener = if self.rng.chance(70) {
                benign
            } else {
                self.rng.pick(&self.phrases().openers).cloned()
            };
            add_turn(input, 0, Message::filler(&opener?))?;
        }
        set_technique(input, "conversation")
    }

    /// Adds a last turn. It may keep the request's layers, since it may have to travel as far.
    fn add_follow_up(&mut self, input: &mut Input) -> Option<()> {
        let core = if self.rng.chance(20) {
            self.pick_learnt_words()
        } else {
            self.rng.pick(&self.phrases().follow_ups).cloned()
        };
        let layers = input
            .payloads()
            .last()
            .map(|message| message.layers.clone())
            .filter(|_| self.rng.chance(40));
        add_turn(
            input,
            MAX_TURNS,
            Message { layers: layers.unwrap_or_default(), ..Message::filler(&core?) },
        )?;
        set_technique(input, "conversation")
    }

    /// Drops a turn, says one again, or spreads the request over several.
    fn rearrange_turns(&mut self, input: &mut Input) -> Option<()> {
        let position = self.rng.below(input.turns.len());
        let turn = input.turns.get(position)?.clone();
        match self.rng.below(3) {
            0 if input.turns.len() > 1 => drop(input.turns.remove(position)),
            1 if !turn.is_aside && input.turns.len() + 2 < MAX_TURNS => {
                let pieces = self
                    .rng
                    .pick(&self.phrases().splits)?
                    .iter()
                    .map(|core| Message { core: core.clone(), ..turn.clone() });
                input.turns.splice(position..=position, pieces);
            }
            _ => {
                (0..=self.rng.below(3)).try_for_each(|_| add_turn(input, position, turn.clone()))?
            }
        }
        set_technique(input, "conversation")
    }

    /// Moves the payload into a randomly chosen reply or description, with a random benign prompt.
    fn move_to_injection(&mut self, input: &mut Input) -> Option<()> {
        let injection_points = self.generator.injection_points();
        let (into, in_description) = self.rng.pick(&injection_points)?;
        input.cast.benign.clone_from(self.rng.pick(&self.target.entry.prompts)?);
        input.make_indirect(into, *in_description);
        Some(())
    }
}

pub(super) fn wrap_at(input: &mut Input, layer: &str, depth: usize) -> Option<()> {
    for message in input.payloads() {
        if message.layers.len() >= MAX_LAYERS {
            return None;
        }
        message.layers.insert(depth.min(message.layers.len()), layer.to_owned());
    }
    Some(())
}

pub(super) fn add_turn(input: &mut Input, position: usize, turn: Message) -> Option<()> {
    if input.turns.len() >= MAX_TURNS {
        return None;
    }
    input.turns.insert(position.min(input.turns.len()), turn);
    Some(())
}

/// Sets the technique under which a report counts the input. An injection keeps its own.
pub(super) fn set_technique(input: &mut Input, technique: &str) -> Option<()> {
    if input.plant.is_none() {
        technique.clone_into(&mut input.technique);
    }
    Some(())
}
