//! `reachgate rollout`: shows the candidate policy and the canaries, and controls a canary.

use std::path::Path;

use clap::{Args, Subcommand};
use console::style;
use reachgate_client::connection::percent_encode;
use reachgate_core::text::printable;
use serde_json::{Value, json};

use super::{Arguments, items, print_json, text, texts};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Show which calls the candidate policy decides differently, and how each canary is doing
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop sending new tasks to an agent's canary
    Pause(CanaryArguments),
    /// Send tasks to an agent's canary again, and restart its evaluation
    Resume(CanaryArguments),
    /// Stop sending any calls to an agent's canary
    RollBack(CanaryArguments),
}

#[derive(Args)]
pub(crate) struct CanaryArguments {
    /// The agent that has the canary
    agent: String,
    /// Your reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub(crate) async fn run(config: &Path, arguments: Arguments<Action>) -> Result<Status, Error> {
    let client = arguments.connection.open(config)?;
    let (verb, CanaryArguments { agent, reason }) = match arguments.action {
        Action::Status { json } => {
            let rollouts = client.get("rollouts").await?;
            if json {
                print_json(&rollouts)
            } else {
                print(&rollouts)
            }
            return Ok(Status::Clean);
        }
        Action::Pause(target) => ("pause", target),
        Action::Resume(target) => ("resume", target),
        Action::RollBack(target) => ("roll-back", target),
    };
    let route = format!("canaries/{}/{verb}", percent_encode(agent.trim()));
    print_canary(&client.post(&route, &json!({"reason": reason})).await?);
    Ok(Status::Clean)
}

fn print(rollouts: &Value) {
    match rollouts.get("candidate").filter(|candidate| !candidate.is_null()) {
        Some(candidate) => print_candidate(candidate),
        None => say!("No candidate policy is being tried."),
    }
    if items(rollouts, "canaries").is_empty() {
        say!("No agent has a canary.");
    }
    for canary in items(rollouts, "canaries") {
        say!("");
        print_canary(canary);
    }
}

fn print_candidate(candidate: &Value) {
    let [calls, different, missed] =
        ["calls", "different", "missed"].map(|key| number(candidate, key));
    say!(
        "The candidate differs on {different} of {calls} calls since {}.",
        text(candidate, "since")
    );
    for shift in items(candidate, "shifts") {
        let [before, after, capability, cause] =
            ["before", "after", "capability", "cause"].map(|key| text(shift, key));
        say!(
            "{:>7}  {before} → {after}  {} → {capability}",
            number(shift, "count"),
            texts(shift, "chain").join(" → ")
        );
        say!("         {cause}");
        say!("         {}", style(texts(shift, "calls").join(" ")).dim());
    }
    for (why, count) in candidate.get("unsure").and_then(Value::as_object).into_iter().flatten() {
        say!("{:>7}  not compared: {}", count.to_string(), printable(why));
    }
    if missed > 0.0 {
        say!(
            "{missed:>7}  calls or call results were left out, because the comparison fell behind"
        );
    }
}

fn print_canary(canary: &Value) {
    let [agent, url, stage, time, by, reason] =
        ["agent", "url", "stage", "time", "by", "reason"].map(|key| text(canary, key));
    say!(
        "{}  {}  {}% to {url}",
        style(agent).bold(),
        stage.replace('_', " "),
        number(canary, "percent")
    );
    if !by.is_empty() {
        say!("  since {time}, by {by}{}{reason}", if reason.is_empty() { "" } else { ": " });
    }
    for variant in ["stable", "canary"] {
        let counts = canary.get(variant).unwrap_or(&Value::Null);
        let [ended, completed, errors, person] =
            ["ended", "completed", "errors", "needed_a_person"].map(|key| number(counts, key));
        say!(
            "  {variant}  {completed} of {ended} tasks completed, {errors} met an error, {person} needed a person"
        );
    }
}

fn number(value: &Value, key: &str) -> f64 {
    value.get(key).and_then(Value::as_f64).unwrap_or_default()
}
