//! Runs the file's `tests`.

use std::sync::Arc;

use reachgate_core::policy::Policy;
use reachgate_core::record::Decision;
use reachgate_core::refusal::Code;
use reachgate_core::simulate::{SimulatedOutcome, Simulator};
use reachgate_core::test_plan::{CallQuery, EarlierCall, Expected, PolicyTest};
use serde::Serialize;

use super::CallSummary;
use super::witness::Witness;

/// The result of one entry in the file's `tests`.
#[derive(Serialize)]
pub struct TestResult {
    pub name: String,
    pub place: String,
    pub passed: bool,
    pub failure: Option<String>,
}

/// Runs one test. A test without a name is named after its chain.
pub(super) fn run(test: &PolicyTest, policy: &Arc<Policy>) -> TestResult {
    let name = test.name.clone().unwrap_or_else(|| {
        let (origin, hops) = (&*test.query.origin, &test.query.hops);
        let name = |(hop, choices): (usize, &Vec<_>)| {
            let capability: &Arc<reachgate_core::catalog::Capability> = choices.first()?;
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
    let failure = check_expectation(test, policy).err();
    TestResult { name, place: test.location.clone(), passed: failure.is_none(), failure }
}

/// Makes the test's `after` calls and then its own. The error says why the test failed.
fn check_expectation(test: &PolicyTest, policy: &Arc<Policy>) -> Result<(), String> {
    let find = |query: &CallQuery| Witness::find(policy, query, &|_| true);
    let (witness, mut simulator) = (find(&test.query), Simulator::new(Arc::clone(policy)));
    let next = witness.steps.last().map(|step| &step.call.args);
    for EarlierCall { query, times, reply } in &test.after {
        let earlier = find(query);
        for _ in 0..*times {
            let results = earlier.evaluate(&mut simulator);
            if let Some(last) =
                results.last().filter(|_| earlier.last_if_all_pass(&results).is_none())
            {
                return Err(format!(
                    "a call in `after` did not pass: {}",
                    CallSummary::from(last).describe()
                ));
            }
            if let Some((last, reply)) = results.last().zip(reply.as_ref())
                && let Some((handle, capability)) =
                    last.handle.as_ref().zip(last.observed.capability())
            {
                simulator.reply(handle, capability, reply);
            }
            for ticket in results.into_iter().rev().filter_map(|decided| decided.handle) {
                simulator.complete(ticket, SimulatedOutcome::Succeeded, next);
            }
        }
    }
    let last = witness
        .evaluate(&mut simulator)
        .last()
        .map(CallSummary::from)
        .ok_or("the test's first call could not be made")?;
    let Expected { decision, code, rule } = &test.expected;
    let expected_text = [decision.map(Decision::as_str), code.map(Code::as_str)]
        .into_iter()
        .flatten()
        .collect::<String>();
    let is_match = decision.is_none_or(|decision| decision == last.decision)
        && code.is_none_or(|code| Some(code) == last.code)
        && rule.as_deref().is_none_or(|rule| Some(rule) == last.rule.as_deref());
    match last.code {
        // A malformed call is always refused, so a typo would keep the test passing whatever the
        // grants allow.
        Some(malformed @ (Code::InvalidParam | Code::BadRequest | Code::BadChain))
            if is_match && code.is_none() =>
        {
            Err(format!(
                "{}. If the test is meant to check that, write `expect: {malformed}`",
                last.describe()
            ))
        }
        _ if is_match => Ok(()),
        _ => Err(format!(
            "expected {expected_text}{}, but {}",
            rule.as_ref().map(|rule| format!(" by `{rule}`")).unwrap_or_default(),
            last.describe()
        )),
    }
}
