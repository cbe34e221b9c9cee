//! `reachgate audit`: reads and verifies the audit log.

mod filter;
mod log;
mod source;
mod table;
mod task;
mod verify;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use reachgate_core::document::load_data_dir;
use reachgate_core::policy::Policy;
use reachgate_core::record::Record;
use reachgate_core::text::printable;

pub(crate) use self::filter::parse_time;
pub(crate) use self::source::MergedLog;
use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Read the audit log in this folder, such as a campaign's --out, instead of the
    /// configuration's data_dir. Repeat it to read replicas together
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
        /// The task's id, from the Reach-Task header or the log, or the id of any of its calls
        id: String,
    },
    /// Check that no record was changed, removed or moved, and print the head of the log's hash
    /// chain
    Verify {
        /// A head that an earlier run printed, to also detect records removed from the end. Give
        /// one for each --data-dir
        #[arg(long, value_name = "HEAD")]
        head: Vec<String>,
    },
}

pub(crate) fn run(config: &Path, arguments: Arguments) -> Result<Status, Error> {
    let mut folders = arguments.data_dir;
    if folders.is_empty() {
        folders.push(load_data_dir(config)?);
    }
    let mut log = MergedLog::new(folders.clone());
    let mut out = BufWriter::new(io::stdout().lock());
    let shown = match arguments.view {
        View::Log(arguments) => log::print(&mut log, &arguments, &mut out),
        View::Task { id } => {
            task::print(&mut log, &id, Policy::load(config).ok().as_ref(), &mut out)
        }
        // Return early, so that a closed pipe cannot turn a failure into a success.
        View::Verify { head } => return verify::run(&folders, &head),
    };
    match shown.and_then(|status| out.flush().map(|()| status)) {
        Ok(_) if log.is_damaged => Ok(Status::Failed),
        Ok(status) => Ok(status),
        // The reader, such as `head`, has closed the pipe because it has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Status::Clean),
        Err(error) => Err(error.into()),
    }
}

/// Returns the agent that made a call, or the operator who took an admin action.
fn actor(record: &Record) -> Option<String> {
    record
        .operator
        .as_ref()
        .map(|name| match &record.caller {
            Some(origin) => format!("the end user of {origin}"),
            None => format!("operator {name}"),
        })
        .or_else(|| record.caller.clone())
}

/// Describes how a call ended, in a few words.
pub(crate) fn describe_outcome(record: &Record) -> String {
    let mut parts: Vec<String> = record.code.iter().map(ToString::to_string).collect();
    parts.extend(record.rule.iter().map(|rule| format!("by rule {rule}")));
    if !record.decision.stops_call() {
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
