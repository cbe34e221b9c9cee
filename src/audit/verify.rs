//! `reachgate audit verify`: checks the audit log's hash chain.

use std::path::{Path, PathBuf};

use console::style;
use reachgate_audit::verify;
use reachgate_core::text::{pluralize, printable};

use crate::terminal::say;
use crate::{Error, Status};

pub(super) fn run(folders: &[PathBuf], heads: &[String]) -> Result<Status, Error> {
    if !heads.is_empty() && heads.len() != folders.len() {
        return Err("give one --head for each --data-dir, in the same order".into());
    }
    let statuses =
        folders.iter().enumerate().map(|(position, folder)| check(folder, heads.get(position)));
    let statuses = statuses.collect::<Result<Vec<_>, _>>()?;
    let worst =
        [Status::Failed, Status::Inconclusive].into_iter().find(|status| statuses.contains(status));
    Ok(worst.unwrap_or(Status::Clean))
}

fn check(folder: &Path, head: Option<&String>) -> Result<Status, Error> {
    let report = verify(folder, head.map(String::as_str))?;
    let log = folder.join("audit");
    for location in &report.torn_lines {
        say!("note: {location} was left unfinished by a crash, and does not count as a record");
    }
    for error in &report.errors {
        say!("{} {}", style("fault:").red().bold(), printable(error));
    }
    if !report.errors.is_empty() {
        say!("{} {} does not verify.", style("Broken.").red().bold(), log.display());
        return Ok(Status::Failed);
    }
    if report.lines == 0 {
        say!("{} {} has no records.", style("Could not tell:").yellow().bold(), log.display());
        return Ok(Status::Inconclusive);
    }
    let pruned = match report.pruned {
        0 => String::new(),
        pruned => format!(", after {pruned} that retention dropped"),
    };
    let lines = pluralize(report.lines.try_into().unwrap_or(usize::MAX), "record");
    say!("{} {lines} in {}{pruned}.", style("Verified").green().bold(), log.display());
    say!("head: {}", report.head);
    if report.is_head_too_old {
        let label = style("Could not tell:").yellow().bold();
        say!(
            "{label} retention has dropped the head that was given, so records removed from the end of the log cannot be detected."
        );
        return Ok(Status::Inconclusive);
    }
    Ok(Status::Clean)
}
