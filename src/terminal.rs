//! What the commands' output has in common.

use console::{StyledObject, style};
use reachgate_gateway::audit::Decision;
use reachgate_gateway::text::{printable, shortened};
use serde_json::{Map, Value};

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

/// Arguments on one line. Each value is cut by itself, so that a long one hides no other.
pub(crate) fn arguments(args: &Map<String, Value>, longest_value: usize) -> String {
    let pair = |(name, value): (&String, &Value)| match value {
        Value::String(text) => format!("{name}={}", Value::from(shortened(text, longest_value))),
        other => format!("{name}={}", shortened(&other.to_string(), longest_value)),
    };
    printable(&args.iter().map(pair).collect::<Vec<_>>().join(" ")).into_owned()
}

/// `1 call`, `2 calls`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
