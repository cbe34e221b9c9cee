//! Output helpers that all commands share.

use console::{StyledObject, style};
use reachgate_core::account::Ground;
use reachgate_core::record::{Decision, Record};
use reachgate_core::text::printable;

/// Like `println!`, but ignores a closed pipe, so that `| head` stops neither a run nor its report.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}
pub(crate) use say;

/// Returns the decision's name in its colour.
pub(crate) fn styled_decision(decision: Decision) -> StyledObject<&'static str> {
    let word = style(decision.as_str());
    match decision {
        Decision::Allow => word.green(),
        Decision::Deny => word.red(),
        _ => word.yellow(),
    }
}

/// An admin action is recorded as `allow`, which would misdescribe a denial.
pub(crate) fn styled_record_decision(record: &Record) -> StyledObject<&'static str> {
    if record.operator.is_some() {
        style("action").cyan()
    } else {
        styled_decision(record.decision)
    }
}

pub(crate) fn styled_diff_line(line: String) -> StyledObject<String> {
    match line.chars().next() {
        Some('+') => style(line).green(),
        Some('-') => style(line).red(),
        _ => style(line).dim(),
    }
}

pub(crate) fn print_error(error: &dyn std::fmt::Display) {
    eprintln!("{} {error}", console::style("error:").for_stderr().red().bold());
}

/// The lines of an account of a decision.
pub(crate) fn account_lines(grounds: &[Ground]) -> Vec<String> {
    let mut lines = Vec::new();
    for Ground { stops, heading, at, text, is_outdated } in grounds {
        let heading = printable(heading);
        let heading = if *stops { console::style(heading).bold() } else { console::style(heading) };
        let at = console::style(printable(&at.join(", ")).into_owned()).dim();
        lines.push(format!("{heading}  {at}").trim_end().to_owned());
        lines.extend(
            text.iter().flat_map(|text| text.lines()).map(|line| format!("  {}", printable(line))),
        );
        if *is_outdated {
            lines.push("  The policy files have changed since.".to_owned());
        }
    }
    lines
}
