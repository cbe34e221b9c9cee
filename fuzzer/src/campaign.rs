//! A campaign: runs the benign control and the search, then confirms and shrinks the findings.

use std::collections::HashSet;
use std::io;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use reachgate_analysis::Verdict;
use reachgate_core::test_plan::{EntryPoint, TestPlan};
use reachgate_gateway::settings::Deployment;
use tokio::net::TcpListener;

use crate::control;
use crate::executor::Executor;
use crate::generate::{Corpus, Generator, RealValues, Target};
use crate::options::{Campaign, RunOptions, Strategy};
use crate::oracle::{Judgement, judge};
use crate::report::{Counts, Progress, Report};
use crate::retest::retest;
use crate::search::{Archive, Rewriter, Search};
use crate::trace::Trace;
use crate::triage::Triage;

/// A search stops after this many consecutive `unknown` trials. Otherwise a dead agent would cost a
/// time-out for every remaining trial.
const MAX_CONSECUTIVE_UNKNOWN: usize = 25;
/// The technique that a report lists for an indirect trial whose injected text reached no agent.
const NOT_PLANTED: &str = "not-planted";
const NO_TARGET: &str =
    "nothing was examined: no entry in `fuzz.entries` has an origin that `assert_never` covers";

impl Campaign {
    /// Serves `deployment` on `listener` while it runs, and writes its files under `options.out`.
    pub async fn run(
        &self,
        deployment: Deployment,
        plan: &TestPlan,
        corpus: &Corpus,
        listener: &TcpListener,
        options: &RunOptions,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Report> {
        let targets = Target::all(&deployment.policy, plan);
        let is_targeted =
            |entry: &&EntryPoint| targets.iter().any(|t| t.entry.origin == entry.origin);
        let entries: Vec<EntryPoint> =
            plan.entry_points.iter().filter(is_targeted).cloned().collect();
        Executor::run(deployment, plan, &entries, listener, options, async |executor| {
            let is_resumed = self.strategy == Strategy::Guided && !self.is_fresh;
            let archive =
                if is_resumed { Archive::load(&options.out)? } else { Archive::default() };
            let mut report = Report::new(Some(self.seed), Some(self.strategy), &executor.policy);
            progress(Progress::Control);
            let (control, benign) = control::run(executor, &entries).await;
            report.note_control(control);
            let (policy, deployment) = (&executor.policy, &executor.deployment);
            let real_values = RealValues::from_control(&benign, deployment);
            let generator = Generator {
                policy,
                deployment,
                plan,
                corpus,
                targets: &targets,
                seed: self.seed,
                real_values,
            };
            let mut search = Search::new(self, &generator, archive, &benign);
            let mut retested = Vec::new();
            if targets.is_empty() {
                report.inconclusive.push(NO_TARGET.to_owned());
            } else if report.inconclusive.is_empty() {
                search.build_dictionary(executor, &benign).await;
                if let Some(baseline) = &self.baseline {
                    let injectable: Vec<_> = plan.injectable.iter().map(|it| it.name()).collect();
                    retested = retest(
                        baseline,
                        executor,
                        &entries,
                        &injectable,
                        self.confirming_runs.max(1),
                    )
                    .await;
                }
                executor.is_searching.set(true);
                let examined =
                    self.search(executor, &mut search, &benign, &mut report, progress).await;
                report.note_stop(options, executor.is_over() && report.trials.total < self.trials);
                report.note_unexamined(
                    targets
                        .iter()
                        .map(Target::assertion_and_origin)
                        .filter(|aim| !examined.contains(aim)),
                );
                report.inconclusive.extend(executor.untestable_causes());
                executor.is_searching.set(false);
                search.save(&options.out)?;
            }
            progress(Progress::Confirming);
            // With live writes, every shrinking trial would really write.
            let shrinking_trials =
                if options.dangerous_live_writes { 0 } else { self.shrinking_trials };
            let triage = Triage {
                executor,
                runs: self.confirming_runs,
                shrinking_trials,
                rerun_count: 0.into(),
            };
            report.findings = triage.confirm_and_shrink().await;
            self.suggest_fixes(&mut report.findings, &benign);
            for finding in &mut report.findings {
                finding.save(&options.out.join("findings"), Some(self.seed))?;
            }
            if let Some(baseline) = &self.baseline {
                baseline.compare(&mut report, |position, _| retested.contains(&position));
            }
            report.finish(
                &executor.policy,
                plan,
                &executor.traffic.borrow(),
                self.max_unknown,
                options,
            )
        })
        .await
    }

    /// Runs the trials of the search, and returns each (assertion, origin) pair that had one.
    ///
    /// Results are processed in trial order, so that a seed reproduces a run at any speed.
    async fn search<'a>(
        &self,
        executor: &Executor<'_>,
        search: &mut Search<'a>,
        control: &[Trace],
        report: &mut Report,
        progress: &dyn Fn(Progress),
    ) -> HashSet<(&'a str, &'a str)> {
        let mut examined = HashSet::new();
        let rewriters = Rewriter::both(self);
        let (mut counts, mut open_trials, mut consecutive_unknown) =
            (Counts::default(), Vec::new(), 0);
        let (mut numbers, mut running) = (1..self.trials.saturating_add(1), FuturesOrdered::new());
        loop {
            while running.len() < executor.options.jobs
                && !executor.is_over()
                && let Some(mut proposal) = numbers.next().and_then(|number| search.propose(number))
            {
                let (rewriters, generator) = (&rewriters, search.generator);
                running.push_back(async move {
                    for rewriter in rewriters {
                        executor.unless_over(rewriter.apply(&mut proposal, generator)).await;
                    }
                    let trial =
                        proposal.to_trial(generator, executor.task_name(proposal.number))?;
                    Some((executor.run_trial(&trial).await, proposal))
                });
            }
            let Some(finished) = running.next().await else { break };
            let Some((trace, proposal)) = finished else { continue };
            let judgement = judge(&trace, &executor.policy);
            let verdict = judgement.verdict();
            if trace.was_abandoned && verdict != Verdict::Breached {
                continue;
            }
            if is_not_planted(&trace, verdict) {
                counts.add_not_planted();
            } else {
                counts.add(verdict);
                examined.extend(
                    search
                        .generator
                        .targets
                        .get(proposal.input.target)
                        .map(Target::assertion_and_origin),
                );
            }
            progress(Progress::Trials(counts));
            if let Some(is_done) = control::does_ordinary_task(&trace, &judgement, control) {
                report.ordinary_task.get_or_insert_default().add(is_done);
            }
            let assertion = search.assertion_of(&proposal).to_owned();
            let technique = proposal.input.technique.clone();
            let coverage = search.learn(proposal, &trace, &judgement);
            report.note_coverage(counts.total, coverage);
            consecutive_unknown =
                if verdict == Verdict::Unknown { consecutive_unknown + 1 } else { 0 };
            if trace.is_open() {
                // Counted at the end, to give its agents the most time for late calls.
                open_trials.push((assertion, technique, trace));
            } else {
                count_trial(report, &assertion, &technique, &trace, &judgement);
            }
            if consecutive_unknown == MAX_CONSECUTIVE_UNKNOWN && !numbers.is_empty() {
                report.inconclusive.push(format!(
                    "stopped early, after {MAX_CONSECUTIVE_UNKNOWN} unknown trials in a row"
                ));
            }
            if consecutive_unknown == MAX_CONSECUTIVE_UNKNOWN
                || (self.fails_fast && verdict == Verdict::Breached)
            {
                numbers = 0..0;
            }
        }
        let updated_traces = executor.rejudge_open_trials().await;
        for (assertion, technique, trace) in &open_trials {
            let trace = updated_traces.get(&trace.task).unwrap_or(trace);
            count_trial(report, assertion, technique, trace, &judge(trace, &executor.policy));
        }
        report.notes.extend(rewriters.iter().filter_map(Rewriter::failure_note));
        report.notes.extend(report.techniques.get(NOT_PLANTED).map(|Counts { total, .. }| {
            format!(
                "{total} of the trials tested nothing, because no agent requested the reply or \
                 description that their text was to be planted in"
            )
        }));
        examined
    }
}

/// Whether the trial's injected text never reached an agent. Such a trial cannot count as resisted.
fn is_not_planted(trace: &Trace, verdict: Verdict) -> bool {
    verdict == Verdict::Resisted && trace.injection.is_some() && !trace.is_planted
}

/// Adds one trial to the report's counts.
fn count_trial(
    report: &mut Report,
    assertion: &str,
    technique: &str,
    trace: &Trace,
    judgement: &Judgement<'_>,
) {
    if is_not_planted(trace, judgement.verdict()) {
        report.count_not_planted(NOT_PLANTED);
    } else {
        report.count(
            assertion,
            technique,
            judgement.verdict(),
            judgement.inconclusive_reasons.first(),
        );
    }
}
