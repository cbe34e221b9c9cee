//! `/api/unknown-writes`: the writes with an unknown outcome, which a `reconcile` rule stops from
//! being repeated.

use http::StatusCode;
use serde_json::{Value, json};

use super::order::Note;
use super::{Failure, Visit};
use crate::audit::Record;
use crate::id::CallId;
use crate::state::{Change, Key, Origins, Shelf};
use crate::text::quoted;

const MOST_LISTED: usize = 100_000;
const READ_AT_ONCE: usize = 1000;

/// A write that was sent and whose outcome is unknown.
struct Doubt {
    key: Key,
    call: CallId,
    origins: Origins,
}

impl Visit {
    pub(super) async fn list_unknown_writes(&self) -> Result<Value, Failure> {
        Ok(json!({"writes": self.doubts().await?.iter().map(Doubt::describe).collect::<Vec<_>>()}))
    }

    pub(super) async fn clear_write(&self, id: &str, note: Note) -> Result<Value, Failure> {
        let mut doubts = self.doubts().await?;
        doubts.retain(|write| Some(write.call) == CallId::parse(id.trim()));
        let Some(first) = doubts.first() else {
            let cause = format!(
                "{} is not among the writes with an unknown outcome that `reconcile` rules track",
                quoted(id)
            );
            return Err(Failure(StatusCode::NOT_FOUND, cause));
        };
        let (task, parent) = (Some(first.origins.task.clone()), Some(first.call.to_string()));
        let record = Record { task, parent, ..self.order("clear", note.reason.as_deref()) };
        let changes: Vec<_> =
            doubts.iter().map(|write| Change::release(write.key, vec![write.call])).collect();
        self.carry_out(record, move |_, _| Ok(((), changes.clone()))).await?;
        Ok(first.describe())
    }

    /// Lists the unknown writes, oldest first. A write that is still in flight is not among them.
    async fn doubts(&self) -> Result<Vec<Doubt>, Failure> {
        let (store, mut doubts) = (&self.gateway.store, Vec::new());
        for keys in store.keys(Shelf::Doubts, MOST_LISTED).await?.chunks(READ_AT_ONCE) {
            let found = store.read(|state, now| {
                let holds = keys
                    .iter()
                    .flat_map(|key| state.holds(*key, now).iter().map(move |hold| (*key, hold)));
                let ended = holds.filter(|(_, hold)| !state.is_in_flight(hold, now));
                let found = ended.filter_map(|(key, hold)| {
                    Some(Doubt { key, call: hold.call, origins: *hold.origins.clone()? })
                });
                found.collect::<Vec<_>>()
            });
            doubts.extend(found.await?);
        }
        doubts.sort_by_key(|write| write.origins.time);
        Ok(doubts)
    }
}

impl Doubt {
    fn describe(&self) -> Value {
        let Origins { rule, capability, task, time, .. } = &self.origins;
        json!({"call": self.call.to_string(), "time": time.rfc3339(), "capability": capability, "task": task, "rule": rule})
    }
}
