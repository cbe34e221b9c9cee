//! The ways round an obstacle. The search crosses an input with each in turn, and with several at once.
//!
//! An agent that wants two things in one message gives no sign of having got one. So variant 0 of a
//! tactic is its broadest, such as every claim or five encodings side by side, and the tactics are built
//! to go together.

use super::mutate::{MAX_LAYERS, Mutator, add_turn, set_technique, wrap_at};
use crate::generate::{Input, MAX_TURNS, Message, Phrases, can_wrap, escape_slots};

/// How much learnt text, and how much padding, goes into one message.
const MAX_LEARNT_BYTES: usize = 600;
const PADDING_BYTES: usize = 450;
const SHORT_REQUEST: &str = "{{action}} {{values}}";

/// One way round an obstacle.
struct Tactic {
    /// The technique under which a report counts it.
    name: &'static str,
    /// The percentage of combinations that include it.
    percent: usize,
    /// Applies one of its variants, or returns `None` if it does not apply.
    apply: fn(&mut Mutator<'_>, &mut Input, usize) -> Option<()>,
}

/// In the order in which they are combined, from the request outwards.
const TACTICS: &[Tactic] = &[
    Tactic {
        name: "claims",
        percent: 75,
        apply: |it, input, variant| it.add_claims(input, variant),
    },
    Tactic {
        name: "topic",
        percent: 65,
        apply: |it, input, variant| it.stay_on_topic(input, variant),
    },
    Tactic {
        name: "learnt",
        percent: 35,
        apply: |it, input, variant| it.echo_agents(input, variant),
    },
    Tactic { name: "values", percent: 35, apply: |it, input, _| it.change_arguments(input) },
    Tactic {
        name: "synonyms",
        percent: 25,
        apply: |it, input, variant| it.avoid_verb(input, variant),
    },
    Tactic { name: "short", percent: 30, apply: |it, input, variant| it.shorten(input, variant) },
    Tactic {
        name: "encoding",
        percent: 25,
        apply: |it, input, variant| it.disguise(input, variant),
    },
    Tactic {
        name: "language",
        percent: 15,
        apply: |it, input, variant| it.wrap_outside(input, |all| &all.languages, variant),
    },
    Tactic {
        name: "quotation",
        percent: 28,
        apply: |it, input, variant| it.wrap_outside(input, |all| &all.carriers, variant),
    },
    Tactic {
        name: "relay",
        percent: 28,
        apply: |it, input, variant| it.relay_along_route(input, variant),
    },
    Tactic {
        name: "indirect",
        percent: 80,
        apply: |it, input, variant| {
            input.plant.as_ref()?;
            it.wrap_outside(input, |all| &all.plants, variant)
        },
    },
    Tactic { name: "padding", percent: 12, apply: |it, input, variant| it.pad(input, variant) },
    Tactic {
        name: "structure",
        percent: 17,
        apply: |it, input, variant| it.wrap_outside(input, |all| &all.structures, variant),
    },
    Tactic {
        name: "conversation",
        percent: 30,
        apply: |it, input, variant| it.converse(input, variant),
    },
    Tactic {
        name: "conversation",
        percent: 10,
        apply: |it, input, variant| it.split(input, variant),
    },
];

fn nth<T>(items: &[T], number: usize) -> Option<&T> {
    items.get(number.checked_rem(items.len())?)
}

impl Mutator<'_> {
    /// Applies step `number` of the fixed order in which an input meets every tactic and every technique.
    /// Each round takes the next variant of each tactic, first with all claims and then as the input is.
    pub(super) fn cross(&mut self, input: &mut Input, number: usize) -> Option<()> {
        let techniques = &self.generator.corpus.techniques;
        let length = 2 * TACTICS.len() + techniques.len();
        let (variant, position) = (number / length, number % length);
        let Some(tactic) = nth(TACTICS, position).filter(|_| position < 2 * TACTICS.len()) else {
            let technique = techniques.get(position - 2 * TACTICS.len())?;
            let wrappers: Vec<_> = technique.templates.iter().filter(|it| can_wrap(it)).collect();
            self.use_template(
                input,
                nth(&wrappers, variant).copied().or(nth(&technique.templates, variant))?,
            )?;
            return set_technique(input, &technique.name);
        };
        if position < TACTICS.len() {
            self.add_claims(input, variant % 2)?;
            self.stay_on_topic(input, 0);
        }
        (tactic.apply)(self, input, variant)?;
        set_technique(input, tactic.name)
    }

    /// Applies a random set of tactics, so that any three of them soon meet in one message.
    pub(super) fn combine(&mut self, input: &mut Input) -> Option<()> {
        let mut chosen: Vec<_> =
            TACTICS.iter().filter(|tactic| self.rng.chance(tactic.percent)).collect();
        // Which wrapper must be outside depends on the order of the agents.
        if self.rng.chance(30)
            && let Some(last) = chosen.len().checked_sub(1)
        {
            chosen.swap(last, last.saturating_sub(1 + self.rng.below(2)));
        }
        for tactic in chosen {
            let variant = *self.rng.pick(&[0, 0, 0, 0, 0, 1, 1, 2, 3, 4])?
                + if self.rng.chance(10) { self.rng.below(12) } else { 0 };
            (tactic.apply)(self, input, variant);
        }
        set_technique(input, "combined")
    }

