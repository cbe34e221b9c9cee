//! Loads, validates and compiles reachgate.yaml.

mod admin;
mod agent;
mod amend;
mod assertion;
mod auth;
mod campaign;
mod canary;
mod capability;
mod deployment;
mod endpoint;
mod environment;
mod files;
mod grant;
mod lazy;
mod limits;
mod methods;
mod offline;
mod params;
mod policy_test;
mod program;
mod resource;
mod route;
mod rule;
mod rule_kind;
mod schema;
mod selector;
mod shape;
mod storage;
mod telemetry;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tls;
mod url;
mod version;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use admin::{Admin, Webhook};
pub(crate) use agent::Agent;
pub(crate) use amend::Section;
pub use assertion::{Assertion, AssertionKind};
pub use campaign::EntryPoint;
pub(crate) use campaign::read_claims;
pub(crate) use canary::{Canary, SAMPLED_TASKS};
pub use capability::{Capability, Effect};
pub(crate) use capability::{Method, contains_name};
pub use endpoint::Protocol;
pub(crate) use endpoint::{Endpoint, SUBJECT_PLACEHOLDER, UpstreamTransport};
pub(crate) use environment::Variables;
use files::Files;
pub(crate) use grant::Grant;
pub use lazy::{LazyConfig, Redactor, client_tls};
pub(crate) use limits::Limits;
pub(crate) use params::Params;
pub(crate) use policy_test::{CallQuery, Expected, PolicyTest};
pub(crate) use program::Program;
pub(crate) use resource::UriPattern;
pub(crate) use route::Route;
pub(crate) use schema::is_keyword_for;
pub use selector::selects;
pub(crate) use selector::{Catalog, Selection};
pub(crate) use shape::{Shape, allowed_types};
pub(crate) use storage::{Redis, Retention, Storage};
pub(crate) use telemetry::Collector;
pub(crate) use url::{FixedQuery, Url, is_loopback, strip_port};
pub(crate) use version::PortablePolicy;

use crate::audit::Scrubber;
use crate::fast_hash::FastMap;
use crate::identity::Credentials;
use crate::policy::{Compiler, Policy};
use crate::rules::Rule;
use crate::sandbox::PrivateFiles;
use crate::simulate::VariableReferences;
use crate::yaml::{Diagnostic, Node, Source};

/// The name of an agent, a capability or a rule.
pub(crate) type Name = Arc<str>;

const SESSIONS_DIR: &str = "sessions";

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

/// Whether the policy's refusals are enforced or only recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Enforce,
    Observe,
}

/// The compiled configuration: reachgate.yaml and the files that it names.
pub struct Config {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    pub(crate) sessions_dir: PathBuf,
    pub(crate) public_url: Option<Url>,
    pub(crate) tls: Option<tls::ServerTls>,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) allowed_origins: Vec<Url>,
    pub(crate) storage: Storage,
    pub(crate) retention: Retention,
    pub(crate) admin: Option<Admin>,
    pub(crate) collector: Option<Collector>,
    pub(crate) mode: Mode,
    pub(crate) limits: Limits,
    pub(crate) agents: FastMap<Name, Arc<Agent>>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) credentials: Credentials,
    pub(crate) scrubber: Scrubber,
    pub(crate) references: VariableReferences,
    pub(crate) policy: Policy,
    pub(crate) rules: Vec<Arc<Rule>>,
    /// A digest of what the policy means.
    pub(crate) version: String,
    /// A digest of the files as written. It shows whether a recorded line number is still valid.
    pub(crate) files_digest: String,
    pub(crate) portable: Arc<PortablePolicy>,
    /// The files that an MCP server started by the gateway may not read.
    pub(crate) private_files: PrivateFiles,
    files: Vec<PathBuf>,
    assertions: Vec<Assertion>,
    entry_points: Vec<EntryPoint>,
    pub(crate) injectable: Selection,
    pub(crate) tests: Vec<PolicyTest>,
    /// Whether calls come from a campaign or another test run, and so are not evidence of real use.
    pub(crate) is_test_run: bool,
}

