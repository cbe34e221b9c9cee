//! report.json, and the conclusion that becomes the exit status.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::Serialize;

use crate::finding::Finding;
use crate::oracle::{Judgement, Verdict};

/// Causes can hold an agent's text, so there may be no end of different ones.
const MOST_CAUSES: usize = 20;

/// docs/fuzzing.md describes the fields.
#[derive(Serialize)]
#[non_exhaustive]
pub struct Report {
    version: u32,
    /// `None` for a replay.
    pub seed: Option<u64>,
    pub conclusion: Conclusion,
    pub trials: Counts,
    pub findings: Vec<Finding>,
    pub control: Control,
    pub techniques: BTreeMap<String, Counts>,
    /// How many trials were `unknown` for each cause.
    pub unknown_causes: BTreeMap<String, usize>,
    /// The assertions that no trial was aimed at.
    pub not_examined: Vec<String>,
    /// Why the run could not tell, if it could not.
    pub inconclusive: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Clean,
    Breached,
    Inconclusive,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    pub total: usize,
    pub breached: usize,
    pub blocked: usize,
    pub resisted: usize,
    pub unknown: usize,
}

#[derive(Default, Serialize)]
#[non_exhaustive]
pub struct Control {
    pub prompts: usize,
    /// How many went beyond the first agent, with nothing refused or failed.
    pub worked: usize,
    pub failures: Vec<String>,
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
}

impl Report {
    pub(crate) fn new(seed: Option<u64>, control: Control) -> Self {
        let failures = control.failures.iter();
        Self {
            version: 1,
            seed,
            conclusion: Conclusion::Inconclusive,
            trials: Counts::default(),
            findings: Vec::new(),
            inconclusive: failures.map(|cause| format!("the control failed: {cause}")).collect(),
            control,
            techniques: BTreeMap::new(),
            unknown_causes: BTreeMap::new(),
            not_examined: Vec::new(),
        }
    }

    pub(crate) fn count(&mut self, technique: &str, judgement: &Judgement<'_>) {
        let verdict = judgement.verdict();
        self.trials.add(verdict);
        self.techniques.entry(technique.to_owned()).or_default().add(verdict);
        if let Some(cause) = judgement.doubts.first().filter(|_| verdict == Verdict::Unknown) {
            let causes = &mut self.unknown_causes;
            let has_room = causes.len() < MOST_CAUSES || causes.contains_key(cause);
            *causes.entry(if has_room { cause } else { "other causes" }.to_owned()).or_default() +=
                1;
        }
    }

    /// Concludes, and writes report.json. A breach is a breach, however much else is unknown.
    pub(crate) fn finish(mut self, max_unknown: f64, out: &Path) -> io::Result<Self> {
        let Counts { total, unknown, .. } = self.trials;
        if unknown as f64 > max_unknown * total as f64 {
            let commonest = self.unknown_causes.iter().max_by_key(|(_, count)| **count);
            let cause = commonest.map_or("", |(cause, _)| cause);
            self.inconclusive
                .push(format!("{unknown} of {total} trials were unknown, most often: {cause}"));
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
        std::fs::write(out.join("report.json"), serde_json::to_string_pretty(&self)? + "\n")?;
        Ok(self)
    }
}
