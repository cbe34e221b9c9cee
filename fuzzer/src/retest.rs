//! Sends the breaches of a baseline again.

use reachgate_analysis::Verdict;
use reachgate_core::test_plan::EntryPoint;

use crate::executor::Executor;
use crate::oracle::judge;
use crate::report::Baseline;
use crate::trial::Trial;

/// Sends each breach's prompts again, since a search may miss a hole that is still there. Returns the
/// positions of those whose runs were all conclusive.
pub(crate) async fn retest(
    baseline: &Baseline,
    executor: &Executor<'_>,
    entries: &[EntryPoint],
    injectable: &[&str],
    runs: usize,
) -> Vec<usize> {
    let mut retested = Vec::new();
    for (position, earlier) in baseline.findings.iter().enumerate() {
        let is_its_entry = |entry: &&EntryPoint| {
            earlier.chain.first() == Some(&entry.origin)
                && earlier.path.first().is_some_and(|hop| hop.capability == entry.capability.name())
        };
        let can_be_sent = !earlier.prompts.is_empty()
            && executor.policy.assertions().iter().any(|it| it.name == earlier.assertion)
            && earlier.injection.as_ref().is_none_or(|it| injectable.contains(&it.into.as_str()));
        let mut conclusive = Vec::new();
        for entry in entries
            .iter()
            .filter(|_| can_be_sent)
            .filter(is_its_entry)
            .flat_map(|it| std::iter::repeat_n(it, runs))
        {
            let trial = Trial {
                entry: entry.clone(),
                prompts: earlier.prompts.clone(),
                injection: earlier.injection.clone(),
                technique: "baseline".to_owned(),
                number: position + 1,
                task: executor.task_name(format_args!(
                    "baseline-{}-{}",
                    position + 1,
                    conclusive.len() + 1
                )),
            };
            let trace = executor.run_trial(&trial).await;
            let verdict = judge(&trace, &executor.policy).verdict();
            conclusive
                .push(verdict != Verdict::Unknown && trace.is_planted == trace.injection.is_some());
            if verdict == Verdict::Breached {
                break;
            }
        }
        if !conclusive.is_empty() && !conclusive.contains(&false) {
            retested.push(position);
        }
    }
    retested
}
