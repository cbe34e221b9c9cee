//! Records the outcome of a task that ends after the call which started it has been answered.

use std::sync::Arc;

use super::{CallContext, InFlightCall};
use crate::audit::{Outcome, OutcomeRecord, Record};
use crate::chain::OpenCall;
use crate::config::Name;
use crate::id::Time;
use crate::protocol::{CallStatus, Signal};
use crate::state::{Change, State};
use crate::store::TransactionResult;

impl InFlightCall {
    /// Records the real outcomes of the calls whose tasks have now ended, and counts them in their
    /// breakers.
    pub(super) async fn record_ended_tasks(&mut self, signals: &[Signal]) {
        let (ownership, mut ended) = (&self.admitted.ownership, Vec::new());
        for signal in signals {
            let Signal::Task(task, _, Some(final_status)) = signal else { continue };
            let is_opened =
                |other: &Signal| matches!(other, Signal::HandleIssued(new) if new == task);
            // A call that is still in flight gets the outcome of its own task when it is settled.
            let is_own = self.context.uses_capability
                && (self.unfinished_task.as_ref() == Some(task) || signals.iter().any(is_opened));
            if !is_own {
                ended.push((
                    ownership.key(task),
                    ownership.identity(task.kind),
                    final_status.clone(),
                ));
            }
        }
        if ended.is_empty() {
            return;
        }
        let keys = Arc::clone(&self.context.gateway.keys);
        let decide = move |state: &State, now| {
            let mut transaction = TransactionResult::new(Vec::new(), Vec::new());
            for (task, owner, final_status) in &ended {
                // A task that was cancelled has neither failed nor shown that the agent works.
                let counts =
                    final_status.fault.is_some() || final_status.outcome == Outcome::Succeeded;
                let error = final_status.fault.map(|_| keys.digest([final_status.error_key()]));
                if let Some(call) = state.call_awaiting_outcome(*task, *owner, now) {
                    if counts {
                        let breakers = call.breakers.iter();
                        transaction
                            .changes
                            .extend(breakers.map(|b| b.record_outcome(&call.chain.origin, error)));
                    }
                    transaction.changes.push(Change::stop_awaiting(*task));
                    transaction.answer.push((Arc::clone(call), final_status.clone()));
                }
            }
            transaction
        };
        let Ok((calls, receipt)) = self.context.gateway.store.transact(decide).await else {
            return;
        };
        let _ = receipt.wait().await;
        for (call, final_status) in calls {
            record_outcome(&self.context, &call, final_status);
        }
    }
}

fn record_outcome(
    CallContext { gateway, config, .. }: &CallContext,
    call: &OpenCall,
    final_status: CallStatus,
) {
    let settlement = OutcomeRecord {
        time: Time::now().rfc3339(),
        call: call.id.text(),
        outcome: final_status.outcome,
        result: final_status.summary,
        ..OutcomeRecord::default()
    };
    let _ = gateway.write_line(&gateway.log.queue_outcome(&settlement), call.id);
    let record = Record {
        time: settlement.time,
        task: Some(config.scrubber.scrub_name(&call.chain.task)),
        call: settlement.call,
        chain: call.chain.callers().map(Name::to_string).collect(),
        subject: call
            .chain
            .user
            .subject
            .as_deref()
            .map(|subject| config.scrubber.scrub_name(subject)),
        agent: Some(call.callee.to_string()),
        capability: call.chain.hops().last().map(|hop| hop.capability.to_string()),
        outcome: final_status.outcome,
        ..Record::default()
    };
    gateway.notify_opened_breakers(&call.breakers, &record, call.id);
}
