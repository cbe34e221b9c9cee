//! The schemas that MCP servers have declared for their tools, and hosts for their functions.
//!
//! A campaign makes its stubs fit them. `data_dir/tools.json` has those that mark an argument as
//! secret, for the audit log, and in observe mode all of them, for `learn`.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::catalog::{Capability, Method};
use crate::id::Name;
use crate::json::Object;
use crate::private_file::write_private_file;
use crate::redact::{Scrubber, collect_secret_names};

const FILE: &str = "tools.json";
/// In bytes, for one server. A thousand ordinary tools take about a quarter of it.
const MAX_BYTES_PER_SERVER: usize = 8 << 20;

/// The declared schemas, by agent and tool.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ToolSchemas(BTreeMap<String, BTreeMap<String, Schemas>>);

/// One tool's schemas, kept as JSON text, which takes a fraction of the memory of a parsed value.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Schemas {
    input: String,
    output: String,
    /// The arguments that `input` marks as secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<String>,
    /// The names of the arguments. They are not saved, since the server may have changed meanwhile.
    #[serde(skip)]
    arguments: Option<Vec<String>>,
    #[serde(skip_serializing, default = "was_saved")]
    was_saved: bool,
}

fn was_saved() -> bool {
    true
}

impl ToolSchemas {
    /// Reads the saved schemas. Servers can be asked again, so a missing or damaged file counts as
    /// empty.
    pub fn read(data_dir: &Path) -> Self {
        let json = std::fs::read(data_dir.join(FILE)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    pub fn extend(&mut self, more: Self) {
        for (agent, tools) in more.0 {
            self.0.entry(agent).or_default().extend(tools);
        }
    }

    pub fn input(&self, agent: &str, tool: &str) -> Option<Value> {
        serde_json::from_str(&self.0.get(agent)?.get(tool)?.input).ok()
    }

    /// The schema of a tool's or a hosted function's arguments. A function's is kept under its host.
    pub fn input_of(&self, capability: &Capability, host: Option<&Name>) -> Option<Value> {
        match (host, &capability.method) {
            (Some(host), Method::Named(name)) => {
                self.input(host, &format!("{}/{name}", capability.agent))
            }
            (None, Method::Named(name)) => self.input(&capability.agent, name),
            _ => None,
        }
    }

    pub fn output(&self, agent: &str, tool: &str) -> Option<Value> {
        serde_json::from_str(&self.0.get(agent)?.get(tool)?.output).ok()
    }

    pub fn secrets(&self, agent: &str, tool: &str) -> Vec<String> {
        let schemas = self.0.get(agent).and_then(|tools| tools.get(tool));
        schemas.map(|schemas| schemas.secrets.clone()).unwrap_or_default()
    }

    /// The arguments that no list which this process has seen gives for the tool.
    pub fn unlisted_arguments(&self, agent: &str, tool: &str, args: &Object) -> Vec<String> {
        let names = self.0.get(agent).and_then(|tools| tools.get(tool)?.arguments.as_ref());
        args.keys()
            .filter(|name| names.is_none_or(|names| !names.contains(name)))
            .cloned()
            .collect()
    }

    /// Stores the items of a `tools/list`. Returns whether anything changed.
    pub fn add(&mut self, agent: &str, tools: &[Value], scrubber: &Scrubber) -> bool {
        let size_of = |name: &str, tool: &Schemas| {
            size_of::<Schemas>() + name.len() + tool.input.len() + tool.output.len()
        };
        let known = self.0.entry(agent.to_owned()).or_default();
        let mut size: usize = known.iter().map(|(name, tool)| size_of(name, tool)).sum();
        let mut has_changed = false;
        for tool in tools {
            let Some(name) = tool.get("name").and_then(Value::as_str) else { continue };
            let [input, output] = ["inputSchema", "outputSchema"].map(|key| {
                let schema = tool.get(key).filter(|schema| schema.is_object());
                scrubber.scrub_text(
                    &schema.map(Value::to_string).unwrap_or_default(),
                    MAX_BYTES_PER_SERVER,
                )
            });
            let listed = tool.pointer("/inputSchema/properties").and_then(Value::as_object);
            let earlier = known.get(name);
            let schemas = Schemas {
                input,
                output,
                secrets: secret_arguments(tool),
                arguments: Some(listed.into_iter().flat_map(Object::keys).cloned().collect()),
                was_saved: earlier.is_some_and(|earlier| earlier.was_saved),
            };
            let new_size =
                size + size_of(name, &schemas) - earlier.map_or(0, |old| size_of(name, old));
            if earlier != Some(&schemas) && new_size <= MAX_BYTES_PER_SERVER {
                known.insert(name.to_owned(), schemas);
                (size, has_changed) = (new_size, true);
            }
        }
        has_changed
    }

    /// Saves the schemas that mark a secret, or with `saves_all` every schema.
    pub fn write(&self, data_dir: &Path, saves_all: bool) -> io::Result<()> {
        let mut saved = self.clone();
        for tools in saved.0.values_mut() {
            tools.retain(|_, tool| saves_all || !tool.secrets.is_empty() || tool.was_saved);
        }
        write_private_file(&data_dir.join(FILE), &serde_json::to_string(&saved)?)
    }
}

fn secret_arguments(tool: &Value) -> Vec<String> {
    let mut names = Vec::new();
    if let Some(schema) = tool.get("inputSchema") {
        collect_secret_names(schema, &mut names);
    }
    names
}
