//! Gathers a task from the audit logs of all replicas. They ask each other through Redis, so they need
//! no route to each other, and calls pay nothing for it.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use reachgate_audit::{TaskCalls, find_task_calls};
use reachgate_core::id::{ReplicaId, Time};
use reachgate_core::keys::random_bytes;
use reachgate_core::state::{Answer, Change, Question};

use crate::engine::{ActionError, Engine};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct GatheredTask {
    pub(crate) found: TaskCalls,
    /// How many replicas are running, and how many of their logs were read. Both include this one.
    /// The first is not known while Redis is down.
    pub(crate) replicas: Option<usize>,
    pub(crate) answered: usize,
}

pub(crate) async fn gather_task(engine: &Engine, task: &str) -> Result<GatheredTask, ActionError> {
    let unavailable = |error: io::Error| ActionError::Unavailable(error.to_string());
    let id = u64::from_be_bytes(random_bytes().map_err(unavailable)?);
    let question = Question { id, asker: engine.store.replica(), task: task.to_owned() };
    // While Redis is down, this replica's own log is still worth showing.
    let others = engine.store.read(|state, now| state.other_replicas(now)).await;
    let replicas = others.as_ref().ok().map(|others| others.len() + 1);
    let others = others.unwrap_or_default();
    let (own, answers) =
        tokio::join!(read_own_log(engine, task.to_owned()), ask(engine, question, &others));

    let (mut found, answered) = (own.map_err(unavailable)?, answers.len() + 1);
    for answer in answers {
        found.calls.extend(answer.calls);
        found.strays.extend(answer.strays);
    }
    if answered > 1 {
        found.calls.sort_by(|one, other| one.time.cmp(&other.time));
    }
    Ok(GatheredTask { found, replicas, answered })
}

async fn ask(engine: &Engine, question: Question, others: &[ReplicaId]) -> Vec<TaskCalls> {
    if others.is_empty() {
        return Vec::new();
    }
    engine.store.submit_best_effort(Change::inquire(question.asker, Some(question.clone())));
    let started = Instant::now();
    loop {
        tokio::time::sleep(POLL_INTERVAL / 4).await;
        let read = engine.store.read(|state, now| {
            let answers =
                others.iter().filter_map(|it| state.get::<Answer>(question.answer_key(*it), now));
            answers.filter_map(|answer| serde_json::from_str(&answer.json).ok()).collect::<Vec<_>>()
        });
        let answers = read.await.unwrap_or_default();
        if answers.len() == others.len() || started.elapsed() > ANSWER_TIMEOUT {
            return answers;
        }
    }
}

/// Answers the other replicas' questions, for ever.
pub(crate) async fn answer_questions(engine: &Engine) {
    let (replica, mut answered, mut announced) =
        (engine.store.replica(), HashSet::new(), None::<Instant>);
    while engine.store.is_shared() {
        if announced.is_none_or(|time| time.elapsed() >= ANNOUNCE_INTERVAL) {
            engine.store.submit_best_effort(Change::inquire(replica, None));
            announced = Some(Instant::now());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let questions = engine.store.read(|state, now| state.questions_of_others(now)).await;
        let questions = questions.unwrap_or_default();
        answered.retain(|id| questions.iter().any(|question| question.id == *id));
        for question in questions.iter().filter(|question| answered.insert(question.id)) {
            let found = read_own_log(engine, question.task.clone()).await;
            if let Ok(json) = found.and_then(|found| Ok(serde_json::to_string(&found)?)) {
                engine.store.submit_best_effort(Change::answer(
                    question,
                    replica,
                    json,
                    Time::now(),
                ));
            }
        }
    }
}

async fn read_own_log(engine: &Engine, task: String) -> io::Result<TaskCalls> {
    let deployment = engine.deployment();
    let read = tokio::task::spawn_blocking(move || {
        let mut found = find_task_calls(&deployment.settings.data_dir, &task)?;
        for call in found.calls.iter_mut().chain(&mut found.strays) {
            *call = call.to_summary(deployment.scrubber());
        }
        Ok(found)
    });
    read.await?
}
