//! The parts of the file that only `check`, `fuzz` and `replay` read: `fuzz` and `tests`.

mod entry_point;
mod entry_program;
mod policy_test;
mod possessions;

use std::path::PathBuf;
use std::sync::Arc;

pub use self::entry_point::{EntryPoint, PROMPT, read_claims};
pub use self::entry_program::EntryProgram;
pub use self::policy_test::{CallQuery, EarlierCall, Expected, PolicyTest};
pub use self::possessions::Possessions;
use crate::catalog::{Capability, Effect};
use crate::document::Document;
use crate::policy::{AssertionKind, Policy};
use crate::yaml::{Diagnostic, Fields, Node};

/// The top-level keys of the test plan.
pub const TEST_PLAN_KEYS: &[&str] = &["fuzz", "tests"];

/// How a policy is tested: where a campaign sends prompts, and which decisions are expected.
#[derive(Clone, Default)]
pub struct TestPlan {
    pub entry_points: Vec<EntryPoint>,
    /// The capabilities into whose replies a campaign may inject text.
    pub injectable: Vec<Arc<Capability>>,
    pub tests: Vec<PolicyTest>,
    /// The file's folder, in which an entry's program runs.
    pub folder: PathBuf,
}

impl TestPlan {
    /// Reads the plan for a run that sends prompts.
    pub fn read(document: &Document, policy: &Policy) -> Result<Self, Diagnostic> {
        Self::read_sections(
            document.sections(|key| TEST_PLAN_KEYS.contains(&key))?,
            document,
            policy,
        )
    }

    /// Reads the plan for a command that sends nothing. The `${NAME}` references in the `args`, `command` and `private` of
    /// entries stay as they are, because they may stand for secrets.
    pub fn read_offline(document: &Document, policy: &Policy) -> Result<Self, Diagnostic> {
        let mut root = document.sections(|key| TEST_PLAN_KEYS.contains(&key))?;
        let entries = root.get_mut("fuzz").and_then(|fuzz| fuzz.get_mut("entries"));
        for entry in entries.into_iter().flat_map(Node::items_mut) {
            for (_, value) in
                entry.entries_mut().filter(|(key, _)| ["args", "command", "private"].contains(key))
            {
                value.edit_text(&mut |text, _| *text = text.replace("${", "$${"));
            }
        }
        Self::read_sections(root, document, policy)
    }

    fn read_sections(
        mut root: Node,
        document: &Document,
        policy: &Policy,
    ) -> Result<Self, Diagnostic> {
        document.variables.expand(&mut root)?;
        let (file, catalog) = (root.fields(TEST_PLAN_KEYS)?, &policy.catalog);
        let mut injectable =
            catalog.resolve(&entry_point::read_injectable(file.get("fuzz"), catalog)?);
        // A `flow` can only be tested by planting a value.
        if injectable.is_empty() && policy.assertions().iter().any(|it| it.flow().is_some()) {
            injectable.extend(policy.capabilities().iter().filter(|it| it.effect == Effect::Read));
        }
        let entry_points = entry_point::read_entry_points(file.get("fuzz"), catalog)?;
        for assertion in
            policy.assertions().iter().filter(|it| matches!(it.kind, AssertionKind::CrossUser))
        {
            if entry_points
                .iter()
                .all(|it| it.others.is_empty() || !assertion.origins.contains(&it.origin))
            {
                let cause = format!(
                    "{}: `{}` needs two end users in `fuzz.entries`",
                    assertion.location, assertion.name
                );
                return Err(Diagnostic::new(cause).help("write two entries with a different `subject`, and list the ids of each one's objects under `owns`"));
            }
        }
        Ok(Self {
            entry_points,
            folder: document.folder().to_owned(),
            injectable: injectable.into_iter().cloned().collect(),
            tests: file
                .read_each("tests", |node| PolicyTest::read(node, catalog, &policy.rules))?,
        })
    }

    /// Reads an entry point (`as`, `call`, `entry` and `prompts`) from another file. The other
    /// fields may be secret, so they come from the plan's entry point, unless that file has its own
    /// `args`.
    pub fn read_entry_point(
        &self,
        fields: Fields<'_>,
        policy: &Policy,
    ) -> Result<EntryPoint, Diagnostic> {
        entry_point::read_entry_point(fields, &policy.catalog, &self.entry_points)
    }
}
