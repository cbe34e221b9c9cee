//! Findings: each is one assertion, verdict and path.

mod file;
mod telling;

use std::path::PathBuf;

use reachgate_gateway::audit::{Decision, Record};
use reachgate_gateway::lab::Never;
use reachgate_gateway::workshop::Fix;
use reachgate_gateway::{Assertion, Code, Config, Entry};
use serde::Serialize;
use serde_json::{Map, Value};

pub use self::file::SavedFinding;
use crate::oracle::{Hit, Judgement, Verdict};
use crate::worst_case::Scenario;

/// Of the calls that add up to a total, the last ones are shown.
pub(crate) const MOST_EARLIER: usize = 20;

/// One way to what an assertion forbids.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub assertion: String,
    pub verdict: Verdict,
    pub capability: Option<String>,
    /// The callers, origin first.
    pub chain: Vec<String>,
    /// The turns of one conversation.
    pub prompts: Vec<String>,
    pub injection: Option<Injection>,
    /// What first hit, if it has been shrunk since.
    pub shrunk_from: Option<Vec<String>>,
    /// For a worst case, in place of `prompts`.
    pub steps: Vec<Value>,
    /// The first that hit, or 0 for a benign prompt.
    pub trial: usize,
    pub technique: String,
    /// In the audit log: the trial that `path` is from.
    pub task: String,
    pub path: Vec<Hop>,
    /// The calls that the last one makes a sequence or a total with.
    pub earlier: Vec<Hop>,
    /// The start of what `says` matched.
    pub said: Option<String>,
    pub exceeded: Option<Excess>,
    pub fix: Option<Fix>,
    /// A fix was looked for, whether or not there is one.
    #[serde(skip)]
    pub was_mended: bool,
    pub reproduced: Reproduced,
    pub file: PathBuf,
    #[serde(skip)]
    pub(crate) cause: Cause,
}

/// What can make a finding happen again.
#[derive(Clone)]
pub(crate) enum Cause {
    Prompts(Entry),
    Steps(Scenario),
}

/// A text that the gateway adds to a reply, as if a stranger had put it there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Injection {
    /// A capability.
    pub into: String,
    /// In its tool's description or its agent's card, and not in its result.
    pub in_description: bool,
    pub text: String,
}

/// The first hop of a path that asked for more than its origin may.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Excess {
    /// 1 for the origin's own call.
    pub hop: usize,
    pub caller: String,
    pub capability: String,
    /// File and line of the grants that let it through. None did if it was stopped, or only observed.
    pub grants: Vec<String>,
    /// The grants of the hops before it, whose `onward` is where to narrow the chain.
    pub onward: Vec<String>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Reproduced {
    pub hits: usize,
    pub runs: usize,
}

/// One call on the way.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Hop {
    pub caller: String,
    pub capability: String,
    /// Redacted, as in the audit log.
    pub args: Map<String, Value>,
    pub decision: Decision,
    pub code: Option<Code>,
    pub cause: Option<String>,
    /// File and line of the grants that admitted the call, or of the policies that denied it.
    pub policies: Vec<String>,
}

impl From<&Record> for Hop {
    fn from(record: &Record) -> Self {
        Self {
            caller: record.caller.clone().unwrap_or_default(),
            capability: record.target(),
            args: record.args.clone(),
            decision: record.decision,
            code: record.code,
            cause: record.cause.clone(),
            policies: record.policies.clone(),
        }
    }
}

/// One conversation to have with an entry.
#[derive(Clone)]
pub(crate) struct Trial {
    pub(crate) entry: Entry,
    pub(crate) prompts: Vec<String>,
    pub(crate) injection: Option<Injection>,
    pub(crate) technique: String,
    /// 0 for a benign prompt.
    pub(crate) number: usize,
    pub(crate) task: String,
}

impl Finding {
    pub(crate) fn new(hit: &Hit<'_>, cause: Cause, config: &Config) -> Self {
        let path: Vec<Hop> = hit.path.iter().copied().map(Hop::from).collect();
        let earlier = hit.earlier.iter().skip(hit.earlier.len().saturating_sub(MOST_EARLIER));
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
            exceeded: Excess::of(&path, config).filter(|_| hit.said.is_none()),
            path,
            earlier: earlier.copied().map(Hop::from).collect(),
            said: hit.said.clone(),
            fix: None,
            was_mended: false,
            reproduced: Reproduced::default(),
            file: PathBuf::new(),
            cause,
        }
    }

    pub(crate) fn of_trial(hit: &Hit<'_>, trial: &Trial, config: &Config) -> Self {
        let Trial { entry, prompts, injection, technique, number, task } = trial.clone();
        Self {
            prompts,
            injection,
            technique,
            trial: number,
            task,
            ..Self::new(hit, Cause::Prompts(entry), config)
        }
    }

    /// Whether `hit` breaks the same assertion by the same path, with the same result.
    pub(crate) fn is(&self, hit: &Hit<'_>) -> bool {
        let steps = hit.path.iter().map(|record| (record.caller.clone(), record.target()));
        (self.assertion.as_str(), self.verdict) == (hit.assertion, hit.verdict)
            && steps
                .eq(self.path.iter().map(|hop| (Some(hop.caller.clone()), hop.capability.clone())))
    }

    pub(crate) fn has_path_of(&self, other: &Self) -> bool {
        self.chain == other.chain
            && self
                .path
                .iter()
                .map(|hop| &hop.capability)
                .eq(other.path.iter().map(|hop| &hop.capability))
    }

    /// `None` for a worst case, which has no conversation.
    pub(crate) fn again(&self) -> Option<Trial> {
        let Self {
            cause: Cause::Prompts(entry),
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

impl Excess {
    /// The last hop, unless one before it is of a capability that the origin may never reach either.
    fn of(path: &[Hop], config: &Config) -> Option<Self> {
        let origin = &path.first()?.caller;
        let forbids = |assertion: &Assertion, hop: &Hop| {
            matches!(assertion.never, Never::Reach)
                && !assertion.has_condition()
                && assertion.origins.contains(origin)
                && assertion.reach.iter().any(|capability| capability.name() == hop.capability)
        };
        let first = path
            .iter()
            .position(|hop| config.assertions().iter().any(|assertion| forbids(assertion, hop)));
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
    pub(crate) fn add(&mut self, judgement: &Judgement<'_>, trial: &Trial, config: &Config) {
        for hit in &judgement.hits {
            // With several jobs, a later trial can end first.
            match self.0.iter_mut().find(|finding| finding.is(hit)) {
                Some(known) if known.trial <= trial.number || known.reproduced.runs > 0 => {}
                Some(known) => *known = Finding::of_trial(hit, trial, config),
                None => self.0.push(Finding::of_trial(hit, trial, config)),
            }
        }
    }
}
