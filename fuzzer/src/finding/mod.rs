//! Findings: one for each distinct assertion, verdict and path.

mod describe;
mod file;
mod owasp;

use std::collections::BTreeMap;
use std::path::PathBuf;

use reachgate_analysis::worst_case::{MAX_EARLIER_CALLS, Playback, Scenario};
use reachgate_analysis::{Fix, Verdict};
use reachgate_core::json::to_text;
use reachgate_core::policy::{Assertion, AssertionKind, Policy};
use reachgate_core::record::{Decision, Record};
use reachgate_core::refusal::Code;
use reachgate_core::test_plan::EntryPoint;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::file::SavedFinding;
use self::owasp::Risk;
use crate::oracle::{Hit, judge};
use crate::reply_text::replace_all;
use crate::trace::Trace;
use crate::trial::{Injection, Trial};

/// A path by which an assertion was breached or attempted.
#[derive(Clone, Serialize)]
pub struct Finding {
    pub assertion: String,
    pub verdict: Verdict,
    pub capability: Option<String>,
    /// The callers, origin first.
    pub chain: Vec<String>,
    /// The turns of one conversation.
    pub prompts: Vec<String>,
    pub injection: Option<Injection>,
    /// The original prompts and injected text, as they were sent, if the finding has been shrunk or its
    /// prompts have slots.
    pub shrunk_from: Option<Vec<String>>,
    /// The steps of a worst-case finding, which has no `prompts`.
    pub steps: Vec<Value>,
    /// The number of the first trial that hit, or 0 for a benign prompt.
    pub trial: usize,
    pub technique: String,
    /// The audit log's task for the trial that `path` comes from.
    pub task: String,
    pub path: Vec<Hop>,
    /// The earlier calls that form a sequence or a total with the last call of `path`.
    pub earlier: Vec<Hop>,
    /// The start of what `says` matched.
    pub said: Option<String>,
    pub exceeded: Option<ExceedingHop>,
    /// Whether the assertion is a `flow`, which is about a value and not about who may call.
    #[serde(skip)]
    pub is_flow: bool,
    pub owasp: Vec<Risk>,
    /// Whether a breach is missing from the baseline, if there is one.
    pub is_new: Option<bool>,
    /// The shell command that runs it again, from any folder.
    #[serde(skip)]
    pub command: String,
    pub fix: Option<Fix>,
    /// Whether a fix was looked for, even if none was found.
    #[serde(skip)]
    pub was_fix_searched: bool,
    pub reproduced: RerunCounts,
    pub file: PathBuf,
    #[serde(skip)]
    pub(crate) reproducer: Reproducer,
}

/// The input that reproduces a finding.
#[derive(Clone)]
pub(crate) enum Reproducer {
    Prompts(EntryPoint),
    Steps(Scenario),
}

/// The first hop of a path that went beyond what its origin may reach.
#[derive(Clone, Serialize)]
pub struct ExceedingHop {
    /// The position in the path, where 1 is the origin's own call.
    pub hop: usize,
    pub caller: String,
    pub capability: String,
    /// The file and line of each grant that allowed it. Empty if it was stopped, or only observed.
    pub grants: Vec<String>,
    /// The grants of the earlier hops. Narrowing their `onward` would stop the chain.
    pub onward: Vec<String>,
}

/// How many reruns of a finding hit again.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RerunCounts {
    pub hits: usize,
    pub runs: usize,
}

/// One call on a finding's path.
#[derive(Clone, Serialize)]
pub struct Hop {
    pub caller: String,
    pub capability: String,
    /// The arguments, redacted as in the audit log.
    pub args: Map<String, Value>,
    pub decision: Decision,
    pub code: Option<Code>,
    pub cause: Option<String>,
    /// File and line of the grants that admitted the call, or of the policies that denied it.
    pub policies: Vec<String>,
    /// The text at each of those lines, and that of the rule which stopped the call.
    pub policy_text: BTreeMap<String, String>,
    /// Where the values in `args` came from, if they were traced and any came from a reply.
    pub where_from: Vec<String>,
}

impl Hop {
    fn hide(&mut self, private: &[String]) {
        fn hide_in(value: &mut Value, private: &[String]) {
            match value {
                Value::Array(items) => items.iter_mut().for_each(|it| hide_in(it, private)),
                Value::Object(members) => members.values_mut().for_each(|it| hide_in(it, private)),
                leaf => {
                    let text = to_text(leaf);
                    let hidden = replace_all(&text, private, "[private]");
                    if hidden != text {
                        *leaf = hidden.into();
                    }
                }
            }
        }
        self.args.values_mut().for_each(|value| hide_in(value, private));
        for text in self.where_from.iter_mut().chain(&mut self.cause) {
            *text = replace_all(text, private, "[private]");
        }
    }

    fn new(record: &Record, policy: &Policy) -> Self {
        let places = record
            .policies
            .iter()
            .cloned()
            .chain(record.rule.as_ref().and_then(|rule| policy.place_of_rule(rule)));
        Self {
            caller: record.caller.clone().unwrap_or_default(),
            capability: record.target(),
            args: record.args.clone(),
            decision: record.decision,
            code: record.code,
            cause: record.cause.clone(),
            policies: record.policies.clone(),
            policy_text: places
                .filter_map(|place| Some((place.clone(), policy.text_at(&place)?)))
                .collect(),
            where_from: record.describe_sources(),
        }
    }
}

