//! `explain`: each step of a decision, with the line of the file that decides it.

use std::collections::HashMap;

use reachgate_core::account::{Ground, account};
use reachgate_core::call::EndUser;
use reachgate_core::record::{Decision, Record};
use reachgate_core::simulate::replay::{self, reached_policy};
use reachgate_core::simulate::{RecordSource, SimulatedDecision};
use reachgate_core::test_plan::CallQuery;
use reachgate_core::yaml::{Diagnostic, Node, Source};
use serde::Serialize;

use super::PolicyFile;
use super::steps::new_step;
use super::witness::Witness;
use crate::steps::{CallSummary, DecisionStep, StepOutcome};

/// The result of `explain`.
#[derive(Serialize)]
pub struct Explanation {
    /// The calls of the chain, up to the one that is explained: the last, or the first that is refused.
    pub path: Vec<CallSummary>,
    pub steps: Vec<DecisionStep>,
    /// The audit record, if the call came from the log.
    pub recorded: Option<Record>,
    /// For a recorded call: what stopped it, and what had allowed each hop.
    pub account: Vec<Ground>,
    pub notes: Vec<String>,
}

impl PolicyFile {
    /// Explains a hypothetical call. `user` is its subject and claims. `args` and the claims are
    /// JSON or YAML, and `request` is what the end user wrote.
    pub fn explain(
        &self,
        chain: &str,
        call: &str,
        (args, request): (Option<&str>, Option<&str>),
        user: (Option<&str>, Option<&str>),
    ) -> Result<Explanation, Diagnostic> {
        let (catalog, (subject, claims)) = (&self.enforced.catalog, user);
        let parse = |flag: &str, text: &str| {
            let node = Node::parse(&Source::new(flag, text))?;
            node.entries().map_err(|diagnostic| {
                diagnostic.help(r#"write an object, such as '{"name": "value"}'"#)
            })?;
            Ok::<_, Diagnostic>(node)
        };
        let mut query = CallQuery::new(chain, CallQuery::find_capability(call, catalog)?, catalog)?;
        query.args = args
            .map(|text| parse("--args", text))
            .transpose()?
            .map(|node| node.to_json().as_object().cloned().unwrap_or_default());
        if let Some(request) = request {
            query.set_request(request.into())?;
        }
        let claims = claims
            .map(|text| reachgate_core::test_plan::read_claims(&parse("--claims", text)?, catalog))
            .transpose()?;
        query.user =
            EndUser { subject: subject.map(str::to_owned), claims: claims.unwrap_or_default() };
        let witness = Witness::find(&self.enforced, &query, &|_| true);
        let mut explanation =
            self.build_explanation(&witness, &witness.evaluate_fresh(&self.enforced), None);
        if args.is_none() && explanation.path.iter().any(|hop| !hop.args.is_empty()) {
            explanation
                .notes
                .push("No --args were given, so the arguments shown were generated".to_owned());
        }
        Ok(explanation)
    }

    /// Explains a logged call: the recorded decision, and how the current file decides it. Returns
    /// `None` if the log has no such call.
    pub fn explain_recorded(
        &self,
        id: &str,
        log: RecordSource<'_>,
    ) -> std::io::Result<Option<Explanation>> {
        let Some(records) = read_call_chain(id, log)? else { return Ok(None) };
        let (Some(first), Some(last)) = (records.first(), records.last()) else { return Ok(None) };
        let account =
            || account(last, |id| records.iter().find(|it| it.call == id), Some(&self.policy));
        let record_only = |why: String| {
            Some(Explanation {
                path: Vec::new(),
                steps: Vec::new(),
                recorded: Some(last.clone()),
                account: account(),
                notes: vec![why],
            })
        };
        if !reached_policy(last) {
            return Ok(record_only(
                "This request used no capability, or was refused before any grant or rule was evaluated"
                    .to_owned(),
            ));
        }
        let steps = records
            .iter()
            .map(|record| replay::rebuild_call(&self.enforced, record).map(|(step, _)| step));
        let steps = match steps.collect::<Result<Vec<_>, _>>() {
            Ok(steps) if first.parent.is_none() => steps,
            Ok(_) => {
                return Ok(record_only(
                    "The first call of this chain is not in the log".to_owned(),
                ));
            }
            Err(uncertainty) => {
                return Ok(record_only(format!(
                    "These calls cannot be decided again: {uncertainty}"
                )));
            }
        };
        let user = EndUser { subject: first.subject.clone(), ..EndUser::default() };
        let witness = Witness { origin: first.caller.clone().unwrap_or_default(), user, steps };
        let results = witness.evaluate_fresh(&self.enforced);
        let is_same_policy = last.policy_version == self.policy.version
            || last.matches_policy_files(&self.policy.files_digest);
        let mut explanation = self.build_explanation(
            &witness,
            &results,
            Some(last).filter(|_| is_same_policy && results.len() == records.len()),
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
        let uncertainties = results.iter().zip(&records).filter_map(|(decided, record)| {
            replay::find_uncertainty(&self.enforced, record, decided)
        });
        explanation.notes.extend(
            uncertainties.take(1).map(|uncertainty| {
                format!("The steps may differ from what happened: {uncertainty}")
            }),
        );
        Ok(Some(Explanation { recorded: Some(last.clone()), account: account(), ..explanation }))
    }

    /// Builds the explanation of an evaluated chain. `recorded` supplies what a simulation lacks:
    /// the effect of rule state, and refusals from outside the policy.
    fn build_explanation(
        &self,
        witness: &Witness,
        results: &[SimulatedDecision],
        recorded: Option<&Record>,
    ) -> Explanation {
        let mut path: Vec<CallSummary> = results.iter().map(CallSummary::from).collect();
        if let Some((last, record)) = path.last_mut().zip(recorded).filter(|(last, record)| {
            record.rule.is_some()
                || last.rule.is_some()
                || (record.decision.stops_call() && !last.decision.stops_call())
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
        for (hop, record) in path.iter_mut().rev().zip(recorded) {
            hop.sources.clone_from(&record.sources);
        }
        let (mut steps, mut notes) = (Vec::new(), Vec::new());
        if let Some(((decided, earlier), summary)) = results.split_last().zip(path.last()) {
            steps = self.decision_steps(decided, earlier, summary, recorded);
            if summary.decision.stops_call()
                && steps
                    .iter()
                    .all(|step| matches!(step.verdict, StepOutcome::Pass | StepOutcome::Skip))
            {
                steps.push(new_step(
                    "gateway",
                    false,
                    summary.cause.clone().unwrap_or_default(),
                    [],
                ));
            }
        }
        if results.len() < witness.steps.len() {
            notes.push(format!(
                "The chain stops at hop {} of {}, so the steps shown are for that hop",
                results.len(),
                witness.steps.len()
            ));
        }
        if recorded.is_none()
            && steps.iter().any(|step| step.step == "rule" && step.verdict != StepOutcome::Skip)
        {
            notes.push("The rules were evaluated as if there had been no earlier calls".to_owned());
        }
        if self.is_observing() && path.last().is_some_and(|last| last.decision.stops_call()) {
            notes.push("The mode is `observe`, so a call that grants or rules refuse is still forwarded, and recorded as would_deny".to_owned());
        }
        Explanation { path, steps, recorded: None, account: Vec::new(), notes }
    }
}

/// Returns the call and the calls that led to it, oldest first. Only records of its own task are
/// held in memory.
fn read_call_chain(id: &str, log: RecordSource<'_>) -> std::io::Result<Option<Vec<Record>>> {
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
