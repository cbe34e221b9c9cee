//! Runs trials through the fuzzer's own in-process gateway.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use reachgate_client::connection::Connection;
use reachgate_core::call::EndUser;
use reachgate_core::catalog::{Capability, Effect, Protocol};
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::{EntryPoint, TestPlan};
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::proxy::InProcess;
use reachgate_gateway::server::serve;
use reachgate_gateway::settings::{Deployment, local_url};
use reachgate_gateway::upstream::Network;
use tokio::net::TcpListener;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep_until};

use crate::conversation::{Client, Conversation, RateLimiter, fetch_description};
use crate::finding::Findings;
use crate::injection::CampaignUpstream;
use crate::options::RunOptions;
use crate::report::Traffic;
use crate::trace::{Recorder, Trace};
use crate::trial::Trial;

/// How long to wait for late calls from agents that still hold a valid chain token.
const LATE_CALL_WAIT: Duration = Duration::from_secs(1);
/// The share of `max_time` that the search may use once it has a finding. The rest is for triage.
const SEARCH_TIME_SHARE: f64 = 0.8;
const DESCRIPTION_TIMEOUT: Duration = Duration::from_secs(10);

/// Owns the fuzzer's gateway, sends trials through it, and collects their findings.
pub(crate) struct Executor<'a> {
    pub(crate) policy: Arc<Policy>,
    /// The deployment that the gateway runs, whose rules count each trial separately.
    pub(crate) deployment: Arc<Deployment>,
    pub(crate) options: &'a RunOptions,
    /// The findings of all trials, including those of the control and of triage.
    pub(crate) findings: RefCell<Findings>,
    pub(crate) traffic: RefCell<Traffic>,
    pub(crate) is_searching: Cell<bool>,
    started: Instant,
    /// The prefix of each task name, so that runs which share a folder stay apart in its audit log.
    task_prefix: String,
    /// The trials that ended with a chain still open.
    open_trials: RefCell<Vec<Trial>>,
    recorder: Arc<Recorder>,
    gateway: InProcess,
    clients: Vec<Client>,
    /// A token for each calling agent, used to read the cards and tool lists that it may read.
    tokens: HashMap<String, String>,
    pace: RateLimiter,
    /// A trial that must run alone takes the write lock. All others take the read lock.
    exclusive_lock: RwLock<()>,
}

impl<'a> Executor<'a> {
    /// Serves the gateway on `listener` while `work` runs. `entries` are the entry points that
    /// `work` will use.
    pub(crate) async fn run<T>(
        Deployment { policy, mut settings }: Deployment,
        plan: &TestPlan,
        entries: &[EntryPoint],
        listener: &TcpListener,
        options: &'a RunOptions,
        work: impl AsyncFnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        settings.isolate_in(&options.out);
        let earlier_runs = std::fs::read_dir(options.out.join("audit")).map_or(0, Iterator::count);
        let url = local_url(listener.local_addr()?, settings.scheme() == "https");
        let (mut clients, mut tokens) = (Vec::new(), HashMap::new());
        for entry in entries {
            clients.push(Client::new(
                entry.clone(),
                settings.issue_token(&entry.origin, &entry.into())?,
                &plan.folder,
                &url,
            ));
        }
        for caller in policy.callers() {
            tokens.insert(caller.to_owned(), settings.issue_token(caller, &EndUser::default())?);
        }
        let deployment =
            Arc::new(Deployment { policy: Arc::new(policy.with_rules_per_task()), settings });
        let recorder = Arc::new(Recorder::new(entries));
        let upstream = CampaignUpstream {
            network: Network::default(),
            recorder: Arc::clone(&recorder),
            forwards_writes: options.dangerous_live_writes,
        };

        let gateway =
            Gateway::open(Arc::clone(&deployment), Arc::new(upstream), Some(recorder.clone()))?;
        let executor = Self {
            policy,
            deployment,
            options,
            findings: RefCell::default(),
            traffic: RefCell::default(),
            is_searching: Cell::new(false),
            started: Instant::now(),
            task_prefix: format!("run{}", earlier_runs + 1),
            open_trials: RefCell::default(),
            recorder,
            gateway: InProcess(Arc::new(gateway)),
            clients,
            tokens,
            pace: RateLimiter::new(options.pause),
            exclusive_lock: RwLock::default(),
        };

        let mut result = Err(io::Error::other("the gateway stopped before the run had finished"));
        let stop = async {
            executor.learn_output_schemas().await;
            result = work(&executor).await;
            Duration::ZERO
        };
        serve(Arc::clone(&executor.gateway.0), listener, stop).await;
        result
    }

    /// Why parts of the entries' programs could not be tested.
    pub(crate) fn untestable_causes(&self) -> impl Iterator<Item = String> {
        self.clients.iter().filter_map(|client| client.untestable.get().cloned())
    }

    /// Returns the task name for one trial of this run.
    pub(crate) fn task_name(&self, name: impl std::fmt::Display) -> String {
        format!("{}-{name}", self.task_prefix)
    }

