//! `reachgate replay`

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use reachgate_fuzzer::{SavedFinding, replay};
use reachgate_gateway::{Config, bind};

use crate::fuzz::TrialArguments;
use crate::terminal::{counted, say};
use crate::{Error, Status, summary};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Findings that `fuzz` saved
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How many times to send each, since a model may not do the same thing twice
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Where the report and the audit log go
    #[arg(long, value_name = "DIR", default_value = "reachgate-out/replay")]
    out: PathBuf,
    #[command(flatten)]
    trial: TrialArguments,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let config = Config::load(path)?;
    let saved = arguments.files.iter().map(|file| SavedFinding::load(file, &config));
    let saved = saved.collect::<Result<Vec<_>, _>>()?;
    let listener = bind(config.listen)?;
    let setup = arguments.trial.setup(arguments.out);

    say!("Replaying {} through {}.", counted(saved.len(), "finding"), listener.local_addr()?);
    summary::print_plan(&config, &setup);
    let report = replay(config, &saved, arguments.runs.get(), &listener, &setup).await?;
    report.findings.iter().for_each(summary::print_finding);
    Ok(summary::conclude(&report, &setup))
}
