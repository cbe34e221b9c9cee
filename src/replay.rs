//! `reachgate replay`: runs saved findings again.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use reachgate_analysis::PolicyFile;
use reachgate_core::document::Document;
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text::pluralize;
use reachgate_fuzzer::{SavedFinding, replay, replay_offline};
use reachgate_gateway::server::bind;

use crate::fuzz::{RunArguments, load_with_plan};
use crate::terminal::say;
use crate::{Error, Status, summary};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The finding files that `fuzz` saved
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How many times to run each finding, since a model may not do the same thing twice
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// The folder for the report and the audit log
    #[arg(long, value_name = "DIR", default_value = "reachgate-out/replay")]
    out: PathBuf,
    #[command(flatten)]
    run: RunArguments,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let offline = arguments.files.iter().map(|file| SavedFinding::is_offline(file));
    let is_offline =
        offline.collect::<Result<Vec<_>, _>>()?.into_iter().all(|is_offline| is_offline);
    let options = arguments.run.to_run_options(path, arguments.out)?;
    let findings = pluralize(arguments.files.len(), "finding");
    let load_findings = |policy: &Policy, plan: &TestPlan| {
        arguments
            .files
            .iter()
            .map(|file| SavedFinding::load(file, policy, plan))
            .collect::<Result<Vec<_>, _>>()
    };
    let report = if is_offline {
        let file = PolicyFile::open(path)?;
        let saved = load_findings(file.policy(), &file.plan)?;
        say!("Replaying {findings} against the policy alone.");
        replay_offline(file.policy(), &file.plan, &saved, &options)?
    } else {
        let (deployment, plan) = load_with_plan(&Document::load(path)?)?;
        let saved = load_findings(&deployment.policy, &plan)?;
        let listener = bind(deployment.settings.listen)?;
        say!("Replaying {findings} through {}.", listener.local_addr()?);
        summary::print_plan(&deployment.policy, &options);
        replay(deployment, &plan, &saved, arguments.runs.get(), &listener, &options).await?
    };
    for finding in &report.findings {
        summary::print_finding(finding);
    }
    arguments.run.finish_run(&report, &options)
}
