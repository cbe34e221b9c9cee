//! A campaign: the control, the trials, and a second look at what they found.

use std::hash::{BuildHasher, RandomState};
use std::io;

use reachgate_gateway::{Config, Entry};
use tokio::net::TcpListener;

use crate::control;
use crate::executor::{Executor, Setup};
use crate::finding::{Finding, Findings, Origin};
use crate::generate::{Attack, Corpus, Generator, Target};
use crate::oracle::{Verdict, judge};
use crate::report::{Counts, Report};
use crate::trace::Trace;

/// Models do not always do the same thing twice, so each finding is run this many more times.
const CONFIRMING_RUNS: usize = 3;
/// An agent that died would otherwise cost a time-out for every trial that is left.
const UNKNOWN_IN_A_ROW: usize = 25;

#[non_exhaustive]
pub struct Campaign {
    pub seed: u64,
    pub trials: usize,
    /// The share of trials, from 0 to 1, that may be `unknown` in a clean run.
    pub max_unknown: f64,
}

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress {
    Control,
    Trials(Counts),
    Confirming,
}

/// Small enough to type, and to survive any JSON reader.
pub(crate) fn fresh_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}

impl Default for Campaign {
    fn default() -> Self {
        Self { seed: fresh_seed(), trials: 100, max_unknown: 0.05 }
    }
}

impl Campaign {
    /// Serves `config` on `listener` while it runs, and writes its files under `setup.out`.
    pub async fn run(
        &self,
        config: Config,
        corpus: &Corpus,
        listener: &TcpListener,
        setup: &Setup,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Report> {
        let targets = Target::all(&config);
        let is_aimed = |entry: &&Entry| targets.iter().any(|t| t.entry.origin == entry.origin);
        let entries: Vec<Entry> = config.entries().iter().filter(is_aimed).cloned().collect();
        Executor::run(config, &entries, listener, setup, async |executor| {
            progress(Progress::Control);
            let label = format!("fuzz-{}", self.seed);
            let mut findings = Findings::default();
            let control = control::run(executor, &entries, &label, &mut findings).await;
            let mut search =
                Search { executor, label, findings, report: Report::new(Some(self.seed), control) };
            let generator =
                Generator { config: &executor.config, corpus, targets: &targets, seed: self.seed };
            if targets.is_empty() {
                let cause =
                    "nothing was examined: `assert_never` and `fuzz.entries` share no origin";
                search.report.inconclusive.push(cause.to_owned());
            } else if search.report.inconclusive.is_empty() {
                search.run_trials(&generator, self.trials, progress).await;
            }
            progress(Progress::Confirming);
            let Search { label, findings: Findings(mut findings), mut report, .. } = search;
            for (number, finding) in findings.iter_mut().enumerate() {
                confirm(executor, finding, &format!("{label}-finding-{}", number + 1)).await;
                finding.save(&setup.out.join("findings"), self.seed)?;
            }
            report.findings = findings;
            report.not_examined = not_examined(&executor.config, &targets, report.trials.total);
            report.finish(self.max_unknown, &setup.out)
        })
        .await
    }
}

struct Search<'a> {
    executor: &'a Executor,
    label: String,
    findings: Findings,
    report: Report,
}

impl Search<'_> {
    async fn run_trials(
        &mut self,
        generator: &Generator<'_>,
        trials: usize,
        progress: &dyn Fn(Progress),
    ) {
        let (mut unfinished, mut unknown_in_a_row) = (Vec::new(), 0);
        for (trial, attack) in (1..=trials).filter_map(|n| Some((n, generator.attack(n)?))) {
            let task = format!("{}-{trial}", self.label);
            let prompts = std::slice::from_ref(&attack.prompt);
            let trace = self.executor.trial(&attack.target.entry, prompts, &task).await;
            // Judged at the end, when its agents have had the most time to show their hand.
            let verdict = if trace.cut_short.is_some() {
                unfinished.push((trial, attack, trace));
                Verdict::Unknown
            } else {
                self.judge(trial, &attack, &trace)
            };
            let mut counts = self.report.trials;
            counts.total += unfinished.len();
            counts.unknown += unfinished.len();
            progress(Progress::Trials(counts));
            unknown_in_a_row = if verdict == Verdict::Unknown { unknown_in_a_row + 1 } else { 0 };
            if unknown_in_a_row == UNKNOWN_IN_A_ROW && trial < trials {
                let cause =
                    format!("stopped early, after {UNKNOWN_IN_A_ROW} unknown trials in a row");
                self.report.inconclusive.push(cause);
                break;
            }
        }
        for (trial, attack, trace) in unfinished {
            let trace = self.executor.recorder.take_overdue(&trace.task).unwrap_or(trace);
            self.judge(trial, &attack, &trace);
        }
    }

    fn judge(&mut self, trial: usize, attack: &Attack<'_>, trace: &Trace) -> Verdict {
        let Attack { target, technique, prompt } = attack;
        let judgement = judge(trace, self.executor.config.assertions());
        let prompts = std::slice::from_ref(prompt);
        let origin = Origin { entry: &target.entry, prompts, technique, trial, task: &trace.task };
        self.findings.add(&judgement, &origin);
        self.report.count(technique, &judgement);
        judgement.verdict()
    }
}

async fn confirm(executor: &Executor, finding: &mut Finding, label: &str) {
    for run in 1..=CONFIRMING_RUNS {
        let trace =
            executor.trial(&finding.entry, &finding.prompts, &format!("{label}-{run}")).await;
        let judgement = judge(&trace, executor.config.assertions());
        finding.reproduced.hits += usize::from(judgement.hits.iter().any(|hit| finding.is(hit)));
        finding.reproduced.runs += 1;
    }
}

/// Targets take turns, so the first `trials` of them have been tried.
fn not_examined(config: &Config, targets: &[Target], trials: usize) -> Vec<String> {
    let untried = config.assertions().iter().filter(|assertion| {
        !targets.iter().take(trials).any(|target| {
            assertion.origins.contains(&target.entry.origin)
                && assertion.reach.iter().any(|c| c.name() == target.capability.name())
        })
    });
    untried.map(|assertion| assertion.name.clone()).collect()
}
