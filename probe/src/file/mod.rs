//! Parses and validates probe files.

pub(crate) mod chain;
pub(crate) mod context;
pub(crate) mod expect;
mod input;
pub(crate) mod request;
pub(crate) mod tool_calls;
pub(crate) mod webhook;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use reachgate_analysis::PolicyFile;
use reachgate_client::tls::{default_client, read_client};
use reachgate_core::catalog::Effect;
use reachgate_core::document::Files;
use reachgate_core::policy::Policy;
use reachgate_core::text::suggest_name;
use reachgate_core::yaml::{Diagnostic, Fields, Node, Source};
use regex::Regex;

use self::chain::{CallExpectations, DelegationProbe};
use self::context::ContextProbe;
use self::request::{Request, Scope};
use self::tool_calls::ToolAssert;
use self::webhook::Webhook;
use crate::config_file::ConfigFile;
use crate::http_client::Timeouts;

/// The keys that both a file and a probe may set. A probe's value overrides its file's.
const SETTINGS: &[&str] =
    &["owner", "timeout", "timeouts", "warn", "tls", "redact", "tool_call_assert", "final_event"];
/// Each type of probe, with the keys that only it takes.
const TYPES: &[(&str, &[&str])] = &[
    ("endpoint", &[]),
    ("tool", &[]),
    ("data", &[]),
    ("permission", &["must_call", "must_not_call"]),
    ("delegation", &["must_call", "must_not_call", "verify", "claims", "runs"]),
    ("context", &["window", "keep", "blocks", "facts"]),
];

/// The settings of a probe run that do not come from the probe files.
#[derive(Default)]
pub struct Options {
    pub seed: u64,
    pub dangerous_live_writes: bool,
    pub region: Option<String>,
    /// The gateway's address, which overrides the configuration's.
    pub gateway: Option<String>,
    /// The admin API's address, which overrides the configuration's.
    pub admin: Option<String>,
    /// An operator's token. With it, the audit records are read through the admin API.
    pub operator_token: Option<String>,
}

/// The state that all probes of a run share.
pub(crate) struct Environment {
    pub(crate) config_file: ConfigFile,
    pub(crate) options: Options,
    /// The gateway's policy, which is read when the first probe needs it.
    policy: OnceCell<PolicyFile>,
    pub(crate) secrets: Vec<String>,
}

/// One probe, as read from its file.
pub(crate) struct Probe {
    pub(crate) name: String,
    pub(crate) type_name: &'static str,
    pub(crate) owner: Option<String>,
    pub(crate) needs: Vec<String>,
    pub(crate) is_write: bool,
    pub(crate) kind: ProbeKind,
    pub(crate) settings: Settings,
    pub(crate) notify: Option<Webhook>,
    node: Node,
}

/// What a probe does. The types `endpoint`, `tool` and `data` all check one reply.
pub(crate) enum ProbeKind {
    Reply(Request),
    Permission(Request, CallExpectations),
    Delegation(Box<DelegationProbe>),
    Context(ContextProbe),
}

/// The settings that a probe inherits from its file and may override.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) timeouts: Timeouts,
    pub(crate) warn_first_byte: Duration,
    pub(crate) warn_total: Duration,
    pub(crate) tls: Arc<rustls::ClientConfig>,
    pub(crate) redact: Vec<String>,
    pub(crate) tool_assert: Option<ToolAssert>,
    pub(crate) final_event: Option<Regex>,
}

impl Environment {
    pub(crate) fn new(config_file: ConfigFile, options: Options) -> Self {
        let secrets = options.operator_token.iter().cloned().collect();
        Self { config_file, options, policy: OnceCell::new(), secrets }
    }

    /// Returns the gateway's configuration, loading it on first use. If there is none, the error
    /// points at the node `needed_by`.
    pub(crate) fn require_policy(&self, needed_by: &Node) -> Result<&Policy, Diagnostic> {
        if let Some(policy) = self.policy.get() {
            return Ok(policy.policy());
        }
        let path = self.config_file.exists.then_some(&self.config_file.document.path).ok_or_else(
            || {
                needed_by
                    .diagnostic("this needs the gateway's configuration, and there is none")
                    .help("run it beside reachgate.yaml, or name that with -c")
            },
        )?;
        let policy = PolicyFile::open(path)?;
        Ok(self.policy.get_or_init(|| policy).policy())
    }

