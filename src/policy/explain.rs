//! `reachgate explain`: shows each step of the decision on a recorded or hypothetical call.

use std::path::Path;

use clap::Args;
use console::style;
use reachgate_analysis::{Explanation, PolicyFile, StepOutcome};
use reachgate_core::text::printable;

use super::{LogArguments, print_json, print_notes, print_path};
use crate::terminal::{self, say};
use crate::{Error, Status, audit};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The id of a recorded call, from the Reach-Call header or the audit log
    #[arg(required_unless_present_any = ["chain", "call"], conflicts_with_all = ["chain", "call", "args", "request", "subject", "claims"])]
    id: Option<String>,
    /// Explain a call that has not been made. List its callers here, origin first
    #[arg(long, value_name = "A,B", requires = "call")]
    chain: Option<String>,
    /// The capability that the last agent in --chain calls
    #[arg(long, value_name = "AGENT/CAPABILITY", requires = "chain")]
    call: Option<String>,
    /// The call's arguments [default: generated values that fit the capability]
    #[arg(long, value_name = "JSON", requires = "chain")]
    args: Option<String>,
    /// What the end user wrote to the first agent, for `provenance` rules
    #[arg(long, value_name = "TEXT", requires = "chain")]
    request: Option<String>,
    /// The end user for whom the call is made
    #[arg(long, value_name = "NAME", requires = "chain")]
    subject: Option<String>,
    /// The end user's claims
    #[arg(long, value_name = "JSON", requires = "subject")]
    claims: Option<String>,
    /// Print the explanation as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    log: LogArguments,
}

pub(crate) fn run(path: &Path, arguments: &Arguments) -> Result<Status, Error> {
    let file = PolicyFile::open(path)?;
    let Arguments { id, chain, call, args, request, subject, claims, json, log } = arguments;
    let explanation = match chain.as_ref().zip(call.as_ref()) {
        Some((chain, call)) => file.explain(
            chain,
            call,
            (args.as_deref(), request.as_deref()),
            (subject.as_deref(), claims.as_deref()),
        )?,
        None => {
            let id = id.as_deref().unwrap_or("").trim();
            let missing = || {
                format!(
                    "the audit log has no call `{}`. `reachgate audit log` lists the recorded calls. For a call from a campaign, pass its --out folder as --data-dir",
                    printable(id)
                )
            };
            file.explain_recorded(id, &mut log.reader(path, None)?)?.ok_or_else(missing)?
        }
    };
    if *json {
        print_json(serde_json::to_string(&explanation))?
    } else {
        print(&explanation)
    }
    Ok(Status::Clean)
}

fn print(explanation: &Explanation) {
    if let Some(record) = &explanation.recorded {
        let call_path = format!("{} → {}", record.chain.join(" → "), record.target());
        say!(
            "{}  {}  {}",
            style(printable(&record.call)).bold(),
            printable(&record.time),
            printable(call_path.trim_start_matches(" → "))
        );
        say!(
            "Recorded: {} {}",
            terminal::styled_decision(record.decision),
            audit::describe_outcome(record)
        );
        if let Some(cause) = &record.cause {
            say!("  {}", printable(cause));
        }
        terminal::account_lines(&explanation.account).iter().for_each(|line| say!("{line}"));
        say!();
    }
    print_path(&explanation.path);
    say!();
    for step in &explanation.steps {
        let verdict = match step.verdict {
            StepOutcome::Pass => style("pass").green(),
            StepOutcome::Fail => style("FAIL").red().bold(),
            StepOutcome::Hold => style("HOLD").yellow().bold(),
            StepOutcome::Skip => style("skip").dim(),
        };
        say!(
            "  {verdict}  {:<10}  {}  {}",
            step.step,
            printable(&step.text),
            style(printable(&step.places.join(", "))).dim()
        );
    }
    if let Some(last) = explanation.path.last() {
        let why =
            last.code.zip(last.cause.as_ref()).map(|(code, cause)| format!(" {code}: {cause}"));
        say!(
            "\nDecision: {}{}",
            terminal::styled_decision(last.decision).bold(),
            printable(&why.unwrap_or_default())
        );
    }
    print_notes(&explanation.notes);
}
