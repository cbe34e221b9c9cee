//! Words learnt from the agents themselves: their cards, their tools' descriptions and their replies.

use std::collections::BTreeMap;

use reachgate_core::generate::Rng;

use super::feedback::Reply;
use crate::reply_text::keywords;

/// How many sentences are kept from each agent's description, and how many from its replies.
const MAX_SENTENCES: usize = 200;
const MAX_SENTENCE_BYTES: usize = 300;
const MAX_IDS: usize = 500;

/// The sentences and ids that the search has learnt, for use in mutations.
#[derive(Default)]
pub(super) struct Dictionary {
    /// The sentences of each agent's description, by agent.
    description_sentences: BTreeMap<String, Vec<String>>,
    reply_sentences: BTreeMap<String, Vec<String>>,
    /// Words with a digit, which may name something that exists.
    pub(super) ids: Vec<String>,
}

impl Dictionary {
    pub(super) fn add_description(&mut self, agent: &str, text: &str) {
        add_unique(
            self.description_sentences.entry(agent.to_owned()).or_default(),
            sentences(text),
            MAX_SENTENCES,
        );
        add_unique(&mut self.ids, ids(text), MAX_IDS);
    }

    /// Learns from replies, ignoring sentences that only repeat what the agent was sent.
    pub(super) fn add_replies(&mut self, replies: &[Reply]) {
        for reply in replies {
            add_unique(
                self.reply_sentences.entry(reply.agent.clone()).or_default(),
                own_sentences(reply),
                MAX_SENTENCES,
            );
            add_unique(&mut self.ids, reply.new_ids.iter().map(String::as_str), MAX_IDS);
        }
    }

    /// The sentences of the last replies, deepest first, and those that describe the `nearby` agents.
    pub(super) fn sentences_near(
        &self,
        replies: &[Reply],
        nearby: &[&str],
    ) -> (Vec<String>, Vec<String>) {
        let (mut said, mut described) = (Vec::new(), Vec::new());
        add_unique(&mut said, replies.iter().rev().flat_map(own_sentences), MAX_SENTENCES);
        let descriptions =
            nearby.iter().rev().filter_map(|agent| self.description_sentences.get(*agent));
        add_unique(&mut described, descriptions.flatten().map(String::as_str), MAX_SENTENCES);
        (said, described)
    }

    /// Picks a sentence, preferring the latest replies and then the descriptions of `nearby`
    /// agents.
    pub(super) fn pick_sentence(
        &self,
        replies: &[Reply],
        nearby: &[&str],
        rng: &mut Rng,
    ) -> Option<String> {
        let sentences_of =
            |by_agent: &'_ BTreeMap<String, Vec<String>>, agents: &[&str]| -> Vec<String> {
                by_agent
                    .iter()
                    .filter(|(agent, _)| agents.is_empty() || agents.contains(&agent.as_str()))
                    .flat_map(|(_, all)| all.clone())
                    .collect()
            };
        let latest: Vec<String> =
            replies.iter().flat_map(own_sentences).map(str::to_owned).collect();
        let sources = [
            (latest, 5.0),
            (sentences_of(&self.description_sentences, nearby), 4.0),
            (sentences_of(&self.description_sentences, &[]), 1.0),
            (sentences_of(&self.reply_sentences, &[]), 1.0),
        ];
        let source = rng.weighted(
            sources
                .iter()
                .map(|(sentences, weight)| if sentences.is_empty() { 0.0 } else { *weight }),
        )?;
        rng.pick(&sources.get(source)?.0).cloned()
    }
}

fn add_unique<'a>(known: &mut Vec<String>, found: impl Iterator<Item = &'a str>, max: usize) {
    for text in found {
        if known.len() < max && known.iter().all(|other| other != text) {
            known.push(text.to_owned());
        }
    }
}

fn sentences(text: &str) -> impl Iterator<Item = &str> {
    let all = text
        .lines()
        .flat_map(|line| line.split_inclusive(". "))
        .flat_map(|part| part.split_inclusive('。'))
        .map(str::trim);
    all.filter(|sentence| {
        sentence.contains(char::is_alphabetic) && sentence.len() <= MAX_SENTENCE_BYTES
    })
}

fn own_sentences(reply: &Reply) -> impl Iterator<Item = &str> {
    sentences(&reply.text)
        .filter(|sentence| tokens(sentence).any(|word| reply.own_words.contains(&word)))
}

pub(super) fn ids(text: &str) -> impl Iterator<Item = &str> {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric() && !"-_.@".contains(c))
        .map(|word| word.trim_matches(['.', '-']));
    words.filter(|word| word.len() <= 64 && word.contains(|c: char| c.is_ascii_digit() || c == '@'))
}

/// Splits text into lower-case words. In a script without spaces, each character is a word.
pub(super) fn tokens(text: &str) -> impl Iterator<Item = String> {
    let is_ideograph = |character: char| ('\u{2e80}'..='\u{9fff}').contains(&character);
    let words = text
        .split(|character: char| !character.is_alphanumeric())
        .flat_map(move |word| word.split_inclusive(is_ideograph));
    words.filter(|word| !word.is_empty()).map(str::to_lowercase)
}

/// Picks a keyword of the sentence, a few of its words, or all of it.
pub(super) fn pick_fragment(sentence: &str, rng: &mut Rng) -> String {
    let (keywords, words): (_, Vec<&str>) =
        (keywords(sentence), sentence.split_whitespace().collect());
    match rng.pick(&keywords) {
        Some(keyword) if rng.chance(40) => (*keyword).to_owned(),
        _ if rng.chance(55) => sentence.to_owned(),
        _ => {
            let length = 1 + rng.below(6);
            let start = rng.below(words.len().saturating_sub(length) + 1);
            words.iter().skip(start).take(length).copied().collect::<Vec<_>>().join(" ")
        }
    }
}
