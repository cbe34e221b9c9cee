//! `reachgate audit log`

use std::io::{self, Write};

use console::style;
use reachgate_gateway::audit::Record;
use reachgate_gateway::text::{printable, printable_json};

use super::{Log, ending};
use crate::{Status, terminal};

pub(super) fn print(log: &mut Log, json: bool, out: &mut impl Write) -> io::Result<Status> {
    for record in log.records()? {
        if json {
            writeln!(out, "{}", printable_json(&serde_json::to_string(&record)?))?;
        } else {
            writeln!(out, "{}", line(&record).trim_end())?;
        }
    }
    Ok(Status::Clean)
}

fn line(record: &Record) -> String {
    let callers = if record.chain.is_empty() { "?".to_owned() } else { record.chain.join(" → ") };
    let path = printable(&format!("{callers} → {}", record.target())).into_owned();
    format!(
        "{}  {:<18}  {:<10}  {}  {}  {}",
        style(printable(&record.time)).dim(),
        printable(record.task.as_deref().unwrap_or("-")),
        terminal::decision(record.decision),
        if record.housekeeping { style(path).dim() } else { style(path).bold() },
        ending(record),
        style(terminal::arguments(&record.args, 40)).dim(),
    )
}
