//! `explain`: each step of a decision, with the line of the file that decides it.

use std::collections::HashMap;

use serde::Serialize;

use super::retrial::{self, is_for_the_policy};
use super::steps::check;
use super::way::Way;
use super::{Log, PolicyFile};
use crate::audit::{Decision, Record};
use crate::config::Question;
use crate::json::Object;
use crate::lab::{Decided, EndUser};
use crate::refusal::Code;
use crate::yaml::{Node, Problem, Source};

/// The result of `explain`.
#[derive(Serialize)]
pub struct Explanation {
    /// The calls of the chain, up to the one that is explained: the last, or the first that is refused.
    pub path: Vec<Account>,
    pub steps: Vec<Check>,
    /// The audit record, if the call came from the log.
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

/// One step of a decision, with the places in the file that it depends on.
#[derive(Serialize)]
pub struct Check {
    pub step: &'static str,
    pub verdict: Mark,
    pub text: String,
    pub places: Vec<String>,
}

/// The outcome of one step of a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Pass,
    Fail,
    Hold,
    /// The step did not affect the decision.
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
    /// Describes the call and its decision in one line.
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

impl PolicyFile {
    /// Explains a hypothetical call. `user` is its subject and claims. `args` and the claims are
    /// JSON or YAML.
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
            explanation
                .notes
                .push("No --args were given, so the arguments shown were generated".to_owned());
        }
        Ok(explanation)
    }

    /// Explains a logged call: the recorded decision, and how the current file decides it. Returns
    /// `None` if the log has no such call.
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
                "This request used no capability, or was refused before any grant or rule was evaluated"
                    .to_owned(),
            ));
        }
        let steps = records
            .iter()
            .map(|record| retrial::recalled(&self.enforced, record).map(|(step, _)| step));
        let steps = match steps.collect::<Result<Vec<_>, _>>() {
            Ok(steps) if first.parent.is_none() => steps,
            Ok(_) => return Ok(alone("The first call of this chain is not in the log".to_owned())),
            Err(doubt) => {
                return Ok(alone(format!("These calls cannot be decided again: {doubt}")));
            }
        };
        let user = EndUser { subject: first.subject.clone(), ..EndUser::default() };
        let way = Way { origin: first.caller.clone().unwrap_or_default(), user, steps };
        let walked = way.walk_afresh(&self.enforced);
        let is_same_policy = last.policy_version == self.config.version
            || last.is_of_files(&self.config.files_digest);
        let mut explanation = self.narrate(
            &way,
            &walked,
            Some(last).filter(|_| is_same_policy && walked.len() == records.len()),
        );
        // Show the logged arguments, not the placeholders that were generated for redacted values.
        for (hop, record) in explanation.path.iter_mut().zip(&records) {
            hop.args.clone_from(&record.args);
        }
        if !is_same_policy {
            explanation.notes.push(
                "The file has changed since this call, and the steps shown use the current file"
                    .to_owned(),
            );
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

    /// Builds the explanation of an evaluated chain. `recorded` supplies what a simulation lacks:
    /// the effect of rule state, and refusals from outside the policy.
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
                "The chain stops at hop {} of {}, so the steps shown are for that hop",
                walked.len(),
                way.steps.len()
            ));
        }
        if recorded.is_none()
            && steps.iter().any(|step| step.step == "rule" && step.verdict != Mark::Skip)
        {
            notes.push("The rules were evaluated as if there had been no earlier calls".to_owned());
        }
        if self.is_observing() && path.last().is_some_and(|last| last.decision.stops()) {
            notes.push("The mode is `observe`, so a call that grants or rules refuse is still forwarded, and recorded as would_deny".to_owned());
        }
        Explanation { path, steps, recorded: None, notes }
    }
}

/// Returns the call and the calls that led to it, oldest first. Only records of its own task are
/// held in memory.
fn lineage(id: &str, log: Log<'_>) -> std::io::Result<Option<Vec<Record>>> {
    let mut wanted = None;
    log(&mut |record| {
        if wanted.is_none() && record.call == id {
            wanted = Some(record.clone());
        }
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
