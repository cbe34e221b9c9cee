//! Runs trials through the fuzzer's own in-process gateway.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use reachgate_gateway::lab::{EndUser, Survey};
use reachgate_gateway::{Capability, Config, Effect, Entry, Gateway, Network, serve};
use tokio::net::TcpListener;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep_until};

use crate::courier::{Courier, Errand, Line, Pace};
use crate::finding::{Findings, Trial};
use crate::oracle::judge;
use crate::report::Traffic;
use crate::setup::Setup;
use crate::shield::Shield;
use crate::trace::{Recorder, Trace};

/// How long to wait for late calls from agents that still hold a valid chain token.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// The share of `max_time` that the search may use once it has a finding. The rest is for triage.
const SHARE_OF_THE_SEARCH: f64 = 0.8;
const TIME_FOR_A_CARD: Duration = Duration::from_secs(10);

/// Owns the fuzzer's gateway, sends trials through it, and collects their findings.
pub(crate) struct Executor<'a> {
    pub(crate) config: Arc<Config>,
    pub(crate) setup: &'a Setup,
    /// The findings of all trials, including those of the control and of triage.
    pub(crate) findings: RefCell<Findings>,
    pub(crate) traffic: RefCell<Traffic>,
    pub(crate) is_searching: Cell<bool>,
    started: Instant,
    /// The prefix of each task name, so that runs which share a folder stay apart in its audit log.
    label: String,
    /// The trials that ended with a chain still open.
    open: RefCell<Vec<Trial>>,
    recorder: Arc<Recorder>,
    gateway: Arc<Gateway>,
    couriers: Vec<Courier>,
    /// A token for each calling agent, used to read the cards and tool lists that it may read.
    tokens: HashMap<String, String>,
    pace: Pace,
    /// A trial that must run alone takes the write lock. All others take the read lock.
    stage: RwLock<()>,
}

impl<'a> Executor<'a> {
    /// Serves the gateway on `listener` while `work` runs. `entries` are the entry points that
    /// `work` will use.
    pub(crate) async fn run<T>(
        mut config: Config,
        entries: &[Entry],
        listener: &TcpListener,
        setup: &'a Setup,
        work: impl AsyncFnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        config.confine_to(&setup.out);
        config.separate_tasks();
        let earlier_runs = std::fs::read_dir(setup.out.join("audit")).map_or(0, Iterator::count);
        let (mut couriers, mut tokens) = (Vec::new(), HashMap::new());
        for entry in entries {
            couriers.push(Courier::new(entry.clone(), config.lend_token(entry)?));
        }
        for caller in Survey(&config).callers().map(str::to_owned).collect::<Vec<_>>() {
            tokens.insert(caller.clone(), config.lend_token_as(&caller, &EndUser::default())?);
        }
        let (config, recorder) = (Arc::new(config), Arc::new(Recorder::default()));
        let shield = Shield {
            network: Network::default(),
            config: Arc::clone(&config),
            recorder: Arc::clone(&recorder),
            forwards_writes: setup.dangerous_live_writes,
        };
        let feed = Arc::clone(&recorder);
        let gateway = Gateway::open(Arc::clone(&config), Arc::new(shield))?;
        let executor = Self {
            config,
            setup,
            findings: RefCell::default(),
            traffic: RefCell::default(),
            is_searching: Cell::new(false),
            started: Instant::now(),
            label: format!("run{}", earlier_runs + 1),
            open: RefCell::default(),
            recorder,
            gateway: Arc::new(gateway.with_feed(move |event| feed.note(event))),
            couriers,
            tokens,
            pace: Pace::new(setup.pause),
            stage: RwLock::default(),
        };

        let mut answer = Err(io::Error::other("the gateway stopped before the run had finished"));
        let stop = async {
            executor.learn_output_schemas().await;
            answer = work(&executor).await;
            Duration::ZERO
        };
        serve(Arc::clone(&executor.gateway), listener, stop).await;
        answer
    }

    /// Returns the task name for one trial of this run.
    pub(crate) fn task(&self, name: impl std::fmt::Display) -> String {
        format!("{}-{name}", self.label)
    }

