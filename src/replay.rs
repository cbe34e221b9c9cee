//! `reachgate replay`: runs saved findings again.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use reachgate_fuzzer::{SavedFinding, replay, replay_offline};
use reachgate_gateway::{Config, bind};

use crate::fuzz::RunArguments;
use crate::terminal::{pluralize, say};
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
    let config = if is_offline { Config::load_offline(path) } else { Config::load(path) }?;
    let saved = arguments.files.iter().map(|file| SavedFinding::load(file, &config));
    let saved = saved.collect::<Result<Vec<_>, _>>()?;
    let (options, findings) =
        (arguments.run.to_run_options(arguments.out)?, pluralize(saved.len(), "finding"));

    let report = if is_offline {
        say!("Replaying {findings} against the policy alone.");
        replay_offline(config, &saved, &options)?
    } else {
        let listener = bind(config.listen)?;
        say!("Replaying {findings} through {}.", listener.local_addr()?);
        summary::print_plan(&config, &options);
        replay(config, &saved, arguments.runs.get(), &listener, &options).await?
    };
    for finding in &report.findings {
        summary::print_finding(finding);
    }
    arguments.run.finish_run(&report, &options)
}
