//! Records the outcome of a task that ends after the call which started it has been answered.

use std::sync::Arc;

use super::{Flight, Passage};
use crate::audit::{Outcome, Record, Settlement};
use crate::chain::OpenCall;
use crate::config::Name;
use crate::id::Time;
use crate::protocol::{Signal, Standing};
use crate::state::{Change, State};
use crate::store::Step;

impl Flight {
    /// Records the real outcomes of the calls whose tasks have now ended, and counts them in their
    /// breakers.
    pub(super) async fn record_ended_tasks(&mut self, signals: &[Signal]) {
        let (ownership, mut ended) = (&self.admitted.ownership, Vec::new());
        for signal in signals {
            let Signal::Task(task, _, Some(ending)) = signal else { continue };
            let is_opened = |other: &Signal| matches!(other, Signal::Opened(new) if new == task);
            // A call that is still in flight gets the outcome of its own task when it is settled.
            let is_own = self.passage.invokes
                && (self.unfinished.as_ref() == Some(task) || signals.iter().any(is_opened));
            if !is_own {
                ended.push((ownership.key(task), ownership.identity(task.kind), ending.clone()));
            }
        }
        if ended.is_empty() {
            return;
        }
        let keys = Arc::clone(&self.passage.gateway.keys);
        let decide = move |state: &State, now| {
            let mut step = Step::new(Vec::new(), Vec::new());
            for (task, owner, ending) in &ended {
                // A task that was cancelled has neither failed nor shown that the agent works.
                let counts = ending.fault.is_some() || ending.outcome == Outcome::Succeeded;
                let error = ending.fault.map(|_| keys.digest([ending.error()]));
                if let Some(call) = state.awaiting(*task, *owner, now) {
                    if counts {
                        let breakers = call.breakers.iter();
                        step.changes.extend(breakers.map(|b| b.ended(&call.chain.origin, error)));
                    }
                    step.changes.push(Change::stop_awaiting(*task));
                    step.answer.push((Arc::clone(call), ending.clone()));
                }
            }
            step
        };
        let Ok((calls, receipt)) = self.passage.gateway.store.transact(decide).await else {
            return;
        };
        let _ = receipt.kept().await;
        for (call, ending) in calls {
            record_outcome(&self.passage, &call, ending);
        }
    }
}

fn record_outcome(Passage { gateway, config, .. }: &Passage, call: &OpenCall, ending: Standing) {
    let settlement = Settlement {
        time: Time::now().rfc3339(),
        call: call.id.text(),
        outcome: ending.outcome,
        result: ending.summary,
        ..Settlement::default()
    };
    let _ = gateway.write_line(&gateway.log.settle(&settlement), call.id);
    let record = Record {
        time: settlement.time,
        task: Some(config.scrubber.name(&call.chain.task)),
        call: settlement.call,
        chain: call.chain.callers().map(Name::to_string).collect(),
        subject: call.chain.user.subject.as_deref().map(|subject| config.scrubber.name(subject)),
        agent: Some(call.callee.to_string()),
        capability: call.chain.hops().last().map(|hop| hop.capability.to_string()),
        outcome: ending.outcome,
        ..Record::default()
    };
    gateway.tell_of_breakers(&call.breakers, &record, call.id);
}
