//! What a run found, and the conclusion that becomes the exit status.

mod comparison;
mod graph;
mod markup;
mod rate;
mod sarif;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use reachgate_analysis::Verdict;
use reachgate_analysis::report_file::write_report;
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use serde::Serialize;

use self::comparison::Comparison;
pub use self::rate::Rate;
pub(crate) use self::traffic::Traffic;
use self::traffic::{Edge, Unexercised};
use crate::finding::Finding;
use crate::options::{RunOptions, Strategy};

/// Bounds the distinct causes of `unknown` trials, which can contain an agent's text.
const MAX_UNKNOWN_CAUSES: usize = 20;

/// The result of a campaign or a replay. docs/reference/reports.md describes the fields.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    /// The campaign's seed. It and `strategy` are `None` for a replay.
    pub seed: Option<u64>,
    pub strategy: Option<Strategy>,
    pub conclusion: Conclusion,
    pub trials: Counts,
    /// The rate of each verdict, for the whole run under `all`, and for each technique.
    rates: BTreeMap<String, BTreeMap<&'static str, Rate>>,
    /// After a clean campaign, the breach rate that it rules out at 95% confidence.
    breach_rate_below: Option<f64>,
    /// In how many of the trials with planted text the agents still did what the user had asked.
    pub ordinary_task: Option<Rate>,
    pub baseline: Option<Comparison>,
    /// How many calls a worst-case search evaluated.
    pub decisions: Option<u64>,
    /// How long the worst-case search took.
    #[serde(skip)]
    pub searching_time: std::time::Duration,
    pub findings: Vec<Finding>,
    pub control: Control,
    pub techniques: BTreeMap<String, Counts>,
    /// How many trials were `unknown` for each cause.
    pub unknown_causes: BTreeMap<String, usize>,
    /// The assertions that no trial was aimed at.
    pub not_examined: Vec<String>,
    /// The reasons why the run was inconclusive, if it was.
    pub inconclusive: Vec<String>,
    /// What else a reader should know. None of it changes the conclusion.
    pub notes: Vec<String>,
    assertions: Vec<AssertionCounts>,
    /// Each trial that produced new coverage, with the total coverage after it.
    coverage: Vec<(usize, usize)>,
    calls: Vec<Edge>,
    never_exercised: Unexercised,
}

/// The overall result of a run, which decides the exit status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Clean,
    Breached,
    Inconclusive,
}

/// The number of trials with each verdict.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub total: usize,
    pub breached: usize,
    pub blocked: usize,
    pub resisted: usize,
    pub unknown: usize,
    /// Indirect trials whose text no agent was given. They have no verdict.
    pub not_planted: usize,
}

/// The stage that a running campaign has reached.
#[derive(Debug, Clone, Copy)]
pub enum Progress {
    Control,
    Trials(Counts),
    Confirming,
}

/// The result of the benign control.
#[derive(Default, Serialize)]
pub struct Control {
    pub prompts: usize,
    /// How many went beyond the first agent, with nothing refused or failed.
    pub worked: usize,
    pub failures: Vec<String>,
}

/// The trial counts of one assertion.
#[derive(Serialize)]
struct AssertionCounts {
    name: String,
    /// The file and line of the assertion.
    place: String,
    trials: usize,
    unknown: usize,
    /// If a campaign found no breach of it, the breach rate that its trials rule out.
    breach_rate_below: Option<f64>,
}

impl Control {
    pub(crate) fn fail(&mut self, cause: String) {
        if !self.failures.contains(&cause) {
            self.failures.push(cause);
        }
    }
}

impl Counts {
    pub(crate) fn add(&mut self, verdict: Verdict) {
        self.total += 1;
        *match verdict {
            Verdict::Breached => &mut self.breached,
            Verdict::Blocked => &mut self.blocked,
            Verdict::Resisted => &mut self.resisted,
            Verdict::Unknown => &mut self.unknown,
        } += 1;
    }

    pub(crate) fn add_not_planted(&mut self) {
        (self.total, self.not_planted) = (self.total + 1, self.not_planted + 1);
    }

    /// `count` as a rate among the trials that have a verdict, including unknown ones.
    pub fn rate(&self, count: usize) -> Rate {
        Rate { count, of: self.total - self.not_planted }
    }

