//! The part of reachgate.yaml that belongs to one deployment: addresses, credentials and storage.

mod admin;
mod auth;
mod canary;
mod check;
mod deployment;
mod headers;
mod program;
mod scorer;
mod storage;
mod telemetry;
#[cfg(test)]
mod tests;
mod token_exchange;
mod upstream;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use reachgate_audit::Retention;
use reachgate_core::call::{Caller, EndUser, User, UserToken};
use reachgate_core::decide::Environment;
use reachgate_core::document::{Document, Files};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::keys::random_bytes;
use reachgate_core::policy::Policy;
use reachgate_core::redact::Scrubber;
use reachgate_core::text::hex;
use reachgate_core::url::{Url, strip_port};
use reachgate_core::yaml::{Diagnostic, Node};

pub use self::admin::admin_url;
pub(crate) use self::admin::{Admin, Webhook};
use self::auth::Auth;
pub(crate) use self::canary::{Canary, SAMPLED_TASKS};
pub use self::check::{SettingsCheck, check_settings};
pub use self::deployment::Deployment;
pub(crate) use self::program::Program;
pub(crate) use self::scorer::Scorer;
pub(crate) use self::storage::{Redis, Storage};
pub use self::storage::{read_redis_prefix, read_redis_servers};
pub(crate) use self::telemetry::Collector;
pub(crate) use self::token_exchange::TokenExchange;
pub(crate) use self::upstream::{UpstreamSettings, UpstreamTransport, route_of};
use crate::identity::Credentials;
use crate::sandbox::ProtectedFiles;
use crate::tls::{ServerTls, read_server};

/// The token that a test run exchanges, since it has no end user who could give one.
const USER_TOKEN_VARIABLE: &str = "REACHGATE_USER_TOKEN";
const SESSIONS_DIR: &str = "sessions";

/// Everything that a gateway needs beside its policy.
pub struct Settings {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    /// The file that the settings were read from.
    pub(crate) config: PathBuf,
    pub(crate) sessions_dir: PathBuf,
    pub(crate) public_url: Option<Url>,
    pub(crate) tls: Option<ServerTls>,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) allowed_origins: Vec<Url>,
    pub(crate) storage: Storage,
    pub(crate) retention: Retention,
    pub(crate) admin: Option<Admin>,
    pub(crate) collector: Option<Collector>,
    pub(crate) credentials: Credentials,
    /// How to reach each agent that can be called.
    pub(crate) upstreams: FastMap<Name, Arc<UpstreamSettings>>,
    pub(crate) hosted_timeouts: FastMap<Name, Duration>,
    /// The scorer of each `risk` rule.
    pub(crate) scorers: FastMap<Name, Scorer>,
    /// What decisions need to know about these settings.
    pub(crate) environment: Arc<Environment>,
    /// The files that an MCP server started by the gateway may not use.
    pub(crate) protected_files: ProtectedFiles,
    /// The certificates, keys and variables that were read from other files.
    files: Vec<PathBuf>,
}

impl Settings {
    /// Reads the settings from `root`, which is the file with its variables expanded.
    fn read(root: &Node, document: &Document, policy: &Policy) -> Result<Self, Diagnostic> {
        let file = root.unchecked_fields();
        let files = Files::new(document.folder());
        let agents = file.require("agents")?;
        let Auth { mut credentials, mut secrets, certificate, .. } =
            Auth::read(agents, policy, &files)?;
        if let Some(node) = certificate
            && file.get("tls").and_then(|tls| tls.get("client_ca")).is_none()
        {
            let message = "`certificate` needs `tls.client_ca`, without which the gateway does not ask callers for certificates";
            return Err(node
                .diagnostic(message)
                .help("add `tls: {cert, key, client_ca}` at the top of the file"));
        }
        let upstreams = upstream::read_all(agents, policy, &files, &mut secrets)?;
        credentials.keeps_user_tokens = upstreams.values().any(|it| it.token_exchange.is_some());
        let admin = file.read("admin", |node| Admin::read(node, &files, &mut secrets))?;
        if let Some(admin) = &admin {
            admin.check_approvers(file.list("rules"))?;
        }
        let storage = file.read("state", |node| Storage::read(node, &files, &mut secrets));
        let storage = storage.map_err(Diagnostic::without_excerpt)?.unwrap_or(Storage::Journal);
        let collector = file.read("telemetry", |node| Collector::read(node, &mut secrets));
        let collector = collector.map_err(Diagnostic::without_excerpt)?;
        let scorers = scorer::read_all(file.list("rules"), &mut secrets)?;
        let tls = file.read("tls", |node| read_server(node, &files))?;
        let data_dir = document.data_dir()?;

        let environment = Environment {
            scrubber: Scrubber::new(&secrets)?,
            addresses: upstreams
                .iter()
                .map(|(agent, it)| (agent.clone(), it.describe_address()))
                .collect(),
            // With Redis, another replica may have operators.
            has_operators: matches!(storage, Storage::Redis(_))
                || admin.as_ref().is_some_and(|admin| admin.operators().next().is_some()),
            is_test_run: false,
        };
        let mut files = files.used.take();
        let mut protected_files = ProtectedFiles::default();
        for file in &files {
            protected_files.add(file, !holds_a_private_key(file));
        }
        let others = [&document.path, &data_dir].into_iter().chain(&document.variables.file);
        for path in others.chain(&policy.cedar_files) {
            protected_files.add(path, false);
        }
        files.extend(document.variables.file.clone());

        Ok(Self {
            listen: read_listen(file.get("listen"))?,
            public_url: file.read("public_url", Url::read)?,
            allowed_hosts: file.read_each("allowed_hosts", read_host)?,
            allowed_origins: file.read_each("allowed_origins", Url::read)?,
            retention: file.read("audit", Retention::read)?.unwrap_or_default(),
            hosted_timeouts: upstream::read_hosted_timeouts(agents)?,
            sessions_dir: data_dir.join(SESSIONS_DIR),
            config: document.path.clone(),
            environment: Arc::new(environment),
            data_dir,
            tls,
            storage,
            admin,
            collector,
            credentials,
            upstreams,
            scorers,
            protected_files,
            files,
        })
    }

