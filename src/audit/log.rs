//! `reachgate audit log`: prints the audit records as text, JSON Lines or CSV.

use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use console::style;
use reachgate_core::pin::CHANGED_TOOL;
use reachgate_core::record::Record;
use reachgate_core::text::{self, printable, printable_json};

use super::filter::Filter;
use super::{MergedLog, actor, describe_outcome, table};
use crate::{Status, terminal};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(super) struct Arguments {
    /// Print JSON Lines, with every field
    #[arg(long)]
    json: bool,
    /// Print CSV, safe to open in a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Keep running, and print each call as it ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    filter: Filter,
}

pub(super) fn print(
    log: &mut MergedLog,
    arguments: &Arguments,
    out: &mut impl Write,
) -> io::Result<Status> {
    let Arguments { json, csv, follow, filter } = arguments;
    let mut records = if *follow { log.follow()? } else { log.records()? };
    if *csv {
        table::write_header(&mut *out)?;
    }
    loop {
        for record in records.by_ref().filter(|record| filter.matches(record)) {
            match (json, csv) {
                (true, _) => writeln!(out, "{}", printable_json(&serde_json::to_string(&record)?))?,
                (_, true) => table::write_row(&mut *out, &record)?,
                _ => writeln!(out, "{}", format_line(&record).trim_end())?,
            }
        }
        if !follow {
            return Ok(Status::Clean);
        }
        out.flush()?;
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn format_line(record: &Record) -> String {
    let callers = if record.chain.is_empty() {
        actor(record).unwrap_or_else(|| "?".to_owned())
    } else {
        record.chain.join(" → ")
    };
    let target = Some(record.target()).filter(|target| !target.is_empty());
    let target = target.as_deref().unwrap_or("?");
    let path = match record.method.as_deref() {
        Some(CHANGED_TOOL) if record.housekeeping && record.caller.is_none() => {
            format!("{target} differs from its pin")
        }
        _ => format!("{callers} → {target}"),
    };
    let path = printable(&path).into_owned();
    format!(
        "{}  {:<18}  {:<10}  {}  {}  {}  {}",
        style(printable(&record.time)).dim(),
        printable(record.task.as_deref().unwrap_or("-")),
        terminal::styled_record_decision(record),
        if record.housekeeping { style(path).dim() } else { style(path).bold() },
        describe_outcome(record),
        style(printable(&record.call)).dim(),
        style(text::format_arguments(&record.args, 40)).dim(),
    )
}
