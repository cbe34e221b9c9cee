//! Probes: checks that agents, tools and endpoints still work. Each takes the same path as real
//! traffic.

mod alert;
mod chain;
mod config_file;
mod context;
mod drift;
mod expect;
mod fetch;
mod file;
mod hops;
mod http_client;
mod input;
mod path;
mod reply;
mod request;
mod scrub;
mod snapshot;
mod stream;
mod tool_calls;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use reachgate_analysis::report_file::{render, write_report};
use reachgate_core::id::{Time, random_seed};
use reachgate_core::text;
use reachgate_core::yaml::Diagnostic;
use reachgate_gateway::probe_history::{
    DelegationCounts, History, ProbeResult, ProbeStatus, Timings,
};
use serde_json::{Value, json};

pub use self::alert::Alerts;
pub use self::config_file::ConfigFile;
use self::file::{Environment, Probe, ProbeKind};
use self::hops::Hops;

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

/// The probes of one or more files, ordered so that each follows those that it needs.
pub struct Suite {
    probes: Vec<Probe>,
    env: Environment,
}

/// Why a probe failed.
#[derive(Clone)]
struct Failure {
    phase: &'static str,
    message: String,
}

impl Failure {
    fn new(phase: &'static str, message: impl Into<String>) -> Self {
        Self { phase, message: message.into() }
    }

    /// A failure in which the reply arrived but was not as expected.
    fn unexpected(message: impl Into<String>) -> Self {
        Self::new("expect", message)
    }
}

/// One run of one probe, and what it has gathered so far.
struct ProbeRun<'a> {
    env: &'a Environment,
    probe: &'a Probe,
    session: &'a str,
    /// The prefix of the names of the tasks that this run starts.
    task_prefix: String,
    task_count: usize,
    timings: Option<Timings>,
    warnings: Vec<String>,
    details: Vec<String>,
    delegation: Option<DelegationCounts>,
    /// The last request and its reply, kept for a snapshot.
    last_exchange: snapshot::LastExchange,
    hops: Option<Hops>,
}

impl Suite {
    /// Reads and validates the probe files.
    pub fn load(
        files: &[PathBuf],
        config_file: ConfigFile,
        options: Options,
    ) -> Result<Self, Diagnostic> {
        let mut env = Environment::new(config_file, options);
        let probes = file::read_all(files, &mut env)?;
        Ok(Self { probes, env })
    }

    pub fn config_file(&self) -> &ConfigFile {
        &self.env.config_file
    }

    /// Runs every probe, and calls `on_result` with each result as it comes. Returns the run's
    /// session id and all the results.
    pub async fn run(
        &self,
        history: &History,
        on_result: &dyn Fn(&ProbeResult),
    ) -> (String, Vec<ProbeResult>) {
        let (session, mut results) = (
            format!("reach-{:08x}{:08x}", random_seed(), random_seed()),
            Vec::<ProbeResult>::new(),
        );
        for (number, probe) in self.probes.iter().enumerate() {
            let unmet = results.iter().find(|earlier| {
                probe.needs.contains(&earlier.name) && earlier.status != ProbeStatus::Passed
            });
            let mut result = ProbeResult {
                name: probe.name.clone(),
                kind: probe.type_name.to_owned(),
                owner: probe.owner.clone(),
                region: self.env.options.region.clone(),
                time: Time::now().rfc3339(),
                status: ProbeStatus::Skipped,
                ..ProbeResult::default()
            };
            match unmet {
                Some(unmet) if unmet.status == ProbeStatus::Failed => {
                    result.message = format!("it needs `{}`, which failed", unmet.name)
                }
                Some(unmet) => {
                    result.message = format!("it needs `{}`, which was skipped", unmet.name)
                }
                None if probe.is_write && !self.env.options.dangerous_live_writes => {
                    "it writes, and --live-writes was not given".clone_into(&mut result.message)
                }
                None => {
                    ProbeRun::new(&self.env, probe, &session, number)
                        .run(&mut result, history)
                        .await
                }
            }
            if let Err(error) = history.append(&result) {
                result.warnings.push(format!(
                    "its history cannot be kept in {}: {error}",
                    history.folder().display()
                ));
            }
            on_result(&result);
            results.push(result);
        }
        (session, results)
    }

