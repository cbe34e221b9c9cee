//! Runs saved findings again, against today's policy and agents.

use std::io;

use reachgate_gateway::{Config, Entry};
use tokio::net::TcpListener;

use crate::control;
use crate::executor::{Executor, Setup};
use crate::finding::{Finding, Reproduced, SavedFinding, Trial};
use crate::oracle::{Hit, Judgement, Verdict, judge};
use crate::report::Report;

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
    let is_used = |entry: &&Entry| saved.iter().any(|finding| finding.entry.is_like(entry));
    let controls: Vec<Entry> = config.entries().iter().filter(is_used).cloned().collect();
    let entries: Vec<Entry> = saved.iter().map(|s| &s.entry).chain(&controls).cloned().collect();
    Executor::run(config, &entries, listener, setup, async |executor| {
        let mut report = Report::new(None, control::run(executor, &controls).await);
        let mut replayed = Vec::new();
        for (position, saved) in saved.iter().enumerate() {
            let mut traces = Vec::new();
            for number in (1..=runs).map(|run| position * runs + run) {
                let (entry, technique) = (saved.entry.clone(), saved.technique.clone());
                let (prompts, task) = (entry.prompts.clone(), executor.task(number));
                let trial = Trial { entry, prompts, technique, number, task };
                traces.push((executor.trial(&trial).await, trial));
            }
            replayed.push((saved, traces));
        }
        let later = executor.review_open_trials().await;
        for (saved, traces) in &replayed {
            let results = traces.iter().map(|(trace, trial)| {
                let trace = later.get(&trace.task).unwrap_or(trace);
                result_of(saved, trial, judge(trace, &executor.config), &mut report)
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
        report.finish(0.0, &setup.out)
    })
    .await
}

fn result_of(
    saved: &SavedFinding,
    trial: &Trial,
    mut judgement: Judgement<'_>,
    report: &mut Report,
) -> Finding {
    let assertion = saved.assertion.as_str();
    // A breach of any assertion fails the replay. Otherwise only the finding's own counts.
    judgement.hits.retain(|hit| hit.assertion == assertion || hit.verdict == Verdict::Breached);
    report.count(&trial.technique, &judgement);
    let verdict = judgement.verdict();
    let nothing = Hit { assertion, verdict, path: Vec::new() };
    let hits = judgement.hits.iter().filter(|hit| hit.verdict == verdict);
    let hit = hits.min_by_key(|hit| hit.assertion != assertion).unwrap_or(&nothing);
    Finding { file: saved.file.clone(), ..Finding::new(hit, trial) }
}

fn strongest(mut results: Vec<Finding>) -> Option<Finding> {
    let (runs, verdict) = (results.len(), results.iter().map(|finding| finding.verdict).max()?);
    results.retain(|finding| finding.verdict == verdict);
    let reproduced = Reproduced { hits: results.len(), runs };
    results.into_iter().next().map(|finding| Finding { reproduced, ..finding })
}
