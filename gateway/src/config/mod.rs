//! Loads, validates and compiles reachgate.yaml.

mod admin;
mod agent;
mod amend;
mod assertion;
mod auth;
mod campaign;
mod canary;
mod capability;
mod case;
mod deployment;
mod endpoint;
mod environment;
mod files;
mod grant;
mod limits;
mod methods;
mod offline;
mod outside;
mod params;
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
pub use assertion::{Assertion, Never};
pub use campaign::Entry;
pub(crate) use campaign::read_claims;
pub(crate) use canary::{Canary, SAMPLED_TASKS};
pub use capability::{Capability, Effect};
pub(crate) use capability::{Method, is_among};
pub(crate) use case::{Case, Expected, Question};
pub use endpoint::Protocol;
pub(crate) use endpoint::{Endpoint, Link, SUBJECT};
pub(crate) use environment::Variables;
use files::Files;
pub(crate) use grant::Grant;
pub(crate) use limits::Limits;
pub use outside::{Redactor, Site, client_tls};
pub(crate) use params::Params;
pub(crate) use program::Program;
pub(crate) use resource::UriPattern;
pub(crate) use route::Route;
pub(crate) use schema::is_keyword_for;
pub use selector::selects;
pub(crate) use selector::{Catalog, Selection};
pub(crate) use shape::{Shape, types_of};
pub(crate) use storage::{Redis, Retention, Storage};
pub(crate) use telemetry::Collector;
pub(crate) use url::{FixedQuery, Url, host_of, is_loopback};
pub(crate) use version::PortablePolicy;

use crate::audit::Scrubber;
use crate::identity::Credentials;
use crate::lab::References;
use crate::policy::{Compiler, Policy};
use crate::rules::Rule;
use crate::sandbox::PrivateFiles;
use crate::table::Table;
use crate::yaml::{Node, Problem, Source};

/// The name of an agent, a capability or a rule.
pub(crate) type Name = Arc<str>;

const SESSIONS: &str = "sessions";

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
    pub(crate) agents: Table<Name, Arc<Agent>>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) credentials: Credentials,
    pub(crate) scrubber: Scrubber,
    pub(crate) references: References,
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
    entries: Vec<Entry>,
    pub(crate) injectable: Selection,
    pub(crate) tests: Vec<Case>,
    /// Whether calls come from a campaign or another test run, and so are not evidence of real use.
    pub(crate) is_trial: bool,
}

impl Config {
    /// Reads the file and its Cedar files, taking `${NAME}` from the environment, or else from the
    /// reachgate.env beside it.
    pub fn load(path: &Path) -> Result<Self, Problem> {
        let variables = Variables::beside(path)?;
        let mut config = Self::load_with(path, &|name| variables.get(name))?;
        config.private_files.extend(variables.file.clone());
        config.files.extend(variables.file);
        Ok(config)
    }

