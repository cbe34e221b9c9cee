//! `reachgate block` and `reachgate unblock`: add, list and remove blocks.

use std::path::Path;

use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use super::{Connection, print_list, text};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).args(["agent", "subject", "capability", "list"])))]
pub(crate) struct Block {
    #[command(flatten)]
    arguments: BlockArguments,
    /// List the blocks that are in force
    #[arg(long)]
    list: bool,
    /// With --list: print JSON Lines
    #[arg(long, conflicts_with_all = ["agent", "subject", "capability"])]
    json: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).args(["agent", "subject", "capability"])))]
pub(crate) struct Unblock {
    #[command(flatten)]
    arguments: BlockArguments,
}

#[derive(Args)]
struct BlockArguments {
    /// Apply to every call by this agent, to it, or in a chain that has passed through it
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Apply to every call made for this end user
    #[arg(long, value_name = "SUBJECT")]
    subject: Option<String>,
    /// Apply to every call of these capabilities, or in a chain that has used one of them
    #[arg(long, value_name = "SELECTOR")]
    capability: Option<String>,
    /// Your reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) async fn block(
    config: &Path,
    Block { arguments, list, json }: Block,
) -> Result<Status, Error> {
    if !list {
        let block = arguments.send(config, "block").await?;
        say!("Blocked {}.", describe_target(&block));
        if block.get("was_blocked").is_some() {
            say!(
                "{} had blocked it already, at {}. That block stays, with its reason.",
                text(&block, "operator"),
                text(&block, "time")
            );
        }
        return Ok(Status::Clean);
    }
    let answer = arguments.connection.open(config)?.get("blocks").await?;
    print_list(&answer, "blocks", json, "Nothing is blocked.", |block| {
        let [time, operator, reason] = ["time", "operator", "reason"].map(|key| text(block, key));
        say!(
            "{}",
            format!("{time}  {}  by {operator}  {reason}", describe_target(block)).trim_end()
        );
    });
    Ok(Status::Clean)
}

pub(crate) async fn unblock(
    config: &Path,
    Unblock { arguments }: Unblock,
) -> Result<Status, Error> {
    say!("Unblocked {}.", describe_target(&arguments.send(config, "unblock").await?));
    Ok(Status::Clean)
}

impl BlockArguments {
    async fn send(self, config: &Path, route: &str) -> Result<Value, Error> {
        let Self { agent, subject, capability, reason, connection } = self;
        let arguments =
            json!({"agent": agent, "subject": subject, "capability": capability, "reason": reason});
        Ok(connection.open(config)?.post(route, &arguments).await?)
    }
}

/// Says what a block applies to, such as `agent guide`.
fn describe_target(block: &Value) -> String {
    let kind =
        ["agent", "subject", "capability"].into_iter().find(|kind| block.get(kind).is_some());
    kind.map(|kind| format!("{kind} {}", text(block, kind))).unwrap_or_default()
}
