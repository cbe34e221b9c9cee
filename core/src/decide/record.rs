//! Fills in a call's audit record from the steps of its decision.

use std::sync::Arc;

use super::{Admitted, Evaluation, ResolvedCall};
use crate::call::Operation;
use crate::catalog::{Capability, contains_name};
use crate::id::{CallId, Name};
use crate::json::Object;
use crate::policy::Policy;
use crate::record::{Decision, MAX_REASON_LEN, Record};
use crate::redact::{Scrubber, is_marked, is_secret_name, redacted_values};

/// Copies a name. `to_string` is slower, because it goes through the formatter.
fn name_to_string(name: &Name) -> String {
    String::from(&**name)
}

impl ResolvedCall {
    pub fn describe(&self, record: &mut Record) {
        let Self { request, chain, parent, .. } = self;
        let scrubber = &request.environment.scrubber;
        record.fuzzing = request.environment.is_test_run;
        record.task = Some(scrubber.scrub_name(&chain.task));
        record.parent = parent.map(CallId::text);
        record.chain = chain.callers().chain([&request.caller.agent]).map(name_to_string).collect();
        record.caller = Some(name_to_string(&request.caller.agent));
        record.agent = Some(name_to_string(&request.endpoint.agent));
        record.host = request.endpoint.host.as_ref().map(name_to_string);
        record.subject = chain.user.subject.as_deref().map(|subject| scrubber.scrub_name(subject));
        record.reason =
            request.chain_headers.reason.as_deref().map(|r| scrubber.scrub_text(r, MAX_REASON_LEN));
    }
}

impl Evaluation {
    /// Adds the call, its arguments and its scores to what [`ResolvedCall::describe`] recorded.
    pub fn describe(&self, record: &mut Record) {
        self.describe_call(record);
        record.args = self.recorded_arguments();
        record.sources = self.sources().to_vec();
        self.describe_scores(record);
    }

    pub fn describe_call(&self, record: &mut Record) {
        let request = &self.resolved.request;
        let scrubber = &request.environment.scrubber;
        record.method = Some(scrubber.scrub_name(&request.call.label));
        record.housekeeping = !matches!(request.call.operation, Operation::Invoke(_));
        record.capability = self.capability.as_ref().map(|c| name_to_string(&c.name));
        record.policies = self.clauses.iter().map(|clause| clause.place.clone()).collect();
        record.policy_files =
            (!self.clauses.is_empty()).then(|| request.policy.files_digest.clone());
        if !request.call.answers.is_empty() {
            record.answers =
                scrubber.scrub_arguments(&request.call.answers, &|key| self.hides(key));
        }
    }

    /// Puts the arguments and their sources in the record, once the call has been decided. They are moved
    /// rather than copied if nothing will read them again and none needs redacting.
    pub fn move_arguments_into(self: &mut Arc<Self>, record: &mut Record) {
        let can_move = !self.checks_replies()
            && self.redaction_capabilities().iter().all(|capability| capability.redact.is_empty())
            && self.resolved.request.call.marked_secret.is_empty()
            && self
                .resolved
                .request
                .environment
                .scrubber
                .leaves_unchanged(&self.resolved.request.call.args);
        (record.args, record.sources) = match Arc::get_mut(self).filter(|_| can_move) {
            Some(evaluation) => (
                std::mem::take(&mut evaluation.resolved.request.call.args),
                evaluation.values.take().map(|trace| trace.sources).unwrap_or_default(),
            ),
            None => (self.recorded_arguments(), self.sources().to_vec()),
        };
    }

    pub(super) fn recorded_arguments(&self) -> Object {
        let request = &self.resolved.request;
        request.environment.scrubber.scrub_arguments(&request.call.args, &|key| self.hides(key))
    }

    pub fn describe_scores(&self, record: &mut Record) {
        record.scores =
            self.scores.iter().map(|(rule, score)| (rule.to_string(), *score)).collect();
    }

    /// The arguments, redacted but not truncated.
    pub fn untruncated_arguments(&self) -> Object {
        let request = &self.resolved.request;
        request.environment.scrubber.scrub_untruncated(&request.call.args, &|key| self.redacts(key))
    }

    pub fn untruncated_answers(&self) -> Object {
        let request = &self.resolved.request;
        request
            .environment
            .scrubber
            .scrub_untruncated(&request.call.answers, &|key| self.redacts(key))
    }

    /// The texts and numbers that the record hides because of their names.
    pub fn hidden_values(&self) -> Vec<String> {
        let call = &self.resolved.request.call;
        let values = [&call.args, &call.answers].map(|it| it.clone().into());
        values.into_iter().flat_map(|it| redacted_values(it, &|key, _| self.hides(key))).collect()
    }

    /// The capabilities whose `redact` lists apply. A call that matches none may have been meant
    /// for any capability of the agent.
    fn redaction_capabilities(&self) -> &[Arc<Capability>] {
        match &self.capability {
            Some(capability) => std::slice::from_ref(capability),
            None => &self.resolved.request.endpoint.capabilities,
        }
    }

    /// Whether the configuration or the server's schema marks the argument as secret. The caller
    /// cannot cause this by its choice of a name.
    fn redacts(&self, key: &str) -> bool {
        self.redaction_capabilities().iter().any(|capability| capability.redacts(key))
            || (is_marked(&self.resolved.request.call.marked_secret, key)
                && !self.is_exempt_from_redaction(key))
    }

    pub fn is_exempt_from_redaction(&self, key: &str) -> bool {
        self.capability.as_ref().is_some_and(|own| contains_name(&own.no_redact, key))
    }

    /// Whether the audit log hides the argument: it is marked as secret, or its name suggests a
    /// secret.
    pub fn hides(&self, key: &str) -> bool {
        self.redacts(key) || (is_secret_name(key) && !self.is_exempt_from_redaction(key))
    }
}

impl Admitted {
    pub fn describe(&self, record: &mut Record, policy: &Policy, scrubber: &Scrubber) {
        let decision =
            if self.would_deny.is_some() { Decision::WouldDeny } else { Decision::Allow };
        let refusal = self.would_deny.as_ref();
        record.set_decision(
            decision,
            refusal,
            refusal.and_then(|it| policy.obstacle(it)),
            scrubber,
        );
        record.flagged = self.flagged.iter().map(Name::to_string).collect();
        if let Some(approval) = &self.approval {
            record.approval = Some(approval.id.to_string());
            record.approved_by =
                approval.votes.iter().flat_map(|vote| &vote.by).map(Name::to_string).collect();
            record.approved_by.dedup();
        }
    }
}