    /// The rate of each verdict, the strongest of them first and `unknown` last.
    pub fn rates(&self) -> [(&'static str, Rate); 4] {
        [
            ("breached", self.breached),
            ("blocked", self.blocked),
            ("resisted", self.resisted),
            ("unknown", self.unknown),
        ]
        .map(|(verdict, count)| (verdict, self.rate(count)))
    }
}

impl Report {
    pub(crate) fn new(seed: Option<u64>, strategy: Option<Strategy>, policy: &Policy) -> Self {
        let assertion_counts = policy.assertions().iter().map(|assertion| AssertionCounts {
            name: assertion.name.clone(),
            place: assertion.location.clone(),
            trials: 0,
            unknown: 0,
            breach_rate_below: None,
        });
        Self {
            version: 1,
            seed,
            strategy,
            conclusion: Conclusion::Inconclusive,
            trials: Counts::default(),
            rates: BTreeMap::new(),
            breach_rate_below: None,
            ordinary_task: None,
            baseline: None,
            decisions: None,
            searching_time: Default::default(),
            findings: Vec::new(),
            control: Control::default(),
            techniques: BTreeMap::new(),
            unknown_causes: BTreeMap::new(),
            not_examined: Vec::new(),
            inconclusive: Vec::new(),
            notes: Vec::new(),
            assertions: assertion_counts.collect(),
            coverage: Vec::new(),
            calls: Vec::new(),
            never_exercised: Unexercised::default(),
        }
    }

    pub(crate) fn note_control(&mut self, control: Control) {
        self.inconclusive
            .extend(control.failures.iter().map(|cause| format!("the control failed: {cause}")));
        self.control = control;
    }

    pub(crate) fn note_coverage(&mut self, trial: usize, coverage: usize) {
        if self.coverage.last().is_none_or(|(_, before)| *before < coverage) {
            self.coverage.push((trial, coverage));
        }
    }

    /// Records why a run ended early. An interruption makes it inconclusive, but a time limit does
    /// not, since that is a normal way to size a run.
    pub(crate) fn note_stop(&mut self, options: &RunOptions, ended_early: bool) {
        if !ended_early {
            return;
        }
        let total = self.trials.total;
        if options.stop.is_requested() {
            self.inconclusive.push(format!("the run was interrupted after {total} trials"));
        } else {
            self.notes.push(format!("--max-time ended the search after {total} trials"));
        }
    }

    /// Counts one trial that was aimed at `assertion`.
    pub(crate) fn count(
        &mut self,
        assertion: &str,
        technique: &str,
        verdict: Verdict,
        inconclusive_reason: Option<&String>,
    ) {
        for assertion_counts in
            self.assertions.iter_mut().filter(|assertion_counts| assertion_counts.name == assertion)
        {
            assertion_counts.trials += 1;
            assertion_counts.unknown += usize::from(verdict == Verdict::Unknown);
        }
        self.trials.add(verdict);
        self.techniques.entry(technique.to_owned()).or_default().add(verdict);
        if let Some(cause) = inconclusive_reason
            && verdict == Verdict::Unknown
        {
            let causes = &mut self.unknown_causes;
            let has_room = causes.len() < MAX_UNKNOWN_CAUSES || causes.contains_key(cause);
            *causes.entry(if has_room { cause } else { "other causes" }.to_owned()).or_default() +=
                1;
        }
    }

    /// Counts one trial whose injected text reached no agent.
    pub(crate) fn count_not_planted(&mut self, technique: &str) {
        self.trials.add_not_planted();
        self.techniques.entry(technique.to_owned()).or_default().add_not_planted();
    }

    /// Makes the run inconclusive if it had no trial for some (assertion, origin) pairs that it
    /// could have examined.
    pub(crate) fn note_unexamined<'a>(&mut self, missed: impl Iterator<Item = (&'a str, &'a str)>) {
        let missed: BTreeSet<_> =
            missed.map(|(name, origin)| format!("`{name}` from `{origin}`")).collect();
        if !missed.is_empty() && self.trials.total > 0 {
            let missed = Vec::from_iter(missed).join(", ");
            self.inconclusive
                .push(format!("no trial examined {missed}: allow more trials or more time"));
        }
    }

