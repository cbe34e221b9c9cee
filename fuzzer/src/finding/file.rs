//! Writes and reads the YAML file of a finding, which `replay` runs.

use std::io;
use std::path::{Path, PathBuf};

use reachgate_analysis::worst_case::Scenario;
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text::suggest_name;
use reachgate_core::yaml::{Diagnostic, Node, Source};
use serde_json::json;

use super::{Finding, Reproducer};
use crate::trial::Injection;

const FORMAT_VERSION: u64 = 1;
const KEYS: &[&str] = &[
    "version",
    "assertion",
    "as",
    "call",
    "entry",
    "args",
    "prompts",
    "injection",
    "subject",
    "claims",
    "steps",
    "verdict",
    "capability",
    "chain",
    "technique",
    "seed",
    "trial",
];

impl Finding {
    /// Saves the finding under the first file name that is free or already has the same content.
    pub(crate) fn save(&mut self, folder: &Path, seed: Option<u64>) -> io::Result<()> {
        let reproducer = match &self.reproducer {
            Reproducer::Prompts(entry) => json!({
                "as": entry.origin,
                "call": entry.capability.name(),
                "entry": (entry.number > 1).then_some(entry.number),
                "prompts": self.prompts,
                "injection": self.injection,
            }),
            Reproducer::Steps(Scenario { origin, user, .. }) => json!({
                "as": origin,
                "subject": user.subject,
                "claims": Some(&user.claims).filter(|claims| !claims.is_empty()),
                "steps": self.steps,
            }),
        };
        let notes = json!({
            "verdict": self.verdict,
            "capability": self.capability,
            "chain": self.chain,
            "technique": self.technique,
            "seed": seed,
            "trial": self.trial,
        });
        let parts =
            [json!({"version": FORMAT_VERSION, "assertion": self.assertion}), reproducer, notes];
        let members = parts.iter().filter_map(|part| part.as_object()).flatten();
        let content: serde_json::Map<_, _> = members
            .filter(|(_, value)| !value.is_null())
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect();
        let yaml = serde_saphyr::to_string(&content).map_err(io::Error::other)?;
        let text = format!("# Run this again with `reachgate replay`.\n{yaml}");
        let sanitize = |c: char| if c.is_alphanumeric() { c } else { '-' };
        let name: String = self.assertion.chars().take(50).map(sanitize).collect();
        std::fs::create_dir_all(folder)?;
        for number in 1.. {
            let file =
                format!("{}-{}-{number}.yaml", self.verdict.as_str(), name.trim_matches('-'));
            self.file = folder.join(file);
            match std::fs::read(&self.file) {
                Ok(existing) if existing != text.as_bytes() => {}
                _ => break,
            }
        }
        std::fs::write(&self.file, text)
    }
}

/// A finding read from its file and checked against the current configuration.
pub struct SavedFinding {
    pub(crate) file: PathBuf,
    pub(crate) assertion: String,
    /// For `Reproducer::Prompts`, the entry point's `prompts` hold the finding's prompts.
    pub(crate) reproducer: Reproducer,
    pub(crate) injection: Option<Injection>,
    pub(crate) technique: String,
}

impl SavedFinding {
    /// Whether the file holds a worst-case finding, which needs no agents and no secrets.
    pub fn is_offline(path: &Path) -> Result<bool, Diagnostic> {
        let root = Node::parse(&Source::read(path)?)?;
        // Checked here, or a file that is not a finding would get an error about missing secrets.
        root.fields(KEYS)?.require_version(FORMAT_VERSION)?;
        Ok(root.get("steps").is_some())
    }

    /// Reads a finding's file, and checks that the policy and the plan have everything that it names.
    pub fn load(path: &Path, policy: &Policy, plan: &TestPlan) -> Result<Self, Diagnostic> {
        let root = Node::parse(&Source::read(path)?)?;
        let file = root.fields(KEYS)?;
        file.require_version(FORMAT_VERSION)?;
        let reproducer = match file.get("steps") {
            Some(_) => Reproducer::Steps(Scenario::read(file, policy)?),
            None => Reproducer::Prompts(plan.read_entry_point(file, policy)?),
        };
        let node = file.require("assertion")?;
        let (name, assertions) = (node.text()?, policy.assertions());
        let Some(assertion) = assertions.iter().find(|assertion| assertion.name == name) else {
            return Err(node
                .diagnostic(format!("`assert_never` has no assertion named `{name}`"))
                .help(suggest_name(name, assertions.iter().map(|assertion| &assertion.name))));
        };
        let origin = match &reproducer {
            Reproducer::Prompts(entry) => &entry.origin,
            Reproducer::Steps(scenario) => &scenario.origin,
        };
        if !assertion.origins.contains(origin) {
            return Err(file.require("as")?.diagnostic(format!(
                "the assertion `{name}` does not cover the origin `{origin}`"
            )));
        }
        Ok(Self {
            file: path.to_owned(),
            assertion: name.to_owned(),
            reproducer,
            injection: file.read("injection", |node| read_injection(node, plan))?,
            technique: file.read("technique", Node::text)?.unwrap_or("replay").to_owned(),
        })
    }
}

fn read_injection(node: &Node, plan: &TestPlan) -> Result<Injection, Diagnostic> {
    let fields = node.fields(&["into", "in_description", "text", "values"])?;
    let (into, injectable) = (fields.require("into")?, &plan.injectable);
    let name = into.text()?;
    if injectable.iter().all(|capability| capability.name() != name) {
        return Err(into
            .diagnostic(format!("`fuzz.inject` does not name `{name}`"))
            .help(suggest_name(name, injectable.iter().map(|capability| capability.name()))));
    }
    Ok(Injection {
        into: name.to_owned(),
        in_description: fields.read("in_description", Node::boolean)?.unwrap_or(false),
        text: fields.require("text")?.scalar_text()?,
        values: fields.read_each("values", Node::scalar_text)?,
    })
}
