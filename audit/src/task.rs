//! Finds the calls of one task in the recent part of the log.

use std::io;
use std::path::Path;

use reachgate_core::record::Record;
use reachgate_core::refusal::Code;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::Reader;

/// How much of the end of the log is searched. `audit task` reads all of it.
pub const SEARCHED_BYTES: u64 = 128 << 20;
const MAX_CALLS: usize = 1000;
const MAX_STRAYS: usize = 200;

/// The calls that belong to one task.
#[derive(Default, Serialize, Deserialize)]
pub struct TaskCalls {
    /// The task's own calls, including handshakes and lists.
    pub calls: Vec<Record>,
    /// The calls without a chain token that the task's agents made while they were serving it.
    pub strays: Vec<Record>,
}

pub fn find_task_calls(data_dir: &Path, task: &str) -> io::Result<TaskCalls> {
    let own = regex::escape(&format!("\"task\":{}", serde_json::json!(task)));
    let prefilter =
        Regex::new(&format!("{own}|\"code\":\"BAD_CHAIN\"")).map_err(io::Error::other)?;
    let (mut calls, mut strays) = (Vec::new(), Vec::new());
    for record in Reader::open(data_dir)?.with_prefilter(prefilter, SEARCHED_BYTES).flatten() {
        let is_during = |call: &Record| {
            let since = record.timestamp().since(call.timestamp()).as_millis();
            call.agent == record.caller
                && call.time <= record.time
                && call.duration_ms.is_none_or(|duration| since <= u128::from(duration) + 1)
        };
        if record.task.as_deref() == Some(task) {
            if calls.len() < MAX_CALLS {
                calls.push(record);
            }
        } else if record.code == Some(Code::BadChain)
            && record.parent.is_none()
            && strays.len() < MAX_STRAYS
            && calls.iter().any(is_during)
        {
            strays.push(record);
        }
    }
    Ok(TaskCalls { calls, strays })
}
