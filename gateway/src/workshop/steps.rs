//! Breaks one decision into the steps that `explain` shows, each passed, failed or skipped.

use std::sync::Arc;

use super::PolicyFile;
use super::explain::{Account, Check, Mark};
use crate::audit::{Decision, Record};
use crate::lab::Decided;
use crate::policy::{Clause, Facts};
use crate::rules::{Rule, Then};

pub(super) fn check(
    step: &'static str,
    has_passed: bool,
    text: String,
    places: impl IntoIterator<Item = String>,
) -> Check {
    Check {
        step,
        verdict: if has_passed { Mark::Pass } else { Mark::Fail },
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
    pub(super) fn steps(
        &self,
        decided: &Decided,
        earlier: &[Decided],
        account: &Account,
        recorded: Option<&Record>,
    ) -> Vec<Check> {
        let (review, policy) = (&decided.sighting.0, &self.enforced.policy);
        let (origin, caller) = (&review.traced.chain.origin, &account.caller);
        let may_start = self.enforced.origins().any(|known| known == &**origin);
        let text = match (may_start, earlier.len()) {
            (false, _) => {
                format!("`{origin}` has no `starts_tasks`, so it may call only with a chain token")
            }
            (true, 0) => format!("`{origin}` may start a chain"),
            (true, hops) => format!("`{origin}` started the chain, and this is hop {}", hops + 1),
        };
        let mut steps = vec![check("chain", may_start, text, self.place_of_agent(origin))];
        let Some(facts) = review.facts() else {
            let case = &review.traced.case;
            let text =
                format!("`{}` matches no capability of `{}`", case.call.label, case.endpoint.agent);
            steps.push(check("classify", false, text, self.place_of_agent(&case.endpoint.agent)));
            return steps;
        };
        let name = facts.capability.name();
        let declared = self.declaration(name).map(|(node, _)| node);
        let effect = facts.capability.effect.as_str();
        steps.push(check(
            "classify",
            true,
            format!("{name}, with the effect `{effect}`"),
            self.place_of_capability(name),
        ));

        let permits: Vec<_> = policy.permits(caller, name).collect();
        let (has_grant, some) = (!permits.is_empty(), if permits.is_empty() { "no" } else { "a" });
        steps.push(check(
            "grant",
            has_grant,
            format!("{some} grant allows `{caller}` to make this call"),
            places(permits.iter().copied()),
        ));
        for hop in earlier {
            let (clauses, hop) = (&hop.sighting.0.clauses, Account::from(hop));
            let leading: Vec<_> =
                clauses.iter().filter(|clause| clause.onward.contains(name)).collect();
            let (verb, places) = if leading.is_empty() {
                ("may not", places(clauses))
            } else {
                ("may", places(leading.iter().copied()))
            };
            steps.push(check(
                "onward",
                !leading.is_empty(),
                format!("`{}` → {} {verb} lead to this call", hop.caller, hop.capability),
                places,
            ));
        }

        let fit = facts
            .capability
            .params
            .as_ref()
            .map(|params| params.check(facts.args, facts.capability));
        let place = declared.and_then(|node| node.place_of("params")).map(ToString::to_string);
        steps.push(match &fit {
            None => Check {
                verdict: Mark::Skip,
                ..check(
                    "parameters",
                    true,
                    "the capability has no `params`, so any arguments pass".to_owned(),
                    [],
                )
            },
            Some(Ok(())) => {
                check("parameters", true, "the arguments match `params`".to_owned(), place)
            }
            Some(Err(cause)) => check("parameters", false, cause.clone(), place),
        });
        if has_grant && fit.is_none_or(|fit| fit.is_ok()) {
            steps.extend(self.conditions(&facts));
        }
        let were_asked = account.rule.is_some() || !account.decision.stops();
        let rules = self.enforced.rules.iter().filter(|rule| rule.calls.contains(name));
        steps.extend(rules.map(|rule| self.rule(rule, &facts, account, were_asked, recorded)));
        steps
    }

    /// The step for the grants' conditions. `None` if an unconditional grant admits the call.
    fn conditions(&self, facts: &Facts<'_>) -> Option<Check> {
        let quoted = |clauses: &[Arc<Clause>]| match clauses {
            [only] if matches!(only.written, crate::policy::Written::Grant(Some(_))) => {
                let words =
                    only.condition().unwrap_or("").split_whitespace().collect::<Vec<_>>().join(" ");
                format!(": {}", crate::text::shortened(&words, 200))
            }
            _ => String::new(),
        };
        match self.enforced.policy.authorize(facts) {
            Ok(permits) if permits.iter().any(|permit| !permit.is_conditional()) => None,
            Ok(permits) => Some(check(
                "condition",
                true,
                format!("the condition holds{}", quoted(&permits)),
                places(&permits),
            )),
            Err(denial) => Some(check(
                "condition",
                false,
                denial.refusal.cause + &quoted(&denial.clauses),
                places(&denial.clauses),
            )),
        }
    }

    fn rule(
        &self,
        rule: &Rule,
        facts: &Facts<'_>,
        account: &Account,
        were_asked: bool,
        recorded: Option<&Record>,
    ) -> Check {
        let name = &*rule.name;
        let (verdict, text) = match account.rule.as_deref() {
            Some(objector) if objector == name => {
                let verdict =
                    if account.decision == Decision::Hold { Mark::Hold } else { Mark::Fail };
                (verdict, account.cause.clone().unwrap_or_default())
            }
            _ if !were_asked => {
                (Mark::Skip, "not evaluated, because the call was already refused".to_owned())
            }
            _ if rule
                .when
                .as_ref()
                .is_some_and(|when| when.holds(facts).is_ok_and(|holds| !holds)) =>
            {
                (Mark::Skip, "its `when` is false".to_owned())
            }
            _ if recorded
                .is_some_and(|record| record.flagged.iter().any(|flagged| flagged == name)) =>
            {
                (Mark::Pass, "the call broke this rule, which only logs".to_owned())
            }
            _ if matches!(rule.then, Then::Log) => (Mark::Pass, "this rule only logs".to_owned()),
            // When several rules deny a call, the refusal names only the one whose denial lasts
            // longest.
            Some(other) => (Mark::Skip, format!("the rule `{other}` decided the call")),
            None if recorded.is_some_and(|record| !record.approved_by.is_empty())
                && rule.terms().is_some() =>
            {
                (Mark::Pass, "an operator approved the call".to_owned())
            }
            None => (Mark::Pass, "this rule allows the call".to_owned()),
        };
        Check {
            verdict,
            ..check("rule", true, format!("`{name}`: {text}"), self.place_of_rule(name))
        }
    }
}
