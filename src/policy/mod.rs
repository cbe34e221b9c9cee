//! The commands that write and analyse a policy. None of them needs a secret or a running gateway.

pub(crate) mod check;
pub(crate) mod diff;
pub(crate) mod explain;
pub(crate) mod init;
pub(crate) mod learn;
mod mcp_servers;
pub(crate) mod pin;

use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use reachgate_analysis::{BenignCalls, CallSummary, Fix};
use reachgate_core::document::load_data_dir;
use reachgate_core::record::Record;
use reachgate_core::simulate::ReplayReport;
use reachgate_core::text::{self, pluralize, printable, printable_json};

use crate::Error;
use crate::audit::MergedLog;
use crate::terminal::{self, say};

#[derive(Args)]
pub(crate) struct LogArguments {
    /// Read the audit log in this folder instead of the configuration's data_dir. Repeat it to read
    /// replicas together
    #[arg(long, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
}

/// A callback that receives each audit record in turn.
type RecordCallback<'a> = &'a mut dyn FnMut(&Record);

impl LogArguments {
    fn folders(&self, config: &Path) -> Result<Vec<PathBuf>, Error> {
        if self.data_dir.is_empty() {
            return Ok(vec![load_data_dir(config)?]);
        }
        Ok(self.data_dir.clone())
    }

    /// Returns a function that reads the log from the start each time that it is called.
    fn reader(
        &self,
        config: &Path,
        since: Option<String>,
    ) -> Result<impl FnMut(RecordCallback<'_>) -> io::Result<()> + use<>, Error> {
        let mut log = MergedLog::new(self.folders(config)?);
        Ok(move |callback: RecordCallback<'_>| {
            log.records_since(since.clone())?.for_each(|record| callback(&record));
            Ok(())
        })
    }
}

/// Returns the real calls, as opposed to a campaign's, in the configuration's audit log, if it has
/// one.
pub(crate) fn benign_calls(config: &Path) -> BenignCalls {
    let mut benign = BenignCalls::default();
    if let Ok(mut read) = (LogArguments { data_dir: Vec::new() }).reader(config, None) {
        let _ = read(&mut |record| {
            if !record.fuzzing {
                benign.add(record);
            }
        });
    }
    benign
}

fn print_json(value: serde_json::Result<String>) -> Result<(), Error> {
    say!("{}", printable_json(&value?));
    Ok(())
}

fn print_path(path: &[CallSummary]) {
    for (depth, hop) in path.iter().enumerate() {
        let (indent, call) = ("   ".repeat(depth), format!("{} → {}", hop.caller, hop.capability));
        let why = hop.code.map_or_else(|| hop.policies.join(", "), |code| code.to_string());
        say!(
            "  {indent}└─ {}  {}  {}",
            style(printable(&call)).bold(),
            terminal::styled_decision(hop.decision),
            style(printable(&why)).dim()
        );
        if !hop.args.is_empty() {
            say!("  {indent}     {}", text::format_arguments(&hop.args, 70));
        }
    }
}

/// Prints a suggested fix as a diff, or says that none was found.
pub(crate) fn print_fix(fix: Option<&Fix>) {
    let Some(fix) = fix else {
        return say!(
            "  {} no small change to the file closes this and keeps the benign calls and tests passing.",
            style("No fix:").yellow()
        );
    };
    say!("  {} {}", style("Fix:").cyan().bold(), printable(&fix.describe()));
    for line in fix.patch_lines() {
        say!("    {}", terminal::styled_diff_line(printable(&line).into_owned()));
    }
}

/// Prints the recorded calls that a new policy decides differently, grouped by kind.
fn print_decision_changes(report: &ReplayReport, shows_before: bool) {
    const MAX_SHOWN: usize = 40;
    for change in report.shifts.iter().take(MAX_SHOWN) {
        let before = if shows_before {
            format!("{} → ", terminal::styled_decision(change.before))
        } else {
            String::new()
        };
        let call_path = format!("{} → {}", change.chain.join(" → "), change.capability);
        say!(
            "  {before}{}  {}  {}",
            terminal::styled_decision(change.after),
            style(printable(&call_path)).bold(),
            pluralize(change.count, "call")
        );
        let cause = change
            .code
            .zip(change.cause.as_ref())
            .filter(|_| change.after.stops_call())
            .map(|(code, cause)| format!("{code}: {cause}. "));
        let more = if change.count > change.calls.len() { ", …" } else { "" };
        say!(
            "      {}{}",
            printable(&cause.unwrap_or_default()),
            style(printable(&format!("{}{more}", change.calls.join(", ")))).dim()
        );
    }
    if let Some(more) = report.shifts.len().checked_sub(MAX_SHOWN + 1) {
        say!("  and {} of call", pluralize(more + 1, "more kind"));
    }
    for (uncertainty, count) in &report.unsure {
        say!(
            "{} {} could not be decided again: {uncertainty}.",
            style("Note:").yellow(),
            pluralize(*count, "call")
        );
    }
}

fn print_notes(notes: &[String]) {
    for note in notes {
        say!("{} {}.", style("Note:").yellow(), printable(note.trim_end_matches('.')));
    }
}
