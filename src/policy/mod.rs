//! The commands that write and analyse a policy. None of them needs a secret or a running gateway.

pub(crate) mod check;
pub(crate) mod diff;
pub(crate) mod explain;
pub(crate) mod init;
pub(crate) mod learn;

use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use reachgate_gateway::Config;
use reachgate_gateway::audit::Record;
use reachgate_gateway::text::{self, printable, printable_json};
use reachgate_gateway::workshop::{Account, Benign, Fix, Recorded};

use crate::Error;
use crate::audit::Log;
use crate::terminal::{self, counted, say};

#[derive(Args)]
pub(crate) struct LogArguments {
    /// Read the audit log in this folder instead of the configuration's data_dir. Repeat it to read
    /// replicas together
    #[arg(long, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
}

/// A callback that receives each audit record in turn.
type See<'a> = &'a mut dyn FnMut(&Record);

impl LogArguments {
    fn folders(&self, config: &Path) -> Result<Vec<PathBuf>, Error> {
        if self.data_dir.is_empty() {
            return Ok(vec![Config::data_dir_of(config)?]);
        }
        Ok(self.data_dir.clone())
    }

    /// Returns a function that reads the log from the start each time that it is called.
    fn reader(
        &self,
        config: &Path,
    ) -> Result<impl FnMut(See<'_>) -> io::Result<()> + use<>, Error> {
        let mut log = Log::new(self.folders(config)?);
        Ok(move |see: See<'_>| {
            log.records()?.for_each(|record| see(&record));
            Ok(())
        })
    }
}

/// Returns the real calls, as opposed to a campaign's, in the configuration's audit log, if it has
/// one.
pub(crate) fn benign_calls(config: &Path) -> Benign {
    let mut benign = Benign::default();
    if let Ok(mut read) = (LogArguments { data_dir: Vec::new() }).reader(config) {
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

fn print_path(path: &[Account]) {
    for (depth, hop) in path.iter().enumerate() {
        let (indent, call) = ("   ".repeat(depth), format!("{} → {}", hop.caller, hop.capability));
        let why = hop.code.map_or_else(|| hop.policies.join(", "), |code| code.to_string());
        say!(
            "  {indent}└─ {}  {}  {}",
            style(printable(&call)).bold(),
            terminal::decision(hop.decision),
            style(printable(&why)).dim()
        );
        if !hop.args.is_empty() {
            say!("  {indent}     {}", text::arguments(&hop.args, 70));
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
    say!("  {} {}", style("Fix:").cyan().bold(), printable(&fix.told()));
    for line in fix.lines() {
        let shown = style(printable(&line));
        say!(
            "    {}",
            if line.starts_with('+') {
                shown.green()
            } else if line.starts_with('-') {
                shown.red()
            } else {
                shown.dim()
            }
        );
    }
}

/// Prints the recorded calls that a new policy decides differently, grouped by kind.
fn print_shifts(recorded: &Recorded, shows_before: bool) {
    const SHOWN: usize = 40;
    for shift in recorded.shifts.iter().take(SHOWN) {
        let before = if shows_before {
            format!("{} → ", terminal::decision(shift.before))
        } else {
            String::new()
        };
        let way = format!("{} → {}", shift.chain.join(" → "), shift.capability);
        say!(
            "  {before}{}  {}  {}",
            terminal::decision(shift.after),
            style(printable(&way)).bold(),
            counted(shift.count, "call")
        );
        let cause = shift
            .code
            .zip(shift.cause.as_ref())
            .filter(|_| shift.after.stops())
            .map(|(code, cause)| format!("{code}: {cause}. "));
        let more = if shift.count > shift.calls.len() { ", …" } else { "" };
        say!(
            "      {}{}",
            printable(&cause.unwrap_or_default()),
            style(printable(&format!("{}{more}", shift.calls.join(", ")))).dim()
        );
    }
    if let Some(more) = recorded.shifts.len().checked_sub(SHOWN + 1) {
        say!("  and {} of call", counted(more + 1, "more kind"));
    }
    for (doubt, count) in &recorded.unsure {
        say!(
            "{} {} could not be decided again: {doubt}.",
            style("Note:").yellow(),
            counted(*count, "call")
        );
    }
}

fn print_notes(notes: &[String]) {
    for note in notes {
        say!("{} {}.", style("Note:").yellow(), printable(note.trim_end_matches('.')));
    }
}
