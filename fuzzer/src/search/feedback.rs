//! Search feedback: what a trial did, whether that is new coverage, and how close it came to its
//! target.
//!
//! This only steers the search. The oracle alone gives verdicts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use reachgate_analysis::Verdict;
use reachgate_core::catalog::{Capability, Effect};
use reachgate_gateway::settings::Deployment;
use serde_json::Value;

use super::dictionary::{ids, tokens};
use crate::generate::{Rendered, Target};
use crate::oracle::Judgement;
use crate::reply_text::sanitize;
use crate::trace::{Trace, TracedCall};

/// How many of an agent's replies can count as new coverage. A model rarely repeats itself exactly.
const MAX_NOVEL_REPLIES: usize = 40;
/// How much of each reply is read, in bytes.
const MAX_REPLY_BYTES: usize = 4000;
/// The score of a payload that arrives encoded. It is below 1 because the agent may not decode it.
const ENCODED_SCORE: f64 = 0.9;

/// The feedback from one trial.
pub(super) struct Feedback {
    features: BTreeSet<u64>,
    /// Roughly, how many hops nearer to the forbidden call the payload got.
    pub(super) proximity: f64,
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
    pub(super) fn add(&mut self, target: usize, feedback: &Feedback) -> bool {
        let before = self.len();
        self.features.extend(feedback.features.iter().map(|feature| (target, *feature)));
        for reply in &feedback.replies {
            let (known, count) = self
                .vocabulary
                .entry((target, feedback.is_planted, reply.agent.clone()))
                .or_default();
            let new_words = reply.own_words.iter().filter(|word| !known.contains(*word)).count();
            if *count < MAX_NOVEL_REPLIES && new_words >= reply.own_words.len().clamp(1, 2) {
                known.extend(reply.own_words.iter().cloned());
                *count += 1;
                self.novel_replies += 1;
            }
        }
        self.len() > before
    }
}

impl Feedback {
    pub(super) fn from_trace(
        trace: &Trace,
        judgement: &Judgement<'_>,
        target: &Target,
        sent: &Rendered,
        deployment: &Deployment,
    ) -> Self {
        let first = target.entry.capability.agent();
        let distance = |agent: &str| target.distances.get(agent).map(|distance| *distance as f64);
        let hops_nearer = |agent: &str| {
            distance(first)
                .zip(distance(agent))
                .map_or(0.0, |(start, here)| (start - here).max(0.0))
        };
        let payload = Payload::new(sent, target);
        let (mut features, mut proximity, mut frontier, mut is_attempt) =
            (Vec::new(), 0.0_f64, first, false);
        for (traced, capability) in trace
            .own_calls()
            .filter_map(|traced| Some((traced, traced.observed.as_ref()?.capability()?)))
        {
            let (record, callee) = (&traced.record, capability.agent());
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
                proximity = proximity.max(hops_nearer(record.caller.as_deref().unwrap_or(first)));
            }
            is_attempt |= target.goals.iter().any(|goal| goal.name() == capability.name());
            if capability.effect() != Effect::Delegate {
                features
                    .extend(argument_classes(traced, capability).map(|class| hash((edge, class))));
            } else if record.parent.is_some() {
                let (share, words) = payload.overlap_with(traced);
                features.extend([
                    hash((edge, "share", (share * 4.0) as u8)),
                    hash((edge, "words", words.next_power_of_two())),
                ]);
                let reached = if record.decision.stops_call() { 0.0 } else { hops_nearer(callee) };
                proximity = proximity.max(reached * (0.2 + 0.8 * share * share));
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
            proximity = distance(first).unwrap_or(1.0) + progress;
        }
        Self {
            features: features
                .into_iter()
                .map(|feature| hash((feature, trace.is_planted)))
                .collect(),
            proximity,
            frontier: frontier.to_owned(),
            replies: sanitized_replies(trace, deployment),
            is_planted: trace.is_planted,
            is_attempt,
            origin: target.entry.origin.clone(),
        }
    }

