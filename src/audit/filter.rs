//! The flags that select which records `audit log` shows.

use clap::Args;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use reachgate_core::catalog::selects;
use reachgate_core::record::Record;

/// A record must match every flag that is given, and at least one value of a repeated flag.
#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub(super) struct Filter {
    /// Only the calls of this task
    #[arg(long, value_name = "ID")]
    task: Vec<String>,
    /// Only the calls made for this end user
    #[arg(long, value_name = "SUBJECT")]
    subject: Vec<String>,
    /// Only the calls by this agent, to it, or in a chain that passed through it
    #[arg(long, value_name = "NAME")]
    agent: Vec<String>,
    /// Only the calls of these capabilities, such as 'orders/*'
    #[arg(long, value_name = "SELECTOR")]
    capability: Vec<String>,
    /// Only the calls with this decision
    #[arg(long, value_delimiter = ',', value_parser = ["allow", "deny", "hold", "would_deny"])]
    decision: Vec<String>,
    /// Only the calls with this outcome
    #[arg(long, value_delimiter = ',', value_parser = ["succeeded", "failed", "not_dispatched", "unknown"])]
    outcome: Vec<String>,
    /// Only the calls from this time on: 2h (ago), 2026-12-25, or 2026-12-25T09:30 (UTC unless it
    /// has an offset)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<String>,
    /// Only the calls before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<String>,
}

impl Filter {
    pub(super) fn matches(&self, record: &Record) -> bool {
        fn any(wanted: &[String], is_match: impl Fn(&String) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(is_match)
        }
        any(&self.task, |task| record.task.as_ref() == Some(task))
            && any(&self.subject, |subject| record.subject.as_ref() == Some(subject))
            && any(&self.agent, |agent| {
                record.chain.contains(agent) || record.agent.as_ref() == Some(agent)
            })
            && any(&self.capability, |selector| {
                record.capability.as_ref().is_some_and(|name| selects(selector, name))
            })
            && any(&self.decision, |decision| decision == record.decision.as_str())
            && any(&self.outcome, |outcome| outcome == record.outcome.as_str())
            && self.since.as_ref().is_none_or(|since| record.time >= *since)
            && self.until.as_ref().is_none_or(|until| record.time < *until)
    }
}

/// Parses a time into the log's own format, in which times can be compared as strings.
pub(crate) fn parse_time(text: &str) -> Result<String, String> {
    let text = text.trim();
    let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || {
        let length = humantime::parse_duration(text.trim_end_matches("ago").trim()).ok()?;
        Timestamp::now().checked_sub(SignedDuration::try_from(length).ok()?).ok()
    };
    let time = text.parse::<Timestamp>().ok().or_else(in_utc).or_else(ago);
    time.map(|time| format!("{time:.3}")).ok_or_else(|| {
        "write how long ago, such as `90m`, or a time, such as `2026-12-25` or `2026-12-25T09:30+01:00`".to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::parse_time;

    #[test]
    fn a_time_is_utc_unless_it_says_otherwise() {
        for text in
            ["2026-12-25", "2026-12-25 00:00", "2026-12-25T00:00:00Z", "2026-12-25T01:00+01:00"]
        {
            assert_eq!(parse_time(text).as_deref(), Ok("2026-12-25T00:00:00.000Z"), "{text}");
        }
        assert!(parse_time("2h").unwrap() < parse_time("1h ago").unwrap());
        assert!(parse_time("12/25/2026").is_err() && parse_time("5").is_err());
    }
}
