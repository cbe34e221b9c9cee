//! Reads the list of MCP servers from a file of Claude Desktop, Claude Code, Cursor or VS Code.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use reachgate_core::document::{Variables, parent_dir};
use reachgate_core::json::{Object, to_text, value_at};
use reachgate_core::redact::is_secret_word;
use reachgate_core::yaml::{Diagnostic, Source};
use serde_json::Value;

use super::{McpServer, to_variable_name};

/// The servers in a client's file.
pub struct McpConfig {
    /// The keys that lead to this client's list of servers.
    pub keys: &'static [&'static str],
    pub servers: Vec<McpServer>,
    /// The servers that cannot go behind the gateway, and why.
    pub left_out: Vec<(String, String)>,
}

/// What the entries of one file have in common.
struct Reader<'a> {
    config: &'a Path,
    /// The project's folder, in which the client starts its servers.
    workspace: PathBuf,
    home: PathBuf,
    /// Whether the file serves every project, so that only its client knows which one is open.
    is_user_level: bool,
}

impl McpConfig {
    /// `taken` has the names of the other agents.
    pub fn read(path: &Path, config: &Path, taken: &[&String]) -> Result<Self, Diagnostic> {
        let source = Source::read(path)?;
        // The line is not shown, since it may have a secret.
        let file = jsonc_parser::parse_to_serde_value(source.text(), &Default::default())
            .map_err(|error| Diagnostic::new(format!("{} is not JSON: {error}", path.display())))?
            .unwrap_or_default();
        let (here, home) =
            (std::env::current_dir().unwrap_or_default(), std::env::home_dir().unwrap_or_default());
        let mut workspace = parent_dir(&here.join(path)).to_owned();
        if workspace.ends_with(".vscode") || workspace.ends_with(".cursor") {
            workspace.pop();
        }
        let is_user_level = workspace == home
            || workspace.ends_with("Code/User")
            || workspace.ends_with("Code - Insiders/User");
        let reader = Reader {
            config,
            is_user_level,
            workspace: if is_user_level { here.clone() } else { workspace },
            home,
        };

        // Claude Code's own file also has a list for each project.
        let project =
            value_at(&file, "/projects").get(&*here.to_string_lossy()).unwrap_or(&Value::Null);
        let lists = [
            (&file, "/mcpServers"),
            (&file, "/servers"),
            (&file, "/mcp/servers"),
            (&file, "/mcp.servers"),
            (project, "/mcpServers"),
        ];
        let entries: Object = lists
            .iter()
            .filter_map(|(root, at)| value_at(root, at).as_object())
            .flatten()
            .map(|(name, entry)| (name.clone(), entry.clone()))
            .collect();
        if entries.is_empty() {
            let help = if file.get("projects").is_some() {
                "for a project's servers, run this in the project's folder"
            } else {
                "the file needs `mcpServers`, or `servers` if it is VS Code's"
            };
            return Err(
                Diagnostic::new(format!("{} lists no MCP server", path.display())).help(help)
            );
        }
        let all_keys: [&[&str]; 3] = [&["mcp", "servers"], &["mcp.servers"], &["servers"]];
        let has = |keys: &&[&str]| file.pointer(&format!("/{}", keys.join("/"))).is_some();
        let keys = all_keys.into_iter().find(has).unwrap_or(&["mcpServers"]);
        let disabled = value_at(project, "/disabledMcpServers").as_array();
        let (mut this, known) = (
            Self { keys, servers: Vec::new(), left_out: servers_of_other_projects(&file, &here) },
            Variables::load_for_config(config)?,
        );
        for (given, entry) in &entries {
            if disabled.is_some_and(|names| names.iter().any(|name| name == given)) {
                this.left_out.push((given.clone(), "it is disabled".to_owned()));
                continue;
            }
            let others = || this.servers.iter().map(|it| &it.name).chain(taken.iter().copied());
            let name = agent_name(given, |name| others().any(|it| it == name));
            let (known, saved) = (
                known.clone(),
                this.servers.iter().flat_map(|it| it.saved.clone()).collect::<BTreeMap<_, _>>(),
            );
            let mut server = McpServer::new(
                &name,
                &Variables::from_fn(move |name| {
                    known.get(name).or_else(|| saved.get(name).cloned())
                }),
            );
            match reader.read_entry(entry, &mut server) {
                Ok(()) => this.servers.push(server),
                Err(cause) => this.left_out.push((given.clone(), cause)),
            }
        }
        Ok(this)
    }
}

fn servers_of_other_projects(file: &Value, here: &Path) -> Vec<(String, String)> {
    let projects = value_at(file, "/projects").as_object().into_iter().flatten();
    let mut found = Vec::new();
    for (folder, project) in projects.filter(|(folder, _)| Path::new(folder) != here) {
        let cause = format!(
            "it belongs to the project {folder}. To add it, run `init` there, and name the file to write with -c"
        );
        let servers = value_at(project, "/mcpServers").as_object().into_iter().flatten();
        found.extend(servers.map(|(name, _)| (name.clone(), cause.clone())));
    }
    found
}

fn agent_name(given: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let words: Vec<_> = given
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|it| !it.is_empty())
        .collect();
    let stem = if words.is_empty() { "server".to_owned() } else { words.join("-") };
    super::unique_name(&stem, &is_taken)
}

