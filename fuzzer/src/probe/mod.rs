//! Probes: checks that agents, tools and endpoints still work. Each takes the same path as real
//! traffic.

mod alert;
mod chain;
mod context;
mod drift;
mod expect;
mod fetch;
mod file;
mod hiding;
mod hops;
mod input;
mod path;
mod reading;
mod request;
mod snapshot;
mod stream;
mod tool_calls;
mod wire;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use reachgate_gateway::lab::Site;
use reachgate_gateway::probes::{self, Delegated, Health, History, Probed, Timings};
use reachgate_gateway::{Problem, text};
use serde_json::{Value, json};

pub use self::alert::Alerts;
use self::file::{Kind, Probe, Stage};
use self::hops::Hops;
use crate::campaign::fresh_seed;

/// The settings of a probe run that do not come from the probe files.
#[non_exhaustive]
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
    stage: Stage,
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
struct Attempt<'a> {
    stage: &'a Stage,
    probe: &'a Probe,
    session: &'a str,
    /// The prefix of the names of the tasks that this run starts.
    label: String,
    tasks: usize,
    timings: Option<Timings>,
    warnings: Vec<String>,
    details: Vec<String>,
    delegation: Option<Delegated>,
    /// The last request and its reply, kept for a snapshot.
    last: snapshot::Exchanged,
    hops: Option<Hops>,
}

impl Suite {
    /// Reads and validates the probe files.
    pub fn load(files: &[PathBuf], site: Site, options: Options) -> Result<Self, Problem> {
        let mut stage = Stage::new(site, options);
        let probes = file::read_all(files, &mut stage)?;
        Ok(Self { probes, stage })
    }

    pub fn site(&self) -> &Site {
        &self.stage.site
    }

    /// Runs every probe, and calls `on_result` with each result as it comes. Returns the run's
    /// session id and all the results.
    pub async fn run(&self, history: &History, tell: &dyn Fn(&Probed)) -> (String, Vec<Probed>) {
        let (session, mut results) =
            (format!("reach-{:08x}{:08x}", fresh_seed(), fresh_seed()), Vec::<Probed>::new());
        for (number, probe) in self.probes.iter().enumerate() {
            let unmet = results.iter().find(|earlier| {
                probe.needs.contains(&earlier.name) && earlier.status != Health::Passed
            });
            let mut result = Probed {
                name: probe.name.clone(),
                kind: probe.type_name.to_owned(),
                owner: probe.owner.clone(),
                region: self.stage.options.region.clone(),
                time: probes::now(),
                status: Health::Skipped,
                ..Probed::default()
            };
            match unmet {
                Some(unmet) if unmet.status == Health::Failed => {
                    result.message = format!("it needs `{}`, which failed", unmet.name)
                }
                Some(unmet) => {
                    result.message = format!("it needs `{}`, which was skipped", unmet.name)
                }
                None if probe.is_write && !self.stage.options.dangerous_live_writes => {
                    "it writes, and --live-writes was not given".clone_into(&mut result.message)
                }
                None => {
                    Attempt::new(&self.stage, probe, &session, number)
                        .conclude(&mut result, history)
                        .await
                }
            }
            if let Err(error) = history.keep(&result) {
                result.warnings.push(format!(
                    "its history cannot be kept in {}: {error}",
                    history.folder().display()
                ));
            }
            tell(&result);
            results.push(result);
        }
        (session, results)
    }

    /// Writes the results to `file` as JUnit XML.
    pub fn write_junit(results: &[Probed], file: &Path) -> io::Result<()> {
        crate::report::write(
            file,
            &crate::report::render(
                "junit.xml",
                include_str!("junit.xml"),
                json!({"probes": results}),
            )?,
        )
    }
}

impl<'a> Attempt<'a> {
    fn new(stage: &'a Stage, probe: &'a Probe, session: &'a str, number: usize) -> Self {
        let (label, last) = (format!("{session}-{}", number + 1), Default::default());
        Self {
            stage,
            probe,
            session,
            label,
            tasks: 0,
            timings: None,
            warnings: Vec::new(),
            details: Vec::new(),
            delegation: None,
            last,
            hops: None,
        }
    }

    /// Runs the probe and fills in `result`.
    async fn conclude(mut self, result: &mut Probed, history: &History) {
        let (probe, started) = (self.probe, Instant::now());
        let verdict = match &probe.kind {
            Kind::Reply(request) => {
                self.fetch_and_check(request).await.map(|fetched| fetched.summary())
            }
            Kind::Permission(request, calls) => self.permission(request, calls).await,
            Kind::Delegation(golden) => self.delegation(golden).await,
            Kind::Context(window) => self.context(window).await,
        };
        let total = started.elapsed();
        result.timings =
            Timings { total: Some(wire::milliseconds(total)), ..self.timings.unwrap_or_default() };
        let each_run = total / self.delegation.map_or(1, |delegation| delegation.runs as u32);
        let first_byte = result
            .timings
            .first_byte
            .map(|milliseconds| Duration::from_secs_f64(milliseconds / 1000.0));
        for (took, limit, what) in [
            (first_byte, probe.settings.warn_first_byte, "to the first byte"),
            (Some(each_run), probe.settings.warn_total, "in all"),
        ] {
            if let Some(took) = took
                && took > limit
                && verdict.is_ok()
            {
                self.warnings.push(format!(
                    "slow: {} {what}, past {}",
                    wire::told(took),
                    text::duration(limit)
                ));
            }
        }
        (result.status, result.phase, result.message) = match verdict {
            Ok(message) => (Health::Passed, None, message),
            Err(Failure { phase, message }) => (Health::Failed, Some(phase.to_owned()), message),
        };
        (result.task, result.delegation) = (self.last.task.clone(), self.delegation);
        if result.status == Health::Failed
            && self.details.is_empty()
            && self.last.was_through_gateway
        {
            self.details = self.hops().await.map(Hops::lines).unwrap_or_default();
        }
        (result.warnings, result.details) =
            (std::mem::take(&mut self.warnings), std::mem::take(&mut self.details));
        snapshot::finish(&self, result, history);
    }

    /// Starts a new task and returns its name.
    fn next_task(&mut self) -> String {
        self.tasks += 1;
        self.hops = None;
        if self.tasks == 1 { self.label.clone() } else { format!("{}.{}", self.label, self.tasks) }
    }

    /// Replaces `{{session}}` with the run's session id.
    fn filled(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => text.replace("{{session}}", self.session).into(),
            Value::Array(items) => items.iter().map(|item| self.filled(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, member)| (key.clone(), self.filled(member))).collect()
            }
            other => other.clone(),
        }
    }
}

/// Returns the start of a peer's text, on one line.
fn excerpt(text: &str) -> String {
    text::shortened(&text.split_whitespace().take(200).collect::<Vec<_>>().join(" "), 200)
        .into_owned()
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
