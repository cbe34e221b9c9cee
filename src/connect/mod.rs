//! `reachgate connect`: carries MCP between a client on standard input and output, and the gateway.

mod gateway;
mod holds;
mod relay;
mod stdio;
mod variables;

use std::path::Path;
use std::sync::Arc;

use clap::Args;
use reachgate_client::connection::percent_encode;
use reachgate_core::protocol::mcp::ENDPOINT_PATH;

use self::gateway::GatewayClient;
use self::relay::Relay;
use crate::serve::{LogFormat, log_to_stderr};
use crate::{Error, Status, signals};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The one MCP server to connect to [default: all of them, as one server]
    agent: Option<String>,
    /// The origin whose token in the configuration is used [default: the token in
    /// REACHGATE_AGENT_TOKEN, or else the only origin]
    #[arg(long = "as", value_name = "ORIGIN", conflicts_with = "url")]
    origin: Option<String>,
    /// The address of a gateway that runs elsewhere. No configuration is read, and the token comes from
    /// REACHGATE_AGENT_TOKEN
    #[arg(long, value_name = "URL")]
    url: Option<String>,
}

pub(crate) async fn run(config: &Path, arguments: Arguments) -> Result<Status, Error> {
    log_to_stderr(LogFormat::Text);
    let gateway = match &arguments.url {
        Some(url) => GatewayClient::remote(url)?,
        None => {
            GatewayClient::local(config, arguments.origin.as_deref(), arguments.agent.as_deref())?
        }
    };
    let stop = signals::stop()?;
    let path = arguments
        .agent
        .map_or(ENDPOINT_PATH.to_owned(), |agent| format!("/{}", percent_encode(&agent)));
    let (output, written) = stdio::write_lines();
    let relay = Arc::new(Relay::new(gateway, path, output));
    tokio::select! {
        () = relay.run(stdio::read_lines()) => {}
        () = stop => {}
    }
    relay.close().await;
    let _ = tokio::time::timeout(relay::CLOSE_TIMEOUT, written).await;
    Ok(Status::Clean)
}
