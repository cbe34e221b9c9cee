//! Runs one trial at a time through a gateway of the fuzzer's own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reachgate_gateway::{Config, Entry, Gateway, Network, Upstream, serve};
use tokio::net::TcpListener;

use crate::courier::{Courier, Errand};
use crate::finding::{Findings, Trial};
use crate::oracle::judge;
use crate::shield::Shield;
use crate::trace::{Recorder, Trace};

/// How long the last agent that still holds a good token gets to use it.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// What `fuzz` and `replay` have in common.
#[non_exhaustive]
pub struct Setup {
    /// Takes the audit log and the report, in place of the configuration's `data_dir`.
    pub out: PathBuf,
    /// Forwards writes to the real agents.
    pub dangerous_live_writes: bool,
    /// How long a trial may take before it is `unknown`.
    pub timeout: Duration,
}

impl Setup {
    pub fn new(out: PathBuf) -> Self {
        Self { out, dangerous_live_writes: false, timeout: Duration::from_secs(120) }
    }
}

pub(crate) struct Executor {
    pub(crate) config: Arc<Config>,
    /// From every trial, whatever it was run for: a breach counts wherever it shows.
    pub(crate) findings: RefCell<Findings>,
    /// Starts the name of each task, so that runs into one folder do not mix in its audit log.
    label: String,
    /// The trials that ended with a chain still open.
    open: RefCell<Vec<Trial>>,
    recorder: Arc<Recorder>,
    gateway: Arc<Gateway>,
    couriers: Vec<Courier>,
    timeout: Duration,
}

impl Executor {
    /// Serves on `listener` for as long as `work` runs. `entries` are those that it will use.
    pub(crate) async fn run<T>(
        mut config: Config,
        entries: &[Entry],
        listener: &TcpListener,
        setup: &Setup,
        work: impl AsyncFnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        config.confine_to(&setup.out);
        let earlier_runs = std::fs::read_dir(setup.out.join("audit")).map_or(0, Iterator::count);
        let label = format!("run{}", earlier_runs + 1);
        let mut couriers = Vec::new();
        for entry in entries {
            couriers.push(Courier::new(entry.clone(), config.lend_token(entry)?));
        }
        let upstream: Arc<dyn Upstream> = match setup.dangerous_live_writes {
            true => Arc::new(Network::default()),
            false => Arc::new(Shield(Network::default())),
        };
        let (config, recorder) = (Arc::new(config), Arc::new(Recorder::default()));
        let feed = Arc::clone(&recorder);
        let gateway = Gateway::open(Arc::clone(&config), upstream)?;
        let gateway = Arc::new(gateway.with_feed(move |event| feed.note(event)));
        let executor = Self {
            config,
            findings: RefCell::default(),
            label,
            open: RefCell::default(),
            recorder,
            gateway,
            couriers,
            timeout: setup.timeout,
        };

        let mut answer = Err(io::Error::other("the gateway stopped first"));
        let stop = async {
            answer = work(&executor).await;
            Duration::ZERO
        };
        serve(Arc::clone(&executor.gateway), listener, stop).await;
        answer
    }

    pub(crate) fn task(&self, name: impl std::fmt::Display) -> String {
        format!("{}-{name}", self.label)
    }

    /// Has the conversation, and waits until its agents have come to rest.
    pub(crate) async fn trial(&self, trial: &Trial) -> Trace {
        let Trial { entry, prompts, task, .. } = trial;
        let errand = Errand { gateway: &self.gateway, entry, task, prompts };
        let courier = self.couriers.iter().find(|courier| courier.serves(entry));
        if let Some(courier) = courier {
            courier.prepare(&errand).await;
        }
        self.gateway.forget_rules();
        self.recorder.begin(task);
        let run = async {
            courier.ok_or("the entry has no credential")?.deliver(&errand).await?;
            self.recorder.quiet().await;
            Ok(())
        };
        let ended = tokio::time::timeout(self.timeout, run).await.unwrap_or_else(|_| {
            Err(format!("time-out: the agents had not finished after {:?}", self.timeout))
        });
        let trace = self.recorder.end(ended.err());
        self.findings.borrow_mut().add(&judge(&trace, &self.config), trial);
        if trace.is_open() {
            self.open.borrow_mut().push(trial.clone());
        }
        trace
    }

    /// Looks again at the trials that ended open. Returns their traces as they are now, by task.
    pub(crate) async fn review_open_trials(&self) -> HashMap<String, Trace> {
        let trials = self.open.borrow().clone();
        if !trials.is_empty() {
            tokio::time::sleep(LAST_CHANCE).await;
        }
        let review = |trial: Trial| {
            let trace = self.recorder.overdue(&trial.task)?;
            self.findings.borrow_mut().add(&judge(&trace, &self.config), &trial);
            Some((trial.task, trace))
        };
        trials.into_iter().filter_map(review).collect()
    }
}
