//! The task that runs transactions against Redis, a batch at a time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reachgate_core::fast_hash::FastSet;
use reachgate_core::id::{Name, ReplicaId};
use reachgate_core::state::{Change, Key, MissingReads, Pool, State, whole_account};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::{RedisConnection, Snapshot};
use super::job::{FollowUp, Job, Submission};
use crate::store::StoreError;

const MAX_BATCH_SIZE: usize = 256;
/// How long the calls of a replica that has died still count as in flight.
const LEASE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// After a failure, calls are refused at once for this long, instead of each waiting for a
/// time-out.
const FAILURE_BACKOFF: Duration = Duration::from_millis(200);
/// How long a batch is retried while it conflicts with other replicas' commits.
const CONFLICT_RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// After this many conflicts, a replica asks the others to wait for it.
const CONFLICTS_BEFORE_TURN: u32 = 2;
/// The backlog comes from the calls that were in flight when Redis went down, so this is ample.
const MAX_BACKLOG: usize = 100_000;

/// The rules' accounts that this replica's decisions have read.
pub(super) type RuleAccounts = Arc<Mutex<FastSet<Name>>>;

/// A request to the worker.
pub(super) enum Command {
    Job(Box<dyn Job>),
    List {
        index: super::Index,
        limit: usize,
        sender: oneshot::Sender<Result<Vec<Key>, StoreError>>,
    },
    ScanAccounts {
        pool: Pool,
        cursor: u64,
        sender: oneshot::Sender<Result<super::AccountPage, StoreError>>,
    },
}

pub(super) struct Worker {
    connection: RedisConnection,
    replica: ReplicaId,
    rule_accounts: RuleAccounts,
    /// Changes that Redis has not taken yet.
    backlog: Vec<Change>,
    /// The follow-up to a commit that got no answer.
    in_doubt: Option<FollowUp>,
    renew_at: Instant,
    /// While Redis is down: why, and when to try again.
    outage: Option<(StoreError, Instant)>,
}

/// The result of running a batch on a snapshot.
struct BatchResult {
    state: State,
    touched: FastSet<Key>,
    wanted: MissingReads,
}

impl Worker {
    pub(super) fn new(
        connection: RedisConnection,
        replica: ReplicaId,
        rule_accounts: RuleAccounts,
    ) -> Self {
        Self {
            connection,
            replica,
            rule_accounts,
            backlog: Vec::new(),
            in_doubt: None,
            renew_at: Instant::now(),
            outage: None,
        }
    }