    /// Like [`Config::load`], but takes `${NAME}` from `variable`.
    pub fn load_with(
        path: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Problem> {
        let mut config = Self::compile(&source_of(path)?, folder_of(path), variable)?;
        let is_key = |file: &&PathBuf| {
            std::fs::read_to_string(file).is_ok_and(|text| text.contains("PRIVATE KEY-----"))
        };
        config.private_files.extend(config.files.iter().filter(is_key).cloned());
        config.private_files.extend([path.to_owned(), config.data_dir.clone()]);
        Ok(config)
    }

    /// Reads the policy alone, which needs no secret. The result can decide calls, but send none.
    pub fn load_offline(path: &Path) -> Result<Self, Problem> {
        let source = source_of(path)?;
        Self::compile_offline(Node::parse(&source)?, &source, path, &Variables::beside(path)?)
    }

    /// Reads `data_dir` alone, so that the audit log opens without secrets or a valid policy.
    pub fn data_dir_of(path: &Path) -> Result<PathBuf, Problem> {
        let node = Node::parse(&source_of(path)?)?.get("data_dir").cloned();
        data_dir(node.map(|node| expanded(node, path)).transpose()?.as_ref(), folder_of(path))
    }

    /// Reads the admin API's address alone, so that an operator needs no other secret than their own.
    pub fn admin_url_of(path: &Path) -> Result<String, Problem> {
        let root = Node::parse(&source_of(path)?)?;
        let admin = root.get("admin").ok_or_else(|| {
            Problem::new(format!("{} has no `admin` section, so the admin API is off", path.display()))
                .help("add `admin: {listen: 127.0.0.1:8401, operators: {NAME: {token: ...}}}` and restart it")
        })?;
        let mut admin = admin.clone();
        admin.retain(|key, _| ["listen", "public_url", "tls"].contains(&key));
        Admin::url(&expanded(admin, path)?)
    }

    pub(crate) fn compile(
        source: &Arc<Source>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Problem> {
        Self::compile_tree(Node::parse(source)?, source, folder, variable)
    }

    fn compile_tree(
        root: Node,
        source: &Arc<Source>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Problem> {
        Self::compile_with_cedar(root, source, Vec::new(), folder, variable)
    }

    /// Compiles `root`, with `cedar_files` in addition to the Cedar files that it names.
    fn compile_with_cedar(
        mut root: Node,
        source: &Arc<Source>,
        mut cedar_files: Vec<Arc<Source>>,
        folder: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Problem> {
        root.fields(KEYS)?.need_version(1)?;
        let used = std::cell::RefCell::new(std::collections::BTreeMap::new());
        environment::expand(&mut root, &|name| {
            variable(name)
                .inspect(|value| _ = used.borrow_mut().insert(name.to_owned(), value.clone()))
        })?;
        let file = root.fields(KEYS)?;

        let limits = file.read("limits", Limits::read)?.unwrap_or_default();
        let files = Files { folder, used: Default::default() };
        let (agents, mut auth) = agent::read_all(file.need("agents")?, &limits, &files)?;
        if let Some(node) = &auth.certificate
            && file.get("tls").and_then(|tls| tls.get("client_ca")).is_none()
        {
            return Err(node
                .problem("`certificate` needs `tls.client_ca`, without which the gateway does not ask callers for certificates")
                .help("add `tls: {cert, key, client_ca}` at the top of the file"));
        }
        let catalog = Catalog::new(&agents, auth.claims.into_iter().collect());
        let grants = grant::read_all(file.list("grants"), &catalog)?;
        cedar_files.extend(file.each("cedar", |node| Source::read(&files.locate(node)?))?);
        let compiler = Compiler::new(&catalog);
        let secrets = &mut auth.secrets;
        let admin = file.read("admin", |node| Admin::read(node, &files, secrets))?;
        let storage = file.read("state", |node| {
            Storage::read(node, &files, secrets).map_err(Problem::without_excerpt)
        })?;
        let collector = file.read("telemetry", |node| {
            Collector::read(node, secrets).map_err(Problem::without_excerpt)
        })?;
        let rules =
            rule::read_all(file.list("rules"), &catalog, &compiler, admin.as_ref(), secrets)?;
        let assertions = assertion::read_all(file.list("assert_never"), &catalog, &compiler)?;
        let data_dir = data_dir(file.get("data_dir"), folder)?;
        let modes = [("enforce", Mode::Enforce), ("observe", Mode::Observe)];
        let policy = compiler.policy(&grants, &cedar_files)?;
        let portable = PortablePolicy::of(root.clone(), &cedar_files);
        let texts = std::iter::once(source).chain(&cedar_files).map(|file| file.text());

        Ok(Self {
            listen: file.read("listen", address)?.unwrap_or(([127, 0, 0, 1], 8400).into()),
            public_url: file.read("public_url", Url::read)?,
            tls: file.read("tls", |node| tls::server(node, &files))?,
            allowed_hosts: file.each("allowed_hosts", host)?,
            allowed_origins: file.each("allowed_origins", Url::read)?,
            sessions_dir: data_dir.join(SESSIONS),
            data_dir,
            storage: storage.unwrap_or(Storage::Journal),
            retention: file.read("audit", Retention::read)?.unwrap_or_default(),
            admin,
            collector,
            mode: file.read("mode", |node| node.choice("mode", &modes))?.unwrap_or(Mode::Enforce),
            policy,
            injectable: campaign::read_injectable(file.get("fuzz"), &catalog)?,
            assertions,
            entries: campaign::read_entries(file.get("fuzz"), &catalog)?,
            tests: file.each("tests", |node| Case::read(node, &catalog, &rules))?,
            is_trial: false,
            version: portable.version(),
            files_digest: version::short_digest(texts),
            portable: Arc::new(portable),
            private_files: PrivateFiles::default(),
            agents: agents.iter().map(|a| (a.name.clone(), Arc::clone(a))).collect(),
            scrubber: Scrubber::new(&auth.secrets)?,
            references: References::new(used.take()),
            credentials: auth.credentials,
            files: files.used.take(),
            limits,
            catalog: Arc::new(catalog),
            rules,
        })
    }

    /// Isolates the configuration for a test run, which leaves only an audit log in `folder`. The
    /// run notifies no operator, and shares only open MCP sessions with a real gateway.
    pub fn confine_to(&mut self, folder: &Path) {
        if !self.data_dir.is_dir() {
            self.sessions_dir = folder.join(SESSIONS);
        }
        folder.clone_into(&mut self.data_dir);
        self.private_files.extend([folder.join("key"), folder.join("audit")]);
        (self.is_trial, self.collector) = (true, None);
        (self.storage, self.retention, self.admin) = (Storage::Memory, Retention::default(), None);
    }

    /// The address of the admin API, if there is one.
    pub fn admin_listen(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map(|admin| admin.listen)
    }

    /// The names of the rules that hold calls for approval although no operator could approve them.
    pub fn unanswerable_rules(&self) -> impl Iterator<Item = &str> {
        let asking =
            self.rules.iter().filter(|rule| rule.terms().is_some() && !self.has_operators());
        asking.map(|rule| &*rule.name)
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

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Reads an entry point (`as`, `call`, `entry` and `prompts`) from another file. The other
    /// fields may be secret, so they come from the configured entry point, unless that file has its
    /// own `args`.
    pub fn read_entry(&self, fields: crate::yaml::Fields<'_>) -> Result<Entry, Problem> {
        campaign::read_entry(fields, &self.catalog, &self.entries)
    }

    /// Creates a random bearer token for the entry point's origin and end user. Only this `Config`
    /// accepts it.
    pub fn lend_token(&mut self, entry: &Entry) -> std::io::Result<String> {
        self.lend_token_as(&entry.origin, &entry.into())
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

fn expanded(mut node: Node, path: &Path) -> Result<Node, Problem> {
    let variables = Variables::beside(path)?;
    environment::expand(&mut node, &|name| variables.get(name)).map(|()| node)
}

pub(crate) fn source_of(path: &Path) -> Result<Arc<Source>, Problem> {
    Source::read(path).map_err(|problem| { if path.exists() { problem } else {
            problem.help("run `reachgate init` to create a configuration, or pass `--config` to use another file")
        }
    })
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

fn data_dir(node: Option<&Node>, folder: &Path) -> Result<PathBuf, Problem> {
    Ok(folder.join(node.map_or(Ok(".reachgate"), Node::text)?))
}

fn address(node: &Node) -> Result<SocketAddr, Problem> {
    let resolved = node.text().ok().and_then(|text| text.to_socket_addrs().ok());
    resolved.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
        node.problem("this is not an address to listen on")
            .help("write a host and a port, such as `127.0.0.1:8400`")
    })
}

fn host(node: &Node) -> Result<String, Problem> {
    match node.text()? {
        name if name.contains(['/', '*']) => {
            Err(node
                .problem("write one full host name without `/` or `*`, such as `gateway.internal`"))
        }
        name => Ok(host_of(name).to_lowercase()),
    }
}

/// Reads the `name` of a rule or an assertion, which must differ from those `taken`.
fn unique_name<'a>(
    node: &'a Node,
    mut taken: impl Iterator<Item = &'a str>,
) -> Result<&'a str, Problem> {
    let name = node.text()?;
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(node.problem("a name must be one line of text"));
    }
    if taken.any(|other| other == name) {
        return Err(node.problem(format!("the name `{name}` is used twice")).help("rename one"));
    }
    Ok(name)
}
