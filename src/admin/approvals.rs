//! `reachgate approvals`: lists, shows, approves and denies held calls.

use std::path::Path;

use clap::{Args, Subcommand};
use console::style;
use reachgate_client::admin::AdminClient;
use reachgate_client::connection::percent_encode;
use reachgate_core::record::Record;
use reachgate_core::text::{self, printable, printable_json, truncate};
use serde_json::{Value, json};

use super::{Arguments, items, print_json, print_list, text, texts};
use crate::terminal::{self, say};
use crate::{Error, Status, audit};

/// `approvals list` shortens argument values to this length. `approvals show` prints them in full.
const MAX_VALUE_LEN: usize = 300;

#[derive(Subcommand)]
pub(crate) enum Action {
    /// List the requests that are waiting for an answer, oldest first
    List {
        /// Print JSON Lines, with every field
        #[arg(long)]
        json: bool,
        /// Also list the requests that were denied, or approved but not yet used
        #[arg(long)]
        all: bool,
    },
    /// Show one request, with its arguments in full
    Show {
        /// The approval's id, from `approvals list` or the Reach-Approval header
        id: String,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Approve a request, so that the caller can repeat the same call once
    Approve(DecisionArguments),
    /// Deny a request, so that the same call is refused until the request expires
    Deny(DecisionArguments),
}

#[derive(Args)]
pub(crate) struct DecisionArguments {
    /// The approval's id, from `approvals list` or the Reach-Approval header
    id: String,
    /// Your reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub(crate) async fn run(config: &Path, arguments: Arguments<Action>) -> Result<Status, Error> {
    let client = arguments.connection.open(config)?;
    match arguments.action {
        Action::List { json, all } => {
            let answer = client.get(if all { "approvals?all" } else { "approvals" }).await?;
            print_list(
                &answer,
                "approvals",
                json,
                "No calls are waiting for approval.",
                |request| print(request, MAX_VALUE_LEN),
            );
        }
        Action::Show { id, json } => {
            let request = client.get(&format!("approvals/{}", percent_encode(id.trim()))).await?;
            if json { print_json(&request) } else { print(&request, usize::MAX) }
        }
        Action::Approve(answer) => decide(&client, "approve", answer).await?,
        Action::Deny(answer) => decide(&client, "deny", answer).await?,
    }
    Ok(Status::Clean)
}

async fn decide(client: &AdminClient, verb: &str, answer: DecisionArguments) -> Result<(), Error> {
    let route = format!("approvals/{}/{verb}", percent_encode(answer.id.trim()));
    let request = client.post(&route, &json!({"reason": answer.reason})).await?;
    let [id, capability, expires] = ["id", "capability", "expires"].map(|key| text(&request, key));
    let capability = if capability.is_empty() { text(&request, "method") } else { capability };
    match text(&request, "status").as_str() {
        "approved" => {
            say!("Approved {id}: this call of {capability} can be made once, until {expires}.")
        }
        "denied" => say!("Denied {id}: this call of {capability} is refused until {expires}."),
        _ => {
            let open =
                items(&request, "rules").iter().filter(|rule| text(rule, "approved_by").is_empty());
            say!(
                "Your approval was recorded. {id} still needs {}.",
                open.map(describe_rule).collect::<Vec<_>>().join(" and ")
            );
        }
    }
    Ok(())
}

fn print(request: &Value, max_value_len: usize) {
    let field = |label: &str, value: &str| {
        if !value.is_empty() {
            say!("  {} {value}", style(format!("{label:<14}")).dim());
        }
    };
    let id = text(request, "id");
    say!(
        "{}  {}  {}",
        style(&id).bold(),
        style(text(request, "status")).yellow(),
        style(text(request, "capability")).bold()
    );
    field("chain", &texts(request, "chain").join(" → "));
    field("end user", &text(request, "subject"));
    field("method", &text(request, "method"));
    let mut is_shortened = false;
    let members = |key, label| {
        let members = request.get(key).and_then(Value::as_object).into_iter().flatten();
        members.enumerate().map(move |(position, it)| (if position == 0 { label } else { "" }, it))
    };
    for (label, (name, value)) in members("args", "arguments").chain(members("answers", "answers"))
    {
        let value = value.to_string();
        let shown = truncate(&value, max_value_len);
        is_shortened |= shown != value;
        // Quote an unusual name as JSON, so that it cannot pass for a name followed by a value.
        let name = if name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
            name.clone()
        } else {
            json!(name).to_string()
        };
        field(label, &format!("{} = {}", printable(&name), printable_json(&shown)));
    }
    if request.get("args_cut") == Some(&Value::Bool(true)) {
        field(
            "",
            &style(
                "Part of the arguments is hidden because it is too long or secret. An approval covers the hidden part too.",
            )
            .red()
            .to_string(),
        );
    } else if is_shortened {
        field(
            "",
            &style(format!("Shortened: see `reachgate approvals show {id}`")).yellow().to_string(),
        );
    }
    for (position, source) in texts(request, "where_from").iter().enumerate() {
        field(if position == 0 { "sources" } else { "" }, &style(source).yellow().to_string());
    }
    field("upstream", &text(request, "upstream"));
    field(
        "held by",
        &items(request, "rules").iter().map(describe_rule).collect::<Vec<_>>().join(", "),
    );
    field("because", &text(request, "cause"));
    let scores = request.get("scores").and_then(Value::as_object);
    field("scores", &scores.map(|scores| text::format_arguments(scores, 20)).unwrap_or_default());
    let reason = request.get("reason").filter(|reason| !reason.is_null());
    field(
        "caller says",
        &reason.map(|reason| printable_json(&reason.to_string()).into_owned()).unwrap_or_default(),
    );
    field("asked", &format!("{}, expires {}", text(request, "time"), text(request, "expires")));
    field("task", &text(request, "task"));
    let calls = items(request, "task_so_far")
        .iter()
        .filter_map(|call| serde_json::from_value::<Record>(call.clone()).ok());
    for call in calls {
        let caller = call.caller.as_deref().unwrap_or("?");
        let step = printable(&format!("{caller} → {}", call.target())).into_owned();
        // A call that has no result yet is one of those that led to the held call.
        let outcome = if call.result.is_none() && !call.decision.stops_call() {
            "open".to_owned()
        } else {
            audit::describe_outcome(&call)
        };
        let args = style(text::format_arguments(&call.args, 120)).dim();
        say!("    {step}  {}  {outcome}  {args}", terminal::styled_record_decision(&call));
    }
    say!("");
}

/// Names a rule that holds the call, and says who approved or who may approve.
fn describe_rule(rule: &Value) -> String {
    let note = match (text(rule, "approved_by"), texts(rule, "approvers")) {
        (by, _) if !by.is_empty() => format!("approved by {by}"),
        (_, approvers) if approvers.is_empty() => "any operator".to_owned(),
        (_, approvers) => approvers.join(" or "),
    };
    format!("rule {} ({note})", text(rule, "rule"))
}
