//! An MCP server that only a gateway can reach, since it is a command or needs headers.

use std::collections::BTreeMap;
use std::path::Path;

use reachgate_client::connection::{Connection, Transport};
use reachgate_core::document::{Document, Variables, parent_dir};
use reachgate_core::json::Object;
use reachgate_core::redact::is_secret_word;
use reachgate_core::yaml::{Diagnostic, OutputNode, Source};
use serde_json::{Value, json};

use super::client::describe_error;
use super::{DiscoveredAgent, mcp, to_variable_name};

/// What every MCP client passes on to the servers that it starts. The gateway passes on nothing unasked.
const INHERITED: &[&str] = if cfg!(windows) {
    &["PATH", "APPDATA", "LOCALAPPDATA", "SYSTEMROOT", "TEMP", "USERPROFILE"]
} else {
    &["PATH", "HOME"]
};
/// What a server, or the `npx` or `uvx` that fetches it, needs to reach the network on some machines.
const NETWORK_SETTINGS: [&str; 10] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_REGISTRY",
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_NATIVE_TLS",
];

/// Whether the variable describes the machine, and says nothing about whose servers these are.
pub fn is_machine_setting(name: &str) -> bool {
    INHERITED.iter().chain(&NETWORK_SETTINGS).any(|it| it.eq_ignore_ascii_case(name))
}

/// A server's entry for the file, before the server has been asked what it offers.
pub struct McpServer {
    pub name: String,
    /// The agent's keys, which may refer to variables.
    pub(super) settings: Object,
    /// The variables to save in reachgate.env.
    pub(super) saved: BTreeMap<String, String>,
    /// The variables that the MCP client has to pass on, each with its reference in the client's file.
    pub passed: BTreeMap<String, String>,
    pub(super) known: Variables,
}

impl McpServer {
    pub(super) fn new(name: &str, known: &Variables) -> Self {
        let (saved, passed) = Default::default();
        Self { name: name.to_owned(), settings: Object::new(), saved, passed, known: known.clone() }
    }

    /// The server that a command line starts. It is `None` if `line` is an address or a document.
    pub fn from_command(name: &str, line: &str, config: &Path) -> Result<Option<Self>, Diagnostic> {
        let is_document = Path::new(line).is_file() && !is_executable(Path::new(line));
        let is_named_like_one =
            !line.contains(' ') && [".json", ".yaml", ".yml"].iter().any(|it| line.ends_with(it));
        if is_document
            || is_named_like_one
            || line
                .split(' ')
                .next()
                .is_some_and(|first| first.contains([':', '@']) && !Path::new(first).is_absolute())
        {
            return Ok(None);
        }
        let words = if Path::new(line).is_file() {
            Some(vec![line.to_owned()])
        } else {
            shlex::split(line)
        };
        let words = words.ok_or_else(|| {
            Diagnostic::new(format!("the command for `{name}` has a quote that is not closed"))
        })?;
        let mut server = Self::new(name, &Variables::load_for_config(config)?);
        let words = words.iter().map(|word| word.replace("${", "$${")).collect();
        server
            .set_command(words, Object::new(), Path::new("."), config)
            .map_err(Diagnostic::new)?;
        Ok(Some(server))
    }

    /// Sets `command`, `cwd` and `env`. `folder` is where the command would have run.
    pub(super) fn set_command(
        &mut self,
        words: Vec<String>,
        mut env: Object,
        folder: &Path,
        config: &Path,
    ) -> Result<(), String> {
        let absolute = |path: &Path| {
            Path::new(".")
                .join(path)
                .canonicalize()
                .or_else(|_| std::path::absolute(path))
                .unwrap_or_default()
        };
        let (folder, own_folder) = (absolute(folder), absolute(parent_dir(config)));
        let mut command = Vec::new();
        for (position, word) in words.iter().enumerate() {
            let is_path = word.contains(std::path::is_separator) && !word.starts_with("${");
            command.push(match position.checked_sub(1).and_then(|it| words.get(it)) {
                None if is_path && folder != own_folder => {
                    folder.join(word).to_string_lossy().into_owned()
                }
                Some(previous) if is_secret_word(previous, word) && !folder.join(word).exists() => {
                    self.move_to_variable("ARGUMENT", word)?
                }
                _ => word.clone(),
            });
        }
        self.settings.insert("command".to_owned(), command.into());
        if folder != own_folder {
            self.settings
                .insert("cwd".to_owned(), folder.to_string_lossy().replace("${", "$${").into());
        }
        for (name, value) in std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        {
            if is_machine_setting(&name) && !env.contains_key(&name) {
                // A desktop client starts the gateway with few of the shell's variables, and with a short
                // PATH that would take the place of the saved one.
                let variable = if name.eq_ignore_ascii_case("PATH") {
                    "SERVERS_PATH".to_owned()
                } else {
                    name.clone()
                };
                env.insert(name, format!("${{{variable}}}").into());
                self.saved.insert(variable, value);
            }
        }
        // The sandbox would keep the server from reading its own temporary files.
        if cfg!(target_os = "linux") && own_folder.starts_with("/tmp") {
            env.entry("TMPDIR").or_insert("/var/tmp".into());
        }
        self.settings.insert("env".to_owned(), env.into());
        Ok(())
    }

