//! Copies a configuration and replaces one grant or rule, without compiling the rest again.

use std::sync::Arc;

use super::{Config, Storage, Variables, environment, grant, rule};
use crate::policy::Compiler;
use crate::yaml::{Diagnostic, Node};

/// A part of the file whose items can be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Section {
    Grants,
    Rules,
}

impl Section {
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::Grants => "grants",
            Self::Rules => "rules",
        }
    }
}

impl Config {
    /// A copy that makes the same decisions, but has no TLS, admin API, telemetry or stored state.
    pub(crate) fn clone_policy(&self) -> Self {
        Self {
            data_dir: self.data_dir.clone(),
            sessions_dir: self.sessions_dir.clone(),
            public_url: None,
            tls: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            storage: Storage::Memory,
            admin: None,
            collector: None,
            limits: self.limits.clone(),
            agents: self.agents.clone(),
            catalog: Arc::clone(&self.catalog),
            credentials: self.credentials.clone(),
            scrubber: self.scrubber.clone(),
            references: self.references.clone(),
            policy: self.policy.clone(),
            rules: self.rules.clone(),
            version: self.version.clone(),
            files_digest: self.files_digest.clone(),
            portable: Arc::clone(&self.portable),
            private_files: self.private_files.clone(),
            files: Vec::new(),
            assertions: self.assertions.clone(),
            entry_points: self.entry_points.clone(),
            injectable: self.injectable.clone(),
            tests: self.tests.clone(),
            ..*self
        }
    }

    /// Replaces the grant or rule at `position` with `items`. A position past the end appends them.
    pub(crate) fn replace(
        &mut self,
        section: Section,
        position: usize,
        mut items: Node,
        variables: &Variables,
    ) -> Result<(), Diagnostic> {
        environment::expand(&mut items, &|name| variables.get(name))?;
        let compiler = Compiler::new(&self.catalog);
        let range = |length: usize| position.min(length)..length.min(position + 1);
        match section {
            Section::Grants => {
                let grants = grant::read_all(items.items(), &self.catalog)?;
                let new = grants
                    .iter()
                    .map(|grant| compiler.grant(grant))
                    .collect::<Result<Vec<_>, _>>()?;
                let mut clauses = self.policy.clauses.clone();
                clauses.splice(range(clauses.len()), new);
                self.policy = self.policy.with_clauses(clauses, &self.catalog)?;
            }
            Section::Rules => {
                let new =
                    rule::read_all(items.items(), &self.catalog, &compiler, None, &mut Vec::new())?;
                self.rules.splice(range(self.rules.len()), new);
            }
        }
        Ok(())
    }
}
