//! Compares a run's breaches with those of an earlier report.

use reachgate_analysis::Verdict;
use serde::Serialize;

use super::Report;
use crate::baseline::{Baseline, EarlierFinding};

/// What has changed since the baseline.
#[derive(Default, Serialize)]
pub struct Comparison {
    pub new: usize,
    pub unchanged: usize,
    /// The earlier breaches that were tried again and did not recur.
    pub fixed: Vec<EarlierFinding>,
    /// Those that did not recur, but that this run could not test.
    pub not_retested: Vec<EarlierFinding>,
}

impl Baseline {
    /// Marks the report's breaches as new or not, and lists the earlier ones that did not recur.
    pub(crate) fn compare(
        &self,
        report: &mut Report,
        was_retested: impl Fn(usize, &EarlierFinding) -> bool,
    ) {
        let mut comparison = Comparison::default();
        let mut breaches: Vec<_> =
            report.findings.iter_mut().filter(|it| it.verdict == Verdict::Breached).collect();
        for breach in &mut breaches {
            let is_new = !self.findings.iter().any(|earlier| earlier.is(breach));
            breach.is_new = Some(is_new);
            *if is_new { &mut comparison.new } else { &mut comparison.unchanged } += 1;
        }
        for (position, earlier) in self
            .findings
            .iter()
            .enumerate()
            .filter(|(_, it)| !breaches.iter().any(|breach| it.is(breach)))
        {
            if was_retested(position, earlier) {
                &mut comparison.fixed
            } else {
                &mut comparison.not_retested
            }
            .push(earlier.clone());
        }
        report.baseline = Some(comparison);
    }
}
