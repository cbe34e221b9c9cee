//! `reachgate audit`

mod log;
mod task;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use reachgate_gateway::Config;
use reachgate_gateway::audit::{Decision, Reader, Record};
use reachgate_gateway::text::printable;

use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Read this folder, such as a campaign's --out, in place of the configuration's data_dir
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    view: View,
}

#[derive(Subcommand)]
enum View {
    /// Print one line for each call
    Log {
        /// Print JSON Lines, with every field
        #[arg(long)]
        json: bool,
    },
    /// Draw a task's calls as a tree
    Task {
        /// The task's id, from Reach-Task or the log, or the id of any of its calls
        id: String,
    },
}

pub(crate) fn run(config: &Path, arguments: Arguments) -> Result<Status, Error> {
    let data_dir = match arguments.data_dir {
        Some(folder) => folder,
        None => Config::data_dir_of(config)?,
    };
    let mut log = Log { data_dir, damaged: false };
    let mut out = BufWriter::new(io::stdout().lock());
    let shown = match arguments.view {
        View::Log { json } => log::print(&mut log, json, &mut out),
        View::Task { id } => task::print(&mut log, &id, &mut out),
    };
    match shown.and_then(|status| out.flush().map(|()| status)) {
        Ok(_) if log.damaged => Ok(Status::Failed),
        Ok(status) => Ok(status),
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Status::Clean),
        Err(error) => Err(error.into()),
    }
}

struct Log {
    data_dir: PathBuf,
    damaged: bool,
}

impl Log {
    /// Every readable record. A damaged line is reported, and hides nothing after it.
    fn records(&mut self) -> io::Result<impl Iterator<Item = Record>> {
        let is_first_reading = !self.damaged;
        Ok(Reader::open(&self.data_dir)?.filter_map(move |record| {
            let report = |error: &io::Error| {
                self.damaged = true;
                if is_first_reading {
                    eprintln!("warning: {error}");
                }
            };
            record.inspect_err(report).ok()
        }))
    }
}

/// What came of a call, in a few words.
fn ending(record: &Record) -> String {
    let mut parts: Vec<String> = record.code.iter().map(ToString::to_string).collect();
    parts.extend(record.rule.iter().map(|rule| format!("by rule {rule}")));
    if record.decision != Decision::Deny {
        parts.push(record.outcome.as_str().to_owned());
        parts.extend(record.duration_ms.map(|milliseconds| format!("in {milliseconds} ms")));
    }
    parts.extend(record.flagged.iter().map(|rule| format!("flagged by {rule}")));
    printable(&parts.join(" ")).into_owned()
}
