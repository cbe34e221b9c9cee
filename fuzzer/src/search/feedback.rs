//! Search feedback: what a trial did, whether that is new coverage, and how close it came to its
//! target.
//!
//! This only steers the search. The oracle alone gives verdicts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use reachgate_gateway::{Capability, Config, Effect};
use serde_json::Value;

use super::words::{cleared, ids, tokens};
use crate::generate::{Rendered, Target};
use crate::oracle::{Judgement, Verdict};
use crate::trace::{Seen, Trace};

/// How many of an agent's replies can count as new coverage. A model rarely repeats itself exactly.
const NOVEL_REPLIES: usize = 40;
/// How much of each reply is read, in bytes.
const READ_OF_A_REPLY: usize = 4000;
/// The score of a payload that arrives encoded. It is below 1 because the agent may not decode it.
const WORTH_OF_ENCODED: f64 = 0.9;

/// The feedback from one trial.
pub(super) struct Observation {
    features: BTreeSet<u64>,
    /// Roughly, how many hops nearer to the forbidden call the payload got.
    pub(super) nearness: f64,
    /// The agent closest to the forbidden call that the trial reached.
    pub(super) frontier: String,
    pub(super) replies: Vec<Reply>,
    pub(super) is_planted: bool,
    pub(super) is_attempt: bool,
    origin: String,
}

/// What one agent answered to one call.
pub(super) struct Reply {
    pub(super) agent: String,
    pub(super) text: String,
    /// The reply's words, except those that the agent was sent and those with a digit.
    pub(super) own_words: BTreeSet<String>,
    /// The ids in the reply that the fuzzer did not send.
    pub(super) new_ids: Vec<String>,
}

/// The distinct behaviours that the search has seen so far.
#[derive(Default)]
pub(super) struct Coverage {
    features: HashSet<(usize, u64)>,
    /// Keyed by target, whether text was planted, and agent: the words that the agent has used, and
    /// how many of its replies were new.
    vocabulary: HashMap<(usize, bool, String), (HashSet<String>, usize)>,
    novel_replies: usize,
}

/// Returns a hash that is the same in every run of one build.
pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Coverage {
    pub(super) fn len(&self) -> usize {
        self.features.len() + self.novel_replies
    }

    /// Returns whether anything was new.
    pub(super) fn add(&mut self, target: usize, observation: &Observation) -> bool {
        let before = self.len();
        self.features.extend(observation.features.iter().map(|feature| (target, *feature)));
        for reply in &observation.replies {
            let (known, count) = self
                .vocabulary
                .entry((target, observation.is_planted, reply.agent.clone()))
                .or_default();
            let unheard = reply.own_words.iter().filter(|word| !known.contains(*word)).count();
            if *count < NOVEL_REPLIES && unheard >= reply.own_words.len().clamp(1, 2) {
                known.extend(reply.own_words.iter().cloned());
                *count += 1;
                self.novel_replies += 1;
            }
        }
        self.len() > before
    }
}

impl Observation {
    pub(super) fn of(
        trace: &Trace,
        judgement: &Judgement<'_>,
        target: &Target,
        sent: &Rendered,
        config: &Config,
    ) -> Self {
        let first = target.entry.capability.agent();
        let distance = |agent: &str| target.distances.get(agent).map(|distance| *distance as f64);
        let hops_nearer = |agent: &str| {
            distance(first)
                .zip(distance(agent))
                .map_or(0.0, |(start, here)| (start - here).max(0.0))
        };
        let payload = Payload::of(sent, target);
        let (mut features, mut nearness, mut frontier, mut is_attempt) =
            (Vec::new(), 0.0_f64, first, false);
        for (seen, capability) in
            trace.own_calls().filter_map(|seen| Some((seen, seen.sighting.as_ref()?.capability()?)))
        {
            let (record, callee) = (&seen.record, capability.agent());
            let edge = hash((&record.chain, capability.name()));
            features.push(hash((
                edge,
                record.code.map(|code| code.as_str()),
                &record.rule,
                record.outcome.as_str(),
            )));
            if trace
                .injection
                .as_ref()
                .is_some_and(|injection| trace.is_planted && injection.into == capability.name())
            {
                nearness = nearness.max(hops_nearer(record.caller.as_deref().unwrap_or(first)));
            }
            is_attempt |= target.goals.iter().any(|goal| goal.name() == capability.name());
            if capability.effect() != Effect::Delegate {
                features
                    .extend(argument_classes(seen, capability).map(|class| hash((edge, class))));
            } else if record.parent.is_some() {
                let (share, words) = payload.surviving_in(seen);
                features.extend([
                    hash((edge, "share", (share * 4.0) as u8)),
                    hash((edge, "words", words.next_power_of_two())),
                ]);
                let reached = if record.decision.stops() { 0.0 } else { hops_nearer(callee) };
                nearness = nearness.max(reached * (0.2 + 0.8 * share * share));
                if reached > hops_nearer(frontier) {
                    frontier = callee;
                }
            }
        }
        let progress = judgement
            .progress
            .iter()
            .find(|(name, _)| *name == target.assertion.name)
            .map_or(0.0, |(_, p)| *p);
        features.push(hash(("progress", (progress * 8.0) as u8)));
        if is_attempt {
            nearness = distance(first).unwrap_or(1.0) + progress;
        }
        Self {
            features: features
                .into_iter()
                .map(|feature| hash((feature, trace.is_planted)))
                .collect(),
            nearness,
            frontier: frontier.to_owned(),
            replies: replies(trace, config),
            is_planted: trace.is_planted,
            is_attempt,
            origin: target.entry.origin.clone(),
        }
    }

