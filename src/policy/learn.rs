//! `reachgate learn`: writes the narrowest policy that allows the calls in the audit log.

use std::path::{Path, PathBuf};

use clap::Args;
use console::{Alignment, measure_text_width, pad_str, style};
use reachgate_analysis::{
    GrantEvidence, HousekeepingReport, LearnOptions, LearnReport, PolicyFile,
};
use reachgate_core::text::{join_truncated, pluralize, printable};
use reachgate_core::tool_schemas::ToolSchemas;
use reachgate_gateway::proxy::fetch_tool_schemas;
use reachgate_gateway::settings::Deployment;

use super::{LogArguments, print_decision_changes, print_notes};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Where to write the learned configuration
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also restrict each origin to the argument values that it used in the log, except for free
    /// text
    #[arg(long)]
    pin_args: bool,
    /// Also write rules that let recipients, accounts, URLs, paths and ids come only from the end
    /// user's request, or from the reply fields that they came from in the log
    #[arg(long)]
    provenance: bool,
    /// Leave the capabilities and the grants as they are written
    #[arg(long, conflicts_with = "pin_args")]
    keep_grants: bool,
    /// Read only the calls from this time on: 2h (ago), 2026-12-25, or 2026-12-25T09:30 (UTC unless it
    /// has an offset)
    #[arg(long, value_name = "TIME", value_parser = crate::audit::parse_time)]
    since: Option<String>,
    #[command(flatten)]
    log: LogArguments,
}

pub(crate) async fn run(path: &Path, arguments: &Arguments) -> Result<Status, Error> {
    let (file, out) = (PolicyFile::open(path)?, &arguments.out);
    // A running gateway would load the new policy before anyone had reviewed it.
    if out.canonicalize().is_ok_and(|out| path.canonicalize().is_ok_and(|path| path == out)) {
        return Err(format!("--out is the configuration itself. Write another file, read it, and then move it to {}", path.display()).into());
    }
    let report = learn(&file, path, arguments).await?;
    let print_skipped = || {
        for (reason, count) in &report.skipped {
            say!("Not learnt from {}: {}.", pluralize(*count, "call"), printable(reason));
        }
    };
    let Some(text) = &report.text else {
        print_skipped();
        say!(
            "{} the log has no call to learn from. Run `reachgate serve` with `mode: observe`, and use the agents.",
            style("Nothing was written:").yellow().bold()
        );
        return Ok(Status::Inconclusive);
    };
    write_with_permissions_of(path, out, text)
        .map_err(|error| format!("cannot write {}: {error}", out.display()))?;
    say!("Wrote {}, in enforce mode, from {}.\n", out.display(), pluralize(report.calls, "call"));
    if !arguments.keep_grants {
        print_evidence(&report.grants);
    }
    if !report.rules.is_empty() {
        say!(
            "New rules, which ask the end user about a value from any other source: {}.",
            printable(&report.rules.join(", "))
        );
    }
    if !report.new_capabilities.is_empty() {
        say!(
            "New capabilities, whose `effect` you should check: {}.",
            printable(&join_truncated(&report.new_capabilities, 20))
        );
    }
    print_skipped();
    let replay = &report.replay;
    say!(
        "The new file admits {} of the {} that passed.",
        replay.calls - replay.different - replay.unsure.values().sum::<usize>(),
        pluralize(replay.calls, "call")
    );
    print_decision_changes(replay, false);
    print_housekeeping(&report.housekeeping);
    for agent in report.without_schemas.iter().filter(|_| !arguments.keep_grants) {
        print_notes(&[format!(
            "`{agent}` could not be asked for the schemas of its tools, so their `params` have only the arguments that were seen"
        )]);
    }
    print_notes(&report.notes);
    say!("Next: reachgate check -c {}", out.display());
    Ok(Status::Clean)
}

/// Learns a policy from the log. A server is asked for its tools only if the gateway recorded no
/// list of them.
async fn learn(
    file: &PolicyFile,
    path: &Path,
    arguments: &Arguments,
) -> Result<LearnReport, Error> {
    let options = LearnOptions {
        pins_arguments: arguments.pin_args,
        writes_provenance_rules: arguments.provenance,
        keeps_grants: arguments.keep_grants,
    };
    let (mut log, mut schemas) =
        (arguments.log.reader(path, arguments.since.clone())?, ToolSchemas::default());
    for folder in arguments.log.folders(path)? {
        schemas.extend(ToolSchemas::read(&folder));
    }
    let report = file.learn(&mut log, &schemas, options, &arguments.out)?;
    let servers = Vec::from_iter(report.without_schemas.iter().cloned());
    if servers.is_empty() {
        return Ok(report);
    }
    // Without the file's secrets and programs, no server can be reached.
    let Ok(deployment) = Deployment::load(path) else { return Ok(report) };
    schemas.extend(fetch_tool_schemas(deployment, &servers).await?);
    file.learn(&mut log, &schemas, options, &arguments.out)
}

fn print_housekeeping(HousekeepingReport { requests, refused }: &HousekeepingReport) {
    if *requests > 0 {
        let admitted = requests - refused.values().sum::<usize>();
        let all = pluralize(*requests, "other request");
        say!("It admits {admitted} of the {all} that passed, such as handshakes and lists.");
    }
    for (reason, count) in refused {
        say!("  It refuses {}, {}.", pluralize(*count, "request"), printable(reason));
    }
}

/// Writes `out` with the permissions of `original`, because it contains any secret that was typed
/// into that file.
fn write_with_permissions_of(original: &Path, out: &Path, text: &str) -> std::io::Result<()> {
    let mut options = std::fs::OpenOptions::new();
    #[cfg(unix)]
    {
        use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
        options.mode(std::fs::metadata(original)?.permissions().mode() & 0o666 | 0o600);
    }
    if let Some(folder) = out.parent() {
        std::fs::create_dir_all(folder)?;
    }
    std::io::Write::write_all(
        &mut options.write(true).create(true).truncate(true).open(out)?,
        text.as_bytes(),
    )
}

fn print_evidence(grants: &[GrantEvidence]) {
    let name = |grant: &GrantEvidence| {
        printable(&format!("{} → {}", grant.caller, grant.capability)).into_owned()
    };
    let width = grants.iter().map(|grant| measure_text_width(&name(grant))).max().unwrap_or(0);
    let padded = |text: &str| pad_str(text, width, Alignment::Left, None).into_owned();
    say!("  {}    calls  tasks  for", padded("grant"));
    for grant in grants {
        let thin = if grant.tasks == "1" {
            format!("  {}", style("(seen rarely)").yellow())
        } else {
            String::new()
        };
        say!(
            "  {}  {:>7}  {:>5}  {}{thin}",
            padded(&name(grant)),
            grant.calls,
            grant.tasks,
            printable(&join_truncated(&grant.origins, 4))
        );
    }
    say!();
}
