//! `command` and `env`: an MCP server that the gateway runs itself.

use std::path::{Path, PathBuf};

use reachgate_core::redact::is_secret_word;
use reachgate_core::yaml::{Diagnostic, Fields, Node};

/// The end of the default `PATH`. The program's own folder comes first, because its interpreter is
/// usually there.
const SYSTEM_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

/// The command line and environment of an MCP server that speaks over stdio.
#[derive(Clone, PartialEq)]
pub(crate) struct Program {
    pub(crate) path: PathBuf,
    pub(crate) arguments: Vec<String>,
    /// The program's whole environment. Nothing is inherited, because the gateway's own environment
    /// holds every agent's secrets.
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) folder: PathBuf,
    pub(crate) is_sandboxed: bool,
}

impl Program {
    /// Whether the program exists on this machine. A malformed `command` gives true, so that
    /// reading it reports the error.
    pub(super) fn is_installed(command: &Node, env: Option<&Node>, folder: &Path) -> bool {
        let own_path = read_path(env);
        let name = split_command(command, folder, &own_path)
            .ok()
            .and_then(|words| words.into_iter().next());
        name.is_none_or(|name| find_program(&name, folder, &own_path).is_some())
    }

    pub(super) fn read(
        fields: Fields<'_>,
        folder: &Path,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let command = fields.require("command")?;
        let folder = std::path::absolute(Path::new(".").join(folder)).map_err(|error| {
            command.diagnostic(format!("cannot determine this file's folder: {error}"))
        })?;
        let own_path = read_path(fields.get("env"));
        let words = split_command(command, &folder, &own_path)?;
        let pairs = words.iter().zip(words.iter().skip(1));
        secrets.extend(
            pairs
                .filter(|(previous, word)| is_secret_word(previous, word))
                .map(|(_, word)| word.clone()),
        );
        let mut words = words.into_iter();
        let name = words.next().ok_or_else(|| command.diagnostic("`command` is empty"))?;
        let path = find_program(&name, &folder, &own_path).ok_or_else(|| {
            command
                .diagnostic(format!("there is no program `{name}`"))
                .help("give a name on the PATH, or a path relative to this file")
        })?;
        let mut environment = fields.read("env", read_environment)?.unwrap_or_default();
        // A path such as /srv/data is no secret, and the log would be useless without it.
        secrets.extend(environment.iter().map(|(_, v)| v.clone()).filter(|v| !v.starts_with('/')));
        if environment.iter().all(|(name, _)| name != "PATH") {
            let folders = path.parent().into_iter().chain(SYSTEM_PATH.map(Path::new));
            let search = std::env::join_paths(folders).unwrap_or_default();
            environment.push(("PATH".to_owned(), search.to_string_lossy().into_owned()));
        }
        let folder = fields
            .read("cwd", |node| {
                let cwd = Some(folder.join(node.text()?)).filter(|it| it.is_dir());
                cwd.ok_or_else(|| node.diagnostic("there is no such folder"))
            })?
            .unwrap_or(folder);
        let is_sandboxed = fields.read("sandbox", Node::boolean)?.unwrap_or(true);
        Ok(Self { path, arguments: words.collect(), environment, folder, is_sandboxed })
    }
}

/// Splits `command`, which is a list or one line of words. No shell is involved.
fn split_command(command: &Node, folder: &Path, own_path: &str) -> Result<Vec<String>, Diagnostic> {
    match command.to_json() {
        serde_json::Value::String(line) if find_program(&line, folder, own_path).is_some() => {
            Ok(vec![line])
        }
        serde_json::Value::String(line) if line.contains(['"', '\'', '|', '&', ';', '>']) => {
            Err(command
                .diagnostic("`command` is not run by a shell")
                .help("write it as a list: `[program, \"first argument\", ...]`"))
        }
        serde_json::Value::String(line) => Ok(line.split_whitespace().map(str::to_owned).collect()),
        _ => command.items().iter().map(Node::scalar_text).collect(),
    }
}

fn read_path(env: Option<&Node>) -> String {
    env.and_then(|env| env.get("PATH")?.scalar_text().ok()).unwrap_or_default()
}

/// Looks on the server's own `PATH` first, since a desktop client starts the gateway with a short one.
fn find_program(name: &str, folder: &Path, own_path: &str) -> Option<PathBuf> {
    if name.contains(std::path::is_separator) {
        return Some(folder.join(name)).filter(|path| path.is_file());
    }
    let search = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(own_path).chain(std::env::split_paths(&search));
    let found = folders
        .filter(|it| !it.as_os_str().is_empty())
        .map(|f| f.join(name))
        .find(|path| path.is_file())?;
    std::path::absolute(found).ok()
}

fn read_environment(node: &Node) -> Result<Vec<(String, String)>, Diagnostic> {
    let entries = node.entries().map_err(Diagnostic::without_excerpt)?.iter();
    entries
        .map(|(key, value)| {
            Ok((key.name.clone(), value.scalar_text().map_err(Diagnostic::without_excerpt)?))
        })
        .collect()
}
