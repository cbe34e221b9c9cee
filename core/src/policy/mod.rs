//! The compiled policy: who may call what, under which conditions and rules. It holds no address
//! and no credential.

mod access;
mod amend;
mod approvers;
mod assertion;
mod extract;
mod provenance;
mod queries;
mod references;
#[cfg(test)]
pub(crate) mod testing;
mod version;
mod written;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::amend::Section;
pub use self::approvers::ApprovalError;
pub use self::assertion::{Assertion, AssertionKind};
pub use self::references::VariableReferences;
use crate::catalog::{Agent, Capability, Catalog, Endpoint, Limits, McpNames, Protocol};
use crate::cedar::{Authorizer, Compiler, read_grants};
use crate::document::{Document, Files};
use crate::id::Name;
use crate::rules::{Rule, read_rules};
use crate::state::PortablePolicy;
use crate::yaml::{Diagnostic, Node, Source};

/// Whether the policy's refusals are enforced or only recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Observe,
}

/// Everything in reachgate.yaml and its Cedar files that can affect a decision.
#[derive(Clone)]
pub struct Policy {
    pub mode: Mode,
    pub limits: Limits,
    pub catalog: Arc<Catalog>,
    pub mcp_names: Arc<McpNames>,
    pub authorizer: Authorizer,
    pub rules: Vec<Arc<Rule>>,
    /// Assertions are not enforced. They are here because an argument that one of them reads must
    /// be unambiguous, like an argument that a condition reads.
    assertions: Vec<Assertion>,
    pub references: VariableReferences,
    /// A digest of what the policy means.
    pub version: String,
    /// A digest of the files as written. It shows whether a recorded line number is still valid.
    pub files_digest: String,
    pub portable: Arc<PortablePolicy>,
    pub cedar_files: Vec<PathBuf>,
    /// The policy's part of the file, with its `${NAME}` references and without any credential.
    written: Option<Arc<Node>>,
    /// The text at each place in the files, collected when it is first asked for.
    texts: OnceLock<HashMap<String, String>>,
}

impl Policy {
    /// Reads the policy in the file at `path`.
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        Self::read(&Document::load(path)?)
    }

    /// Reads the policy's part of `document`, which needs none of the deployment's secrets.
    pub fn read(document: &Document) -> Result<Self, Diagnostic> {
        let mut root = extract::policy_part(document)?;
        let written = Some(Arc::new(root.clone()));
        let references = VariableReferences::new(document.variables.expand(&mut root)?);
        let files = Files::new(document.folder());
        let mut cedar = Vec::new();
        for node in root.get("cedar").map_or(&[][..], Node::items) {
            cedar.push(Source::read(&files.locate(node)?)?);
        }
        let policy = Self::compile(&root, &document.source, &cedar)?;
        Ok(Self { references, written, cedar_files: files.used.take(), ..policy })
    }

    /// Compiles a tree whose variables have been expanded.
    fn compile(
        root: &Node,
        source: &Arc<Source>,
        cedar: &[Arc<Source>],
    ) -> Result<Self, Diagnostic> {
        let file = root.fields(extract::POLICY_KEYS)?;
        let modes = [("enforce", Mode::Enforce), ("observe", Mode::Observe)];
        let limits = file.read("limits", Limits::read)?.unwrap_or_default();
        let catalog = Catalog::read(file.require("agents")?, &limits)?;
        let mcp_names = Arc::new(read_mcp_names(file.require("agents")?, &catalog)?);
        let grants = read_grants(file.list("grants"), &catalog)?;
        let compiler = Compiler::new(&catalog);
        let portable = version::to_portable(root.clone(), cedar);
        let texts = std::iter::once(source).chain(cedar).map(|file| file.text());
        Ok(Self {
            mode: file.read("mode", |node| node.choice("mode", &modes))?.unwrap_or(Mode::Enforce),
            rules: read_rules(file.list("rules"), &catalog, &compiler)?,
            assertions: assertion::read_all(file.list("assert_never"), &catalog, &compiler)?,
            authorizer: compiler.authorizer(&grants, cedar)?,
            references: VariableReferences::default(),
            version: version::compute(&portable),
            files_digest: version::short_digest(texts),
            portable: Arc::new(portable),
            cedar_files: Vec::new(),
            written: None,
            texts: OnceLock::new(),
            mcp_names,
            catalog: Arc::new(catalog),
            limits,
        })
    }

    pub fn is_observing(&self) -> bool {
        self.mode == Mode::Observe
    }

    /// Every capability, in the order of the file.
    pub fn capabilities(&self) -> &[Arc<Capability>] {
        self.catalog.capabilities()
    }

    pub fn assertions(&self) -> &[Assertion] {
        &self.assertions
    }

    pub fn rule(&self, name: &str) -> Option<&Rule> {
        self.rules.iter().map(|rule| &**rule).find(|rule| &*rule.name == name)
    }

    pub fn agent(&self, name: &str) -> Option<&Arc<Agent>> {
        self.catalog.agents.get(name)
    }

    /// The agent's endpoint, or `None` if there is no such agent or it cannot be called.
    pub fn endpoint(&self, agent: &str) -> Option<&Arc<Endpoint>> {
        self.agent(agent)?.endpoint.as_ref()
    }

    /// The endpoint of each agent that can be called.
    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.catalog.agents.values().filter_map(|agent| agent.endpoint.as_ref())
    }

    /// The agent in whose process `agent` runs, if it is a hosted agent.
    pub fn host_of(&self, agent: &str) -> Option<&Name> {
        self.agent(agent)?.host()
    }

    /// The agent, followed by those that run in its process.
    pub fn with_hosted<'a>(&'a self, agent: &'a str) -> impl Iterator<Item = &'a str> {
        let hosted = self.agent(agent).into_iter().flat_map(|it| &it.hosted);
        std::iter::once(agent).chain(hosted.map(|name| &**name))
    }

    /// Whether the agent may start a chain.
    pub fn is_origin(&self, agent: &str) -> bool {
        self.agent(agent).is_some_and(|agent| agent.starts_tasks)
    }

    /// The agents that may start a chain, in the order of the file.
    pub fn origins(&self) -> impl Iterator<Item = &str> {
        self.callers().filter(|name| self.is_origin(name))
    }

    /// The longest time for which any chain can stay open.
    pub fn longest_chain_ttl(&self) -> Duration {
        self.catalog.agents.values().map(|agent| agent.chain_ttl).max().unwrap_or_default()
    }
}

fn read_mcp_names(agents: &Node, catalog: &Catalog) -> Result<McpNames, Diagnostic> {
    let endpoints = catalog.agents.values().filter_map(|agent| agent.endpoint.as_ref());
    let servers = endpoints.filter(|it| it.protocol == Protocol::Mcp).map(|it| &it.agent);
    McpNames::new(servers, catalog.capabilities()).map_err(|(capability, message)| {
        let place = agents.key_location(&capability.agent).unwrap_or(agents.location());
        place.diagnostic(message).help("give one of the two agents another name")
    })
}
