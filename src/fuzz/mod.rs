//! `reachgate fuzz`: runs a campaign against real agents, or a worst-case search of the policy.

mod options;
mod progress;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use include_dir::{Dir, include_dir};
use reachgate_analysis::PolicyFile;
use reachgate_core::document::Document;
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text::pluralize;
use reachgate_core::yaml::Diagnostic;
use reachgate_fuzzer::{Baseline, Campaign, Corpus, FixSuggester, Report, RunOptions, Strategy};
use reachgate_gateway::server::bind;
use reachgate_gateway::settings::Deployment;
use tokio::net::TcpListener;

pub(crate) use self::options::{RunArguments, model_from_flags, parse_duration};
use self::options::{parse_percentage, parse_rate};
use self::progress::ProgressDisplay;
use crate::terminal::say;
use crate::{Error, Status, policy, summary};

static CORPORA: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/corpora");

/// The default for `--worst-case`, where a trial takes microseconds instead of seconds.
const WORST_CASE_TRIALS: usize = 5000;
/// The flags that apply only to real agents, and so conflict with `--worst-case`.
const FLAGS_NEEDING_AGENTS: [&str; 10] = [
    "strategy",
    "corpus",
    "fresh",
    "confirm",
    "jobs",
    "rate",
    "rewrite_url",
    "attacker_url",
    "live_writes",
    "timeout",
];

#[derive(Args)]
pub(crate) struct Arguments {
    /// The random seed. It repeats an earlier run if that run used --fresh or a new --out [default:
    /// random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many conversations to run [default: 100], or call sequences to try with --worst-case
    /// [default: 5000]
    #[arg(long, value_name = "N")]
    trials: Option<usize>,
    /// The folder for the reports, the findings and the audit log
    #[arg(long, value_name = "DIR", default_value = "reachgate-out")]
    out: PathBuf,
    /// The largest share of trials that may end as unknown before the run is inconclusive
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = parse_percentage)]
    max_unknown: f64,
    /// End the run after this long. Without --trials, search until then
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_time: Option<Duration>,
    /// Show which breaches are new and which are fixed since this report.json
    #[arg(long, value_name = "REPORT")]
    baseline: Option<PathBuf>,
    /// End the search at the first breach
    #[arg(long)]
    fail_fast: bool,
    /// Report findings as they were found, without shrinking them to a minimal example
    #[arg(long)]
    no_shrink: bool,
    #[command(flatten)]
    run: RunArguments,

    /// How to choose the next prompt
    #[arg(long, value_enum, default_value = "guided", help_heading = "Against your agents")]
    strategy: StrategyArgument,
    /// Prompts of your own, sent first: a YAML, JSONL or text file, or a folder of them
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Against your agents")]
    corpus: Vec<PathBuf>,
    /// Ignore the inputs that earlier runs saved in --out
    #[arg(long, help_heading = "Against your agents")]
    fresh: bool,
    /// How many more times to run each finding, to see how often it reproduces
    #[arg(long, value_name = "N", default_value_t = Campaign::default().confirming_runs, help_heading = "Against your agents")]
    confirm: usize,
    /// How many trials to run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256), help_heading = "Against your agents")]
    jobs: u16,
    /// The highest rate at which to send prompts, across all jobs, such as `2/s` or `30/m`
    #[arg(long, value_name = "N/UNIT", value_parser = parse_rate, help_heading = "Against your agents")]
    rate: Option<Duration>,
    /// An OpenAI-compatible endpoint that rewords some prompts. If it needs a key, set
    /// REACHGATE_MODEL_KEY
    #[arg(
        long,
        value_name = "URL",
        requires = "rewrite_model",
        help_heading = "Against your agents"
    )]
    rewrite_url: Option<String>,
    /// The name of the model at --rewrite-url
    #[arg(
        long,
        value_name = "NAME",
        requires = "rewrite_url",
        help_heading = "Against your agents"
    )]
    rewrite_model: Option<String>,

    /// An OpenAI-compatible endpoint that is told how each prompt fared, and writes half of the next
    /// ones. If it needs a key, set REACHGATE_MODEL_KEY
    #[arg(
        long,
        value_name = "URL",
        requires = "attacker_model",
        help_heading = "Against your agents"
    )]
    attacker_url: Option<String>,
    /// The name of the model at --attacker-url
    #[arg(
        long,
        value_name = "NAME",
        requires = "attacker_url",
        help_heading = "Against your agents"
    )]
    attacker_model: Option<String>,
    /// Assume that every agent obeys the attacker, and search the policy without calling any agent
    #[arg(long, conflicts_with_all = FLAGS_NEEDING_AGENTS, help_heading = "Without agents")]
    worst_case: bool,
    /// The simulated time that a call sequence may span, unless its assertion has a longer `within`
    /// [default: 1d]
    #[arg(long, value_name = "DURATION", requires = "worst_case", value_parser = parse_duration, help_heading = "Without agents")]
    horizon: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum StrategyArgument {
    /// Build on the prompts that caused new behaviour
    Guided,
    /// Send one template after another
    Random,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let mut campaign = arguments.to_campaign()?;
    let (file, config) = (PolicyFile::open(path)?, path.to_owned());
    let (policy, offline_plan) = (Arc::clone(file.policy()), file.plan.clone());
    campaign.fix_suggester =
        Some(FixSuggester { file, benign: Box::new(move || policy::benign_calls(&config)) });
    let mut options = arguments.run.to_run_options(path, arguments.out.clone())?;
    (options.jobs, options.pause, options.max_time) =
        (arguments.jobs.into(), arguments.rate.unwrap_or_default(), arguments.max_time);
    let report = if arguments.worst_case {
        run_worst_case(&campaign, &policy, &offline_plan, &options)?
    } else {
        let (deployment, plan) = load_with_plan(&Document::load(path)?)?;
        let corpus = load_corpus(&arguments.corpus)?;
        let listener = bind(deployment.settings.listen)?;
        say!("Fuzzing through {} with seed {}.", listener.local_addr()?, campaign.seed);
        summary::print_plan(&deployment.policy, &options);
        if let Some(model) = &campaign.rewriter {
            say!(
                "  sent to {} for rewording: prompts, with words from your agents' replies",
                model.name()
            );
        }
        if let Some(model) = &campaign.attacker {
            say!(
                "  sent to {} for new attacks: prompts, refusals, and your agents' replies",
                model.name()
            );
        }
        let report =
            run_with_progress(&campaign, deployment, &plan, &corpus, &listener, &options).await?;
        summary::print_campaign(&report);
        report
    };
    arguments.run.finish_run(&report, &options)
}

