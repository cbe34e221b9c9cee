//! Breaks one decision into the steps that `explain` shows, each passed, failed or skipped.

use std::sync::Arc;

use reachgate_core::cedar::{Clause, Facts};
use reachgate_core::json::Object;
use reachgate_core::record::{Decision, Record};
use reachgate_core::refusal::Code;
use reachgate_core::rules::{Rule, Then};
use reachgate_core::simulate::SimulatedDecision;
use reachgate_core::sources::ValueSource;
use serde::Serialize;

use super::PolicyFile;

/// One call and its decision.
#[derive(Clone, Serialize)]
pub struct CallSummary {
    pub caller: String,
    pub capability: String,
    pub args: Object,
    pub decision: Decision,
    pub code: Option<Code>,
    pub cause: Option<String>,
    pub rule: Option<String>,
    pub policies: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<ValueSource>,
}

/// One step of a decision, with the places in the file that it depends on.
#[derive(Serialize)]
pub struct DecisionStep {
    pub step: &'static str,
    pub verdict: StepOutcome,
    pub text: String,
    pub places: Vec<String>,
}

/// The outcome of one step of a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepOutcome {
    Pass,
    Fail,
    Hold,
    /// The step did not affect the decision.
    Skip,
}

impl From<&SimulatedDecision> for CallSummary {
    fn from(decided: &SimulatedDecision) -> Self {
        let record = decided.to_record();
        let capability = record.target();
        let Record { caller, args, decision, code, cause, rule, policies, sources, .. } = record;
        Self {
            caller: caller.unwrap_or_default(),
            capability,
            args,
            decision,
            code,
            cause,
            rule,
            policies,
            sources,
        }
    }
}

impl CallSummary {
    /// Describes the call and its decision in one line.
    pub(super) fn describe(&self) -> String {
        let Self { caller, capability, policies, .. } = self;
        let at = if policies.is_empty() || self.rule.is_some() {
            String::new()
        } else {
            format!(" ({})", policies.join(", "))
        };
        let by = self.rule.as_ref().map(|rule| format!(" by `{rule}`")).unwrap_or_default();
        match self.code.zip(self.cause.as_ref()) {
            Some((code, cause)) => {
                let untrusted = self.sources.iter().find(|source| !source.untrusted_by.is_empty());
                let source = untrusted.map(|it| format!(". {}", it.describe())).unwrap_or_default();
                format!("`{caller}` → {capability} got {code}{by}: {cause}{at}{source}")
            }
            None => format!("`{caller}` → {capability} was allowed{at}"),
        }
    }
}

pub(super) fn new_step(
    step: &'static str,
    has_passed: bool,
    text: String,
    places: impl IntoIterator<Item = String>,
) -> DecisionStep {
    DecisionStep {
        step,
        verdict: if has_passed { StepOutcome::Pass } else { StepOutcome::Fail },
        text,
        places: places.into_iter().collect(),
    }
}

fn places<'a>(clauses: impl IntoIterator<Item = &'a Arc<Clause>>) -> Vec<String> {
    clauses.into_iter().map(|clause| clause.place.clone()).collect()
}

