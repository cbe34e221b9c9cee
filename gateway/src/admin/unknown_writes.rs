//! `/api/unknown-writes`: the writes with an unknown outcome, which a `reconcile` rule stops from
//! being repeated.

use reachgate_core::id::CallId;
use reachgate_core::record::Record;
use reachgate_core::state::{Change, HoldSource, Key, Namespace};
use reachgate_core::text::quoted;
use serde_json::{Value, json};

use super::{AdminRequest, ReasonBody};
use crate::engine::ActionError;

const MAX_LISTED: usize = 100_000;
const READ_BATCH_SIZE: usize = 1000;

/// A write that was sent and whose outcome is unknown.
struct UnknownWrite {
    key: Key,
    call: CallId,
    origins: HoldSource,
}

impl AdminRequest {
    pub(super) async fn list_unknown_writes(&self) -> Result<Value, ActionError> {
        Ok(
            json!({"writes": self.load_unknown_writes().await?.iter().map(UnknownWrite::describe).collect::<Vec<_>>()}),
        )
    }

    pub(super) async fn clear_write(
        &self,
        id: &str,
        body: ReasonBody,
    ) -> Result<Value, ActionError> {
        let mut writes = self.load_unknown_writes().await?;
        writes.retain(|write| Some(write.call) == CallId::parse(id.trim()));
        let Some(first) = writes.first() else {
            let cause = format!(
                "{} is not among the writes with an unknown outcome that `reconcile` rules track",
                quoted(id)
            );
            return Err(ActionError::NotFound(cause));
        };
        let (task, parent) = (Some(first.origins.task.clone()), Some(first.call.to_string()));
        let record = Record { task, parent, ..self.action_record("clear", body.reason.as_deref()) };
        let changes: Vec<_> =
            writes.iter().map(|write| Change::release(write.key, vec![write.call])).collect();
        self.engine().run_action(record, move |_, _| Ok(((), changes.clone()))).await?;
        Ok(first.describe())
    }

    /// Lists the unknown writes, oldest first. A write that is still in flight is not among them.
    async fn load_unknown_writes(&self) -> Result<Vec<UnknownWrite>, ActionError> {
        let (store, mut writes) = (&self.engine().store, Vec::new());
        for keys in store.keys(Namespace::UnknownWrites, MAX_LISTED).await?.chunks(READ_BATCH_SIZE)
        {
            let found = store.read(|state, now| {
                let holds = keys
                    .iter()
                    .flat_map(|key| state.holds(*key, now).iter().map(move |hold| (*key, hold)));
                let ended = holds.filter(|(_, hold)| !state.is_in_flight(hold, now));
                let found = ended.filter_map(|(key, hold)| {
                    Some(UnknownWrite { key, call: hold.call, origins: *hold.origins.clone()? })
                });
                found.collect::<Vec<_>>()
            });
            writes.extend(found.await?);
        }
        writes.sort_by_key(|write| write.origins.time);
        Ok(writes)
    }
}

impl UnknownWrite {
    fn describe(&self) -> Value {
        let HoldSource { rule, capability, task, time, .. } = &self.origins;
        json!({"call": self.call.to_string(), "time": time.rfc3339(), "capability": capability, "task": task, "rule": rule})
    }
}
