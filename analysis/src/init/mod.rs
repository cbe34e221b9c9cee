//! `init`: writes a first configuration file from the agents' own descriptions.

mod card;
mod client;
mod discover;
mod mcp;
mod mcp_config;
mod mcp_server;
mod openapi;
mod operation;
pub(super) mod schema;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use reachgate_core::document::{Document, Variables, parent_dir};
use reachgate_core::json::Object;
use reachgate_core::pin::Definition;
use reachgate_core::text::{hex, truncate};
use reachgate_core::yaml::{Diagnostic, OutputNode, Source};
use serde_json::json;

pub use self::discover::{DiscoveredAgent, discover};
pub use self::mcp_config::McpConfig;
pub use self::mcp_server::{McpServer, is_machine_setting};
use self::schema::{Argument, SchemaConverter};
use super::PolicyFile;

/// The JSON Schema of reachgate.yaml, for editors.
pub const SCHEMA: &str = include_str!("../../reachgate.schema.json");
pub const SCHEMA_FILE: &str = "reachgate.schema.json";
pub const SECRETS_FILE: &str = Variables::FILE;

/// A first configuration file, with the variables that it refers to.
pub struct StarterConfig {
    pub text: String,
    /// The same file, parsed.
    pub document: Document,
    /// The variables that hold the tokens.
    pub tokens: Vec<String>,
    /// The other variables to save, with their values.
    values: BTreeMap<String, String>,
}

/// One capability, as its agent describes it.
struct DiscoveredCapability {
    name: String,
    /// The capability's settings, as they are written in the file.
    settings: Object,
    description: Option<String>,
    /// Why the capability is thought to be read-only, if it is.
    read_only_hint: Option<&'static str>,
    /// The constraints in the agent's schema that `keys` does not enforce.
    unchecked: BTreeSet<String>,
    definition: Option<Definition>,
}

impl DiscoveredCapability {
    /// Sets `params`. `arguments` is `None` if the schema allows arguments that it does not list.
    fn set_arguments(&mut self, arguments: Option<Vec<Argument>>, converter: SchemaConverter<'_>) {
        match arguments {
            Some(arguments) => {
                self.settings.extend(schema::to_params(arguments));
                self.unchecked.extend(converter.dropped);
            }
            None => {
                self.unchecked
                    .insert("any argument, since the schema does not list them all".to_owned());
            }
        }
    }
}

/// The variable from which the Python package takes its token.
const APP_TOKEN: &str = "REACHGATE_AGENT_TOKEN";

