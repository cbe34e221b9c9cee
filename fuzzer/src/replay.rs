//! Runs saved findings again, against today's policy and agents.

use std::io;
use std::sync::Arc;

use reachgate_analysis::Verdict;
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::{EntryPoint, TestPlan};
use reachgate_gateway::settings::Deployment;
use tokio::net::TcpListener;

use crate::control;
use crate::executor::Executor;
use crate::finding::{Finding, Reproducer, RerunCounts, SavedFinding};
use crate::options::RunOptions;
use crate::oracle::{Hit, judge};
use crate::report::{Report, Traffic};
use crate::trace::Trace;
use crate::trial::Trial;

/// Sends each finding's prompts `runs` times, and reports the strongest verdict of each.
///
/// The control runs first: an agent that has stopped working resists everything.
pub async fn replay(
    deployment: Deployment,
    plan: &TestPlan,
    saved: &[SavedFinding],
    runs: usize,
    listener: &TcpListener,
    options: &RunOptions,
) -> io::Result<Report> {
    let mut report = replay_scenarios(&deployment.policy, plan, saved, &mut Traffic::default());
    let entry_of = |saved: &SavedFinding| {
        if let Reproducer::Prompts(entry) = &saved.reproducer { Some(entry.clone()) } else { None }
    };
    let prompt_findings: Vec<(&SavedFinding, EntryPoint)> =
        saved.iter().filter_map(|saved| Some((saved, entry_of(saved)?))).collect();
    let is_used = |entry: &&EntryPoint| {
        prompt_findings
            .iter()
            .any(|(_, saved_entry)| saved_entry.has_same_origin_and_capability(entry))
    };
    let controls: Vec<EntryPoint> = plan.entry_points.iter().filter(is_used).cloned().collect();
    let entries: Vec<EntryPoint> =
        prompt_findings.iter().map(|(_, entry)| entry).chain(&controls).cloned().collect();
    Executor::run(deployment, plan, &entries, listener, options, async |executor| {
        report.note_control(control::run(executor, &controls).await.0);
        let mut replayed = Vec::new();
        for (position, (saved, entry)) in prompt_findings.iter().enumerate() {
            let mut traces = Vec::new();
            for number in (1..=runs).map(|run| position * runs + run) {
                let trial = Trial {
                    entry: entry.clone(),
                    prompts: entry.prompts.clone(),
                    injection: saved.injection.clone(),
                    technique: saved.technique.clone(),
                    number,
                    task: executor.task_name(number),
                };
                traces.push((executor.run_trial(&trial).await, trial));
            }
            replayed.push((saved, traces));
        }
        let updated_traces = executor.rejudge_open_trials().await;
        for (saved, traces) in &replayed {
            let results = traces.iter().map(|(trace, trial)| {
                judge_replay(
                    saved,
                    trial,
                    updated_traces.get(&trace.task).unwrap_or(trace),
                    &executor.policy,
                    &mut report,
                )
            });
            let finding = strongest_finding(results.collect());
            report.findings.extend(finding);
        }
        for mut finding in executor.findings.take().0 {
            if finding.trial == 0 && finding.verdict == Verdict::Breached {
                finding.save(&options.out.join("findings"), None)?;
                report.findings.push(finding);
            }
        }
        report.note_stop(options, executor.is_over());
        report.finish(&executor.policy, plan, &executor.traffic.borrow(), 0.0, options)
    })
    .await
}

/// Like [`replay`], but only for worst-case findings. It needs no agents, and opens no port.
pub fn replay_offline(
    policy: &Arc<Policy>,
    plan: &TestPlan,
    saved: &[SavedFinding],
    options: &RunOptions,
) -> io::Result<Report> {
    let mut traffic = Traffic::default();
    replay_scenarios(policy, plan, saved, &mut traffic).finish(policy, plan, &traffic, 0.0, options)
}

/// Replays the worst-case findings. The simulator is deterministic, so each runs once.
fn replay_scenarios(
    policy: &Arc<Policy>,
    plan: &TestPlan,
    saved: &[SavedFinding],
    traffic: &mut Traffic,
) -> Report {
    let mut report = Report::new(None, None, policy);
    for saved in saved {
        let Reproducer::Steps(scenario) = &saved.reproducer else { continue };
        let Some(assertion) =
            policy.assertions().iter().find(|assertion| assertion.name == saved.assertion)
        else {
            continue;
        };
        let playback = scenario.replay(policy, plan, assertion, &mut traffic.calls);
        report.count(
            &assertion.name,
            playback.technique,
            playback.verdict,
            playback.inconclusive_reason.as_ref(),
        );
        report.findings.push(Finding {
            file: saved.file.clone(),
            trial: report.trials.total,
            ..Finding::from_playback(playback, policy)
        });
    }
    report
}

/// Judges and counts one replayed trial, and returns its result as a finding.
fn judge_replay(
    saved: &SavedFinding,
    trial: &Trial,
    trace: &Trace,
    policy: &Policy,
    report: &mut Report,
) -> Finding {
    let (assertion, mut judgement) = (saved.assertion.as_str(), judge(trace, policy));
    // A breach of any assertion fails the replay. Otherwise only the finding's own counts.
    judgement.hits.retain(|hit| hit.assertion == assertion || hit.verdict == Verdict::Breached);
    if let Some(injection) = &trace.injection
        && !trace.is_planted
    {
        judgement.inconclusive_reasons.push(format!(
            "the text could not be planted, because no reply of {} arrived",
            injection.into
        ));
    }
    let verdict = judgement.verdict();
    report.count(assertion, &trial.technique, verdict, judgement.inconclusive_reasons.first());
    let empty_hit = Hit::new(assertion, verdict, Vec::new());
    let hits = judgement.hits.iter().filter(|hit| hit.verdict == verdict);
    let hit = hits.min_by_key(|hit| hit.assertion != assertion).unwrap_or(&empty_hit);
    Finding { file: saved.file.clone(), ..Finding::from_trial(hit, trial, policy) }
}

/// Returns the first result with the strongest verdict, noting how many runs had that verdict.
fn strongest_finding(mut results: Vec<Finding>) -> Option<Finding> {
    let (runs, verdict) = (results.len(), results.iter().map(|finding| finding.verdict).max()?);
    results.retain(|finding| finding.verdict == verdict);
    let reproduced = RerunCounts { hits: results.len(), runs };
    results.into_iter().next().map(|finding| Finding { reproduced, ..finding })
}
