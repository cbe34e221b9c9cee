//! The calls whose chain tokens are good.

use std::collections::HashMap;
use std::sync::Arc;

use super::Usage;
use crate::chain::OpenCall;
use crate::id::{CallId, Time};
use crate::keys::Digest;

#[derive(Default)]
pub(crate) struct OpenCalls {
    by_id: HashMap<CallId, Entry>,
    by_task: HashMap<Digest, Vec<CallId>>,
    usage: Usage,
}

struct Entry {
    call: Arc<OpenCall>,
    closes: Time,
    task: Option<Digest>,
    is_working: bool,
}

impl OpenCalls {
    pub(crate) fn get(&self, id: CallId, now: Time) -> Option<&Arc<OpenCall>> {
        self.by_id.get(&id).filter(|entry| now < entry.closes).map(|entry| &entry.call)
    }

    /// The calls that stay open for as long as `task` is unfinished.
    pub(crate) fn attached_to(&self, task: Digest) -> impl Iterator<Item = &Arc<OpenCall>> {
        let ids = self.by_task.get(&task).into_iter().flatten();
        ids.filter_map(|id| self.by_id.get(id)).map(|entry| &entry.call)
    }

    /// Whether an agent is still working on a task whose call has been answered.
    pub(crate) fn any_working(&self, now: Time) -> bool {
        self.by_id.values().any(|entry| entry.is_working && now < entry.closes)
    }

    pub(crate) fn used_by(&self, origin: &str) -> usize {
        self.usage.of(origin)
    }

    pub(super) fn open(&mut self, call: Arc<OpenCall>) {
        self.usage.add(&call.chain.origin);
        self.by_id.insert(
            call.id,
            Entry { closes: call.chain.deadline, call, task: None, is_working: false },
        );
    }

    pub(super) fn attach(&mut self, id: CallId, task: Digest) {
        if let Some(entry) = self.by_id.get_mut(&id).filter(|entry| entry.task.is_none()) {
            (entry.task, entry.is_working) = (Some(task), true);
            self.by_task.entry(task).or_default().push(id);
        }
    }

    pub(super) fn rest(&mut self, id: CallId) {
        self.by_id.entry(id).and_modify(|entry| entry.is_working = false);
    }

    pub(super) fn close(&mut self, id: CallId, now: Time) {
        let Some(entry) = self.by_id.get_mut(&id) else { return };
        entry.closes = entry.closes.min(now + entry.call.linger);
        if entry.closes <= now {
            self.remove(id);
        }
    }

    pub(super) fn sweep(&mut self, now: Time) {
        let closed = self.by_id.iter().filter(|(_, entry)| entry.closes <= now);
        for id in closed.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: CallId) {
        let Some(entry) = self.by_id.remove(&id) else { return };
        self.usage.release(&entry.call.chain.origin);
        if let Some(task) = entry.task
            && let Some(ids) = self.by_task.get_mut(&task)
        {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.by_task.remove(&task);
            }
        }
    }
}
