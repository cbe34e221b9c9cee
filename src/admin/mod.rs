//! The commands that control a running gateway through its admin API.

pub(crate) mod approvals;
pub(crate) mod blocks;
pub(crate) mod reconcile;
pub(crate) mod rollout;

use std::path::Path;

use clap::{Args, Subcommand};
use reachgate_client::admin::AdminClient;
use reachgate_core::document::Document;
use reachgate_core::text::{printable, printable_json};
use reachgate_gateway::settings::admin_url;
use serde_json::Value;

use crate::Error;
use crate::terminal::say;

/// The variable that holds the operator's token. A flag would show in the process list.
const TOKEN_VARIABLE: &str = "REACHGATE_TOKEN";

#[derive(Args)]
pub(crate) struct Arguments<Action: Subcommand> {
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    action: Action,
}

#[derive(Args)]
struct Connection {
    /// The admin API's address [default: from the configuration]. Set REACHGATE_TOKEN to your
    /// operator token
    #[arg(long, global = true, value_name = "URL")]
    admin: Option<String>,
}

impl Connection {
    fn open(self, config: &Path) -> Result<AdminClient, Error> {
        let url = match self.admin {
            Some(url) if url.contains("://") => url,
            Some(address) => format!("http://{address}"),
            None => admin_url(&Document::load(config)?)?,
        };
        let token = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty());
        let token =
            token.ok_or(format!("set {TOKEN_VARIABLE} to your token from `admin.operators`"))?;
        Ok(AdminClient::new(&url, &token))
    }
}

/// Prints the list under `key`, as JSON Lines or with `show`. In text form, an empty list prints
/// `empty_message`.
fn print_list(answer: &Value, key: &str, json: bool, empty_message: &str, show: impl Fn(&Value)) {
    for item in items(answer, key) {
        if json { print_json(item) } else { show(item) }
    }
    if !json && items(answer, key).is_empty() {
        say!("{empty_message}");
    }
}

fn print_json(value: &Value) {
    say!("{}", printable_json(&value.to_string()));
}

fn items<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Returns the string under `key`, escaped for a terminal, or an empty string if there is none.
fn text(value: &Value, key: &str) -> String {
    printable(value.get(key).and_then(Value::as_str).unwrap_or("")).into_owned()
}

fn texts(value: &Value, key: &str) -> Vec<String> {
    items(value, key)
        .iter()
        .filter_map(Value::as_str)
        .map(|text| printable(text).into_owned())
        .collect()
}