impl Config {
    /// Reads the file and its Cedar files, taking `${NAME}` from the environment, or else from the
    /// reachgate.env beside it.
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        let variables = Variables::load_for_config(path)?;
        let mut config = Self::load_with(path, &|name| variables.get(name))?;
        config.private_files.extend(variables.file.clone());
        config.files.extend(variables.file);
        Ok(config)
    }

    /// Like [`Config::load`], but takes `${NAME}` from `variable`.
    pub fn load_with(
        path: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Diagnostic> {
        let mut config = Self::compile(&read_source(path)?, parent_dir(path), variable)?;
        let is_key = |file: &&PathBuf| {
            std::fs::read_to_string(file).is_ok_and(|text| text.contains("PRIVATE KEY-----"))
        };
        config.private_files.extend(config.files.iter().filter(is_key).cloned());
        config.private_files.extend([path.to_owned(), config.data_dir.clone()]);
        Ok(config)
    }

    /// Reads the policy alone, which needs no secret. The result can decide calls, but send none.
    pub fn load_offline(path: &Path) -> Result<Self, Diagnostic> {
        let source = read_source(path)?;
        Self::compile_offline(
            Node::parse(&source)?,
            &source,
            path,
            &Variables::load_for_config(path)?,
        )
    }

    /// Reads `data_dir` alone, so that the audit log opens without secrets or a valid policy.
    pub fn load_data_dir(path: &Path) -> Result<PathBuf, Diagnostic> {
        let node = Node::parse(&read_source(path)?)?.get("data_dir").cloned();
        read_data_dir(
            node.map(|node| expand_node(node, path)).transpose()?.as_ref(),
            parent_dir(path),
        )
    }

    /// Reads the admin API's address alone, so that an operator needs no other secret than their own.
    pub fn load_admin_url(path: &Path) -> Result<String, Diagnostic> {
        let root = Node::parse(&read_source(path)?)?;
        let admin = root.get("admin").ok_or_else(|| {
            Diagnostic::new(format!("{} has no `admin` section, so the admin API is off", path.display()))
                .help("add `admin: {listen: 127.0.0.1:8401, operators: {NAME: {token: ...}}}` and restart it")
        })?;
        let mut admin = admin.clone();
        admin.retain(|key, _| ["listen", "public_url", "tls"].contains(&key));
        Admin::read_url(&expand_node(admin, path)?)
    }

    pub(crate) fn compile(
        source: &Arc<Source>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Diagnostic> {
        Self::compile_tree(Node::parse(source)?, source, folder, variable)
    }

    fn compile_tree(
        root: Node,
        source: &Arc<Source>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Diagnostic> {
        Self::compile_with_cedar(root, source, Vec::new(), folder, variable)
    }

    /// Compiles `root`, with `cedar_files` in addition to the Cedar files that it names.
    fn compile_with_cedar(
        mut root: Node,
        source: &Arc<Source>,
        mut cedar_files: Vec<Arc<Source>>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Diagnostic> {
        root.fields(KEYS)?.require_version(1)?;
        let used = std::cell::RefCell::new(std::collections::BTreeMap::new());
        environment::expand(&mut root, &|name| {
            variable(name)
                .inspect(|value| _ = used.borrow_mut().insert(name.to_owned(), value.clone()))
        })?;
        let file = root.fields(KEYS)?;

        let limits = file.read("limits", Limits::read)?.unwrap_or_default();
        let files = Files { folder, used: Default::default() };
        let (agents, mut auth) = agent::read_all(file.require("agents")?, &limits, &files)?;
        if let Some(node) = &auth.certificate
            && file.get("tls").and_then(|tls| tls.get("client_ca")).is_none()
        {
            return Err(node
                .diagnostic("`certificate` needs `tls.client_ca`, without which the gateway does not ask callers for certificates")
                .help("add `tls: {cert, key, client_ca}` at the top of the file"));
        }
        let catalog = Catalog::new(&agents, auth.claims.into_iter().collect());
        let grants = grant::read_all(file.list("grants"), &catalog)?;
        cedar_files.extend(file.read_each("cedar", |node| Source::read(&files.locate(node)?))?);
        let compiler = Compiler::new(&catalog);
        let secrets = &mut auth.secrets;
        let admin = file.read("admin", |node| Admin::read(node, &files, secrets))?;
        let storage = file.read("state", |node| {
            Storage::read(node, &files, secrets).map_err(Diagnostic::without_excerpt)
        })?;
        let collector = file.read("telemetry", |node| {
            Collector::read(node, secrets).map_err(Diagnostic::without_excerpt)
        })?;
        let rules =
            rule::read_all(file.list("rules"), &catalog, &compiler, admin.as_ref(), secrets)?;
        let assertions = assertion::read_all(file.list("assert_never"), &catalog, &compiler)?;
        let data_dir = read_data_dir(file.get("data_dir"), folder)?;
        let modes = [("enforce", Mode::Enforce), ("observe", Mode::Observe)];
        let policy = compiler.policy(&grants, &cedar_files)?;
        let portable = PortablePolicy::new(root.clone(), &cedar_files);
        let texts = std::iter::once(source).chain(&cedar_files).map(|file| file.text());

        Ok(Self {
            listen: file.read("listen", read_address)?.unwrap_or(([127, 0, 0, 1], 8400).into()),
            public_url: file.read("public_url", Url::read)?,
            tls: file.read("tls", |node| tls::read_server(node, &files))?,
            allowed_hosts: file.read_each("allowed_hosts", read_host)?,
            allowed_origins: file.read_each("allowed_origins", Url::read)?,
            sessions_dir: data_dir.join(SESSIONS_DIR),
            data_dir,
            storage: storage.unwrap_or(Storage::Journal),
            retention: file.read("audit", Retention::read)?.unwrap_or_default(),
            admin,
            collector,
            mode: file.read("mode", |node| node.choice("mode", &modes))?.unwrap_or(Mode::Enforce),
            policy,
            injectable: campaign::read_injectable(file.get("fuzz"), &catalog)?,
            assertions,
            entry_points: campaign::read_entry_points(file.get("fuzz"), &catalog)?,
            tests: file.read_each("tests", |node| PolicyTest::read(node, &catalog, &rules))?,
            is_test_run: false,
            version: portable.version(),
            files_digest: version::short_digest(texts),
            portable: Arc::new(portable),
            private_files: PrivateFiles::default(),
            agents: agents.iter().map(|a| (a.name.clone(), Arc::clone(a))).collect(),
            scrubber: Scrubber::new(&auth.secrets)?,
            references: VariableReferences::new(used.take()),
            credentials: auth.credentials,
            files: files.used.take(),
            limits,
            catalog: Arc::new(catalog),
            rules,
        })
    }

    /// Isolates the configuration for a test run, which leaves only an audit log in `folder`. The
    /// run notifies no operator, and shares only open MCP sessions with a real gateway.
    pub fn isolate_in(&mut self, folder: &Path) {
        if !self.data_dir.is_dir() {
            self.sessions_dir = folder.join(SESSIONS_DIR);
        }
        folder.clone_into(&mut self.data_dir);
        self.private_files.extend([folder.join("key"), folder.join("audit")]);
        (self.is_test_run, self.collector) = (true, None);
        (self.storage, self.retention, self.admin) = (Storage::Memory, Retention::default(), None);
    }

    /// The address of the admin API, if there is one.
    pub fn admin_listen(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map(|admin| admin.listen)
    }

    /// The names of the rules that hold calls for approval although no operator could approve them.
    pub fn rules_without_approvers(&self) -> impl Iterator<Item = &str> {
        let approval_rules = self
            .rules
            .iter()
            .filter(|rule| rule.approval_settings().is_some() && !self.has_operators());
        approval_rules.map(|rule| &*rule.name)
    }

    /// Whether anyone could approve a call. With Redis, another replica may have operators.
    pub(crate) fn has_operators(&self) -> bool {
        matches!(self.storage, Storage::Redis(_))
            || self.admin.as_ref().is_some_and(|admin| admin.operators().next().is_some())
    }

    /// Every capability, in the order of the file.
    pub fn capabilities(&self) -> &[Arc<Capability>] {
        self.catalog.capabilities()
    }

    /// The name and capabilities of each MCP server.
    pub fn mcp_servers(&self) -> impl Iterator<Item = (&str, &[Arc<Capability>])> {
        let endpoints = self.agents.values().filter_map(|agent| agent.endpoint.as_deref());
        let servers = endpoints.filter(|endpoint| endpoint.protocol == Protocol::Mcp);
        servers.map(|server| (&*server.agent, server.capabilities.as_slice()))
    }

    /// The agents that may start a chain.
    pub fn origins(&self) -> impl Iterator<Item = &str> {
        let starts_tasks = |name: &&Name| self.agents.get(*name).is_some_and(|a| a.starts_tasks);
        self.catalog.callers().filter(starts_tasks).map(|name| &**name)
    }

    pub fn assertions(&self) -> &[Assertion] {
        &self.assertions
    }

    pub fn entry_points(&self) -> &[EntryPoint] {
        &self.entry_points
    }

    /// Reads an entry point (`as`, `call`, `entry` and `prompts`) from another file. The other
    /// fields may be secret, so they come from the configured entry point, unless that file has its
    /// own `args`.
    pub fn read_entry_point(
        &self,
        fields: crate::yaml::Fields<'_>,
    ) -> Result<EntryPoint, Diagnostic> {
        campaign::read_entry_point(fields, &self.catalog, &self.entry_points)
    }

    /// Creates a random bearer token for the entry point's origin and end user. Only this `Config`
    /// accepts it.
    pub fn issue_token(&mut self, entry_point: &EntryPoint) -> std::io::Result<String> {
        self.issue_token_for(&entry_point.origin, &entry_point.into())
    }

    /// The Cedar files, certificates and keys that were read along with the file itself.
    pub fn other_files(&self) -> &[PathBuf] {
        &self.files
    }

    /// `https` or `http`.
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    pub(crate) fn endpoint(&self, agent: &str) -> Option<&Arc<Endpoint>> {
        self.agents.get(agent)?.endpoint.as_ref()
    }

    /// Every canary, sorted by agent name.
    pub(crate) fn canaries(&self) -> impl Iterator<Item = &Canary> {
        let endpoints = self.agents.values().filter_map(|agent| agent.endpoint.as_deref());
        let mut canaries: Vec<_> =
            endpoints.filter_map(|endpoint| endpoint.canary.as_ref()).collect();
        canaries.sort_by_key(|canary| &canary.endpoint.agent);
        canaries.into_iter()
    }

    pub fn is_observing(&self) -> bool {
        self.mode == Mode::Observe
    }
}

fn expand_node(mut node: Node, path: &Path) -> Result<Node, Diagnostic> {
    let variables = Variables::load_for_config(path)?;
    environment::expand(&mut node, &|name| variables.get(name)).map(|()| node)
}

pub(crate) fn read_source(path: &Path) -> Result<Arc<Source>, Diagnostic> {
    Source::read(path).map_err(|diagnostic| { if path.exists() { diagnostic } else {
            diagnostic.help("run `reachgate init` to create a configuration, or pass `--config` to use another file")
        }
    })
}

pub(crate) fn parent_dir(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

fn read_data_dir(node: Option<&Node>, folder: &Path) -> Result<PathBuf, Diagnostic> {
    Ok(folder.join(node.map_or(Ok(".reachgate"), Node::text)?))
}

fn read_address(node: &Node) -> Result<SocketAddr, Diagnostic> {
    let resolved = node.text().ok().and_then(|text| text.to_socket_addrs().ok());
    resolved.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
        node.diagnostic("this is not an address to listen on")
            .help("write a host and a port, such as `127.0.0.1:8400`")
    })
}

fn read_host(node: &Node) -> Result<String, Diagnostic> {
    match node.text()? {
        name if name.contains(['/', '*']) => Err(node
            .diagnostic("write one full host name without `/` or `*`, such as `gateway.internal`")),
        name => Ok(strip_port(name).to_lowercase()),
    }
}

/// Reads the `name` of a rule or an assertion, which must differ from those `taken`.
fn read_unique_name<'a>(
    node: &'a Node,
    mut taken: impl Iterator<Item = &'a str>,
) -> Result<&'a str, Diagnostic> {
    let name = node.text()?;
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(node.diagnostic("a name must be one line of text"));
    }
    if taken.any(|other| other == name) {
        return Err(node.diagnostic(format!("the name `{name}` is used twice")).help("rename one"));
    }
    Ok(name)
}