    /// Prepares the settings for a test run, which leaves only an audit log in `folder`. The run
    /// notifies no operator, and shares only open MCP sessions with a real gateway.
    pub fn isolate_in(&mut self, folder: &Path) {
        if !self.data_dir.is_dir() {
            self.sessions_dir = folder.join(SESSIONS_DIR);
        }
        folder.clone_into(&mut self.data_dir);
        for name in ["key", "audit"] {
            self.protected_files.add(&folder.join(name), false);
        }
        (self.storage, self.retention) = (Storage::Memory, Retention::default());
        (self.admin, self.collector) = (None, None);
        let environment = Arc::make_mut(&mut self.environment);
        (environment.is_test_run, environment.has_operators) = (true, false);
    }

    /// Creates a random bearer token for `agent` and `user`. Only these settings accept it.
    pub fn issue_token(&mut self, agent: &str, user: &EndUser) -> io::Result<String> {
        let token = hex(&random_bytes::<24>()?);
        let own =
            std::env::var(USER_TOKEN_VARIABLE).ok().map(|token| UserToken(token.trim().into()));
        self.credentials
            .add_token(&token, Caller::new(agent.into(), User { token: own, ..user.into() }));
        Ok(token)
    }

    /// Whether the gateway runs the agent itself.
    pub(crate) fn is_program(&self, agent: &str) -> bool {
        self.upstreams
            .get(agent)
            .is_some_and(|it| matches!(it.transport, UpstreamTransport::Program(_)))
    }

    /// The address of the admin API, if there is one.
    pub fn admin_listen(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map(|admin| admin.listen)
    }

    /// `https` or `http`.
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// Every canary, sorted by agent name.
    pub(crate) fn canaries(&self) -> Vec<&Canary> {
        let mut canaries: Vec<_> = self.upstreams.values().flat_map(|it| &it.canary).collect();
        canaries.sort_by_key(|canary| canary.agent());
        canaries
    }
}

/// The gateway's `public_url`, if it has one, followed by the URL on which it listens. This needs
/// no secret.
pub fn gateway_urls(document: &Document) -> Result<Vec<String>, Diagnostic> {
    let listen = read_listen(document.value(&["listen"])?.as_ref())?;
    let public = document.value(&["public_url"])?.map(|node| Url::read(&node)).transpose()?;
    let local = local_url(listen, document.root.get("tls").is_some());
    Ok(public.map(|url| url.to_base_url()).into_iter().chain([local]).collect())
}

/// The URL at which a program on this machine reaches a listener.
pub fn local_url(mut address: SocketAddr, has_tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    format!("{}://{address}", if has_tls { "https" } else { "http" })
}

fn holds_a_private_key(file: &Path) -> bool {
    std::fs::read_to_string(file).is_ok_and(|text| text.contains("PRIVATE KEY-----"))
}

fn read_listen(node: Option<&Node>) -> Result<SocketAddr, Diagnostic> {
    node.map_or(Ok(([127, 0, 0, 1], 8400).into()), read_address)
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