    pub(crate) fn policy(&self) -> Option<&PolicyFile> {
        self.policy.get()
    }
}

/// Reads the probes of all the files, and orders them so that each follows those that it `needs`.
pub(crate) fn read_all(files: &[PathBuf], env: &mut Environment) -> Result<Vec<Probe>, Diagnostic> {
    let mut probes: Vec<Probe> = Vec::new();
    for path in files {
        for probe in read_file(path, env)? {
            if probes.iter().any(|earlier| earlier.name == probe.name) {
                return Err(probe
                    .node
                    .diagnostic(format!("the name `{}` is used twice", probe.name))
                    .help("rename one"));
            }
            probes.push(probe);
        }
    }
    for probe in &probes {
        let names = || probes.iter().map(|known| &known.name);
        if let Some(unknown) = probe.needs.iter().find(|name| names().all(|known| known != *name)) {
            return Err(probe
                .node
                .get("needs")
                .unwrap_or(&probe.node)
                .diagnostic(format!("there is no probe `{unknown}`"))
                .help(suggest_name(unknown, names())));
        }
    }
    let mut ordered: Vec<Probe> = Vec::new();
    while let Some(first) = probes.first() {
        let is_ready = |probe: &Probe| {
            probe.needs.iter().all(|name| ordered.iter().any(|earlier| earlier.name == *name))
        };
        let next = probes.iter().position(is_ready).ok_or_else(|| {
            first.node.diagnostic(format!(
                "`{}` can never run: its `needs` lead to a circular dependency",
                first.name
            ))
        })?;
        ordered.push(probes.remove(next));
    }
    Ok(ordered)
}

fn read_file(path: &Path, env: &mut Environment) -> Result<Vec<Probe>, Diagnostic> {
    let (mut root, folder) =
        (Node::parse(&Source::read(path)?)?, path.parent().unwrap_or(Path::new("")));
    let keys = [
        &["version", "base_url", "gateway", "agent", "token", "headers", "notify", "probes"],
        SETTINGS,
    ]
    .concat();
    root.fields(&keys)?.require_version(1)?;
    for value in env.config_file.document.variables.expand(&mut root)?.into_values() {
        // Do not hide a URL, because messages would be useless without it. Its query may hold a
        // key, though.
        if value.starts_with("http://") || value.starts_with("https://") {
            let query = value.split_once('?').map_or("", |(_, query)| query);
            let values = query.split('&').map(|pair| pair.split_once('=').map_or(pair, |(_, v)| v));
            env.secrets.extend(values.chain([query]).map(str::to_owned));
        } else {
            env.secrets.push(value);
        }
    }
    let file = root.fields(&keys)?;
    let defaults = Settings {
        timeouts: Timeouts::default(),
        warn_first_byte: Duration::from_millis(800),
        warn_total: Duration::from_secs(10),
        tls: Arc::new(default_client().map_err(|error| Diagnostic::new(error.to_string()))?),
        redact: Vec::new(),
        tool_assert: None,
        final_event: None,
    };
    let (settings, notify) =
        (defaults.with_overrides(file, folder)?, file.read("notify", Webhook::read)?);
    if file.require("probes")?.items().is_empty() {
        return Err(file.require("probes")?.diagnostic("there are no probes"));
    }
    let secrets = Default::default();
    let probes = file.read_each("probes", |node| {
        let scope = Scope {
            env,
            file,
            folder,
            name: node.get("name").map_or(Ok(String::new()), Node::scalar_text)?,
            secrets: &secrets,
        };
        Ok(Probe { notify: notify.clone(), ..read_probe(node, &scope, &settings)? })
    });
    env.secrets.extend(secrets.take().into_iter().chain(notify.map(|webhook| webhook.url)));
    probes
}

