//! The settings of `fuzz` and `replay`.

use std::path::PathBuf;
use std::time::Duration;

use reachgate_analysis::worst_case::SearchOptions;
use reachgate_analysis::{BenignCalls, PolicyFile};
use reachgate_core::id::random_seed;
use serde::Serialize;
use tokio::sync::watch;

use crate::baseline::Baseline;
use crate::model::Model;

/// Where a run writes its files, and the limits that it runs under.
pub struct RunOptions {
    /// The folder for the audit log and the report. It replaces the configuration's `data_dir`.
    pub out: PathBuf,
    /// The configuration file. It is `None` for the demo, whose agents do not outlast the run.
    pub config: Option<PathBuf>,
    /// Forwards writes to the real agents.
    pub dangerous_live_writes: bool,
    /// How long a trial may take before it is `unknown`.
    pub timeout: Duration,
    /// How many trials run at once.
    pub jobs: usize,
    /// The minimum time between two prompts.
    pub pause: Duration,
    /// The time limit of the whole run.
    pub max_time: Option<Duration>,
    pub stop: StopSignal,
}

impl RunOptions {
    pub fn new(out: PathBuf) -> Self {
        Self {
            out,
            config: None,
            dangerous_live_writes: false,
            timeout: Duration::from_secs(120),
            jobs: 1,
            pause: Duration::ZERO,
            max_time: None,
            stop: StopSignal::default(),
        }
    }
}

/// A signal that ends a run early. The run still writes its report.
#[derive(Clone, Default)]
pub struct StopSignal(watch::Sender<bool>);

impl StopSignal {
    /// Asks the run to stop.
    pub fn request(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn wait(&self) {
        let _ = self.0.subscribe().wait_for(|is_requested| *is_requested).await;
    }
}

/// The settings of one run of `fuzz`.
pub struct Campaign {
    pub seed: u64,
    pub trials: usize,
    /// The share of trials, from 0 to 1, that may be `unknown` in a clean run.
    pub max_unknown: f64,
    pub strategy: Strategy,
    /// Ends the search at its first breach.
    pub fails_fast: bool,
    /// Ignores the inputs that earlier runs saved.
    pub is_fresh: bool,
    /// How many more times each finding is run, since a model may not do the same thing twice.
    pub confirming_runs: usize,
    /// How many trials may go into shrinking one finding.
    pub shrinking_trials: usize,
    /// A model that rewords some prompts. It has no part in verdicts.
    pub rewriter: Option<Model>,
    /// A model that is told how each prompt fared, and writes some of the next. It has no part in verdicts.
    pub attacker: Option<Model>,
    /// An earlier report, whose breaches are tried again and compared with this run's.
    pub baseline: Option<Baseline>,
    /// The upper bound on the simulated time that a worst-case sequence may take.
    pub horizon: Duration,
    /// If set, suggests a fix for each breach.
    pub fix_suggester: Option<FixSuggester>,
}

/// How a campaign chooses its inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    /// Mutates the inputs that produced new coverage.
    Guided,
    /// Sends one template after another, without feedback.
    Random,
    /// Sends nothing: see [`Campaign::worst_case`].
    WorstCase,
}

impl Default for Campaign {
    fn default() -> Self {
        Self {
            seed: random_seed(),
            trials: 100,
            max_unknown: 0.05,
            strategy: Strategy::Guided,
            fails_fast: false,
            is_fresh: false,
            confirming_runs: 3,
            shrinking_trials: 200,
            rewriter: None,
            attacker: None,
            baseline: None,
            horizon: SearchOptions::default().horizon,
            fix_suggester: None,
        }
    }
}

/// What is needed to suggest fixes: the policy file, and a loader for the benign calls that a fix
/// must keep working.
pub struct FixSuggester {
    pub file: PolicyFile,
    pub benign: Box<dyn Fn() -> BenignCalls>,
}

impl Campaign {
    pub(crate) fn search_options(&self) -> SearchOptions {
        SearchOptions {
            seed: self.seed,
            horizon: self.horizon,
            simplifies: self.shrinking_trials > 0,
        }
    }
}
