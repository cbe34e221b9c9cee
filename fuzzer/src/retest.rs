//! Sends the breaches of a baseline again.

use reachgate_analysis::Verdict;
use reachgate_core::test_plan::EntryPoint;

use crate::baseline::Baseline;
use crate::executor::Executor;
use crate::finding::RerunCounts;
use crate::oracle::judge;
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
        let (mut conclusive, mut blocked) = (Vec::new(), 0);
        for entry in
            entries.iter().filter(|_| can_be_sent).filter(is_its_entry).flat_map(|it| {
                std::iter::repeat_n(it, runs_to_rule_out(earlier.reproduced).max(runs))
            })
        {
            let trial = Trial {
                entry: entry.clone(),
                prompts: earlier.prompts.clone(),
                injection: earlier.injection.clone(),
                technique: "baseline".to_owned(),
                number: earlier.trial,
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
            blocked += usize::from(verdict == Verdict::Blocked);
            if verdict == Verdict::Breached || blocked >= runs {
                break;
            }
        }
        if !conclusive.is_empty() && !conclusive.contains(&false) {
            retested.push(position);
        }
    }
    retested
}

/// How many quiet runs rule out, at 95% confidence, a breach that recurred as often as this one did.
fn runs_to_rule_out(RerunCounts { hits, runs }: RerunCounts) -> usize {
    const LOWEST_RATE: f64 = 0.1;
    let rate = (hits.min(runs) as f64 / (runs as f64 + 2.0)).max(LOWEST_RATE);
    (0.05_f64.ln() / (1.0 - rate).ln()).ceil() as usize
}

#[test]
fn a_breach_that_seldom_recurred_needs_more_quiet_runs() {
    assert_eq!([3, 1, 0].map(|hits| runs_to_rule_out(RerunCounts { hits, runs: 3 })), [4, 14, 29]);
}
