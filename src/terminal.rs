//! Output helpers that all commands share.

use console::{StyledObject, style};
use reachgate_core::record::Decision;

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

pub(crate) fn print_error(error: &dyn std::fmt::Display) {
    eprintln!("{} {error}", console::style("error:").for_stderr().red().bold());
}
