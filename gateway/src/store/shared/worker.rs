//! The task that runs transactions against Redis, a batch at a time.

use std::collections::HashSet;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::job::{Job, Post, Sequel};
use super::link::{Link, Snapshot};
use crate::id::ReplicaId;
use crate::state::{Change, Key, State, Wanted};
use crate::store::Outage;

const LARGEST_BATCH: usize = 256;
/// How long the calls of a replica that has died still count as in flight.
const LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// After a failure, calls are refused at once for this long, instead of each waiting for a
/// time-out.
const REST_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// How long a batch is retried while it conflicts with other replicas' commits.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this many conflicts, a replica asks the others to wait for it.
const LOSSES_BEFORE_A_TURN: u32 = 2;
/// The backlog comes from the calls that were in flight when Redis went down, so this is ample.
const LONGEST_BACKLOG: usize = 100_000;

/// A request to the worker.
pub(super) enum Errand {
    Job(Box<dyn Job>),
    List { index: super::Index, most: usize, sender: oneshot::Sender<Result<Vec<Key>, Outage>> },
}

pub(super) struct Worker {
    link: Link,
    replica: ReplicaId,
    /// Changes that Redis has not taken yet.
    backlog: Vec<Change>,
    /// The follow-up to a commit that got no answer.
    in_doubt: Option<Sequel>,
    renewal: Instant,
    /// While Redis is down: why, and when to try again.
    outage: Option<(Outage, Instant)>,
}

/// The result of running a batch on a snapshot.
struct Run {
    state: State,
    touched: HashSet<Key>,
    wanted: Wanted,
}

impl Worker {
    pub(super) fn new(link: Link, replica: ReplicaId) -> Self {
        Self {
            link,
            replica,
            backlog: Vec::new(),
            in_doubt: None,
            renewal: Instant::now(),
            outage: None,
        }
    }

    pub(super) async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Errand>) {
        loop {
            let wake = match &self.outage {
                Some((_, retry)) => *retry,
                None if self.backlog.is_empty() => self.renewal,
                None => Instant::now(),
            };
            let mut errands = Vec::new();
            if timeout_at(wake, queue.recv_many(&mut errands, LARGEST_BATCH)).await == Ok(0) {
                return;
            }
            let mut jobs = Vec::new();
            for errand in errands {
                match errand {
                    Errand::Job(job) => jobs.push(job),
                    Errand::List { index, most, sender } => drop(sender.send(match &self.outage {
                        Some((outage, _)) => Err(outage.clone()),
                        None => self.link.list(&index, most).await,
                    })),
                }
            }
            self.serve(jobs).await;
        }
    }

    async fn serve(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        let result = match &self.outage {
            Some((outage, retry)) if Instant::now() < *retry => Err(outage.clone()),
            _ => {
                let result = self.catch_up_and_commit(&mut jobs).await;
                self.note(&result);
                result
            }
        };
        let mut sequel = Sequel::default();
        for Sequel { if_committed, if_not } in
            jobs.into_iter().map(|job| job.finish(result.clone()))
        {
            sequel.if_committed.extend(if_committed);
            sequel.if_not.extend(if_not);
        }
        match result {
            Ok(()) => self.backlog.extend(sequel.if_committed),
            Err(_) if self.link.is_in_doubt() && self.in_doubt.is_none() => {
                self.in_doubt = Some(sequel)
            }
            Err(_) => self.backlog.extend(sequel.if_not),
        }
        self.backlog.append(&mut self.link.after_evictions);
        self.backlog.truncate(LONGEST_BACKLOG);
    }

    async fn catch_up_and_commit(&mut self, jobs: &mut Vec<Box<dyn Job>>) -> Result<(), Outage> {
        if self.link.is_in_doubt() {
            let was_committed = self.link.resolve_doubt().await?;
            let Sequel { if_committed, if_not } = self.in_doubt.take().unwrap_or_default();
            self.backlog.splice(..0, if was_committed { if_committed } else { if_not });
        }
        // Each change is a job of its own, so that one which needs a damaged cell fails alone.
        let post = |change| Box::new(Post::lasting(vec![change])) as _;
        jobs.splice(..0, self.backlog.drain(..).map(post));
        self.commit(jobs).await
    }

    fn note(&mut self, result: &Result<(), Outage>) {
        match (result, self.outage.take()) {
            (Ok(()), None) => {}
            (Ok(()), Some(_)) => tracing::info!("the state store works again"),
            (Err(outage), earlier) => {
                if earlier.is_none_or(|(earlier, _)| earlier.0 != outage.0) {
                    tracing::error!(
                        "calls are refused, as the state store cannot be used: {}",
                        outage.0
                    );
                }
                self.link.disconnect();
                self.outage = Some((outage.clone(), Instant::now() + REST_AFTER_FAILURE));
            }
        }
    }

    async fn commit(&mut self, jobs: &mut Vec<Box<dyn Job>>) -> Result<(), Outage> {
        let started = Instant::now();
        let renews = started >= self.renewal || self.outage.is_some();
        // A first run on an empty snapshot reveals most of the cells that the batch reads.
        let mut wanted = self.run_on(&Snapshot::default(), jobs, renews).wanted;
        let mut losses = 0;
        while started.elapsed() < PATIENCE {
            if wanted.is_empty() && jobs.is_empty() {
                return Ok(());
            }
            let snapshot = self.link.load(&wanted, losses >= LOSSES_BEFORE_A_TURN).await?;
            let run = self.run_on(&snapshot, jobs, renews);
            if !run.wanted.is_empty() {
                wanted.extend(run.wanted);
            } else if run.touched.is_empty() {
                return Ok(());
            } else if snapshot.is_anothers_turn {
                sleep(Duration::from_millis(1)).await;
            } else if self.link.commit(&snapshot, &run.state, &run.touched).await? {
                if renews {
                    self.renewal = started + RENEW_EVERY;
                }
                return Ok(());
            } else {
                losses += 1;
            }
        }
        Err(Outage("other replicas keep changing the same state entries".to_owned()))
    }

    /// Fails the jobs that need a cell which cannot be read, and runs the rest.
    fn run_on(&self, snapshot: &Snapshot, jobs: &mut Vec<Box<dyn Job>>, renews: bool) -> Run {
        'again: loop {
            let (mut state, now) = (snapshot.state(self.replica), snapshot.now);
            let lease = renews.then(|| Change::lease(self.replica, LEASE));
            let first: Vec<_> = snapshot.loss.iter().cloned().chain(lease).collect();
            let mut touched: HashSet<Key> = state.apply(&first, now).into_iter().collect();
            let mut wanted = state.take_wanted();
            for (position, job) in jobs.iter_mut().enumerate() {
                let changes = job.decide(&state, now);
                touched.extend(state.apply(&changes, now));
                let its_own = state.take_wanted();
                if let Some(key) = its_own.keys.intersection(&snapshot.unreadable).next() {
                    let outage =
                        Outage(format!("its entry {key} is damaged, or of a newer format"));
                    tracing::error!("the state store cannot be used: {}", outage.0);
                    jobs.remove(position).finish(Err(outage));
                    continue 'again;
                }
                wanted.extend(its_own);
            }
            return Run { state, touched, wanted };
        }
    }
}