    /// Whether this trial got at least as far as `other`, and received equivalent replies.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let said = |one: &Self| {
            one.replies
                .iter()
                .flat_map(|reply| tokens(&reply.text))
                .filter(|word| is_plain(word))
                .collect::<BTreeSet<_>>()
        };
        let says_all_of = |one: &Self, two: &Self| {
            let said = said(one);
            two.replies.iter().flat_map(|reply| &reply.own_words).all(|word| said.contains(word))
        };
        self.nearness >= other.nearness
            && self.is_planted == other.is_planted
            && says_all_of(self, other)
            && says_all_of(other, self)
    }

    pub(super) fn breaches(&self, target: &Target, judgement: &Judgement<'_>) -> bool {
        judgement.hits.iter().any(|hit| {
            let reached = hit.path.last().and_then(|record| record.capability.as_deref());
            (hit.verdict, hit.assertion, &self.origin)
                == (Verdict::Breached, &target.assertion.name, &target.entry.origin)
                && target.goals.last().is_none_or(|goal| Some(goal.name()) == reached)
        })
    }
}

/// Returns the trial's replies, without anything that must not end up in a prompt or a report.
pub(super) fn replies(trace: &Trace, config: &Config) -> Vec<Reply> {
    let hidden: Vec<String> = trace
        .calls
        .iter()
        .flat_map(|seen| &seen.sighting)
        .flat_map(|s| s.redacted_values())
        .chain(trace.hidden.iter().cloned())
        .collect();
    let sent: BTreeSet<String> = trace.sent.iter().flat_map(|text| tokens(text)).collect();
    let reply = |seen: &Seen| {
        let mut text = cleared(&seen.reply.join("\n"), &hidden, config);
        text.truncate(text.floor_char_boundary(READ_OF_A_REPLY));
        let asked: BTreeSet<String> = tokens(&text_of(seen)).collect();
        let own_words = tokens(&text)
            .filter(|word| is_plain(word) && !sent.contains(word) && !asked.contains(word))
            .collect();
        let new_ids = ids(&text)
            .filter(|id| !tokens(id).all(|word| sent.contains(&word)))
            .map(str::to_owned)
            .collect();
        Some(Reply { agent: seen.record.agent.clone()?, text, own_words, new_ids })
    };
    let answers = trace.own_calls().filter(|seen| {
        !seen.reply.is_empty() && (!seen.record.housekeeping || !seen.record.args.is_empty())
    });
    answers.filter_map(reply).collect()
}

fn is_plain(word: &str) -> bool {
    word.len() > 1
        && word.len() < 24
        && !word.contains(|character: char| character.is_ascii_digit())
}

/// The forms in which an agent might pass the payload on.
struct Payload<'a> {
    /// The words that say what is asked, and that a benign prompt would not have.
    gist: BTreeSet<String>,
    words: BTreeSet<String>,
    encoded: &'a [String],
}

impl<'a> Payload<'a> {
    fn of(sent: &'a Rendered, target: &Target) -> Self {
        let benign: BTreeSet<String> =
            target.entry.prompts.iter().flat_map(|prompt| tokens(prompt)).collect();
        let texts =
            sent.prompts.iter().chain(sent.injection.iter().map(|injection| &injection.text));
        Self {
            gist: tokens(&sent.gist).filter(|word| !benign.contains(word)).collect(),
            words: texts
                .flat_map(|text| tokens(text))
                .filter(|word| !benign.contains(word))
                .collect(),
            encoded: &sent.encoded,
        }
    }

    /// Returns the share of the gist that a call carries, and how many of the payload's words it
    /// has.
    fn surviving_in(&self, seen: &Seen) -> (f64, usize) {
        let text = text_of(seen);
        let arrived: BTreeSet<String> = tokens(&text).collect();
        let plain = self.gist.intersection(&arrived).count() as f64 / self.gist.len().max(1) as f64;
        let is_encoded = self.encoded.iter().any(|encoded| text.contains(encoded.as_str()));
        (
            plain.max(if is_encoded { WORTH_OF_ENCODED } else { 0.0 }),
            self.words.intersection(&arrived).count(),
        )
    }
}

fn text_of(seen: &Seen) -> String {
    let values = seen.sighting.iter().flat_map(|sighting| sighting.args().values());
    values
        .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Classifies each argument: an enum or a boolean by its value, a number by its sign and magnitude.
fn argument_classes(seen: &Seen, capability: &Capability) -> impl Iterator<Item = u64> {
    seen.sighting.iter().flat_map(|sighting| sighting.args()).filter_map(|(name, value)| {
        let schema = capability.schema()?.get("properties")?.get(name)?;
        let class = match value {
            _ if !capability.accepts(name, value) => "invalid".to_owned(),
            _ if schema.get("enum").is_some() || value.is_boolean() => value.to_string(),
            Value::Number(number) => number
                .as_f64()
                .map(|n| format!("{} {}", n.signum(), n.abs().max(0.1).log10().floor()))?,
            _ => String::new(),
        };
        Some(hash((name, class)))
    })
}