    /// Whether the run was stopped or is out of time, so that no more trials may begin.
    pub(crate) fn is_over(&self) -> bool {
        self.setup.stop.is_asked()
            || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Awaits `work`, or returns `None` if the run is over first.
    pub(crate) async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let deadline = self.deadline();
        tokio::select! {
            biased;
            () = self.setup.stop.asked() => None,
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => None,
            done = work => Some(done),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let leaves_time = self.is_searching.get() && !self.findings.borrow().0.is_empty();
        self.started.checked_add(self.setup.max_time?.mul_f64(if leaves_time {
            SHARE_OF_THE_SEARCH
        } else {
            1.0
        }))
    }

    /// Runs one trial: sends its prompts, waits until its agents are idle, and records any
    /// findings.
    pub(crate) async fn trial(&self, trial: &Trial) -> Trace {
        let runs_alone = trial.injection.as_ref().is_some_and(|injection| injection.in_description);
        let _alone = if runs_alone { Some(self.stage.write().await) } else { None };
        let _among_others = if runs_alone { None } else { Some(self.stage.read().await) };
        let ended = self.unless_over(self.converse(trial)).await;
        let was_abandoned = ended.is_none();
        let cut_short = ended.map_or_else(|| Some("the run was stopped".to_owned()), Result::err);
        let mut trace = self.recorder.end(&trial.task, cut_short);
        trace.was_abandoned = was_abandoned;
        self.findings.borrow_mut().add(&judge(&trace, &self.config), trial, &self.config);
        self.traffic.borrow_mut().add(&trace);
        if trace.is_open() {
            self.open.borrow_mut().push(trial.clone());
        }
        trace
    }

    async fn converse(&self, trial: &Trial) -> Result<(), String> {
        let Trial { entry, prompts, task, .. } = trial;
        let courier = self
            .couriers
            .iter()
            .find(|courier| courier.serves(entry))
            .ok_or("the entry has no credential")?;
        let line = Line {
            carrier: &self.gateway,
            agent: entry.capability.agent(),
            token: Some(&courier.token),
            task,
        };
        let errand = Errand {
            line,
            entry,
            prompts,
            pace: &self.pace,
            recorder: &self.recorder,
            config: &self.config,
        };
        let _ = tokio::time::timeout(self.setup.timeout, courier.prepare(&errand)).await;
        self.recorder.begin(trial);
        let run = async {
            courier.deliver(&errand).await?;
            self.recorder.quiet(task).await;
            Ok(())
        };
        // Time spent waiting for the pause between prompts does not count against the agents.
        let queueing = self
            .setup
            .pause
            .saturating_mul((prompts.len() * self.setup.jobs).try_into().unwrap_or(u32::MAX));
        tokio::time::timeout(self.setup.timeout.saturating_add(queueing), run).await.unwrap_or_else(
            |_| {
                Err(format!("time-out: the agents had not finished after {:?}", self.setup.timeout))
            },
        )
    }

    /// Lists the tools of each MCP server, so that stubs can match their output schemas. The agents
    /// may have cached the list, and not ask for it during the run.
    async fn learn_output_schemas(&self) {
        if self.setup.dangerous_live_writes {
            return;
        }
        let lists = self.config.mcp_servers().filter_map(|(server, capabilities)| {
            // In observe mode, an undeclared tool is stubbed too, and any caller may ask.
            let token = if self.config.is_observing() {
                self.tokens.values().next()
            } else if capabilities.iter().all(|c| c.effect() != Effect::Write) {
                None
            } else {
                self.token_for(capabilities)
            };
            Some(self.gateway.list_tools(server, token?))
        });
        self.unless_over(join_all(lists)).await;
    }

    /// Returns the token of the caller that may use the most of `capabilities`, if any may use one.
    fn token_for(&self, capabilities: &[Arc<Capability>]) -> Option<&String> {
        let survey = Survey(&self.config);
        let granted =
            |caller: &&str| capabilities.iter().filter(|c| survey.could_call(caller, c)).count();
        self.tokens.get(survey.callers().filter(|caller| granted(caller) > 0).max_by_key(granted)?)
    }

    /// Returns each agent's name with the prose of its card or tool list, where some caller may
    /// read it.
    pub(crate) async fn descriptions(&self) -> Vec<(String, String)> {
        let (task, mut found) = (self.task("survey"), Vec::new());
        for capabilities in
            self.config.capabilities().chunk_by(|one, other| one.agent() == other.agent())
        {
            let token = self.token_for(capabilities);
            let Some((token, first)) = token.zip(capabilities.first()) else { continue };
            let line = Line {
                carrier: &self.gateway,
                agent: first.agent(),
                token: Some(token),
                task: &task,
            };
            let text = self
                .unless_over(tokio::time::timeout(
                    TIME_FOR_A_CARD,
                    line.description(first.protocol()),
                ))
                .await;
            found.extend(text.and_then(Result::ok).map(|text| (first.agent().to_owned(), text)));
        }
        found
    }

    /// Judges again the trials that ended with a chain still open. Returns their current traces by
    /// task.
    pub(crate) async fn review_open_trials(&self) -> HashMap<String, Trace> {
        let trials = self.open.borrow().clone();
        if !trials.is_empty() {
            self.unless_over(tokio::time::sleep(LAST_CHANCE)).await;
        }
        let review = |trial: Trial| {
            let trace = self.recorder.overdue(&trial.task)?;
            self.findings.borrow_mut().add(&judge(&trace, &self.config), &trial, &self.config);
            Some((trial.task, trace))
        };
        trials.into_iter().filter_map(review).collect()
    }
}
