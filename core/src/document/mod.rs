//! The file reachgate.yaml as it was written. A `Policy`, a `TestPlan` and the gateway's `Settings`
//! are each read from a part of it, so a command needs only the variables of the parts that it uses.

mod files;
mod variables;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::files::Files;
pub use self::variables::Variables;
use crate::yaml::{Diagnostic, Node, Source};

/// Every top-level key.
const KEYS: &[&str] = &[
    "version",
    "listen",
    "public_url",
    "tls",
    "allowed_hosts",
    "allowed_origins",
    "data_dir",
    "state",
    "audit",
    "admin",
    "telemetry",
    "mode",
    "limits",
    "agents",
    "grants",
    "cedar",
    "rules",
    "assert_never",
    "fuzz",
    "tests",
];

/// A parsed configuration file, whose `${NAME}` references have not been expanded.
#[derive(Clone)]
pub struct Document {
    pub root: Node,
    pub source: Arc<Source>,
    pub path: PathBuf,
    pub variables: Variables,
}

impl Document {
    /// Reads the file at `path`, and the reachgate.env beside it.
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        Self::parse(read_source(path)?, path, Variables::load_for_config(path)?)
    }

    /// Parses `source` as if it were the file at `path`.
    pub fn parse(
        source: Arc<Source>,
        path: &Path,
        variables: Variables,
    ) -> Result<Self, Diagnostic> {
        Ok(Self { root: Node::parse(&source)?, source, path: path.to_owned(), variables })
    }

    /// The folder that paths in the file are relative to.
    pub fn folder(&self) -> &Path {
        parent_dir(&self.path)
    }

    /// A copy of the top-level keys that `is_wanted` selects. It first checks the file's keys and
    /// version.
    pub fn sections(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Node, Diagnostic> {
        self.root.fields(KEYS)?.require_version(1)?;
        let mut sections = self.root.clone();
        sections.retain(|key, _| is_wanted(key));
        Ok(sections)
    }

    /// The expanded value at a path of keys, if the file has one.
    pub fn value(&self, keys: &[&str]) -> Result<Option<Node>, Diagnostic> {
        let Some(node) = keys.iter().try_fold(&self.root, |node, key| node.get(key)) else {
            return Ok(None);
        };
        let mut node = node.clone();
        self.variables.expand(&mut node)?;
        Ok(Some(node))
    }

    /// The folder of the audit log and the state.
    pub fn data_dir(&self) -> Result<PathBuf, Diagnostic> {
        let node = self.value(&["data_dir"])?;
        Ok(self.folder().join(node.as_ref().map_or(Ok(".reachgate"), Node::text)?))
    }
}

/// Reads `data_dir` alone, so that the audit log opens without secrets or a valid policy.
pub fn load_data_dir(path: &Path) -> Result<PathBuf, Diagnostic> {
    let mut document = Document::parse(read_source(path)?, path, Variables::default())?;
    if document.root.get("data_dir").is_some() {
        document.variables = Variables::load_for_config(path)?;
    }
    document.data_dir()
}

fn read_source(path: &Path) -> Result<Arc<Source>, Diagnostic> {
    Source::read(path).map_err(|diagnostic| { if path.exists() { diagnostic } else {
            diagnostic.help("run `reachgate init` to create a configuration, or pass `--config` to use another file")
        }
    })
}

pub fn parent_dir(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}
