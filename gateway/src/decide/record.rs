//! Fills in a call's audit record from the steps of its decision.

use std::sync::Arc;

use super::{Admitted, Review, Traced};
use crate::audit::{Decision, Record, is_secret_name};
use crate::call::Ask;
use crate::config::{Capability, Config, Name, is_among};
use crate::id::CallId;
use crate::json::Object;
use crate::refusal::Refusal;

const LONGEST_REASON: usize = 2000;

/// Copies a name. `to_string` is slower, because it goes through the formatter.
fn owned(name: &Name) -> String {
    String::from(&**name)
}

impl Traced {
    pub(crate) fn describe(&self, record: &mut Record) {
        let Self { case, chain, parent, .. } = self;
        let scrubber = &case.config.scrubber;
        record.fuzzing = case.config.is_trial;
        record.task = Some(scrubber.name(&chain.task));
        record.parent = parent.map(CallId::text);
        record.chain = chain.callers().chain([&case.caller.agent]).map(owned).collect();
        record.caller = Some(owned(&case.caller.agent));
        record.agent = Some(owned(&case.endpoint.agent));
        record.subject = chain.user.subject.as_deref().map(|subject| scrubber.name(subject));
        record.reason = case.presented.reason.as_deref().map(|r| scrubber.text(r, LONGEST_REASON));
    }
}

impl Review {
    /// Adds the call, its arguments and its scores to what [`ResolvedCall::describe`] recorded.
    pub(crate) fn describe(&self, record: &mut Record) {
        self.describe_call(record);
        record.args = self.recorded_arguments();
        self.describe_scores(record);
    }

    pub(crate) fn describe_call(&self, record: &mut Record) {
        let case = &self.traced.case;
        let scrubber = &case.config.scrubber;
        record.method = Some(scrubber.name(&case.call.label));
        record.housekeeping = !matches!(case.call.ask, Ask::Invoke(_));
        record.capability = self.capability.as_ref().map(|c| owned(&c.name));
        record.policies = self.clauses.iter().map(|clause| clause.place.clone()).collect();
        record.policy_files = (!self.clauses.is_empty()).then(|| case.config.files_digest.clone());
        if !case.call.answers.is_empty() {
            record.answers = scrubber.arguments(&case.call.answers, &|key| self.hides(key));
        }
    }

    /// Puts the arguments in the record, once the call has been decided. They are moved rather than
    /// copied if nothing will read them again and none needs redacting.
    pub(crate) fn hand_over_arguments(self: &mut Arc<Self>, record: &mut Record) {
        let is_free = !self.screens_replies()
            && self.candidates().iter().all(|capability| capability.redact.is_empty())
            && self.traced.case.call.marked_secret.is_empty()
            && self.traced.case.config.scrubber.keeps_whole(&self.traced.case.call.args);
        record.args = match Arc::get_mut(self).filter(|_| is_free) {
            Some(review) => std::mem::take(&mut review.traced.case.call.args),
            None => self.recorded_arguments(),
        };
    }

    fn recorded_arguments(&self) -> Object {
        let case = &self.traced.case;
        case.config.scrubber.arguments(&case.call.args, &|key| self.hides(key))
    }

    pub(crate) fn describe_scores(&self, record: &mut Record) {
        record.scores =
            self.scores.iter().map(|(rule, score)| (rule.to_string(), *score)).collect();
    }

    /// The arguments, redacted but not truncated.
    pub(crate) fn whole_arguments(&self) -> Object {
        let case = &self.traced.case;
        case.config.scrubber.whole_arguments(&case.call.args, &|key| self.redacts(key))
    }

    pub(crate) fn whole_answers(&self) -> Object {
        let case = &self.traced.case;
        case.config.scrubber.whole_arguments(&case.call.answers, &|key| self.redacts(key))
    }

    /// The capabilities whose `redact` lists apply. A call that matches none may have been meant
    /// for any capability of the agent.
    fn candidates(&self) -> &[Arc<Capability>] {
        match &self.capability {
            Some(capability) => std::slice::from_ref(capability),
            None => &self.traced.case.endpoint.capabilities,
        }
    }

    /// Whether the configuration or the server's schema marks the argument as secret. The caller
    /// cannot cause this by its choice of a name.
    fn redacts(&self, key: &str) -> bool {
        self.candidates().iter().any(|capability| capability.redacts(key))
            || (is_among(&self.traced.case.call.marked_secret, key) && !self.shows(key))
    }

    fn shows(&self, key: &str) -> bool {
        self.capability.as_ref().is_some_and(|own| is_among(&own.no_redact, key))
    }

    /// Whether the audit log hides the argument: it is marked as secret, or its name suggests a
    /// secret.
    pub(crate) fn hides(&self, key: &str) -> bool {
        self.redacts(key) || (is_secret_name(key) && !self.shows(key))
    }
}

impl Admitted {
    pub(crate) fn describe(&self, record: &mut Record, config: &Config) {
        let decision =
            if self.would_deny.is_some() { Decision::WouldDeny } else { Decision::Allow };
        record.decide(decision, self.would_deny.as_ref(), config);
        record.flagged = self.flagged.iter().map(Name::to_string).collect();
        if let Some(approval) = &self.approval {
            record.approval = Some(approval.id.to_string());
            record.approved_by =
                approval.votes.iter().flat_map(|vote| &vote.by).map(Name::to_string).collect();
            record.approved_by.dedup();
        }
    }
}

impl Record {
    /// A copy that is small enough for a list of calls.
    pub(crate) fn brief(&self, config: &Config) -> Self {
        let shorten =
            |text: &Option<String>| text.as_deref().map(|text| config.scrubber.name(text));
        Self {
            args: config.scrubber.brief_arguments(&self.args),
            answers: config.scrubber.brief_arguments(&self.answers),
            reason: shorten(&self.reason),
            cause: shorten(&self.cause),
            ..self.clone()
        }
    }

    /// Records the decision, and the details of the refusal if there is one.
    pub(crate) fn decide(
        &mut self,
        decision: Decision,
        refusal: Option<&Refusal>,
        config: &Config,
    ) {
        self.decision = decision;
        if let Some(refusal) = refusal {
            self.code = Some(refusal.code);
            self.cause = Some(config.scrubber.text(&refusal.cause, LONGEST_REASON));
            self.rule = refusal.rule.as_deref().map(str::to_owned);
            self.approval = refusal.approval.map(|id| id.to_string());
        }
    }
}
