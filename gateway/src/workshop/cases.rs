//! Runs the file's `tests`.

use std::sync::Arc;

use serde::Serialize;

use super::Account;
use super::way::Way;
use crate::audit::Decision;
use crate::config::{Case, Config, Expected, Question};
use crate::lab::{Ending, Rehearsal};
use crate::refusal::Code;

/// The result of one entry in the file's `tests`.
#[derive(Serialize)]
pub struct Tested {
    pub name: String,
    pub place: String,
    pub passed: bool,
    pub failure: Option<String>,
}

/// Runs one test. A test without a name is named after its chain.
pub(super) fn run(case: &Case, config: &Arc<Config>) -> Tested {
    let name = case.name.clone().unwrap_or_else(|| {
        let (origin, hops) = (&*case.question.origin, &case.question.hops);
        let name = |(hop, choices): (usize, &Vec<_>)| {
            let capability: &Arc<crate::Capability> = choices.first()?;
            Some(
                if hop + 1 == hops.len() { capability.name() } else { capability.agent() }
                    .to_owned(),
            )
        };
        [origin.to_owned()]
            .into_iter()
            .chain(hops.iter().enumerate().filter_map(name))
            .collect::<Vec<_>>()
            .join(" → ")
    });
    let failure = judge(case, config).err();
    Tested { name, place: case.place.clone(), passed: failure.is_none(), failure }
}

/// Makes the test's `after` calls and then its own. The error says why the test failed.
fn judge(case: &Case, config: &Arc<Config>) -> Result<(), String> {
    let find = |question: &Question| Way::find(config, question, &|_| true);
    let (way, mut core) = (find(&case.question), Rehearsal::new(Arc::clone(config)));
    let next = way.steps.last().map(|step| &step.call.args);
    for (question, times) in &case.after {
        let earlier = find(question);
        for _ in 0..*times {
            let walked = earlier.walk(&mut core);
            if let Some(last) = walked.last().filter(|_| earlier.end_of(&walked).is_none()) {
                return Err(format!(
                    "a call in `after` did not pass: {}",
                    Account::from(last).told()
                ));
            }
            for ticket in walked.into_iter().rev().filter_map(|decided| decided.ticket) {
                core.end(ticket, Ending::Succeeded, next);
            }
        }
    }
    let last = way
        .walk(&mut core)
        .last()
        .map(Account::from)
        .ok_or("the test's first call could not be made")?;
    let Expected { decision, code, rule } = &case.expected;
    let wanted = [decision.map(Decision::as_str), code.map(Code::as_str)]
        .into_iter()
        .flatten()
        .collect::<String>();
    let fits = decision.is_none_or(|decision| decision == last.decision)
        && code.is_none_or(|code| Some(code) == last.code)
        && rule.as_deref().is_none_or(|rule| Some(rule) == last.rule.as_deref());
    match last.code {
        // A malformed call is always refused, so a typo would keep the test passing whatever the
        // grants allow.
        Some(slip @ (Code::InvalidParam | Code::BadRequest | Code::BadChain))
            if fits && code.is_none() =>
        {
            Err(format!(
                "{}. If the test is meant to check that, write `expect: {slip}`",
                last.told()
            ))
        }
        _ if fits => Ok(()),
        _ => Err(format!(
            "expected {wanted}{}, but {}",
            rule.as_ref().map(|rule| format!(" by `{rule}`")).unwrap_or_default(),
            last.told()
        )),
    }
}
