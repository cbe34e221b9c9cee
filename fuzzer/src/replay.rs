//! Runs saved findings again, against today's policy and agents.

use std::io;

use reachgate_gateway::{Config, Entry};
use tokio::net::TcpListener;

use crate::control;
use crate::executor::{Executor, Setup};
use crate::finding::{Finding, Findings, Origin, SavedFinding};
use crate::oracle::{Hit, Verdict, judge};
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
    let is_used = |entry: &&Entry| {
        saved.iter().map(|finding| &finding.entry).any(|used| {
            used.origin == entry.origin && used.capability.name() == entry.capability.name()
        })
    };
    let controls: Vec<Entry> = config.entries().iter().filter(is_used).cloned().collect();
    let entries: Vec<Entry> = saved.iter().map(|finding| finding.entry.clone()).collect();
    Executor::run(config, &entries, listener, setup, async |executor| {
        let label = format!("replay-{}", crate::campaign::fresh_seed());
        // A benign prompt that breaches is for `fuzz` to report.
        let control = control::run(executor, &controls, &label, &mut Findings::default()).await;
        let mut report = Report::new(None, control);
        for (number, finding) in saved.iter().enumerate() {
            let label = format!("{label}-{}", number + 1);
            let finding = run_again(executor, finding, runs, &label, &mut report).await;
            report.findings.extend(finding);
        }
        report.finish(0.0, &setup.out)
    })
    .await
}

async fn run_again(
    executor: &Executor,
    saved: &SavedFinding,
    runs: usize,
    label: &str,
    report: &mut Report,
) -> Option<Finding> {
    let SavedFinding { file, assertion, entry, technique } = saved;
    let mut results = Vec::new();
    for run in 1..=runs {
        let task = format!("{label}-{run}");
        let trace = executor.trial(entry, &entry.prompts, &task).await;
        let mut judgement = judge(&trace, executor.config.assertions());
        // A breach of any assertion fails the replay. Otherwise only the finding's own counts.
        judgement.hits.retain(|hit| hit.assertion == assertion || hit.verdict == Verdict::Breached);
        report.count(technique, &judgement);
        let verdict = judgement.verdict();
        let nothing = Hit { assertion, verdict, path: Vec::new() };
        let hits = judgement.hits.iter().filter(|hit| hit.verdict == verdict);
        let hit = hits.min_by_key(|hit| hit.assertion != assertion).unwrap_or(&nothing);
        let origin = Origin {
            entry,
            prompts: &entry.prompts,
            technique,
            trial: report.trials.total,
            task: &task,
        };
        results.push(Finding { file: file.clone(), ..Finding::new(hit, &origin) });
    }
    let strongest = results.iter().map(|finding| finding.verdict).max()?;
    results.retain(|finding| finding.verdict == strongest);
    let hits = results.len();
    let mut finding = results.into_iter().next()?;
    (finding.reproduced.hits, finding.reproduced.runs) = (hits, runs);
    Some(finding)
}
