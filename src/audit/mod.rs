//! `reachgate audit`

mod filter;
mod log;
mod source;
mod table;
mod task;
mod verify;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use reachgate_gateway::Config;
use reachgate_gateway::audit::Record;
use reachgate_gateway::text::printable;

pub(crate) use self::source::Log;
use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Read this folder, such as a campaign's --out, in place of the configuration's data_dir.
    /// Repeat it to read replicas together
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
    #[command(subcommand)]
    view: View,
}

#[derive(Subcommand)]
enum View {
    /// Print one line for each call
    Log(Box<log::Arguments>),
    /// Draw a task's calls as a tree
    Task {
        /// The task's id, from Reach-Task or the log, or the id of any of its calls
        id: String,
    },
    /// Check that no record was changed, removed or moved, and print the head
    Verify {
        /// A head that an earlier run printed, to find a cut tail too. One for each --data-dir
        #[arg(long, value_name = "HEAD")]
        head: Vec<String>,
    },
}

pub(crate) fn run(config: &Path, arguments: Arguments) -> Result<Status, Error> {
    let mut folders = arguments.data_dir;
    if folders.is_empty() {
        folders.push(Config::data_dir_of(config)?);
    }
    let mut log = Log::new(folders.clone());
    let mut out = BufWriter::new(io::stdout().lock());
    let shown = match arguments.view {
        View::Log(arguments) => log::print(&mut log, &arguments, &mut out),
        View::Task { id } => task::print(&mut log, &id, &mut out),
        // Its status must stand, whoever is reading.
        View::Verify { head } => return verify::run(&folders, &head),
    };
    match shown.and_then(|status| out.flush().map(|()| status)) {
        Ok(_) if log.is_damaged => Ok(Status::Failed),
        Ok(status) => Ok(status),
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Status::Clean),
        Err(error) => Err(error.into()),
    }
}

/// Who made a call, or gave an order.
fn actor(record: &Record) -> Option<String> {
    record
        .operator
        .as_ref()
        .map(|name| format!("operator {name}"))
        .or_else(|| record.caller.clone())
}

/// What came of a call, in a few words.
pub(crate) fn ending(record: &Record) -> String {
    let mut parts: Vec<String> = record.code.iter().map(ToString::to_string).collect();
    parts.extend(record.rule.iter().map(|rule| format!("by rule {rule}")));
    if !record.decision.stops() {
        parts.push(record.outcome.as_str().to_owned());
        parts.extend(record.duration_ms.map(|milliseconds| format!("in {milliseconds} ms")));
    }
    parts.extend(record.evidence.iter().map(|late| format!("(later: {})", late.outcome.as_str())));
    parts.extend(record.approval.iter().map(|id| match record.approved_by.as_slice() {
        [] => format!("({id})"),
        operators => format!("({id}, approved by {})", operators.join(" and ")),
    }));
    parts.extend(record.flagged.iter().map(|rule| format!("flagged by {rule}")));
    printable(&parts.join(" ")).into_owned()
}
