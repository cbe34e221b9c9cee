//! A policy together with the settings under which a gateway runs it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use reachgate_core::catalog::Limits;
use reachgate_core::document::Document;
use reachgate_core::policy::Policy;
use reachgate_core::redact::Scrubber;
use reachgate_core::test_plan::TEST_PLAN_KEYS;
use reachgate_core::yaml::Diagnostic;

use super::Settings;

/// What a gateway runs. A request sees one deployment from start to end, and a reload replaces it.
pub struct Deployment {
    pub policy: Arc<Policy>,
    pub settings: Settings,
}

impl Deployment {
    /// Reads the file at `path`. It takes `${NAME}` from the environment, or else from the
    /// reachgate.env beside the file.
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        Self::read(&Document::load(path)?)
    }

    pub fn read(document: &Document) -> Result<Self, Diagnostic> {
        // Expanding all of it first gives one error that lists every variable that is not set.
        let mut root = document.sections(|key| !TEST_PLAN_KEYS.contains(&key))?;
        document.variables.expand(&mut root)?;
        let policy = Policy::read(document)?;
        Ok(Self { settings: Settings::read(&root, document, &policy)?, policy: Arc::new(policy) })
    }

    /// The files that were read along with the configuration file itself.
    pub fn other_files(&self) -> Vec<PathBuf> {
        [&self.policy.cedar_files[..], &self.settings.files].concat()
    }

    /// The names of the rules that hold calls for approval although no operator could approve them.
    pub fn rules_without_approvers(&self) -> impl Iterator<Item = &str> {
        let rules = self.policy.rules.iter().filter(|_| !self.settings.environment.has_operators);
        rules
            .filter(|rule| {
                rule.approval_settings().is_some() && !self.policy.origin_may_approve(&rule.name)
            })
            .map(|rule| &*rule.name)
    }

    pub fn scrubber(&self) -> &Scrubber {
        &self.settings.environment.scrubber
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.policy.limits
    }

    pub(crate) fn is_test_run(&self) -> bool {
        self.settings.environment.is_test_run
    }
}
