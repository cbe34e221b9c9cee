//! Writes records to the audit log, and tells the observers about them.

use std::fmt::Display;
use std::io;

use reachgate_audit::QueuedLine;
use reachgate_core::id::Time;
use reachgate_core::policy::Policy;
use reachgate_core::record::Record;
use reachgate_core::state::TaskHistory;

use super::unauthenticated::is_throttled;
use super::{CallContext, Decided, Engine, PendingCall};
use crate::settings::Deployment;

impl Engine {
    /// Writes the record of a request that goes no further than the gateway.
    pub(crate) fn record_request(&self, pending: &mut PendingCall) -> io::Result<()> {
        match self.queue_request(pending) {
            Some(line) => self.write_line(&line, pending.id).map(drop),
            None => Ok(()),
        }
    }

    /// Announces a request's decision, and queues its record for [`Engine::write_line`]. Returns
    /// `None` for a request without a credential that is only counted.
    pub(super) fn queue_request(&self, pending: &mut PendingCall) -> Option<QueuedLine> {
        pending.is_recorded = true;
        let mut record = std::mem::take(&mut pending.record);
        let deployment = &pending.deployment;
        let line = if is_throttled(deployment, &record, pending.is_discovery) {
            record = record.to_summary(deployment.scrubber());
            let is_counted = self.unauthenticated.lock().count_if_over_limit(&record, Time::now());
            (!is_counted).then(|| self.queue_call(deployment, &record))
        } else {
            Some(self.queue_call(deployment, &record))
        };
        let decided = Decided { deployment, record: &record, request: Some(pending) };
        self.notify(|observer| observer.on_decided(self, &decided));
        line
    }

    /// Writes a record that is not a request's own, and returns the number of its line.
    pub(super) fn record(&self, deployment: &Deployment, record: &Record) -> io::Result<u64> {
        let line = self.queue_call(deployment, record);
        self.notify(|observer| {
            observer.on_decided(self, &Decided { deployment, record, request: None })
        });
        self.write_line(&line, &record.call)
    }

    /// Writes the record of an admitted call. For a write, it also waits until the line is on disk.
    pub(super) async fn write_before_sending(
        &self,
        line: &QueuedLine,
        call: &CallContext,
    ) -> io::Result<()> {
        line.yield_for_batch().await;
        let number = self.write_line(line, call.id)?;
        if call.may_write {
            Box::pin(self.log.make_durable(number))
                .await
                .inspect_err(|_| self.note_audit_failure())?;
        }
        Ok(())
    }

    /// Writes a queued line to the audit log, and returns its number.
    pub(super) fn write_line(&self, line: &QueuedLine, call: impl Display) -> io::Result<u64> {
        self.log.write(line).inspect_err(|error| {
            tracing::error!("cannot write call {call} to the audit log: {error}");
            self.note_audit_failure();
        })
    }

    /// Whether task histories are kept in the store, so that any replica can show them with an
    /// approval.
    pub(super) fn keeps_task_history(&self, policy: &Policy) -> bool {
        self.store.is_shared() && policy.rules.iter().any(|rule| rule.approval_settings().is_some())
    }

    pub(super) fn add_to_task_history(&self, deployment: &Deployment, record: &Record) {
        if let Some(origin) = record.chain.first()
            && record.task.is_some()
            && !record.housekeeping
            && self.keeps_task_history(&deployment.policy)
        {
            let summary = record.to_summary(deployment.scrubber());
            self.store.submit_best_effort(TaskHistory::add_call(
                summary,
                &origin.as_str().into(),
                &self.keys,
            ));
        }
    }

    fn queue_call(&self, deployment: &Deployment, record: &Record) -> QueuedLine {
        self.add_to_task_history(deployment, record);
        self.log.queue_call(record)
    }

    fn note_audit_failure(&self) {
        *self.last_audit_failure.lock() = Some(Time::now());
        self.notify(|observer| observer.on_audit_failure());
    }
}