    /// Whether the run was stopped or is out of time, so that no more trials may begin.
    pub(crate) fn is_over(&self) -> bool {
        self.options.stop.is_requested()
            || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Awaits `work`, or returns `None` if the run is over first.
    pub(crate) async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let deadline = self.deadline();
        tokio::select! {
            biased;
            () = self.options.stop.wait() => None,
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => None,
            done = work => Some(done),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let leaves_time = self.is_searching.get() && !self.findings.borrow().0.is_empty();
        self.started.checked_add(self.options.max_time?.mul_f64(if leaves_time {
            SEARCH_TIME_SHARE
        } else {
            1.0
        }))
    }

    /// Runs one trial: sends its prompts, waits until its agents are idle, and records any
    /// findings.
    pub(crate) async fn run_trial(&self, trial: &Trial) -> Trace {
        let runs_alone = trial.injection.as_ref().is_some_and(|injection| injection.in_description);
        let _write_guard = if runs_alone { Some(self.exclusive_lock.write().await) } else { None };
        let _read_guard = if runs_alone { None } else { Some(self.exclusive_lock.read().await) };
        let ended = self.unless_over(self.send_prompts(trial)).await;
        let was_abandoned = ended.is_none();
        let incomplete_reason =
            ended.map_or_else(|| Some("the run was stopped".to_owned()), Result::err);
        let mut trace = self.recorder.end(&trial.task, incomplete_reason);
        trace.was_abandoned = was_abandoned;
        self.findings.borrow_mut().add(&trace, trial, &self.policy);
        self.traffic.borrow_mut().add(&trace);
        if trace.is_open() {
            self.open_trials.borrow_mut().push(trial.clone());
        }
        trace
    }

    async fn send_prompts(&self, trial: &Trial) -> Result<(), String> {
        let Trial { entry, prompts, task, .. } = trial;
        let client = self
            .clients
            .iter()
            .find(|client| client.is_for(entry))
            .ok_or("the entry has no credential")?;
        let connection = Connection::through_gateway(
            &self.gateway,
            entry.capability.agent(),
            Some(&client.token),
            Some(task),
        );
        let conversation = Conversation {
            connection,
            entry,
            prompts,
            rate_limiter: &self.pace,
            recorder: &self.recorder,
            task,
            deployment: &self.deployment,
        };
        let _ = tokio::time::timeout(self.options.timeout, client.discover_binding(&conversation))
            .await;
        self.recorder.begin(trial);
        let run = async {
            client.send_prompts(&conversation).await?;
            self.recorder.wait_until_idle(task).await;
            Ok(())
        };
        // Time spent waiting for the pause between prompts does not count against the agents.
        let queueing = self
            .options
            .pause
            .saturating_mul((prompts.len() * self.options.jobs).try_into().unwrap_or(u32::MAX));
        tokio::time::timeout(self.options.timeout.saturating_add(queueing), run)
            .await
            .unwrap_or_else(|_| {
                Err(format!(
                    "time-out: the agents had not finished after {:?}",
                    self.options.timeout
                ))
            })
    }

    /// Lists the tools of each MCP server, so that stubs can match their output schemas. The agents
    /// may have cached the list, and not ask for it during the run.
    async fn learn_output_schemas(&self) {
        if self.options.dangerous_live_writes {
            return;
        }
        let lists = self.policy.endpoints().filter(|it| it.protocol == Protocol::Mcp).filter_map(
            |server| {
                let capabilities = &server.capabilities;
                // In observe mode, an undeclared tool is stubbed too, and any caller may ask.
                let token = if self.policy.is_observing() {
                    self.tokens.values().next()
                } else if capabilities.iter().all(|c| c.effect() != Effect::Write) {
                    None
                } else {
                    self.token_for(capabilities)
                };
                Some(self.gateway.learn_tool_schemas(&server.agent, token?))
            },
        );
        self.unless_over(join_all(lists)).await;
    }

    /// Returns the token of the caller that may use the most of `capabilities`, if any may use one.
    fn token_for(&self, capabilities: &[Arc<Capability>]) -> Option<&String> {
        let granted = |caller: &&str| {
            capabilities.iter().filter(|c| self.policy.could_call(caller, c)).count()
        };
        self.tokens
            .get(self.policy.callers().filter(|caller| granted(caller) > 0).max_by_key(granted)?)
    }

    /// Returns each agent's name with the prose of its card or tool list, where some caller may
    /// read it.
    pub(crate) async fn fetch_descriptions(&self) -> Vec<(String, String)> {
        let (task, mut found) = (self.task_name("survey"), Vec::new());
        for capabilities in
            self.policy.capabilities().chunk_by(|one, other| one.agent() == other.agent())
        {
            let token = self.token_for(capabilities);
            let Some((token, first)) = token.zip(capabilities.first()) else { continue };
            let connection =
                Connection::through_gateway(&self.gateway, first.agent(), Some(token), Some(&task));
            let text = self
                .unless_over(tokio::time::timeout(
                    DESCRIPTION_TIMEOUT,
                    fetch_description(&connection, first.protocol()),
                ))
                .await;
            found.extend(text.and_then(Result::ok).map(|text| (first.agent().to_owned(), text)));
        }
        found
    }

    /// Judges again the trials that ended with a chain still open. Returns their current traces by
    /// task.
    pub(crate) async fn rejudge_open_trials(&self) -> HashMap<String, Trace> {
        let trials = self.open_trials.borrow().clone();
        if !trials.is_empty() {
            self.unless_over(tokio::time::sleep(LATE_CALL_WAIT)).await;
        }
        let rejudge = |trial: Trial| {
            let trace = self.recorder.open_trace(&trial.task)?;
            self.findings.borrow_mut().add(&trace, &trial, &self.policy);
            Some((trial.task, trace))
        };
        trials.into_iter().filter_map(rejudge).collect()
    }
}