impl Reader<'_> {
    fn read_entry(&self, entry: &Value, server: &mut McpServer) -> Result<(), String> {
        let text = |key| entry.get(key).and_then(Value::as_str);
        if entry.get("disabled") == Some(&true.into())
            || entry.get("enabled") == Some(&false.into())
        {
            return Err("it is disabled".to_owned());
        }
        match (text("command"), text("url").or(text("serverUrl"))) {
            (Some(command), _)
                if Path::new(command).file_stem().is_some_and(|it| it == "reachgate") =>
            {
                Err("it is reachgate itself".to_owned())
            }
            (Some(command), _) => self.read_command(command, entry, server),
            _ if text("type") == Some("sse") => {
                Err("it uses the old HTTP+SSE transport, which the gateway does not speak"
                    .to_owned())
            }
            (None, Some(url)) => {
                let url = self.convert(url, server)?;
                let url = if is_secret_word("", &url) {
                    server.move_to_variable("URL", &url)?
                } else {
                    url
                };
                server.settings.extend([
                    ("url".to_owned(), url.into()),
                    ("protocol".to_owned(), "mcp".into()),
                ]);
                let headers = self.read_secrets(entry.get("headers"), server)?;
                server
                    .settings
                    .extend((!headers.is_empty()).then(|| ("headers".to_owned(), headers.into())));
                Ok(())
            }
            (None, None) => Err("it has neither `command` nor `url`".to_owned()),
        }
    }

    fn read_command(
        &self,
        command: &str,
        entry: &Value,
        server: &mut McpServer,
    ) -> Result<(), String> {
        let arguments = match entry.get("args") {
            None | Some(Value::Null) => &Vec::new(),
            Some(Value::Array(arguments)) => arguments,
            Some(_) => return Err("its `args` is not a list".to_owned()),
        };
        // Cursor takes a whole command line here.
        let is_line = command.contains(' ') && !self.workspace.join(command).is_file();
        let words =
            shlex::split(command).filter(|_| is_line).unwrap_or_else(|| vec![command.to_owned()]);
        let words = words
            .into_iter()
            .chain(arguments.iter().map(to_text))
            .map(|word| self.convert(&word, server))
            .collect::<Result<_, _>>()?;
        let mut path = |key| {
            entry
                .get(key)
                .and_then(Value::as_str)
                .map(|it| self.convert(it, server).map(|it| self.workspace.join(it)))
                .transpose()
        };
        let (folder, env_file) = (path("cwd")?, path("envFile")?);
        let mut env = Object::new();
        if let Some(file) = env_file {
            for (name, value) in
                Variables::read_file(&file).map_err(|error| error.message().to_owned())?
            {
                env.insert(
                    name.clone(),
                    server.move_to_variable(&name, &value.replace("${", "$${"))?.into(),
                );
            }
        }
        env.extend(self.read_secrets(entry.get("env"), server)?);
        server.set_command(words, env, folder.as_ref().unwrap_or(&self.workspace), self.config)
    }

    /// Reads `env` or `headers`. Any value there may be a secret, except for a path.
    fn read_secrets(
        &self,
        values: Option<&Value>,
        server: &mut McpServer,
    ) -> Result<Object, String> {
        let values = values
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null());
        let read = |(name, value): (&String, &Value)| {
            let text = self.convert(&to_text(value), server)?;
            let is_plain = text.is_empty()
                || (Path::new(&text).is_absolute()
                    && Path::new(&text)
                        .parent()
                        .is_some_and(|it| it.is_dir() && it.parent().is_some()));
            Ok((
                name.clone(),
                if is_plain { text } else { server.move_to_variable(name, &text)? }.into(),
            ))
        };
        values.map(read).collect()
    }

    /// Turns the clients' `${...}` references into the gateway's.
    fn convert(&self, text: &str, server: &mut McpServer) -> Result<String, String> {
        let escape = |text: &str| text.replace("${", "$${");
        let (mut converted, mut rest) = (String::new(), text);
        if let Some(path) = text.strip_prefix('~').filter(|it| it.is_empty() || it.starts_with('/'))
        {
            (converted, rest) = (escape(&self.home.to_string_lossy()), path);
        }
        while let Some((before, (inner, after))) =
            rest.split_once("${").and_then(|(before, it)| Some((before, it.split_once('}')?)))
        {
            converted += before;
            converted += &match inner {
                _ if self.is_user_level && (inner.starts_with("workspace") || inner == "cwd") => {
                    return Err(format!("only its client knows the value of `${{{inner}}}`"));
                }
                "workspaceFolder" | "workspaceRoot" | "cwd" => {
                    escape(&self.workspace.to_string_lossy())
                }
                "workspaceFolderBasename" => {
                    escape(&self.workspace.file_name().unwrap_or_default().to_string_lossy())
                }
                "userHome" => escape(&self.home.to_string_lossy()),
                "pathSeparator" | "/" => std::path::MAIN_SEPARATOR.to_string(),
                _ => {
                    let (name, default) =
                        inner.split_once(":-").map_or((inner, None), |(name, it)| (name, Some(it)));
                    let name = match name.split_once(':') {
                        Some(("input", id)) => to_variable_name(id),
                        Some(("env", name)) => name.to_owned(),
                        _ => name.to_owned(),
                    };
                    if !Variables::is_valid_name(&name) {
                        return Err(format!("only its client knows the value of `${{{inner}}}`"));
                    }
                    // Another server may give the same variable another default.
                    let name = if default.is_some() {
                        to_variable_name(&format!("{}_{name}", server.name))
                    } else {
                        name
                    };
                    server.saved.extend(default.map(|it| (name.clone(), it.to_owned())));
                    server.passed.insert(name.clone(), format!("${{{inner}}}"));
                    format!("${{{name}}}")
                }
            };
            rest = after;
        }
        Ok(converted + &escape(rest))
    }
}
