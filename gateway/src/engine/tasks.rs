//! Follows the tasks of A2A agents and MCP servers, which can outlive the calls that start them.

use std::sync::Arc;

use reachgate_core::call::{Handle, HandleKind};
use reachgate_core::id::{Name, Time};
use reachgate_core::protocol::{CallStatus, Signal, TaskPhase};
use reachgate_core::record::{Outcome, OutcomeRecord, Record};
use reachgate_core::refusal::Refusal;
use reachgate_core::state::{Change, OpenCall, State, rule_account};

use super::{CallContext, InFlightCall};
use crate::store::TransactionResult;

impl InFlightCall {
    /// Notes that `task` has reached `phase`, and updates the open calls that are attached to it.
    pub(super) fn track_task(
        &mut self,
        task: Handle,
        phase: TaskPhase,
        final_status: Option<CallStatus>,
    ) {
        let is_over = final_status.is_some() || task.kind != HandleKind::Task;
        // Most tasks end within the call that starts them, and then nothing has to be kept open.
        let is_new = self.unfinished_task.is_none()
            && !self.context.handles.contains(&task)
            && !self.is_settled;
        if let Some(open) =
            self.admitted.open.as_ref().filter(|_| is_new && is_over && phase == TaskPhase::Final)
        {
            let fault = final_status.and_then(|status| status.fault);
            return self.context.engine.notify(|observer| observer.on_closed(open, fault));
        }
        let ownership = &self.admitted.ownership;
        let (key, owner) = (ownership.key(&task), ownership.identity(task.kind));
        if let Some(call) = self.admitted.open.as_ref().map(|open| open.id)
            && !self.is_settled
            && self.unfinished_task.as_ref().is_none_or(|own| *own == task)
        {
            let was_attached = self.unfinished_task.is_some();
            if !was_attached && phase != TaskPhase::Final {
                self.trace_task_start(&task);
            }
            self.awaits_outcome = !is_over;
            self.unfinished_task = (phase != TaskPhase::Final).then_some(task);
            if !was_attached {
                let opening = self.admitted.store_open_call(self.context.engine.store.replica());
                self.submit(opening.into_iter().chain([Change::attach(call, key)]).collect());
            }
        }
        if phase == TaskPhase::Working {
            return;
        }
        let engine = Arc::clone(&self.context.engine);
        let attached = engine.store.peek(|state, now| state.attached_calls(key, owner, now));
        let is_in_doubt = final_status.as_ref().is_some_and(CallStatus::is_effect_unknown);
        let mut changes =
            vec![Change::stop_task(key, owner, phase == TaskPhase::Final, is_in_doubt)];
        changes.extend(is_over.then(|| Change::stop_awaiting(key)));
        self.submit(changes);
        let fault = final_status.and_then(|status| status.fault);
        for open in attached.unwrap_or_default() {
            engine.notify(|observer| match phase {
                TaskPhase::Final => observer.on_closed(&open, fault),
                _ => observer.on_waiting(&open),
            });
        }
    }

    /// Finds out which of the tasks that a message lists are the caller's.
    pub(crate) async fn look_up_owned_tasks(
        &mut self,
        mut listed: Vec<Handle>,
    ) -> Result<(), Refusal> {
        /// Far more than any page holds. The rest are not shown.
        const MAX_LOOKUPS: usize = 10_000;
        listed.truncate(MAX_LOOKUPS);

        let ownership = &self.admitted.ownership;
        let owned = self.context.engine.store.read(|state, now| {
            listed
                .iter()
                .filter(|task| ownership.owns(task, state, now))
                .map(|task| task.id.clone())
                .collect()
        });
        self.owned_tasks = owned.await?;
        Ok(())
    }

    /// Records the real outcomes of the calls whose tasks have now ended, and counts them in their
    /// breakers.
    pub(crate) async fn record_ended_tasks(&mut self, signals: &[Signal]) {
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
        let keys = Arc::clone(&self.context.engine.keys);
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
                        transaction.changes.extend(breakers.map(|b| {
                            b.record_outcome(&rule_account(&call.chain.origin, &b.rule), error)
                        }));
                    }
                    transaction.changes.push(Change::stop_awaiting(*task));
                    transaction.answer.push((Arc::clone(call), final_status.clone()));
                }
            }
            transaction
        };
        let Ok((calls, receipt)) = Box::pin(self.context.engine.store.transact(decide)).await
        else {
            return;
        };
        let _ = receipt.wait().await;
        for (call, final_status) in calls {
            record_outcome(&self.context, &call, final_status);
        }
    }
}

fn record_outcome(
    CallContext { engine, deployment, .. }: &CallContext,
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
    let _ = engine.write_line(&engine.log.queue_outcome(&settlement), call.id);
    let record = Record {
        time: settlement.time,
        task: Some(deployment.scrubber().scrub_name(&call.chain.task)),
        call: settlement.call,
        chain: call.chain.callers().map(Name::to_string).collect(),
        subject: call
            .chain
            .user
            .subject
            .as_deref()
            .map(|subject| deployment.scrubber().scrub_name(subject)),
        agent: Some(call.callee.to_string()),
        capability: call.chain.hops().last().map(|hop| hop.capability.to_string()),
        outcome: final_status.outcome,
        ..Record::default()
    };
    engine.notify(|observer| observer.on_breakers_counted(engine, &call.breakers, &record));
}
