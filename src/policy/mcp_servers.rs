//! Starts the MCP servers that `init` is given, and asks each what it offers.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use futures_util::future::join_all;
use parking_lot::Mutex;
use reachgate_analysis::init::{DiscoveredAgent, McpConfig, McpServer, SECRETS_FILE};
use reachgate_core::json::Object;
use reachgate_core::text::{printable, printable_indented_json};
use reachgate_gateway::proxy::with_temporary_gateway;
use reachgate_gateway::settings::Deployment;
use serde_json::json;

use super::print_notes;
use crate::Error;
use crate::terminal::say;

const MAX_KEPT_LINES: usize = 2000;
const SHOWN_LINES: usize = 8;

/// The last lines of the temporary gateways' log, which has what the servers wrote to standard error.
static LOG: LazyLock<Arc<Mutex<Vec<String>>>> = LazyLock::new(|| {
    let lines = Arc::default();
    let writer = LogWriter(Arc::clone(&lines));
    let _ = tracing_subscriber::fmt()
        .with_writer(move || writer.clone())
        .without_time()
        .with_level(false)
        .with_target(false)
        .with_ansi(false)
        .try_init();
    lines
});

#[derive(Clone)]
struct LogWriter(Arc<Mutex<Vec<String>>>);

impl std::io::Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut lines = self.0.lock();
        if lines.len() == MAX_KEPT_LINES {
            lines.drain(..MAX_KEPT_LINES / 2);
        }
        lines.push(String::from_utf8_lossy(line).trim().to_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(super) async fn discover_one(
    server: &McpServer,
    config: &Path,
) -> Result<DiscoveredAgent, Error> {
    check_folder(server, config)?;
    let describe =
        |cause| format!("could not get a description of `{}`: {cause}", printable(&server.name));
    Ok(discover(server, config).await.map_err(describe)?)
}

/// Asks all of a client's servers at once. Those that fail are moved to `client.left_out`.
pub(super) async fn discover_all(
    client: &mut McpConfig,
    config: &Path,
) -> Result<Vec<DiscoveredAgent>, Error> {
    client.servers.iter().try_for_each(|server| check_folder(server, config))?;
    let results = join_all(client.servers.iter().map(|server| discover(server, config))).await;
    let mut agents = Vec::new();
    for (server, result) in std::mem::take(&mut client.servers).into_iter().zip(results) {
        match result {
            Ok(mut agent) => {
                agent.notes.extend(server.unset_variables().map(|name| {
                    format!("{name} is not set here. Your client passes it on, but other commands need it in the environment or in {SECRETS_FILE}.")
                }));
                agents.push(agent);
                client.servers.push(server);
            }
            Err(cause) => {
                let unset: String = server
                    .unset_variables()
                    .map(|name| format!("\n    It needs {name}, which is not set."))
                    .collect();
                client.left_out.push((server.name, cause + &unset));
            }
        }
    }
    for (name, cause) in &client.left_out {
        let lines: Vec<_> = cause.lines().map(printable).collect();
        say!(
            "{}: {}, since {}",
            printable(name),
            console::style("left out").yellow(),
            lines.join("\n")
        );
    }
    if agents.is_empty() {
        return Err(
            "none of the file's servers can go behind the gateway, so nothing was written".into()
        );
    }
    Ok(agents)
}

async fn discover(server: &McpServer, config: &Path) -> Result<DiscoveredAgent, String> {
    let log = Arc::clone(&LOG);
    let deployment = server.to_document(config).and_then(|document| Deployment::read(&document));
    let deployment = deployment.map_err(|error| error.message().to_owned())?;
    let asked = with_temporary_gateway(deployment, async |gateway, token| {
        server.discover(gateway, token).await
    });
    asked.await.map_err(|error| error.to_string())?.map_err(|cause| {
        let (log, prefix) = (log.lock(), format!("`{}` says: ", server.name));
        let said: Vec<_> = log.iter().filter_map(|line| line.strip_prefix(&prefix)).collect();
        let last = said.iter().skip(said.len().saturating_sub(SHOWN_LINES));
        last.fold(printable(&cause).into_owned(), |text, line| format!("{text}\n    {line}"))
    })
}

/// A server that is given the configuration's folder could change the policy. The sandbox that prevents
/// this also keeps it from renaming and removing other files there.
fn check_folder(server: &McpServer, config: &Path) -> Result<(), Error> {
    let Some(folder) = server.folder_around(config) else { return Ok(()) };
    let overlap = format!(
        "`{}` is given the folder {}, which would hold the gateway's policy and secrets",
        server.name,
        folder.display()
    );
    if config == Path::new(crate::DEFAULT_CONFIG)
        && Path::new(".").canonicalize().is_ok_and(|here| here == folder)
    {
        return Err(format!(
            "{}. Put those elsewhere, as with `-c ~/.config/reachgate/reachgate.yaml`",
            printable(&overlap)
        )
        .into());
    }
    print_notes(&[format!(
        "{overlap}. On Linux, the sandbox will keep it from creating, replacing or removing files directly in that folder"
    )]);
    Ok(())
}

/// Prints the entry that takes the place of the servers in the client's file.
pub(super) fn print_client_entry(
    client: &McpConfig,
    config: &Path,
    origin: Option<&String>,
) -> Result<(), Error> {
    let mut arguments =
        vec![json!("connect"), json!("--config"), json!(std::path::absolute(config)?)];
    arguments.extend(origin.into_iter().flat_map(|origin| [json!("--as"), json!(origin)]));
    let passed = client.servers.iter().flat_map(|server| &server.passed);
    let env: Object = passed.map(|(name, reference)| (name.clone(), json!(reference))).collect();
    let mut entry = Object::from_iter([
        ("command".to_owned(), json!(std::env::current_exe()?)),
        ("args".to_owned(), arguments.into()),
    ]);
    entry.extend((!env.is_empty()).then(|| ("env".to_owned(), env.into())));
    let names: Vec<_> = client.servers.iter().map(|server| server.name.as_str()).collect();
    say!(
        "  2. In your client's file, replace {} with this one entry:\n",
        printable(&names.join(", "))
    );
    let file =
        client.keys.iter().rfold(json!({"reachgate": entry}), |inner, key| json!({*key: inner}));
    say!("{}\n", printable_indented_json(&file));
    Ok(())
}
