//! `explain`: each step of a decision, with the line of the file that it turns on.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use super::retrial::{self, is_for_the_policy};
use super::way::Way;
use super::{Log, PolicyFile};
use crate::audit::{Decision, Record};
use crate::config::Question;
use crate::json::Object;
use crate::lab::{Decided, EndUser};
use crate::policy::{Clause, Facts};
use crate::refusal::Code;
use crate::rules::{Rule, Then};
use crate::yaml::{Node, Problem, Source};

#[derive(Serialize)]
pub struct Explanation {
    /// The calls of the chain, up to the one that is explained: the last, or the first that is refused.
    pub path: Vec<Account>,
    pub steps: Vec<Check>,
    /// For a call from the log.
    pub recorded: Option<Record>,
    pub notes: Vec<String>,
}

/// One call and its decision.
#[derive(Clone, Serialize)]
pub struct Account {
    pub caller: String,
    pub capability: String,
    pub args: Object,
    pub decision: Decision,
    pub code: Option<Code>,
    pub cause: Option<String>,
    pub rule: Option<String>,
    pub policies: Vec<String>,
}

#[derive(Serialize)]
pub struct Check {
    pub step: &'static str,
    pub verdict: Mark,
    pub text: String,
    pub places: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Pass,
    Fail,
    Hold,
    /// It had no say.
    Skip,
}

impl From<&Decided> for Account {
    fn from(decided: &Decided) -> Self {
        let record = decided.record();
        let capability = record.target();
        let Record { caller, args, decision, code, cause, rule, policies, .. } = record;
        Self {
            caller: caller.unwrap_or_default(),
            capability,
            args,
            decision,
            code,
            cause,
            rule,
            policies,
        }
    }
}

impl Account {
    pub(super) fn told(&self) -> String {
        let Self { caller, capability, policies, .. } = self;
        let at = if policies.is_empty() || self.rule.is_some() {
            String::new()
        } else {
            format!(" ({})", policies.join(", "))
        };
        let by = self.rule.as_ref().map(|rule| format!(" by `{rule}`")).unwrap_or_default();
        match self.code.zip(self.cause.as_ref()) {
            Some((code, cause)) => format!("`{caller}` → {capability} got {code}{by}: {cause}{at}"),
            None => format!("`{caller}` → {capability} was allowed{at}"),
        }
    }
}