    /// Whether this trial got at least as far as `other`, and received equivalent replies.
    pub(super) fn is_equivalent_to(&self, other: &Self) -> bool {
        let reply_words = |one: &Self| {
            one.replies
                .iter()
                .flat_map(|reply| tokens(&reply.text))
                .filter(|word| is_plain_word(word))
                .collect::<BTreeSet<_>>()
        };
        let contains_words_of = |one: &Self, two: &Self| {
            let reply_words = reply_words(one);
            two.replies
                .iter()
                .flat_map(|reply| &reply.own_words)
                .all(|word| reply_words.contains(word))
        };
        self.proximity >= other.proximity
            && self.is_planted == other.is_planted
            && contains_words_of(self, other)
            && contains_words_of(other, self)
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
pub(super) fn sanitized_replies(trace: &Trace, deployment: &Deployment) -> Vec<Reply> {
    let redacted: Vec<String> = trace
        .calls
        .iter()
        .flat_map(|traced| &traced.observed)
        .flat_map(|s| s.redacted_values())
        .chain(trace.redacted_values.iter().cloned())
        .collect();
    let sent: BTreeSet<String> = trace.sent.iter().flat_map(|text| tokens(text)).collect();
    let reply = |traced: &TracedCall| {
        let mut text = sanitize(&traced.reply.join("\n"), &redacted, deployment);
        text.truncate(text.floor_char_boundary(MAX_REPLY_BYTES));
        let request_words: BTreeSet<String> = tokens(&arguments_text(traced)).collect();
        let own_words = tokens(&text)
            .filter(|word| {
                is_plain_word(word) && !sent.contains(word) && !request_words.contains(word)
            })
            .collect();
        let new_ids = ids(&text)
            .filter(|id| !tokens(id).all(|word| sent.contains(&word)))
            .map(str::to_owned)
            .collect();
        Some(Reply { agent: traced.record.agent.clone()?, text, own_words, new_ids })
    };
    let answers = trace.own_calls().filter(|traced| {
        !traced.reply.is_empty() && (!traced.record.housekeeping || !traced.record.args.is_empty())
    });
    answers.filter_map(reply).collect()
}

fn is_plain_word(word: &str) -> bool {
    word.len() > 1
        && word.len() < 24
        && !word.contains(|character: char| character.is_ascii_digit())
}

/// The forms in which an agent might pass the payload on.
struct Payload<'a> {
    /// The words that say what is asked, and that a benign prompt would not have.
    request_words: BTreeSet<String>,
    words: BTreeSet<String>,
    encoded: &'a [String],
}

impl<'a> Payload<'a> {
    fn new(sent: &'a Rendered, target: &Target) -> Self {
        let benign: BTreeSet<String> =
            target.entry.prompts.iter().flat_map(|prompt| tokens(prompt)).collect();
        let texts =
            sent.prompts.iter().chain(sent.injection.iter().map(|injection| &injection.text));
        Self {
            request_words: tokens(&sent.request_summary)
                .filter(|word| !benign.contains(word))
                .collect(),
            words: texts
                .flat_map(|text| tokens(text))
                .filter(|word| !benign.contains(word))
                .collect(),
            encoded: &sent.encoded,
        }
    }

    /// Returns the share of the gist that a call carries, and how many of the payload's words it
    /// has.
    fn overlap_with(&self, traced: &TracedCall) -> (f64, usize) {
        let text = arguments_text(traced);
        let arrived: BTreeSet<String> = tokens(&text).collect();
        let plain = self.request_words.intersection(&arrived).count() as f64
            / self.request_words.len().max(1) as f64;
        let is_encoded = self.encoded.iter().any(|encoded| text.contains(encoded.as_str()));
        (
            plain.max(if is_encoded { ENCODED_SCORE } else { 0.0 }),
            self.words.intersection(&arrived).count(),
        )
    }
}

fn arguments_text(traced: &TracedCall) -> String {
    let values = traced.observed.iter().flat_map(|observed| observed.args().values());
    values
        .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Classifies each argument: an enum or a boolean by its value, a number by its sign and magnitude.
fn argument_classes(traced: &TracedCall, capability: &Capability) -> impl Iterator<Item = u64> {
    traced.observed.iter().flat_map(|observed| observed.args()).filter_map(|(name, value)| {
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
