//! `reachgate init`: writes a first configuration from the agents' own descriptions.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use reachgate_analysis::init::{
    self, DiscoveredAgent, McpConfig, McpServer, SCHEMA, SCHEMA_FILE, SECRETS_FILE,
};
use reachgate_core::pin::ReviewedDefinitions;
use reachgate_core::text::{pluralize, printable, suggest_name};
use reachgate_gateway::settings::check_settings;

use super::{mcp_servers, print_notes};
use crate::terminal::say;
use crate::{Error, Status};

#[derive(Args)]
pub(crate) struct Arguments {
    /// An agent to add, with its A2A or MCP address, the address or file of its OpenAPI document, or
    /// the command that starts its MCP server. Can be repeated
    #[arg(long, value_name = "NAME=URL|COMMAND", value_parser = parse_pair)]
    from: Vec<(String, String)>,
    /// Add the MCP servers in a file of Claude Desktop, Claude Code, Cursor or VS Code
    #[arg(long, value_name = "FILE")]
    mcp_config: Option<PathBuf>,
    /// The environment variable that holds the bearer token for an agent named in --from
    #[arg(long, value_name = "NAME=VARIABLE", value_parser = parse_pair, requires = "from")]
    key: Vec<(String, String)>,
    /// An origin, which starts chains: a kind of user, or a job. Can be repeated [default: user]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    origin: Vec<String>,
    /// An app whose agents and functions run in its own process, as with the Python package
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "app")]
    app: Option<String>,
    /// The address that the gateway will listen on
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8400")]
    listen: String,
    /// Print the configuration's JSON Schema, and write no files
    #[arg(long, exclusive = true)]
    schema: bool,
}

fn parse_pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, value)| {
        !name.contains([':', '/']) && !name.is_empty() && !value.is_empty()
    });
    pair.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()))
        .ok_or_else(|| "put the agent's name and `=` first".to_owned())
}

pub(crate) async fn run(path: &Path, mut arguments: Arguments) -> Result<Status, Error> {
    if arguments.schema {
        say!("{}", SCHEMA.trim_end());
        return Ok(Status::Clean);
    }
    if path.exists() {
        return Err(format!(
            "{} already exists. To write another file, name it with -c",
            path.display()
        )
        .into());
    }
    let names = || arguments.from.iter().map(|(name, _)| name);
    if let Some((name, _)) =
        arguments.key.iter().find(|(name, _)| names().all(|known| known != name))
    {
        return Err(format!(
            "--key is for `{name}`, which no --from names: {}",
            suggest_name(name, names())
        )
        .into());
    }
    if arguments.origin.is_empty() && arguments.app.is_none() {
        arguments.origin.push("user".to_owned());
    }
    let taken: Vec<_> = arguments
        .from
        .iter()
        .map(|(name, _)| name)
        .chain(&arguments.origin)
        .chain(&arguments.app)
        .collect();
    let mut client = arguments
        .mcp_config
        .as_ref()
        .map(|file| McpConfig::read(file, path, &taken))
        .transpose()?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let write_error = |error: std::io::Error| {
        format!("cannot write {} or the files beside it: {error}", path.display())
    };
    // A server's command runs in this folder.
    fs::create_dir_all(folder).map_err(write_error)?;
    let mut agents = Vec::new();
    for (name, address) in &arguments.from {
        let key = arguments
            .key
            .iter()
            .find(|(owner, _)| owner == name)
            .map(|(_, variable)| variable.as_str());
        let agent =
            match McpServer::from_command(name, address, path)? {
                Some(_) if key.is_some() => return Err(format!(
                    "--key is for an address, but `{name}` is a command. Give it `env` in the file"
                )
                .into()),
                Some(server) => mcp_servers::discover_one(&server, path).await?,
                None => init::discover(name, address, key, path).await?,
            };
        print_agent(&agent);
        agents.push(agent);
    }
    if let Some(client) = &mut client {
        let found = mcp_servers::discover_all(client, path).await?;
        found.iter().for_each(print_agent);
        agents.extend(found);
    }
    let starter = init::generate(
        path,
        &arguments.listen,
        &arguments.origin,
        arguments.app.as_ref(),
        &agents,
    )?;
    check_settings(&starter.document)?;
    update_gitignore(folder).map_err(write_error)?;
    let definitions = agents.iter().flat_map(DiscoveredAgent::definitions);
    ReviewedDefinitions::beside(path).save(definitions, &starter.text).map_err(write_error)?;
    let tokens = starter.save_tokens(path)?;
    fs::write(folder.join(SCHEMA_FILE), SCHEMA).map_err(write_error)?;
    fs::File::create_new(path)
        .and_then(|mut file| file.write_all(starter.text.as_bytes()))
        .map_err(write_error)?;

    say!("Wrote {}, in observe mode, and {SCHEMA_FILE} for your editor.", path.display());
    say!(
        "Put {} in {}, which .gitignore now names.",
        pluralize(tokens, "new token"),
        folder.join(SECRETS_FILE).display()
    );
    say!(
        "\nNext:\n  1. Read the file. Mark the capabilities that only read, and add assertions for what must never happen."
    );
    match agents.iter().map(DiscoveredAgent::read_only_hint_count).sum() {
        0 => {}
        hints => say!(
            "     It has {} to confirm. Until you do, those capabilities count as writes.",
            pluralize(hints, "read-only hint")
        ),
    }
    if let Some(client) = &client {
        mcp_servers::print_client_entry(
            client,
            path,
            arguments
                .origin
                .first()
                .filter(|_| arguments.origin.len() > 1 || arguments.app.is_some()),
        )?;
        say!("  3. Restart the client and use it. Then run `reachgate learn --out learned.yaml`.");
        return Ok(Status::Clean);
    }
    if arguments.app.is_some() {
        say!(
            "  2. Add `guard(...)` from the reachgate package to the app. It finds REACHGATE_AGENT_TOKEN in {SECRETS_FILE}."
        );
    } else {
        say!(
            "  2. Give each agent its token, and have it call the others at http://{}/AGENT.",
            printable(&arguments.listen)
        );
    }
    say!(
        "  3. Run `reachgate serve`, use the agents, and then `reachgate learn --out learned.yaml`."
    );
    Ok(Status::Clean)
}

fn print_agent(agent: &DiscoveredAgent) {
    let count = agent.capability_count();
    let noun = if count == 1 { "capability" } else { "capabilities" };
    say!("{}: {}, {count} {noun}", printable(&agent.name), agent.protocol);
    print_notes(&agent.notes);
}

/// Adds the tokens, the gateway's key and the logs to `.gitignore`.
fn update_gitignore(folder: &Path) -> std::io::Result<()> {
    let path = folder.join(".gitignore");
    let known = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
    let missing = [SECRETS_FILE, ".reachgate/", "reachgate-out/"]
        .into_iter()
        .filter(|name| known.lines().all(|line| line.trim() != *name));
    let (separator, lines) = (
        if known.is_empty() || known.ends_with('\n') { "" } else { "\n" },
        missing.map(|name| format!("{name}\n")).collect::<String>(),
    );
    fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(path)?
        .write_all(format!("{separator}{lines}").as_bytes())
}
