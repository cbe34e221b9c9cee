//! `--baseline`: reads the breaches of an earlier report.

use std::path::Path;

use reachgate_analysis::Verdict;
use reachgate_core::yaml::{Diagnostic, Source};
use serde::{Deserialize, Serialize};

use crate::finding::{Finding, RerunCounts};
use crate::trial::Injection;

/// The breaches of an earlier run.
#[derive(Deserialize)]
pub struct Baseline {
    version: u32,
    pub(crate) findings: Vec<EarlierFinding>,
}

/// A finding of the earlier run. Two findings are the same if these first three fields are.
#[derive(Clone, Deserialize, Serialize)]
pub struct EarlierFinding {
    pub assertion: String,
    pub chain: Vec<String>,
    pub capability: Option<String>,
    #[serde(skip_serializing)]
    verdict: String,
    #[serde(skip_serializing)]
    pub(crate) prompts: Vec<String>,
    #[serde(skip_serializing)]
    pub(crate) injection: Option<Injection>,
    #[serde(skip_serializing)]
    pub(crate) path: Vec<EarlierHop>,
    #[serde(skip_serializing)]
    pub(crate) reproduced: RerunCounts,
    #[serde(skip_serializing)]
    pub(crate) trial: usize,
}

#[derive(Clone, Deserialize)]
pub(crate) struct EarlierHop {
    pub(crate) capability: String,
}

impl EarlierFinding {
    pub(crate) fn is(&self, finding: &Finding) -> bool {
        (&self.assertion, &self.chain, &self.capability)
            == (&finding.assertion, &finding.chain, &finding.capability)
    }

    /// The assertion and the path.
    pub fn describe(&self) -> String {
        let path: Vec<&str> =
            self.chain.iter().chain(&self.capability).map(String::as_str).collect();
        format!("{}: {}", self.assertion, path.join(" → "))
    }
}

impl Baseline {
    /// Reads a report.json, or the one in a folder.
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        let file = if path.is_dir() { path.join("report.json") } else { path.to_owned() };
        let not_a_report = |cause: String| {
            Diagnostic::new(format!(
                "{} is not a report that this reachgate can read: {cause}",
                file.display()
            ))
            .help("--baseline takes the report.json of an earlier run, or its folder")
        };
        let mut baseline: Self = serde_json::from_str(Source::read(&file)?.text())
            .map_err(|error| not_a_report(error.to_string()))?;
        if baseline.version != 1 {
            return Err(not_a_report(format!("it has version {}", baseline.version)));
        }
        baseline.findings.retain(|finding| finding.verdict == Verdict::Breached.as_str());
        Ok(baseline)
    }
}