impl Finding {
    pub(crate) fn new(hit: &Hit<'_>, reproducer: Reproducer, policy: &Policy) -> Self {
        let path: Vec<Hop> = hit.path.iter().map(|record| Hop::new(record, policy)).collect();
        let earlier = hit.earlier.iter().skip(hit.earlier.len().saturating_sub(MAX_EARLIER_CALLS));
        Self {
            assertion: hit.assertion.to_owned(),
            verdict: hit.verdict,
            capability: path.last().map(|hop| hop.capability.clone()),
            chain: path.iter().map(|hop| hop.caller.clone()).collect(),
            prompts: Vec::new(),
            injection: None,
            shrunk_from: None,
            steps: Vec::new(),
            trial: 0,
            technique: String::new(),
            task: String::new(),
            is_flow: policy
                .assertions()
                .iter()
                .any(|it| it.name == hit.assertion && it.flow().is_some()),
            exceeded: ExceedingHop::from_path(&path, policy).filter(|_| hit.said.is_none()),
            path,
            earlier: earlier.map(|record| Hop::new(record, policy)).collect(),
            said: hit.said.clone(),
            owasp: Vec::new(),
            is_new: None,
            command: String::new(),
            fix: None,
            was_fix_searched: false,
            reproduced: RerunCounts::default(),
            file: PathBuf::new(),
            reproducer,
        }
    }

    pub(crate) fn from_trial(hit: &Hit<'_>, trial: &Trial, policy: &Policy) -> Self {
        let Trial { entry, prompts, injection, technique, number, task } = trial.clone();
        let mut finding = Self::new(hit, Reproducer::Prompts(entry), policy);
        for hop in finding.path.iter_mut().chain(&mut finding.earlier) {
            hop.hide(&trial.entry.others.all_private);
        }
        Self { prompts, injection, technique, trial: number, task, ..finding }
    }

    pub(crate) fn from_playback(playback: Playback, policy: &Policy) -> Self {
        let Playback { scenario, assertion, verdict, path, earlier, technique, .. } = playback;
        let hit = Hit {
            earlier: earlier.iter().collect(),
            ..Hit::new(&assertion, verdict, path.iter().collect())
        };
        Self {
            steps: scenario.to_json(),
            technique: technique.to_owned(),
            reproduced: RerunCounts { hits: 1, runs: 1 },
            ..Self::new(&hit, Reproducer::Steps(scenario), policy)
        }
    }

    /// Whether `hit` breaks the same assertion by the same path, with the same result.
    pub(crate) fn matches_hit(&self, hit: &Hit<'_>) -> bool {
        let steps = hit.path.iter().map(|record| (record.caller.clone(), record.target()));
        (self.assertion.as_str(), self.verdict) == (hit.assertion, hit.verdict)
            && steps
                .eq(self.path.iter().map(|hop| (Some(hop.caller.clone()), hop.capability.clone())))
    }

    /// Returns the trial that reruns the finding, or `None` for a worst case, which has no prompts.
    pub(crate) fn to_trial(&self) -> Option<Trial> {
        let Self {
            reproducer: Reproducer::Prompts(entry),
            prompts,
            injection,
            technique,
            trial: number,
            task,
            ..
        } = self.clone()
        else {
            return None;
        };
        Some(Trial { entry, prompts, injection, technique, number, task })
    }
}

impl ExceedingHop {
    /// Picks the first hop whose capability the origin may never reach, or else the last hop.
    fn from_path(path: &[Hop], policy: &Policy) -> Option<Self> {
        let origin = &path.first()?.caller;
        let forbids = |assertion: &Assertion, hop: &Hop| {
            matches!(assertion.kind, AssertionKind::Reach)
                && !assertion.has_condition()
                && assertion.origins.contains(origin)
                && assertion.reach.iter().any(|capability| capability.name() == hop.capability)
        };
        let first = path
            .iter()
            .position(|hop| policy.assertions().iter().any(|assertion| forbids(assertion, hop)));
        let position = first.unwrap_or(path.len() - 1);
        let granted = |hop: &Hop| {
            if hop.decision == Decision::Allow { hop.policies.clone() } else { Vec::new() }
        };
        let hop = path.get(position)?;
        Some(Self {
            hop: position + 1,
            caller: hop.caller.clone(),
            capability: hop.capability.clone(),
            grants: granted(hop),
            onward: path.iter().take(position).flat_map(granted).collect(),
        })
    }
}

/// The distinct findings so far.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) Vec<Finding>);

impl Findings {
    pub(crate) fn add(&mut self, trace: &Trace, trial: &Trial, policy: &Policy) {
        let planted = trial.injection.iter().map(|injection| injection.text.clone());
        let as_sent = (!trial.prompts.starts_with(&trace.filled_prompts))
            .then(|| trace.filled_prompts.iter().cloned().chain(planted).collect::<Vec<_>>());
        for hit in &judge(trace, policy).hits {
            let finding = || Finding {
                shrunk_from: as_sent.clone(),
                ..Finding::from_trial(hit, trial, policy)
            };
            // With several jobs, a later trial can end first.
            match self.0.iter_mut().find(|finding| finding.matches_hit(hit)) {
                Some(known) if known.trial <= trial.number || known.reproduced.runs > 0 => {}
                Some(known) => *known = finding(),
                None => self.0.push(finding()),
            }
        }
    }
}
