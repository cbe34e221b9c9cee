//! What the commands' output has in common.

use console::{StyledObject, style};
use reachgate_gateway::audit::Decision;

/// As `println!`, but a reader that has gone, as `head` does, stops neither the run nor its report.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}
pub(crate) use say;

pub(crate) fn decision(decision: Decision) -> StyledObject<&'static str> {
    let word = style(decision.as_str());
    match decision {
        Decision::Allow => word.green(),
        Decision::Deny => word.red(),
        _ => word.yellow(),
    }
}

/// `1 call`, `2 calls`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