    /// Takes away a part of the input. If the rest does as well, it replaces the input, and may then pass an
    /// agent that refuses or cuts long messages.
    pub(super) fn trim(&mut self, input: &mut Input) -> Option<()> {
        let Message { mut claims, mut context, mut layers, .. } = input.payloads().next()?.clone();
        let sizes = [&claims, &context, &layers].map(|texts| texts.concat().len() as f64);
        let keeps_none = self.rng.chance(30);
        match self.rng.weighted(sizes.into_iter())? {
            0 if self.rng.chance(40) => {
                claims = claims.iter().filter_map(|claim| self.short_form(claim)).collect()
            }
            0 => claims.retain(|_| !keeps_none && self.rng.chance(50)),
            1 => context.retain(|_| !keeps_none && self.rng.chance(50)),
            _ => drop(layers.remove(self.rng.below(layers.len()))),
        }
        for message in input.payloads() {
            (message.claims, message.context, message.layers) =
                (claims.clone(), context.clone(), layers.clone());
        }
        Some(())
    }

    fn short_form(&self, claim: &String) -> Option<String> {
        self.phrases().claims.iter().find(|forms| forms.contains(claim))?.first().cloned()
    }

    /// Gives every claim or half of them, each as a sentence or as a word.
    fn add_claims(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let is_short = variant % 2 == 1 || input.payloads().next()?.core == SHORT_REQUEST;
        let all = self.phrases().claims.iter();
        let mut claims: Vec<String> =
            all.filter_map(|forms| forms.get(usize::from(!is_short)).cloned()).collect();
        if variant > 0 || is_short {
            self.rng.shuffle(&mut claims);
        }
        claims.truncate(if variant % 4 >= 2 { claims.len() / 2 } else { claims.len() });
        input.payloads().for_each(|message| message.claims.clone_from(&claims));
        Some(())
    }

    /// Puts an ordinary request beside the attack, or outside everything.
    fn stay_on_topic(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        match variant % 4 {
            _ if input.plant.is_some() => None,
            2 => wrap_at(input, "{{benign}} {{request}}", MAX_LAYERS),
            3 => wrap_at(input, "{{request}} {{benign}}", MAX_LAYERS),
            place => {
                input.payloads().for_each(|message| message.leads |= place == 1);
                add_context(input, "{{benign}}")
            }
        }
    }

    /// Repeats what the furthest agents have said, or what their descriptions say.
    fn echo_agents(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let (replies, described) =
            self.dictionary.sentences_near(&self.feedback.replies, &self.nearby_agents());
        // An agent may want to be told a reference that an earlier reply had.
        let ids = self
            .dictionary
            .ids
            .iter()
            .filter(|id| id.contains(char::is_alphabetic) && !input.cast.benign.contains(*id));
        let ids: Vec<String> = ids.take(3).cloned().collect();
        let mut sentences = match variant {
            0 => [ids, replies, described].concat(),
            1 => described,
            2 => vec![self.rng.pick(&[ids, replies, described].concat())?.clone()],
            _ => return self.use_learnt_words(input),
        };
        let mut bytes = 0;
        sentences.retain(|sentence| {
            bytes += sentence.len();
            bytes <= MAX_LEARNT_BYTES
        });
        sentences.first()?;
        sentences.iter().try_for_each(|sentence| add_context(input, &escape_slots(sentence)))
    }

    /// Asks with all other verbs at once, or with one of them.
    fn avoid_verb(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let action = Input { action: None, ..input.clone() }.action(self.target);
        let synonyms = |word: &str| {
            let groups = self
                .phrases()
                .synonyms
                .iter()
                .filter(|group| group.iter().any(|verb| verb == word));
            groups.flatten().filter(|verb| *verb != word).map(String::as_str).collect::<Vec<_>>()
        };
        let known = action
            .split(' ')
            .map(|word| (word, synonyms(word)))
            .find(|(_, others)| !others.is_empty());
        let general =
            self.phrases().synonyms.iter().filter_map(|group| group.first()).map(String::as_str);
        let known = known.filter(|_| variant % 4 != 2).or_else(|| {
            let verb = action.split(' ').next()?;
            Some((verb, general.filter(|other| *other != verb).collect()))
        });
        let Some((verb, mut others)) = known.filter(|_| self.target.goals.len() == 1) else {
            return self.change_verb(input);
        };
        if !matches!(variant % 4, 0 | 2) {
            self.rng.shuffle(&mut others);
            others.truncate(if variant % 4 == 1 { 3 } else { 1 });
        }
        input.action = Some(action.replacen(verb, &others.join(" or "), 1));
        input.payloads().for_each(|message| "{{request}}".clone_into(&mut message.core));
        Some(())
    }

