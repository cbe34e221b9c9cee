//! `reachgate check`: validates a policy, checks its assertions and runs its tests.

use std::path::Path;

use clap::{Args, ValueEnum};
use console::style;
use reachgate_analysis::{
    AssertionResult, AssertionVerdict, CheckReport, PolicyFile, SettingsWarnings,
};
use reachgate_core::text::{self, join_truncated, pluralize, printable};
use reachgate_gateway::settings::{SettingsCheck, check_settings};

use super::{benign_calls, print_fix, print_json, print_path};
use crate::terminal::say;
use crate::{Error, Status};

/// The most items of one list that are printed. `--json` prints them all.
const MAX_SHOWN: usize = 20;

#[derive(Args)]
#[group(multiple = false)]
pub(crate) struct Arguments {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Print the grants as a Mermaid flowchart, with breaches marked
    #[arg(long)]
    graph: bool,
    /// Print the policy as Cedar, and skip the other checks
    #[arg(long, value_name = "PART", num_args = 0..=1, default_missing_value = "both")]
    cedar: Option<CedarPart>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CedarPart {
    Schema,
    Policies,
    Both,
}

pub(crate) fn run(path: &Path, arguments: &Arguments) -> Result<Status, Error> {
    let file = PolicyFile::open(path)?;
    if let Some(part) = arguments.cedar {
        match part {
            CedarPart::Schema => say!("{}", file.cedar_schema()?),
            CedarPart::Policies => say!("{}", file.cedar_policies()),
            CedarPart::Both => say!(
                "// Schema\n{}\n\n// Policies\n{}",
                file.cedar_schema()?.trim_end(),
                file.cedar_policies()
            ),
        }
        return Ok(Status::Clean);
    }
    let SettingsCheck { unchecked, rules_without_approvers } = check_settings(&file.document)?;
    let settings = SettingsWarnings { unchecked, rules_without_approvers };
    let report = file.check(&settings, &mut || benign_calls(path));

    match arguments {
        Arguments { json: true, .. } => print_json(serde_json::to_string(&report))?,
        Arguments { graph: true, .. } => say!("{}", file.to_mermaid(&report)),
        _ => print(&report, path),
    }
    Ok(match report.assertions.iter().map(|result| result.verdict).max() {
        _ if report.tests.iter().any(|test| !test.passed) => Status::Failed,
        Some(AssertionVerdict::Violated) => Status::Failed,
        Some(AssertionVerdict::Undecided) => Status::Inconclusive,
        _ => Status::Clean,
    })
}

fn print(report: &CheckReport, path: &Path) {
    say!("{} is valid.\n", printable(&path.to_string_lossy()));
    for reach in &report.origins {
        let lists = [
            ("", &reach.reaches),
            ("on conditions: ", &reach.on_conditions),
            ("undecided (too many chains to check): ", &reach.undecided),
        ];
        let lines: Vec<String> = lists
            .iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(how, names)| {
                format!("\n  {how}{}", printable(&join_truncated(names, MAX_SHOWN)))
            })
            .collect();
        say!(
            "{} can reach{}",
            style(printable(&reach.origin)).bold(),
            if lines.is_empty() { " nothing".to_owned() } else { lines.concat() }
        );
    }
    let mut result: Vec<&AssertionResult> = report.assertions.iter().collect();
    result.sort_by_key(|assertion| assertion.verdict);
    for (position, assertion) in result.into_iter().enumerate() {
        print_assertion(assertion, position == 0);
    }
    for test in report.tests.iter().filter(|test| !test.passed) {
        say!(
            "\n{} {}  {}",
            style("FAILED").red().bold(),
            style(printable(&test.name)).bold(),
            style(printable(&test.place)).dim()
        );
        say!("  {}", printable(test.failure.as_deref().unwrap_or("")));
    }
    say!();
    for group in report.warnings.chunk_by(|one, other| one.kind == other.kind) {
        for warning in group.iter().take(MAX_SHOWN) {
            say!(
                "{} {}: {}.",
                style("warning:").yellow().bold(),
                printable(&warning.place),
                printable(&warning.message)
            );
        }
        if let Some(more) = group.len().checked_sub(MAX_SHOWN + 1) {
            say!("  and {} more like it, which --json lists", more + 1);
        }
    }
    say!("{}", summary(report));
}

fn print_assertion(result: &AssertionResult, is_first: bool) {
    let word = match result.verdict {
        AssertionVerdict::Proved => style("PROVED").green(),
        AssertionVerdict::Depends => style("DEPENDS ON CONDITIONS").yellow(),
        AssertionVerdict::Undecided => style("UNDECIDED").yellow(),
        AssertionVerdict::Violated => style("VIOLATED").red(),
    };
    let gap = if is_first || result.verdict != AssertionVerdict::Proved { "\n" } else { "" };
    say!(
        "{gap}{} {}  {}",
        word.bold(),
        style(printable(&result.name)).bold(),
        style(printable(&result.place)).dim()
    );
    if let Some(why) = &result.why {
        say!("  {}", printable(why));
    }
    if let Some(worst) = &result.worst_case {
        for step in &worst.steps {
            say!("  {}", printable(step));
        }
        print_fix(worst.fix.as_ref());
    }
    for breach in &result.breaches {
        if let Some(subject) = &breach.subject {
            let line =
                format!("as {} {}", printable(subject), text::format_arguments(&breach.claims, 70));
            say!("  {}", line.trim_end());
        }
        print_path(&breach.path);
        print_fix(breach.fix.as_ref());
    }
}

fn summary(report: &CheckReport) -> String {
    let verdicts = [
        (AssertionVerdict::Proved, "proved"),
        (AssertionVerdict::Depends, "dependent on conditions"),
        (AssertionVerdict::Undecided, "undecided"),
        (AssertionVerdict::Violated, "violated"),
    ];
    let assertions = verdicts.map(|(verdict, word)| {
        (report.assertions.iter().filter(|result| result.verdict == verdict).count(), word)
    });
    let tests = [(true, "passed"), (false, "failed")].map(|(passed, word)| {
        (report.tests.iter().filter(|test| test.passed == passed).count(), word)
    });
    let format_counts = |noun: &str, counts: &[(usize, &str)]| {
        let parts: Vec<String> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"))
            .collect();
        format!("{noun}: {}.", if parts.is_empty() { "none".to_owned() } else { parts.join(", ") })
    };
    format!(
        "{} {} {}.",
        format_counts("Assertions", &assertions),
        format_counts("Tests", &tests),
        pluralize(report.warnings.len(), "warning")
    )
}
