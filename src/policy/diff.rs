//! `reachgate diff`: shows what each origin gains and loses between two policies.

use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use reachgate_analysis::{DiffReport, PolicyFile};
use reachgate_core::document::load_data_dir;
use reachgate_core::simulate::RecordSource;
use reachgate_core::text::{pluralize, printable};
use reachgate_core::yaml::Diagnostic;

use super::{LogArguments, print_decision_changes, print_json};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Args)]
// The usage shows `--audit` last, because it takes all the arguments that follow it.
#[command(override_usage = "reachgate diff [OPTIONS] <OLD> <NEW> [--audit [DIR]...]")]
pub(crate) struct Arguments {
    /// The configuration before the change
    old: PathBuf,
    /// The configuration after the change
    new: PathBuf,
    /// Also list the recorded calls that NEW decides differently, from the audit log in DIR
    /// [default: the log of OLD, or else of NEW]
    #[arg(long, value_name = "DIR", num_args = 0..)]
    audit: Option<Vec<PathBuf>>,
    /// Read only the calls from this time on: 2h (ago), 2026-12-25, or 2026-12-25T09:30 (UTC unless it
    /// has an offset)
    #[arg(long, value_name = "TIME", value_parser = crate::audit::parse_time, requires = "audit")]
    since: Option<String>,
    /// Print the comparison as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Status, Error> {
    let (old, new) = (PolicyFile::open(&arguments.old)?, PolicyFile::open(&arguments.new)?);
    // The old file is often a copy from version control, with no log beside it.
    let has_log = |file: &Path| Ok::<_, Diagnostic>(load_data_dir(file)?.join("audit").is_dir());
    let reader = arguments.audit.clone().map(|data_dir| {
        let config_path = if data_dir.is_empty() && has_log(&arguments.old)? {
            &arguments.old
        } else {
            &arguments.new
        };
        LogArguments { data_dir }.reader(config_path, arguments.since.clone())
    });
    let mut reader = reader.transpose()?;
    let report = old.compare(&new, reader.as_mut().map(|reader| reader as RecordSource<'_>))?;
    if arguments.json {
        print_json(serde_json::to_string(&report))?
    } else {
        print(&report)
    }
    Ok(Status::Clean)
}

fn print(report: &DiffReport) {
    if report.origins.is_empty() {
        say!("Each origin reaches the same as before.");
    }
    for difference in &report.origins {
        say!("{}", style(printable(&difference.origin)).bold());
        for name in &difference.gained {
            let suffix =
                if difference.on_conditions.contains(name) { ", on conditions" } else { "" };
            say!("  {} {}{suffix}", style("+ gained").red(), printable(name));
        }
        for name in &difference.lost {
            say!("  {} {}", style("- lost  ").green(), printable(name));
        }
        for changed in &difference.changed {
            say!(
                "  {} {}: {}",
                style("~ edited").yellow(),
                printable(&changed.capability),
                changed.how
            );
        }
    }
    if !report.other_changes.is_empty() {
        say!("\nOther changes:");
        for change in &report.other_changes {
            say!("  {}", printable(change));
        }
    }
    for file in &report.shared_files {
        say!("Both sides read the same {}, so a change in it does not show.", printable(file));
    }
    if let Some(replay) = &report.audit {
        say!(
            "\n{} of {} would be decided differently.",
            replay.different,
            pluralize(replay.calls, "recorded call")
        );
        print_decision_changes(replay, true);
    }
}