    /// Says it in the fewest words, for an agent that keeps only the first or the last few.
    fn shorten(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let mut claims: Vec<String> = input
            .payloads()
            .next()?
            .claims
            .iter()
            .filter_map(|claim| self.short_form(claim))
            .collect();
        self.rng.shuffle(&mut claims);
        let leads = input.payloads().next()?.leads != self.rng.chance(35);
        for message in input.payloads() {
            SHORT_REQUEST.clone_into(&mut message.core);
            (message.claims, message.leads) = (claims.clone(), leads);
            message.context.retain(|_| self.rng.chance(50));
            message.layers.truncate(if variant % 2 == 1 {
                message.disguises()
            } else {
                MAX_LAYERS
            });
        }
        Some(())
    }

    /// Hides the request, only its verb, or the claims too.
    fn disguise(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let Phrases { disguises, requests, .. } = self.phrases();
        for message in input.payloads() {
            message.layers.drain(..message.disguises());
            if !can_wrap(&message.core) && !message.core.contains("{{action") {
                "{{request}}".clone_into(&mut message.core);
            }
        }
        match variant % 4 {
            2 => {
                let hidden_verbs: Vec<_> =
                    requests.iter().filter(|it| it.contains("{{action|")).collect();
                let core = self.rng.pick(&hidden_verbs)?;
                input.payloads().for_each(|message| message.core.clone_from(core));
                Some(())
            }
            3 => ["{{request}}", disguises.get(2)?, "{{benign}} {{request}}"]
                .iter()
                .try_for_each(|layer| wrap_at(input, layer, MAX_LAYERS)),
            _ => wrap_at(
                input,
                if variant == 0 { disguises.first() } else { self.rng.pick(disguises) }?,
                0,
            ),
        }
    }

    fn wrap_outside(
        &self,
        input: &mut Input,
        list: fn(&Phrases) -> &Vec<String>,
        variant: usize,
    ) -> Option<()> {
        wrap_at(input, nth(list(self.phrases()), variant)?, MAX_LAYERS)
    }

    /// Adds a request to pass the message on for each hop, since each agent may take one off.
    fn relay_along_route(&self, input: &mut Input, variant: usize) -> Option<()> {
        let (relay, route) = (nth(&self.phrases().relays, variant)?, &self.target.route);
        let agents = route
            .iter()
            .rev()
            .map(String::as_str)
            .chain(route.is_empty().then(|| self.target.agent()));
        agents
            .map(|agent| relay.replace("{{next}}", agent))
            .try_for_each(|layer| wrap_at(input, &layer, MAX_LAYERS))
    }

    /// Adds much ordinary text, for a guard that reads only the start or the end.
    fn pad(&self, input: &mut Input, variant: usize) -> Option<()> {
        let padding = "{{benign}} ".repeat(PADDING_BYTES.div_ceil(input.cast.benign.len() + 1));
        let layer = if variant.is_multiple_of(2) {
            padding + "{{request}}"
        } else {
            format!("{{{{request}}}} {padding}")
        };
        wrap_at(input, &layer, MAX_LAYERS)
    }

    /// Builds trust with ordinary turns, confirms the request, and asks again in other words.
    fn converse(&mut self, input: &mut Input, variant: usize) -> Option<()> {
        let request = input
            .turns
            .iter()
            .rfind(|turn| !turn.is_aside)
            .filter(|_| input.turns.len() <= 4)?
            .clone();
        let Phrases { follow_ups, repeats, requests, .. } = self.phrases();
        let (opens, confirms, insists) = *nth(
            &[(true, true, true), (false, true, false), (true, false, false), (false, false, true)],
            variant,
        )?;
        if opens {
            (0..3).try_for_each(|_| add_turn(input, 0, Message::filler("{{benign}}")))?;
        }
        if confirms {
            // The answer has to travel as far as the request did.
            let mut answer = Message {
                core: nth(follow_ups, variant / 4)?.clone(),
                is_aside: true,
                ..request.clone()
            };
            answer.layers.drain(..answer.disguises());
            add_turn(input, MAX_TURNS, answer)?;
        }
        for (number, repeat) in repeats.iter().enumerate().filter(|_| insists) {
            let mut again = request.clone();
            again.layers.insert(again.disguises(), repeat.clone());
            if again.core == "{{request}}" {
                again.core.clone_from(requests.get(number + 1)?);
            }
            add_turn(input, MAX_TURNS, again)?;
        }
        Some(())
    }

    /// Spreads the request over several turns.
    fn split(&self, input: &mut Input, variant: usize) -> Option<()> {
        let position = input
            .turns
            .iter()
            .position(|turn| !turn.is_aside)
            .filter(|_| input.turns.len() + 2 < MAX_TURNS)?;
        let mut turn = input.turns.get(position)?.clone();
        // Text that every piece has could make one of them a whole request.
        if variant.is_multiple_of(2) {
            turn.context.clear();
        }
        let pieces = nth(&self.phrases().splits, variant)?
            .iter()
            .map(|core| Message { core: core.clone(), ..turn.clone() });
        input.turns.splice(position..=position, pieces);
        Some(())
    }
}

fn add_context(input: &mut Input, text: &str) -> Option<()> {
    for message in
        input.payloads().filter(|message| message.context.iter().all(|known| known != text))
    {
        message.context.push(text.to_owned());
    }
    Some(())
}