fn check(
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
    /// A call that has not been made. `args` and `claims` are JSON or YAML.
    pub fn explain(
        &self,
        chain: &str,
        call: &str,
        args: Option<&str>,
        user: (Option<&str>, Option<&str>),
    ) -> Result<Explanation, Problem> {
        let (catalog, (subject, claims)) = (&self.enforced.catalog, user);
        let parse = |flag: &str, text: &str| {
            let node = Node::parse(&Source::new(flag, text))?;
            node.entries().map_err(|problem| {
                problem.help(r#"write an object, such as '{"name": "value"}'"#)
            })?;
            Ok::<_, Problem>(node)
        };
        let mut question = Question::new(chain, Question::capability(call, catalog)?, catalog)?;
        question.args = args
            .map(|text| parse("--args", text))
            .transpose()?
            .map(|node| node.to_json().as_object().cloned().unwrap_or_default());
        let claims = claims
            .map(|text| crate::config::read_claims(&parse("--claims", text)?, catalog))
            .transpose()?;
        question.user =
            EndUser { subject: subject.map(str::to_owned), claims: claims.unwrap_or_default() };
        let way = Way::find(&self.enforced, &question, &|_| true);
        let mut explanation = self.narrate(&way, &way.walk_afresh(&self.enforced), None);
        if args.is_none() && explanation.path.iter().any(|hop| !hop.args.is_empty()) {
            explanation.notes.push("No --args were given, so these were made up to fit".to_owned());
        }
        Ok(explanation)
    }

    /// A call of the log, as it was decided and as today's file decides it. `None` if it is not there.
    pub fn explain_recorded(&self, id: &str, log: Log<'_>) -> std::io::Result<Option<Explanation>> {
        let Some(records) = lineage(id, log)? else { return Ok(None) };
        let (Some(first), Some(last)) = (records.first(), records.last()) else { return Ok(None) };
        let alone = |why: String| {
            Some(Explanation {
                path: Vec::new(),
                steps: Vec::new(),
                recorded: Some(last.clone()),
                notes: vec![why],
            })
        };
        if !is_for_the_policy(last) {
            return Ok(alone(
                "It used no capability, or was refused before any grant or rule was asked"
                    .to_owned(),
            ));
        }
        let steps = records
            .iter()
            .map(|record| retrial::recalled(&self.enforced, record).map(|(step, _)| step));
        let steps = match steps.collect::<Result<Vec<_>, _>>() {
            Ok(steps) if first.parent.is_none() => steps,
            Ok(_) => return Ok(alone("The start of its chain is not in the log".to_owned())),
            Err(doubt) => {
                return Ok(alone(format!("These calls cannot be decided again: {doubt}")));
            }
        };
        let user = EndUser { subject: first.subject.clone(), ..EndUser::default() };
        let way = Way { origin: first.caller.clone().unwrap_or_default(), user, steps };
        let walked = way.walk_afresh(&self.enforced);
        let is_same_policy = last.policy_version == self.config.version;
        let mut explanation = self.narrate(
            &way,
            &walked,
            Some(last).filter(|_| is_same_policy && walked.len() == records.len()),
        );
        // No stand-in is shown for a value that the log hides.
        explanation
            .path
            .iter_mut()
            .zip(&records)
            .for_each(|(hop, record)| hop.args.clone_from(&record.args));
        if !is_same_policy {
            explanation
                .notes
                .push("The file has changed since this call, and the steps are today's".to_owned());
        }
        let doubts = walked
            .iter()
            .zip(&records)
            .filter_map(|(decided, record)| retrial::doubt(&self.enforced, record, decided));
        explanation.notes.extend(
            doubts.take(1).map(|doubt| format!("The steps may differ from what happened: {doubt}")),
        );
        Ok(Some(Explanation { recorded: Some(last.clone()), ..explanation }))
    }

    /// `recorded` knows what the rules remembered, and what else stopped the call.
    fn narrate(&self, way: &Way, walked: &[Decided], recorded: Option<&Record>) -> Explanation {
        let mut path: Vec<Account> = walked.iter().map(Account::from).collect();
        if let Some((last, record)) = path.last_mut().zip(recorded).filter(|(last, record)| {
            record.rule.is_some()
                || last.rule.is_some()
                || (record.decision.stops() && !last.decision.stops())
        }) {
            let is_refused = record.decision != Decision::Allow;
            last.decision = if record.decision == Decision::WouldDeny {
                Decision::Deny
            } else {
                record.decision
            };
            (last.code, last.cause, last.rule) = (
                record.code.filter(|_| is_refused),
                record.cause.clone().filter(|_| is_refused),
                record.rule.clone(),
            );
        }
        let (mut steps, mut notes) = (Vec::new(), Vec::new());
        if let Some(((decided, earlier), account)) = walked.split_last().zip(path.last()) {
            steps = self.steps(decided, earlier, account, recorded);
            if account.decision.stops()
                && steps.iter().all(|step| matches!(step.verdict, Mark::Pass | Mark::Skip))
            {
                steps.push(check("gateway", false, account.cause.clone().unwrap_or_default(), []));
            }
        }
        if walked.len() < way.steps.len() {
            notes.push(format!(
                "The chain stops at hop {} of {}, so the steps are that hop's",
                walked.len(),
                way.steps.len()
            ));
        }
        if recorded.is_none()
            && steps.iter().any(|step| step.step == "rule" && step.verdict != Mark::Skip)
        {
            notes.push("The rules were asked as if no call had come before".to_owned());
        }
        if self.is_observing() && path.last().is_some_and(|last| last.decision.stops()) {
            notes.push("The mode is `observe`, in which what grants or rules refuse is forwarded and recorded as would_deny".to_owned());
        }
        Explanation { path, steps, recorded: None, notes }
    }

    /// Goes on after a refusal wherever it can, so that one look shows all that would have to change.
    fn steps(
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
            (false, _) => format!(
                "`{origin}` has no `starts_tasks`, so it may call only with the token of a chain"
            ),
            (true, 0) => format!("`{origin}` may start a chain"),
            (true, hops) => format!("`{origin}` started it, and this is hop {}", hops + 1),
        };
        let mut steps = vec![check("chain", may_start, text, self.place_of_agent(origin))];
        let Some(facts) = review.facts() else {
            let case = &review.traced.case;
            let text =
                format!("`{}` fits no capability of `{}`", case.call.label, case.endpoint.agent);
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
            format!("{some} grant allows it to `{caller}`"),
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
                format!("`{}` → {} {verb} lead to it", hop.caller, hop.capability),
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
                ..check("parameters", true, "it declares none, so any pass".to_owned(), [])
            },
            Some(Ok(())) => check("parameters", true, "they fit".to_owned(), place),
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
                format!("it holds{}", quoted(&permits)),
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
                (Mark::Skip, "not asked, since the call was refused before".to_owned())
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
                (Mark::Pass, "broken, and only logged".to_owned())
            }
            _ if matches!(rule.then, Then::Log) => (Mark::Pass, "it only logs".to_owned()),
            // A refusal names only the objection that lasts longest.
            Some(other) => (Mark::Skip, format!("`{other}` decided")),
            None if recorded.is_some_and(|record| !record.approved_by.is_empty())
                && rule.terms().is_some() =>
            {
                (Mark::Pass, "an operator approved the call".to_owned())
            }
            None => (Mark::Pass, "no objection".to_owned()),
        };
        Check {
            verdict,
            ..check("rule", true, format!("`{name}`: {text}"), self.place_of_rule(name))
        }
    }
}

/// The call and those that led to it, the first first. Only its own task is ever held in memory.
fn lineage(id: &str, log: Log<'_>) -> std::io::Result<Option<Vec<Record>>> {
    let mut wanted = None;
    log(&mut |record| {
        wanted = wanted.take().or_else(|| (record.call == id).then(|| record.clone()))
    })?;
    let Some(last) = wanted else { return Ok(None) };
    let mut earlier = HashMap::new();
    if last.parent.is_some() {
        log(&mut |record| {
            if record.task == last.task
                && record.chain.len() < last.chain.len()
                && last.chain.starts_with(&record.chain)
            {
                earlier.insert(record.call.clone(), record.clone());
            }
        })?;
    }
    let mut records: Vec<Record> =
        std::iter::successors(Some(last), |record| earlier.remove(record.parent.as_ref()?))
            .collect();
    records.reverse();
    Ok(Some(records))
}
