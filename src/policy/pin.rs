//! `reachgate pin`: shows how tools differ from their pins, and accepts the ones that were reviewed.

use std::collections::BTreeSet;
use std::path::Path;

use clap::Args;
use console::style;
use futures_util::future::join_all;
use reachgate_analysis::pins::set_pins;
use reachgate_client::connection::Connection;
use reachgate_client::mcp::list_tools;
use reachgate_core::catalog::{Capability, Method, Protocol};
use reachgate_core::document::Document;
use reachgate_core::id::Name;
use reachgate_core::pin::{Definition, PREFIX, REVIEWED_FILE, ReviewedDefinitions};
use reachgate_core::text::{pluralize, printable, quoted};
use reachgate_gateway::proxy::with_temporary_gateway;
use reachgate_gateway::settings::Deployment;

use crate::terminal::{say, styled_diff_line};
use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Write these new pins into the configuration. Name each by the digest that was shown with it, so
    /// that only the text that you read is accepted
    #[arg(long, value_name = "DIGEST", num_args = 1..)]
    accept: Vec<String>,
    /// Also show the tools that have no pin, and pin them as they are now
    #[arg(long)]
    add: bool,
}

pub(crate) async fn run(path: &Path, arguments: &Arguments) -> Result<Status, Error> {
    let document = Document::load(path)?;
    let deployment = Deployment::read(&document)?;
    let (policy, scrubber) = (deployment.policy.clone(), deployment.scrubber().clone());
    let is_tool =
        |it: &Capability| it.protocol == Protocol::Mcp && matches!(it.method, Method::Named(_));
    let tools: Vec<_> = policy
        .capabilities()
        .iter()
        .filter(|it| is_tool(it) && (arguments.add || it.pin.is_some()))
        .collect();
    if tools.is_empty() {
        say!(
            "The file pins no tool. `reachgate pin --add` pins every MCP tool that has a capability."
        );
        return Ok(Status::Clean);
    }
    let servers: BTreeSet<&Name> = tools.iter().map(|it| &it.agent).collect();
    let lists = with_temporary_gateway(deployment, async |gateway, token| {
        let list = async |agent: &Name| {
            list_tools(&Connection::through_gateway(gateway, agent, Some(token), None)).await
        };
        join_all(servers.iter().map(|agent| list(agent))).await
    });

    let reviewed = ReviewedDefinitions::beside(path);
    let (mut accepted, mut waiting, mut same, mut is_complete) =
        (Vec::new(), Vec::new(), Vec::new(), true);
    for (agent, list) in servers.iter().zip(lists.await?) {
        let Ok(list) = list.inspect_err(|error| {
            say!(
                "{} could not be asked: {}.",
                style(printable(agent)).bold(),
                printable(&error.to_string())
            )
        }) else {
            is_complete = false;
            continue;
        };
        for tool in tools.iter().filter(|it| it.agent == **agent) {
            let listed = list
                .iter()
                .filter(|item| item.get("name").is_some_and(|name| name == tool.method()));
            // Of a tool that is listed twice, an item that differs counts.
            let Some(found) =
                listed.map(Definition::of).max_by_key(|it| Some(it.pin()) != tool.pin)
            else {
                say!("{} is not in its server's list.", style(printable(&tool.name)).bold());
                continue;
            };
            let pin = found.pin();
            if tool.pin.as_ref() == Some(&pin) {
                same.push(found);
                continue;
            }
            let before = tool.pin.as_ref().and_then(|pin| reviewed.get(pin));
            let state = match (&tool.pin, &before) {
                (None, _) => "had no pin".to_owned(),
                (Some(_), Some(_)) => "has changed".to_owned(),
                (Some(_), None) => {
                    format!("has changed, and {REVIEWED_FILE} lacks the text that was reviewed")
                }
            };
            say!("{} {state}. Its digest is now {pin}.", style(printable(&tool.name)).bold());
            for line in found.difference_from(before.as_ref()) {
                say!("  {}", styled_diff_line(scrubber.scrub_text(&line, usize::MAX)));
            }
            say!();
            if tool.pin.is_none() || arguments.accept.iter().any(|it| is_digest(it, &pin)) {
                accepted.push((tool.name.to_string(), found));
            } else {
                waiting.push(pin);
            }
        }
    }
    let is_current = |digest: &&String| {
        accepted.iter().map(|(_, it)| it).chain(&same).any(|it| is_digest(digest, &it.pin()))
    };
    if let Some(digest) = arguments.accept.iter().find(|digest| !is_current(digest)) {
        return Err(format!("no tool has the digest {} now, so nothing was accepted. If the tool has changed again, review it again", quoted(digest)).into());
    }
    if !accepted.is_empty() {
        // The file may have been edited while the servers were asked.
        let (document, stored) = (Document::load(path)?, std::fs::read(path)?);
        let text = set_pins(
            &document,
            &accepted.iter().map(|(name, it)| (name.as_str(), it.pin())).collect::<Vec<_>>(),
        )?;
        let text = if stored.windows(2).any(|it| it == b"\r\n") {
            text.replace('\n', "\r\n")
        } else {
            text
        };
        let definitions = accepted.iter().map(|(_, it)| it).chain(&same);
        let written = reviewed.save(definitions, &text).and_then(|()| std::fs::write(path, &text));
        written.map_err(|error| {
            format!("cannot write {} or {REVIEWED_FILE}: {error}", path.display())
        })?;
        say!("Wrote {} into {}.", pluralize(accepted.len(), "pin"), path.display());
    }
    say!("Unchanged: {}.", pluralize(same.len(), "tool"));
    if waiting.is_empty() {
        return Ok(if is_complete { Status::Clean } else { Status::Inconclusive });
    }
    let config = if path == Path::new(crate::DEFAULT_CONFIG) {
        String::new()
    } else {
        format!(" -c {}", path.display())
    };
    say!(
        "Changed: {}. To accept what is shown above, run:\n  reachgate pin{config} --accept {}",
        pluralize(waiting.len(), "tool"),
        waiting.join(" ")
    );
    Ok(Status::Failed)
}

fn is_digest(given: &str, pin: &str) -> bool {
    pin == given || pin.strip_prefix(PREFIX) == Some(given)
}