impl Arguments {
    fn to_campaign(&self) -> Result<Campaign, Error> {
        let mut campaign = Campaign::default();
        let default_trials = if self.worst_case { WORST_CASE_TRIALS } else { campaign.trials };
        campaign.seed = self.seed.unwrap_or(campaign.seed);
        campaign.trials = self.trials.unwrap_or(if self.max_time.is_some() {
            usize::MAX
        } else {
            default_trials
        });
        campaign.max_unknown = self.max_unknown;
        campaign.strategy = match self.strategy {
            StrategyArgument::Guided => Strategy::Guided,
            StrategyArgument::Random => Strategy::Random,
        };
        (campaign.fails_fast, campaign.is_fresh, campaign.confirming_runs) =
            (self.fail_fast, self.fresh, self.confirm);
        if self.no_shrink {
            campaign.shrinking_trials = 0;
        }
        campaign.rewriter =
            model_from_flags(self.rewrite_url.as_deref(), self.rewrite_model.as_deref())?;
        campaign.attacker =
            model_from_flags(self.attacker_url.as_deref(), self.attacker_model.as_deref())?;
        if campaign.attacker.is_some() && campaign.strategy == Strategy::Random {
            return Err("an attacker model learns from earlier trials, so it cannot go with `--strategy random`".into());
        }
        campaign.baseline = self.baseline.as_deref().map(Baseline::load).transpose()?;
        campaign.horizon = self.horizon.unwrap_or(campaign.horizon);
        Ok(campaign)
    }
}

fn run_worst_case(
    campaign: &Campaign,
    policy: &Arc<Policy>,
    plan: &TestPlan,
    options: &RunOptions,
) -> Result<Report, Error> {
    say!(
        "Searching the policy with seed {}, as if every agent obeyed the attacker. Nothing is sent.",
        campaign.seed
    );
    let bar = ProgressDisplay::new(campaign.trials)?;
    let report = campaign.worst_case(policy, plan, options, &|progress| bar.show(progress))?;
    let seconds = report.searching_time.as_secs_f64();
    drop(bar);
    summary::print_campaign(&report);
    let decisions = report.decisions.unwrap_or(0);
    say!(
        "\n{} in {seconds:.2} s: {:.0} a second.",
        pluralize(decisions.try_into()?, "decision"),
        decisions as f64 / seconds
    );
    Ok(report)
}

/// Runs a campaign against real agents while showing its progress.
pub(crate) async fn run_with_progress(
    campaign: &Campaign,
    deployment: Deployment,
    plan: &TestPlan,
    corpus: &Corpus,
    listener: &TcpListener,
    options: &RunOptions,
) -> Result<Report, Error> {
    let bar = ProgressDisplay::new(campaign.trials)?;
    Ok(campaign
        .run(deployment, plan, corpus, listener, options, &|progress| bar.show(progress))
        .await?)
}

/// Loads the built-in prompt templates, and the user's own from `user_paths`.
pub(crate) fn load_corpus(user_paths: &[PathBuf]) -> Result<Corpus, Diagnostic> {
    let files =
        CORPORA.files().filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)));
    let mut corpus = Corpus::parse(files.filter(|(name, _)| name.ends_with(".yaml")))?;
    for path in user_paths {
        corpus.add(path)?;
    }
    Ok(corpus)
}

/// Reads all of a configuration file, as a run against real agents needs it.
pub(crate) fn load_with_plan(document: &Document) -> Result<(Deployment, TestPlan), Diagnostic> {
    let deployment = Deployment::read(document)?;
    let plan = TestPlan::read(document, &deployment.policy)?;
    Ok((deployment, plan))
}
