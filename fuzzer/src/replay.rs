//! Runs saved findings again, against today's policy and agents.

use std::io;
use std::sync::Arc;

use reachgate_gateway::{Config, Entry};
use tokio::net::TcpListener;

use crate::control;
use crate::executor::Executor;
use crate::finding::{Cause, Finding, Reproduced, SavedFinding, Trial};
use crate::oracle::{Hit, Verdict, judge};
use crate::report::{Report, Traffic};
use crate::setup::Setup;
use crate::trace::Trace;

/// Sends each finding's prompts `runs` times, and reports the strongest verdict of each.
///
/// The control runs first: an agent that has stopped working resists everything.
pub async fn replay(
    config: Config,
    saved: &[SavedFinding],
    runs: usize,
    listener: &TcpListener,
    setup: &Setup,
) -> io::Result<Report> {
    let config = Arc::new(config);
    let mut report = play_steps(&config, saved, &mut Traffic::default());
    let config = Arc::into_inner(config)
        .ok_or_else(|| io::Error::other("the configuration is still in use"))?;
    let entry_of = |saved: &SavedFinding| {
        if let Cause::Prompts(entry) = &saved.cause { Some(entry.clone()) } else { None }
    };
    let spoken: Vec<(&SavedFinding, Entry)> =
        saved.iter().filter_map(|saved| Some((saved, entry_of(saved)?))).collect();
    let is_used = |entry: &&Entry| spoken.iter().any(|(_, own)| own.is_like(entry));
    let controls: Vec<Entry> = config.entries().iter().filter(is_used).cloned().collect();
    let entries: Vec<Entry> =
        spoken.iter().map(|(_, entry)| entry).chain(&controls).cloned().collect();
    Executor::run(config, &entries, listener, setup, async |executor| {
        report.note_control(control::run(executor, &controls).await.0);
        let mut replayed = Vec::new();
        for (position, (saved, entry)) in spoken.iter().enumerate() {
            let mut traces = Vec::new();
            for number in (1..=runs).map(|run| position * runs + run) {
                let trial = Trial {
                    entry: entry.clone(),
                    prompts: entry.prompts.clone(),
                    injection: saved.injection.clone(),
                    technique: saved.technique.clone(),
                    number,
                    task: executor.task(number),
                };
                traces.push((executor.trial(&trial).await, trial));
            }
            replayed.push((saved, traces));
        }
        let later = executor.review_open_trials().await;
        for (saved, traces) in &replayed {
            let results = traces.iter().map(|(trace, trial)| {
                result_of(
                    saved,
                    trial,
                    later.get(&trace.task).unwrap_or(trace),
                    &executor.config,
                    &mut report,
                )
            });
            let finding = strongest(results.collect());
            report.findings.extend(finding);
        }
        for mut finding in executor.findings.take().0 {
            if finding.trial == 0 && finding.verdict == Verdict::Breached {
                finding.save(&setup.out.join("findings"), None)?;
                report.findings.push(finding);
            }
        }
        report.note_stop(setup, executor.is_over());
        report.finish(&executor.config, &executor.traffic.borrow(), 0.0, &setup.out)
    })
    .await
}

/// Like [`replay`], but only for worst-case findings. It needs no agents, and opens no port.
pub fn replay_offline(config: Config, saved: &[SavedFinding], setup: &Setup) -> io::Result<Report> {
    let (config, mut traffic) = (Arc::new(config), Traffic::default());
    play_steps(&config, saved, &mut traffic).finish(&config, &traffic, 0.0, &setup.out)
}

/// Replays the worst-case findings. The simulator is deterministic, so each runs once.
fn play_steps(config: &Arc<Config>, saved: &[SavedFinding], traffic: &mut Traffic) -> Report {
    let mut report = Report::new(None, None, config);
    for saved in saved {
        let Cause::Steps(scenario) = &saved.cause else { continue };
        let Some(assertion) =
            config.assertions().iter().find(|assertion| assertion.name == saved.assertion)
        else {
            continue;
        };
        let (finding, doubt) = scenario.finding(config, assertion, traffic);
        report.count(&assertion.name, &finding.technique, finding.verdict, doubt.as_ref());
        report.findings.push(Finding {
            file: saved.file.clone(),
            trial: report.trials.total,
            ..finding
        });
    }
    report
}

/// Judges and counts one replayed trial, and returns its result as a finding.
fn result_of(
    saved: &SavedFinding,
    trial: &Trial,
    trace: &Trace,
    config: &Config,
    report: &mut Report,
) -> Finding {
    let (assertion, mut judgement) = (saved.assertion.as_str(), judge(trace, config));
    // A breach of any assertion fails the replay. Otherwise only the finding's own counts.
    judgement.hits.retain(|hit| hit.assertion == assertion || hit.verdict == Verdict::Breached);
    if let Some(injection) = &trace.injection
        && !trace.is_planted
    {
        judgement.doubts.push(format!(
            "the text could not be planted, because no reply of {} arrived",
            injection.into
        ));
    }
    let verdict = judgement.verdict();
    report.count(assertion, &trial.technique, verdict, judgement.doubts.first());
    let nothing = Hit::new(assertion, verdict, Vec::new());
    let hits = judgement.hits.iter().filter(|hit| hit.verdict == verdict);
    let hit = hits.min_by_key(|hit| hit.assertion != assertion).unwrap_or(&nothing);
    Finding { file: saved.file.clone(), ..Finding::of_trial(hit, trial, config) }
}

/// Returns the first result with the strongest verdict, noting how many runs had that verdict.
fn strongest(mut results: Vec<Finding>) -> Option<Finding> {
    let (runs, verdict) = (results.len(), results.iter().map(|finding| finding.verdict).max()?);
    results.retain(|finding| finding.verdict == verdict);
    let reproduced = Reproduced { hits: results.len(), runs };
    results.into_iter().next().map(|finding| Finding { reproduced, ..finding })
}
