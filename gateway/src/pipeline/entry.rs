//! A request's audit record, filled in as each step learns more.

use std::time::Instant;

use crate::audit::{Decision, Outcome, Record};
use crate::call::Ask;
use crate::config::{Config, Name};
use crate::decide::{Admitted, Review, Traced};
use crate::id::{CallId, Time};
use crate::identity::Caller;
use crate::refusal::Refusal;

const LONGEST_REASON: usize = 2000;

pub(super) struct Entry<'a> {
    config: &'a Config,
    record: Record,
    task: Option<Name>,
}

impl<'a> Entry<'a> {
    pub(super) fn new(config: &'a Config, id: CallId) -> Self {
        let record = Record {
            time: Time::now().rfc3339(),
            call: id.to_string(),
            policy_version: config.version.clone(),
            ..Record::default()
        };
        Self { config, record, task: None }
    }

    pub(super) fn task(&self) -> Option<&str> {
        self.task.as_deref()
    }

    pub(super) fn addressed(&mut self, agent: &str) {
        self.record.agent = Some(self.config.scrubber.name(agent));
    }

    pub(super) fn identified(&mut self, caller: &Caller) {
        self.record.caller = Some(caller.agent.to_string());
        self.record.chain = vec![caller.agent.to_string()];
    }

    pub(super) fn traced(&mut self, traced: &Traced<'_>) {
        let (scrubber, record) = (&self.config.scrubber, &mut self.record);
        let Traced { case, chain, parent, .. } = traced;
        self.task = Some(chain.task.clone());
        record.task = Some(scrubber.name(&chain.task));
        record.parent = parent.map(|parent| parent.to_string());
        record.chain = chain.callers().chain([&case.caller.agent]).map(Name::to_string).collect();
        record.subject = chain.user.subject.as_deref().map(|subject| scrubber.name(subject));
        record.reason = case.presented.reason.as_deref().map(|r| scrubber.text(r, LONGEST_REASON));
    }

    pub(super) fn reviewed(&mut self, review: &Review<'_>) {
        let (scrubber, record) = (&self.config.scrubber, &mut self.record);
        let case = &review.traced.case;
        record.method = Some(scrubber.name(&case.call.label));
        record.housekeeping = !matches!(case.call.ask, Ask::Invoke(_));
        record.capability = review.capability.as_ref().map(|c| c.name.to_string());
        record.policies = review.clauses.iter().map(|clause| clause.place.clone()).collect();
        // A call that fits no capability may be a near miss of any of them.
        let candidates = match &review.capability {
            Some(capability) => std::slice::from_ref(capability),
            None => &case.endpoint.capabilities,
        };
        record.args =
            scrubber.arguments(&case.call.args, candidates.iter().flat_map(|c| &c.redact));
    }

    pub(super) fn denied(&mut self, refusal: &Refusal, started: Instant) -> Record {
        Record {
            outcome: Outcome::NotDispatched,
            duration_ms: u64::try_from(started.elapsed().as_millis()).ok(),
            ..self.finish(Decision::Deny, Some(refusal))
        }
    }

    pub(super) fn admitted(&mut self, admitted: &Admitted) -> Record {
        let refusal = admitted.would_deny.as_ref();
        let decision = if refusal.is_some() { Decision::WouldDeny } else { Decision::Allow };
        let flagged = admitted.flagged.iter().map(Name::to_string).collect();
        Record { flagged, ..self.finish(decision, refusal) }
    }

    fn finish(&mut self, decision: Decision, refusal: Option<&Refusal>) -> Record {
        Record {
            decision,
            code: refusal.map(|refusal| refusal.code),
            cause: refusal.map(|refusal| self.config.scrubber.text(&refusal.cause, LONGEST_REASON)),
            rule: refusal.and_then(|refusal| refusal.rule.as_deref()).map(str::to_owned),
            ..std::mem::take(&mut self.record)
        }
    }
}
