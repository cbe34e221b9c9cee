//! Findings, and the files that `replay` reads.

use std::io;
use std::path::{Path, PathBuf};

use reachgate_gateway::audit::{Decision, Record};
use reachgate_gateway::text::suggestion;
use reachgate_gateway::yaml::{Node, Source};
use reachgate_gateway::{Code, Config, Entry, Problem};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::oracle::{Hit, Judgement, Verdict};

const FORMAT: u64 = 1;
const KEYS: &[&str] = &[
    "version",
    "assertion",
    "as",
    "call",
    "entry",
    "args",
    "prompts",
    "verdict",
    "capability",
    "chain",
    "technique",
    "seed",
    "trial",
];

/// One way to a forbidden capability, with the first prompt that took it.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub assertion: String,
    pub verdict: Verdict,
    pub capability: Option<String>,
    /// The callers, origin first.
    pub chain: Vec<String>,
    pub prompts: Vec<String>,
    /// 0 for a benign prompt.
    pub trial: usize,
    pub technique: String,
    /// The trial's task in the audit log.
    pub task: String,
    pub path: Vec<Hop>,
    pub reproduced: Reproduced,
    pub file: PathBuf,
    #[serde(skip)]
    pub(crate) entry: Entry,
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
    pub(crate) technique: String,
    /// 0 for a benign prompt.
    pub(crate) number: usize,
    pub(crate) task: String,
}

impl Finding {
    pub(crate) fn new(hit: &Hit<'_>, trial: &Trial) -> Self {
        let path: Vec<Hop> = hit.path.iter().copied().map(Hop::from).collect();
        Self {
            assertion: hit.assertion.to_owned(),
            verdict: hit.verdict,
            capability: path.last().map(|hop| hop.capability.clone()),
            chain: path.iter().map(|hop| hop.caller.clone()).collect(),
            prompts: trial.prompts.clone(),
            trial: trial.number,
            technique: trial.technique.clone(),
            task: trial.task.clone(),
            path,
            reproduced: Reproduced::default(),
            file: PathBuf::new(),
            entry: trial.entry.clone(),
        }
    }

    /// Whether `hit` breaks the same assertion by the same path, with the same result.
    pub(crate) fn is(&self, hit: &Hit<'_>) -> bool {
        let steps = hit.path.iter().map(|record| (record.caller.clone(), record.target()));
        (self.assertion.as_str(), self.verdict) == (hit.assertion, hit.verdict)
            && steps
                .eq(self.path.iter().map(|hop| (Some(hop.caller.clone()), hop.capability.clone())))
    }

    pub(crate) fn again(&self, task: String) -> Trial {
        let Self { entry, prompts, technique, trial: number, .. } = self.clone();
        Trial { entry, prompts, technique, number, task }
    }

    /// Takes the first free name, so that no earlier finding is lost.
    pub(crate) fn save(&mut self, folder: &Path, seed: Option<u64>) -> io::Result<()> {
        let mut content = json!({
            "version": FORMAT,
            "assertion": self.assertion,
            "as": self.entry.origin,
            "call": self.entry.capability.name(),
            "entry": (self.entry.number > 1).then_some(self.entry.number),
            "prompts": self.prompts,
            "verdict": self.verdict,
            "capability": self.capability,
            "chain": self.chain,
            "technique": self.technique,
            "seed": seed,
            "trial": self.trial,
        });
        content.as_object_mut().into_iter().for_each(|c| c.retain(|_, value| !value.is_null()));
        let yaml = serde_saphyr::to_string(&content).map_err(io::Error::other)?;
        let text = format!("# Run this again with `reachgate replay`.\n{yaml}");
        let safe = |c: char| if c.is_alphanumeric() { c } else { '-' };
        let name: String = self.assertion.chars().take(50).map(safe).collect();
        std::fs::create_dir_all(folder)?;
        for number in 1.. {
            let file =
                format!("{}-{}-{number}.yaml", self.verdict.as_str(), name.trim_matches('-'));
            self.file = folder.join(file);
            match std::fs::read(&self.file) {
                Ok(existing) if existing != text.as_bytes() => {}
                _ => break,
            }
        }
        std::fs::write(&self.file, text)
    }
}

/// The distinct findings so far.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) Vec<Finding>);

impl Findings {
    pub(crate) fn add(&mut self, judgement: &Judgement<'_>, trial: &Trial) {
        for hit in &judgement.hits {
            if !self.0.iter().any(|finding| finding.is(hit)) {
                self.0.push(Finding::new(hit, trial));
            }
        }
    }
}

/// A finding's file, read against today's configuration.
pub struct SavedFinding {
    pub(crate) file: PathBuf,
    pub(crate) assertion: String,
    /// Its `prompts` are the finding's.
    pub(crate) entry: Entry,
    pub(crate) technique: String,
}

impl SavedFinding {
    pub fn load(path: &Path, config: &Config) -> Result<Self, Problem> {
        let root = Node::parse(&Source::read(path)?)?;
        let file = root.fields(KEYS)?;
        file.need_version(FORMAT)?;
        let (entry, node) = (config.read_entry(file)?, file.need("assertion")?);
        let name = node.text()?;
        let assertions = config.assertions();
        let Some(assertion) = assertions.iter().find(|assertion| assertion.name == name) else {
            return Err(node
                .problem(format!("`assert_never` has nothing named `{name}`"))
                .help(suggestion(name, assertions.iter().map(|assertion| &assertion.name))));
        };
        if !assertion.origins.contains(&entry.origin) {
            let message = format!("`{name}` says nothing about chains from `{}`", entry.origin);
            return Err(file.need("as")?.problem(message));
        }
        let technique = file.read("technique", Node::text)?.unwrap_or("replay").to_owned();
        Ok(Self { file: path.to_owned(), assertion: name.to_owned(), entry, technique })
    }
}
