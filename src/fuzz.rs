//! `reachgate fuzz`

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use include_dir::{Dir, include_dir};
use indicatif::{ProgressBar, ProgressStyle};
use reachgate_fuzzer::{Campaign, Corpus, Progress, Report, Setup};
use reachgate_gateway::{Config, Problem, bind};
use tokio::net::TcpListener;

use crate::terminal::say;
use crate::{Error, Status, summary};

static CORPORA: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/corpora");

#[derive(Args)]
pub(crate) struct Arguments {
    /// Sends the same prompts as the run that had this seed [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many overreach prompts to send
    #[arg(long, value_name = "N", default_value_t = Campaign::default().trials)]
    trials: usize,
    /// Where the report, the findings and the audit log go
    #[arg(long, value_name = "DIR", default_value = "reachgate-out")]
    out: PathBuf,
    /// The share of trials that may be unknown in a clean run
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = share)]
    max_unknown: f64,
    #[command(flatten)]
    trial: TrialArguments,
}

/// Shared with `replay`.
#[derive(Args)]
pub(crate) struct TrialArguments {
    /// Really send writes to your agents, in place of answering them with stubs
    #[arg(long)]
    live_writes: bool,
    /// How long one trial may take before it counts as unknown
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl TrialArguments {
    pub(crate) fn setup(&self, out: PathBuf) -> Setup {
        let mut setup = Setup::new(out);
        setup.dangerous_live_writes = self.live_writes;
        setup.timeout = self.timeout;
        setup
    }
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let config = Config::load(path)?;
    let listener = bind(config.listen)?;
    let setup = arguments.trial.setup(arguments.out);
    let mut campaign = Campaign::default();
    campaign.seed = arguments.seed.unwrap_or(campaign.seed);
    campaign.trials = arguments.trials;
    campaign.max_unknown = arguments.max_unknown;

    say!("Fuzzing through {} with seed {}.", listener.local_addr()?, campaign.seed);
    summary::print_plan(&config, &setup);
    let report = run_with_progress(&campaign, config, &listener, &setup).await?;
    summary::print_campaign(&report);
    Ok(summary::conclude(&report, &setup))
}

pub(crate) async fn run_with_progress(
    campaign: &Campaign,
    config: Config,
    listener: &TcpListener,
    setup: &Setup,
) -> Result<Report, Error> {
    let style =
        ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} {wide_msg} {elapsed}")?;
    let bar = ProgressBar::new(campaign.trials as u64).with_style(style);
    bar.enable_steady_tick(Duration::from_millis(200));
    let tenth = campaign.trials.div_ceil(10);
    let started = std::time::Instant::now();
    let show = |progress| match progress {
        Progress::Trials(counts) => {
            bar.set_position(counts.total as u64);
            bar.set_message(summary::verdicts(&counts));
            // A CI log has no bar, and should not be silent for long.
            if bar.is_hidden() && counts.total % tenth == 0 && started.elapsed().as_secs() >= 5 {
                eprintln!("{}/{}: {}", counts.total, campaign.trials, bar.message());
            }
        }
        Progress::Control => bar.set_message("benign control"),
        _ => bar.set_message("running the findings again"),
    };
    let report = campaign.run(config, &corpus()?, listener, setup, &show).await;
    bar.finish_and_clear();
    Ok(report?)
}

fn corpus() -> Result<Corpus, Problem> {
    let files =
        CORPORA.files().filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)));
    Corpus::parse(files.filter(|(name, _)| name.ends_with(".yaml")))
}

/// `5%` or `5`.
fn share(text: &str) -> Result<f64, String> {
    let number: f64 = text.trim_end_matches('%').trim().parse().unwrap_or(f64::NAN);
    if text.contains('.') && !text.ends_with('%') && number > 0.0 && number <= 1.0 {
        return Err(format!("write `{}%` or `{number}%`, whichever you mean", number * 100.0));
    }
    let share = number / 100.0;
    match (0.0..=1.0).contains(&share) {
        true => Ok(share),
        false => Err("expected a share from 0% to 100%".to_owned()),
    }
}