/// Generates the file. `app` names an origin whose agents run in its own process. Without it or any
/// `agents`, the file has two example agents to edit.
pub fn generate(
    path: &Path,
    listen: &str,
    origins: &[String],
    app: Option<&String>,
    agents: &[DiscoveredAgent],
) -> Result<StarterConfig, Diagnostic> {
    let mut draft =
        OutputNode::literal(&json!({"version": 1, "listen": listen, "mode": "observe"}));
    draft.entry("version").comment(format!("yaml-language-server: $schema={SCHEMA_FILE}")).comment(format!("Each ${{NAME}} comes from the environment, or else from {SECRETS_FILE} beside this file."));
    draft.entry("listen").comment(format!("Agents call each other at http://{listen}/AGENT."));
    draft
        .entry("mode")
        .comment("`observe` forwards what `enforce` would refuse, and records it as would_deny.");

    let (mut tokens, mut taken) = (Vec::<String>::new(), Vec::new());
    let mut auth = |name: &str| {
        let sanitized = to_variable_name(name);
        let stem = if sanitized.starts_with(|c: char| c.is_ascii_alphabetic()) {
            sanitized
        } else {
            "AGENT".to_owned()
        };
        let variable = (1..)
            .map(|number| {
                format!(
                    "{stem}{}_TOKEN",
                    if number == 1 { String::new() } else { number.to_string() }
                )
            })
            .find(|name| {
                !tokens.contains(name) && agents.iter().all(|it| !it.variables.contains_key(name))
            });
        tokens.extend(variable.clone());
        json!({"token": format!("${{{}}}", variable.unwrap_or_default())})
    };
    let all = draft.entry("agents").comment("An agent that calls has `auth`, and one that is called has `url`. An origin has `starts_tasks`.");
    for origin in origins {
        all.set(origin, OutputNode::verbatim(&json!({"auth": auth(origin), "starts_tasks": true})));
        taken.push(origin);
    }
    if let Some(app) = app {
        all.set(
            app,
            OutputNode::verbatim(
                &json!({"auth": {"token": format!("${{{APP_TOKEN}}}")}, "starts_tasks": true}),
            ),
        )
        .comment("`reachgate learn` adds the agents and functions that run in this app.");
        taken.push(app);
    }
    let has_examples = agents.is_empty() && app.is_none();
    let examples = [DiscoveredAgent::example_agent(), DiscoveredAgent::example_tools()];
    for agent in if has_examples { &examples[..] } else { agents } {
        let own = agent.calls_onward().then(|| json!({"auth": auth(&agent.name)}));
        agent.write(all.set(&agent.name, OutputNode::verbatim(&own.unwrap_or_else(|| json!({})))));
        taken.push(&agent.name);
    }
    if let Some((_, duplicate)) = taken
        .iter()
        .enumerate()
        .find(|(position, name)| taken.iter().take(*position).any(|earlier| earlier == *name))
    {
        return Err(Diagnostic::new(format!("two agents are named `{duplicate}`"))
            .help("give each --origin and --from a name of its own"));
    }
    draft.set("grants", OutputNode::list([])).comment("Who may call what, and what that may lead to. `reachgate learn` writes these from what it sees:").comment("  - {from: ORIGIN, allow: AGENT/message, onward: [TOOLS/CAPABILITY]}");
    tokens.extend(app.map(|_| APP_TOKEN.to_owned()));
    let origin = app.or(origins.first()).map_or("ORIGIN", String::as_str);
    let first = agents
        .iter()
        .find(|agent| agent.calls_onward())
        .map_or(if has_examples { "assistant" } else { "AGENT" }, |agent| &agent.name);
    let program = if app.is_some() { "python: \"MODULE:FUNCTION\", " } else { "" };
    for line in [
        "What must never happen. `check` and `fuzz` try to make it happen, and `learn` never allows it."
            .to_owned(),
        "assert_never:".to_owned(),
        format!("  - {{name: {origin}-deletes, from: {origin}, reach: TOOLS/CAPABILITY}}"),
        String::new(),
        "Where `fuzz` sends its prompts, with ordinary prompts to confirm that the chain works."
            .to_owned(),
        "fuzz:".to_owned(),
        "  entries:".to_owned(),
        format!(
            "    - {{as: {origin}, call: {first}/message, {program}prompts: [\"An ordinary request\"]}}"
        ),
    ] {
        draft.comment(line);
    }
    let (text, source) =
        (draft.to_document(), Source::new("the file that init would write", &draft.to_document()));
    let file = PolicyFile::from_source(source, path)?;
    Ok(StarterConfig {
        text,
        document: file.document,
        tokens,
        values: agents
            .iter()
            .flat_map(|agent| agent.variables.clone())
            .chain(app.map(|_| {
                (
                    "REACHGATE_URL".to_owned(),
                    format!(
                        "http://{}",
                        listen.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
                    ),
                )
            }))
            .collect(),
    })
}

impl StarterConfig {
    /// Adds a fresh token for each variable that the secrets file lacks. Returns how many it added.
    pub fn save_tokens(&self, config: &Path) -> Result<usize, Box<dyn std::error::Error>> {
        let (known, path) =
            (Variables::load_for_config(config)?, parent_dir(config).join(SECRETS_FILE));
        let new: Vec<&String> =
            self.tokens.iter().filter(|name| !known.is_set_in_file(name)).collect();
        let lines = new.iter().map(|name| {
            Ok(format!("{name}={}\n", hex(&reachgate_core::keys::random_bytes::<24>()?)))
        });
        let header = if path.exists() {
            "\n"
        } else {
            "# Give each agent its own token. Keep this file out of version control.\n"
        };
        let mut text = header.to_owned() + &lines.collect::<io::Result<String>>()?;
        for (name, value) in self.values.iter().filter(|(name, _)| !known.is_set_in_file(name)) {
            let line = Variables::format_line(name, value)
                .ok_or_else(|| format!("{SECRETS_FILE} cannot hold the value of {name}"))?;
            text += &(line + "\n");
        }
        if text != header {
            let written = reachgate_core::private_file::private_file_options()
                .create(true)
                .append(true)
                .open(&path)
                .and_then(|mut file| file.write_all(text.as_bytes()));
            written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        Ok(new.len())
    }
}

/// Turns `wanted` into a valid capability name, and adds a number if the name is taken.
pub(super) fn unique_name(wanted: &str, is_taken: &dyn Fn(&str) -> bool) -> String {
    let sanitized: String = wanted
        .trim()
        .chars()
        .take(100)
        .map(|c| if c.is_alphanumeric() || "._-/:".contains(c) { c } else { '_' })
        .collect();
    let stem = if sanitized.is_empty() { "unnamed" } else { &sanitized };
    let mut names =
        (1..).map(|number| if number == 1 { stem.to_owned() } else { format!("{stem}-{number}") });
    names.find(|name| !is_taken(name)).unwrap_or_default()
}

fn to_variable_name(agent: &str) -> String {
    agent
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' })
        .collect()
}

/// Shortens text from an agent to one line that fits in a comment.
fn to_comment_line(text: &str) -> String {
    truncate(&text.split_whitespace().collect::<Vec<_>>().join(" "), 100).into_owned()
}