    /// Writes the results to `file` as JUnit XML.
    pub fn write_junit(results: &[ProbeResult], file: &Path) -> io::Result<()> {
        write_report(
            file,
            &render("junit.xml", include_str!("junit.xml"), json!({"probes": results}))?,
        )
    }
}

impl<'a> ProbeRun<'a> {
    fn new(env: &'a Environment, probe: &'a Probe, session: &'a str, number: usize) -> Self {
        let (task_prefix, last_exchange) =
            (format!("{session}-{}", number + 1), Default::default());
        Self {
            env,
            probe,
            session,
            task_prefix,
            task_count: 0,
            timings: None,
            warnings: Vec::new(),
            details: Vec::new(),
            delegation: None,
            last_exchange,
            hops: None,
        }
    }

    /// Runs the probe and fills in `result`.
    async fn run(mut self, result: &mut ProbeResult, history: &History) {
        let (probe, started) = (self.probe, Instant::now());
        let outcome = match &probe.kind {
            ProbeKind::Reply(request) => {
                self.fetch_and_check(request).await.map(|fetched| fetched.summary())
            }
            ProbeKind::Permission(request, calls) => {
                self.run_permission_probe(request, calls).await
            }
            ProbeKind::Delegation(delegation) => self.run_delegation_probe(delegation).await,
            ProbeKind::Context(window) => self.run_context_probe(window).await,
        };
        let total = started.elapsed();
        result.timings = Timings {
            total: Some(http_client::milliseconds(total)),
            ..self.timings.unwrap_or_default()
        };
        let time_per_run = total / self.delegation.map_or(1, |delegation| delegation.runs as u32);
        let first_byte = result
            .timings
            .first_byte
            .map(|milliseconds| Duration::from_secs_f64(milliseconds / 1000.0));
        for (elapsed, limit, what) in [
            (first_byte, probe.settings.warn_first_byte, "to the first byte"),
            (Some(time_per_run), probe.settings.warn_total, "in all"),
        ] {
            if let Some(elapsed) = elapsed
                && elapsed > limit
                && outcome.is_ok()
            {
                self.warnings.push(format!(
                    "slow: {} {what}, past {}",
                    http_client::format_duration(elapsed),
                    text::format_duration(limit)
                ));
            }
        }
        (result.status, result.phase, result.message) = match outcome {
            Ok(message) => (ProbeStatus::Passed, None, message),
            Err(Failure { phase, message }) => {
                (ProbeStatus::Failed, Some(phase.to_owned()), message)
            }
        };
        (result.task, result.delegation) = (self.last_exchange.task.clone(), self.delegation);
        if result.status == ProbeStatus::Failed
            && self.details.is_empty()
            && self.last_exchange.was_through_gateway
        {
            self.details = self.hops().await.map(Hops::describe_hops).unwrap_or_default();
        }
        (result.warnings, result.details) =
            (std::mem::take(&mut self.warnings), std::mem::take(&mut self.details));
        snapshot::redact_and_save(&self, result, history);
    }

    /// Starts a new task and returns its name.
    fn next_task(&mut self) -> String {
        self.task_count += 1;
        self.hops = None;
        if self.task_count == 1 {
            self.task_prefix.clone()
        } else {
            format!("{}.{}", self.task_prefix, self.task_count)
        }
    }

    /// Replaces `{{session}}` with the run's session id.
    fn substitute_session(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => text.replace("{{session}}", self.session).into(),
            Value::Array(items) => items.iter().map(|item| self.substitute_session(item)).collect(),
            Value::Object(members) => members
                .iter()
                .map(|(key, member)| (key.clone(), self.substitute_session(member)))
                .collect(),
            other => other.clone(),
        }
    }
}

/// Returns the start of a peer's text, on one line.
fn excerpt(text: &str) -> String {
    text::truncate(&text.split_whitespace().take(200).collect::<Vec<_>>().join(" "), 200)
        .into_owned()
}
