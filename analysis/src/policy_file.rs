//! A configuration file, read without its secrets, with the places of what it declares.

use std::path::Path;
use std::sync::Arc;

use reachgate_core::cedar::Authorizer;
use reachgate_core::document::{Document, Variables};
use reachgate_core::policy::{Mode, Policy};
use reachgate_core::test_plan::TestPlan;
use reachgate_core::yaml::{Diagnostic, Node, Source};

/// The policy and the test plan of one file, together with the file as it was written.
pub struct PolicyFile {
    pub(crate) policy: Arc<Policy>,
    /// The same policy in enforce mode.
    pub(crate) enforced: Arc<Policy>,
    pub plan: TestPlan,
    pub document: Document,
}

impl PolicyFile {
    pub fn open(path: &Path) -> Result<Self, Diagnostic> {
        Self::read(Document::load(path)?)
    }

    /// Loads `source` as if it were the file at `path`.
    pub(crate) fn from_source(source: Arc<Source>, path: &Path) -> Result<Self, Diagnostic> {
        Self::read(Document::parse(source, path, Variables::load_for_config(path)?)?)
    }

    fn read(document: Document) -> Result<Self, Diagnostic> {
        let policy = Policy::read(&document)?;
        Ok(Self {
            plan: TestPlan::read_offline(&document, &policy)?,
            enforced: Arc::new(policy.with_mode(Mode::Enforce)),
            policy: Arc::new(policy),
            document,
        })
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The configuration in enforce mode, whichever mode the file sets.
    pub fn enforced(&self) -> &Arc<Policy> {
        &self.enforced
    }

    pub fn is_observing(&self) -> bool {
        self.policy.is_observing()
    }

    pub fn cedar_schema(&self) -> Result<String, Diagnostic> {
        Authorizer::cedar_schema(&self.policy.catalog)
    }

    pub fn cedar_policies(&self) -> String {
        self.policy.authorizer.to_cedar(&self.policy.catalog)
    }

    /// The items under a top-level key.
    pub(crate) fn items(&self, key: &str) -> &[Node] {
        self.document.root.get(key).map_or(&[], Node::items)
    }

    pub(crate) fn place_of_agent(&self, agent: &str) -> Option<String> {
        Some(self.document.root.get("agents")?.key_location(agent)?.to_string())
    }

    /// A capability's node and place in the file. `None` for an A2A agent's implicit `message`.
    pub(crate) fn declaration(&self, capability: &str) -> Option<(&Node, String)> {
        let (agent, name) = capability.split_once('/')?;
        let all = self.document.root.get("agents")?.get(agent)?.get("capabilities")?;
        Some((all.get(name)?, all.key_location(name)?.to_string()))
    }

    pub(crate) fn place_of_capability(&self, capability: &str) -> Option<String> {
        let declared = self.declaration(capability).map(|(_, place)| place);
        declared.or_else(|| self.place_of_agent(capability.split('/').next()?))
    }
}

/// The selectors or names under `key`, written as a list or separated by commas.
pub(crate) fn list_values<'a>(node: &'a Node, key: &str) -> impl Iterator<Item = &'a str> {
    let texts = node.get(key).into_iter().flat_map(Node::items).filter_map(|item| item.text().ok());
    texts.flat_map(|text| text.split(',')).map(str::trim)
}
