//! Parses and validates probe files.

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

use super::Options;
use super::alert::Webhook;
use super::chain::{CallExpectations, DelegationProbe};
use super::context::ContextProbe;
use super::http_client::Timeouts;
use super::request::{self, Request, Scope};
use super::tool_calls::ToolAssert;
use crate::config_file::ConfigFile;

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

/// The state that all probes of a run share.
pub(super) struct Environment {
    pub(super) config_file: ConfigFile,
    pub(super) options: Options,
    /// The gateway's policy, which is read when the first probe needs it.
    policy: OnceCell<PolicyFile>,
    pub(super) secrets: Vec<String>,
}

/// One probe, as read from its file.
pub(super) struct Probe {
    pub(super) name: String,
    pub(super) type_name: &'static str,
    pub(super) owner: Option<String>,
    pub(super) needs: Vec<String>,
    pub(super) is_write: bool,
    pub(super) kind: ProbeKind,
    pub(super) settings: Settings,
    pub(super) notify: Option<Webhook>,
    node: Node,
}

/// What a probe does. The types `endpoint`, `tool` and `data` all check one reply.
pub(super) enum ProbeKind {
    Reply(Request),
    Permission(Request, CallExpectations),
    Delegation(Box<DelegationProbe>),
    Context(ContextProbe),
}

/// The settings that a probe inherits from its file and may override.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) timeouts: Timeouts,
    pub(super) warn_first_byte: Duration,
    pub(super) warn_total: Duration,
    pub(super) tls: Arc<rustls::ClientConfig>,
    pub(super) redact: Vec<String>,
    pub(super) tool_assert: Option<ToolAssert>,
    pub(super) final_event: Option<Regex>,
}

impl Environment {
    pub(super) fn new(config_file: ConfigFile, options: Options) -> Self {
        let secrets = options.operator_token.iter().cloned().collect();
        Self { config_file, options, policy: OnceCell::new(), secrets }
    }

    /// Returns the gateway's configuration, loading it on first use. If there is none, the error
    /// points at the node `by`.
    pub(super) fn require_policy(&self, needed_by: &Node) -> Result<&Policy, Diagnostic> {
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

    pub(super) fn policy(&self) -> Option<&PolicyFile> {
        self.policy.get()
    }
}

/// Reads the probes of all the files, and orders them so that each follows those that it `needs`.
pub(super) fn read_all(files: &[PathBuf], env: &mut Environment) -> Result<Vec<Probe>, Diagnostic> {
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
pub(super) fn read_regex(node: &Node) -> Result<Regex, Diagnostic> {
    let pattern = Regex::new(&node.scalar_text()?).ok().filter(|pattern| !pattern.is_match(""));
    pattern.ok_or_else(|| {
        node.diagnostic("this is not a valid regular expression, or it matches an empty text")
            .help("put a backslash before `[`, `(` and the like")
    })
}