    pub(super) async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Command>) {
        loop {
            let wake = match &self.outage {
                Some((_, retry)) => *retry,
                None if self.backlog.is_empty() => self.renew_at,
                None => Instant::now(),
            };
            let mut commands = Vec::new();
            if timeout_at(wake, queue.recv_many(&mut commands, MAX_BATCH_SIZE)).await == Ok(0) {
                return;
            }
            let mut jobs = Vec::new();
            for command in commands {
                match command {
                    Command::Job(job) => jobs.push(job),
                    Command::ScanAccounts { pool, cursor, sender } => {
                        drop(sender.send(match &self.outage {
                            Some((error, _)) => Err(error.clone()),
                            None => self.connection.scan_accounts(pool, cursor).await,
                        }))
                    }
                    Command::List { index, limit, sender } => {
                        drop(sender.send(match &self.outage {
                            Some((error, _)) => Err(error.clone()),
                            None => self.connection.list(&index, limit).await,
                        }))
                    }
                }
            }
            self.process_batch(jobs).await;
        }
    }

    async fn process_batch(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        let result = match &self.outage {
            Some((error, retry)) if Instant::now() < *retry => Err(error.clone()),
            _ => {
                let result = self.commit_with_backlog(&mut jobs).await;
                self.update_outage(&result);
                result
            }
        };
        let mut follow_up = FollowUp::default();
        for FollowUp { if_committed, if_not_committed } in
            jobs.into_iter().map(|job| job.finish(result.clone()))
        {
            follow_up.if_committed.extend(if_committed);
            follow_up.if_not_committed.extend(if_not_committed);
        }
        match result {
            Ok(()) => self.backlog.extend(follow_up.if_committed),
            Err(_) if self.connection.is_in_doubt() && self.in_doubt.is_none() => {
                self.in_doubt = Some(follow_up)
            }
            Err(_) => self.backlog.extend(follow_up.if_not_committed),
        }
        self.backlog.append(&mut self.connection.after_evictions);
        self.backlog.truncate(MAX_BACKLOG);
    }

    async fn commit_with_backlog(
        &mut self,
        jobs: &mut Vec<Box<dyn Job>>,
    ) -> Result<(), StoreError> {
        if self.connection.is_in_doubt() {
            let was_committed = self.connection.was_last_commit_applied().await?;
            let FollowUp { if_committed, if_not_committed } =
                self.in_doubt.take().unwrap_or_default();
            self.backlog.splice(..0, if was_committed { if_committed } else { if_not_committed });
        }
        // Each change is a job of its own, so that one which needs a damaged cell fails alone.
        let to_job = |change| Box::new(Submission::with_retry(vec![change])) as _;
        jobs.splice(..0, self.backlog.drain(..).map(to_job));
        self.commit(jobs).await
    }

    fn update_outage(&mut self, result: &Result<(), StoreError>) {
        match (result, self.outage.take()) {
            (Ok(()), None) => {}
            (Ok(()), Some(_)) => tracing::info!("the state store works again"),
            (Err(error), earlier) => {
                if earlier.is_none_or(|(earlier, _)| earlier.0 != error.0) {
                    tracing::error!(
                        "calls are refused, as the state store cannot be used: {}",
                        error.0
                    );
                }
                self.connection.disconnect();
                self.outage = Some((error.clone(), Instant::now() + FAILURE_BACKOFF));
            }
        }
    }

    async fn commit(&mut self, jobs: &mut Vec<Box<dyn Job>>) -> Result<(), StoreError> {
        let started = Instant::now();
        let renews = started >= self.renew_at || self.outage.is_some();
        // A first run on an empty snapshot reveals most of the cells that the batch reads.
        let mut wanted = self.run_batch(&Snapshot::default(), jobs, renews).wanted;
        let mut conflicts = 0;
        while started.elapsed() < CONFLICT_RETRY_TIMEOUT {
            if wanted.is_empty() && jobs.is_empty() {
                return Ok(());
            }
            let snapshot =
                self.connection.load(&wanted, conflicts >= CONFLICTS_BEFORE_TURN).await?;
            let run = self.run_batch(&snapshot, jobs, renews);
            self.note_rule_accounts(&wanted);
            if !run.wanted.is_empty() {
                wanted.extend(run.wanted);
            } else if run.touched.is_empty() {
                return Ok(());
            } else if snapshot.is_other_replicas_turn {
                sleep(Duration::from_millis(1)).await;
            } else if self.connection.commit(&snapshot, &run.state, &run.touched).await? {
                if renews {
                    self.renew_at = started + RENEW_INTERVAL;
                }
                return Ok(());
            } else {
                conflicts += 1;
            }
        }
        Err(StoreError("other replicas keep changing the same state entries".to_owned()))
    }

    fn note_rule_accounts(&self, wanted: &MissingReads) {
        let whole = wanted
            .accounts
            .iter()
            .filter(|(pool, name)| *pool == Pool::Rules && whole_account(name).is_none());
        self.rule_accounts.lock().extend(whole.map(|(_, name)| name.clone()));
    }

    /// Fails the jobs that need a cell which cannot be read, and runs the rest.
    fn run_batch(
        &self,
        snapshot: &Snapshot,
        jobs: &mut Vec<Box<dyn Job>>,
        renews: bool,
    ) -> BatchResult {
        'again: loop {
            let (mut state, now) = (snapshot.state(self.replica), snapshot.now);
            let lease = renews.then(|| Change::lease(self.replica, LEASE));
            let first: Vec<_> = snapshot.loss.iter().cloned().chain(lease).collect();
            let mut touched: FastSet<Key> = state.apply(&first, now).into_iter().collect();
            let mut wanted = state.take_missing();
            for (position, job) in jobs.iter_mut().enumerate() {
                let changes = job.decide(&state, now);
                touched.extend(state.apply(&changes, now));
                let job_wanted = state.take_missing();
                if let Some(key) = job_wanted.keys.intersection(&snapshot.unreadable).next() {
                    let error =
                        StoreError(format!("its entry {key} is damaged, or of a newer format"));
                    tracing::error!("the state store cannot be used: {}", error.0);
                    jobs.remove(position).finish(Err(error));
                    continue 'again;
                }
                wanted.extend(job_wanted);
            }
            return BatchResult { state, touched, wanted };
        }
    }
}
