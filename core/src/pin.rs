//! Pins: digests of what an MCP server says about a tool, as it was when a person reviewed it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::document::parent_dir;
use crate::keys::sha256;
use crate::text::{hex, printable};

pub const PREFIX: &str = "sha256:";
pub const DIGEST_BYTES: usize = 16;
/// The file beside the configuration that has the reviewed definitions, by their pins.
pub const REVIEWED_FILE: &str = "reachgate.pins.json";
/// The `method` of the audit record that reports a changed definition.
pub const CHANGED_TOOL: &str = "changed tool";
/// The members of a tool that a model or a client acts on.
const PINNED_KEYS: [&str; 6] =
    ["name", "title", "description", "inputSchema", "outputSchema", "annotations"];

/// What a pin covers of one item of `tools/list`.
#[derive(Clone)]
pub struct Definition(Value);

impl Definition {
    pub fn of(tool: &Value) -> Self {
        let members =
            PINNED_KEYS.iter().filter_map(|key| Some(((*key).to_owned(), tool.get(key)?.clone())));
        let mut definition = Value::Object(members.filter(|(_, value)| !value.is_null()).collect());
        definition.sort_all_objects();
        Self(definition)
    }

    pub fn pin(&self) -> String {
        format!(
            "{PREFIX}{}",
            hex(sha256(self.0.to_string()).get(..DIGEST_BYTES).unwrap_or_default())
        )
    }

    /// The definition as lines of JSON, each after `- `, `+ ` or two spaces. Without `reviewed`, every
    /// line is new.
    pub fn difference_from(&self, reviewed: Option<&Self>) -> Vec<String> {
        let (old, new) = (
            reviewed.map(|it| format!("{:#}\n", it.0)).unwrap_or_default(),
            format!("{:#}\n", self.0),
        );
        let mut config = similar::TextDiff::configure();
        let difference = config.timeout(std::time::Duration::from_secs(1)).diff_lines(&old, &new);
        difference
            .iter_all_changes()
            .map(|it| format!("{} {}", it.tag(), printable(it.value().trim_end())))
            .collect()
    }
}

/// The definitions in [`REVIEWED_FILE`]. They serve only to show what has changed.
pub struct ReviewedDefinitions {
    path: PathBuf,
    by_pin: BTreeMap<String, Value>,
}

impl ReviewedDefinitions {
    /// A missing or damaged file counts as empty.
    pub fn beside(config: &Path) -> Self {
        let path = parent_dir(config).join(REVIEWED_FILE);
        let text = crate::yaml::Source::read(&path).ok();
        Self {
            by_pin: text.and_then(|it| serde_json::from_str(it.text()).ok()).unwrap_or_default(),
            path,
        }
    }

    /// The definition with this pin, unless it has been edited.
    pub fn get(&self, pin: &str) -> Option<Definition> {
        self.by_pin.get(pin).map(Definition::of).filter(|definition| definition.pin() == pin)
    }

    /// Adds the definitions, drops those that `configuration` does not name, and writes the file.
    pub fn save<'a>(
        mut self,
        new: impl Iterator<Item = &'a Definition>,
        configuration: &str,
    ) -> io::Result<()> {
        self.by_pin.extend(new.map(|definition| (definition.pin(), definition.0.clone())));
        self.by_pin.retain(|pin, _| configuration.contains(pin));
        if self.by_pin.is_empty() {
            return Ok(());
        }
        std::fs::write(self.path, serde_json::to_string_pretty(&self.by_pin)? + "\n")
    }
}
