//! The schemas that MCP servers have declared for their tools.
//!
//! A campaign makes its stubs fit them. `data_dir/tools.json` has those that mark an argument as
//! secret, for the audit log, and in observe mode all of them, for `learn`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::private_file::private_file_options;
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

    /// Whether a list of this server's tools has crossed the gateway.
    pub fn has_listed(&self, agent: &str) -> bool {
        self.0.contains_key(agent)
    }

    pub fn input(&self, agent: &str, tool: &str) -> Option<Value> {
        serde_json::from_str(&self.0.get(agent)?.get(tool)?.input).ok()
    }

    pub fn output(&self, agent: &str, tool: &str) -> Option<Value> {
        serde_json::from_str(&self.0.get(agent)?.get(tool)?.output).ok()
    }

    pub fn secrets(&self, agent: &str, tool: &str) -> Vec<String> {
        let schemas = self.0.get(agent).and_then(|tools| tools.get(tool));
        schemas.map(|schemas| schemas.secrets.clone()).unwrap_or_default()
    }

    /// Whether the item of a `tools/list` has an argument that its schema marks as secret.
    pub fn has_secrets(tool: &Value) -> bool {
        !secret_arguments(tool).is_empty()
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
            let (schemas, earlier) =
                (Schemas { input, output, secrets: secret_arguments(tool) }, known.get(name));
            let new_size =
                size + size_of(name, &schemas) - earlier.map_or(0, |old| size_of(name, old));
            if earlier != Some(&schemas) && new_size <= MAX_BYTES_PER_SERVER {
                known.insert(name.to_owned(), schemas);
                (size, has_changed) = (new_size, true);
            }
        }
        has_changed
    }

    pub fn write(&self, data_dir: &Path) -> io::Result<()> {
        let temp_path = data_dir.join(FILE).with_extension("new");
        let mut file =
            private_file_options().create(true).write(true).truncate(true).open(&temp_path)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        std::fs::rename(temp_path, data_dir.join(FILE))
    }
}

fn secret_arguments(tool: &Value) -> Vec<String> {
    let mut names = Vec::new();
    if let Some(schema) = tool.get("inputSchema") {
        collect_secret_names(schema, &mut names);
    }
    names
}
