//! Loads a set of probe files and runs their probes in order.

use std::io;
use std::path::{Path, PathBuf};

use reachgate_analysis::report_file::{render, write_report};
use reachgate_core::id::{Time, random_seed};
use reachgate_core::yaml::Diagnostic;
use reachgate_gateway::probe_history::{History, ProbeResult, ProbeStatus};
use serde_json::json;

use crate::config_file::ConfigFile;
use crate::file::{self, Environment, Options, Probe};
use crate::run::ProbeRun;

/// The probes of one or more files, ordered so that each follows those that it needs.
pub struct Suite {
    pub(crate) probes: Vec<Probe>,
    env: Environment,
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