    /// Keeps `text` in reachgate.env, and returns the reference to it. Of a text that refers to other
    /// variables, only the literal parts go there.
    pub(super) fn move_to_variable(&mut self, purpose: &str, text: &str) -> Result<String, String> {
        if text.replace("$${", "").contains("${") {
            let parts = text.split_inclusive('}').map(|part| {
                let (literal, reference) = part.split_at(part.rfind("${").unwrap_or(part.len()));
                let is_secret = !literal.contains("${")
                    && !literal.ends_with('$')
                    && !["Bearer ", "Basic "].contains(&literal)
                    && literal.contains(char::is_alphanumeric);
                Ok(if is_secret {
                    self.move_to_variable(purpose, literal)?
                } else {
                    literal.to_owned()
                } + reference)
            });
            return parts.collect();
        }
        let value = text.replace("$${", "${");
        let (own, purpose) = (to_variable_name(&self.name), to_variable_name(purpose));
        let stem = if purpose.starts_with(&own) { purpose } else { format!("{own}_{purpose}") };
        let mut names =
            (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}_{number}") });
        let is_free = |name: &String| {
            self.saved
                .get(name)
                .cloned()
                .or_else(|| self.known.get(name))
                .is_none_or(|it| it == value)
        };
        let name = names.find(is_free).unwrap_or_default();
        if Variables::format_line(&name, &value).is_none() {
            return Err(format!(
                "the value for {name} has a mix of quotes that {} cannot hold",
                Variables::FILE
            ));
        }
        self.saved.insert(name.clone(), value);
        Ok(format!("${{{name}}}"))
    }

    /// The variables that the server needs and that have no value here.
    pub fn unset_variables(&self) -> impl Iterator<Item = &String> {
        self.passed
            .keys()
            .filter(|name| self.known.get(name).is_none() && !self.saved.contains_key(*name))
    }

    /// A folder that the server is given, and in which the configuration lies.
    pub fn folder_around(&self, config: &Path) -> Option<std::path::PathBuf> {
        let config = std::path::absolute(config).ok()?;
        let config = config
            .ancestors()
            .find_map(|it| Some(it.canonicalize().ok()?.join(config.strip_prefix(it).ok()?)))?;
        let cwd = parent_dir(&config)
            .join(self.settings.get("cwd").and_then(Value::as_str).unwrap_or(""));
        let words =
            self.settings.get("command")?.as_array()?.iter().skip(1).filter_map(Value::as_str);
        let paths =
            words.map(|word| word.rsplit('=').next().unwrap_or(word)).filter(|it| !it.is_empty());
        paths
            .filter_map(|path| cwd.join(path).canonicalize().ok())
            .filter(|it| config.starts_with(it))
            .max()
    }

    /// A configuration with this server alone, for a gateway that is to ask it.
    pub fn to_document(&self, config: &Path) -> Result<Document, Diagnostic> {
        let mut server = self.settings.clone();
        // `npx` and `uvx` may have to download it first.
        server.insert("timeout".to_owned(), "3m".into());
        let caller = json!({"auth": {"token": reachgate_core::text::hex(&reachgate_core::keys::random_bytes::<24>().map_err(|it| Diagnostic::new(it.to_string()))?)}, "starts_tasks": true});
        let file = json!({"version": 1, "agents": {format!("{}-caller", self.name): caller, &self.name: server}});
        let (known, saved) = (self.known.clone(), self.saved.clone());
        // Most servers list their tools whatever their key is.
        let lookup = move |name: &str| {
            known.get(name).or_else(|| saved.get(name).cloned()).or(Some("not-set-yet".to_owned()))
        };
        Document::parse(
            Source::new(&self.name, &OutputNode::verbatim(&file).to_flow()),
            config,
            Variables::from_fn(lookup),
        )
    }

    /// Asks the server what it offers, through a gateway that has [`Self::to_document`].
    pub async fn discover(
        &self,
        gateway: &impl Transport,
        token: &str,
    ) -> Result<DiscoveredAgent, String> {
        let connection = Connection::through_gateway(gateway, &self.name, Some(token), None);
        let mut agent = mcp::discover(&connection).await.map_err(|error| describe_error(&error))?;
        (agent.name, agent.variables) = (self.name.clone(), self.saved.clone());
        (agent.settings, agent.references) = (Object::new(), self.settings.clone());
        agent.finish();
        Ok(agent)
    }
}

#[cfg(unix)]
fn is_executable(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    path.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0)
}

#[cfg(not(unix))]
fn is_executable(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "exe")
}
