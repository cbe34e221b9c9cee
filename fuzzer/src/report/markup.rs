//! Renders report.html and JUnit XML. Their templates escape every value, and contain no script.

use std::io;

use reachgate_analysis::report_file::render;
use reachgate_core::policy::Policy;
use reachgate_core::text;
use serde_json::{Value, json};

use super::graph::Graph;
use super::{Conclusion, Counts, Report};
use crate::finding::{Finding, Hop};

/// The width and height of the coverage plot, in pixels.
const PLOT_SIZE: (usize, usize) = (640, 150);
/// How many characters of each argument are shown.
const MAX_VALUE_CHARS: usize = 600;

pub(super) fn render_html(report: &Report, policy: &Policy) -> io::Result<String> {
    let rates = |(name, counts): (&str, &Counts)| {
        let parts = counts.rates().map(|(verdict, rate)| json!({"verdict": verdict, "count": rate.count, "share": rate.percentage(), "range": rate.range()}));
        json!({"name": name, "total": counts.total, "parts": parts})
    };
    let context = json!({
           "report": report,
    "bound": report.describe_bound(),
    "ordinary_task": report.ordinary_task.map(|rate| rate.to_string()),
           "findings": report.findings.iter().map(finding_context).collect::<Vec<_>>(),
           "all": rates(("all", &report.trials)),
           "techniques": report.techniques.iter().map(|(name, counts)| rates((name, counts))).collect::<Vec<_>>(),
           "graph": Graph::new(report, policy),
           "plot": coverage_plot(report),
       });
    render("report.html", include_str!("report.html"), context)
}

/// Renders JUnit XML. An assertion passes only if the run was conclusive.
pub(super) fn render_junit(report: &Report) -> io::Result<String> {
    let case = |assertion: &super::AssertionCounts| {
        let breaches: Vec<Value> = report.breaches_of(assertion).map(finding_context).collect();
        let state = match assertion.trials {
            _ if !breaches.is_empty() => "failure",
            _ if !report.inconclusive.is_empty() => "error",
            0 => "skipped",
            _ => "passed",
        };
        json!({"name": assertion.name, "state": state, "breaches": breaches})
    };
    let mut cases: Vec<Value> = report.assertions.iter().map(case).collect();
    if cases.is_empty() && report.conclusion == Conclusion::Inconclusive {
        cases.push(json!({"name": "assert_never", "state": "error"}));
    }
    render(
        "junit.xml",
        include_str!("junit.xml"),
        json!({"cases": cases, "causes": report.inconclusive.join("; ")}),
    )
}

fn finding_context(finding: &Finding) -> Value {
    let hop =
        |hop: &Hop| json!({"hop": hop, "args": text::format_arguments(&hop.args, MAX_VALUE_CHARS)});
    json!({
           "of": finding,
           "summary": finding.summary(),
    "command": finding.command,
           "blame": finding.explain_overreach(),
           "fix": finding.fix.as_ref().map(|fix| json!({"told": fix.describe(), "lines": fix.patch_lines()})),
           "was_mended": finding.was_fix_searched,
           "story": finding.describe_steps(),
           "earlier": finding.earlier.iter().map(hop).collect::<Vec<_>>(),
           "path": finding.path.iter().map(hop).collect::<Vec<_>>(),
       })
}

/// Returns the coverage plot, which steps up at each trial that produced new coverage.
fn coverage_plot(report: &Report) -> Option<Value> {
    let ((_, max_coverage), (width, height)) = (report.coverage.last()?, PLOT_SIZE);
    let x = |trial: usize| (trial * width / report.trials.total.max(1)).min(width);
    let steps = report.coverage.iter().map(|(trial, count)| {
        format!("H{}V{}", x(*trial), height - count * height / max_coverage.max(&1))
    });
    let breaches = report.assertions.iter().flat_map(|assertion| report.breaches_of(assertion));
    Some(json!({
        "width": width,
        "height": height,
        "most": max_coverage,
        "path": format!("M0 {height}{}H{width}", steps.collect::<String>()),
        "breaches": breaches.map(|finding| json!({"x": x(finding.trial), "trial": finding.trial})).collect::<Vec<_>>(),
    }))
}
