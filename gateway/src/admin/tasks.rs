//! `/api/tasks`, and the task history that is shown with a request for approval.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use reachgate_audit::{Reader, SEARCHED_BYTES, TaskCalls};
use reachgate_core::account::{Ground, account};
use reachgate_core::record::{MAX_REASON_LEN, Record};
use reachgate_core::state::TaskHistory;
use reachgate_core::text::quoted;
use regex::bytes::RegexBuilder;
use serde_json::{Value, json};

use super::AdminRequest;
use crate::engine::ActionError;
use crate::replica_logs::{GatheredTask, gather_task};
use crate::settings::Deployment;

/// A longer task is shown as its first call and its last ones.
const MAX_CALLS_PER_APPROVAL: usize = 50;
const MAX_CALLS_PER_TASK: usize = 1000;

#[derive(serde::Serialize)]
struct ExplainedCall<'a> {
    #[serde(flatten)]
    record: &'a Record,
    account: Vec<Ground>,
    where_from: Vec<String>,
}

impl AdminRequest {
    pub(super) async fn show_task(&self, task: &str) -> Result<Value, ActionError> {
        let logged = self
            .find_logged_calls(vec![task.to_owned()], MAX_CALLS_PER_TASK)
            .await?
            .remove(task)
            .unwrap_or_default();
        let Some(first) = logged.first().cloned() else {
            let cause = format!("this gateway's recent log has no task {}", quoted(task));
            return Err(ActionError::NotFound(cause));
        };
        Ok(json!({"task": task, "calls": self.merge_task_history(logged, &first).await?}))
    }

    /// Shows a task with its handshakes and lists, from the log of every replica that answers.
    pub(super) async fn show_whole_task(&self, task: &str) -> Result<Value, ActionError> {
        let GatheredTask { found: TaskCalls { calls, strays }, replicas, answered } =
            gather_task(&self.gateway.engine, task).await?;
        let describe = |call: &Record| {
            let account = account_of(&self.deployment, call, calls.iter());
            json!(ExplainedCall { record: call, account, where_from: call.describe_sources() })
        };
        let [described, strays] =
            [&calls, &strays].map(|it| it.iter().map(describe).collect::<Vec<_>>());
        Ok(json!({
            "task": task, "calls": described, "strays": strays,
            "has_replicas": self.gateway.engine.store.is_shared(),
            "replicas": replicas, "answered": answered,
        }))
    }

    /// For each held call, the other calls of its task. Another origin's task with the same name is
    /// left out.
    pub(super) async fn task_histories(
        &self,
        held: &[&Record],
    ) -> Result<Vec<Vec<Record>>, ActionError> {
        let names = held.iter().filter_map(|record| record.task.clone()).collect();
        let (logged, mut tasks) =
            (self.find_logged_calls(names, MAX_CALLS_PER_APPROVAL).await?, Vec::new());
        for held in held {
            let calls =
                held.task.as_ref().and_then(|task| logged.get(task)).cloned().unwrap_or_default();
            let mut calls = self.merge_task_history(calls, held).await?;
            let is_ours = |call: &Record| {
                (call.chain.first(), &call.subject) == (held.chain.first(), &held.subject)
            };
            calls.retain(|call| call.call != held.call && is_ours(call));
            tasks.push(calls);
        }
        Ok(tasks)
    }

    /// Adds what other replicas have seen of the task that `member` is in.
    async fn merge_task_history(
        &self,
        mut calls: Vec<Record>,
        member: &Record,
    ) -> Result<Vec<Record>, ActionError> {
        let key = TaskHistory::key(member, &self.engine().keys);
        let history = self
            .engine()
            .store
            .read(|state, now| state.get::<TaskHistory>(key, now).cloned())
            .await?;
        let mut others = history.unwrap_or_default().calls;
        others.retain(|other| calls.iter().all(|known| known.call != other.call));
        calls.extend(others);
        calls.sort_by(|one, other| one.time.cmp(&other.time));
        Ok(calls)
    }

    async fn find_logged_calls(
        &self,
        tasks: Vec<String>,
        limit: usize,
    ) -> Result<HashMap<String, Vec<Record>>, ActionError> {
        self.read_log(move |deployment| search(deployment, &tasks, limit)).await
    }

    /// Runs `read` on a thread that may block.
    pub(super) async fn read_log<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Deployment) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ActionError> {
        let deployment = Arc::clone(&self.deployment);
        let found = tokio::task::spawn_blocking(move || read(&deployment)).await;
        let found = found.map_err(io::Error::other).and_then(|found| found);
        found.map_err(|error| ActionError::Unavailable(error.to_string()))
    }
}

fn search(
    deployment: &Deployment,
    tasks: &[String],
    limit: usize,
) -> io::Result<HashMap<String, Vec<Record>>> {
    let mut found: HashMap<String, Vec<Record>> =
        tasks.iter().map(|task| (task.clone(), Vec::new())).collect();
    if found.is_empty() {
        return Ok(found);
    }
    let members: Vec<_> =
        found.keys().map(|task| regex::escape(&format!("\"task\":{}", json!(task)))).collect();
    let prefilter = RegexBuilder::new(&members.join("|"))
        .size_limit(1 << 30)
        .build()
        .map_err(io::Error::other)?;
    for record in Reader::open(&deployment.settings.data_dir)?
        .with_prefilter(prefilter, SEARCHED_BYTES)
        .flatten()
    {
        let calls = record.task.as_ref().and_then(|task| found.get_mut(task));
        if !record.housekeeping
            && let Some(calls) = calls
        {
            calls.push(record.to_summary(deployment.scrubber()));
            if calls.len() > limit {
                calls.remove(1);
            }
        }
    }
    Ok(found)
}

/// What stopped `call`, and what allowed it and those of `task` that led to it.
pub(super) fn account_of<'a>(
    deployment: &Deployment,
    call: &'a Record,
    task: impl Iterator<Item = &'a Record> + Clone,
) -> Vec<Ground> {
    let find = |id: &str| task.clone().find(|other| other.call == id);
    let mut grounds = account(call, find, Some(&deployment.policy));
    for text in grounds.iter_mut().filter_map(|ground| ground.text.as_mut()) {
        *text = deployment.scrubber().scrub_text(text, MAX_REASON_LEN);
    }
    grounds
}
