//! `reachgate reconcile`: lists and clears the writes whose outcome is unknown.

use std::path::Path;

use clap::Subcommand;
use reachgate_client::connection::percent_encode;
use serde_json::json;

use super::{Arguments, print_list, text};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Subcommand)]
pub(crate) enum Action {
    /// List the writes whose outcome is unknown, which a `reconcile` rule keeps from being repeated
    List {
        /// Print JSON Lines
        #[arg(long)]
        json: bool,
    },
    /// Allow a write to be repeated, once you have found out whether it took effect
    Clear {
        /// The call's id, from `reconcile list`
        call: String,
        /// A note on what you found, for the audit log
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub(crate) async fn run(config: &Path, arguments: Arguments<Action>) -> Result<Status, Error> {
    let client = arguments.connection.open(config)?;
    match arguments.action {
        Action::List { json } => {
            let answer = client.get("unknown-writes").await?;
            print_list(&answer, "writes", json, "No write has an unknown outcome.", |write| {
                let [time, call, capability, task, rule] =
                    ["time", "call", "capability", "task", "rule"].map(|key| text(write, key));
                say!("{time}  {call}  {capability}  task {task}  rule {rule}");
            });
        }
        Action::Clear { call, reason } => {
            let route = format!("unknown-writes/{}/clear", percent_encode(call.trim()));
            let write = client.post(&route, &json!({"reason": reason})).await?;
            say!(
                "Cleared {}: it no longer prevents calls of {}.",
                text(&write, "call"),
                text(&write, "capability")
            );
        }
    }
    Ok(Status::Clean)
}
