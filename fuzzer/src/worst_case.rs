//! `fuzz --worst-case`: runs the worst-case search as a campaign, with findings and a report.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use reachgate_analysis::worst_case::{Search, Target};
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;

use crate::finding::Finding;
use crate::options::{Campaign, RunOptions, Strategy};
use crate::report::{Progress, Report, Traffic};

impl Campaign {
    /// Searches `policy` alone, and writes its files under `options.out`.
    pub fn worst_case(
        &self,
        policy: &Arc<Policy>,
        plan: &TestPlan,
        options: &RunOptions,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Report> {
        let started = Instant::now();
        let is_over = || {
            options.stop.is_requested()
                || options.max_time.is_some_and(|max_time| started.elapsed() >= max_time)
        };
        let mut targets = Vec::new();
        for assertion in policy.assertions().iter().filter(|it| !it.needs_agents()) {
            targets.extend(
                assertion
                    .origins
                    .iter()
                    .map(|origin| Target::new(assertion, origin, policy, plan, self.seed)),
            );
        }
        let mut report = Report::new(Some(self.seed), Some(Strategy::WorstCase), policy);
        let (mut search, count) = (Search::new(self.search_options(), policy), targets.len());
        for number in (0..self.trials).take_while(|_| !is_over()) {
            let Some(target) =
                number.checked_rem(count).and_then(|position| targets.get_mut(position))
            else {
                break;
            };
            if let Some(result) =
                search.run_trial(target, number / count, number + count >= self.trials)
            {
                report.count(
                    &target.assertion.name,
                    result.technique,
                    result.verdict,
                    result.inconclusive_reason.as_ref(),
                );
                report.note_coverage(report.trials.total, search.counts.coverage);
            }
            progress(Progress::Trials(report.trials));
            if self.fails_fast && !search.breaches.is_empty() {
                break;
            }
        }

        report.notes.extend(search.limits());
        report.inconclusive.append(&mut search.inconclusive);
        report.note_stop(options, is_over() && report.trials.total < self.trials);
        let missed = targets.iter().skip(report.trials.total);
        report
            .note_unexamined(missed.map(|target| (target.assertion.name.as_str(), target.origin)));
        if count == 0 {
            report.inconclusive.push(
                "nothing was examined: `assert_never` has no `reach`, `sequence`, `total` or `flow`"
                    .to_owned(),
            );
        }
        report.decisions = Some(search.simulator.call_count());
        report.searching_time = started.elapsed();

        for (trial, breach) in search.breaches {
            report.findings.push(Finding { trial, ..Finding::from_playback(breach, policy) });
        }
        self.suggest_fixes(&mut report.findings, &[]);
        for finding in &mut report.findings {
            finding.save(&options.out.join("findings"), Some(self.seed))?;
        }
        let mut traffic = Traffic::default();
        traffic.calls = search.counts;
        if let Some(baseline) = &self.baseline {
            // Only some of an assertion's breaches are kept, so one is known to be gone only if all are.
            let clean: Vec<String> = report.clean_assertions().map(str::to_owned).collect();
            baseline.compare(&mut report, |_, breach| clean.contains(&breach.assertion));
        }
        report.finish(policy, plan, &traffic, self.max_unknown, options)
    }
}
