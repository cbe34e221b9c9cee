//! `/api/tasks`, and the task history that is shown with a request for approval.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use http::StatusCode;
use regex::bytes::RegexBuilder;
use serde_json::{Value, json};

use super::{Failure, Visit};
use crate::approval::Trail;
use crate::audit::{Reader, Record, SEARCHED_BYTES, calls_of_task};
use crate::config::Config;
use crate::text::quoted;

/// A longer task is shown as its first call and its last ones.
const CALLS_WITH_A_REQUEST: usize = 50;
const CALLS_OF_A_TASK: usize = 1000;

impl Visit {
    pub(super) async fn show_task(&self, task: &str) -> Result<Value, Failure> {
        let logged = self
            .logged(vec![task.to_owned()], CALLS_OF_A_TASK)
            .await?
            .remove(task)
            .unwrap_or_default();
        let Some(first) = logged.first().cloned() else {
            let cause = format!("this gateway's recent log has no task {}", quoted(task));
            return Err(Failure(StatusCode::NOT_FOUND, cause));
        };
        Ok(json!({"task": task, "calls": self.with_trail(logged, &first).await?}))
    }

    /// Shows a task with its handshakes and lists, from this replica's log only.
    pub(super) async fn show_whole_task(&self, task: &str) -> Result<Value, Failure> {
        let task = task.to_owned();
        let read = self.read_log(move |config| {
            let mut found = calls_of_task(&config.data_dir, &task)?;
            for call in found.calls.iter_mut().chain(&mut found.strays) {
                *call = call.brief(config);
            }
            Ok(json!({"task": task, "calls": found.calls, "strays": found.strays}))
        });
        read.await
    }

    /// For each held call, the other calls of its task. Another origin's task with the same name is
    /// left out.
    pub(super) async fn tasks_so_far(&self, held: &[&Record]) -> Result<Vec<Vec<Record>>, Failure> {
        let names = held.iter().filter_map(|record| record.task.clone()).collect();
        let (logged, mut tasks) = (self.logged(names, CALLS_WITH_A_REQUEST).await?, Vec::new());
        for held in held {
            let calls =
                held.task.as_ref().and_then(|task| logged.get(task)).cloned().unwrap_or_default();
            let mut calls = self.with_trail(calls, held).await?;
            let is_ours = |call: &Record| {
                (call.chain.first(), &call.subject) == (held.chain.first(), &held.subject)
            };
            calls.retain(|call| call.call != held.call && is_ours(call));
            tasks.push(calls);
        }
        Ok(tasks)
    }

    /// Adds what other replicas have seen of the task that `member` is in.
    async fn with_trail(
        &self,
        mut calls: Vec<Record>,
        member: &Record,
    ) -> Result<Vec<Record>, Failure> {
        let key = Trail::key(member, &self.gateway.keys);
        let trail =
            self.gateway.store.read(|state, now| state.get::<Trail>(key, now).cloned()).await?;
        let mut others = trail.unwrap_or_default().calls;
        others.retain(|other| calls.iter().all(|known| known.call != other.call));
        calls.extend(others);
        calls.sort_by(|one, other| one.time.cmp(&other.time));
        Ok(calls)
    }

    async fn logged(
        &self,
        tasks: Vec<String>,
        most: usize,
    ) -> Result<HashMap<String, Vec<Record>>, Failure> {
        self.read_log(move |config| search(config, &tasks, most)).await
    }

    /// Runs `read` on a thread that may block.
    pub(super) async fn read_log<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Config) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let config = Arc::clone(&self.config);
        let found = tokio::task::spawn_blocking(move || read(&config)).await;
        let found = found.map_err(io::Error::other).and_then(|found| found);
        found.map_err(|error| Failure(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
    }
}

fn search(
    config: &Config,
    tasks: &[String],
    most: usize,
) -> io::Result<HashMap<String, Vec<Record>>> {
    let mut found: HashMap<String, Vec<Record>> =
        tasks.iter().map(|task| (task.clone(), Vec::new())).collect();
    if found.is_empty() {
        return Ok(found);
    }
    let members: Vec<_> =
        found.keys().map(|task| regex::escape(&format!("\"task\":{}", json!(task)))).collect();
    let wanted = RegexBuilder::new(&members.join("|"))
        .size_limit(1 << 30)
        .build()
        .map_err(io::Error::other)?;
    for record in Reader::open(&config.data_dir)?.searching(wanted, SEARCHED_BYTES).flatten() {
        let calls = record.task.as_ref().and_then(|task| found.get_mut(task));
        if !record.housekeeping
            && let Some(calls) = calls
        {
            calls.push(record.brief(config));
            if calls.len() > most {
                calls.remove(1);
            }
        }
    }
    Ok(found)
}