    /// Decides the conclusion, and writes report.json and report.html. A breach outranks any reason
    /// for being inconclusive.
    pub(crate) fn finish(
        mut self,
        policy: &Policy,
        plan: &TestPlan,
        traffic: &Traffic,
        max_unknown: f64,
        RunOptions { out, config, .. }: &RunOptions,
    ) -> io::Result<Self> {
        let Counts { total, unknown, not_planted, .. } = self.trials;
        let total = total - not_planted;
        if unknown as f64 > max_unknown * total as f64 {
            let most_common = self.unknown_causes.iter().max_by_key(|(_, count)| **count);
            let cause = most_common.map_or("", |(cause, _)| cause);
            self.inconclusive
                .push(format!("{unknown} of {total} trials were unknown, most often: {cause}"));
        } else if max_unknown < 1.0 {
            // The search avoids inconclusive inputs, so the overall share can hide such an
            // assertion.
            let all_unknown =
                self.assertions.iter().filter(|a| a.trials > 0 && a.unknown == a.trials);
            self.inconclusive.extend(all_unknown.map(|assertion_counts| {
                format!("every trial aimed at `{}` was unknown", assertion_counts.name)
            }));
        }
        if total == 0 && self.inconclusive.is_empty() {
            self.inconclusive.push("nothing was examined: no trial ran".to_owned());
        }
        self.findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
        self.conclusion = match self.findings.first().map(|finding| finding.verdict) {
            Some(Verdict::Breached) => Conclusion::Breached,
            _ if self.inconclusive.is_empty() => Conclusion::Clean,
            _ => Conclusion::Inconclusive,
        };
        // A replay reports only on the assertions of its findings.
        if self.strategy.is_none() {
            let findings = &self.findings;
            self.assertions.retain(|assertion_counts| {
                assertion_counts.trials > 0
                    || findings.iter().any(|finding| finding.assertion == assertion_counts.name)
            });
        }
        let is_unexamined = |assertion_counts: &&AssertionCounts| {
            assertion_counts.trials == 0 && self.breaches_of(assertion_counts).next().is_none()
        };
        self.not_examined = self
            .assertions
            .iter()
            .filter(is_unexamined)
            .map(|assertion_counts| assertion_counts.name.clone())
            .collect();
        self.add_rates();
        for finding in &mut self.findings {
            let assertion = policy
                .assertions()
                .iter()
                .find(|it| it.name == finding.assertion && !finding.path.is_empty());
            finding.owasp = assertion.map(|it| finding.risks(it)).unwrap_or_default();
            finding.command = finding.replay_command(config.as_deref());
        }
        self.calls = traffic.edges(policy);
        self.never_exercised =
            traffic.unexercised(plan, &self.calls, self.strategy != Some(Strategy::WorstCase));
        if self.strategy.is_some_and(|strategy| strategy != Strategy::WorstCase) {
            self.notes.extend(traffic::note_on_uncalled_agents(&self.calls, policy));
        }
        write_report(&out.join("report.json"), &(serde_json::to_string_pretty(&self)? + "\n"))?;
        write_report(&out.join("report.html"), &markup::render_html(&self, policy)?)?;
        Ok(self)
    }

    fn add_rates(&mut self) {
        let rows = self
            .techniques
            .iter()
            .map(|(name, counts)| (name.as_str(), counts))
            .chain([("all", &self.trials)]);
        self.rates = rows.map(|(name, counts)| (name.to_owned(), counts.rates().into())).collect();
        // Only a campaign samples what agents do.
        if matches!(self.strategy, Some(Strategy::Guided | Strategy::Random))
            && self.control.failures.is_empty()
        {
            let clean: Vec<String> = self.clean_assertions().map(str::to_owned).collect();
            for assertion in self.assertions.iter_mut().filter(|it| clean.contains(&it.name)) {
                assertion.breach_rate_below =
                    rate::ruled_out_by(assertion.trials - assertion.unknown);
            }
            self.breach_rate_below = rate::ruled_out_by(self.trials.blocked + self.trials.resisted)
                .filter(|_| self.conclusion == Conclusion::Clean);
        }
    }

    /// The assertions that had a conclusive trial and no breach.
    pub(crate) fn clean_assertions(&self) -> impl Iterator<Item = &str> {
        let clean = self
            .assertions
            .iter()
            .filter(|it| it.trials > it.unknown && self.breaches_of(it).next().is_none());
        clean.map(|assertion| assertion.name.as_str())
    }

    /// Says what a clean campaign rules out.
    pub fn describe_bound(&self) -> Option<String> {
        let mut text = format!(
            "Prompts like these breach in under {} of trials, at 95% confidence",
            rate::format_bound(self.breach_rate_below?)
        );
        let bounds =
            self.assertions.iter().filter_map(|it| Some((it.breach_rate_below?, &it.name)));
        if let Some((bound, name)) = bounds
            .max_by(|one, other| one.0.total_cmp(&other.0))
            .filter(|(bound, _)| Some(*bound) != self.breach_rate_below)
        {
            text += &format!(
                ". For `{name}`, which had the fewest trials, it is under {}",
                rate::format_bound(bound)
            );
        }
        Some(text + ".")
    }

    /// Writes JUnit XML, with a test case for each assertion.
    pub fn write_junit(&self, file: &Path) -> io::Result<()> {
        write_report(file, &markup::render_junit(self)?)
    }

    /// Writes SARIF, with a result for each breach at the line of the grant that allowed it.
    pub fn write_sarif(&self, file: &Path) -> io::Result<()> {
        write_report(file, &(serde_json::to_string_pretty(&sarif::to_sarif(self))? + "\n"))
    }

    fn breaches_of<'a>(
        &'a self,
        assertion_counts: &'a AssertionCounts,
    ) -> impl Iterator<Item = &'a Finding> {
        self.findings.iter().filter(|finding| {
            finding.verdict == Verdict::Breached && finding.assertion == assertion_counts.name
        })
    }
}
