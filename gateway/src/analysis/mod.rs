//! Tools that write and analyze a policy: `init`, `learn`, `check`, `explain`, `diff`, and fixes.
//!
//! This module has no decision logic of its own. It evaluates calls with the code that the gateway
//! uses. Only the proofs that no chain can pass come from a separate search, in [`reach`].

mod check;
mod comparison;
mod diff;
mod explain;
mod fix;
pub mod init;
mod learn;
mod mermaid;
mod policy_tests;
mod reach;
mod replay;
mod steps;
mod warnings;
mod witness;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::check::{
    AssertionResult, AssertionVerdict, Breach, CheckReport, OriginReach, WorstCase,
};
pub(crate) use self::comparison::PolicyComparison;
pub use self::comparison::{DecisionChange, ReplayReport};
pub use self::diff::{ConditionChange, DiffReport, ReachChange};
pub use self::explain::{CallSummary, DecisionStep, Explanation, StepOutcome};
pub use self::fix::{BenignCalls, CampaignBreach, Edit, Fix};
pub use self::learn::{GrantEvidence, HousekeepingReport, LearnReport};
pub use self::policy_tests::TestResult;
pub use self::warnings::Warning;
use crate::audit::Record;
use crate::config::{Config, Mode, Variables, read_source};
use crate::policy::Policy;
use crate::yaml::{Diagnostic, Node, Source};

/// Passes each record of an audit log to a callback. Every call reads the log from its start.
pub type RecordSource<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&Record)) -> std::io::Result<()>;

/// A configuration file, read without its secrets.
pub struct PolicyFile {
    config: Arc<Config>,
    /// The same configuration in enforce mode.
    enforced: Arc<Config>,
    /// The file as written, with its `${VARIABLE}` references unexpanded.
    root: Node,
    source: Arc<Source>,
    path: PathBuf,
    variables: Variables,
}

impl PolicyFile {
    pub fn open(path: &Path) -> Result<Self, Diagnostic> {
        Self::from_source(read_source(path)?, path)
    }

    /// Loads `source` as if it were the file at `path`.
    fn from_source(source: Arc<Source>, path: &Path) -> Result<Self, Diagnostic> {
        let (root, variables) = (Node::parse(&source)?, Variables::load_for_config(path)?);
        let config = Config::compile_offline(root.clone(), &source, path, &variables)?;
        let enforced = Arc::new(with_mode(&config, Mode::Enforce));
        Ok(Self {
            config: Arc::new(config),
            enforced,
            root,
            source,
            path: path.to_owned(),
            variables,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The configuration in enforce mode, whichever mode the file sets.
    pub fn enforced(&self) -> &Arc<Config> {
        &self.enforced
    }

    pub fn is_observing(&self) -> bool {
        self.config.is_observing()
    }

    pub fn cedar_schema(&self) -> Result<String, Diagnostic> {
        Policy::cedar_schema(&self.config.catalog)
    }

    pub fn cedar_policies(&self) -> String {
        self.config.policy.to_cedar(&self.config.catalog)
    }

    /// The items under a top-level key.
    fn items(&self, key: &str) -> &[Node] {
        self.root.get(key).map_or(&[], Node::items)
    }

    fn place_of_agent(&self, agent: &str) -> Option<String> {
        Some(self.root.get("agents")?.key_location(agent)?.to_string())
    }

    /// A capability's node and place in the file. `None` for an A2A agent's implicit `message`.
    fn declaration(&self, capability: &str) -> Option<(&Node, String)> {
        let (agent, name) = capability.split_once('/')?;
        let all = self.root.get("agents")?.get(agent)?.get("capabilities")?;
        Some((all.get(name)?, all.key_location(name)?.to_string()))
    }

    fn place_of_capability(&self, capability: &str) -> Option<String> {
        let declared = self.declaration(capability).map(|(_, place)| place);
        declared.or_else(|| self.place_of_agent(capability.split('/').next()?))
    }

    fn place_of_rule(&self, name: &str) -> Option<String> {
        let position = self.config.rules.iter().position(|rule| &*rule.name == name)?;
        Some(self.items("rules").get(position)?.location().to_string())
    }
}

fn with_mode(config: &Config, mode: Mode) -> Config {
    let mut variant = config.clone_policy();
    variant.mode = mode;
    variant
}

/// The selectors or names under `key`, written as a list or separated by commas.
fn list_values<'a>(node: &'a Node, key: &str) -> impl Iterator<Item = &'a str> {
    let texts = node.get(key).into_iter().flat_map(Node::items).filter_map(|item| item.text().ok());
    texts.flat_map(|text| text.split(',')).map(str::trim)
}

/// Joins the first `shown` names and counts the rest, as in "a, b and 3 more".
pub fn join_truncated<S: AsRef<str>>(names: &[S], shown: usize) -> String {
    let first: Vec<&str> = names.iter().take(shown).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
