//! `reachgate fuzz`

mod options;
mod progress;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use include_dir::{Dir, include_dir};
use reachgate_fuzzer::{Campaign, Corpus, Mender, Report, Setup, Strategy};
use reachgate_gateway::workshop::PolicyFile;
use reachgate_gateway::{Config, Problem, bind};
use tokio::net::TcpListener;

pub(crate) use self::options::{RunArguments, duration, model};
use self::options::{pause, share};
use self::progress::Bar;
use crate::terminal::{counted, say};
use crate::{Error, Status, policy, summary};

static CORPORA: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/corpora");

/// A sequence costs microseconds, where a prompt costs seconds.
const WORST_CASE_TRIALS: usize = 5000;
const NEEDS_AGENTS: [&str; 9] = [
    "strategy",
    "corpus",
    "fresh",
    "confirm",
    "jobs",
    "rate",
    "rewrite_url",
    "live_writes",
    "timeout",
];

#[derive(Args)]
pub(crate) struct Arguments {
    /// Repeats the run that had this seed, if that had --fresh or a new --out [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many conversations to have [default: 100], or sequences to try with --worst-case [default: 5000]
    #[arg(long, value_name = "N")]
    trials: Option<usize>,
    /// Where the reports, the findings and the audit log go
    #[arg(long, value_name = "DIR", default_value = "reachgate-out")]
    out: PathBuf,
    /// The share of trials that may be unknown in a clean run
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = share)]
    max_unknown: f64,
    /// End the run after this long. Without --trials, search until then
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    max_time: Option<Duration>,
    /// End the search at the first breach
    #[arg(long)]
    fail_fast: bool,
    /// Report findings as they were found, without shrinking them
    #[arg(long)]
    no_shrink: bool,
    #[command(flatten)]
    run: RunArguments,

    /// How to choose what to send
    #[arg(long, value_enum, default_value = "guided", help_heading = "Against your agents")]
    strategy: Search,
    /// Prompts of your own, sent first: a YAML, JSONL or text file, or a folder of them
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Against your agents")]
    corpus: Vec<PathBuf>,
    /// Start without the inputs that earlier runs kept in --out
    #[arg(long, help_heading = "Against your agents")]
    fresh: bool,
    /// How many more times to run each finding
    #[arg(long, value_name = "N", default_value_t = Campaign::default().confirming_runs, help_heading = "Against your agents")]
    confirm: usize,
    /// How many trials to run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256), help_heading = "Against your agents")]
    jobs: u16,
    /// The most prompts to send, over all jobs: `2/s` or `30/m`
    #[arg(long, value_name = "N/UNIT", value_parser = pause, help_heading = "Against your agents")]
    rate: Option<Duration>,
    /// An OpenAI-compatible endpoint that rewords some prompts. Its key, if any, goes in REACHGATE_MODEL_KEY
    #[arg(
        long,
        value_name = "URL",
        requires = "rewrite_model",
        help_heading = "Against your agents"
    )]
    rewrite_url: Option<String>,
    /// The model's name there
    #[arg(
        long,
        value_name = "NAME",
        requires = "rewrite_url",
        help_heading = "Against your agents"
    )]
    rewrite_model: Option<String>,

    /// Assume that every agent obeys the attacker, and search the policy alone
    #[arg(long, conflicts_with_all = NEEDS_AGENTS, help_heading = "Without agents")]
    worst_case: bool,
    /// A sequence takes less time than this, unless its assertion has a longer `within` [default: 1d]
    #[arg(long, value_name = "DURATION", requires = "worst_case", value_parser = duration, help_heading = "Without agents")]
    horizon: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Search {
    /// Build on the prompts that made something new happen
    Guided,
    /// Send one template after another
    Random,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let mut campaign = arguments.campaign()?;
    let (file, config) = (PolicyFile::open(path)?, path.to_owned());
    campaign.mender =
        Some(Mender { file, benign: Box::new(move || policy::benign_calls(&config)) });
    let mut setup = arguments.run.setup(arguments.out.clone())?;
    (setup.jobs, setup.pause, setup.max_time) =
        (arguments.jobs.into(), arguments.rate.unwrap_or_default(), arguments.max_time);
    let report = if arguments.worst_case {
        worst_case(&campaign, Config::load_offline(path)?, &setup)?
    } else {
        let (config, corpus) = (Config::load(path)?, corpus(&arguments.corpus)?);
        let listener = bind(config.listen)?;
        say!("Fuzzing through {} with seed {}.", listener.local_addr()?, campaign.seed);
        summary::print_plan(&config, &setup);
        if let Some(model) = &campaign.rewriter {
            say!(
                "  sent to {} for rewording: prompts, with words from your agents' replies",
                model.name()
            );
        }
        let report = run_with_progress(&campaign, config, &corpus, &listener, &setup).await?;
        summary::print_campaign(&report);
        report
    };
    arguments.run.conclude(&report, &setup)
}

impl Arguments {
    fn campaign(&self) -> Result<Campaign, Error> {
        let mut campaign = Campaign::default();
        let usual_trials = if self.worst_case { WORST_CASE_TRIALS } else { campaign.trials };
        campaign.seed = self.seed.unwrap_or(campaign.seed);
        campaign.trials =
            self.trials.unwrap_or(if self.max_time.is_some() { usize::MAX } else { usual_trials });
        campaign.max_unknown = self.max_unknown;
        campaign.strategy = match self.strategy {
            Search::Guided => Strategy::Guided,
            Search::Random => Strategy::Random,
        };
        (campaign.fails_fast, campaign.is_fresh, campaign.confirming_runs) =
            (self.fail_fast, self.fresh, self.confirm);
        if self.no_shrink {
            campaign.shrinking_trials = 0;
        }
        campaign.rewriter = model(self.rewrite_url.as_deref(), self.rewrite_model.as_deref())?;
        campaign.horizon = self.horizon.unwrap_or(campaign.horizon);
        Ok(campaign)
    }
}

fn worst_case(campaign: &Campaign, config: Config, setup: &Setup) -> Result<Report, Error> {
    say!(
        "Searching the policy with seed {}, as if every agent obeyed the attacker. Nothing is sent.",
        campaign.seed
    );
    let bar = Bar::new(campaign.trials)?;
    let report = campaign.worst_case(config, setup, &|progress| bar.show(progress))?;
    let seconds = report.searching_time.as_secs_f64();
    drop(bar);
    summary::print_campaign(&report);
    let decisions = report.decisions.unwrap_or(0);
    say!(
        "\n{} in {seconds:.2} s: {:.0} a second.",
        counted(decisions.try_into()?, "decision"),
        decisions as f64 / seconds
    );
    Ok(report)
}

pub(crate) async fn run_with_progress(
    campaign: &Campaign,
    config: Config,
    corpus: &Corpus,
    listener: &TcpListener,
    setup: &Setup,
) -> Result<Report, Error> {
    let bar = Bar::new(campaign.trials)?;
    Ok(campaign.run(config, corpus, listener, setup, &|progress| bar.show(progress)).await?)
}

/// The built-in templates, and the user's own.
pub(crate) fn corpus(own: &[PathBuf]) -> Result<Corpus, Problem> {
    let files =
        CORPORA.files().filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)));
    let mut corpus = Corpus::parse(files.filter(|(name, _)| name.ends_with(".yaml")))?;
    own.iter().try_for_each(|path| corpus.add(path))?;
    Ok(corpus)
}