fn read_probe(node: &Node, scope: &Scope<'_>, settings: &Settings) -> Result<Probe, Diagnostic> {
    let implied = TYPES
        .iter()
        .find(|(name, _)| *name == if node.get("target").is_some() { "tool" } else { "endpoint" });
    let choices: Vec<_> = TYPES.iter().map(|kind| (kind.0, kind)).collect();
    let &(type_name, own_keys) = node
        .get("type")
        .map(|name| name.choice("type of probe", &choices))
        .transpose()?
        .or(implied)
        .ok_or_else(|| node.diagnostic("`type` is missing"))?;
    let misplaced_key = TYPES.iter().find_map(|(owner, keys)| {
        keys.iter()
            .find(|key| !own_keys.contains(key) && node.get(key).is_some())
            .map(|key| (owner, key))
    });
    if let Some((owner, key)) = misplaced_key {
        return Err(node
            .get(key)
            .unwrap_or(node)
            .diagnostic(format!("`{key}` does not go with the type `{type_name}`"))
            .help(format!("add `type: {owner}`")));
    }
    let fields = node.fields(
        &[&["name", "type", "needs", "effect"], SETTINGS, request::KEYS, own_keys].concat(),
    )?;
    if fields.require("name")?.scalar_text()?.trim().is_empty() {
        return Err(fields.require("name")?.diagnostic("a name may not be empty"));
    }
    let kind = match type_name {
        "permission" => ProbeKind::Permission(
            Request::read(node, scope)?.require_target(node)?,
            CallExpectations::read(fields, scope)?,
        ),
        "delegation" => {
            ProbeKind::Delegation(Box::new(DelegationProbe::read(node, fields, scope)?))
        }
        "context" => ProbeKind::Context(ContextProbe::read(node, fields, scope)?),
        _ => ProbeKind::Reply(Request::read(node, scope)?),
    };
    let writes = |is_declared_read| match &kind {
        ProbeKind::Reply(request) => request.is_write(is_declared_read),
        ProbeKind::Permission(request, calls) => {
            request.is_write(is_declared_read) || calls.requires_write()
        }
        ProbeKind::Delegation(delegation) => delegation.is_write(is_declared_read),
        ProbeKind::Context(window) => {
            window.requests().any(|request| request.is_write(is_declared_read))
        }
    };
    let effect = fields.read("effect", |node| {
        node.choice("effect", &[("read", Effect::Read), ("write", Effect::Write)])
    })?;
    Ok(Probe {
        name: scope.name.clone(),
        type_name,
        owner: fields
            .get("owner")
            .or(scope.file.get("owner"))
            .map(Node::scalar_text)
            .transpose()?,
        needs: fields.read_each("needs", Node::scalar_text)?,
        is_write: effect == Some(Effect::Write) || writes(effect == Some(Effect::Read)),
        settings: settings.with_overrides(fields, scope.folder)?,
        kind,
        notify: None,
        node: node.clone(),
    })
}

impl Settings {
    /// Returns these settings with the overrides in `fields` applied.
    fn with_overrides(&self, fields: Fields<'_>, folder: &Path) -> Result<Self, Diagnostic> {
        let mut settings = self.clone();
        let Timeouts { dns, tcp, tls, first_byte, total } = &mut settings.timeouts;
        let phases = vec![("dns", dns), ("tcp", tcp), ("tls", tls), ("first_byte", first_byte)];
        for (key, durations) in [
            ("timeouts", phases),
            (
                "warn",
                vec![
                    ("first_byte", &mut settings.warn_first_byte),
                    ("total", &mut settings.warn_total),
                ],
            ),
        ] {
            let names: Vec<&str> = durations.iter().map(|(name, _)| *name).collect();
            let Some(given) = fields.read(key, |node| node.fields(&names))? else { continue };
            for (name, duration) in durations {
                *duration = given.read(name, Node::duration)?.unwrap_or(*duration);
            }
        }
        *total = fields.read("timeout", Node::duration)?.unwrap_or(*total);
        settings.tls = fields
            .read("tls", |node| read_client(node, &Files::new(folder)))?
            .unwrap_or(settings.tls);
        settings.redact.extend(fields.texts("redact")?);
        settings.tool_assert = fields
            .read("tool_call_assert", |node| ToolAssert::read(node, folder))?
            .or(settings.tool_assert);
        settings.final_event = fields.read("final_event", read_regex)?.or(settings.final_event);
        Ok(settings)
    }
}

/// Reads a regular expression, and rejects one that matches the empty text.
pub(crate) fn read_regex(node: &Node) -> Result<Regex, Diagnostic> {
    let pattern = Regex::new(&node.scalar_text()?).ok().filter(|pattern| !pattern.is_match(""));
    pattern.ok_or_else(|| {
        node.diagnostic("this is not a valid regular expression, or it matches an empty text")
            .help("put a backslash before `[`, `(` and the like")
    })
}
