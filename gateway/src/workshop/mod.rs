//! Tools that write and analyze a policy: `init`, `learn`, `check`, `explain`, `diff`, and fixes.
//!
//! This module has no decision logic of its own. It evaluates calls with the code that the gateway
//! uses. Only the proofs that no chain can pass come from a separate search, in [`reach`].

mod cases;
mod check;
mod contest;
mod diff;
mod explain;
mod fix;
pub mod init;
mod learn;
mod mermaid;
mod reach;
mod retrial;
mod steps;
mod warnings;
mod way;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::cases::Tested;
pub use self::check::{Breach, Checked, Judged, OriginReach, Standing, WorstCase};
pub(crate) use self::contest::Contest;
pub use self::contest::{Recorded, Shift};
pub use self::diff::{Changed, Comparison, Difference};
pub use self::explain::{Account, Check, Explanation, Mark};
pub use self::fix::{Benign, Edit, Fix, Hole};
pub use self::learn::{Evidence, Housekeeping, Learnt};
pub use self::warnings::Warning;
use crate::audit::Record;
use crate::config::{Config, Mode, Variables, source_of};
use crate::policy::Policy;
use crate::yaml::{Node, Problem, Source};

/// Passes each record of an audit log to a callback. Every call reads the log from its start.
pub type Log<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&Record)) -> std::io::Result<()>;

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
    pub fn open(path: &Path) -> Result<Self, Problem> {
        Self::of(source_of(path)?, path)
    }

    /// Loads `source` as if it were the file at `path`.
    fn of(source: Arc<Source>, path: &Path) -> Result<Self, Problem> {
        let (root, variables) = (Node::parse(&source)?, Variables::beside(path)?);
        let config = Config::compile_offline(root.clone(), &source, path, &variables)?;
        let enforced = Arc::new(in_mode(&config, Mode::Enforce));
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

    pub fn cedar_schema(&self) -> Result<String, Problem> {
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
        Some(self.root.get("agents")?.place_of(agent)?.to_string())
    }

    /// A capability's node and place in the file. `None` for an A2A agent's implicit `message`.
    fn declaration(&self, capability: &str) -> Option<(&Node, String)> {
        let (agent, name) = capability.split_once('/')?;
        let all = self.root.get("agents")?.get(agent)?.get("capabilities")?;
        Some((all.get(name)?, all.place_of(name)?.to_string()))
    }

    fn place_of_capability(&self, capability: &str) -> Option<String> {
        let declared = self.declaration(capability).map(|(_, place)| place);
        declared.or_else(|| self.place_of_agent(capability.split('/').next()?))
    }

    fn place_of_rule(&self, name: &str) -> Option<String> {
        let position = self.config.rules.iter().position(|rule| &*rule.name == name)?;
        Some(self.items("rules").get(position)?.place().to_string())
    }
}

fn in_mode(config: &Config, mode: Mode) -> Config {
    let mut variant = config.variant();
    variant.mode = mode;
    variant
}

/// The selectors or names under `key`, written as a list or separated by commas.
fn listed<'a>(node: &'a Node, key: &str) -> impl Iterator<Item = &'a str> {
    let texts = node.get(key).into_iter().flat_map(Node::items).filter_map(|item| item.text().ok());
    texts.flat_map(|text| text.split(',')).map(str::trim)
}

/// Joins the first `shown` names and counts the rest, as in "a, b and 3 more".
pub fn some_of<S: AsRef<str>>(names: &[S], shown: usize) -> String {
    let first: Vec<&str> = names.iter().take(shown).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