impl PolicyFile {
    /// Lists the steps of a decision. It continues past a refusal where it can, so that the user
    /// sees everything that would have to change.
    pub(super) fn decision_steps(
        &self,
        decided: &SimulatedDecision,
        earlier: &[SimulatedDecision],
        summary: &CallSummary,
        recorded: Option<&Record>,
    ) -> Vec<DecisionStep> {
        let (evaluation, policy) = (&decided.observed.0, &self.enforced.authorizer);
        let (origin, caller) = (&evaluation.resolved.chain.origin, &summary.caller);
        let may_start = self.enforced.origins().any(|known| known == &**origin);
        let text = match (may_start, earlier.len()) {
            (false, _) => {
                format!("`{origin}` has no `starts_tasks`, so it may call only with a chain token")
            }
            (true, 0) => format!("`{origin}` may start a chain"),
            (true, hops) => format!("`{origin}` started the chain, and this is hop {}", hops + 1),
        };
        let mut steps = vec![new_step("chain", may_start, text, self.place_of_agent(origin))];
        let Some(facts) = evaluation.facts() else {
            let request = &evaluation.resolved.request;
            let text = format!(
                "`{}` matches no capability of `{}`",
                request.call.label, request.endpoint.agent
            );
            steps.push(new_step(
                "classify",
                false,
                text,
                self.place_of_agent(&request.endpoint.agent),
            ));
            return steps;
        };
        let name = facts.capability.name();
        let declared = self.declaration(name).map(|(node, _)| node);
        let effect = facts.capability.effect.as_str();
        steps.push(new_step(
            "classify",
            true,
            format!("{name}, with the effect `{effect}`"),
            self.place_of_capability(name),
        ));

        let permits: Vec<_> = policy.permits(caller, name).collect();
        let (has_grant, article) =
            (!permits.is_empty(), if permits.is_empty() { "no" } else { "a" });
        steps.push(new_step(
            "grant",
            has_grant,
            format!("{article} grant allows `{caller}` to make this call"),
            places(permits.iter().copied()),
        ));
        for hop in earlier {
            let (clauses, hop) = (&hop.observed.0.clauses, CallSummary::from(hop));
            let leading: Vec<_> =
                clauses.iter().filter(|clause| clause.onward.contains(name)).collect();
            let (verb, places) = if leading.is_empty() {
                ("may not", places(clauses))
            } else {
                ("may", places(leading.iter().copied()))
            };
            steps.push(new_step(
                "onward",
                !leading.is_empty(),
                format!("`{}` → {} {verb} lead to this call", hop.caller, hop.capability),
                places,
            ));
        }

        let validation = facts
            .capability
            .params
            .as_ref()
            .map(|params| params.check(facts.args, facts.capability));
        let place = declared.and_then(|node| node.key_location("params")).map(ToString::to_string);
        steps.push(match &validation {
            None => DecisionStep {
                verdict: StepOutcome::Skip,
                ..new_step(
                    "parameters",
                    true,
                    "the capability has no `params`, so any arguments pass".to_owned(),
                    [],
                )
            },
            Some(Ok(())) => {
                new_step("parameters", true, "the arguments match `params`".to_owned(), place)
            }
            Some(Err(cause)) => new_step("parameters", false, cause.clone(), place),
        });
        if has_grant && validation.is_none_or(|validation| validation.is_ok()) {
            steps.extend(self.condition_step(&facts));
        }
        let rules_ran = summary.rule.is_some() || !summary.decision.stops_call();
        let rules = self.enforced.rules.iter().filter(|rule| rule.calls.contains(name));
        steps.extend(rules.map(|rule| self.rule_step(rule, &facts, summary, rules_ran, recorded)));
        steps.extend(summary.sources.iter().map(|source| {
            let verdict = match summary.decision {
                _ if source.untrusted_by.is_empty() => StepOutcome::Pass,
                Decision::Hold => StepOutcome::Hold,
                Decision::Allow => StepOutcome::Skip,
                Decision::Deny | Decision::WouldDeny => StepOutcome::Fail,
            };
            DecisionStep { verdict, ..new_step("source", true, source.describe(), []) }
        }));
        steps
    }

    /// The step for the grants' conditions. `None` if an unconditional grant admits the call.
    fn condition_step(&self, facts: &Facts<'_>) -> Option<DecisionStep> {
        let quoted = |clauses: &[Arc<Clause>]| match clauses {
            [only] if matches!(only.source, reachgate_core::cedar::ClauseSource::Grant(_)) => {
                let words = only.describe_conditions();
                format!(": {}", reachgate_core::text::truncate(&words, 200))
            }
            _ => String::new(),
        };
        match self.enforced.authorizer.authorize(facts) {
            Ok(permits) if permits.iter().any(|permit| !permit.is_conditional()) => None,
            Ok(permits) => Some(new_step(
                "condition",
                true,
                format!("the condition holds{}", quoted(&permits)),
                places(&permits),
            )),
            Err(denial) => Some(new_step(
                "condition",
                false,
                denial.refusal.cause + &quoted(&denial.clauses),
                places(&denial.clauses),
            )),
        }
    }

    fn rule_step(
        &self,
        rule: &Rule,
        facts: &Facts<'_>,
        summary: &CallSummary,
        rules_ran: bool,
        recorded: Option<&Record>,
    ) -> DecisionStep {
        let name = &*rule.name;
        let (verdict, text) = match summary.rule.as_deref() {
            Some(deciding_rule) if deciding_rule == name => {
                let verdict = if summary.decision == Decision::Hold {
                    StepOutcome::Hold
                } else {
                    StepOutcome::Fail
                };
                (verdict, summary.cause.clone().unwrap_or_default())
            }
            _ if !rules_ran => (
                StepOutcome::Skip,
                "not evaluated, because the call was already refused".to_owned(),
            ),
            _ if rule
                .when
                .as_ref()
                .is_some_and(|when| when.holds(facts).is_ok_and(|holds| !holds)) =>
            {
                (StepOutcome::Skip, "its `when` is false".to_owned())
            }
            _ if recorded
                .is_some_and(|record| record.flagged.iter().any(|flagged| flagged == name)) =>
            {
                (StepOutcome::Pass, "the call broke this rule, which only logs".to_owned())
            }
            _ if matches!(rule.then, Then::Log) => {
                (StepOutcome::Pass, "this rule only logs".to_owned())
            }
            // When several rules deny a call, the refusal names only the one whose denial lasts
            // longest.
            Some(other) => (StepOutcome::Skip, format!("the rule `{other}` decided the call")),
            None if recorded.is_some_and(|record| !record.approved_by.is_empty())
                && rule.approval_settings().is_some() =>
            {
                (StepOutcome::Pass, "a person approved the call".to_owned())
            }
            None => (StepOutcome::Pass, "this rule allows the call".to_owned()),
        };
        DecisionStep {
            verdict,
            ..new_step("rule", true, format!("`{name}`: {text}"), self.policy.place_of_rule(name))
        }
    }
}
